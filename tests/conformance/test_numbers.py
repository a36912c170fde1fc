"""Python's numbers in the reductions."""

import numpy as np
import pytest

import nuvec
from nuvec import MismatchError, NuvecError

MOST, LEAST = (1 << 63) - 1, -(1 << 63)

# The operation, each rank's number, and the result.
CASES = [
    ("sum", [False, True, True], True),
    ("min", [False, True, True], False),
    ("sum", [1, 2, 1 << 60], (1 << 60) + 3),
    ("sum", [MOST, MOST, LEAST], MOST - 1),
    ("sum", [LEAST, 0, 0], LEAST),
    ("product", [MOST, MOST, 0], 0),
    ("product", [-3, 1 << 40, 5], -15 << 40),
    ("max", [LEAST, MOST, 0], MOST),
    ("xor", [-1, 6, 3], -6),
    ("mean", [1, 2.5, True], 1.5),
    ("sum", [0.5, 1e300, -0.25], 1e300),
    ("max", [0.0, float("nan"), 1.0], float("nan")),
    ("product", [1j, 1j, 2 + 0j], -2 + 0j),
]


async def test_a_number_comes_back_as_a_number(tcp):
    async def body(group):
        for op, numbers, result in CASES:
            x = numbers[group.rank]
            assert repr(await group.all_reduce(x, op)) == repr(result)
            assert repr(await group.reduce(x, op, 1)) == repr(result if group.rank == 1 else None)
            if op in ("sum", "max", "min"):
                assert repr(await getattr(nuvec, f"all_{op}")(x, tag="t")) == repr(result)
        mixed = await group.all_sum(np.float64(1) if group.rank else 1.0)
        assert (type(mixed), mixed) == (np.ndarray if group.rank else float, 3)

    await tcp.run(body, 3)


@pytest.mark.parametrize("size", [1, 2])
async def test_an_integer_never_wraps(tcp, size):
    async def body(group):
        for x in (MOST + 1, LEAST - 1):
            with pytest.raises(OverflowError, match="64 bits"):
                group.all_sum(x)
        for op, x in (("sum", 1 << 62), ("sum", LEAST), ("product", 1 << 32)):
            if size == 1:
                assert await group.all_reduce(x, op) == x
                continue
            with pytest.raises(OverflowError, match=f"the {op} .* the most is 64") as caught:
                await group.all_reduce(x, op)
            assert isinstance(caught.value, NuvecError)
        with pytest.raises(TypeError, match="out cannot go with a Python float"):
            group.all_sum(1.0, np.zeros(()))
        assert await group.all_sum(1) == size

    await tcp.run(body, size)


@pytest.mark.parametrize("other", [1.0, np.ones(2, np.int64)], ids=["float", "array"])
async def test_an_integer_pairs_only_with_an_integer(tcp, other):
    async def body(group):
        with pytest.raises(MismatchError, match="rank 0: all_sum of a Python int"):
            await group.all_sum(other if group.rank else 0)

    await tcp.run(body, 2)
