"""No value that was computed from a failed call can be read, and every other value can."""

import os
import subprocess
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


@pytest.mark.parametrize("kind", ["function", "object"])
def test_compiling_does_not_take_a_failed_scalar_for_a_constant_that_it_equals(tmp_path, kind):
    def body(world, kind):
        import functools

        def function(x):
            return [x * -1, x + failed]

        failed = mx.distributed.all_sum(mx.ones(1 + world.rank(), mx.int32))[0]
        mx.async_eval(failed)
        try:
            mx.synchronize()
        except RuntimeError:
            mx.enable_compile()
            compiled = mx.compile(functools.partial(function) if kind == "object" else function)
            return compiled(mx.array([1, 2]))[1].tolist()

    assert all("MismatchError" in message for message in run(tmp_path, 2, body, kind))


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


# Holds the main thread up between taking an error off a stream and throwing it. During `vfork` it
# neither sleeps nor runs, like one that waits for a core.
_SLOW_THROW = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

void *__cxa_allocate_exception(size_t bytes) {
    void *(*own)(size_t) = dlsym(dlopen("libstdc++.so.6", RTLD_LAZY), __func__);
    if (getenv("SLOW_THROW") && gettid() == getpid() && !vfork()) usleep(1500000), _exit(0);
    return own(bytes);
}
"""


def test_no_rank_gets_a_sum_while_the_error_of_its_part_is_about_to_be_thrown(
    tmp_path, monkeypatch
):
    def body(world):
        square = mx.ones((200, 200))
        matrix = (square @ square)[:2, :2] if world.rank() else mx.eye(2)
        part = mx.linalg.inv(matrix)
        for _ in range(10):  # MLX queues more, and so takes the error, once one of these has run.
            part = part + 0
        part = square + part[0, 0]
        last = mx.distributed.all_sum(part @ part)
        for _ in range(1000 * world.rank()):
            last = last + 0
        os.environ["SLOW_THROW"] = "1"
        return last[0, 0].item()

    library = tmp_path / "slow_throw.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=_SLOW_THROW, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    assert all(
        "Inverse" in str(each) or "MLX raised" in str(each) for each in run(tmp_path, 2, body)
    )


def test_an_array_that_mlx_could_not_compute_is_not_sent_once_its_error_is_caught(tmp_path):
    def body(world, folder):
        import contextlib

        def inverse():
            return mx.linalg.inv(mx.ones((2, 2)) if world.rank() else mx.eye(2))

        def loaded():
            mx.save(path := f"{folder}/{world.rank()}.npy", mx.ones(1000))
            if world.rank():
                os.truncate(path, 1000)
            return mx.load(path)

        sent = []
        for make in (inverse, loaded):
            for catch in (
                lambda part: mx.eval(part + 1),
                lambda part: (mx.async_eval(part), mx.synchronize()),
                lambda part: (mx.async_eval(part + 1), mx.eval(mx.ones(2) + 1)),
            ):
                with contextlib.suppress(RuntimeError):
                    catch(part := make())
                with contextlib.suppress(RuntimeError):
                    sent.append(mx.distributed.all_sum(part).sum().item())
                nuvec.mlx.init()
                with contextlib.suppress(RuntimeError):  # which may not have been raised yet
                    mx.synchronize()
        return sent

    assert run(tmp_path, 2, body, str(tmp_path)) == [[], []]


def test_an_error_of_mlx_spares_what_it_was_computed_from(tmp_path):
    def body(world):
        total, own = mx.distributed.all_sum(mx.ones((2, 2))), mx.ones(1) + 1
        try:
            mx.eval(own, mx.linalg.inv(total))
        except RuntimeError:
            regular = mx.linalg.inv(total - 2 + mx.eye(2))
            return own.item(), mx.distributed.all_sum(regular).tolist()

    assert run(tmp_path, 2, body) == [[2, [[2, 0], [0, 2]]]] * 2


def test_an_operation_that_mlx_refuses_to_queue_spares_what_was_loaded(tmp_path):
    def body(world, path):
        mx.save(path, mx.ones(1))
        weights = mx.load(path)
        try:
            mx.eval(mx.hadamard_transform(mx.ones(4, mx.float64) * weights))
        except ValueError:
            return weights.item()

    assert run(tmp_path, 1, body, str(tmp_path / "weights.npy")) == [1]


def test_a_failed_call_spares_what_was_loaded_beside_it(tmp_path):
    def body(world, folder):
        mx.save(path := f"{folder}/{world.rank()}.npy", mx.ones(1 + world.rank()))
        weights = mx.load(path)
        mx.async_eval(mx.distributed.all_sum(weights))
        try:
            mx.synchronize()
        except RuntimeError:
            return weights.tolist()

    assert run(tmp_path, 2, body, str(tmp_path)) == [[1], [1, 1]]


def test_an_error_of_mlx_while_a_call_waits_names_the_awaited_rank(tmp_path):
    """That is how Metal's watchdog shows."""

    def body(world):
        if world.rank():
            return sys.stdin.read()
        mx.async_eval(mx.distributed.all_sum(mx.ones(1)))
        session = nuvec.api.group.session_of(nuvec.default_group())
        while not session.do(session.driver.strands.look)[b""].waiting:
            time.sleep(0.01)
        mx.eval(mx.linalg.inv(mx.array([[0.0]]), stream=mx.new_stream(mx.cpu)))

    with start(tmp_path, 2, body) as (waiting, _):
        assert "while it waited for rank 1 (" in waiting.result() and "Inverse" in waiting.result()
