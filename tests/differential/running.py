"""Runs one seed's program on real groups, and gives what each rank saw, in a form to compare."""

import asyncio
import hashlib
import random
import re

import numpy as np

import nuvec
from tests.differential.draws import Draws
from tests.differential.episodes import ENDINGS, EPISODES

_EPISODES_IN_A_PROGRAM = 10
_VARIES = re.compile(r"\(127\.[^)]*\)|[\d.]+ s\b")  # addresses and times


class Rank:
    """What an episode gets."""

    def __init__(self, group, barrier):
        self.group, self.rank, self.size = group, group.rank, group.size
        self.meet = barrier.wait  # outside nuvec, so that episodes have no races
        self.seen = []

    async def sees(self, what, call):
        """A call that must succeed."""
        self.note(what, await call)

    async def raises(self, what, start, *errors):
        """With several errors, a race decides between them, so only the failure is compared."""
        try:
            result = await start()
        except errors as error:
            self.note(what, "failed" if len(errors) > 1 else error)
            return error
        raise AssertionError(f"{what} gave rank {self.rank} {result!r}, not {errors[0].__name__}")

    def note(self, what, value):
        self.seen.append((self.episode, what, comparable(value)))


def comparable(value):
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, hashlib.blake2s(value.tobytes()).hexdigest()[:16]
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(comparable, value))
    if isinstance(value, Exception):
        ranks = getattr(value, "ranks", None) or getattr(value, "rank", None)
        text = _VARIES.sub("_", str(value).partition("\n")[0])
        if isinstance(value, nuvec.AbortedError):  # Its call may have begun before the news came.
            text = re.split(", during |. The group is", text)[0]
        return type(value).__name__, ranks, text
    return repr(value)


def program_of(seed):
    """The number of ranks, and the episodes. Seeds in a row have each ending in turn."""
    draws = random.Random(seed)
    episodes = draws.sample(EPISODES, _EPISODES_IN_A_PROGRAM)
    return draws.choice([2, 2, 3, 4, 5]), [*episodes, ENDINGS[seed % len(ENDINGS)]]


async def run(seed, transport):
    size, episodes = program_of(seed)
    barrier = asyncio.Barrier(size)

    async def be(rank):
        for number, episode in enumerate(episodes):
            rank.episode = f"{number}: {episode.__name__}"
            await episode(rank, Draws(f"{seed} {number}", rank.rank))
            rank.note("health", bool(rank.group.health()) or episode in ENDINGS)
            await rank.meet()
        await rank.group.aclose()
        await rank.raises("closed", rank.group.barrier, nuvec.NuvecError, nuvec.GroupClosedError)

    with transport.job(size, invariant=seed % 7 == 0) as job:
        ranks = [Rank(group, barrier) for group in await job.form()]
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            for rank in ranks:
                tasks.create_task(be(rank))
    return [rank.seen for rank in ranks]
