"""`nuvec status`, beside real jobs."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import nuvec
from nuvec import Options, jaccl
from nuvec.api import forming
from nuvec.api.forming import formed
from nuvec.cli import main, running_jobs
from nuvec.config.addresses import Address
from nuvec.config.environment import VARIABLES, RendezvousSetup
from nuvec.engines.emulator import Cluster
from tests.support.command import NUVEC
from tests.support.forming import KEY
from tests.support.programs import nursery, start
from tests.support.status import no_patience

__all__ = ["no_patience", "nursery", "start"]

ODD_TAG = "\x1b[2J\nrank 9\x9b"


@pytest.fixture
def status(monkeypatch, capsys, tmp_path):
    """Runs the command in a thread. Gives its exit status and all that it has printed."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    async def run(*arguments, key=KEY, **variables):
        with monkeypatch.context() as patch:
            for name, value in {"NUVEC_DISTRIBUTED_KEY": key, **variables}.items():
                if value is not None:
                    patch.setenv(name, str(value))
            code = await asyncio.to_thread(main, ["status", *map(str, arguments)])
        return code, "".join(capsys.readouterr())

    return run


async def until_it_says(text, status, *arguments, **variables):
    async with asyncio.timeout(30):
        while text not in (result := await status(*arguments, **variables))[1]:
            await asyncio.sleep(0.1)
    return result


async def sum_with_a_blocked_loop():
    await nuvec.send_object("unread", 1, tag=ODD_TAG) if nuvec.default_group().rank == 0 else None
    nuvec.wait(nuvec.all_sum(np.ones(4), tag=ODD_TAG))


@pytest.mark.parametrize("encrypt", [0, 1])
async def test_the_first_line_names_a_rank_that_sleeps(start, status, encrypt):
    job = await start(["native", "stream"] * 2, encrypt=encrypt)
    hostfile = {"MLX_HOSTFILE": job.hostfile(0)}
    code, text = await status(**hostfile)
    assert code == 0 and text.startswith("All 4 ranks are well.\n")
    wire = next(line for line in text.split("\n") if "wire 0 to rank 1" in line)
    assert wire.split()[0] == "up" and wire.endswith("encrypted") == encrypt

    job[2].start(time.sleep, 100)
    job.without(2).start(sum_with_a_blocked_loop)
    code, text = await until_it_says("ranks 0, 1, 3 have waited", status, **hostfile)
    first, *rest = text.split("\n")
    assert code == 1 and first.startswith(f"Rank 2 ({job.hosts[2][0]}) holds up the job")
    assert first.endswith(f" s in all_sum #0 (float64[4]) with tag {ODD_TAG!a}.")
    assert all(line.isprintable() for line in rest) and "unclaimed: 1 message" in text

    code, text = await status("--json", "--address", job.hosts[2][0])
    assert code == 1 and text.isascii()
    assert [rank["pid"] for rank in json.loads(text)["ranks"]] == [rank.pid for rank in job]
    assert json.loads(text)["ranks"][0]["calls"][0]["tag"] == ODD_TAG
    assert not any(rank.output for rank in job)


async def wait_in_another_way():
    """Each rank waits for the next: in a receive, and in collectives with different tags."""
    rank = nuvec.default_group().rank
    await (nuvec.barrier(tag=f"tag {rank}") if rank else nuvec.recv_object(1))


async def test_it_shows_who_waits_for_whom_in_a_program_that_is_wrong(start, status):
    job = await start(["native", "stream", "native"])
    job.without().start(wait_in_another_way)
    hostfile = {"MLX_HOSTFILE": job.hostfile(0)}
    for line in (
        "recv_object from rank 1, waits for rank 1\n",
        "barrier #0 with tag 'tag 1', waits for ranks 0, 2\n",
        "barrier #0 with tag 'tag 2', waits for ranks 0, 1\n",
    ):
        code, text = await until_it_says(line, status, **hostfile)
    assert code == 1 and "holds up the job" in text.split("\n")[0]


async def test_ranks_that_do_not_answer_hide_no_other(start, status, monkeypatch):
    monkeypatch.setattr("nuvec.observe.asking.WAIT_SECONDS", 1)
    job = await start(["native"] * 4)
    job.without(1, 3).signal(signal.SIGSTOP)  # which cuts the ring in two
    expected = f"Rank 0 ({job.hosts[0][0]}), rank 2 ({job.hosts[2][0]}) do not answer.\n"
    code, _ = await until_it_says(expected, status, MLX_HOSTFILE=job.hostfile(0))
    assert code == 1


async def test_it_needs_the_key_and_may_ask_a_job_in_the_clear_over_tls(start, status):
    job = await start(["native"] * 2)
    hostfile = {"MLX_HOSTFILE": job.hostfile(0)}
    for key in (None, "the key of some other job"):
        code, text = await status("--json", key=key, **hostfile)
        assert code == 1 and "same key" in text and not json.loads(text)["ranks"]
    assert (await status(NUVEC_DISTRIBUTED_ENCRYPT=1, **hostfile))[0] == 0
    assert (await status(**hostfile))[0] == 0


async def test_it_finds_a_job_with_the_users_key_and_one_with_none(start, status, tmp_path):
    (tmp_path / ".config/nuvec").mkdir(parents=True)
    (tmp_path / ".config/nuvec/key").write_text(KEY)
    for key, expected in ((KEY, 0), (None, 0), (KEY[::-1], 1)):
        job = await start(["native"] * 2, key=key)
        assert (await status(key=None, HOME=tmp_path, MLX_HOSTFILE=job.hostfile(0)))[0] == expected


async def test_it_shows_who_is_missing_from_a_forming_and_does_not_disturb_that(
    status, ports, tmp_path, caplog
):
    hosts = [[str(ports.address())] for _ in range(3)]
    (hostfile := tmp_path / "hosts.json").write_text(json.dumps(hosts))
    code, text = await status(MLX_HOSTFILE=hostfile)
    assert code == 1 and "no rank answers" in text and "refused" in text

    def join(rank):
        return asyncio.create_task(nuvec.init_with(hosts, rank, Options(key=KEY)))

    forming = [join(0), join(2)]
    code, text = await until_it_says("are waiting for a group", status, MLX_HOSTFILE=hostfile)
    assert code == 1 and text.startswith(f"Rank 1 ({hosts[1][0]}) does not answer.")
    groups = await asyncio.gather(*forming, join(1))
    await asyncio.gather(*(group.aclose() for group in groups))
    assert not caplog.messages


@pytest.mark.parametrize("way", ["rendezvous", "mesh", "ring"])
async def test_rank_0s_address_is_enough_and_serves_the_next_group_too(status, ports, way):
    await assert_rank_0s_address_is_enough(status, ports, way)


async def assert_rank_0s_address_is_enough(status, ports, way):
    """The ways "wildcard" and "advertise" listen on every interface."""
    address, groups = ports.address(), []
    options = Options(key=KEY, advertise="127.0.0.1" if way == "advertise" else None)
    variable = "JACCL_COORDINATOR" if way in ("mesh", "ring") else "NUVEC_DISTRIBUTED_RENDEZVOUS"
    # Behind a port mapping, the others know rank 0 by an address that is not its own.
    own = {"advertise": "192.0.2.1", "wildcard": "0.0.0.0"}.get(way, address.host)
    with Cluster(4, "ring" if way == "ring" else "mesh") as cluster:

        def join(rank):
            if variable == "JACCL_COORDINATOR":
                config = jaccl.Config(
                    rank, cluster.matrix, str(address), _library=cluster.library(rank)
                )
                return jaccl.init_with(config, options)
            at = address if rank else Address(own, address.port)
            return formed(forming.form(RendezvousSetup(at, rank, 4), options))

        for _ in range(2):  # The second forms while the first is open.
            groups += await asyncio.gather(*map(join, range(4)))
            await until_it_says("All 4 ranks are well", status, **{variable: address})
            if way != "advertise":  # Programs use the port again, as for MLX's own group.
                with socket.create_server((address.host, address.port)):
                    assert (await status(**{variable: address}))[0] == 0
            if way == "wildcard" and sys.platform == "linux":  # The answer comes from 127.0.0.1.
                assert (await status(**{variable: f"127.0.1.1:{address.port}"}))[0] == 0
            groups[-1].barrier().close()
            code, text = await status("--json", **{variable: address})
            assert code == 1 and json.loads(text)["holding_up"] == [0, 1, 2]
            await asyncio.gather(*(group.barrier() for group in groups[-4:-1]))
        await asyncio.gather(*(group.aclose() for group in groups))
    assert "no rank answers" in (await status(**{variable: address}))[1]


async def test_it_finds_a_launched_job_whose_key_only_its_user_can_read(status, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import time, nuvec\nnuvec.wait(nuvec.init_backend())\ntime.sleep(100)"
    )
    assert "is running no job" in (await status(key=None))[1]
    command = [*NUVEC, "launch", "-n", "2", script]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as launcher:
        try:
            assert (await until_it_says("All 2 ranks are well", status, key=None))[0] == 0
            (record,) = tmp_path.glob("nuvec-job-*")
            assert record.stat().st_mode & 0o777 == 0o600

            (hosts := tmp_path / "hosts.json").write_text('["127.0.0.1:1"]')
            with running_jobs.announced(["other\x1b"], {"MLX_HOSTFILE": str(hosts)}):
                code, text = await status()
                assert code == 1 and f"--job {launcher.pid}" in text and "other\\x1b" in text
                assert (await status("--job", launcher.pid))[0] == 0
                assert 'wire="mlx"' in (await status("--job", os.getpid()))[1]
            left_behind = record.read_bytes()
        finally:
            launcher.terminate()
    assert not record.exists()
    record.write_bytes(left_behind)  # as if the launcher had been killed
    assert not running_jobs.find() and not record.exists()
