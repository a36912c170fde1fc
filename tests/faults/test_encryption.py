"""Encrypted links between processes: what a proxy sees and can do, and which OpenSSL is used."""

import _ssl
import asyncio
import contextlib
import ctypes
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import nuvec
from nuvec.net import native_tls
from tests.support.forming import KEY, Proxy
from tests.support.processes import set_variables
from tests.support.programs import (
    MIB,
    SOON,
    TIMEOUT,
    assert_lost,
    assert_works,
    form,
    sum_for_ever,
    sum_ranks,
)

_SECRET = b"the user's own prompt. "


async def pass_the_secret():
    secret = np.frombuffer(_SECRET * 4096, np.uint8)
    mine = secret if nuvec.default_group().rank == 0 else None
    return np.array_equal(await nuvec.broadcast(mine), secret)


def engine_name():
    return nuvec.default_group().engine


def hide_pythons_openssl(also_the_installed):
    del _ssl.__file__  # as if it were built into Python, with its functions hidden
    if also_the_installed:
        native_tls._INSTALLED[:] = ["/no/such/libssl.so.3"]
    native_tls.problem.cache_clear()


def hold_the_gil():
    ctypes.PyDLL(None).usleep(int(1.5e6 * TIMEOUT))


@contextlib.asynccontextmanager
async def _watched(start, engines, **settings):
    """Two ranks whose one link, which rank 1 dials, passes a proxy."""
    job = await start(engines, formed=False, **settings)
    address = job.ports.address()
    job.write_hostfile(1, [[address], job.hosts[1]])
    async with Proxy(address, job.hosts[0][0]) as proxy:
        await job.run(form)
        yield job, proxy


@pytest.mark.parametrize("encrypt", [False, True])
async def test_a_proxy_sees_the_arrays_unless_they_are_encrypted(start, encrypt):
    async with _watched(start, ["native", "stream"], encrypt=encrypt) as (job, proxy):
        assert await job.run(pass_the_secret) == [True, True]
        recorded = b"".join(proxy.sent + proxy.returned)
        assert len(recorded) > len(_SECRET) * 4096
        assert (_SECRET in recorded) is not encrypt
        assert KEY.encode() not in recorded


def _flip(data):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


def _drop(data):
    return b""


def _cut(data):
    raise ConnectionResetError  # The proxy then ends that direction, as if the sender had.


@pytest.mark.parametrize(
    ("engine", "damage"),
    [
        ("stream", _flip),
        ("native", _flip),
        ("native", _cut),
        ("native", lambda data: data * 2),
        ("native", _drop),
    ],
    ids=["stream-flipped", "flipped", "truncated", "replayed", "silently-dropped"],
)
async def test_an_array_that_is_tampered_with_fails_both_ranks(start, engine, damage):
    timeout = TIMEOUT if damage in (_drop, _cut) else 20  # A cut wire is dialled until then.
    async with _watched(start, [engine] * 2, encrypt=True, timeout=timeout) as (job, proxy):
        proxy.tamper = lambda data: data if len(data) < 2000 else damage(data)  # no heartbeat
        job.start(pass_the_secret)
        # The root may have finished, and so may the receiver if the array came whole before a copy.
        _, received = await asyncio.gather(*(rank.reply() for rank in job), return_exceptions=True)
        assert received is not False
        job.start(sum_ranks)
        errors = await job.failures()
        assert [(type(error), error.ranks) for error in errors] == [
            (nuvec.PeerLostError, (0, 1))
        ] * 2


async def test_a_rank_that_holds_the_gil_is_not_silent_but_a_suspended_one_is(start):
    job = await start(["native"] * 2, encrypt=True, timeout=TIMEOUT)
    await job[1].run(hold_the_gil)
    await assert_works(job)
    await job.run(sum_for_ever, MIB)
    job[1].signal(signal.SIGSTOP)
    by = time.monotonic() + TIMEOUT + SOON
    assert_lost([await job[0].failure()], (1,), by)


async def test_a_rank_killed_during_a_sum_is_named_at_once(start):
    job = await start(["native"] * 3, encrypt=True, wires=2)
    await job.run(sum_for_ever, 4 * MIB)
    job[1].signal(signal.SIGKILL)
    by = time.monotonic() + SOON
    assert_lost(await job.without(1).failures(), (1,), by)


async def test_without_pythons_openssl_it_takes_an_installed_one_and_else_the_stream_engine(start):
    job = await start(["auto", "auto", "native"], formed=False, encrypt=True)
    for rank, process in enumerate(job):
        await process.run(hide_pythons_openssl, rank > 0)
    job[2].start(form)
    error = await job[2].failure()
    assert isinstance(error, nuvec.ConfigError)
    assert "hidden from other libraries" in str(error) and "Install OpenSSL 3" in str(error)
    await job[2].run(set_variables, {"NUVEC_DISTRIBUTED_ENGINE": "auto"})
    await job.run(form)
    assert await job.run(engine_name) == ["native", "stream", "stream"]
    await assert_works(job)


def path_of_libssl():
    return next(
        line.split()[-1]
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "/libssl." in line
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it finds a libssl through /proc")
async def test_the_variable_names_the_only_library_that_is_tried(start):
    job = await start(["native"] * 2, formed=False, encrypt=True, openssl="/no/such/libssl.so")
    job[0].start(form)
    assert "which NUVEC_DISTRIBUTED_OPENSSL names" in str(await job[0].failure())
    await job.run(set_variables, {"NUVEC_DISTRIBUTED_OPENSSL": path_of_libssl()})
    await job.run(hide_pythons_openssl, True)
    await job.run(form)
    await assert_works(job)


@pytest.mark.parametrize("path", ["libssl.dylib", "/usr/lib/libssl.dylib"])
def test_macos_own_library_is_never_loaded(monkeypatch, path):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("NUVEC_DISTRIBUTED_OPENSSL", path)
    assert "not macOS's own" in native_tls.problem.__wrapped__()
