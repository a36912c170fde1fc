"""The first forming of a job with `min_size`, and what it refuses."""

import asyncio
import concurrent.futures
import contextlib
import gc
import weakref

import pytest

import nuvec
from nuvec import Options, testing
from nuvec.api import forming
from nuvec.api.forming import Forming
from nuvec.api.group import session_of
from nuvec.api.internal import members
from nuvec.config.environment import RingSetup
from nuvec.forming import tcp
from nuvec.net import service
from nuvec.testing.isolation import isolated
from tests.forming.test_ring import fake_resolver
from tests.support.clusters import JACCL_RING
from tests.support.forming import options, until


@pytest.fixture
def join(ports):
    hosts = [[str(address) for address in host] for host in ports.hosts(3)]

    def join_as(rank, **changes):
        settings = options(**{"min_size": 2, **changes})
        return asyncio.ensure_future(nuvec.init_with(hosts, rank, settings))

    with isolated():
        yield join_as


async def form_without_the_rest(join, late, early):
    """Only `late` has a short `form_timeout`, and it asks again if the machine is too loaded."""
    waiting = join(early)
    while True:
        with contextlib.suppress(nuvec.GroupTimeoutError):
            return [await join(late, form_timeout=0.5), await waiting]


async def test_it_starts_with_those_that_came_and_joining_needs_the_key(join):
    groups = await form_without_the_rest(join, 1, 2)
    assert [group.members for group in groups] == [(1, 2)] * 2
    wrong = join(0, key="another key that is long enough")
    with pytest.raises(nuvec.AuthenticationError):
        await wrong
    with pytest.raises(nuvec.ConfigError, match="min_size"):
        await join(0, min_size=None)
    with pytest.raises(nuvec.ConfigError, match=r"has min_size=2, and rank 0 min_size=3"):
        await join(0, min_size=3)
    assert all(group.health() and not group.joining for group in groups)
    with pytest.raises(nuvec.ConfigError, match="Close its group first"):
        await join(2)
    newcomer = join(0)
    await until(lambda: groups[0].joining)
    groups = await asyncio.gather(newcomer, *(group.regroup() for group in groups))
    assert [(group.rank, group.epoch) for group in groups] == [(0, 1), (1, 1), (2, 1)]


async def test_another_min_size_turns_away_only_the_rank_that_has_it(ports):
    hosts = [[str(address) for address in host] for host in ports.hosts(4)]

    def join(rank, **changes):
        settings = options(**{"min_size": 2, **changes})
        return asyncio.ensure_future(nuvec.init_with(hosts, rank, settings))

    with isolated():
        groups = await form_without_the_rest(join, 0, 1)
        right = join(2)
        await until(lambda: groups[0].joining)
        with pytest.raises(nuvec.ConfigError, match="rank 3 min_size=3"):
            await join(3, min_size=3)
        groups = await asyncio.gather(right, *(group.regroup() for group in groups))
        assert {group.members for group in groups} == {(0, 1, 2)}


async def test_the_ports_are_freed_by_a_cancel_and_some_time_after_a_close(join):
    waiting = join(0)
    await until(lambda: members)
    waiting.cancel()
    await until(lambda: not members)
    groups = await form_without_the_rest(join, 0, 1)
    await asyncio.gather(*(group.aclose() for group in groups))
    await until(lambda: [member.setup.rank for member in members] == [1])


async def test_a_cancel_just_as_a_view_is_abandoned_ends_the_wait(join, monkeypatch):
    async def stall(settings, attempt):
        task = asyncio.current_task()
        member = next(each for each in members if each.setup.rank == attempt.rank)
        service.loop().call_soon(lambda: (member._attempt.cancel(), task.cancel()))
        await asyncio.Event().wait()

    attempts = []
    monkeypatch.setattr(tcp, "_form_roster", lambda *args: attempts.append(args[1]) or stall(*args))
    waits = [join(rank) for rank in range(3)]
    done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(done.pop().exception(), concurrent.futures.CancelledError)
    for wait in waits:
        wait.cancel()
    await asyncio.gather(*waits, return_exceptions=True)
    assert len(attempts) == len({attempt.rank for attempt in attempts})


@pytest.mark.parametrize("is_swallowed", [False, True])
async def test_a_group_that_forms_as_it_is_cancelled_gives_up_its_port(ports, is_swallowed):
    async def form():
        while True:
            with contextlib.suppress(nuvec.GroupTimeoutError):
                groups.append(await forming.form(setup, options(min_size=1, form_timeout=0.2)))
                break
        if is_swallowed:  # as by a cancel scope that ends at the same moment
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        return groups[0]

    setup, groups = RingSetup(ports.hosts(2), 0), []
    with isolated():
        attempt = Forming(form())
        await until(lambda: groups)
        attempt.call_off()
        await until(lambda: not (groups[0].health() or members))


async def test_ranks_whose_names_are_all_loopback_may_share_a_port(ports, monkeypatch):
    fake_resolver(monkeypatch, {"a.test": ["127.0.0.1"], "b.test": ["::1"]})
    port = ports.address().port
    hosts = [[f"a.test:{port}"], [f"b.test:{port}"]]
    with isolated():
        joins = (nuvec.init_with(hosts, rank, options(min_size=2)) for rank in range(2))
        assert [group.members for group in await asyncio.gather(*joins)] == [(0, 1)] * 2


async def test_a_group_that_has_been_replaced_is_freed(join):
    old = []
    for _ in range(3):
        groups = await asyncio.gather(*map(join, range(3)))
        old.append([weakref.ref(session_of(group)) for group in groups])
        await asyncio.gather(*(group.aclose() for group in groups))
    gc.collect()
    assert not any(session() for session in old[0])


async def test_the_same_ports_serve_a_job_without_min_size_at_once(join):
    for min_size in (2, None):
        groups = await asyncio.gather(*(join(rank, min_size=min_size) for rank in range(3)))
        await asyncio.gather(*(group.aclose() for group in groups))


@pytest.mark.parametrize("value", [0, -1, 1.5, "2", True])
def test_min_size_is_a_count(value):
    with pytest.raises(nuvec.ConfigError, match="min_size must be a whole number"):
        Options(min_size=value)


async def test_what_cannot_heal_says_so(join, monkeypatch):
    with pytest.raises(nuvec.ConfigError, match="more than the 3 rank"):
        await join(0, min_size=4)
    with pytest.raises(nuvec.ConfigError, match=r"mlx.*min_size"):
        await join(0, wire="mlx", key=None)
    with JACCL_RING.job(4, min_size=2) as job, pytest.raises(nuvec.ConfigError, match="JACCL ring"):
        await job.form()
    monkeypatch.setenv("NUVEC_DISTRIBUTED_MIN_SIZE", "2")
    with pytest.raises(nuvec.ConfigError, match="more than the 1 rank"):
        await nuvec.init_backend()


async def test_blocking_code_heals_too():
    def body(group):
        nuvec.wait(group.barrier())
        if group.rank == 1:
            testing.kill(group)
            return None
        nuvec.wait(group.wait_failed())
        return nuvec.wait(nuvec.wait(nuvec.init_backend()).regroup()).members

    results = await testing.run(body, 3, options=Options(min_size=2))
    assert results == [(0, 2), None, (0, 2)]
