"""Looking into the server, from Prometheus and from a terminal."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from nuvec.server.metrics import of_status
from tests.support.clusters import NATIVE, running
from tests.support.command import run_nuvec
from tests.support.status import status_once

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


async def test_metrics_and_status_follow_the_requests_and_a_worker_that_is_suspended(server, model):
    before = server.metrics().get(("nuvec_calls_total", "all_sum"), 0)
    await server.tokens("Once", 3)
    metrics = await server.until(lambda: (now := server.metrics())["nuvec_rank_up", "1"] and now)
    assert metrics["nuvec_calls_total", "all_sum"] > before
    assert metrics["nuvec_link_sent_bytes_total", "1"] > 0
    assert metrics["nuvec_up", str(model)] == 1

    def status():
        return run_nuvec("status", "--job", server.process.pid)

    await server.until(lambda: status().returncode == 0)
    os.kill(server.pid(1), signal.SIGSTOP)
    try:
        # A process stops only once the thread that got the signal has run.
        await server.until(lambda: server.metrics()["nuvec_rank_up", "1"] == 0)
        await server.until(lambda: "does not answer" in status().stdout)
    finally:
        os.kill(server.pid(1), signal.SIGCONT)
    assert await server.tokens("Once", 3)


async def test_a_tag_cannot_forge_a_sample_or_reach_a_terminal():
    tag = '"} 1\nnuvec_up 0\\\x1b[2J\r'
    async with running(NATIVE, 2) as ranks:
        call = ranks[0].barrier(tag=tag)
        status = await status_once(ranks[0], lambda status: status["holding_up"])
        await asyncio.gather(call, ranks[1].barrier(tag=tag))
    text = generate_latest(SimpleNamespace(collect=lambda: of_status(status, (0, 2)))).decode()
    assert text.replace("\n", "").isprintable()
    *_, stalls = text_string_to_metric_families(text)
    assert [sample.labels for sample in stalls.samples] == [
        {"rank": "2", "call": "barrier", "tag": r'"} 1\nnuvec_up 0\\x1b[2J\r'}
    ]
