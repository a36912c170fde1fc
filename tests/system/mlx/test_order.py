"""Calls from several streams or threads pair alike on every rank, or raise."""

import sys

import mlx.core as mx

from tests.support.mlx_jobs import run, start


def test_calls_on_two_streams_pair_in_the_order_that_they_were_queued(tmp_path):
    def body(world):
        totals = []
        for number in range(2):
            with mx.stream(mx.new_stream(mx.cpu)):
                part = mx.array(10.0**number)
                if number == world.rank():  # Each rank is late on another stream.
                    part = part + 0 * (mx.ones((600, 600)) @ mx.ones((600, 600))).sum()
                totals.append(mx.distributed.all_sum(part))
                mx.async_eval(totals[-1])
        return [total.item() for total in totals]

    assert run(tmp_path, 2, body) == [[2, 20]] * 2


def test_threads_that_come_in_another_order_on_each_rank_raise(tmp_path):
    def body(world):
        import threading

        results, turns = [], [threading.Event(), threading.Event()]

        def work(number):
            turns[number].wait()
            try:
                results.append(mx.distributed.all_sum(mx.array(number)).item())
            except RuntimeError as error:
                results.append(str(error))
            turns[1 - number].set()

        threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
        [thread.start() for thread in threads]
        turns[world.rank()].set()
        [thread.join() for thread in threads]
        return results

    for results in run(tmp_path, 2, body):
        assert ["from different threads" in str(result) for result in results] == [True, True]


def test_two_threads_of_a_pool_that_call_at_once_raise(tmp_path):
    def body(world):
        from concurrent.futures import ThreadPoolExecutor

        if world.rank():
            return sys.stdin.read()
        with ThreadPoolExecutor(2) as pool:
            sums = [pool.submit(lambda: mx.distributed.all_sum(mx.ones(1)).item()) for _ in "ab"]
            return [str(each.exception()) for each in sums]

    with start(tmp_path, 2, body) as (calling, _):
        assert ["two threads use the group" in text for text in calling.result()] == [True, True]


def test_threads_may_take_turns_or_have_a_group_each(tmp_path):
    def body(world):
        import threading

        results, both = [], threading.Barrier(2)

        def work(group, value):
            both.wait() if group else None
            results.append(mx.distributed.all_sum(mx.array(value), group=group).item())

        first = threading.Thread(target=work, args=(None, 1), name="on rank 0 only")
        work(None, 1) if world.rank() else (first.start(), first.join())
        jobs = [(world.split(0), 10), (world.split(0), 100)][:: 1 if world.rank() else -1]
        threads = [threading.Thread(target=work, args=jobs[i], name=f"t{i}") for i in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        return sorted(results)

    assert run(tmp_path, 2, body) == [[2, 20, 200]] * 2
