import asyncio

import pytest

from nuvec.errors import ConfigError, GroupTimeoutError
from nuvec.forming.mlx import form_mlx_ring
from nuvec.forming.ring import form_ring
from tests.support.forming import assert_joined, formed, on_service_loop, options, outcomes


def join(hosts, rank, **changes):
    return asyncio.create_task(form_mlx_ring(hosts, rank, options(key=None, wire="mlx", **changes)))


@pytest.mark.parametrize(("size", "wires"), [(2, 1), (2, 2), (4, 2)])
@on_service_loop
async def test_links_are_left_then_right_with_a_bare_stream_per_wire(ports, size, wires):
    hosts = ports.hosts(size, wires)
    with await formed(*(join(hosts, rank) for rank in range(size))) as networks:
        for rank, network in enumerate(networks):
            left, right = network.links
            assert (left.peer, right.peer) == ((rank - 1) % size, (rank + 1) % size)
            assert left.control == right.control == ()
            dialled = [stream.socket.getpeername()[1] for stream in right.data]
            assert dialled == [address.port for address in hosts[right.peer]]
            await assert_joined(right, networks[right.peer].links[0])


@on_service_loop
async def test_a_neighbour_that_never_starts_is_named(ports):
    hosts = ports.hosts(3)
    before, after = await outcomes(join(hosts, 0, timeout=0.3), join(hosts, 2, timeout=0.3))
    for error in (before, after):
        assert isinstance(error, GroupTimeoutError)
        assert error.ranks == (1,)
        assert str(hosts[1][0]) in str(error)
    assert "refused" in str(before)


@on_service_loop
async def test_a_neighbour_on_the_default_wire_is_an_error_at_both_ends(ports):
    hosts = ports.hosts(2)
    plain, default = await outcomes(join(hosts, 0), form_ring(hosts, 1, options(timeout=0.4)))
    assert isinstance(plain, ConfigError)
    assert 'has wire="nuvec"' in str(plain)
    assert 'wire="mlx"' in str(default)
