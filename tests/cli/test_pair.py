"""What `nuvec pair` does before it uses the network. The rest is in tests/system/network."""

import os

import pytest

from nuvec.cli import main
from nuvec.cli.pair import key_file
from nuvec.cli.pair.codes import Code

FETCH = ["pair", "7K2M-X9QD-4HTB", "--address=127.0.0.1"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".config/nuvec").mkdir(parents=True)
    return tmp_path / ".config/nuvec/key"


@pytest.mark.parametrize(
    "typed",
    ["7K0M-X1QD-4HTB", "7komxlqd4htb", " 7KOM XIQD\u00a04HTB\r\n", "\uff17K0M\u2013X1QD\u20114HTB"],
)
def test_a_code_is_read_however_it_is_typed(typed):
    assert str(Code.parse(typed)) == "7K0M-X1QD-4HTB"


def test_codes_differ_and_only_the_label_decides_the_port():
    codes = [Code.new() for _ in range(200)]
    assert len({code.letters[4:] for code in codes}) == 200
    for code in codes:
        assert Code.parse(str(code)) == code
        assert 49152 <= code.port == Code(code.label + "0" * 8).port <= 65535


def test_a_key_that_appears_meanwhile_is_kept(file):
    file.write_text("first")
    assert not key_file.write("second", replace=False)
    assert file.read_text() == "first" and os.listdir(file.parent) == ["key"]


def test_force_replaces_a_link_and_not_what_it_leads_to(file, tmp_path):
    (tmp_path / "other").write_text("first")
    file.symlink_to(tmp_path / "other")
    assert key_file.write("second", replace=True)
    assert (file.read_text(), (tmp_path / "other").read_text()) == ("second\n", "first")


def test_a_shared_file_behind_a_link_keeps_its_mode_with_a_warning(file, tmp_path, capsys):
    (tmp_path / "other").write_text("first")
    file.symlink_to(tmp_path / "other")
    file.chmod(0o640)
    key_file.check_use("first")
    assert file.stat().st_mode & 0o777 == 0o640 and "still have" in capsys.readouterr().err


def test_a_file_that_cannot_be_written_is_named_before_the_code_is_used(file, capsys):
    file.mkdir()
    assert main([*FETCH, "--force"]) == 1
    assert "is a folder" in capsys.readouterr().err
    file.rmdir()
    file.parent.rmdir()
    file.parent.touch()
    assert main(FETCH) == 1
    assert "cannot write ~/.config/nuvec/key" in capsys.readouterr().err


def test_a_key_that_is_too_long_gets_no_code(file, capsys):
    file.write_text("k" * 1025)
    assert main(["pair"]) == 1
    assert "over 1024 bytes" in capsys.readouterr().err
