"""Both engines' kernels, against a reference that shares no code with either."""

import contextlib
import ctypes
import platform
import struct
import sys

import numpy as np
import pytest

from nuvec import _native
from nuvec.arrays.dtypes import WIDTHS, Conversion, Reduction, Weights
from nuvec.engines import float_mode, kernels
from tests.support.elements import BFLOAT16, ELEMENTS, REDUCIBLE

FLOATS = [dtype for dtype in ELEMENTS if dtype.kind not in "biu"]
HALVES = [np.dtype(np.float16), BFLOAT16]
WEIGHTS = Weights(2, 1, 3)
NAN_BITS = {"float16": 0x7E00, "bfloat16": 0x7FC0, "float32": 0x7FC0 << 16, "float64": 0x7FF8 << 48}


@pytest.fixture(params=[_native.reduce, kernels.reduce], ids=["native", "stream"])
def kernel(request):
    return request.param


def bits(array):
    return array.view(f"u{array.itemsize}")


def reductions_of(dtype):
    if dtype.kind == "c":
        return [Reduction.MAX, Reduction.MIN, Reduction.PRODUCT]
    bitwise = (Reduction.AND, Reduction.OR, Reduction.XOR)
    unfit = bitwise if dtype in FLOATS else (Reduction.MEAN,)
    return [reduction for reduction in Reduction if reduction not in unfit]


def canonical(result, nan=None):
    bits(result)[np.isnan(result) if nan is None else nan] = NAN_BITS[result.dtype.name]
    return result


def widened(x):
    return x.astype(np.promote_types(np.float32, f"f{x.itemsize}"))


def reference(reduction, a, b):
    name = reduction.name.lower()
    if a.dtype == bool:
        a, b = bits(a) != 0, bits(b) != 0
        return a ^ b if name == "xor" else a & b if name in ("min", "product", "and") else a | b
    if a.dtype not in FLOATS:
        bitwise = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
        return (np.add, np.maximum, np.minimum, np.multiply, *bitwise)[reduction](a, b)
    with np.errstate(all="ignore"):
        if name in ("sum", "product"):
            return canonical(a + b if name == "sum" else a * b)
        if name == "mean":
            x, y = widened(a), widened(b)
            total, scaled = 2 * x + y, x / 2 + y / 4
            return canonical(np.where(np.isfinite(total), total / 3, scaled / 0.75).astype(a.dtype))
        x, y = a.astype(np.float64), b.astype(np.float64)
        a_is_larger = (x > y) | ((x == y) & np.signbit(y))
        result = np.where(a_is_larger == (name == "max"), a, b)
        return canonical(result, np.isnan(x) | np.isnan(y))


def run(kernel, reduction, a, b):
    out = np.empty_like(a)
    views = (x.view(np.uint8).data for x in (out, a, b))
    kernel(reduction, REDUCIBLE.index(a.dtype), *views, WEIGHTS)
    return out


def check(kernel, reduction, a, b):
    np.testing.assert_array_equal(
        bits(run(kernel, reduction, a, b)), bits(reference(reduction, a, b))
    )


def random_bits(dtype, count, seed):
    return np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, "u1").view(dtype)


def edges(dtype):
    """Zero, the smallest value, one, infinity, NaN and the largest bits, with their neighbours."""
    width = 8 * dtype.itemsize
    centres = [0, 1 << (width - 1)]
    if dtype in FLOATS:
        infinity, one, nan = bits(np.array([np.inf, 1, np.nan], dtype)).tolist()
        smallest_normal = infinity & -infinity
        centres += [smallest_normal, one, infinity, nan]
    patterns = {
        ((centre + step) ^ sign) % (1 << width)
        for centre in centres
        for step in (-1, 0, 1)
        for sign in (0, 1 << (width - 1))
    }
    return np.array(sorted(patterns), f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_random_bits_and_all_pairs_of_edge_values_give_the_reference_bits(kernel, dtype):
    edge = edges(dtype)
    for reduction in reductions_of(dtype):
        check(kernel, reduction, random_bits(dtype, 20_011, 1), random_bits(dtype, 20_011, 2))
        check(kernel, reduction, np.repeat(edge, len(edge)), np.tile(edge, len(edge)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_float_meets_every_edge_value(kernel, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for number, edge in enumerate(bits(edges(dtype))):
        for reduction in reductions_of(dtype)[: 3 if number % 7 else None]:
            check(kernel, reduction, every, np.full(len(every), edge).view(dtype))


@pytest.mark.parametrize("name", ["f4", "f8"])
def test_complex_numbers_multiply_part_by_part_and_order_as_in_numpy(kernel, name):
    dtype, whole = np.dtype(name), f"c{2 * np.dtype(name).itemsize}"
    values = np.array([0, -0.0, 1, -1.1, np.inf, -np.nan, np.finfo(dtype).max, 1e-40], dtype)
    p, q, r, s = (each.ravel() for each in np.meshgrid(*[values] * 4))
    a, b = (np.stack(parts, axis=1).view(whole).ravel() for parts in ((p, q), (r, s)))
    with np.errstate(all="ignore"):
        product = canonical(np.stack([p * r - q * s, p * s + q * r], axis=1))
    assert run(kernel, Reduction.PRODUCT, a, b).tobytes() == product.tobytes()
    for reduction, ufunc in ((Reduction.MAX, np.maximum), (Reduction.MIN, np.minimum)):
        result = run(kernel, reduction, a, b)
        np.testing.assert_array_equal(result, ufunc(a, b))
        assert result.tobytes() == run(_native.reduce, reduction, b, a).tobytes()


def test_both_engines_convert_to_the_same_bits():
    for conversion in list(Conversion)[1:]:
        before, after = WIDTHS[conversion]
        source = random_bits(np.dtype("u1"), 20_011 * before, 6)
        for divisor in (1, 7):
            native, stream = np.empty((2, 20_011 * after), "u1")
            _native.convert(conversion, native, source, divisor)
            kernels.convert(conversion, stream.data, source.data, divisor)
            np.testing.assert_array_equal(native, stream)


def test_long_float16_sums_that_cannot_overflow_round_as_numpy_does(kernel):
    every = np.arange(1 << 16, dtype=np.uint16)
    moderate = every[every & 0x7FFF < 0x7800].view(np.float16)
    others = [np.roll(moderate, shift) for shift in (0, 1, 1023, 5000, 11 * 1024, 20_000)]
    for other in (*others, np.random.default_rng(3).permutation(moderate)):
        check(kernel, Reduction.SUM, moderate, other)
        check(kernel, Reduction.SUM, moderate, -other)


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
@pytest.mark.parametrize("alias", ["a", "b", "neither"])
def test_any_length_alignment_and_aliasing_writes_the_result_and_nothing_else(kernel, dtype, alias):
    for offset, count in enumerate((0, 1, 3, 7, 31, 33, 64, 65, 129, 4099), start=1):
        a, b = random_bits(dtype, count, 4), random_bits(dtype, count, 5)
        if dtype == np.float16:
            bits(a)[:] &= 0xBFFF  # small enough for the stream engine's shortcut
            bits(b)[:] &= 0xBFFF
        before, after = b"<" * offset, b">" * 70
        for reduction in reductions_of(dtype):
            stores = {
                name: bytearray(before + array.tobytes() + after)
                for name, array in (("a", a), ("b", b), ("neither", np.zeros_like(a)))
            }
            views = {name: memoryview(store)[offset:-70] for name, store in stores.items()}
            kernel(reduction, ELEMENTS.index(dtype), views[alias], views["a"], views["b"], WEIGHTS)
            assert stores[alias] == before + reference(reduction, a, b).tobytes() + after


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_lone_nan_is_made_canonical_wherever_it_sits(kernel, dtype):
    for position in range(67):
        a = np.full(67, np.inf, dtype)
        bits(a)[position] |= 1 | 1 << (8 * dtype.itemsize - 1)
        for reduction in reductions_of(dtype):
            assert bits(run(kernel, reduction, a, a))[position] == NAN_BITS[dtype.name]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_numpy_error_settings_have_no_effect(kernel, dtype):
    edge = edges(dtype)
    a, b = np.repeat(edge, len(edge)), np.tile(edge, len(edge))
    with np.errstate(all="raise"):
        for reduction in reductions_of(dtype):
            check(kernel, reduction, a, b)
        assert set(np.geterr().values()) == {"raise"}


@contextlib.contextmanager
def float_mode_with(setting):
    """Changes the control register through its place in this platform's fenv_t."""
    if platform.machine() == "x86_64":
        offset = 4 if sys.platform == "darwin" else 28
        flags = {"flush": 0x8040, "upward": 0x4000, "truncate": 0x6000}
    else:
        offset = 8 if sys.platform == "darwin" else 0
        flags = {"flush": 1 << 24, "upward": 1 << 22, "truncate": 3 << 22}
    libc = ctypes.CDLL(None)
    saved, changed = ctypes.create_string_buffer(256), ctypes.create_string_buffer(256)
    libc.fegetenv(saved)
    libc.fegetenv(changed)
    struct.pack_into(
        "I", changed, offset, struct.unpack_from("I", saved, offset)[0] | flags[setting]
    )
    libc.fesetenv(changed)
    try:
        yield
    finally:
        libc.fesetenv(saved)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("setting", ["flush", "upward", "truncate"])
def test_the_threads_float_mode_neither_changes_results_nor_is_changed(kernel, dtype, setting):
    edge = edges(dtype)
    subnormals = np.arange(5000, dtype=bits(edge).dtype).view(dtype)
    pairs = [(np.repeat(edge, len(edge)), np.tile(edge, len(edge))), (subnormals, subnormals)]
    for a, b in pairs:
        for reduction in reductions_of(dtype):
            with float_mode_with(setting):
                result = run(kernel, reduction, a, b)
                still_changed = not float_mode.is_default()
            assert still_changed
            np.testing.assert_array_equal(bits(result), bits(reference(reduction, a, b)))
