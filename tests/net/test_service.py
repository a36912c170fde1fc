import subprocess
import sys

PATCHED = """
from gevent import monkey

monkey.patch_all()

import nuvec

nuvec.wait(nuvec.init_with([["127.0.0.1:1"], ["127.0.0.1:2"]], 0))
"""
NO_GIL = """
import sys

sys._is_gil_enabled = lambda: False

import nuvec.engines.native

print(nuvec.engines.native.is_built())
nuvec.wait(nuvec.init_with([["127.0.0.1:1"], ["127.0.0.1:2"]], 0))
"""


def test_a_process_that_gevent_has_patched_is_refused():
    run = subprocess.run(
        [sys.executable, "-c", PATCHED], capture_output=True, text=True, timeout=60
    )
    assert "ConfigError: nuvec needs real threads, but gevent" in run.stderr


def test_with_the_gil_off_the_c_does_not_load_and_forming_is_refused():
    run = subprocess.run([sys.executable, "-c", NO_GIL], capture_output=True, text=True, timeout=60)
    assert run.stdout == "False\n"
    assert "ConfigError: nuvec needs the GIL" in run.stderr
