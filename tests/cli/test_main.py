import re

import pytest

from nuvec.cli import main
from tests.support.command import run_nuvec


@pytest.mark.parametrize(
    "command", ["", "launch", "serve", "doctor", "bench", "share", "pair", "keygen"]
)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: nuvec {command}")


def test_the_launcher_loads_neither_numpy_nor_the_groups():
    done = run_nuvec("launch", "-n", 1, "--", "true", variables={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "nuvec.cli.supervisor" in loaded
    assert not {"numpy", "nuvec.api.group"} & loaded


def test_version_names_the_release(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.match(r"nuvec \d+\.\d+", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "COMMAND"),
        ("launch script.py", "-n"),
        ("launch -n 0 script.py", "'0'"),
        ("launch -n two script.py", "'two'"),
        ("launch -n 2", "nothing to run"),
        ("launch -n 2 --", "nothing to run"),
        ("launch -n 2 python job.py", "-- python job.py"),
        ("bench --sizes 4K,lots", "'lots' is not a size"),
        ("bench --sizes 0", "'0' is not a size"),
        ("bench --dtype int32 --operation all_reduce --op mean", "takes floats"),
        ("bench --op max", "--op goes with"),
        ("bench -n 2 --backend jaccl", "--emulated"),
        ("bench --emulated", "needs -n"),
        ("pair --force", "go with a CODE"),
        ("pair --address 127.0.0.1", "go with a CODE"),
        ("pair 7K2M-X9QD", "not a pairing code"),
        ("pair 7K2M-X9QD-4HTU", "not a pairing code"),
    ],
)
def test_a_wrong_command_line_ends_with_status_2_and_says_why(words, complaint, capsys):
    try:
        status = main(words.split())
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert complaint in capsys.readouterr().err
