"""Real groups for tests, on loopback, with faults on demand. It does not need pytest.

    runner         `local_groups` and `run`
    services       `serving`
    job            the ports and cables of one test's ranks
    rank           a rank's own cache, behind `init_backend` and the module-level calls
    body           one rank's run of the function
    threads        the thread that a plain function runs in
    outcomes       which of several failures is the test's
    faults         what goes wrong on purpose
    processes      with `worker`, ranks in processes of their own
    serialization  what is sent to and from those processes
    measuring      those processes' share of a coverage run
    debugging      noticing a debugger, and giving one in a process the terminal
    isolation      an empty cache for each test, for the pytest plugin

Only the names in `__all__` are public.
"""

from nuvec.testing.faults import cut, delay, freeze, kill
from nuvec.testing.runner import local_groups, run
from nuvec.testing.services import serving

__all__ = ["cut", "delay", "freeze", "kill", "local_groups", "run", "serving"]
