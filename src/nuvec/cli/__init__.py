"""The `nuvec` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from nuvec.cli.arguments import UsageError
from nuvec.errors import NuvecError

__all__ = ["main"]

_COMMANDS = (
    "launch",
    "serve",
    "join",
    "status",
    "doctor",
    "bench",
    "share",
    "trace",
    "pair",
    "keygen",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit status."""
    _open_standard_descriptors()
    words = sys.argv[1:] if argv is None else argv
    args = _parser(words[0] if words else None).parse_args(words)
    try:
        status: int = _module(args.subcommand).run(args)
        print(end="", flush=True)
        return status
    except NuvecError as error:
        status, message = 1, f"{type(error).__name__}: {error}"
    except UsageError as error:
        status, message = error.status, str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does; keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, MemoryError) as error:
        status, message = 1, str(error) or "out of memory"
    print(f"nuvec {args.subcommand}: {message}", file=sys.stderr)
    return status


def _open_standard_descriptors() -> None:
    """Open /dev/null on any of descriptors 0 to 2 that is closed, or a socket would get it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"nuvec.cli.{command}")


def _parser(first: str | None) -> argparse.ArgumentParser:
    """If the first word is a command, only that one is loaded."""
    parser = argparse.ArgumentParser(
        prog="nuvec", description="Sum, gather and pass arrays between the processes of one job."
    )
    if first not in _COMMANDS:
        parser.add_argument("--version", action="version", version=f"nuvec {_version()}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name in [first] if first in _COMMANDS else _COMMANDS:
        module = _module(name)
        description = module.__doc__ or name
        module.add_arguments(
            subparsers.add_parser(
                name,
                help=description.splitlines()[0],
                description=description,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    return parser


def _version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("nuvec")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
