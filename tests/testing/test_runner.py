"""`local_groups` and `run`, with every rank in this process."""

import asyncio
import math
import socket
import time
import traceback

import anyio
import numpy as np
import pytest
import trio

import nuvec
from nuvec import ConfigError, GroupClosedError, Options, PeerLostError
from nuvec.api.group import session_of
from nuvec.api.internal import address_of
from nuvec.testing import local_groups, run

backends = pytest.mark.parametrize("backend", ["ring", "jaccl"])


async def sum_ranks(group):
    return group.rank, int(await nuvec.all_sum(np.array(group.rank)))


@backends
@pytest.mark.parametrize("size", [1, 2, 4, 9])
async def test_local_groups_are_real_and_close_with_their_block(backend, size):
    async with local_groups(size, backend=backend) as groups:
        assert [(g.rank, g.size, g.backend) for g in groups] == [
            (rank, size, backend) for rank in range(size)
        ]
        assert await asyncio.gather(*(g.all_sum(np.ones(1)) for g in groups)) == [size] * size
        assert nuvec.default_group().size == 1 and nuvec.default_group() not in groups
    assert {type(group.health().error) for group in groups} == {GroupClosedError}


@backends
async def test_an_error_leaves_the_block_as_it_is_and_nothing_unfinished_holds_it(backend, caplog):
    with pytest.raises(KeyError):
        async with local_groups(3, backend=backend, options=Options(timeout=1000)) as groups:
            groups[0].barrier().close()
            waiting = groups[1].recv_array(2)
            raise KeyError
    with pytest.raises(GroupClosedError):
        await waiting
    await groups[0].aclose()
    assert not caplog.records


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        (Options(engine="stream"), "stream"),
        (Options(encrypt=True), "native"),
        (Options(wire="mlx"), "native"),
        (Options(key=None), "native"),
    ],
    ids=["stream", "tls", "mlx", "no-key"],
)
async def test_the_options_count_and_the_environment_does_not(monkeypatch, options, engine):
    for name in ("MLX_HOSTFILE", "MLX_RANK", "NUVEC_DISTRIBUTED_ENGINE"):
        monkeypatch.setenv(name, "nonsense")

    async def body(group):
        return group.engine, await sum_ranks(group)

    assert await run(body, 2, options=options) == [(engine, (0, 1)), (engine, (1, 1))]


async def test_each_job_has_its_own_key_and_keeps_its_ports():
    async with local_groups(2) as (one, _), local_groups(2) as (other, _):
        sessions = session_of(one), session_of(other)
        assert len({session.options.key for session in sessions} - {None}) == 2
        host, port = address_of(one, 0).split(":")
        with socket.socket() as intruder, pytest.raises(OSError, match="in use"):
            intruder.bind((host, int(port)))


@pytest.mark.parametrize(
    ("size", "arguments", "error", "words"),
    [
        (0, {}, ValueError, "at least 1"),
        (2.0, {}, TypeError, "whole number"),
        (True, {}, TypeError, "whole number"),
        (2, {"backend": "mpi"}, ConfigError, "'mpi'"),
        (2, {"options": {"timeout": 1}}, TypeError, "nuvec.Options"),
        (2, {"backend": "jaccl", "options": Options(engine="stream")}, ConfigError, "native"),
    ],
)
async def test_a_wrong_argument_is_named(size, arguments, error, words):
    with pytest.raises(error, match=words):
        await run(sum_ranks, size, **arguments)


async def test_the_function_must_be_callable():
    with pytest.raises(TypeError, match="async function"):
        await run(3, 2)


@pytest.mark.every_loop
@backends
async def test_a_rank_and_its_tasks_and_threads_get_that_ranks_group(backend):
    async def application():
        group = await nuvec.init_backend(True, "jaccl", options=Options(key="the real job's key"))
        assert group is nuvec.default_group() is await asyncio.to_thread(nuvec.default_group)
        return group, await sum_ranks(group)

    async def body(group):
        await asyncio.sleep(0.002 * (3 - group.rank))  # so that they end in another order
        found, result = await asyncio.create_task(application())
        assert found is group
        return result

    assert await run(body, 3, backend=backend) == [(0, 3), (1, 3), (2, 3)]
    assert nuvec.default_group().size == 1


def test_it_runs_on_trio():
    assert trio.run(run, sum_ranks, 2) == [(0, 1), (1, 1)]


async def test_a_rank_that_has_returned_stays_in_the_group():
    async def body(group):
        if group.rank == 1:
            with pytest.raises(nuvec.GroupTimeoutError):
                await group.recv_array(0, timeout=0.1)
        return bool(group.health())

    assert await run(body, 2) == [True, True]


async def test_the_first_failure_cancels_the_rest_and_is_raised_as_it_is():
    cancelled = []

    async def body(group):
        try:
            # Rank 2 can fail before another rank has returned from this one.
            await group.barrier()
            assert group.rank != 2, "its own words"
            await group.barrier()
        except asyncio.CancelledError:
            cancelled.append(group.rank)
            raise

    with pytest.raises(AssertionError, match="its own words") as caught:
        await run(body, 4)
    assert caught.value.__notes__ == ["Raised on rank 2 of 4."]
    assert traceback.extract_tb(caught.tb)[-1].name == "body"
    assert sorted(cancelled) == [0, 1, 3]


@pytest.mark.parametrize("block", [lambda g: g, lambda g: g.tagged("t")], ids=["close", "abort"])
async def test_errors_that_a_failure_causes_on_its_way_out_do_not_hide_it(block):
    told = asyncio.Event()

    async def body(group):
        try:
            async with block(group) as view:
                if group.rank == 1:
                    raise KeyError
                await view.barrier()
        except KeyError:
            await told.wait()
            raise
        finally:
            told.set()

    with pytest.raises(KeyError):
        await run(body, 3)


async def test_a_lost_peer_is_the_failure_when_no_rank_has_another():
    async def body(group):
        await (group.aclose() if group.rank else group.barrier())

    with pytest.raises(PeerLostError, match="has left"):
        await run(body, 2)


async def test_a_stray_cancel_is_a_failure_and_no_result():
    async def body(group):
        task = asyncio.create_task(asyncio.Event().wait())
        task.cancel()
        await task

    with pytest.raises(RuntimeError, match="was cancelled"):
        await run(body, 2)


@backends
@pytest.mark.parametrize("seconds", [0, 0.001, 0.003, 0.01, 0.1])
async def test_cancelling_at_any_moment_leaves_nothing_open(backend, seconds):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(seconds):
            await run(lambda group: anyio.sleep(math.inf), 4, backend=backend)


async def test_a_cancel_is_not_lost_in_the_turn_in_which_the_ranks_are_polled():
    async def body(group):
        await asyncio.sleep(0)
        limit.reschedule(asyncio.get_running_loop().time() + 0.1)
        time.sleep(0.15)  # so that both timers are due at once
        await asyncio.sleep(5)

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await run(body, 1)


async def test_a_task_that_outlives_its_rank_cannot_form_again():
    ended = asyncio.Event()

    async def straggler():
        await ended.wait()
        await nuvec.init_backend()

    async def body(group):
        return asyncio.create_task(straggler())

    tasks = await run(body, 2)
    ended.set()
    for task in tasks:
        with pytest.raises(GroupClosedError, match="has ended"):
            await task
