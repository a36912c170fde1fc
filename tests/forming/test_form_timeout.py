"""`form_timeout` bounds forming, and `timeout` does not."""

import asyncio

import pytest

import nuvec
from nuvec.api import forming
from nuvec.config.environment import JacclSetup, RendezvousSetup, RingSetup
from nuvec.engines.emulator import Cluster
from nuvec.errors import GroupTimeoutError, PeerLostError
from nuvec.forming.ring import form_ring
from nuvec.forming.star import Purpose, form_star
from nuvec.net import service
from nuvec.wire.forming import RingForming, Status
from tests.support.forming import formed, on_service_loop, options


@pytest.fixture(params=["ring", "rendezvous", "mlx", "jaccl"])
def form(request, ports):
    """`await form(rank, **options)` gives a rank of a group of two."""
    kind, hosts = request.param, ports.hosts(2)

    async def form_rank(rank, **changes):
        if kind == "jaccl":
            setup = JacclSetup(rank, cluster.matrix, hosts[0][0], False)
            return await forming.form(setup, options(**changes), library=cluster.library(rank))
        if kind == "rendezvous":
            return await forming.form(RendezvousSetup(hosts[0][0], rank, 2), options(**changes))
        if kind == "mlx":
            changes |= {"wire": "mlx", "key": None}
        return await forming.form(RingSetup(hosts, rank), options(**changes))

    with Cluster(2) as cluster:
        yield form_rank


@pytest.mark.parametrize("rank", [0, 1])
@on_service_loop
async def test_forming_ends_at_form_timeout_and_names_it(form, rank):
    message = r"(?s)within 0.03 s.*raise form_timeout \(NUVEC_DISTRIBUTED_FORM_TIMEOUT\)"
    with pytest.raises(GroupTimeoutError, match=message):
        await form(rank, timeout=1000, form_timeout=0.03)


@on_service_loop
async def test_forming_outlasts_timeout(form):
    started = asyncio.get_running_loop().time()
    with pytest.raises(GroupTimeoutError):
        await form(0, timeout=0.001, form_timeout=0.1)
    assert asyncio.get_running_loop().time() - started > 0.09


@on_service_loop
async def test_form_timeout_bounds_the_cabling(ports):
    root = ports.address()
    with Cluster(2) as cluster:
        setup = JacclSetup(0, cluster.matrix, root, False)
        limits = options(timeout=1000, form_timeout=0.4)
        first = asyncio.create_task(forming.form(setup, limits, library=cluster.library(0)))
        with (
            await formed(form_star(root, 1, 2, options(), purpose=Purpose.JACCL)),
            pytest.raises(GroupTimeoutError, match=r"0\.4 s.*stopped answering.*form_timeout"),
        ):
            await first


class SlowRank:
    """One rank of a ring, whose `ready` is held back until `resume`."""

    def __init__(self, monkeypatch, rank):
        self._is_slow = True
        real = RingForming.status

        def status(state, *args):
            said = real(state, *args)
            held = said.ready and state._rank == rank and self._is_slow
            return Status(reach=said.reach, job=said.job) if held else said

        monkeypatch.setattr(RingForming, "status", status)

    def resume(self):
        self._is_slow = False


@pytest.mark.parametrize("changes", [{"engine": "native"}, {"encrypt": True}], ids=str)
async def test_a_rank_that_has_formed_does_not_lose_neighbours_that_have_not(
    ports, monkeypatch, changes
):
    hosts, slow = ports.hosts(4, wires=2), SlowRank(monkeypatch, 2)
    limits = options(timeout=0.4, form_timeout=20, **changes)
    first, *others = (
        asyncio.wrap_future(service.spawn(forming.form(RingSetup(hosts, rank), limits)))
        for rank in range(4)
    )
    groups = [await first]
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(groups[0].wait_failed(), 2 * limits.timeout)
        assert not others[0].done()
    finally:
        slow.resume()
        groups += await asyncio.gather(*others)
        ends = await asyncio.gather(*(each.barrier() for each in groups), return_exceptions=True)
        await asyncio.gather(*(each.aclose() for each in groups))
    assert ends == [None] * 4


@on_service_loop
async def test_a_direct_link_waits_for_a_rank_that_is_still_forming(ports, monkeypatch):
    hosts, slow = ports.hosts(5), SlowRank(monkeypatch, 3)
    limits = options(timeout=0.5, form_timeout=20)
    first, *others = (asyncio.create_task(form_ring(hosts, rank, limits)) for rank in range(5))
    with await formed(first) as (network,):
        connecting = asyncio.create_task(network.connect(2))
        assert not (await asyncio.wait([connecting], timeout=limits.timeout))[0]
        slow.resume()
        with await formed(*others):
            await connecting


async def test_but_not_for_one_that_has_left_and_forms_its_next_group(ports):
    hosts = [[str(address) for address in host] for host in ports.hosts(4)]
    limits = options(timeout=2, form_timeout=600)
    zero, *others = await asyncio.gather(*(nuvec.init_with(hosts, r, limits) for r in range(4)))
    async with zero:
        for rank in (1, 3, 2):  # The first two cut the ring, so the last goodbye is lost.
            await others[rank - 1].aclose()
        again = asyncio.create_task(nuvec.init_with(hosts, 2, limits))
        with pytest.raises(PeerLostError, match="has left"):
            await asyncio.wait_for(zero.send_object(1, 2), 20)
        again.cancel()
        await asyncio.wait([again])
