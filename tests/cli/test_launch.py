import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import pytest

from nuvec.cli import strays
from tests.support.command import NUVEC, run_nuvec
from tests.support.terminal import on_a_terminal


def launch_shell(ranks, script, **options):
    return run_nuvec("launch", "-n", ranks, "--", "sh", "-c", script, **options)


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "job.py").write_text(text)
        return tmp_path / "job.py"

    return write


class Family:
    """Tells when every process has gone that opened its FIFO, or inherited it."""

    def __init__(self, path):
        os.mkfifo(path)
        self.reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.join = f"exec 9>{path}; "

    def is_gone(self):
        return bool(select.select([self.reader], [], [], 30)[0]) and not os.read(self.reader, 1)


@pytest.fixture
def family(tmp_path):
    family = Family(tmp_path / "family")
    yield family
    os.close(family.reader)


@contextlib.contextmanager
def running(shell_script, *options):
    """A launcher whose two ranks have each printed a line."""
    command = [*NUVEC, "launch", "-n", "2", *options, "--", "sh", "-c", shell_script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout.readline() and launcher.stdout.readline()
            yield launcher
        finally:
            launcher.kill()


def test_a_script_gets_its_arguments_and_forms_a_group(script):
    path = script("""
import asyncio, sys, numpy, nuvec
async def main():
    group = await nuvec.init_backend(strict=True)
    print(await group.all_sum(numpy.array(group.rank + 1)), *sys.argv[1:])
asyncio.run(main())
""")
    done = run_nuvec("launch", "-n", 2, path, "-n", "--help", "--", "x")
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.splitlines()) == [f"[rank {r}] 3 -n --help -- x" for r in (0, 1)]


def test_lines_stay_whole_and_on_their_stream_even_if_long_or_unfinished(script):
    path = script("""
import os
rank = os.environ["MLX_RANK"].encode()
for _ in range(20):
    for _ in range(100):
        os.write(1, rank * 1000)
    os.write(1, b"\\n")
os.write(2, b"not UTF-8: \\xff")
""")
    done = run_nuvec("launch", "-n", 3, path, encoding="latin-1")
    lines = [f"[rank {r}] {str(r) * 100_000}" for r in range(3) for _ in range(20)]
    assert sorted(done.stdout.splitlines()) == lines
    assert sorted(done.stderr.splitlines()) == [f"[rank {r}] not UTF-8: \xff" for r in range(3)]


def test_python_output_shows_while_the_ranks_still_run():
    with running(f"exec {sys.executable} -c 'import signal; print(1); signal.pause()'") as launcher:
        assert launcher.poll() is None


def test_only_rank_0_reads_the_input():
    assert launch_shell(2, "cat", input="hello\n").stdout == "[rank 0] hello\n"


def test_on_request_every_rank_reads_all_of_the_input():
    done = run_nuvec("launch", "-n", 3, "--input-to-all", "--", "wc", "-l", input="a\n" * 100_000)
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["100000"] * 3


def test_a_rank_that_has_finished_holds_up_no_others_input():
    job = ["sh", "-c", '[ "$MLX_RANK" = 0 ] || wc -l']
    done = run_nuvec("launch", "-n", 2, "--input-to-all", "--", *job, input="a\n" * 100_000)
    assert done.stdout.split()[-1] == "100000"


def test_a_closed_input_reads_as_empty():
    launch = [*NUVEC, "launch", "-n", "1", "--", "sh", "-c", "cat && echo empty"]
    done = subprocess.run(["sh", "-c", '"$@" <&-', "sh", *launch], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[rank 0] empty\n")


def test_a_terminal_feeds_rank_0_and_its_ctrl_c_stops_the_job(family):
    # The last words overfill even Linux's pty, so there too the terminal has to be read.
    job = family.join + "trap 'seq 20000; exit' INT; sleep 600 >/dev/null 2>&1 & "
    job += "read line && echo got $line; wait"
    with on_a_terminal(*NUVEC, "launch", "-n", 2, "--", "sh", "-c", job) as (launcher, terminal):
        terminal.type(b"it\n")
        terminal.read_until(b"[rank 0] got it")
        terminal.type(b"\x03")
        terminal.read_to_the_end()
        assert launcher.wait() == 130
    assert family.is_gone()


INTERRUPTED_WATCHDOG = """
import contextlib, signal, subprocess, sys
from nuvec.cli import supervisor

@contextlib.contextmanager
def ended_before_it_made_its_group(report):
    with subprocess.Popen(["true"]) as watchdog:
        signal.raise_signal(signal.SIGINT)
        yield watchdog.pid

groups = [supervisor._guarded_process_group, ended_before_it_made_its_group]
supervisor._guarded_process_group = lambda report: groups.pop(0)(report)
sys.exit(supervisor.run_ranks(["/bin/sleep", "600"], [{}, {}]))
"""


def test_ctrl_c_while_a_rank_starts_is_an_interruption(script):
    done = subprocess.run([sys.executable, script(INTERRUPTED_WATCHDOG)], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_pdbs_prompt_shows_on_a_terminal_and_its_answer_has_a_line_of_its_own(script):
    path = script("import os\nif os.environ['MLX_RANK'] == '0': breakpoint()\nprint('over')")
    with on_a_terminal(*NUVEC, "launch", "-n", 1, path) as (launcher, terminal):
        terminal.read_until(b"[rank 0] (Pdb) ")
        terminal.type(b"p 6 * 7\n")
        terminal.read_until(b"(Pdb) p 6 * 7\r\n[rank 0] 42\r\n[rank 0] (Pdb) ")
        terminal.type(b"c\n")
        terminal.read_to_the_end()
        assert launcher.wait() == 0


def test_a_prompt_shows_through_a_pipe_too():
    job = "printf '>> '; read line; echo $line"
    command = [*NUVEC, "launch", "-n", "1", "--", "sh", "-c", job]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.read(12) == b"[rank 0] >> "
        assert launcher.communicate(b"hello\n")[0] == b"hello\n"


def test_a_module_gets_every_word_after_its_name(script):
    folder = script("import sys; print(__name__, *sys.argv[1:])").parent
    words = "-n 5 --help -m other --max-restarts -- x"
    done = run_nuvec("launch", "-n", 1, "-m", "job", *words.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (0, f"[rank 0] __main__ {words}\n")


@pytest.mark.parametrize(
    ("words", "advice"),
    [(["-m"], "-m needs the name of a module"), (["--max-restarts", "-1", "x"], "0 or more")],
)
def test_a_wrong_option_is_named(words, advice):
    done = run_nuvec("launch", "-n", 1, *words)
    assert done.returncode == 2 and advice in done.stderr


RECOVERING = """
import os, pathlib, signal, sys, numpy, nuvec
group = nuvec.wait(nuvec.init_backend(strict=True))
once = pathlib.Path(sys.argv[1])
if group.rank == 1 and not once.exists():
    once.touch()
    os.kill(os.getpid(), signal.SIGKILL)
if group.rank == 0:
    print("lost rank", nuvec.wait(group.wait_failed()).rank)
    group = nuvec.wait(nuvec.init_backend(strict=True))
print("sum", nuvec.wait(group.all_sum(numpy.array(1))))
"""


def test_a_restarted_rank_meets_the_others_which_have_kept_running(script):
    path = script(RECOVERING)
    done = run_nuvec("launch", "-n", 2, "--max-restarts", 1, path, path.with_name("once"))
    assert done.returncode == 0, done.stderr
    assert "rank 1 was killed by SIGKILL; starting it again (restart 1 of 1)" in done.stderr
    lines = ["[rank 0] lost rank 1", "[rank 0] sum 2", "[rank 1] sum 2"]
    assert sorted(done.stdout.splitlines()) == lines


def test_a_rank_with_no_restart_left_ends_the_job_and_rank_0_keeps_the_input(family):
    job = "[ $MLX_RANK = 1 ] && exec sleep 600; read status; echo got $status >&2; exit $status"
    options = "-n", 2, "--max-restarts", 2
    done = run_nuvec("launch", *options, "--", "sh", "-c", family.join + job, input="3\n4\n5\n")
    assert done.stderr.splitlines() == [
        "[rank 0] got 3",
        "nuvec: rank 0 exited with status 3; starting it again (restart 1 of 2)",
        "[rank 0] got 4",
        "nuvec: rank 0 exited with status 4; starting it again (restart 2 of 2)",
        "[rank 0] got 5",
        "nuvec: rank 0 exited with status 5",
    ]
    assert done.returncode == 5 and family.is_gone()


def test_what_a_failed_rank_left_behind_is_gone_while_its_restart_runs(family, tmp_path):
    job = f"mkdir {tmp_path}/once && {{ {family.join} sleep 600 & exit 1; }}; echo again; read _"
    command = [*NUVEC, "launch", "-n", "1", "--max-restarts", "1", "--", "sh", "-c", job]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"[rank 0] again\n"
        assert family.is_gone()
        launcher.terminate()
        assert launcher.stdout.read() == b"" and launcher.wait() == 143


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by SIGKILL")],
)
def test_a_failed_rank_stops_the_rest_and_gives_its_status(family, failure, status, words):
    done = launch_shell(3, family.join + f"sleep 600 & [ $MLX_RANK = 1 ] && {failure}; wait")
    assert (done.returncode, done.stderr) == (status, f"nuvec: rank 1 {words}\n")
    assert family.is_gone()


def test_the_status_is_the_causes_even_if_a_rank_that_it_brought_down_exits_sooner(script):
    path = script("""
import asyncio, os, sys, nuvec
async def main():
    async with await nuvec.init_backend(strict=True) as group:
        await group.barrier()
        if group.rank == 0:
            await group.barrier()
if os.environ["MLX_RANK"] == "0":
    held = os.open(sys.argv[1], os.O_WRONLY)
else:
    held = os.open(sys.argv[1], os.O_RDONLY)
asyncio.run(main())
os.read(held, 1)  # until rank 0 is gone
sys.exit(7)
""")
    os.mkfifo(path.with_name("fifo"))
    done = run_nuvec("launch", "-n", 2, path, path.with_name("fifo"))
    assert "[rank 0] nuvec.errors.PeerLostError" in done.stderr
    assert done.returncode == 7


SILENT_VICTIM = """
import asyncio, os, sys, nuvec
async def main():
    async with await nuvec.init_backend(strict=True) as group:
        await group.barrier()
        if group.rank == 0:
            try:
                await group.barrier()
            except nuvec.PeerLostError:
                os._exit(3)
held = os.open(sys.argv[1], os.O_WRONLY if os.environ["MLX_RANK"] == "0" else os.O_RDONLY)
asyncio.run(main())
print("nuvec.errors.PeerLostError: rank 0 has left the group", file=sys.stderr)
os.read(held, 1)  # until rank 0 and its shell are gone
sys.exit(7)
"""


def test_the_cause_is_found_through_a_shell_whatever_the_ranks_catch_or_print(script):
    path = script(SILENT_VICTIM)
    os.mkfifo(fifo := path.with_name("fifo"))
    hold = f"[ $MLX_RANK = 0 ] && exec 9>{fifo}"
    done = launch_shell(2, f"{hold}; {sys.executable} {path} {fifo}; exit $?")
    assert done.returncode == 7
    assert done.stderr.endswith("nuvec: rank 1 exited with status 7\n")


def test_a_rank_that_succeeds_early_leaves_the_others_running_but_no_stray_child(family):
    job = "if [ $MLX_RANK = 0 ]; then sleep 600 & else sleep 1; echo finished; fi"
    done = launch_shell(2, family.join + job)
    assert (done.returncode, done.stdout) == (0, "[rank 1] finished\n")
    assert family.is_gone()


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_a_signal_reaches_the_ranks_and_leaves_no_orphans(family, name):
    job = f"trap 'echo caught; exit' {name}; sleep 600 >/dev/null 2>&1 & echo ready; wait"
    with running(family.join + job) as launcher:
        number = signal.Signals[f"SIG{name}"]
        launcher.send_signal(number)
        assert launcher.stdout.read().count("caught") == 2
        assert launcher.wait() == 128 + number
    assert family.is_gone()


def test_a_second_signal_kills_ranks_that_ignore_the_first(family):
    job = "trap 'echo ignored' TERM; echo ready; while :; do sleep 600 & wait; done"
    with running(family.join + job) as launcher:
        launcher.terminate()
        assert "ignored" in launcher.stdout.readline()
        launcher.terminate()
        assert launcher.wait() == 143
    assert family.is_gone()


def test_ranks_get_no_longer_than_the_grace_to_end(family):
    job = "trap 'sleep 3; echo ended; exit' TERM; echo ready; sleep 600 & wait"
    with running(family.join + job, "--grace", "0") as launcher:
        launcher.terminate()
        assert "ended" not in launcher.stdout.read()
        assert launcher.wait() == 143


def test_even_a_killed_launcher_leaves_no_orphans(family):
    with running(family.join + "sleep 600 & echo ready; wait") as launcher:
        launcher.kill()
    assert family.is_gone()


# In a session of its own, with a child that has no variables. It says when both are there.
STRAY = (
    f'{sys.executable} -ISc "import os, subprocess; os.setsid(); '
    "child = subprocess.Popen(['/bin/sleep', '60'], env={}, close_fds=False, process_group=0); "
    "print('ready', flush=True); os.close(1); child.wait()\" 2>/dev/null"
)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=str)
def test_what_has_left_a_ranks_process_group_ends_with_the_launcher(family, number):
    with running(f"{family.join}{STRAY} & wait") as launcher:
        launcher.send_signal(number)
        launcher.wait()
    assert family.is_gone()


def test_it_ends_too_when_its_rank_has_long_exited(family):
    assert launch_shell(1, f"{family.join}({STRAY} &) | head -n 1").returncode == 0
    assert family.is_gone()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_process_that_has_only_copied_a_ranks_variable_lives_on(family, tmp_path, number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    script = f"{family.join}printenv NUVEC_LAUNCH_REPORT >{tmp_path}/$MLX_RANK; echo; sleep 60"
    with running(script) as launcher:
        copy = f"NUVEC_LAUNCH_REPORT=$(cat {tmp_path}/0) sh -c 'echo; cat'; exit"
        with subprocess.Popen(["sh", "-c", copy], bufsize=0, **pipes) as stranger:
            stranger.stdout.readline()
            launcher.send_signal(number)
            launcher.wait()
            assert family.is_gone()
            assert stranger.communicate(b"alive")[0] == b"alive"


WATCHING_EACH_OTHER = """
import os
ours, theirs = os.pipe()
if os.fork():
    os.wait()
else:
    os.close(theirs)
    print("ready", flush=True)
    os.read(ours, 1)
print("went on", flush=True)
"""


def test_no_stray_goes_on_because_another_was_killed_first(monkeypatch, tmp_path):
    command, variables = [sys.executable, "-c", WATCHING_EACH_OTHER], {"MARK": str(tmp_path)}
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"ready\n"
        kill = os.kill
        monkeypatch.setattr(os, "kill", lambda *arguments: (kill(*arguments), time.sleep(0.05)))
        strays.kill("MARK", str(tmp_path), os.getpid())
        assert parent.stdout.read() == b""


def test_ps_finds_the_same_strays_where_there_is_no_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(strays, "_from_proc", strays._from_ps)
    command, mark = ["/bin/sh", "-c", "echo; read _"], f"{tmp_path}/a b/"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={"MARK": f"{mark}1"}, **pipes) as marked:
        marked.stdout.readline()
        assert strays.find("MARK", mark, os.getpid()) == {marked.pid}
        assert not strays.find("MARK", f"{mark}2", os.getpid())


def test_the_job_ends_when_its_output_is_closed(family):
    with running(family.join + "echo ready; yes") as launcher:
        launcher.stdout.close()
        assert launcher.wait() == 128 + signal.SIGPIPE
    assert family.is_gone()


def test_a_command_that_does_not_exist_is_one_plain_message():
    done = run_nuvec("launch", "-n", 2, "--", "no-such-program")
    assert done.returncode == 127
    assert done.stderr == "nuvec launch: cannot run 'no-such-program': No such file or directory\n"
