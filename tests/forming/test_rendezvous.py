import asyncio

import pytest

from nuvec.config.addresses import Address
from nuvec.errors import AuthenticationError, ConfigError, GroupTimeoutError
from nuvec.forming.rendezvous import (
    form_ring_at,
)
from nuvec.forming.star import Purpose, form_star
from tests.support.forming import assert_ring, formed, on_service_loop, options, outcomes


def join(address, rank, size, **changes):
    return asyncio.create_task(form_ring_at(address, rank, size, options(**changes)))


@pytest.mark.parametrize(
    ("host", "size", "changes"),
    [("127.0.0.1", 2, {}), ("localhost", 4, {"key": None}), ("::1", 3, {"encrypt": True})],
)
@on_service_loop
async def test_ranks_that_know_only_rank_0_form_a_ring(ports, host, size, changes):
    address = Address(host, ports.address().port)
    for _ in range(2):  # the second forms on the port that the first has freed
        with await formed(*(join(address, r, size, **changes) for r in range(size))) as networks:
            await assert_ring(networks)


@on_service_loop
async def test_a_rank_that_leaves_during_the_exchange_may_come_back(ports):
    address = ports.address()
    waiting = [join(address, 0, 3), join(address, 1, 3)]
    (await form_star(address, 2, 3, options(), purpose=Purpose.RENDEZVOUS)).close()
    with await formed(*waiting, join(address, 2, 3)) as networks:
        await assert_ring(networks)


@on_service_loop
async def test_a_wrong_key_is_named_on_every_rank(ports):
    address = ports.address()
    *waiting, wrong = await outcomes(
        join(address, 0, 3, timeout=0.7),
        join(address, 1, 3, timeout=0.7),
        join(address, 2, 3, key="a key of some other job"),
    )
    assert isinstance(wrong, AuthenticationError)
    for error in waiting:
        assert isinstance(error, GroupTimeoutError)
        assert error.ranks == (2,)
        assert "another key" in str(error)


@on_service_loop
async def test_the_mlx_wire_is_refused(ports):
    with pytest.raises(ConfigError, match="MLX_HOSTFILE"):
        await join(ports.address(), 0, 2, key=None, wire="mlx")
