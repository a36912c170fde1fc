"""The element types that nuvec carries, and their numbers on the wire.

ml_dtypes is slow to import, so that waits until one of its types is met.
"""

import contextlib
import enum
import functools
import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

NDArray: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]


class Reduction(enum.IntEnum):
    """How two elements combine. The numbers are those of `nv_reduction` in kernels.h."""

    SUM = 0
    MAX = 1
    MIN = 2
    PRODUCT = 3
    AND = 4
    OR = 5
    XOR = 6
    MEAN = 7  # weighted: see `Weights`


REDUCTIONS = {reduction.name.lower(): reduction for reduction in Reduction}


class Weights(NamedTuple):
    """A mean of x and y is (a * x + b * y) / divisor, scaled down first where that overflows."""

    a: int = 1
    b: int = 1
    divisor: int = 1


class Conversion(enum.IntEnum):
    """To and from the form in which invariant sums are kept, as `nv_conversion` in kernels.h.

    Widening gives a float32, and narrowing divides one and rounds it. A pair is a value, as float32
    or float64, and then that value scaled down so far that no sum of `divisor` of them overflows.
    Unpairing divides the first, or if that is not finite, the second.
    """

    NONE = 0
    WIDEN_F16 = 1
    NARROW_F16 = 2
    WIDEN_BF16 = 3
    NARROW_BF16 = 4
    PAIR_BF16 = 5
    UNPAIR_BF16 = 6
    PAIR_F32 = 7
    UNPAIR_F32 = 8
    PAIR_F64 = 9
    UNPAIR_F64 = 10


# The bytes of an element before and after each conversion.
WIDTHS = ((1, 1), (2, 4), (4, 2), (2, 4), (4, 2), (2, 8), (8, 2), (4, 8), (8, 4), (8, 16), (16, 8))


class Accumulator(NamedTuple):
    """A form for partial sums that is wider than the array's dtype."""

    widen: Conversion
    narrow: Conversion
    element: int  # what is added
    divisor: int

    @property
    def growth(self) -> int:
        before, after = WIDTHS[self.widen]
        return after // before


# What the kernels work on, in the order of `nv_element` in kernels.h, and the bytes of each.
ELEMENT_SIZES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
ELEMENTS = tuple(ELEMENT_SIZES)


def _wire_name(dtype: DType) -> str:
    # x86 and Arm Linux each call a different format float128.
    is_x87 = dtype.type in (np.longdouble, np.clongdouble) and np.finfo(dtype).nmant == 63
    return f"{dtype.name}_x87" if is_x87 else dtype.name


# Only ever added to, from any thread.
_BY_NAME: dict[str, DType] = {}
_NAMES: dict[DType, str] = {}  # `dtype.name` takes microseconds.


def _add(types: list[Any]) -> None:
    found = {_wire_name(dtype): dtype for dtype in map(np.dtype, types)}
    _BY_NAME.update(found)
    _NAMES.update({dtype: name for name, dtype in found.items()})


# The long ones first, because on Apple silicon they have the names of float64 and complex128.
_add([np.longdouble, np.clongdouble, *(name for name in ELEMENTS if name != "bfloat16")])


@functools.cache
def _load_ml_dtypes() -> None:
    import ml_dtypes

    kinds = ("float", "int", "uint", "bfloat")
    _add([getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith(kinds)])


def _look_up(dtype: DType) -> str | None:
    if dtype not in _NAMES and "ml_dtypes" in sys.modules:
        _load_ml_dtypes()
    return _NAMES.get(dtype)


def name_of(dtype: DType) -> str:
    """The name that stands for a native-order dtype on the wire; `TypeError` if it has none."""
    name = _NAMES.get(dtype) or _look_up(dtype)
    if name is None:
        raise TypeError(
            f"cannot send an array of dtype {dtype}: nuvec carries fixed-size numbers only. "
            "For other data, use send_object or broadcast_object."
        )
    return name


def are_named(dtypes: tuple[DType, ...]) -> bool:
    """Whether `name_of` is known to take them all."""
    return _NAMES.keys() >= set(dtypes)


def named(name: str) -> DType:
    """The inverse of `name_of`; `ValueError` for a name that this install does not know."""
    if name not in _BY_NAME:
        _load_ml_dtypes()
    try:
        return _BY_NAME[name]
    except KeyError:
        raise ValueError(f"unknown dtype {name!r}; are NumPy and ml_dtypes up to date?") from None


def parsed(spec: Any) -> DType | None:
    """`np.dtype(spec)`, or `None` if it is no dtype."""
    for _ in range(2):
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            dtype: DType = np.dtype(spec)
            return dtype
        _load_ml_dtypes()  # after which NumPy knows names such as "bfloat16"
    return None


def element_of(dtype: DType, reduction: Reduction) -> int:
    """The index in `ELEMENTS` to reduce `dtype` with; `TypeError` if it cannot be reduced."""
    if _look_up(dtype) not in ELEMENTS:
        raise TypeError(
            f"cannot reduce an array of dtype {dtype}: use bool, an integer of 8 to 64 bits, "
            "float16, bfloat16, float32, float64, complex64 or complex128"
        )
    is_exact = dtype.kind in "biu"
    if reduction is Reduction.MEAN and is_exact:
        raise TypeError(
            f'op="mean" takes floats and complex numbers, not {dtype}. Convert the array, or '
            "divide its sum."
        )
    if reduction in (Reduction.AND, Reduction.OR, Reduction.XOR) and not is_exact:
        raise TypeError(f'op="{reduction.name.lower()}" takes bools and integers, not {dtype}')
    if dtype.kind == "c" and rounds(dtype, reduction):
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
    return ELEMENTS.index(_NAMES[dtype])


def rounds(dtype: DType, reduction: Reduction) -> bool:
    """Whether this adds floats, so that the order of the ranks shows in the result."""
    return reduction in (Reduction.SUM, Reduction.MEAN) and dtype.kind not in "biu"


def accumulator_for(element: int, reduction: Reduction, size: int) -> Accumulator | None:
    """How an invariant sum or mean of `size` floats is kept; `None` if in their own dtype."""
    name, single = ELEMENTS[element], ELEMENTS.index("float32")
    divisor = size if reduction is Reduction.MEAN else 1
    if name == "float16":  # No sum of these overflows a float32.
        return Accumulator(Conversion.WIDEN_F16, Conversion.NARROW_F16, single, divisor)
    if name == "bfloat16" and reduction is Reduction.SUM:
        return Accumulator(Conversion.WIDEN_BF16, Conversion.NARROW_BF16, single, divisor)
    if reduction is Reduction.SUM:
        return None
    if name == "bfloat16":
        return Accumulator(Conversion.PAIR_BF16, Conversion.UNPAIR_BF16, single, divisor)
    if name == "float32":
        return Accumulator(Conversion.PAIR_F32, Conversion.UNPAIR_F32, single, divisor)
    return Accumulator(Conversion.PAIR_F64, Conversion.UNPAIR_F64, element, divisor)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
