"""Thousands of real signals, on every kind of call. Rank 0 gets them, and rank 1 only checks."""

import contextlib
import itertools
import time
import warnings

import numpy as np

import nuvec
from nuvec import AbortedError, PeerLostError, wait
from nuvec.api.group import Group
from nuvec.runtime.waiting.call import is_call
from tests.support.internals import communicator_of
from tests.support.keyboard import interrupted, keyboard

SIGNALS = 40  # for each kind of call
BATCH = 30  # the messages that are sent for each signal

# `x` is four ones, and `y` eight. Each has what rank 1 must get, as a list of numbers.
COLLECTIVES = {
    "all_sum": (lambda g, x, y: g.all_sum(x, out=x), [2] * 4),
    "all_sum, tagged": (lambda g, x, y: g.all_sum(x, out=x, tag="t"), [2] * 4),
    "all_sum, strided": (lambda g, x, y: g.all_sum(y[::2], out=y[::2]), [2] * 4),
    "all_sum, of a tree": (lambda g, x, y: g.all_sum([x, y], out=[x, y]), [2] * 12),
    "all_sum, at module level": (lambda g, x, y: nuvec.all_sum(x, x, group=g), [2] * 4),
    "all_max": (lambda g, x, y: g.all_max(x), [1] * 4),
    "all_min": (lambda g, x, y: g.all_min(-x, out=x), [-1] * 4),
    "all_reduce": (lambda g, x, y: g.all_reduce(x, "mean", x), [1] * 4),
    "reduce": (lambda g, x, y: g.reduce(x, root=1), [2] * 4),
    "reduce_scatter": (lambda g, x, y: g.reduce_scatter(y, out=x), [2] * 4),
    "sum_scatter": (lambda g, x, y: g.sum_scatter(y, out=x), [2] * 4),
    "broadcast": (lambda g, x, y: g.broadcast(x), [1] * 4),
    "broadcast, in place": (lambda g, x, y: g.broadcast(x, 1, out=x), [1] * 4),
    "gather": (lambda g, x, y: g.gather(x, 1), [1] * 8),
    "scatter": (lambda g, x, y: g.scatter(None if g.rank else [x, y]), [1] * 8),
    "all_to_all": (lambda g, x, y: g.all_to_all(y), [1] * 8),
    "all_to_all_list": (lambda g, x, y: g.all_to_all_list([x, y]), [1] * 16),
    "all_gather": (lambda g, x, y: g.all_gather(x, out=y), [1] * 8),
    "all_gather_list": (lambda g, x, y: g.all_gather_list(x), [1] * 8),
    "broadcast_object": (lambda g, x, y: g.broadcast_object([x]), [1] * 4),
    "all_gather_object": (lambda g, x, y: g.all_gather_object(x), [1] * 8),
    "gather_object": (lambda g, x, y: g.gather_object(x, 1), [1] * 8),
    "scatter_object": (lambda g, x, y: g.scatter_object([x, y]), [1] * 8),
    "barrier": (lambda g, x, y: g.barrier(), [None]),
    "send": (lambda g, x, y: g.recv_array(0) if g.rank else g.send(x, 1), [1] * 4),
    "send_object": (lambda g, x, y: g.recv_object(0) if g.rank else g.send_object(x, 1), [1] * 4),
}
RECEIVES = {
    "recv": lambda g: g.recv(1, np.int64, 1),
    "recv_like": lambda g: g.recv_like(np.zeros(1, np.int64), 1),
    "recv_into": lambda g: g.recv_into(np.zeros(1, np.int64), 1),
    "recv_array": lambda g: g.recv_array(1),
    "recv_array, tagged": lambda g: g.recv_array(1, tag="t"),
    "recv_object": lambda g: g.recv_object(1),
    "recv_object, typed": lambda g: g.recv_object(1, type=list[int]),
    "recv_any": lambda g: g.recv_any(),
}


def numbers(result):
    parts = result if isinstance(result, list | tuple) else [result]
    return [number for part in parts for number in np.ravel(part).tolist()]


def check_collective(group, press, name):
    start, expected = COLLECTIVES[name]
    arrays = [np.ones(4), np.ones(8)]

    def step():
        arrays[:] = x, y = np.ones(4), np.ones(8)
        return wait(start(group, x, y))

    while group.rank:
        assert numbers(step()) == expected, name
    for _ in range(SIGNALS):
        interrupted(press, step)
        x, y = arrays
        x[:] = y[:] = 99
        step()
        assert {*x, *y} == {99}, f"{name} wrote to an array after it had raised"


def check_receive(group, press, name):
    start, results = RECEIVES[name], []

    def step():
        nonlocal results
        results += [wait(start(group))]  # Python runs no handler before the store.

    tag = "t" if "tagged" in name else None
    for first in itertools.count(0, BATCH) if group.rank else ():
        wait(group.barrier())
        for number in range(first, first + BATCH):
            if "object" in name:
                wait(group.send_object([number], 0))
            else:
                wait(group.send(np.array([number]), 0, tag=tag))
    for batches in range(1, SIGNALS + 1):
        wait(group.barrier())
        interrupted(press, step)
        while len(results) < batches * BATCH:
            assert not results or numbers(results[-1])[-1] == len(results) - 1, f"{name} lost one"
            step()
    assert [numbers(each)[-1] for each in results] == list(range(SIGNALS * BATCH))


def check_block(group, press, _):
    def step():
        with contextlib.suppress(AbortedError), group.tagged("t") as view:
            assert wait(view.all_sum(np.ones(1))) == 2
            return True

    while group.rank:
        step()
    for _ in range(SIGNALS):
        interrupted(press, step)
        assert any(step() for _ in range(5))
    assert not any(s.block and s.block.depth for s in communicator_of(group).tags.busy.values())


def check_split(group, press, _):
    made = []

    def step():
        nonlocal made
        made += [wait(group.split(0))]

    while group.rank:
        wait(wait(group.split(0)).aclose())
    for _ in range(SIGNALS):
        interrupted(press, step)
        step()
        wanted = {communicator_of(each) for each in made}
        children = communicator_of(group).children.values()
        deadline = time.monotonic() + 10  # The service loop closes one that was given up.
        while {child for child in list(children) if not child.life.stopped} - wanted:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        while made:
            wait(made.pop().aclose())


def check_all():
    world = nuvec.default_group()
    checks = [(check_collective, name) for name in COLLECTIVES]
    checks += [(check_receive, name) for name in RECEIVES]
    checks += [(check_block, ""), (check_split, "")]
    warnings.simplefilter("ignore", RuntimeWarning)  # of a call that Ctrl-C made the test drop
    with keyboard() as press:
        for check, name in checks:
            with wait(world.split(0)) as group, contextlib.suppress(PeerLostError):
                check(group, press, name)
            wait(world.barrier())
    print("all is well")


def test_every_kind_of_call_is_checked():
    calls = {name for name, each in vars(Group).items() if callable(each) and is_call(each)}
    assert calls == {name.partition(",")[0] for name in (*COLLECTIVES, *RECEIVES, "split")}


async def test_ctrl_c_loses_no_message_and_leaves_no_call_writing(start, engine):
    job = await start([engine] * 2, op_timeout=20)
    for process in job:
        process.finish(check_all)
    for process in job:
        await process.exit_code()
    assert [process.output for process in job] == ["all is well\n"] * 2
