"""A home folder with no key file, so that no test depends on whether the developer has one."""

import contextlib
import tempfile
from pathlib import Path

import pytest


@contextlib.contextmanager
def home_without_key():
    """All else stays in reach through links, such as pip's settings and the models' cache."""
    real = Path.home()
    with (
        tempfile.TemporaryDirectory(prefix="nuvec-home-") as home,
        pytest.MonkeyPatch.context() as m,
    ):
        Path(home, ".config").mkdir()
        for path in (*real.glob("*"), *real.glob(".config/*")):
            if path not in (real / ".config", real / ".config/nuvec"):
                Path(home, path.relative_to(real)).symlink_to(path)
        m.setenv("HOME", home)
        yield
