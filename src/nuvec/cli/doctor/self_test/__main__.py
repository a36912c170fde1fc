"""One process of a check. Its arguments are the check, the file for its verdict, and its limit."""

import sys
from functools import partial
from pathlib import Path

from nuvec.cli.doctor.self_test import verdicts
from nuvec.cli.doctor.self_test.checks import CHECKS

if __name__ == "__main__":
    name, file, seconds = sys.argv[1:]
    verdicts.record(partial(CHECKS[name].run, Path(file).parent), Path(file), int(seconds))
