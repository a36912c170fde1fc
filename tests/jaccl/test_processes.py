"""JACCL ranks as real processes, formed by `init_backend` on the emulated device."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from nuvec.engines.emulator import Cluster
from tests.support.cables import wait_until
from tests.support.forming import FORM_TIMEOUT

PROGRAM = """
import asyncio, numpy as np, nuvec

async def main():
    group = await nuvec.init_backend(strict=True)
    await group.barrier()
    print(group.backend, flush=True)
    try:
{body}
    except nuvec.PeerLostError as error:
        print("lost", *error.ranks, flush=True)

asyncio.run(main())
"""
BUSY = "while True: await group.all_sum(np.ones(1_000_000))"
IDLE = "raise await group.wait_failed()"


@contextlib.contextmanager
def process(cluster, coordinator, rank, body, timeout=30):
    command = [sys.executable, "-c", PROGRAM.format(body=textwrap.indent(body, " " * 8))]
    variables = os.environ | cluster.environment(rank, coordinator)
    variables["NUVEC_DISTRIBUTED_TIMEOUT"] = str(timeout)
    variables["NUVEC_DISTRIBUTED_FORM_TIMEOUT"] = str(max(timeout, FORM_TIMEOUT))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=variables, text=True, **pipes) as started:
        try:
            yield started
        finally:
            started.kill()


@contextlib.contextmanager
def job(cluster, coordinator, body, timeout=30):
    """The ranks, once all have formed."""
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(process(cluster, coordinator, rank, body, timeout))
            for rank in range(cluster.size)
        ]
        assert [rank.stdout.readline() for rank in ranks] == ["jaccl\n"] * cluster.size
        yield ranks


def last_words(rank):
    words = rank.stdout.read().strip()
    assert rank.wait() == 0
    return words


@pytest.mark.parametrize(
    ("size", "shape", "victim", "body"),
    [(3, "mesh", 0, BUSY), (4, "ring", 1, IDLE)],
    ids=["the coordinator of a busy mesh", "in an idle ring"],
)
def test_a_killed_rank_is_named_on_every_other(variables, coordinator, size, shape, victim, body):
    with Cluster(size, shape) as cluster, job(cluster, coordinator, body, timeout=600) as ranks:
        ranks[victim].kill()
        for rank in set(range(size)) - {victim}:
            assert last_words(ranks[rank]) == f"lost {victim}"
            assert cluster.resources(rank) == {}


def test_a_restarted_rank_joins_again_on_devices_with_only_3_queue_pairs(variables, coordinator):
    add = "print(await group.all_sum(np.array(group.rank + 1)))"
    again = "await group.wait_failed()\ngroup = await nuvec.init_backend()\nawait group.barrier()\n"
    with Cluster(2) as cluster:
        cluster.set(0, 1, "max_qp", 3)
        cluster.set(1, 0, "max_qp", 3)
        with job(cluster, coordinator, again + add) as (survivor, victim):
            victim.kill()
            victim.wait()
            with process(cluster, coordinator, 1, add) as restarted:
                assert [last_words(survivor), last_words(restarted)] == ["3", "jaccl\n3"]
        assert cluster.resources() == {}


def test_a_frozen_rank_is_named_and_fails_too_once_it_thaws(variables, coordinator):
    with Cluster(3) as cluster, job(cluster, coordinator, BUSY, timeout=3) as ranks:
        ranks[1].send_signal(signal.SIGSTOP)
        assert [last_words(ranks[0]), last_words(ranks[2])] == ["lost 1"] * 2
        ranks[1].send_signal(signal.SIGCONT)
        assert last_words(ranks[1]).startswith("lost")
        assert cluster.resources() == {}


def test_an_idle_group_survives_a_pulled_cable_that_would_crash_a_post(variables, coordinator):
    with Cluster(2) as cluster, job(cluster, coordinator, IDLE, timeout=600) as ranks:
        cluster.pull(0, 1)
        for end in (0, 1), (1, 0):
            cluster.set(*end, "crash_if_pulled", 1)
        assert [sorted(last_words(rank).split()) for rank in ranks] == [["0", "1", "lost"]] * 2


def test_a_crash_in_the_engines_thread_is_shown_by_faulthandler(variables, coordinator):
    body = (
        "import faulthandler, resource, sys; faulthandler.enable(sys.stdout)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); print('ready', flush=True)\n"
    )
    with Cluster(2) as cluster, job(cluster, coordinator, body + IDLE) as (survivor, victim):
        assert [rank.stdout.readline() for rank in (survivor, victim)] == ["ready\n"] * 2
        for setting, value in ("shows_pull", 0), ("crash_if_pulled", 1), ("pulled", 1):
            cluster.set(1, 0, setting, value)
        assert "Fatal Python error" in victim.stdout.read()
        assert victim.wait() in (-signal.SIGSEGV, -signal.SIGBUS)
        assert last_words(survivor) == "lost 1"


def test_a_large_sum_fills_two_cables_at_once(variables, coordinator):
    body = (
        "if group.rank == 0: input()\n"
        "while group.rank == 0 and group.stats()['links'][1]['bytes_received'] < 256 << 10:\n"
        "    await asyncio.sleep(0.001)  # until it need not hold back for a peer that is late\n"
        "print((await group.all_sum(np.ones(1_000_000))).sum())"
    )
    with Cluster(2, cables=2) as cluster, job(cluster, coordinator, body) as ranks:
        for k in range(2):
            cluster.set(0, 1, "fault_from_size", 200_000, cable=k)
            cluster.set(0, 1, "hang_send", 1, cable=k)
        ranks[0].stdin.write("\n")
        ranks[0].stdin.flush()
        wait_until(lambda: all(cluster.messages_hanging(0, 1, cable=k) for k in range(2)))
        for k in range(2):
            cluster.set(0, 1, "hang_send", 0, cable=k)
        assert list(map(last_words, ranks)) == ["2000000.0"] * 2


def test_exit_without_closing_delivers_what_was_sent_and_frees_everything(variables, coordinator):
    body = (
        "if group.rank == 0: return await group.send(np.ones(4_000_000), 1)\n"
        "await group.wait_failed()\n"
        "print((await group.recv_array(0)).sum())"
    )
    with Cluster(2) as cluster, job(cluster, coordinator, body) as ranks:
        assert list(map(last_words, ranks)) == ["", "4000000.0"]
        assert cluster.resources() == {}
