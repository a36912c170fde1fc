"""Make a key for the ranks of a job to share.

  nuvec keygen ~/.config/nuvec/key    writes your key file, which every job of yours then reads
  nuvec keygen FILE                   writes another, for NUVEC_DISTRIBUTED_KEY_FILE
  nuvec keygen                        prints a key, for NUVEC_DISTRIBUTED_KEY

Only you can read the file. Its folder is made if need be, and an existing file is never replaced.
"""

import argparse
import contextlib
import os
import secrets
import sys

from nuvec.cli.arguments import UsageError
from nuvec.config import keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the file to create")


def run(args: argparse.Namespace) -> int:
    if args.file in (None, "-"):
        print(new_key())
        return 0
    if (expanded := os.path.expanduser(args.file)).startswith("~/"):
        raise UsageError("this user has no home folder. Set HOME, or name another file.", status=1)
    path = os.path.abspath(expanded)
    try:
        with contextlib.suppress(FileExistsError):  # If that is no folder, the next line says so.
            os.makedirs(os.path.dirname(path), mode=0o700)
        create_private(path, new_key())
    except FileExistsError:
        raise UsageError(
            f"{args.file} already exists. Remove it first, or choose another name.", status=1
        ) from None
    except OSError as error:
        raise UsageError(f"cannot write {args.file!r}: {error.strerror}", status=1) from None
    if path == os.path.abspath(os.path.expanduser(keys.USER_FILE)):
        advice = "`nuvec pair` gives it to another machine."
    else:
        advice = f"Copy it to every machine, and set {keys.KEY_FILE} to its path."
    print(f"Wrote a new key to {args.file}. {advice}", file=sys.stderr)
    return 0


def new_key() -> str:
    return secrets.token_hex(32)


def create_private(path: str, key: str) -> None:
    # O_EXCL refuses a symbolic link too, even a dangling one.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            print(key, file=file, flush=True)
            os.fsync(descriptor)
    except OSError:
        os.unlink(path)  # A partly written key would be accepted as a shorter one.
        raise
