"""No value that was computed from a failed call can be read, and every other value can."""

import sys
import time

import mlx.core as mx
import numpy as np
import pytest

import nuvec.mlx
from tests.support.mlx_jobs import ranks, run, script, start


def _reading(_, folder):
    import copy
    import io
    import operator
    import pickle

    from mlx.core import async_eval, save  # before nuvec.mlx.init
    from mlx.core import eval as evaluate

    class Subclass(mx.array):
        pass

    item, path = mx.array.item, f"{folder}/{nuvec.mlx.init().rank()}"
    reads = {
        **{each.__name__: each for each in (np.array, np.asarray, np.from_dlpack, memoryview)},
        **{each.__name__: each for each in (bytes, bytearray, repr, str, float, int, bool)},
        **{each.__name__: each for each in (complex, operator.index, pickle.dumps)},
        "eval": lambda x: evaluate({"tree": [x]}),
        "async_eval": lambda x: async_eval(x),
        "item": lambda x: item(x),
        "tolist": lambda x: x.tolist(),
        "format": lambda x: f"{x:3d}",
        "nested": lambda x: np.array([x, x]),
        "frombuffer": lambda x: np.frombuffer(x, np.int32),
        "subclass": lambda x: memoryview(Subclass(x)),
        "iteration": lambda x: [each.item() for each in x[None]],
        "copy": lambda x: copy.deepcopy(x).item(),
        "from_dlpack": lambda x: mx.from_dlpack(x).item(),
        "compiled": lambda x: mx.compile(lambda y: y * x + 1)(mx.array(1)).item(),
        "gradient": lambda x: mx.grad(lambda y: y * x)(mx.array(1.0)).item(),
        "sibling": lambda x: mx.divmod(x, mx.array(7))[1].item(),
        "save": lambda x: save(io.BytesIO(), x),
        "savez": lambda x: mx.savez(path, x=x),
        "savez_compressed": lambda x: mx.savez_compressed(path, x),
        "safetensors": lambda x: mx.save_safetensors(path, {"x": x}),
        "gguf": lambda x: mx.save_gguf(path, {"x": x[None]}, {}),
        "export": lambda x: mx.export_function(f"{path}.mlxfn", lambda y: y + x, mx.array(1)),
        "nuvec": lambda x: nuvec.wait(nuvec.Group.single().all_sum(x)),
    }
    good = mx.distributed.all_sum(mx.array(1))
    mx.async_eval(good)
    failed = mx.distributed.all_sum(mx.ones(1 + nuvec.default_group().rank, mx.int32))
    own = mx.array(3) * 2
    middle = failed.sum() + own
    last, lazy, written = middle * 2, middle - 1, mx.zeros(2, mx.int32)
    written[0] = middle
    mx.async_eval(last)

    def wrongly_read():
        wrong = []
        for name, read in reads.items():
            for x in (last, middle, lazy, middle + good, written[1]):
                try:
                    read(x)
                    wrong.append(name)
                except RuntimeError as error:
                    assert str(error).startswith("nuvec.MismatchError"), (name, error)
            for x in (good, own, good + own):
                read(x)
        return wrong

    before = wrongly_read()
    nuvec.mlx.init()
    return before, wrongly_read(), mx.distributed.all_sum(good + own).item()


def test_every_way_to_read_raises_each_time_and_only_for_what_rests_on_the_call(tmp_path):
    path, arguments = script(tmp_path, _reading, str(tmp_path))
    path.write_text(path.read_text().replace("mx.distributed.init()", "None"))
    with ranks(tmp_path, 2, [sys.executable, path, arguments]) as started:
        assert [rank.result() for rank in started] == [[[], [], 16]] * 2


def test_torch_cannot_take_a_failed_value(tmp_path):
    def body(world):
        failed = mx.distributed.all_sum(mx.ones(1 + world.rank()))
        if world.rank():
            return failed.tolist()
        import torch

        return torch.from_dlpack(failed).tolist()

    assert all("MismatchError" in message for message in run(tmp_path, 2, body))


def test_compiling_does_not_take_a_failed_scalar_for_a_constant_that_it_equals(tmp_path):
    def body(world):
        failed = mx.distributed.all_sum(mx.ones(1 + world.rank(), mx.int32))[0]
        mx.async_eval(failed)
        try:
            mx.synchronize()
        except RuntimeError:
            mx.enable_compile()
            return mx.compile(lambda x: [x * -1, x + failed])(mx.array([1, 2]))[1].tolist()

    assert all("MismatchError" in message for message in run(tmp_path, 2, body))


def test_a_failed_value_reaches_no_rank_of_the_next_group(tmp_path):
    def body(world):
        failed = mx.distributed.all_sum(mx.ones(1 + world.rank()))
        mx.async_eval(failed)
        nuvec.wait(nuvec.default_group().wait_failed())
        nuvec.mlx.init()
        return mx.distributed.all_sum(mx.ones(1) if world.rank() else failed).item()

    stale, fresh = run(tmp_path, 2, body)
    assert stale.startswith("nuvec.MismatchError")
    assert fresh.startswith("nuvec.PeerLostError: rank 0 (") and "could not compute" in fresh


@pytest.mark.parametrize("when", ["at once", "other stream", "long graph", "queued", "caught"])
def test_no_rank_gets_a_sum_that_one_cannot_compute_its_part_of(tmp_path, when):
    def body(world, when):
        import contextlib

        matrix = mx.array([[1.0, 2.0], [2.0, 4.0]]) if world.rank() else mx.eye(2)
        part = mx.linalg.inv(matrix, stream=mx.new_stream(mx.cpu) if "other" in when else None)
        if when == "long graph":  # MLX takes the error off the stream while it queues the rest.
            slow = mx.ones((300, 300)) + part[0, 0]
            part = (slow @ slow)[:2, :2]
        with contextlib.suppress(RuntimeError):
            {"queued": mx.async_eval, "caught": mx.eval}.get(when, id)(part)
        total = last = mx.distributed.all_sum(part)
        for _ in range(3000 * (when == "long graph")):
            last = last + 1
        try:
            mx.eval(last)
        except RuntimeError:
            return total.tolist()

    for message in run(tmp_path, 2, body, when):
        assert isinstance(message, str) and ("Inverse" in message or "MLX raised" in message)


def test_an_error_of_mlx_while_a_call_waits_names_the_awaited_rank(tmp_path):
    """That is how Metal's watchdog shows."""

    def body(world):
        if world.rank():
            return sys.stdin.read()
        mx.async_eval(mx.distributed.all_sum(mx.ones(1)))
        session = nuvec._internal.session_of(nuvec.default_group())
        while not session.do(session.driver.sequences.look)[b""].waiting:
            time.sleep(0.01)
        mx.eval(mx.linalg.inv(mx.array([[0.0]]), stream=mx.new_stream(mx.cpu)))

    with start(tmp_path, 2, body) as (waiting, _):
        assert "while it waited for rank 1 (" in waiting.result() and "Inverse" in waiting.result()
