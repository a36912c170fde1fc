"""Real Ctrl-Cs from another process, each at a moment that nobody chose."""

import contextlib
import os
import signal
import subprocess
import sys

_PRESSER = """
import os, random, signal, sys, time
random.seed(0)
while os.read(0, 1):
    time.sleep(random.random() * 300e-6)
    os.kill(int(sys.argv[1]), signal.SIGINT)
"""


@contextlib.contextmanager
def keyboard():
    """Gives a function that has this process sent one SIGINT, some time soon."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "-IS", "-c", _PRESSER, str(os.getpid())]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as presser:
            yield lambda: presser.stdin.write(b"x")
    finally:
        signal.signal(signal.SIGINT, before)


def interrupted(press, step):
    """Repeat a step until a signal comes."""
    with contextlib.suppress(KeyboardInterrupt):
        press()
        while True:
            step()
