import hashlib
import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nuvec.arrays.dtypes import Reduction, accumulator_for
from nuvec.engines.base import EventKind
from nuvec.plans import invariant
from nuvec.plans.all_gather import all_gather
from nuvec.plans.all_gather_list import all_gather_list
from nuvec.plans.all_reduce import all_reduce
from nuvec.plans.all_to_all import all_to_all
from nuvec.plans.all_to_all_list import all_to_all_list
from nuvec.plans.barrier import barrier
from nuvec.plans.broadcast import broadcast
from nuvec.plans.gather import gather
from nuvec.plans.moves import SIZED, Action, Place, Span, cut
from nuvec.plans.reduce import reduce
from nuvec.plans.reduce_scatter import reduce_scatter
from nuvec.plans.scatter import scatter
from nuvec.wire.handshake import VERSIONS
from tests.plans.simulation import Simulation
from tests.support.elements import ELEMENTS
from tests.support.values import MIB, assert_same, reduced, sample

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

sizes = st.integers(1, 7)
counts = st.one_of(st.integers(0, 20), st.integers(0, 150_000))
dtypes = st.sampled_from([np.dtype(name) for name in ("i1", "u2", "f4", "i8")])
seeds = st.integers(0, 1000)

WIDE = accumulator_for(ELEMENTS.index(np.dtype("f4")), Reduction.MEAN, 4)


def shares(place, length):
    return cut(Span(0, length), place.size, 4)


def sum_scatter(place, length, itemsize):
    return reduce_scatter(place, cut(Span(0, length), place.size, itemsize), itemsize)


def scatter_from_0(place, length):
    if place.rank:
        return scatter(place, 0, [], [])
    return scatter(place, 0, shares(place, 0), shares(place, length))


# Each takes a place and a length in bytes, which divides by 4 * size.
PLANS = {
    "all_reduce": lambda place, length: all_reduce(place, length, 4),
    "all_gather": all_gather,
    "sum_scatter": lambda place, length: sum_scatter(place, length, 4),
    "all_to_all": all_to_all,
    "barrier": lambda place, length: barrier(place),
    "broadcast": lambda place, length: broadcast(place, place.size - 1),
    "all_gather_list": lambda place, length: all_gather_list(place),
    "reduce": lambda place, length: reduce(place, length, 4, 1),
    "gather": lambda place, length: gather(place, 0),
    "scatter": scatter_from_0,
    "all_to_all_list": lambda place, n: all_to_all_list(place, shares(place, 0), shares(place, n)),
    "invariant all_reduce": lambda place, length: invariant.all_reduce(place, length, 4, None),
    "invariant mean": lambda place, length: invariant.all_reduce(place, length, 4, WIDE),
    "invariant reduce": lambda place, length: invariant.reduce(place, length, 4, 1, None),
    "invariant reduce_scatter": lambda place, length: invariant.reduce_scatter(
        place, shares(place, length), None
    ),
}


def simulate(size, mesh, seed, plan_of, sources, targets, **how):
    simulation = Simulation(size, seed)
    operations = [None] * size
    # Ranks arrive in any order, and the early ones get as far as they can.
    for rank in simulation.random.sample(range(size), size):
        plan = plan_of(Place(rank, size, mesh))
        operations[rank] = simulation.start(rank, plan, sources[rank], targets[rank], **how)
        if simulation.random.random() < 0.5:
            simulation.run()
    simulation.run()
    assert all(operation.complete for operation in operations)
    return operations


@seeded
@given(sizes, st.booleans(), counts, dtypes, st.booleans(), seeds)
def test_all_reduce_gives_numpys_sum(size, mesh, count, dtype, in_place, seed):
    sources = [sample(rank, count, dtype) for rank in range(size)]
    targets = sources if in_place else [np.empty_like(source) for source in sources]
    simulate(
        size,
        mesh,
        seed,
        lambda place: all_reduce(place, count * dtype.itemsize, dtype.itemsize),
        sources,
        targets,
        element=ELEMENTS.index(dtype),
    )
    for target in targets:
        assert_same(target, reduced("all_sum", size, count, dtype))


@seeded
@given(sizes, st.booleans(), counts, seeds)
def test_rounding_depends_on_neither_rank_nor_timing(size, mesh, count, seed):
    sources = [np.random.default_rng(rank).normal(size=count).astype("f4") for rank in range(size)]
    results = set()
    for timing in (seed, seed + 1):
        targets = [np.empty_like(source) for source in sources]
        simulate(
            size,
            mesh,
            timing,
            lambda place: all_reduce(place, count * 4, 4),
            sources,
            targets,
            element=ELEMENTS.index(np.dtype("f4")),
        )
        results |= {target.tobytes() for target in targets}
    assert len(results) == 1


@pytest.mark.parametrize("size", [4, 5, 8, 9, 12])
@pytest.mark.parametrize(
    ("reduction", "in_order"),
    [(Reduction.SUM, False), (Reduction.MEAN, False), (Reduction.SUM, True)],
)
def test_a_small_sum_has_the_same_bits_on_either_route(size, reduction, in_order):
    def plan_of(place, is_direct):
        place = place._replace(direct=is_direct)
        return invariant.all_reduce(place, 400, 4, None) if in_order else all_reduce(place, 400, 4)

    results = set()
    for is_direct in (False, True):
        arrays = [np.random.default_rng(rank).normal(size=100).astype("f4") for rank in range(size)]
        how = {"element": ELEMENTS.index(np.dtype("f4")), "reduction": reduction}
        simulate(size, False, size, partial(plan_of, is_direct=is_direct), arrays, arrays, **how)
        results |= {array.tobytes() for array in arrays}
    assert len(results) == 1


@pytest.mark.parametrize(("size", "rounds"), [(4, 1), (8, 1), (9, 3), (16, 4), (100, 6)])
def test_the_direct_route_takes_few_rounds_and_only_the_links_to_partners(size, rounds):
    places = [Place(rank, size, direct=True) for rank in range(size)]
    plans = [all_reduce(place, 16, 4).moves for place in places]

    def indices(rank, action, peer):
        return [i for i, s in enumerate(plans[rank]) if (s.action, s.peer) == (action, peer)]

    def hops_to(rank, receive):
        sender = plans[rank][receive].peer
        label = indices(rank, Action.RECEIVE, sender).index(receive)
        follows = plans[sender][indices(sender, Action.SEND, rank)[label]].follows
        return 1 + (follows >= 0 and hops_to(sender, follows))

    receives = [i for i, move in enumerate(plans[0]) if move.action is Action.RECEIVE]
    assert max(hops_to(0, receive) for receive in receives) == rounds
    assert {move.peer for move in plans[0]} - {-1} == places[0].partners()
    assert len(places[0].partners()) <= max(7, 2 * size.bit_length())


@seeded
@given(sizes, st.booleans(), counts, seeds)
def test_all_gather_concatenates(size, mesh, count, seed):
    sources = [sample(rank, count, "u1") for rank in range(size)]
    targets = [np.empty(count * size, "u1") for _ in sources]
    simulate(size, mesh, seed, lambda place: all_gather(place, count), sources, targets)
    for target in targets:
        assert_same(target, np.concatenate(sources))


@seeded
@given(sizes, st.booleans(), counts, dtypes, seeds)
def test_sum_scatter_gives_each_rank_its_row_of_the_sum(size, mesh, count, dtype, seed):
    shape = (size, count // 2)
    sources = [sample(rank, shape, dtype) for rank in range(size)]
    targets = [np.empty(shape[1], dtype) for _ in sources]
    simulate(
        size,
        mesh,
        seed,
        lambda place: sum_scatter(place, sources[0].nbytes, dtype.itemsize),
        sources,
        targets,
        element=ELEMENTS.index(dtype),
    )
    assert_same(np.stack(targets), reduced("all_sum", size, shape, dtype))


@seeded
@given(sizes, st.booleans(), counts, seeds)
def test_all_to_all_transposes(size, mesh, count, seed):
    sources = [sample(rank, (size, count), "u1") for rank in range(size)]
    targets = [np.empty_like(source) for source in sources]
    simulate(size, mesh, seed, lambda place: all_to_all(place, size * count), sources, targets)
    assert_same(np.stack(targets), np.stack(sources).swapaxes(0, 1))


@seeded
@given(sizes, st.booleans(), counts, seeds)
def test_broadcast_needs_only_the_root_to_know_the_length(size, mesh, count, seed):
    root, data = seed % size, sample(0, count, "i4")
    sources = [data if rank == root else None for rank in range(size)]
    done = simulate(size, mesh, seed, lambda place: broadcast(place, root), sources, [None] * size)
    assert {bytes(operation.take(SIZED + size)) for operation in done} == {data.tobytes()}


@seeded
@given(st.lists(counts, min_size=1, max_size=6), st.booleans(), seeds)
def test_all_gather_list_takes_any_lengths(lengths, mesh, seed):
    size = len(lengths)
    sources = [sample(rank, length, "u2") for rank, length in enumerate(lengths)]
    for operation in simulate(size, mesh, seed, all_gather_list, sources, [None] * size):
        for rank, source in enumerate(sources):
            assert_same(np.frombuffer(operation.take(SIZED + size + rank), "u2"), source)


@settings(seeded, max_examples=200)
@given(
    st.integers(2, 6),
    st.booleans(),
    st.lists(
        st.tuples(st.sampled_from(list(PLANS)), st.sampled_from([0, 1, 30_000])),
        min_size=2,
        max_size=2,
        unique=True,
    ),
    seeds,
)
def test_if_one_rank_differs_none_finishes_and_one_finds_out(size, mesh, two_calls, seed):
    simulation, operations = Simulation(size, seed), []
    for rank in range(size):
        name, count = call = two_calls[rank == seed % size]
        source, target = np.zeros(count * size, "i4"), np.zeros(count * size * size, "i4")
        plan = PLANS[name](Place(rank, size, mesh), source.nbytes)
        operations.append(simulation.start(rank, plan, source, target, call=repr(call).encode()))
    simulation.run()
    assert not any(operation.done for operation in operations)
    events = [event for executor in simulation.executors for event in executor.events()]
    assert {event.kind for event in events} == {EventKind.MISMATCH}


@pytest.mark.parametrize("size", [4, 11])
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("direct_ranks", [1, -1], ids=["one", "all-but-one"])
def test_ranks_on_the_direct_route_and_ranks_that_differ_find_out(size, name, direct_ranks):
    simulation, operations = Simulation(size), []
    for rank in range(size):
        is_direct = rank < direct_ranks % size
        place, x = Place(rank, size, direct=is_direct), np.zeros(size * size, "i4")
        plan = all_reduce(place, 4, 4) if is_direct else PLANS[name](place, 4 * size)
        operations.append(simulation.start(rank, plan, x, x.copy(), call=bytes([is_direct])))
    simulation.run()
    assert not any(operation.done for operation in operations)
    events = [event for executor in simulation.executors for event in executor.events()]
    assert {event.kind for event in events} == {EventKind.MISMATCH}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("length", [0, 4 * MIB])
def test_a_ring_needs_only_neighbours(name, length):
    for size in (2, 4, 5, 16):
        for rank in range(size):
            moves = PLANS[name](Place(rank, size), length * size).moves
            peers = {move.peer for move in moves if move.action is not Action.LOCAL}
            assert peers == {(rank - 1) % size, (rank + 1) % size}


@pytest.mark.parametrize("size", [3, 4, 16, 32])
def test_a_large_sum_sends_the_optimum_and_fills_both_directions(size):
    length = 1 << 30
    plan = all_reduce(Place(1, size), length, 4)
    for peer in (0, 2):
        sent = sum(s.length for s in plan.moves if s.action is Action.SEND and s.peer == peer)
        assert sent == pytest.approx(length * (size - 1) / size, rel=1e-6)
    assert plan.scratch == 0


@pytest.mark.parametrize(
    ("name", "most", "in_all"),
    [("reduce", 3, 30), ("gather", 18, 54), ("scatter", 3, 9), ("invariant all_reduce", 6, 60)],
)
def test_no_link_of_a_ring_carries_more_than_it_must(name, most, in_all):
    """Six ranks, each with an array of six units."""
    unit, simulation = 40_000, Simulation(6)
    for rank in range(6):
        x = np.zeros(6 * unit, "u1")
        simulation.start(rank, PLANS[name](Place(rank, 6), x.nbytes), x, x.copy())
    simulation.run()
    loads = [round(sent / unit) for sent in simulation.sent.values()]
    assert (max(loads), sum(loads)) == (most, in_all)


def test_what_plans_put_on_a_link_changes_only_with_the_wire_version():
    """Ranks of two releases that agree on a version must cut an array into the same moves."""
    digest = hashlib.sha256()
    for name, size, mesh, power in itertools.product(PLANS, (2, 3, 4), (False, True), range(23)):
        for rank, count in itertools.product(range(size), (1 << power, (1 << power) + 1)):
            moves = PLANS[name](Place(rank, size, mesh), 4 * size * count).moves
            moves = [(s.peer, int(s.action), s.length) for s in moves if s.peer >= 0]
            digest.update(repr(sorted(moves, key=lambda move: move[:2])).encode())
    assert (VERSIONS, digest.hexdigest()[:16]) == ((3, 3), "f1cc04cbb31e2427")
