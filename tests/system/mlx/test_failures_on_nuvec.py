"""What MLX's calls raise."""

import os
import signal
import sys
import time

import mlx.core as mx
import numpy as np
import pytest

import nuvec.mlx
from tests.support.mlx_jobs import run, start

either_wait = pytest.mark.parametrize("synchronizes", [False, True], ids=["eval", "synchronize"])


@either_wait
@pytest.mark.parametrize(
    ("how", "words"), [("SIGKILL", "is gone"), ("SIGSTOP", "has been silent for 3 s")]
)
def test_a_lost_rank_is_named_on_every_other(tmp_path, how, words, synchronizes):
    def body(world, how, synchronizes):
        mx.eval(mx.distributed.all_sum(mx.ones(1)))
        nuvec.wait(nuvec.barrier())
        if world.rank() == 2:
            sys.stdin.read()
            os.kill(os.getpid(), getattr(signal, how))
        total = mx.distributed.all_sum(mx.ones(400_000))
        mx.async_eval(total)
        print("waiting", flush=True)
        mx.synchronize() if synchronizes else mx.eval(total)

    with start(tmp_path, 3, body, how, synchronizes, timeout=3, form_timeout=60) as ranks:
        for rank in ranks[:2]:
            rank.await_output("waiting")
        ranks[2].process.stdin.close()
        for rank in ranks[:2]:
            message = rank.result()
            assert message.startswith("nuvec.PeerLostError: rank 2 (127.0.0.1:"), message
            assert words in message and "during all_sum #1 (float32[400000])" in message


def test_a_killed_rank_is_named_by_peers_that_hold_the_gil(tmp_path):
    def body(world):
        import ctypes

        mx.eval(mx.distributed.all_sum(mx.ones(1)))
        if world.rank() == 1:
            sys.stdin.read()
            os.kill(os.getpid(), signal.SIGKILL)
        mx.async_eval(total := mx.distributed.all_sum(mx.ones(1)))
        print("waiting", flush=True)
        ctypes.PyDLL(None).sleep(2)
        mx.eval(total)

    with start(tmp_path, 2, body) as ranks:
        ranks[0].await_output("waiting")
        ranks[1].process.stdin.close()
        assert ranks[0].result().startswith("nuvec.PeerLostError: rank 1 (")


def test_ranks_that_differ_only_in_shape_disagree(tmp_path):
    def body(world):
        assert mx.distributed.all_sum(mx.ones([1] * world.rank())).item() == 2
        mx.eval(mx.distributed.all_sum(mx.ones((3, 2) if world.rank() else (2, 3))))

    for message in run(tmp_path, 2, body):
        assert "rank 0: all_sum float32[2, 3]\n  rank 1: all_sum float32[3, 2]" in message


@either_wait
def test_ranks_that_disagree_all_raise(tmp_path, synchronizes):
    def body(world, synchronizes):
        total = mx.distributed.all_sum(mx.ones(1000 if world.rank() else 1024))
        try:
            mx.async_eval(total)
            mx.synchronize() if synchronizes else mx.eval(total)
        except RuntimeError:
            assert isinstance(nuvec.wait(nuvec.default_group().wait_failed()), nuvec.MismatchError)
            raise

    for message in run(tmp_path, 4, body, synchronizes):
        assert message.startswith("nuvec.MismatchError: the ranks disagree on operation #0.")
        assert "rank 0: all_sum float32[1024]" in message and "all_sum float32[1000]" in message


def test_nothing_that_was_computed_from_a_failed_call_reaches_another_rank(tmp_path):
    def body(world):
        other = world.split(0)
        if world.rank() == 0:
            mx.eval(mx.distributed.send(mx.ones(4, mx.int32), 1))
            return mx.distributed.recv((4,), mx.float32, 1, group=other).tolist()
        mx.eval(mx.distributed.send(mx.distributed.recv((4,), mx.float32, 0), 0, group=other))

    for message in run(tmp_path, 2, body):
        assert "rank 0: sent int32[4]\n  rank 1: recv of float32[4]" in message


@either_wait
def test_what_a_rank_queued_before_its_exit_completes_and_later_calls_raise(tmp_path, synchronizes):
    def body(world, synchronizes):
        total = mx.distributed.all_sum(mx.ones(2_000_000))
        if world.rank() == 0:
            mx.async_eval(mx.distributed.send(total, 2))
            return None
        assert total.min().item() == 4
        if world.rank() == 2:
            sys.stdin.read()
            assert mx.distributed.recv_like(total, 0).max().item() == 4
        print("went on")
        mx.async_eval(total := mx.distributed.all_sum(total))
        mx.synchronize() if synchronizes else mx.eval(total)

    with start(tmp_path, 4, body, synchronizes) as ranks:
        assert ranks[0].result() is None
        ranks[2].process.stdin.close()
        for rank in ranks[1:]:
            message = rank.result()
            assert message.startswith("nuvec.PeerLostError: rank 0 ("), message
            assert "has left the group" in message and "went on" in rank.output


def test_a_split_group_outlives_the_ranks_that_are_not_in_it(tmp_path):
    def body(world):
        half = world.split(world.rank() % 2)
        if world.rank() % 2:
            sys.stdin.read()
            return mx.distributed.all_sum(mx.ones(1), group=half).item()

    with start(tmp_path, 4, body) as ranks:
        assert [rank.result() for rank in ranks[::2]] == [None, None]
        for rank in ranks[1::2]:
            rank.process.stdin.close()
        assert [rank.result() for rank in ranks[1::2]] == [2, 2]


@pytest.mark.parametrize("wait", ["eval", "synchronize", "item", "numpy", "split", "own handler"])
def test_ctrl_c_ends_a_wait(tmp_path, wait):
    def body(world, wait):
        nuvec.wait(nuvec.barrier())  # which sets SIGINT's handler anew
        if world.rank() == 1:
            sys.stdin.read()
            return mx.distributed.all_sum(mx.ones(1)).item()
        if wait == "own handler":
            signal.signal(signal.SIGINT, lambda *_: sys.exit(print("Interrupt", flush=True)))
        total = mx.distributed.all_sum(mx.ones(1))
        print("waiting", flush=True)
        if wait == "synchronize":
            mx.async_eval(total)
            mx.synchronize()
        if wait == "numpy":
            np.array(total)
        world.split(0) if wait == "split" else total.item() if wait == "item" else mx.eval(total)

    with start(tmp_path, 2, body, wait) as (interrupted, other):
        interrupted.await_output("waiting")
        for _ in range(100):
            time.sleep(0.5)
            if interrupted.output != "waiting\n":
                break
            interrupted.process.send_signal(signal.SIGINT)
        interrupted.process.wait(60)
        assert "Interrupt" in interrupted.output and "RuntimeError" not in interrupted.output
        other.process.stdin.close()
        assert other.result().startswith("nuvec.PeerLostError: rank 0 (")


def test_op_timeout_bounds_a_call(tmp_path):
    def body(world):
        nuvec.wait(nuvec.default_group().aclose())
        nuvec.mlx.init(nuvec.wait(nuvec.init_backend(options=nuvec.Options(op_timeout=0.5))))
        if world.rank() == 1:
            sys.stdin.read()
        mx.eval(mx.distributed.all_sum(mx.ones(1)))

    with start(tmp_path, 2, body) as ranks:
        assert ranks[0].result().startswith("nuvec.GroupTimeoutError: rank 0 (")
        ranks[1].process.stdin.close()
        assert " s for rank 1 (" in ranks[1].result()


def test_after_a_failure_a_second_init_gives_a_group_that_works(tmp_path):
    def body(world):
        failed = mx.distributed.all_sum(mx.ones(1 + world.rank()))
        try:
            mx.eval(failed)
        except RuntimeError:
            again = nuvec.mlx.init()
        assert again is not world and mx.distributed.init() is again
        print([mx.distributed.all_sum(mx.ones(1), group=group).item() for group in (again, None)])
        nuvec.wait(nuvec.barrier())
        mx.eval(mx.distributed.all_sum(mx.ones(1), group=world))

    with start(tmp_path, 2, body) as ranks:
        for rank in ranks:
            assert "MismatchError" in rank.result() and "[2.0, 2.0]" in rank.output


def test_a_thread_with_streams_of_its_own_recovers_again_and_again_and_keeps_nothing(tmp_path):
    def body(world):
        import asyncio
        import gc
        import weakref

        def serve(group, own, named):
            rank, model = nuvec.mlx.init(group).rank(), np.ones(1)
            with mx.stream(own):
                assert (mx.distributed.all_sum(mx.ones(1), stream=named) + 1).item() == 3
                for _ in range(3):  # Each leaves an error on both streams, and nobody takes it.
                    mx.async_eval(mx.distributed.all_sum(mx.ones(1 + rank), stream=named) + 1)
            try:
                raise nuvec.wait(group.wait_failed())
            except nuvec.MismatchError:
                nuvec.wait(group.aclose())
            return weakref.ref(model)

        def work():
            own, local = mx.new_stream(mx.cpu), mx.new_thread_local_stream(mx.cpu)
            names = (None, mx.new_stream(mx.cpu), local, mx.cpu)
            models = [serve(nuvec.wait(nuvec.init_backend()), own, named) for named in names]
            nuvec.mlx.init()
            gc.collect()
            return [model() is None for model in models]

        print(asyncio.run(asyncio.to_thread(work)))
        world.split(0)

    with start(tmp_path, 2, body) as ranks:
        for rank in ranks:
            assert rank.result().startswith("nuvec.GroupClosedError: "), rank.output
            assert "[True, True, True, True]" in rank.output


@pytest.mark.parametrize("where", ["stream", "thread"])
def test_an_exit_runs_the_calls_that_are_queued_on_other_streams(tmp_path, where):
    def body(world, where):
        import atexit
        import threading

        def queue():
            with mx.stream(mx.new_stream(mx.cpu) if where == "stream" else mx.cpu):
                mx.async_eval(mx.distributed.all_sum(mx.distributed.all_sum(mx.ones(1))))

        if world.rank() == 1:
            sys.stdin.read()
            time.sleep(0.3)  # for an exit that does not wait
            return mx.distributed.all_sum(mx.distributed.all_sum(mx.ones(1))).item()
        atexit.register(print, "exiting", flush=True)
        queue() if where == "stream" else threading.Thread(target=queue).start()

    with start(tmp_path, 2, body, where) as ranks:
        ranks[0].await_output("exiting")
        ranks[1].process.stdin.close()
        assert [rank.result() for rank in ranks] == [None, 4]


def test_an_exception_with_work_queued_ends_the_rank_at_once(tmp_path):
    def body(world):
        if world.rank() == 0:
            mx.async_eval([mx.distributed.all_sum(mx.ones(9)) for _ in range(3)])
            raise ValueError("a bug")
        sys.stdin.read()

    with start(tmp_path, 2, body, timeout=600) as ranks:
        assert ranks[0].process.wait(60) == 1
        assert ranks[0].output.endswith("ValueError: a bug\n")


def test_a_forked_child_leaves_the_group_alone(tmp_path):
    def body(world):
        mx.eval(mx.distributed.all_sum(mx.ones(1)))
        if not (child := os.fork()):
            sys.exit(0)
        return os.waitpid(child, 0)[1], mx.distributed.all_sum(mx.ones(1)).item()

    assert run(tmp_path, 2, body) == [[0, 2], [0, 2]]
