"""The self-test's report. Checks that need a network or a framework are in tests/system."""

import json
import os
import signal
import subprocess
import time

import pytest

from nuvec.cli import main
from nuvec.cli.doctor.self_test import report
from tests.support.command import NUVEC

KEY = "a key of one's own"


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """`at_start(code)` has each process of a check run `code` first."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(f"import os, signal, sys, time\n{code}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


def self_test(capsys, *names):
    status = main(["doctor", "--json", "--self-test", *names])
    return status, {row["check"]: row for row in json.loads(capsys.readouterr().out)["checks"]}


def test_a_check_passes_whatever_the_settings_and_one_that_cannot_apply_says_why(
    capsys, monkeypatch
):
    monkeypatch.setenv("NUVEC_DISTRIBUTED_WIRE", "mlx")
    monkeypatch.setenv("NUVEC_DISTRIBUTED_TIMEOUT", "soon")
    assert main(["doctor", "--self-test", "launch", "jaccl"]) == 0
    *_, jaccl, launch, _, totals = capsys.readouterr().out.splitlines()
    assert "not run" in jaccl and "JACCL_IBV_DEVICES is not set" in jaccl
    assert launch.split()[:2] == ["launch", "passed"]
    assert totals == "1 passed, 0 failed, 1 not run."


def test_a_missing_openssl_is_a_failure_with_its_cause(capsys, monkeypatch):
    monkeypatch.setenv("NUVEC_DISTRIBUTED_OPENSSL", "/nowhere/libssl")
    status, rows = self_test(capsys, "openssl")
    assert status == 1 and "/nowhere/libssl" in rows["openssl"]["summary"]


def test_a_crash_and_a_silent_exit_fail_only_their_own_checks(capsys, at_start):
    at_start(
        "if 'tcp' in sys.orig_argv: os.kill(os.getpid(), signal.SIGKILL)\n"
        "if 'launch' in sys.orig_argv: os._exit(0)"
    )
    status, rows = self_test(capsys, "tcp", "launch", "macos")
    assert status == 1 and rows.pop("macos")["result"] != "failed"
    assert [(row["result"], row["summary"]) for row in rows.values()] == [
        ("failed", "a process was killed by SIGKILL"),
        ("failed", "a process ended before its check did"),
    ]


def test_a_hang_is_a_failure(capsys, at_start, monkeypatch):
    monkeypatch.setattr(report, "SECONDS", 1)
    at_start("signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1000)")
    status, rows = self_test(capsys, "tcp")
    assert status == 1 and rows["tcp"]["summary"] == "did not end within 1 s"


def test_what_a_process_prints_is_shown_with_no_key_home_or_escape(capsys, at_start, monkeypatch):
    monkeypatch.setenv("NUVEC_DISTRIBUTED_KEY", KEY)
    at_start(
        "print('key', os.environ['NUVEC_DISTRIBUTED_KEY'], os.path.expanduser('~/x'), flush=True)\n"
        "os.write(2, b'\\x1b[2J\\xff')\n"
        "os._exit(3)"
    )
    _, rows = self_test(capsys, "jaccl", "macos")
    assert [row["details"] for row in rows.values()] == ["key <hidden> ~/x\n?[2J?"] * 2


def test_ctrl_c_ends_the_report_and_its_processes(at_start, tmp_path):
    file = tmp_path / "pid"
    at_start(
        "if 'nuvec.cli.doctor.self_test' in sys.orig_argv:\n"
        f"    os.symlink(str(os.getpid()), {str(file)!r})\n"
        "    time.sleep(100)"
    )
    command = [*NUVEC, "doctor", "--self-test", "macos"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not file.is_symlink() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(file)), 0)


def test_an_unknown_check_is_refused_with_the_list(capsys):
    assert main(["doctor", "--self-test", "mps"]) == 2
    assert "torch-mps" in capsys.readouterr().err
