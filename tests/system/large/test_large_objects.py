"""An object that is within the limits, but more than the memory."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, nuvec
group = nuvec.Group.single()
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
group.broadcast_object([bytes(1 << 20)] * 4096)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_too_little_memory_is_an_error_and_no_crash():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=False)
    assert ended.returncode == 1 and ended.stderr.endswith(b"MemoryError\n")
