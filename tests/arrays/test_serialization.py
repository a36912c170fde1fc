"""Objects arrive with their meaning or are refused, and the decoder trusts nothing."""

import collections
import contextlib
import dataclasses
import datetime as dt
import decimal
import enum
import functools
import pathlib
import random
import struct
import sys
import tracemalloc
import uuid

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
from msgspec.msgpack import Ext

import nuvec
from nuvec.arrays import Input
from nuvec.arrays.conversion import MAX_DEPTH, convert
from nuvec.arrays.serialization import decode, encode, to_type
from nuvec.wire.frames import ProtocolError
from tests.support.elements import REDUCIBLE
from tests.support.values import MIB, assert_same, sample


class Stop(enum.Enum):
    EOS = "eos"
    PAIR = (1, 2)
    HUGE = 1 << 90


@dataclasses.dataclass(frozen=True)
class Record:
    value: object
    _hidden: int = 2
    absent: object = msgspec.UNSET


class Renamed(msgspec.Struct, tag=True, rename="upper", omit_defaults=True):
    value: object
    stop: Stop = Stop.EOS
    absent: object = msgspec.UNSET


class Row(msgspec.Struct, array_like=True, frozen=True):
    value: object


Point = collections.namedtuple("Point", "x y")


def sent(obj):
    data = encode(obj)
    return bytearray(data.produce() if isinstance(data, Input) else data)


def arrived(obj):
    return decode(sent(obj))


def nested(depth, wrap=lambda inner: [inner], inner=0):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def test_what_msgspec_converts_is_converted_the_same_way():
    moment = dt.datetime(2026, 1, 2, 3, 4, 5, 6)
    values = [
        *(Stop.EOS, Stop.PAIR, Record(Point(1, 2)), Renamed({3}), Row(1), Point(1, (2,))),
        *(moment, moment.replace(tzinfo=dt.timezone(dt.timedelta(hours=2))), moment.date()),
        *(moment.time(), dt.timedelta(1), uuid.UUID(int=7), decimal.Decimal("1.10")),
        *(bytearray(b"a"), memoryview(b"b"), frozenset([1]), collections.Counter("aab")),
        *(msgspec.Raw(b"\x01"), Ext(3, b"x"), Ext(78, b"i\x01"), list(range(99)), [0.5] * 99),
        {(1, (2,)): 0, frozenset([3]): 1, None: 2, Stop.EOS: 3, Row(4): 4, moment: 5},
    ]
    for value in (*values, values):
        assert arrived(value) == msgspec.msgpack.decode(msgspec.msgpack.encode(value))
    scalars = [np.int8(1), np.float32(0.5), np.True_, np.str_("a"), np.array(2, "bfloat16")[()]]
    assert repr(arrived(scalars)) == "[1, 0.5, True, 'a', 2.0]"


def test_a_time_in_the_hour_that_repeats_keeps_its_fold():
    moment = dt.datetime(2026, 11, 1, 1, 30, 0, 5, fold=1)
    for value in (moment, moment.time()):
        kind = type(value)
        assert repr(to_type(arrived({value: [value]}), dict[kind, list[kind]])) == repr(
            {value: [value]}
        )


def test_complex_numbers_arrive_wherever_they_are():
    z = complex(-0.0, float("inf"))
    for value in (z, [z] * 99, {z: {(z,): 1 << 70}}):
        assert repr(arrived(value)) == repr(value)
    assert to_type(arrived([Record(z), 1j]), tuple[Record, complex]) == (Record(z), 1j)


class Source(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="allow")
    url: pydantic.AnyUrl
    path: pathlib.Path = pydantic.Field(alias="where")
    stop: Stop
    raw: bytes
    coded: pydantic.Base64Bytes
    span: tuple[dt.date, float]


class Sample(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True, extra="forbid")
    tokens: np.ndarray
    sources: pydantic.RootModel[list[Source]]
    seed: int = pydantic.Field(ge=0)

    @pydantic.computed_field
    def length(self) -> int:
        return len(self.tokens)


def test_a_pydantic_model_arrives_as_a_dict_or_as_itself():
    source = Source(
        url="https://example.org/a",
        where=pathlib.Path("a/b"),
        stop=Stop.EOS,
        raw=b"\xff",
        coded=b"WVE9PQ==",
        span=(dt.date(2026, 1, 2), float("inf")),
        more=1j,
    )
    plain = arrived([Sample(tokens=np.arange(3), sources=[source], seed=1 << 70)])
    assert list(plain[0]) == ["tokens", "sources", "seed"]
    (model,) = to_type(plain, list[Sample | None])
    assert (model.tokens.tolist(), model.sources.root, model.seed) == ([0, 1, 2], [source], 1 << 70)
    plain[0]["seed"] = -1
    with pytest.raises(msgspec.ValidationError, match=r"(?s)seed.*greater than or equal to 0"):
        to_type(plain, list[Sample])


def test_what_pydantic_would_hide_or_cannot_write_is_refused():
    for value in (pydantic.SecretStr("a"), object()):
        with pytest.raises(TypeError, match=f"cannot send a {type(value).__name__}"):
            encode(pydantic.RootModel(value))
    with pytest.raises(TypeError, match="cannot send a PosixPath"):
        encode([pydantic.RootModel(1), pathlib.Path()])


def test_a_timestamp_extension_keeps_its_nanoseconds():
    stamp = Ext(-1, (123_456_789 << 34 | 5).to_bytes(8))
    assert arrived([stamp]) == [stamp]


def test_an_ordered_dict_keeps_its_order():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert list(arrived(ordered)) == ["b", "a"]


def test_integers_of_any_size_arrive_wherever_they_are():
    state = np.random.default_rng(0).bit_generator.state
    edges = [sign * (1 << bits) + step for sign in (1, -1) for bits in (63, 64, 71, 72, 20_000)
             for step in (-1, 0, 1)]  # fmt: skip
    for value in (state, edges, *edges, dict.fromkeys(edges), {(edges[-1],): 0}):
        assert arrived(value) == value
    assert arrived([Stop.HUGE, Row(1 << 64), {1 << 64}]) == [1 << 90, [1 << 64], [1 << 64]]


@pytest.mark.parametrize(
    "keys",
    [
        (Stop.EOS, "eos"),
        (Stop.PAIR, (1, 2)),
        (Stop.HUGE, 1 << 90),
        (decimal.Decimal("1.5"), "1.5"),
        (uuid.UUID(int=0), str(uuid.UUID(int=0))),
        (dt.date(2026, 1, 1), "2026-01-01"),
        (frozenset([1]), (1,)),
        ((Stop.EOS,), ("eos",)),
    ],
    ids=repr,
)
def test_keys_that_would_become_one_are_refused(keys):
    for wrap in (lambda d: d, lambda d: [{"deep": d}], Record, Renamed):
        with pytest.raises(TypeError, match="one entry would be lost"):
            encode(wrap(dict.fromkeys(keys)))


@pytest.mark.parametrize("where", [0, 50, 99])
def test_one_odd_part_is_found_among_many_plain_ones(where):
    def among(odd):
        records = [{"n": n, 7: [None]} for n in range(100)]
        records[where] = odd
        return records

    for odd in ({Stop.EOS: 1, "eos": 2}, {"n": subclass(str)()}, {subclass(str)("n"): 1}):
        with pytest.raises(TypeError):
            encode(among(odd))
    assert arrived(among({"n": 1 << 70, 7: Ext(78, b"i")})) == among(
        {"n": 1 << 70, 7: Ext(78, b"i")}
    )


def test_a_value_that_would_lose_its_meaning_is_refused():
    times = [kind(1, unit) for kind in (np.datetime64, np.timedelta64) for unit in ("ns", "D", "Y")]
    others = [np.zeros((), "i4,i4")[()], np.ma.array([1]), np.array(["a"]), np.array(times[:1])]
    others += [dt.time(tzinfo=dt.timezone(dt.timedelta(seconds=61))), Row(msgspec.UNSET)]
    others += [subclass(base)() for base in (int, float, complex, str, bytes)]
    for value in (*times, *others, object(), Record, range(2)):
        with pytest.raises(TypeError):
            encode({"key": [value]})
    with pytest.raises(TypeError, match="lose its unit"):
        encode({times[0]: 1})


@pytest.mark.parametrize("slots", [True, False])
def test_every_field_of_an_attrs_class_arrives(slots):
    @attrs.define(slots=slots, unsafe_hash=True, cache_hash=True)
    class State:
        step: int
        _seed: int = 0

        @functools.cached_property
        def next_step(self):
            return self.step + 1

    state = State(1, 1 << 70)
    assert state.next_step == 2 and hash(state)
    assert arrived(state) == {"step": 1, "_seed": 1 << 70}
    assert to_type(arrived(state), State) == state


class Open(msgspec.Struct, dict=True):
    value: int


class Slotted:
    __slots__ = ("unit",)


def subclass(*bases, **members):
    return type("Subclass", bases, members)


@pytest.mark.parametrize(
    "value",
    [
        dataclasses.make_dataclass("Plain", ["value"])(1),
        dataclasses.make_dataclass("Tight", ["value"], bases=(Slotted,), slots=True)(1),
        attrs.make_class("Loose", ["value"])(1),
        Open(1),
        *(subclass(base)() for base in (dict, list, tuple, set)),
        subclass(list, __slots__=("unit",))(),
        np.ones(2).view(subclass(np.ndarray)),
    ],
    ids=lambda value: type(value).__mro__[-2].__name__,
)
def test_an_attribute_that_would_not_arrive_is_refused(value):
    encode(value)
    value.unit = "metres"
    with pytest.raises(TypeError, match="would lose its attribute 'unit'"):
        encode([value])


def test_attributes_that_lose_nothing_are_let_through(tmp_path):
    @dataclasses.dataclass
    class Derived:
        value: int

        def __post_init__(self):
            self.double = 2 * self.value

    assert to_type(arrived(Derived(2)), Derived).double == 4
    mirrored = collections.OrderedDict(a=[1])
    mirrored.a, mirrored.absent, mirrored._metadata = mirrored["a"], None, {}
    assert arrived(mirrored) == {"a": [1]}
    assert_same(arrived(np.memmap(tmp_path / "map", "u1", "w+", shape=2)), np.zeros(2, "u1"))


def test_a_dict_that_keeps_its_items_elsewhere_arrives_with_them():
    proxy = subclass(dict, __len__=lambda _: 1, items=lambda _: [("a", 1)])
    assert arrived(proxy()) == {"a": 1}


def test_arrays_arrive_as_separate_writable_copies_in_any_layout():
    square = sample(0, (400, 400))
    given = [sample(0, 3, dtype) for dtype in REDUCIBLE]
    given += [square.T, square[::-2], square.astype(">f4"), np.array(5), np.ones((0, 2)), square]
    for more in ([], [sample(1, MIB)]):
        got = arrived({"list": given + more, "record": Record(square), "struct": Renamed(square)})
        copies = [*got["list"], got["record"]["value"], got["struct"]["VALUE"]]
        for copy, array in zip(copies, [*given, *more, square, square], strict=True):
            assert_same(copy, array.astype(array.dtype.newbyteorder("="), order="C"))
            assert copy.flags.carray
        assert not np.shares_memory(copies[-1], copies[-2])


def test_only_a_small_object_is_copied_at_the_call():
    assert not isinstance(encode([sample(0, 10)]), Input)
    assert encode([sample(0, MIB)]).borrows


def test_an_array_of_a_library_that_is_missing_arrives_as_numpy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_same(decode(sent(np.ones(2)).replace(b"anumpy", b"atorch")), np.ones(2))


def test_the_limits_are_refused_by_name():
    for wrap in (lambda inner: [inner], lambda inner: {"a": inner}, Record):
        assert arrived(nested(MAX_DEPTH, wrap))
        for depth in (MAX_DEPTH + 1, 940, 5000):
            with pytest.raises(ValueError, match="256 levels"):
                encode(nested(depth, wrap))
    shared = nested(200)
    with pytest.raises(ValueError, match="256 levels"):
        encode([shared, nested(100, inner=shared)])
    with pytest.raises(ValueError, match="268,435,456 values"):
        encode(nested(100, lambda inner: [inner, inner]))
    long_keys = [{"k" * MIB: 0}] * 300_000
    for large in (np.broadcast_to(np.ones(1), 1 << 40), [[bytes(MIB)] * 1024] * 1024, long_keys):
        with pytest.raises(ValueError, match="256 GiB"):
            encode(large)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1 << 8 * MIB] * 64,
        lambda: [{1 << 8 * MIB: 0}] * 64,
        lambda: [enum.Enum("Big", {"A": 1 << 8 * MIB}).A] * 64,
        lambda: ["😀" * (MIB // 4)] * 64,
        lambda: [{"😀" * (MIB // 4): 0}] * 64,
        lambda: [Ext(78, bytes(MIB))] * 64,
        lambda: [bytearray(MIB)] * 64,
        lambda: [np.bytes_(b"x" * MIB)] * 64,
        lambda: [decimal.Decimal("1" * MIB)] * 64,
        lambda: list(map(memoryview, [bytes(MIB)] * 64)),
        lambda: list(map(msgspec.Raw, [msgspec.msgpack.encode(bytes(MIB))] * 64)),
    ],
)
def test_an_object_over_the_limit_takes_no_memory_whatever_it_is_made_of(make):
    obj = [make()] * 4097
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="256 GiB"):
            convert(obj, "it")  # A fault here must not go on to encode it.
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


def test_an_object_that_contains_itself_is_refused():
    narrow, wide, record = {}, [], Record([])
    narrow["self"] = narrow
    wide += [wide] * 1000
    record.value.append(record)
    for obj in (narrow, wide, record):
        with pytest.raises(ValueError, match="contains itself"):
            encode(obj)


def with_arrays(text, data=b"", length=None):
    body = msgspec.msgpack.encode(Ext(78, text))
    head = struct.pack("<BQ", 0xC1, len(body) if length is None else length) + body
    return head + bytes(-len(head) % 16) + data


def test_no_length_is_trusted():
    assert_same(decode(with_arrays(b"anumpy uint8[2]", b"ab")), np.array([97, 98], "u1"))
    for data in [
        *(b"", b"\xc1", b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\x00\x00"),
        with_arrays(b"anumpy uint8[2]", b"a"),
        with_arrays(b"anumpy uint8[2]", b"abc"),
        with_arrays(b"anumpy uint8[2]", b"ab", length=(1 << 64) - 1),
        with_arrays(b"anumpy uint8[4294967296, 4294967296]"),
        with_arrays(b"anumpy uint8[0, 9999999999999999999]"),
        with_arrays(b"anumpy uint8[-1]"),
        with_arrays(b"anumpy object[1]", bytes(8)),
        with_arrays(b"aos uint8[0]"),
        with_arrays(b""),
        msgspec.msgpack.encode(Ext(78, b"anumpy uint8[0]")),
    ]:
        with pytest.raises(ProtocolError):
            decode(data)


def test_damaged_bytes_decode_or_are_refused():
    rng = random.Random(12)
    plain = {"a": [1 << 70, 1.5, 2j, None, b"xy"], (1, 2): {"b": dt.datetime.now(dt.UTC)}}
    seeds = [sent(plain), sent([plain, sample(0, (2, 3)), {"c": sample(0, (), "i1")}])]
    for _ in range(10_000):
        data = rng.choice(seeds).copy()
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            noise = rng.choice([rng.randbytes(rng.randint(0, 2)), b"\xff" * 4, b"9" * 9, b"0"])
            data[at : at + rng.choice([len(noise), len(noise), 0, 30])] = noise
        with contextlib.suppress(ProtocolError):
            decode(data)


class Sparse(msgspec.Struct, omit_defaults=True):
    seen: set = msgspec.field(default_factory=set)


def test_an_empty_default_is_omitted_and_a_lone_surrogate_is_a_unicode_error():
    group = nuvec.Group.single()
    assert nuvec.wait(group.all_gather_object(Sparse())) == [{}]
    with pytest.raises(UnicodeEncodeError):
        group.broadcast_object("\ud800")
