"""Which links share memory, and what it takes to break one. The conformance suite has the rest."""

import asyncio
import errno
import mmap
import os
import stat

import numpy as np
import pytest

from nuvec import Options, PeerLostError, _native
from nuvec.config import thresholds
from nuvec.net import shared_memory
from nuvec.testing.job import Job
from tests.support.clusters import MIXED, NATIVE, TLS, Ranks, running
from tests.support.forming import KEY

SHARED = "shared_memory"
# Offsets in nv_shared_header, for the end that made the memory and for the other.
WRITTEN, CONSUMED = (128, 512), (256, 640)


def transports(ranks):
    return [group.stats()["transports"] for group in ranks]


async def assert_sums(ranks, count=100_001):
    totals = await ranks.each(lambda group: group.all_sum(np.arange(count) + group.rank))
    expected = np.arange(count) * len(ranks) + sum(range(len(ranks)))
    assert all(np.array_equal(total, expected) for total in totals)


@pytest.fixture
def made(monkeypatch):
    """A descriptor of each memory that is made."""
    descriptors, create = [], _native.create_memory

    def create_and_keep(capacity):
        descriptors.append(create(capacity))
        return os.dup(descriptors[-1])

    monkeypatch.setattr(_native, "create_memory", create_and_keep)
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)


async def test_each_link_chooses_for_itself_and_so_does_one_that_is_dialled_later():
    with Job([Options(key=KEY, shared_memory=rank != 1) for rank in range(4)]) as job:
        ranks = Ranks(await job.form())
        await assert_sums(ranks)
        parts = await ranks.each(lambda group: group.split(group.rank % 2))
        await assert_sums(Ranks(parts[::2]))
        await assert_sums(Ranks(parts[1::2]))
        assert transports(ranks)[0] == {1: "tcp", 2: SHARED, 3: SHARED}
        assert transports(parts) == [{1: SHARED}, {1: "tcp"}, {0: SHARED}, {0: "tcp"}]


@pytest.mark.parametrize(("wiring", "between_natives"), [(MIXED, SHARED), (TLS, "tcp")], ids=str)
async def test_the_stream_engine_and_encryption_keep_to_tcp(wiring, between_natives):
    async with running(wiring, 3) as ranks:
        assert transports(ranks)[0] == {1: "tcp", 2: between_natives}


async def test_two_ranks_make_one_memory_with_no_name_that_only_their_user_may_open(made):
    async with running(NATIVE, 2) as ranks:
        assert transports(ranks) == [{1: SHARED}, {0: SHARED}]
    (status,) = map(os.fstat, made)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)


def _refuse(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _only_for_the_maker(descriptor, capacity, proof, is_maker, real=_native.SharedMemory):
    return real(descriptor, capacity, proof if is_maker else bytes(len(proof)), is_maker)


@pytest.mark.parametrize(
    ("owner", "name", "stand_in"),
    [
        (_native, "create_memory", _refuse),
        (_native, "SharedMemory", _only_for_the_maker),
        (shared_memory, "_listening", _refuse),
        (shared_memory, "_user_at", lambda _: os.geteuid() + 1),
    ],
    ids=["no room", "other memory", "no socket", "another user"],
)
async def test_ends_that_cannot_share_use_tcp(monkeypatch, owner, name, stand_in):
    monkeypatch.setattr(owner, name, stand_in)
    async with running(NATIVE, 2) as ranks:
        await assert_sums(ranks)
        assert transports(ranks) == [{1: "tcp"}, {0: "tcp"}]


async def test_ends_that_sleep_at_once_wake_each_other_for_bytes_and_for_room(monkeypatch):
    """The buffers fill 500 times. A wake that is lost is made up for only at the next heartbeat."""
    monkeypatch.setattr(thresholds, "SHARED_BUFFER_BYTES", 2048)
    monkeypatch.setattr(thresholds, "CALLER_SPIN_SECONDS", 0)
    monkeypatch.setattr(thresholds, "THREAD_SPIN_SECONDS", 0)
    data = np.arange(128_000)
    async with running(NATIVE, 2) as ranks, asyncio.timeout(30):
        _, received = await asyncio.gather(ranks[0].send(data, 1), ranks[1].recv_array(0))
        assert np.array_equal(received, data)
        await assert_sums(ranks)


@pytest.mark.parametrize(("offset", "what"), [(WRITTEN[1], "written"), (CONSUMED[0], "read")])
async def test_an_impossible_count_fails_the_link(made, offset, what):
    async with running(NATIVE, 2) as ranks:
        with mmap.mmap(made[0], mmap.PAGESIZE) as memory:

            async def forge():
                while True:  # again and again, since the true count may overwrite it
                    memory[offset : offset + 8] = (1 << 62).to_bytes(8, "little")
                    await asyncio.sleep(0)

            forging = asyncio.ensure_future(forge())
            with pytest.raises(PeerLostError):
                while True:
                    await assert_sums(ranks, 10_000)
            forging.cancel()
        errors = await ranks.each(lambda group: group.wait_failed())
        assert any(f"an impossible count of bytes {what}" in str(error) for error in errors)
