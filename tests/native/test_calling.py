"""Calls from native code, made as MLX makes them but without it, so that sanitizers can watch."""

import asyncio
import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p

import numpy as np
import pytest

from nuvec import testing
from nuvec.api import internal
from tests.support.clusters import JACCL_MESH, NATIVE, running
from tests.support.elements import REDUCIBLE
from tests.support.status import status_once

SUM, MAX, MIN, GATHER, SEND, RECEIVE = range(6)


class Call(ctypes.Structure):  # nv_call
    _fields_ = (
        *(("kind", c_int), ("element", c_int), ("count", c_int64), ("peer", c_int)),
        *(("input", c_void_p), ("output", c_void_p), ("refusal", c_char_p)),
        *(("shape", c_char_p), ("threads", ctypes.c_uint32 * 16)),
        *(("objection", c_void_p), ("context", c_void_p)),
    )


class Caller(ctypes.Structure):  # nv_caller
    _function = ctypes.CFUNCTYPE(c_bool, c_void_p, ctypes.POINTER(Call), c_char_p)
    _fields_ = (("rank", c_int), ("size", c_int), ("call", _function))

    def make(self, kind, x, out=None, peer=0):
        out = x if out is None else out
        element = list(REDUCIBLE).index(x.dtype)
        call = Call(kind, element, len(x), peer, x.ctypes.data, out.ctypes.data)
        message = ctypes.create_string_buffer(1200)
        if not self.call(ctypes.addressof(self), call, message):
            raise RuntimeError(message.value.decode())
        return out

    def sum_until_it_fails(self, length, after_one=lambda: None):
        try:
            while True:
                assert (self.make(SUM, np.ones(length, np.int32)) == self.size).all()
                after_one()
        except RuntimeError as error:
            return str(error)


@contextlib.contextmanager
def in_threads(groups, body):
    """Gives the future of each rank's `body(caller)`."""

    def run(group):
        strand = internal.strand_for(group)
        return body(Caller.from_address(strand.lend()))

    threads = ThreadPoolExecutor(len(groups))
    try:
        yield asyncio.gather(*(asyncio.wrap_future(threads.submit(run, each)) for each in groups))
    finally:
        threads.shutdown(wait=False)


@pytest.mark.parametrize("transport", [NATIVE, JACCL_MESH], ids=str)
async def test_every_call_gives_its_result_beside_pythons_own(transport):
    def body(caller):
        rank = caller.rank
        for length in (0, 1, 5001, 300_001):
            parts = np.arange(3 * length, dtype=np.float32).reshape(3, length)
            assert (caller.make(SUM, parts[rank].copy()) == parts.sum(0)).all()
            for kind, expected in ((MAX, parts[2]), (MIN, parts[0]), (GATHER, parts)):
                assert (caller.make(kind, parts[rank], np.empty_like(expected)) == expected).all()
            for _ in range(4):  # enough for credit to go back
                caller.make(SEND, parts[rank], peer=(rank + 1) % 3)
                received = caller.make(RECEIVE, np.empty(length, np.float32), peer=(rank - 1) % 3)
                assert (received == parts[rank - 1]).all()

    async with running(transport, 3) as ranks:
        with in_threads(ranks, body) as ended:
            assert await ranks.each(lambda group: group.all_sum(np.ones(1))) == [3] * 3
            await ended


async def test_ranks_that_disagree_fail_the_group():
    async with running(NATIVE, 3) as ranks:
        with in_threads(ranks, lambda it: it.sum_until_it_fails(9 if it.rank else 99_999)) as ended:
            assert all(text.startswith("nuvec.MismatchError") for text in await ended)
        await ranks.each(lambda group: group.wait_failed())


@pytest.mark.parametrize("length", [1, 300_000])
@pytest.mark.parametrize("how", ["closed", "killed"])
async def test_a_group_can_end_under_its_calls(how, length):
    loop, has_begun = asyncio.get_running_loop(), asyncio.Event()

    def body(caller):
        return caller.sum_until_it_fails(length, lambda: loop.call_soon_threadsafe(has_begun.set))

    async with running(NATIVE, 3) as ranks:
        with in_threads(ranks, body) as ended:
            await has_begun.wait()
            await ranks[2].aclose() if how == "closed" else testing.kill(ranks[2])
            assert all(text.startswith("nuvec.PeerLostError: rank 2") for text in (await ended)[:2])


async def test_the_status_shows_a_call_that_waits_and_who_came_last():
    may_go = threading.Event()

    def body(caller):
        if caller.rank == 1:
            may_go.wait()
        for _ in range(3):
            caller.make(SUM, np.ones(5, np.float32))

    def calls(status):
        return [(c["description"], c["waits_for"]) for r in status["ranks"] for c in r["calls"]]

    async with running(NATIVE, 3) as ranks:
        with in_threads(ranks, body) as ended:
            try:
                status = await status_once(ranks[0], lambda status: status["holding_up"] == [1])
                assert ("MLX's all_sum #0 (float32[5])", [1]) in calls(status)
            finally:
                may_go.set()
            await ended
        status = await status_once(ranks[2], lambda status: status["calls_compared"])
        assert (status["slowest"], calls(status)) == (1, [])
