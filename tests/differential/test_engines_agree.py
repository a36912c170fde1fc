"""The native engine gives every result and error that the stream engine, its reference, does."""

import itertools

from tests.differential.episodes import ENDINGS, EPISODES
from tests.differential.running import program_of, run
from tests.support.clusters import MIXED, NATIVE, NATIVE_TCP, STREAM

USUAL_SEEDS = range(10)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", metafunc.config.getoption("seeds") or USUAL_SEEDS)


async def test_a_seeded_program_ends_alike_on_both_engines(seed):
    transport = (NATIVE, NATIVE_TCP, NATIVE, MIXED)[seed % 4]
    reference, native = await run(seed, STREAM), await run(seed, transport)
    for rank, sides in enumerate(zip(native, reference, strict=True)):
        for seen, expected in itertools.zip_longest(*sides):
            assert seen == expected, f"rank {rank} on {transport}"


def test_the_usual_seeds_have_every_episode():
    programs = [program_of(seed)[1] for seed in USUAL_SEEDS]
    assert set(itertools.chain(*programs)) == {*EPISODES, *ENDINGS}
