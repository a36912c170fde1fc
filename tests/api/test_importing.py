"""What `import nuvec` leaves for later, and that later is safe. Each needs a new interpreter."""

import subprocess
import sys
import textwrap
import typing

import pytest

import nuvec
from nuvec.api import shortcuts

# Its import of the `Group` tells `entered`, and then waits for `released`.
_HELD_UP = """
import sys, threading
entered, released = threading.Event(), threading.Event()

def hold_up(event, arguments):
    if event == "import" and arguments[0] == "nuvec.api.group":
        entered.set()
        assert released.wait(20)

sys.addaudithook(hold_up)
"""


@pytest.fixture
def hosts(ports):
    """A line of a program."""
    return f"hosts = {[[str(ports.address())] for _ in range(2)]}"


def output_of(*parts):
    code = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_importing_loads_little_and_a_sum_no_more_than_it_needs(hosts):
    program = """
        import sys, nuvec
        assert nuvec.is_available()
        print(*sys.modules)

        import asyncio, numpy as np

        async def rank(number):
            async with await nuvec.init_with(hosts, number) as group:
                await group.all_sum(np.ones(3, "float32"))

        async def main():
            await asyncio.gather(rank(0), rank(1))

        asyncio.run(main())
        print(*sys.modules)
    """
    imported, summed = output_of(hosts, program).splitlines()
    seldom = {"ml_dtypes", "cryptography", "nuvec.net.python_tls", "nuvec.engines.stream"}
    seldom |= {f"nuvec.{name}" for name in ("files", "jaccl", "serving", "cli", "testing")}
    later = {"asyncio", "ssl", "uvloop", "msgspec", "nuvec.protocol", "nuvec.net"}
    assert not (seldom | later) & {*imported.split()}
    assert (seldom | later) & {*summed.split()} == later


def test_every_name_is_there_with_no_other_import():
    output_of("""
        import nuvec
        assert {*nuvec.__all__} <= {*dir(nuvec)} and not hasattr(nuvec, "all_sums")
        nuvec.hostfile.parse, nuvec.jaccl.Config, nuvec.files.broadcast, nuvec.errors.NuvecError
        from nuvec import *
        assert all_sum is nuvec.api.shortcuts.all_sum and Group is nuvec.api.group.Group
    """)
    assert nuvec.__all__[-len(shortcuts.__all__) :] == shortcuts.__all__


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_loop_runs_while_the_rest_is_loaded(backend):
    program = f"""
        import anyio, nuvec

        async def main():
            async with anyio.create_task_group() as tasks:
                for _ in range(2):
                    tasks.start_soon(nuvec.init_backend)
                    await anyio.to_thread.run_sync(entered.wait)
                await anyio.wait_all_tasks_blocked()
                released.set()
            print(nuvec.default_group().size)

        anyio.run(main, backend={backend!r})
    """
    assert output_of(_HELD_UP, program) == "1\n"


def test_an_exit_handler_from_before_forming_can_still_use_its_group(hosts):
    program = """
        import asyncio, atexit, nuvec
        atexit.register(lambda: print([bool(group.health()) for group in groups]))

        async def main():
            return await asyncio.gather(*(nuvec.init_with(hosts, rank) for rank in range(2)))

        groups = asyncio.run(main())
    """
    assert output_of(hosts, program) == "[True, True]\n"


def test_ml_dtypes_is_loaded_by_the_first_use_of_a_name_or_an_array():
    uses = (
        'dtypes.named("bfloat16")',
        'arrays.dtype_of("bfloat16")',
        'np.dtype(__import__("ml_dtypes").bfloat16)',
    )
    program = """
        import os, sys, numpy as np
        from nuvec import arrays
        from nuvec.arrays import dtypes
        for use in uses:
            assert "ml_dtypes" not in sys.modules
            if not os.fork():
                element = dtypes.element_of(eval(use), dtypes.Reduction.SUM)
                print(dtypes.ELEMENTS[element], flush=True)
                os._exit(0)
            os.wait()
    """
    quiet = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"
    assert output_of(quiet, f"uses = {uses}", program).split() == ["bfloat16"] * 3


def test_the_type_hints_of_every_name_can_be_resolved():
    for value in (getattr(nuvec, name) for name in nuvec.__all__):
        if callable(value):
            typing.get_type_hints(value)
    assert typing.get_type_hints(nuvec.init_backend)["return"] is nuvec.Group


def test_loading_neither_needs_nor_leaves_a_thread_of_the_programs_pool():
    program = """
        import asyncio, anyio.to_thread, nuvec

        async def main():
            limiter = anyio.to_thread.current_default_thread_limiter()
            limiter.total_tokens = 1
            await limiter.acquire_on_behalf_of("another task")
            async with asyncio.timeout(20):
                print((await nuvec.init_backend()).size)
            loop.stop()
            await loop.create_future()  # a worker of anyio's would keep the process alive for it

        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        task = loop.create_task(main())
        task.add_done_callback(lambda _: loop.stop())
        loop.run_forever()
    """
    assert output_of(program) == "1\n"


def test_a_thread_that_outlives_the_main_one_can_load_the_rest():
    program = """
        import asyncio, threading, nuvec

        def run():
            threading.main_thread().join()
            print(asyncio.run(nuvec.init_backend()).size)
            from nuvec import serving

        threading.Thread(target=run).start()
    """
    assert output_of(program) == "1\n"
