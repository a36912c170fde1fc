"""Ranks that disagree, and wrong arguments, never give wrong data."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest

import nuvec
from nuvec import MismatchError
from tests.support.clusters import JACCL_MESH, MIXED, NATIVE, running
from tests.support.values import MIB, assert_same


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


# What most ranks call, what one calls, and the words that show each.
CASES = {
    "length": (
        lambda g: g.all_sum(ones(1024)),
        lambda g: g.all_sum(ones(1000)),
        "all_sum float32[1024]",
        "all_sum float32[1000]",
    ),
    "dtype": (
        lambda g: g.all_sum(ones(8)),
        lambda g: g.all_sum(ones(8, dtype="i4")),
        "float32[8]",
        "int32[8]",
    ),
    "shape": (lambda g: g.all_sum(ones(2, 4)), lambda g: g.all_sum(ones(4, 2)), "[2, 4]", "[4, 2]"),
    "reduction": (lambda g: g.all_sum(ones(8)), lambda g: g.all_max(ones(8)), "all_sum", "all_max"),
    "operation": (
        lambda g: g.all_sum(ones(8)),
        lambda g: g.all_gather(ones(8)),
        "all_sum",
        "all_gather",
    ),
    "empty": (lambda g: g.all_sum(ones(MIB)), lambda g: g.all_sum(ones(0)), f"[{MIB}]", "[0]"),
    "barrier": (
        lambda g: g.barrier(),
        lambda g: g.all_gather_object(1),
        "barrier",
        "all_gather_object",
    ),
    "root": (
        lambda g: g.broadcast(ones(8), 0),
        lambda g: g.broadcast(ones(8), 1),
        "root=0",
        "root=1",
    ),
    "broadcast": (lambda g: g.broadcast(ones(8)), lambda g: g.broadcast(ones(9)), "[8]", "[9]"),
    "list": (
        lambda g: g.all_gather_list(ones(1)),
        lambda g: g.all_gather_list(ones(1, dtype="i1")),
        "float32",
        "int8",
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_every_rank_is_shown_both_calls(transport, case):
    usual, odd, *shown = CASES[case]

    async def body(group):
        assert await group.all_sum(ones(1)) == 4
        with pytest.raises(MismatchError) as caught:
            await (odd if group.rank == 2 else usual)(group)
        assert all(words in str(caught.value) for words in (*shown, "#1", "rank 2:"))
        assert isinstance(await group.wait_failed(), MismatchError) and not group.health()
        with pytest.raises(MismatchError):
            await group.barrier()

    await transport.run(body, 4)


# Each gives a call that differs if `odd`, and comes with the words that show the odd one.
TAGGED_CASES = {
    "op=max": lambda g, odd: g.all_reduce(ones(8), "max" if odd else "sum"),
    "op=mean": lambda g, odd: g.reduce(ones(MIB // 8), "mean" if odd else "sum"),
    "reduce op=sum root=1": lambda g, odd: g.reduce(ones(8), root=int(odd)),
    "[2, 0, 1, 1]": lambda g, odd: g.reduce_scatter(ones(4), counts=[1 + odd, 1 - odd, 1, 1]),
    "gather root=3": lambda g, odd: g.gather(ones(8), 3 * odd),
    "root=0 int8": lambda g, odd: g.gather(ones(8, dtype="i1" if odd else "f4")),
    "scatter root=2": lambda g, odd: g.scatter(
        [ones(1)] * 4 if g.rank == 2 * odd else None, 2 * odd
    ),
    "list int8": lambda g, odd: g.all_to_all_list([ones(1, dtype="i1" if odd else "f4")] * 4),
}


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("wiring", [MIXED, JACCL_MESH], ids=str)
async def test_ranks_that_differ_in_an_operation_root_counts_or_dtype_all_raise(wiring, invariant):
    async def body(group):
        for shown, call in TAGGED_CASES.items():
            with pytest.raises(MismatchError) as caught:
                async with group.tagged(shown) as view:
                    await call(view, group.rank == 2)
            assert shown in str(caught.value).partition("rank 2:")[2]
        await group.barrier()

    await wiring.run(body, 4, invariant=invariant)


@pytest.mark.parametrize("tag", [None, "request"])
async def test_a_call_refused_on_one_rank_shows_as_a_mismatch(tcp, tag):
    async def body(group):
        if group.rank == 0:
            with pytest.raises(TypeError):
                group.all_sum([1.0], tag=tag)
        with pytest.raises(MismatchError, match="refused"):
            await group.all_sum(ones(1), tag=tag)

    await tcp.run(body, 3)


@dataclasses.dataclass(frozen=True)
class Key:
    number: int


BAD_CALLS = [
    (ValueError, "one of sum, .*not 'avg'", lambda g: g.all_reduce(ones(2), "avg")),
    (TypeError, "op must be a str.*out=", lambda g: g.all_reduce(ones(2), ones(2))),
    (TypeError, "takes floats", lambda g: g.reduce(ones(2, dtype="i4"), "mean")),
    (TypeError, "takes bools and integers", lambda g: g.reduce_scatter(ones(2), "xor")),
    (ValueError, "root=9", lambda g: g.reduce(ones(2), root=9)),
    (TypeError, "counts must be", lambda g: g.reduce_scatter(ones(2), counts=2)),
    (ValueError, "3 entries", lambda g: g.reduce_scatter(ones(2), counts=[1, 1, 0])),
    (ValueError, "negative", lambda g: g.reduce_scatter(ones(2), counts=[-1] * g.size)),
    (ValueError, "adds up to", lambda g: g.reduce_scatter(ones(2), counts=[3] * g.size)),
    (ValueError, "0-d", lambda g: g.reduce_scatter(ones(), counts=[0] * g.size)),
    (ValueError, "root=-1", lambda g: g.gather(ones(1), -1)),
    (TypeError, "parts must be a list", lambda g: g.scatter(None, g.rank)),
    (ValueError, "parts has 3 arrays", lambda g: g.all_to_all_list([ones(1)] * 3)),
    (TypeError, "like=", lambda g: g.broadcast(ones(1), like="torch")),
    (ValueError, "out has shape", lambda g: g.broadcast(ones(2), out=ones(3))),
    (ValueError, "would not decode", lambda g: g.all_gather_object({Key(1): 2})),
    (TypeError, "np.asarray", lambda g: g.all_gather(1.0)),
    (TypeError, "fixed-size", lambda g: g.all_gather(np.array(["a"]))),
    (TypeError, "fixed-size", lambda g: g.all_gather_list(np.array([None]))),
    (TypeError, "cannot reduce", lambda g: g.all_sum(ones(2, dtype=ml_dtypes.float8_e5m2))),
    (TypeError, "out has dtype", lambda g: g.all_sum(ones(2), ones(2, dtype="f8"))),
    (ValueError, "out has shape", lambda g: g.all_sum(ones(2), ones(3))),
    (ValueError, "read-only", lambda g: g.all_sum(ones(2), np.frombuffer(bytes(8), "f4"))),
    (ValueError, "0-d", lambda g: g.sum_scatter(ones())),
    (ValueError, "256 GiB", lambda g: g.all_sum(np.broadcast_to(ones(1), (1 << 40,)))),
    (ValueError, "root=9", lambda g: g.broadcast(ones(1), 9)),
    (TypeError, "root must be", lambda g: g.broadcast(ones(1), 0.0)),
    (TypeError, "cannot send a", lambda g: g.all_gather_object(object())),
    (TypeError, "fixed-size", lambda g: g.all_gather_object([np.array(["a"])])),
    (UnicodeEncodeError, "surrogates", lambda g: g.all_gather_object("\ud800")),
    (TypeError, "tag must be", lambda g: g.barrier(tag=1.0)),
    (TypeError, "tag must be", lambda g: g.tagged(None)),
    (TypeError, "timeout must be", lambda g: g.barrier(timeout="1")),
    (ValueError, "timeout must", lambda g: g.barrier(timeout=math.nan)),
    (ValueError, "timeout must", lambda g: g.barrier(timeout=-1)),
    (TypeError, "color", lambda g: g.split("red")),
    (ValueError, "dst=-1", lambda g: g.send(ones(1), -1)),
    (ValueError, "negative", lambda g: g.recv((-1,), "f4", 1 - g.rank)),
    (TypeError, "not a dtype", lambda g: g.recv((1,), "floot", 1 - g.rank)),
]


async def refuse_all(group):
    for error, words, call in BAD_CALLS:
        with pytest.raises(error, match=words):
            call(group)
    assert not any(link["bytes_sent"] for link in group.stats()["links"].values())
    assert_same(await group.all_sum(ones(1)), ones(1) * group.size)


async def test_wrong_arguments_send_nothing_and_leave_the_group_healthy(tcp):
    async with running(tcp, 2) as ranks:
        await ranks.each(refuse_all)
        with pytest.raises(ValueError, match="length, 3, does not divide by the group's size, 2"):
            ranks[0].all_to_all(ones(3))
        with pytest.raises(ValueError, match="only the root, rank 1, passes parts"):
            ranks[0].scatter([ones(1)] * 2, 1)
        with pytest.raises(TypeError, match=r"parts\[1\] int8"):
            ranks[0].all_to_all_list([ones(1), ones(1, dtype="i1")])


async def test_a_group_of_one_checks_arguments_as_any_does():
    await refuse_all(nuvec.Group.single())


@pytest.mark.parametrize("in_a_view", [False, True])
async def test_a_call_refused_for_its_tag_shows_as_a_mismatch_too(tcp, in_a_view):
    async def calls(group, bad_tag):
        if group.rank == 0:
            with pytest.raises((TypeError, ValueError), match="tag"):
                group.all_sum(ones(1), tag=bad_tag)
        with pytest.raises(MismatchError, match="refused"):
            await group.all_sum(ones(1))

    async def body(group):
        if not in_a_view:
            return await calls(group, 1.5)
        async with group.tagged("a") as view:
            await calls(view, "b")

    await tcp.run(body, 2)


async def test_a_refusal_still_shows_after_many_other_tags():
    async def body(group):
        if group.rank == 0:
            with pytest.raises(TypeError):
                group.all_sum([1.0], tag="t")
        for tag in range(1100):
            await group.barrier(tag=tag)
        with pytest.raises(MismatchError, match="refused"):
            await group.all_sum(ones(1), tag="t")

    await NATIVE.run(body, 2)
