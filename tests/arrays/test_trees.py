"""Trees are checked at the call, and keep their containers. A group of one shows all of that."""

import collections
import contextlib
import enum
import itertools
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import nuvec
from nuvec.arrays import layout, overlap
from nuvec.arrays.conversion import MAX_DEPTH
from nuvec.arrays.leaves import Leaves
from nuvec.wire.frames import ProtocolError
from tests.support.values import MIB

Pair = collections.namedtuple("Pair", "first second")


class Name(enum.Enum):
    A = "a"


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


class Layers(list):
    pass


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def nested(depth, wrap=lambda inner: [inner]):
    tree = ones(1)
    for _ in range(depth):
        tree = wrap(tree)
    return tree


@pytest.fixture(params=["all_sum", "broadcast"])
def call(request):
    method = getattr(nuvec.Group.single(), request.param)
    return lambda x, out=None: nuvec.wait(method(x, out=out))


def test_a_result_has_the_containers_and_order_of_its_input(call):
    tree = collections.OrderedDict(
        z=Pair(ones(1), None),
        y=collections.defaultdict(list, {Name.A: ones(2), (1, "b"): (), 1 << 70: {}}),
        x=Layers([(ones(3),), [], Layers(), Frozen(a=ones(4))]),
    )
    tree.move_to_end("z")
    result = call(tree)
    assert repr(result) == repr(tree) and result["y"].default_factory is list
    assert [type(each) for each in result["x"]] == [tuple, list, Layers, Frozen]
    assert not np.shares_memory(result["z"].first, tree["z"].first)
    for empty in ({}, [], (), [None]):
        assert call(empty) == empty


def test_a_container_may_change_once_the_call_is_made():
    tree = {"a": [ones(1)]}
    started = nuvec.Group.single().all_sum(tree)
    tree["a"].clear()
    assert list(nuvec.wait(started)["a"][0]) == [1]


def test_the_limits_are_refused_by_name(call):
    assert call(nested(MAX_DEPTH))
    cycle = {"a": [ones(1)]}
    cycle["a"].append(cycle)
    for tree, words in [
        (nested(MAX_DEPTH + 1), "256 levels"),
        (nested(5000), "256 levels"),
        (cycle, r"x\['a'\]\[1\] is a dict that contains itself"),
        ([None] * (1 << 20), "1,048,576 leaves"),
        (nested(100, lambda inner: [inner, inner]), "1,048,576 leaves"),
        ([np.broadcast_to(ones(1), 1 << 40)], "256 GiB"),
        ([{("k" * (1 << 20),) * 1024: None}] * 1024, "256 GiB"),
        ({("k" * (1 << 24),) * (1 << 15): None}, "256 GiB"),
    ]:
        with pytest.raises(ValueError, match=words):
            call(tree)


def test_a_refusal_names_the_leaf(call):
    grid, row, fixed = ones(4, 4), ones(4), np.frombuffer(bytes(16), "f4")
    two = {"a": ones(4), "b": ones(4)}
    for error, words, x, out in [
        (TypeError, r"x\[0\] is a float.*np.asarray", [1.0, 2.0], None),
        (TypeError, r"x\['a'\]\[1\] is a str", {"a": [row, "text"]}, None),
        (TypeError, r"x\['b'\]: .*fixed-size", {"a": row, "b": np.array(["a"])}, None),
        (TypeError, r"x\[0\]: .*mask", [np.ma.array([1])], None),
        (TypeError, "one entry would be lost", {Name.A: row, "a": None}, None),
        (TypeError, "cannot hold a object", {object(): row}, None),
        (TypeError, "out must be a tree", [row], row),
        (TypeError, "out must be a NumPy array", row, [row]),
        (TypeError, r"out\['b'\] is float64\[4\]", two, {**two, "b": ones(4, dtype="f8")}),
        (ValueError, r"out\['b'\] is float32\[5\]", two, {**two, "b": ones(5)}),
        (ValueError, r"out\['b'\] is missing", two, {"a": row}),
        (ValueError, r"out\['b'\]: .*read-only", two, {**two, "b": fixed}),
        (ValueError, r"out\['b'\] .*overlap", two, {"a": row, "b": row}),
        (ValueError, r"out\['a'\] and out\['b'\] overlap", two, {"a": grid[0], "b": grid[:, 0]}),
        (ValueError, r"out\['a'\] and out\['b'\] overlap", two, {"a": row, "b": row[::-1]}),
        (ValueError, r"out\['.'\] and x\['.'\] overlap", two, {"a": two["b"], "b": two["a"]}),
        (ValueError, "overlap", (crossed := [grid, grid.T]), crossed),
    ]:
        with pytest.raises(error, match=words):
            call(x, out)


def test_an_operation_that_a_leaf_cannot_take_names_it():
    group = nuvec.Group.single()
    with pytest.raises(TypeError, match=r"x\['steps'\]"):
        group.all_reduce({"loss": ones(1), "steps": ones(1, dtype="i8")}, "mean")
    assert nuvec.wait(group.all_reduce({}, "xor")) == {}


@pytest.mark.parametrize("rows", [4, MIB // 8])
def test_leaves_of_out_may_interleave_or_overlap_their_own_input(call, rows):
    table = np.zeros((rows, 3))
    x = [np.full(rows, value, "f8") for value in (1, 2, 3)]
    call(x, list(table.T))
    assert (table == [1, 2, 3]).all()
    line = np.arange(rows + 1.0)
    call([line[1:]], [line[:-1]])
    assert (line[:-1] == np.arange(1, rows + 1)).all()


def nested_pairs(count):
    line = np.ones(2 * count)
    return [line[first :: 2 * (count - first) - 1][:2] for first in range(count)]


@pytest.mark.parametrize(
    "make",
    [
        lambda count: (columns := list(np.ones((2, count)).T), columns),
        lambda count: (pairs := nested_pairs(count), pairs),
        lambda count: (list((table := np.ones((4, count)))[1:].T), list(table[:-1].T)),
        lambda count: (list(sliding_window_view(np.ones(2 * count - 1), count)), None),
    ],
    ids=["columns", "nested", "shifted", "windows"],
)
def test_leaves_that_interleave_are_not_compared_in_pairs(call, monkeypatch, make):
    x, out = make(300)
    compared = []
    monkeypatch.setattr(
        np, "shares_memory", lambda *_, real=np.shares_memory: compared.append(1) or real(*_)
    )
    call(x, out or list(np.ones((300, 300))))
    assert len(compared) <= 300


@pytest.mark.parametrize("few", [1, 100], ids=["marks", "pairs"])
def test_overlap_is_found_exactly_in_any_layout(monkeypatch, few):
    monkeypatch.setattr(overlap, "_FEW", few)
    rng, memory = random.Random(5), np.zeros(8 * 12 * 40, "u1")

    def some_view():
        table = memory.view(rng.choice(["u2", "u4", "u8"])).reshape(12, -1)
        row, column = rng.randrange(12), rng.randrange(table.shape[1])
        view = table[row :: rng.choice([2, 5, -3]), column :: rng.choice([1, 1, 7, -1])]
        return view[: rng.randint(1, 4), : rng.randint(1, 2)].transpose(
            rng.choice([(0, 1), (1, 0)])
        )

    outcomes = []
    for _ in range(300):
        written = [some_view() for _ in range(rng.randint(1, 12))]
        views = written + [rng.choice([each[::-1], some_view()]) for each in written]
        own = [rng.choice([None] + [len(written) + n] * 30) for n in range(len(written))]
        clashes = {
            (one, other)
            for one, other in itertools.combinations(range(len(views)), 2)
            if one < len(own) and own[one] != other and np.shares_memory(views[one], views[other])
        }
        found = overlap.first_clash(views, list(map(overlap.address_of, views)), own)
        assert found in (clashes or {None})
        outcomes.append(found is None)
    assert 50 < sum(outcomes) < 250


def test_a_damaged_manifest_is_read_or_refused():
    rng, tied = random.Random(12), ones(2, 3)
    seed = Leaves({"a": [tied, None, (tied,)], (1, 2): {3: ones(dtype="i1")}}, "x").layout.manifest
    for _ in range(3000):
        data = bytearray(seed)
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        with contextlib.suppress(ProtocolError):
            read = layout.Layout(bytes(data))
            assert read.whole.size == read.size


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirror(dict):
    def __init__(self, w):
        super().__init__(w=w)
        self.w = w


class Spread(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


def test_a_subclass_with_a_constructor_or_attributes_of_its_own_holds_only_results():
    x = np.ones(1)
    tree = [Attributes(w=x), Mirror(x), Spread(x, x)]
    attributes, mirror, spread = nuvec.wait(nuvec.Group.single().all_sum(tree))
    assert attributes.w is attributes["w"] is mirror.w is mirror["w"] is not x
    assert vars(attributes) is attributes and tree[1].w is x
    assert type(spread) is Spread and len(spread) == 2


def test_keys_that_are_equal_but_unlike_do_not_share_a_layout():
    first, second = (Leaves({key: np.ones(1)}, "x").layout for key in [(1, 0), (1.0, False)])
    assert first.manifest != second.manifest
