"""The parts of a program. The manual fixes the outcome of each, whatever the timing.

Every rank runs each one, and must make the same draws. An ending leaves the group unusable.
"""

import asyncio
import contextlib
from functools import partial

import numpy as np

import nuvec
from nuvec import AbortedError, GroupTimeoutError, MismatchError, PeerLostError, testing
from tests.differential.draws import TAGS

_SOON = 0.01  # seconds, for a call that nobody will join
_ONES = np.ones(8, np.float32)


class _GivenUp(Exception):
    pass


async def _some_collectives(me, draws, group, **keywords):
    for _ in range(draws.randrange(1, 5)):
        start = draws.collective()
        for _ in range(draws.choice([1, 1, 4])):
            await me.sees(start.__name__, start(group, **keywords))


async def one_by_one(me, draws):
    for tag in draws.sample(TAGS, 3):
        await _some_collectives(me, draws, me.group, tag=tag, timeout=draws.choice([None, 60]))


async def blocking(me, draws):
    def work():
        for start in [draws.collective() for _ in range(3)]:
            for _ in range(3):
                me.note(start.__name__, nuvec.wait(start(me.group)))

    await asyncio.to_thread(work)


async def in_flight(me, draws):
    """Each rank starts the tags in an order of its own, and awaits them backwards."""
    chains = [(tag, draws.collective(), draws.randrange(1, 4)) for tag in (None, "a", "b", 7)]
    turn = me.rank % len(chains)
    calls = [
        (start.__name__, start(me.group, tag=tag))
        for tag, start, times in chains[turn:] + chains[:turn]
        for _ in range(times)
    ]
    for name, call in reversed(calls):
        await me.sees(name, call)


async def cancelled(me, draws):
    """The others get the result, though the rank that cancelled overwrites its array."""
    for tag in draws.sample(TAGS, 2):
        x, quitter = draws.array(draws.dtype(), draws.shape()), draws.randrange(me.size)
        if me.rank == quitter:
            me.group.all_sum(x, tag=tag).close()
            x[...] = 1
        await me.meet()
        if me.rank != quitter:
            await me.sees("without the quitter", me.group.all_sum(x, tag=tag))
        await _some_collectives(me, draws, me.group, tag=tag)


async def refused(me, draws):
    tag = draws.choice(TAGS)
    await me.raises("no array", partial(me.group.all_gather, "text", tag=tag), TypeError)
    await me.raises("no root", partial(me.group.reduce, _ONES, root=9, tag=tag), ValueError)
    await _some_collectives(me, draws, me.group, tag=tag)


async def aborted(me, draws):
    quitter, others_start_first = draws.randrange(me.size), draws.chance(0.5)
    with contextlib.suppress(_GivenUp), me.group.tagged("block") as view:
        await _some_collectives(me, draws, view)
        await me.meet()
        call = view.all_sum(_ONES) if others_start_first and me.rank != quitter else None
        await me.meet()
        if me.rank == quitter:
            raise _GivenUp
        await me.raises("in the block", lambda: call or view.all_sum(_ONES), AbortedError)
    await me.raises("after the block", view.barrier, AbortedError)
    async with me.group.tagged("block") as view:
        await _some_collectives(me, draws, view)


def _different(me, draws, group):
    """One rank differs from the rest in the call, the dtype or the length."""
    x = np.ones(draws.choice([8, 100_000]), np.float32)
    odd = draws.choice(
        [partial(group.all_max, x), *(partial(group.all_sum, y) for y in (x[1:], x.view("i4")))]
    )
    return odd if me.rank == draws.randrange(me.size) else partial(group.all_sum, x)


async def mismatch_in_a_block(me, draws):
    with me.group.tagged("differs") as view:
        await _some_collectives(me, draws, view)
        await me.meet()
        await me.raises("mismatch", _different(me, draws, view), MismatchError, AbortedError)
    with me.group.tagged("differs") as view:
        await _some_collectives(me, draws, view)


async def timeout_in_a_block(me, draws):
    hasty = draws.randrange(me.size)
    with me.group.tagged("late") as view:
        if me.rank == hasty:
            await me.raises("alone", partial(view.all_sum, _ONES, timeout=_SOON), GroupTimeoutError)
        await me.meet()
        if me.rank != hasty:
            await me.raises("waiting", partial(view.recv_array, hasty), AbortedError)
            await me.raises("too late", partial(view.all_sum, _ONES), AbortedError)
    with me.group.tagged("late") as view:
        await _some_collectives(me, draws, view)


async def split(me, draws):
    colours, keys = draws.choices(range(2), k=me.size), draws.choices(range(3), k=me.size)
    async with await me.group.split(colours[me.rank], keys[me.rank]) as part:
        me.note("place", (part.rank, part.members))
        await _some_collectives(me, draws, part, tag=draws.choice(TAGS))
        await me.sees("the parent", me.group.barrier())


async def _send_some(me, draws, tags):
    """Gives the source, tag and value of those that come to this rank, in order."""
    coming = []
    for _ in range(draws.randrange(3, 8)):
        (src, dst), tag = draws.choices(range(me.size), k=2), draws.choice(tags)
        is_object, dtype, shape = draws.chance(0.4), draws.dtype(), draws.shape()
        for _ in range(draws.choice([1, 3])):
            value = draws.object() if is_object else draws.array(dtype, shape)
            if me.rank == src:
                await (me.group.send_object if is_object else me.group.send)(value, dst, tag=tag)
            if me.rank == dst:
                coming.append((src, tag, value))
    return coming


async def messages(me, draws):
    group, coming = me.group, await _send_some(me, draws, TAGS)
    for src, tag, like in sorted(coming, key=lambda message: str(message[1])):
        if draws.chance(0.2):
            wrong = partial(group.recv, 3, "complex128", src, tag=tag)
            await me.raises("another kind", wrong, MismatchError)
        if draws.chance(0.2):
            group.recv_array(src, tag=tag).close()
        receives = [partial(group.recv_object, src)]
        if isinstance(like, np.ndarray):
            receives = [
                partial(group.recv, like.shape, like.dtype, src),
                partial(group.recv_like, like, src),
                partial(group.recv_into, like, src),
                partial(group.recv_array, src),
            ]
        await me.sees("message", draws.choice(receives)(tag=tag))
    nothing = partial(group.recv_array, (me.rank + 1) % me.size, timeout=_SOON)
    await me.raises("no message", nothing, GroupTimeoutError)


async def from_anyone(me, draws):
    tag = draws.choice(TAGS)
    receive = partial(me.group.recv_any, tag=tag)
    await me.raises("no message", partial(receive, timeout=_SOON), GroupTimeoutError)
    receive().close()
    await me.meet()
    received = [await receive() for _ in await _send_some(me, draws, [tag])]
    me.note("by sender", sorted(received, key=lambda message: message[0]))


EPISODES = [
    *(one_by_one, one_by_one, blocking, in_flight, cancelled, refused, aborted),
    *(mismatch_in_a_block, timeout_in_a_block, split, messages, from_anyone),
]


async def mismatch(me, draws):
    await me.raises("mismatch", _different(me, draws, me.group), MismatchError)
    await me.raises("afterwards", me.group.barrier, MismatchError)


async def timeout(me, draws):
    if me.rank == draws.randrange(me.size):
        await me.raises("alone", partial(me.group.all_sum, _ONES, timeout=_SOON), GroupTimeoutError)
    me.note("failure", await me.group.wait_failed())


async def departure(me, draws):
    """What the leaver has sent still arrives, and the rest can still talk."""
    group, leaver, by_exception = me.group, draws.randrange(me.size), draws.chance(0.5)
    rest, x = [rank for rank in range(me.size) if rank != leaver], draws.ragged(draws.dtype())
    if me.rank == leaver:
        with contextlib.suppress(_GivenUp):
            async with group:
                for rank in rest:
                    await group.send(x, rank)
                if by_exception:
                    raise _GivenUp
    else:
        me.note("goodbye", await group.wait_failed())
        await me.sees("last words", group.recv_array(leaver))
        await me.raises("no more", partial(group.recv_array, leaver), PeerLostError)
        await me.raises("collective", partial(group.all_sum, _ONES), PeerLostError)
        if by_exception or me.size == 2:
            await me.raises("anyone", group.recv_any, PeerLostError)
    await me.meet()
    if me.rank in rest and len(rest) > 1:
        place = rest.index(me.rank)
        await group.send(x, rest[place - 1], tag="rest")
        await me.sees("the rest", group.recv_array(rest[(place + 1) % len(rest)], tag="rest"))


async def death(me, draws):
    victim, tag = draws.randrange(me.size), draws.choice(TAGS)
    call = None if me.rank == victim else me.group.all_sum(_ONES, tag=tag)
    await me.meet()
    if me.rank == victim:
        return testing.kill(me.group)
    error = await me.raises("in flight", lambda: call, PeerLostError, ConnectionError)
    me.note("blamed", error.ranks)


async def overlap(me, draws):
    if me.rank == draws.randrange(me.size):

        async def add():
            return await me.group.all_sum(_ONES)

        outcomes = await asyncio.gather(add(), add(), return_exceptions=True)
        me.note("two tasks", outcomes)
    me.note("failure", await me.group.wait_failed())


ENDINGS = [mismatch, timeout, departure, death, overlap]
