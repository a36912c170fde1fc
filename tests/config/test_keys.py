"""The user's key file, and keys as people save and copy them."""

import os
import pwd
import stat

import pytest

from nuvec import ConfigError, Options
from nuvec.cli import main
from nuvec.config.environment import resolve_options
from tests.support.variables import Variables

KEY = "0123456789abcdef" * 4


@pytest.fixture
def env(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    return Variables(monkeypatch, tmp_path)


@pytest.fixture
def file(env, tmp_path):
    (tmp_path / ".config/nuvec").mkdir(parents=True)
    return tmp_path / ".config/nuvec/key"


def test_keygen_makes_the_file_on_a_fresh_machine_and_jobs_read_it(env, tmp_path):
    assert resolve_options(None).key is None
    assert main(["keygen", "~/.config/nuvec/key"]) == 0
    file = tmp_path / ".config/nuvec/key"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file.parent, file)] == [0o700, 0o600]
    assert resolve_options(None).key == Options.from_env().key == file.read_text().strip()


def test_the_option_and_the_variables_come_first_and_the_file_is_then_not_read(env, file, tmp_path):
    file.mkdir()
    assert resolve_options(Options(key=None)).key is None
    assert resolve_options(Options(key="given")).key == "given"
    (tmp_path / "other").write_text("named")
    env(NUVEC_DISTRIBUTED_KEY_FILE=tmp_path / "other")
    assert resolve_options(None).key == "named"


def test_mlxs_wire_takes_no_key_from_it(env, file):
    file.write_text(KEY)
    assert resolve_options(Options(wire="mlx")).key is None
    env(NUVEC_DISTRIBUTED_WIRE="mlx")
    assert Options.from_env().key is None
    assert resolve_options(Options(wire="nuvec")).key == KEY


def test_insecure_gives_up_no_key_that_there_is(env, file):
    file.write_text(KEY)
    env(NUVEC_DISTRIBUTED_INSECURE=1)
    assert Options.from_env() == Options(key=KEY, insecure=True)


def test_a_job_keeps_its_key_if_the_file_is_deleted(file):
    file.write_text(KEY)
    resolve_options(None, memo := {})
    file.unlink()
    assert resolve_options(None, memo).key == KEY


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [f" {KEY}\r\n\r\n", f"\u200b{KEY}\xa0", f'"{KEY}" \r\n', f"{KEY[:40]}\n{KEY[40:]}\n"],
    ids=["spaces", "pasted", "quoted", "wrapped"],
)
def test_a_key_is_the_same_however_it_was_copied(file, text, encoding):
    file.write_bytes(text.encode(encoding))
    assert Options.from_env().key == KEY


@pytest.mark.parametrize("key", ["a phrase, as it stands", f"{KEY}-job2", f"{KEY}  -", "ab\ncd"])
def test_a_key_of_another_kind_is_taken_whole(file, key):
    file.write_text(f"{key}\n")
    assert Options.from_env().key == key


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"# for the cluster\n{KEY}\n", "other lines"),
        (f"{KEY}\n{KEY[::-1]}\n", "other lines"),
        (f"export NUVEC_DISTRIBUTED_KEY={KEY}\n", "a name before"),
        (f"{{\\rtf1\\ansi \\cf0 {KEY}}}", "rich text"),
    ],
)
def test_so_is_a_file_with_more_than_the_key_and_a_warning_says_so(file, text, cause):
    file.write_text(text)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert Options.from_env().key == text.strip()
    assert KEY not in str(caught[0].message)


@pytest.mark.parametrize(("text", "cause"), [("\n", "the key is empty"), (f"{KEY}\0", "NUL bytes")])
def test_a_file_with_no_plain_key_is_named_with_the_cause_and_never_the_key(file, text, cause):
    file.write_text(text)
    with pytest.raises(ConfigError, match=rf"~/\.config/nuvec/key: .*{cause}") as caught:
        Options.from_env()
    assert KEY not in str(caught.value)


def test_a_link_to_nothing_is_an_error_and_not_the_lack_of_a_key(file):
    file.symlink_to("unmounted")
    with pytest.raises(ConfigError, match="no such file"):
        Options.from_env()


def test_so_is_a_folder_that_this_user_may_not_enter(file, monkeypatch):
    def denied(path, **options):
        if path == str(file):
            raise PermissionError(13, "Permission denied")
        return real(path, **options)

    real = os.stat  # No mode keeps root out.
    monkeypatch.setattr(os, "stat", denied)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(ConfigError, match="Permission denied"):
        Options.from_env()


def test_a_user_with_no_home_has_no_key_and_keygen_says_why(env, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert main(["keygen", "~/.config/nuvec/key"]) == 1
    assert "Set HOME" in capsys.readouterr().err and not (tmp_path / "~").exists()
    assert Options.from_env().key is None
