import asyncio

import pytest

from nuvec.config.addresses import Address
from nuvec.errors import AuthenticationError, ConfigError, GroupTimeoutError
from nuvec.forming.rendezvous import (
    Place,
    dialling_host,
    form_ring_at,
    listening_host,
    root_place,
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


def routes(places):
    ranks = range(len(places))
    return (
        [listening_host(places, rank) for rank in ranks],
        [[dialling_host(places, rank, peer) for peer in ranks] for rank in ranks],
    )


def test_a_rank_that_came_by_loopback_is_reached_at_rank_0s_outside_address():
    a, b = "192.0.2.1", "192.0.2.2"
    places = [root_place(["127.0.1.1", a]), Place("127.0.0.1", "127.0.1.1"), Place(b, a)]
    assert routes(places) == ([a, a, b], [[a, a, b]] * 3)


def test_with_several_networks_each_rank_reaches_rank_0s_machine_the_way_it_came():
    a1, b, a2, c, home = "192.0.2.1", "192.0.2.2", "198.51.100.1", "198.51.100.3", "127.0.0.1"
    places = [root_place([home, a1, a2]), Place(home, home), Place(b, a1), Place(c, a2)]
    assert routes(places) == (
        ["0.0.0.0", "0.0.0.0", b, c],
        [[home, home, b, c], [home, home, b, c], [a1, a1, b, c], [a2, a2, b, c]],
    )


def test_a_job_on_one_machine_stays_on_loopback():
    places = [root_place(["127.0.1.1"]), Place("127.0.0.1", "127.0.1.1")]
    assert routes(places) == (["127.0.1.1"] * 2, [["127.0.1.1"] * 2] * 2)


def test_a_link_local_address_is_dialled_in_the_diallers_own_zone():
    paths = (("fe80::1%en2", "fe80::2%en2"), ("fe80::1%en2", "fe80::3%en2"), ("::1", "::1"))
    places = [
        root_place([own for own, _ in paths])._replace(paths=paths),
        Place("fe80::2%en5", "fe80::1%en5"),
        Place("fe80::3%eth0", "fe80::1%eth0"),
        Place("::1", "::1"),
    ]
    listening, dialling = routes(places)
    assert listening == ["fe80::1%en2", "fe80::2%en5", "fe80::3%eth0", "fe80::1%en2"]
    for hosts, zone in zip(dialling, ["en2", "en5", "eth0", "en2"], strict=True):
        assert hosts == [f"fe80::{machine}%{zone}" for machine in (1, 2, 3, 1)]
