"""Merge the ranks' recordings into one trace for Perfetto.

  NUVEC_DISTRIBUTED_TRACE=folder nuvec launch -n 4 script.py
  nuvec trace folder -o trace.json

With several machines, first copy the files of all into one folder, or into folders inside it. Open
the result at https://ui.perfetto.dev.
"""

import argparse
import sys
from pathlib import Path

from nuvec.cli.arguments import UsageError
from nuvec.config.options import TRACE
from nuvec.observe import chrome, clocks, recordings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help=f"where {TRACE} pointed")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the JSON file to write"
    )


def run(args: argparse.Namespace) -> int:
    if not args.folder.is_dir():
        raise UsageError(f"there is no folder {str(args.folder)!r}")
    try:
        found = recordings.read(args.folder)
    except ValueError as error:
        raise UsageError(str(error), 1) from None
    if not found:
        raise UsageError(
            f"{str(args.folder)!r} holds no recordings. Run a job of two or more ranks with "
            f"{TRACE} set to it."
        )
    timelines = clocks.align(found)
    with args.output.open("wb") as file:
        count = chrome.write(file, found, timelines)
    ranks = ", ".join(map(str, sorted({each.header.rank for each in found})))
    print(f"Wrote {count} calls of ranks {ranks} to {args.output}.", file=sys.stderr)
    if len({each.reference for each in timelines.values()}) > 1:
        note = "Not all ranks compared clocks; those are placed by their machines' time of day."
    else:
        doubt = max(each.doubt for each in timelines.values())
        note = f"The ranks' clocks agree to within {doubt * 1e3:.2f} ms."
    print(note, file=sys.stderr)
    return 0
