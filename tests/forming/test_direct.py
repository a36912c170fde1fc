import asyncio
import itertools

import pytest

from nuvec.config.addresses import Address
from nuvec.errors import NoRouteError
from nuvec.forming.ring import form_ring
from tests.support.forming import (
    Proxy,
    assert_joined,
    assert_ring,
    formed,
    on_service_loop,
    options,
    outcomes,
    ring,
    until,
)

PLACEHOLDER = Address("127.0.0.1", 0)


def watch(networks):
    """The links that each rank is given from now on."""
    given = [[] for _ in networks]
    for network, links in zip(networks, given, strict=True):
        network.on_link = links.append
    return given


async def ring_with(hosts, views, **changes):
    """A ring in which `views[rank, peer]` is what `rank`'s file says of `peer`."""
    ranks = range(len(hosts))
    files = [[views.get((rank, peer), hosts[peer]) for peer in ranks] for rank in ranks]
    return await formed(*(form_ring(files[rank], rank, options(**changes)) for rank in ranks))


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize(("caller", "peer"), [(0, 2), (2, 0)])
@on_service_loop
async def test_one_ends_call_gives_both_ends_the_link(ports, caller, peer, encrypt):
    with await ring(ports.hosts(4, wires=2), encrypt=encrypt) as networks:
        given = watch(networks)
        await networks[caller].connect(peer)
        (near,) = given[caller]
        await until(lambda: given[peer])
        assert (near.peer, len(near.data), len(near.control)) == (peer, 2, 2)
        await assert_joined(near, *given[peer])


@on_service_loop
async def test_calls_from_both_ends_and_many_tasks_give_exactly_one_link(ports):
    async def connect(network, peer, steps):
        for _ in range(steps):
            await asyncio.sleep(0)
        await network.connect(peer)

    hosts = ports.hosts(5)
    for lag in range(-24, 25, 3):
        with await ring(hosts) as networks:
            given = watch(networks)
            pairs = list(itertools.permutations(range(5), 2)) * 2
            await asyncio.gather(
                *(connect(networks[a], b, lag if a < b else -lag) for a, b in pairs)
            )
            for rank, links in enumerate(given):
                assert sorted(link.peer for link in links) == sorted(
                    [(rank + 2) % 5, (rank + 3) % 5]
                )
                for link in links:
                    await assert_joined(link, *(b for b in given[link.peer] if b.peer == rank))


@on_service_loop
async def test_a_link_that_comes_before_on_link_is_set_is_held(ports):
    with await ring(ports.hosts(4)) as networks:
        (early,) = watch(networks[:1])
        await networks[0].connect(2)
        (late,) = watch(networks[2:3])
        await until(lambda: late)
        await assert_joined(*early, *late)


@on_service_loop
async def test_the_first_address_that_works_is_used(ports):
    hosts = ports.hosts(4, wires=3)
    view = [PLACEHOLDER, ports.address(), hosts[2][2]]
    with await ring_with(hosts, {(0, 2): view}) as networks:
        given = watch(networks)
        await networks[0].connect(2)
        assert given[0][0].data[0].socket.getpeername()[1] == hosts[2][2].port


@pytest.mark.parametrize("blind", [0, 2])
@pytest.mark.parametrize("obstacle", ["placeholder", "refused"])
@on_service_loop
async def test_the_peers_dial_counts_when_this_ranks_cannot_work(ports, blind, obstacle):
    view = [PLACEHOLDER if obstacle == "placeholder" else ports.address()]
    with await ring_with(ports.hosts(4), {(blind, 2 - blind): view}) as networks:
        given = watch(networks)
        await asyncio.gather(networks[blind].connect(2 - blind), networks[2 - blind].connect(blind))
        await assert_joined(*given[0], *given[2])


@on_service_loop
async def test_with_only_placeholders_in_every_file_there_is_no_route_at_once(ports):
    views = {(rank, (rank + 2) % 4): [PLACEHOLDER] for rank in range(4)}
    with await ring_with(ports.hosts(4), views, timeout=1000) as networks:
        for error in await outcomes(*(each.connect((each.rank + 2) % 4) for each in networks)):
            assert isinstance(error, NoRouteError)
            assert "placeholder" in str(error)
        await assert_ring(networks)


@on_service_loop
async def test_no_route_names_the_cause_and_a_later_call_tries_again(ports):
    hosts, detour = ports.hosts(4), ports.address()
    with await ring_with(hosts, {(0, 2): [detour]}, timeout=0.7, form_timeout=20) as networks:
        with pytest.raises(NoRouteError, match=f"rank 2 at {detour}: Connection refused"):
            await networks[0].connect(2)
        async with Proxy(detour, hosts[2][0]):
            given = watch(networks)
            await networks[0].connect(2)
            assert len(given[0]) == 1


@on_service_loop
async def test_a_rank_of_another_job_with_the_same_key_is_no_route(ports):
    others = ports.hosts(4)
    with (
        await ring(others),
        await ring_with(ports.hosts(4), {(0, 2): others[2]}) as networks,
        pytest.raises(NoRouteError, match="another job"),
    ):
        await networks[0].connect(2)


@on_service_loop
async def test_cancelling_one_call_does_not_disturb_another(ports):
    with await ring(ports.hosts(4)) as networks:
        given = watch(networks)
        first, second = (asyncio.create_task(networks[0].connect(2)) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await second
        assert len(given[0]) == 1


@on_service_loop
async def test_closing_ends_the_calls_that_wait(ports):
    with await ring(ports.hosts(4), timeout=1000) as networks:
        networks[2].stop_listening()
        waiting = asyncio.create_task(networks[0].connect(2))
        await asyncio.sleep(0)
    with pytest.raises(NoRouteError, match="closed"):
        await waiting


@on_service_loop
async def test_a_network_may_be_closed_from_a_plain_callback(ports):
    with await ring(ports.hosts(4), timeout=1000) as networks:
        networks[2].stop_listening()
        asyncio.get_running_loop().call_later(0.01, networks[0].close)
        with pytest.raises(NoRouteError, match="closed"):
            await networks[0].connect(2)
