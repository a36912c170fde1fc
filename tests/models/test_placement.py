"""Placement, on a made-up model of equal layers. It needs no MLX."""

import itertools
import random
from typing import NamedTuple

import pytest

from nuvec.models.placement import Machine, Sizes, place

MB, LAYERS = 10**6, 24
LAYER, HEAD, TOKEN = 100 * MB, 50 * MB, 12_000
SIZES = Sizes(lambda share: (HEAD + share.count * LAYER, share.count * LAYER), TOKEN, 10**6)


class Share(NamedTuple):
    count: int
    cache: float
    summary: str


class Division:
    def __init__(self, split):
        self.sums = 2 * LAYERS if split == "tensor" else 0

    def shares(self, weights):
        counts = [1] * len(weights)
        for _ in range(LAYERS - len(weights)):
            counts[min(range(len(counts)), key=lambda r: (counts[r] + 1) / weights[r])] += 1
        return [Share(count, count / LAYERS, f"{count} layers") for count in counts]


def machine(name, megabytes=10**5, speed=1e10, delay=1e-4, allowed=None):
    return Machine(name, megabytes * MB, allowed, speed, delay)


def placed(*machines, splits=("layers",), weights=None, divide=Division):
    placement, shares = place(splits, divide, SIZES, list(machines), weights)
    return placement, [share.count for share in shares]


def test_a_slow_machine_gets_less_unless_weights_say_otherwise():
    machines = machine("a"), machine("b", speed=5e9)
    placement, counts = placed(*machines)
    assert counts == [16, 8]
    assert str(placement).splitlines()[:3] == [
        "split by layers: as asked",
        "  rank 0: 16 layers; 1.6 GB of 100.0 GB, speed 1.00; by its speed",
        "  rank 1: 8 layers; 850.0 MB of 100.0 GB, speed 0.50; by its speed",
    ]
    assert placed(*machines, weights=[1, 3])[1] == [6, 18]


def test_a_small_machine_gets_what_fits_beside_its_cache():
    placement, counts = placed(machine("a"), machine("b", 660))
    assert counts == [19, 5]  # A sixth layer would fit, but not its cache.
    assert placement.shares[1].reason == "by its memory"
    assert placement.cache_tokens == 110 * MB // (TOKEN * 5 // LAYERS)


def test_ranks_on_one_machine_share_its_memory():
    assert placed(machine("a", 1000), machine("a", 1000), machine("b"))[1] == [4, 4, 16]
    assert placed(machine("a", allowed=400 * MB), machine("a"))[1] == [3, 21]
    with pytest.raises(MemoryError, match=r"needs 2,512,288,000 bytes .* 2,000,000,000 free"):
        placed(machine("a", 2000), machine("a", 2000))


def test_weights_that_do_not_fit_are_refused():
    with pytest.raises(MemoryError, match=r"rank 1 needs 1,256,144,000 on .* 700,000,000"):
        placed(machine("a"), machine("b", 700), weights=[1, 1])


@pytest.mark.parametrize(("delay", "split"), [(1e-4, "tensor"), (4e-3, "layers")])
def test_auto_takes_the_quicker_split(delay, split):
    machines = machine("a", delay=delay), machine("b", delay=delay)
    assert placed(*machines, splits=("layers", "tensor"))[0].split == split


def test_over_slow_links_auto_spares_a_much_slower_machine_if_the_others_have_room():
    def counts(megabytes, speed):
        machines = machine("a", megabytes, delay=0.01), machine("b", speed=speed, delay=0.01)
        return placed(*machines, splits=("layers", "tensor"))[1]

    assert counts(10**5, 5e9) == [23, 1]
    assert counts(2500, 5e9) == [16, 8]
    assert counts(10**5, 8.5e9) == [13, 11]


def test_auto_takes_the_split_that_is_possible():
    def only_layers(split):
        if split == "tensor":
            raise ValueError("it has no heads")
        return Division(split)

    both = {"splits": ("layers", "tensor"), "divide": only_layers}
    placement, _ = placed(machine("a"), machine("b"), **both)
    assert (placement.split, placement.reason) == ("layers", "it has no heads")
    with pytest.raises(MemoryError, match="it has no heads"):
        placed(machine("a", 100), machine("b", 100), **both)


def test_it_is_refused_only_if_no_shares_fit():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(150):
        cuts = [0, *sorted(rng.sample(range(1, LAYERS), rng.randint(1, 4))), LAYERS]
        sizes = [60 + 100 * (b - a) + rng.randint(-20, 90) for a, b in itertools.pairwise(cuts)]
        machines = [machine(str(r), mb, rng.uniform(1e9, 1e10)) for r, mb in enumerate(sizes)]
        most = [(mb * MB - HEAD) // (LAYER + 1024 * TOKEN // LAYERS) for mb in sizes]
        outcomes.add(fits := min(most) > 0 and sum(most) >= LAYERS)
        if fits:
            assert all(map(int.__le__, placed(*machines)[1], most))
        else:
            with pytest.raises(MemoryError):
                placed(*machines)
    assert outcomes == {True, False}
