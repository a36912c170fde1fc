"""`mx.distributed` inside a `BatchService`, where no abort reaches a rank that waits in MLX."""

import mlx.core as mx
import pytest

import nuvec
from tests.support.mlx_jobs import run


@pytest.mark.parametrize("fault", ["rank 0", "rank 2", "shape"])
def test_a_failed_step_fails_its_batch_and_the_model_is_loaded_again(tmp_path, fault):
    def body(world, fault):
        import asyncio

        from nuvec.serving import BatchService

        loads = []

        def load(group):
            loads.append(mx.distributed.all_sum(mx.array(1)).item())

            def step(batch):
                (sequence,) = batch
                x = sequence.args[0]
                if x == f"rank {group.rank}":
                    raise ValueError("a bad request")
                x = [x] if isinstance(x, int) else [0] * (1 + group.rank * (x == "shape"))
                sequence.emit(mx.distributed.all_sum(mx.array(x)).tolist())
                sequence.finish()

            return step

        async def main():
            service = BatchService(load, max_batch=1)
            if world.rank():
                return await service.work()
            async with service:
                calls = map(service.call, [1, fault, 2, fault, 3])
                answers = await asyncio.gather(*calls, return_exceptions=True)
            return [each if isinstance(each, list) else repr(each) for each in answers]

        answers = asyncio.run(main())
        return loads, answers

    loads, (answers, *_) = zip(*run(tmp_path, 3, body, fault), strict=True)
    assert loads == ([3, 3, 3],) * 3
    assert answers[::2] == [[[3]], [[6]], [[9]]]
    cause = "MismatchError" if fault == "shape" else f"{fault} raised ValueError: a bad request"
    assert all(each.startswith("HandlerError") and cause in each for each in answers[1::2]), answers


@pytest.mark.parametrize("way", ["step", "run_sync", "on the loop"])
def test_a_wait_in_mlx_for_a_rank_that_has_returned_or_raised_fails_the_request(tmp_path, way):
    def body(world, way):
        import asyncio

        from nuvec.serving import BatchService, HandlerError, Service, run_sync

        def work(x, fault=None, culprit=None):
            if world.rank() == culprit:
                return None if fault == "returns" else 1 / 0
            return [mx.distributed.all_sum(mx.array(x)).item()]

        def step(batch):
            for item in work(*batch[0].args) or ():
                batch[0].emit(item)
            batch[0].finish()

        async def handler(group, *args):
            return await run_sync(work, *args) if way == "run_sync" else work(*args)

        async def main():
            service = BatchService(lambda group: step) if way == "step" else Service(handler)
            if world.rank():
                return await service.work()
            answers = []
            async with service:
                for fault in [("returns", 0), ("returns", 2), ("raises", 2)]:
                    try:
                        answers.append(await service.call(-100, *fault))
                    except nuvec.NuvecError as error:
                        answers.append([isinstance(error, HandlerError), str(error)])
                    while not service.health() or service.health().running:
                        await asyncio.sleep(0.01)
                    answers.append(await service.call(1))
            return answers

        return asyncio.run(main())

    answers, *_ = run(tmp_path, 3, body, way)
    assert answers[1::2] == [[3]] * 3
    for (is_handlers, text), culprit in zip(answers[::2], (0, 2, 2), strict=True):
        assert f"rank {culprit}" in text and (is_handlers or way == "on the loop"), text


def test_a_rank_that_has_returned_with_its_call_still_queued_is_waited_for(tmp_path):
    def body(world):
        import asyncio

        from nuvec.serving import BatchService, watch

        watch.STUCK_SECONDS = 0.1

        def step(batch):
            x = mx.ones(1)
            if world.rank():
                slow = mx.eye(700)
                for _ in range(12):
                    slow = slow @ slow
                mx.async_eval(mx.distributed.all_sum(x * slow[0, 0]))
            else:
                batch[0].emit(mx.distributed.all_sum(x).item())
            batch[0].finish()

        async def main():
            service = BatchService(lambda group: step)
            if world.rank():
                return await service.work()
            async with service:
                return await service.call()

        return asyncio.run(main())

    assert run(tmp_path, 2, body)[0] == [2]
