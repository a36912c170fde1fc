"""What the ranks do, and what goes wrong, as data. Every rank runs every task, all at once."""

import math
import random
from typing import Literal, NamedTuple

Style = Literal["untagged", "blocks", "loose", "plain", "mixed"]


class Fault(NamedTuple):
    """What one rank does at a step, in place of making its call and waiting for it."""

    kind: str
    rank: int
    seconds: float


class Step(NamedTuple):
    """A prelude is a message with the task's tag, just before the block and outside it."""

    kind: Literal["collective", "message", "split", "nothing", "prelude"]
    name: int  # unique in the scenario, and what the call carries
    ranks: tuple[int, ...] = ()  # a message's sender and receiver; a split's colours
    faults: tuple[Fault, ...] = ()


class Task(NamedTuple):
    """Blocks of one tag, one after another.

    untagged  no tag, and no block
    blocks    every rank enters every block, and each has a collective
    loose     the same, but some have none
    plain     the calls carry the tag, and no block is entered
    mixed     some ranks enter each block, some one block around all, and some none
    """

    style: Style
    blocks: tuple[tuple[Step, ...], ...]


class Loss(NamedTuple):
    kind: Literal["crash", "freeze", "cut", "reset"]
    rank: int
    at: float  # if infinite, the moment that a split among the tasks gives the rank a group
    distance: int = 1  # for a link, how far round the ring its other end is


class Scenario(NamedTuple):
    size: int
    tasks: tuple[Task, ...]
    keys: tuple[int, ...]  # if there are any, the tasks run on a group split with these
    isolated: tuple[int, ...]  # the ranks that can be linked only to their neighbours
    losses: tuple[Loss, ...]
    is_direct: bool  # the job has formed with extra links, which its small calls take
    timing: int  # the seed of every delay
    forgets: bool = False  # the ranks remember nothing past what is in use


_ANYWHERE = ["sleep", "sleep", "cancel", "cancel", "timeout", "delay"]
_IN_BLOCKS = [*_ANYWHERE, "raise", "raise", "raise", "cancel_block", "mismatch", "refuse"]
_FAULTS = {
    "blocks": _IN_BLOCKS,
    "loose": _IN_BLOCKS,
    "plain": [*_ANYWHERE, "mismatch"],
    "untagged": [*_ANYWHERE, *_ANYWHERE, "sleep", "cancel", "mismatch"],
    "mixed": ["sleep", "cancel"],
}


def generate(seed: int) -> Scenario:
    rng = random.Random(seed)
    size = rng.choice([2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 6, 8 if seed % 2 else 7])
    names = iter(range(1000))
    mishaps = rng.choice([0.15, 0.3, 0.6])
    leaves = rng.random() < 0.2

    def seconds() -> float:
        return rng.choice([0, 0, 1e-4, 1e-3, 0.01, 0.4]) * rng.random()

    def step(kind: str, style: Style) -> Step:
        ranks: tuple[int, ...] = ()
        if kind in ("message", "prelude"):
            ranks = tuple(rng.sample(range(size), 2))
        elif kind == "split":
            ranks = tuple(rng.randrange(2) for _ in range(size))
        kinds = ["sleep"] if kind == "prelude" else _FAULTS[style] + ["leave"] * 2 * leaves
        count = (rng.random() < mishaps) + (rng.random() < mishaps / 2)
        struck = rng.sample(range(size), count)
        faults = tuple(Fault(rng.choice(kinds), rank, seconds()) for rank in struck)
        if kind == "split" and leaves:
            faults = (Fault("leave", rng.randrange(size), seconds()), *faults)
        return Step(kind, next(names), ranks, faults)  # type: ignore[arg-type]

    def block(style: Style, needs_collective: bool) -> tuple[Step, ...]:
        others = ["collective"] * 3 + ["message"] * 5 + ["split"] * (style != "mixed")
        kinds = rng.choices(others if needs_collective else ["message"], k=rng.randrange(3))
        kinds += ["collective"] * needs_collective
        rng.shuffle(kinds)
        preludes = ["prelude"] * (style == "blocks" and rng.random() < 0.1) * rng.randint(1, 2)
        return tuple(step(kind, style) for kind in (*preludes, *kinds, "nothing"))

    def task(style: Style) -> Task:
        count = rng.randint(1, 4 if style in ("blocks", "loose") else 2)
        needs = [style != "loose" or rng.random() < 0.3 for _ in range(count)]
        return Task(style, tuple(block(style, each) for each in needs))

    styles: list[Style] = ["blocks", "loose", "plain", "mixed"]
    styles = rng.choices(styles, [7, 2, 1, 1], k=rng.randint(1, 2))
    styles += ["untagged"] * (rng.random() < 0.25)
    kind = rng.choice(["crash", "freeze", "cut", "reset"])
    loss = Loss(kind, rng.randrange(size), seconds())  # type: ignore[arg-type]
    losses = (loss,) if rng.random() < 0.1 else ()
    if size > 3 and rng.random() < 0.3:
        kind, at = (
            rng.choice(["cut", "reset", "reset"]),
            rng.choice([0, 0.003, 0.03, 0.3]) * rng.random(),
        )
        losses = (Loss(kind, loss.rank, at, rng.randint(2, size - 2)),)  # type: ignore[arg-type]
    scenario = Scenario(
        size,
        tuple(map(task, styles)),
        tuple(rng.sample(range(size), size)) if rng.random() < 0.25 else (),
        rng.choices([(), (rng.randrange(size),), tuple(range(size))], [92, 4, 4])[0],
        losses,
        size > 3 and rng.random() < (0.8 if losses else 0.5),
        seed,
    )
    if scenario.isolated:
        scenario = scenario._replace(is_direct=False)
    if not losses and rng.random() < 0.05:
        scenario = scenario._replace(losses=(loss._replace(at=math.inf),))
    return scenario._replace(forgets=rng.random() < 0.05)
