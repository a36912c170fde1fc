import re
import stat

from nuvec import Options
from nuvec.cli import main


def test_each_printed_key_is_new_and_256_bits_long(capsys):
    assert main(["keygen"]) == main(["keygen"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert re.fullmatch("[0-9a-f]{64}", first)
    assert first != second


def test_a_key_file_is_private_usable_and_never_shown(tmp_path, capsys, monkeypatch):
    path = tmp_path / "key"
    assert main(["keygen", str(path)]) == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    monkeypatch.setenv("NUVEC_DISTRIBUTED_KEY_FILE", str(path))
    key = Options.from_env().key
    assert len(key) == 64
    assert key not in "".join(capsys.readouterr())


def test_an_existing_file_is_never_overwritten(tmp_path, capsys):
    path = tmp_path / "key"
    path.write_text("old")
    assert main(["keygen", str(path)]) == 1
    assert path.read_text() == "old"
    assert "already exists" in capsys.readouterr().err


def test_a_symbolic_link_is_not_followed(tmp_path):
    (tmp_path / "key").symlink_to(tmp_path / "elsewhere")
    assert main(["keygen", str(tmp_path / "key")]) == 1
    assert not (tmp_path / "elsewhere").exists()


def test_a_folder_that_cannot_be_made_is_named(tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["keygen", str(tmp_path / "taken" / "key")]) == 1
    assert "taken/key': Not a directory" in capsys.readouterr().err
