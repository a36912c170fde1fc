"""Copy a file or a folder from one rank to all the others.

Run it on every rank of a job, with the job's variables. Each rank's PATH becomes a copy of the
root's. Files that a rank has already are skipped, its other files are left alone, and a transfer
that was cut resumes when this is run again.
"""

import argparse
import sys

from nuvec import Backend, Options, files, init_backend, wait
from nuvec.cli.arguments import UsageError
from nuvec.files.bar import Bar, draw, in_units


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="the file or folder; it may differ from rank to rank")
    add("--root", type=int, default=0, metavar="RANK", help="the rank that has it (default: 0)")
    add("--backend", choices=[backend.value for backend in Backend], default="any")
    add("--progress", action="store_true", help="show the root's bar even with no terminal")


def run(args: argparse.Namespace) -> int:
    every_rank = Options(min_size=None)
    with wait(init_backend(strict=True, backend=args.backend, options=every_rank)) as group:
        is_root = group.rank == args.root
        bar = Bar().update if sys.stderr.isatty() or (args.progress and is_root) else None
        try:
            call = files.broadcast(args.path, args.root, group=group, progress=bar)
        except ValueError as error:
            raise UsageError(str(error)) from None
        try:
            if bar:
                draw("Comparing files")
            result = wait(call)
        finally:
            if bar:
                draw("")
        count = f"{result.files:,} file{'' if result.files == 1 else 's'}"
        received, skipped = in_units(result.bytes_received), in_units(result.bytes_skipped)
        if is_root:
            print(f"{count}, {skipped}: every rank has a copy")
        else:
            print(f"{count}: {received} received, {skipped} already here")
    return 0
