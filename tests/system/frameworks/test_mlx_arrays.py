import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from nuvec.arrays import dtype_of, like, take, take_out

NAMES = [
    *("bool_", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
]


@pytest.fixture(scope="module")
def worker():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
def test_a_lazy_array_is_produced_in_another_thread_and_comes_back(worker, name, shape):
    values = np.arange(1, 1 + np.prod(shape), dtype="i4").reshape(shape)
    x = mx.array(values).astype(getattr(mx, name))
    taken = take(x)
    assert like(x) == (taken.dtype, shape, taken.kind)
    assert taken.dtype == dtype_of(x.dtype) == np.dtype(name)
    data = worker.submit(taken.produce).result()
    assert (data.dtype, data.shape) == (taken.dtype, shape)
    assert data.tobytes() == values.astype(name).tobytes()
    back = taken.kind.wrap(data.copy())
    assert (type(back), back.dtype, back.shape) == (mx.array, x.dtype, shape)
    assert worker.submit(back.tolist).result() == x.tolist()


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: mx.broadcast_to(x[1], (2, 4))],
    ids=["transposed", "sliced", "broadcast"],
)
def test_a_view_gives_the_values_that_it_shows(worker, view, dtype):
    x = view(mx.arange(12).reshape(3, 4).astype(dtype))
    data = worker.submit(take(x).produce).result()
    assert data.flags.c_contiguous
    assert data.astype("f4").tolist() == x.tolist()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_every_bit_survives_the_trip(name):
    bits = np.random.default_rng(0).bytes(1 << 18)
    wrapped = take(mx.array(0)).kind.wrap(np.frombuffer(bits, name))
    assert take(wrapped).produce().tobytes() == bits


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_updating_the_array_after_the_call_does_not_change_the_input(dtype, is_lazy):
    x = mx.array([1, 2], dtype)
    x = x * 1 if is_lazy else x
    data = take(x).produce()
    x += 5
    mx.eval(x)
    assert (data.astype("f4").tolist(), x.tolist()) == ([1, 2], [6, 7])


def test_other_threads_run_while_a_lazy_array_is_computed(worker):
    x = mx.ones((400, 400))
    for _ in range(8):
        x = x @ x / 400
    result = worker.submit(take(x).produce)
    turns = 0
    while not result.done():
        time.sleep(0)
        turns += 1
    assert turns > 20  # With the GIL held, or the work done in `take`, there are one or two.
    assert (result.result() == 1).all()


def test_a_computed_array_is_not_copied_and_needs_no_worker():
    x = mx.arange(100_000)
    assert take(x).array is None
    assert np.shares_memory(np.asarray(x), take(x).produce())
    assert np.shares_memory(np.asarray(x), take(x).array)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[1:], lambda x: x[1, 1], lambda x: x[:0], lambda x: x.T],
    ids=["whole", "rows", "0-d", "empty", "transposed"],
)
def test_a_computed_view_gives_the_values_that_it_shows(view, name):
    values = np.arange(12, dtype="i4").reshape(3, 4)
    mx.eval(x := view(mx.array(values).astype(getattr(mx, name))))
    data = take(x).produce()
    assert (data.shape, data.tobytes()) == (x.shape, view(values).astype(data.dtype).tobytes())


def test_an_array_whose_evaluation_has_failed_raises_when_it_is_produced():
    stream = mx.new_stream(mx.cpu)
    mx.async_eval(x := mx.linalg.inv(mx.zeros((2, 2)), stream=stream))
    mx.async_eval(mx.zeros(1, stream=stream))
    for _ in range(1000):  # Its stream has long finished by the last of these.
        mx.eval(mx.ones(2) + 1)
    taken = take(x)
    with pytest.raises(RuntimeError, match="LU factorization"):
        taken.produce()


def test_the_caller_and_two_calls_may_wait_for_one_array_at_once():
    program = """
from concurrent.futures import ThreadPoolExecutor
import mlx.core as mx
from nuvec.arrays import take

ones = mx.ones((64, 64))
with ThreadPoolExecutor(2) as pool:
    for turn in range(20_000):
        x = ones @ ones
        results = [pool.submit(take(x).produce) for _ in range(2)]
        mx.eval(x + 1 if turn % 2 else x)
        assert all(result.result()[0, 0] == 64 for result in results)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_like_computes_nothing():
    x = mx.ones(3) + 1
    like(x)
    mx.export_to_dot(graph := io.StringIO(), x)
    assert "Add" in graph.getvalue()


def test_an_mlx_array_is_never_written_to():
    with pytest.raises(TypeError, match="out cannot be an MLX array"):
        take_out(mx.zeros(2), np.dtype("f4"), (2,))


def test_a_dtype_that_mlx_lacks_is_not_narrowed():
    with pytest.raises(TypeError, match="MLX has no complex128"):
        take(mx.array(0)).kind.wrap(np.zeros(2, "c16"))
