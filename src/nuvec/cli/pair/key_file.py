"""The user's key file, as pairing reads and writes it."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator

from nuvec.cli import keygen
from nuvec.cli.arguments import UsageError
from nuvec.config import keys
from nuvec.config.keys import KEY, KEY_FILE, USER_FILE
from nuvec.errors import ConfigError


def read_or_make() -> str:
    if keys.from_user_file(None) is None and write(keygen.new_key(), replace=False):
        print(f"Wrote a new key to {USER_FILE}.")
    key = keys.from_user_file(None)  # Another `nuvec pair` may have been first.
    if key is None:
        raise UsageError(f"{USER_FILE} was removed just now. Try again.", status=1)
    return key


def read_before_fetching(force: bool) -> str | None:
    """The key that is there. Raises now if another could not be written, which saves the code."""
    try:
        key = keys.from_user_file(None)
    except ConfigError as error:
        if not force:
            raise UsageError(f"{error}\nTo replace that file, add --force.", status=1) from None
        key = None
    if key is None or force:
        with _draft(keygen.new_key()):
            if os.path.isdir(_path()):
                raise UsageError(f"{USER_FILE} is a folder. Move it away.", status=1)
    return key


def write(key: str, *, replace: bool) -> bool:
    """All of it or nothing. Returns False if there is a file, and it is not to be replaced."""
    with _draft(key) as draft:
        try:
            (os.replace if replace else os.link)(draft, _path())
        except FileExistsError:
            return False
    return True


def check_use(key: str) -> None:
    """See that only this user can read the file, and that jobs will."""
    status = os.stat(_path())
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        if not os.path.islink(_path()):  # What a link leads to may be shared on purpose.
            with contextlib.suppress(OSError):  # It may be read-only, as a mounted secret is.
                os.chmod(_path(), status.st_mode & stat.S_IRWXU)
        now = "still have" if os.stat(_path()).st_mode == status.st_mode else "no longer have"
        print(f"Warning: other users had access to {USER_FILE}, and {now}.", file=sys.stderr)
    with contextlib.suppress(ConfigError):
        if keys.from_variables(None) in (None, key):
            return
    names = " and ".join(name for name in (KEY, KEY_FILE) if name in os.environ)
    print(f"Warning: unset {names}, or jobs here will not use {USER_FILE}.", file=sys.stderr)


def _path() -> str:
    if (path := os.path.expanduser(USER_FILE)) == USER_FILE:
        raise UsageError("this user has no home folder. Set HOME.", status=1)
    return path


@contextlib.contextmanager
def _draft(key: str) -> Iterator[str]:
    """A private file that holds `key`, on the key file's disk."""
    folder = os.path.dirname(_path())
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".pair-", dir=folder) as drafts:
            keygen.create_private(draft := os.path.join(drafts, "key"), key)
            yield draft
    except OSError as error:
        raise UsageError(f"cannot write {USER_FILE}: {error.strerror}", status=1) from None
