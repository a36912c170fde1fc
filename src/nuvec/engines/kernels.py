"""The stream engine's reductions: the same bits as the C kernels, from NumPy alone.

NumPy's own results differ in a NaN's bits and in which zero is the larger, so floats are compared
as integers here, and sums are searched for NaNs afterwards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import Conversion, DType, NDArray, Reduction, Weights, next_power_of_two
from nuvec.engines import float_mode

_Kernel: TypeAlias = Callable[[memoryview, memoryview, memoryview], None]

# Below this many elements, NumPy's float16 loop beats the fixed cost of `_add_finite_halves`.
_FEW_HALVES = 4096
_EVEN = Weights()
_MEAN = Reduction.MEAN


def reduce(
    reduction: int,
    element: int,
    out: memoryview,
    a: memoryview,
    b: memoryview,
    weights: Weights = _EVEN,
) -> None:
    """Sets `out` to `a` combined with `b`: flat byte views of one length, at any alignment.

    `reduction` is a `Reduction` and `element` an index in `ELEMENTS`. `out` may be `a` or `b`, but
    may not overlap them otherwise. Scratch memory is a few times their length.
    """
    if not out:
        return
    if reduction == _MEAN:
        _floats(dtypes.ELEMENTS[element]).mean(out, a, b, weights)
    else:
        _kernels_for(element)[reduction](out, a, b)


def convert(conversion: int, out: memoryview, source: memoryview, divisor: int) -> None:
    """Sets `out` to `source` after a `Conversion`. They may not overlap."""
    if out:
        name, converter = _CONVERTERS[conversion]
        with _plain_arithmetic():
            converter(_floats(name), out, source, divisor)


@contextlib.contextmanager
def _plain_arithmetic() -> Iterator[None]:
    mode = contextlib.nullcontext() if float_mode.is_default() else float_mode.default()
    with np.errstate(all="ignore"), mode:
        yield


def _apply(ufunc: np.ufunc, dtype: DType, out: memoryview, a: memoryview, b: memoryview) -> None:
    ufunc(np.frombuffer(a, dtype), np.frombuffer(b, dtype), out=np.frombuffer(out, dtype))


def _apply_to_bools(ufunc: np.ufunc, out: memoryview, a: memoryview, b: memoryview) -> None:
    # As bytes, since NumPy's bool loops may assume that true is 1.
    combined = ufunc(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8))
    np.not_equal(combined, 0, np.frombuffer(out, np.bool_))


def _xor_bools(out: memoryview, a: memoryview, b: memoryview) -> None:
    x, y = np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)
    np.not_equal(x != 0, y != 0, np.frombuffer(out, np.bool_))


def _divide(total: NDArray, scaled: Callable[[float], NDArray], divisor: int) -> NDArray:
    """`total` over `divisor`. Where it is not finite, `scaled(scale)` stands in for it."""
    mean: NDArray = total / divisor
    if not (finite := np.isfinite(total)).all():
        scale = 1 / next_power_of_two(divisor)
        np.copyto(mean, scaled(scale) / (divisor * scale), where=~finite)
    return mean


class _Floats:
    """The kernels of one float format."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.wide = np.dtype(f"f{max(4, dtype.itemsize)}")  # for all arithmetic but plain sums
        self.bits = np.dtype(f"i{dtype.itemsize}")
        self.infinity, self.nan = np.array([np.inf, np.nan], dtype).view(self.bits)
        self.all_but_sign = self.bits.type(np.iinfo(self.bits).max)

    def sum(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        with np.errstate(all="ignore"):
            if float_mode.is_default():
                self._add(out, a, b)
            else:
                with float_mode.default():
                    self._add(out, a, b)

    def max(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        self._choose(np.maximum, out, a, b)

    def min(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        self._choose(np.minimum, out, a, b)

    def product(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        with _plain_arithmetic():
            self.store(out, self.load(a) * self.load(b))

    def mean(self, out: memoryview, a: memoryview, b: memoryview, weights: Weights) -> None:
        def total(scale: float) -> NDArray:
            return x * (weights.a * scale) + y * (weights.b * scale)

        with _plain_arithmetic():
            x, y = self.load(a), self.load(b)
            self.store(out, _divide(total(1), total, weights.divisor))

    def widen(self, out: memoryview, source: memoryview, divisor: int) -> None:
        _floats(f"float{8 * self.wide.itemsize}").store(out, self.load(source))

    def narrow(self, out: memoryview, source: memoryview, divisor: int) -> None:
        self.store(out, np.frombuffer(source, self.wide) / divisor)

    def pair(self, out: memoryview, source: memoryview, divisor: int) -> None:
        x = self.load(source)
        pairs = np.stack([x, x * (1 / next_power_of_two(divisor))], axis=1)
        _floats(f"float{8 * self.wide.itemsize}").store(out, pairs.ravel())

    def unpair(self, out: memoryview, source: memoryview, divisor: int) -> None:
        pairs = np.frombuffer(source, self.wide)
        self.store(out, _divide(pairs[::2], lambda scale: pairs[1::2], divisor))

    def load(self, data: memoryview) -> NDArray:
        return np.frombuffer(data, self.dtype).astype(self.wide, copy=False)

    def store(self, out: memoryview, values: NDArray) -> None:
        """Round `values` into `out`, with the one NaN."""
        np.copyto(np.frombuffer(out, self.dtype), values, casting="unsafe")
        largest = values.item(values.argmax())
        if largest != largest:
            np.frombuffer(out, self.bits)[np.isnan(values)] = self.nan

    def _add(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        total = np.frombuffer(out, self.dtype)
        np.add(np.frombuffer(a, self.dtype), np.frombuffer(b, self.dtype), total)
        # The cheapest search for a NaN: argmax stops at the first.
        largest = total.item(total.argmax())
        if largest != largest:
            total.view(self.bits)[np.isnan(total)] = self.nan

    def _choose(self, ufunc: np.ufunc, out: memoryview, a: memoryview, b: memoryview) -> None:
        x, y, result = (np.frombuffer(view, self.bits) for view in (a, b, out))
        magnitudes = np.maximum(x & self.all_but_sign, y & self.all_but_sign)
        # Floats order as their bits do, backwards where both are negative: inverting both there
        # turns the order round.
        invert = x & y
        invert >>= 8 * self.bits.itemsize - 1
        np.bitwise_xor(ufunc(x ^ invert, y ^ invert), invert, result)
        if _largest(magnitudes) > self.infinity:
            result[magnitudes > self.infinity] = self.nan


class _ShortFloats(_Floats):
    """16-bit floats, for which NumPy's own search for a NaN is slow."""

    def _add(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        _apply(np.add, self.dtype, out, a, b)
        total = np.frombuffer(out, self.bits)
        magnitudes = total & self.all_but_sign
        if _largest(magnitudes) > self.infinity:
            total[magnitudes > self.infinity] = self.nan


class _Halves(_ShortFloats):
    """float16, which NumPy adds one element at a time."""

    _BITS_OF_32768 = 0x7800

    def _add(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        x, y = np.frombuffer(a, self.bits), np.frombuffer(b, self.bits)
        if len(x) >= _FEW_HALVES and self._cannot_overflow(x) and self._cannot_overflow(y):
            _add_finite_halves(np.frombuffer(out, self.bits), x, y)
        else:
            super()._add(out, a, b)

    def _cannot_overflow(self, halves: NDArray) -> bool:
        return _largest(halves & self.all_but_sign) < self._BITS_OF_32768


def _add_finite_halves(out: NDArray, x: NDArray, y: NDArray) -> None:
    """Adds float16 bits whose sums are all finite, in whole-array integer steps."""
    total, scratch = _scaled_singles(x), _scaled_singles(y)
    np.add(total.view(np.float32), scratch.view(np.float32), total.view(np.float32))
    # Drop 13 bits, rounding to nearest with ties to even.
    np.right_shift(total, 13, scratch)
    scratch &= 1
    total += scratch
    total += 0xFFF
    total >>= 13
    np.copyto(out, total, casting="unsafe")
    # The sign has ended up in bits 18 and above, and belongs in bit 15.
    total >>= 18
    out |= total.astype(np.int16) & np.int16(-0x8000)


def _scaled_singles(halves: NDArray) -> NDArray:
    """The bits of float32 values 2**112 times smaller, which is the same exponent field."""
    singles = halves.astype(np.int32)
    singles <<= 13
    singles &= ~0x70000000
    return singles


def _largest(integers: NDArray) -> int:
    largest: int = integers.item(integers.argmax())  # a third of the fixed cost of `max`
    return largest


class _Complex:
    """Part by part, since NumPy's own product fuses operations on some CPUs."""

    def __init__(self, parts: _Floats) -> None:
        self._parts = parts

    def product(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        (p, q), (r, s) = self._split(a), self._split(b)
        with _plain_arithmetic():
            self._parts.store(out, np.stack([p * r - q * s, p * s + q * r], axis=1).ravel())

    def max(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        self._choose(out, a, b, larger=True)

    def min(self, out: memoryview, a: memoryview, b: memoryview) -> None:
        self._choose(out, a, b, larger=False)

    def _split(self, data: memoryview) -> NDArray:
        return self._parts.load(data).reshape(-1, 2).T

    def _choose(self, out: memoryview, a: memoryview, b: memoryview, larger: bool) -> None:
        """By the parts' values, the real one first, and only then by the signs of their zeros."""
        (p, q), (r, s) = self._split(a), self._split(b)
        with _plain_arithmetic():
            above = np.where(np.signbit(p) != np.signbit(r), np.signbit(r), np.signbit(s))
            above = np.where(p != r, p > r, np.where(q != s, q > s, above))
            nan = np.isnan(p) | np.isnan(q) | np.isnan(r) | np.isnan(s)
        x, y, result = (np.frombuffer(v, self._parts.bits).reshape(-1, 2) for v in (a, b, out))
        result[...] = np.where((above == larger)[:, None], x, y)
        result[nan] = self._parts.nan


@functools.cache
def _floats(name: str) -> _Floats:
    kind = {"float16": _Halves, "bfloat16": _ShortFloats}.get(name, _Floats)
    return kind(dtypes.named(name))


@functools.cache
def _kernels_for(element: int) -> dict[int, _Kernel]:
    """In the order of `Reduction`, as far as they exist. A mean is no `_Kernel`."""
    name = dtypes.ELEMENTS[element]
    dtype = dtypes.named(name)
    kernels: list[_Kernel]
    if dtype.kind == "b":
        either, both = (functools.partial(_apply_to_bools, f) for f in (np.maximum, np.minimum))
        kernels = [either, either, both, both, both, either, _xor_bools]
    elif dtype.kind in "iu":
        arithmetic = (np.add, np.maximum, np.minimum, np.multiply)
        bitwise = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
        kernels = [functools.partial(_apply, ufunc, dtype) for ufunc in (*arithmetic, *bitwise)]
    elif dtype.kind == "c":
        parts = _floats(f"float{4 * dtype.itemsize}")
        whole = _Complex(parts)
        kernels = [parts.sum, whole.max, whole.min, whole.product]
    else:
        floats = _floats(name)
        kernels = [floats.sum, floats.max, floats.min, floats.product]
    return dict(enumerate(kernels))


_CONVERTERS: dict[int, tuple[str, Callable[[_Floats, memoryview, memoryview, int], None]]] = {
    Conversion.WIDEN_F16: ("float16", _Floats.widen),
    Conversion.NARROW_F16: ("float16", _Floats.narrow),
    Conversion.WIDEN_BF16: ("bfloat16", _Floats.widen),
    Conversion.NARROW_BF16: ("bfloat16", _Floats.narrow),
    Conversion.PAIR_BF16: ("bfloat16", _Floats.pair),
    Conversion.UNPAIR_BF16: ("bfloat16", _Floats.unpair),
    Conversion.PAIR_F32: ("float32", _Floats.pair),
    Conversion.UNPAIR_F32: ("float32", _Floats.unpair),
    Conversion.PAIR_F64: ("float64", _Floats.pair),
    Conversion.UNPAIR_F64: ("float64", _Floats.unpair),
}
