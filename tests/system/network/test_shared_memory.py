"""Ranks on one host, with a /dev/shm of their own or as different users."""

import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

import nuvec
from nuvec.config.thresholds import SHARED_BUFFER_BYTES
from nuvec.net import shared_memory
from tests.support.forming import until
from tests.support.namespaces import unshare_mounts
from tests.support.processes import join
from tests.support.programs import MIB, assert_works, sum_for_ever


def use_as_dev_shm(folder):
    unshare_mounts()
    subprocess.run(["mount", "--bind", folder, "/dev/shm"], check=True)


def transports():
    return sorted(nuvec.default_group().stats()["transports"].values())


async def sum_ones(count):
    return int((await nuvec.all_sum(np.ones(count, np.uint8))).min())


def fork_a_sleeper():
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    return child


async def close():
    await nuvec.default_group().aclose()


@pytest.fixture
def on_tmpfs(start, tmp_path):
    """`await on_tmpfs(options, size)` gives a job whose /dev/shm is `tmp_path`, so mounted."""

    async def start_job(options, size):
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", tmp_path], check=True)
        job = await start(["native"] * size, formed=False, tcp=())
        await job.run(use_as_dev_shm, tmp_path)
        await job.run(join)
        return job

    yield start_job
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize(
    ("options", "why"), [("size=64k", "more than half full"), ("ro", "Read-only file system")]
)
async def test_a_dev_shm_that_has_no_room_means_tcp(on_tmpfs, options, why):
    job = await on_tmpfs(options, 2)
    assert await job.run(transports) == [["tcp"]] * 2
    assert why in await job[0].run(shared_memory.why_unavailable)
    await assert_works(job)


async def test_half_of_it_is_left_to_others_who_may_then_fill_it(on_tmpfs, tmp_path):
    job = await on_tmpfs(f"size={7 * SHARED_BUFFER_BYTES}", 3)  # enough for all three links
    assert sum(each.count("shared_memory") for each in await job.run(transports)) in (2, 4)
    with pytest.raises(OSError, match="No space left"):
        (tmp_path / "filler").write_bytes(bytes(64 * MIB))
    assert await job.run(sum_ones, 8 * MIB) == [3] * 3


async def test_nothing_is_left_after_sigkill_though_a_forked_child_lives_on(on_tmpfs, tmp_path):
    job = await on_tmpfs("size=64m", 3)
    child = await job[0].run(fork_a_sleeper)
    await job.run(sum_for_ever, MIB)
    assert shutil.disk_usage(tmp_path).used and not os.listdir(tmp_path)
    job.signal(signal.SIGKILL)
    try:
        await until(lambda: not shutil.disk_usage(tmp_path).used)
    finally:
        os.kill(child, signal.SIGKILL)


async def test_another_user_is_given_no_memory(start):
    job = await start(["native"] * 3, formed=False, tcp=())
    await job.run(join)  # so that all that is imported late has been
    await job.run(close)
    os.chmod(job.hostfile(1).parent, 0o755)
    await job[1].run(os.seteuid, 65534)
    await job.run(join)
    mixed = ["shared_memory", "tcp"]
    assert await job.run(transports) == [mixed, ["tcp", "tcp"], mixed]


async def test_ranks_in_other_network_namespaces_keep_to_their_cable(machines, place):
    job = await place(["native"] * 2, hosts=machines.ring(2))
    await job.run(join)
    assert await job.run(transports) == [["tcp"]] * 2
