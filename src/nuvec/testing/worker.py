"""A rank in a process of its own. Each message to or from the test is a kind and a value.

    the test sends   the rank answers
    start            ready, once it has imported the function
    go               formed
    begin            returned, raised, or down if it is about to kill or freeze itself
    where            waits, with its stack

The test sends `go` and `begin` once all ranks have answered the message before, so that a slow
import does not time forming out. A rank may send `cut` or `mend`, and then waits for `done`; the
test passes `cut` on to the link's other end. A rank's debugger sends `prompt` with its output, and
`done` brings the command that was typed. It sends `resumed` when the rank runs again.

When the test closes the connection, the rank cancels the function, closes its groups and exits.
"""

import concurrent.futures
import contextlib
import os
import queue
import signal
import socket
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import anyio

from nuvec.api import backends
from nuvec.config.environment import JacclSetup
from nuvec.net import service
from nuvec.testing import debugging, measuring
from nuvec.testing.body import Body
from nuvec.testing.outcomes import describe
from nuvec.testing.rank import Place, Rank, close_ranks
from nuvec.testing.serialization import Pickled, PickledError
from nuvec.testing.threads import stacks, until_done

TIME_TO_EXIT = 2.0

is_importing = False  # true while this process imports the module of the test's function


class _Worker:
    def __init__(
        self,
        connection: Connection,
        place: Place,
        descriptors: list[int],
        coverage: measuring.Settings | None,
    ) -> None:
        self._save_coverage = measuring.start(coverage)
        self._connection = connection
        self._sending = threading.RLock()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._received: dict[str, concurrent.futures.Future[None]] = {
            kind: concurrent.futures.Future() for kind in ("go", "begin", "end")
        }
        for descriptor in (connection.fileno(), *descriptors):
            os.set_inheritable(descriptor, False)
        self._rank = Rank(place, [socket.socket(fileno=each) for each in descriptors], self)
        self._body: Body | None = None
        backends.swap_cache(self._rank)  # so that every thread gets this rank's groups
        debugging.relay_breakpoints(
            partial(self._request, "prompt"), partial(self._send, "resumed")
        )

    def run(self, function: Pickled, blocking: bool, loop: str) -> None:
        global is_importing
        threading.Thread(target=self._listen, name="nuvec-test", daemon=True).start()
        try:
            is_importing = True
            self._body = Body(function.load(), blocking, self._rank, self._returned, self._raised)
            is_importing = False
            if loop == "trio":
                anyio.run(self._main, self._body, backend="trio")
            else:
                anyio.run(self._main, self._body, backend_options={"use_uvloop": loop == "uvloop"})
        except BaseException as error:
            self._raised(error)
        finally:
            self._save_coverage()
            self._close_groups()

    def _close_groups(self) -> None:
        if not self._rank.closed:
            service.spawn(close_ranks([self._rank])).result()

    async def _main(self, body: Body) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._take_part, body)
            await self._receive("end")
            tasks.cancel_scope.cancel()
            if body.thread:
                self._close_groups()  # the only way to interrupt a thread

    async def _take_part(self, body: Body) -> None:
        self._send("ready")
        await self._receive("go")
        try:
            await self._rank.group()
        except Exception as error:
            self._raised(error)
            return
        self._send("formed")
        await self._receive("begin")
        await body.run()

    def _returned(self, result: object) -> None:
        self._save_coverage()  # Once the test knows, this process has little time left.
        try:
            self._send("returned", Pickled.of(result))
        except TypeError as error:
            self._raised(TypeError(f"the result cannot leave its process: {error}"))

    def _raised(self, error: BaseException) -> None:
        self._save_coverage()
        self._send("raised", PickledError.of(error))

    # Fault injection: what a `Rank` calls for the effects that reach beyond it

    def cut(self, one: int, other: int) -> None:
        if not isinstance(self._rank.place.setup, JacclSetup):
            self._rank.cut_from(other)
        self._request("cut", other)

    def mend(self) -> None:
        self._request("mend")

    def strike(self, number: signal.Signals) -> None:
        self._save_coverage()
        with self._sending:  # so that no message is left half sent
            self._send("down")
            # Sent to this thread, which could otherwise run on while another takes the signal.
            signal.raise_signal(number)

    # Messages

    def _send(self, kind: str, value: object = None) -> None:
        with self._sending, contextlib.suppress(OSError):  # the test has ended
            self._connection.send((kind, value))

    def _request(self, kind: str, value: object = None) -> Any:
        self._send(kind, value)
        return self._answers.get()

    async def _receive(self, kind: str) -> None:
        await until_done(self._received[kind])

    def _listen(self) -> None:
        """In a thread, since the rank's loop may be blocked."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._handle(*self._connection.recv())
        self._received["end"].set_result(None)
        self._answers.put(None)
        time.sleep(2 * TIME_TO_EXIT)
        os._exit(1)  # a live test would have killed this process by now

    def _handle(self, kind: str, value: object) -> None:
        if kind == "where":
            self._send("waits", self._where())
        elif kind == "cut":
            self._rank.note_cut()
        elif kind == "done":
            self._answers.put(value)
        else:
            self._received[kind].set_result(None)

    def _where(self) -> str:
        awaited = self._body.awaited if self._body else None
        if not getattr(awaited, "cr_running", False):
            return self._body.where() if self._body else ""
        # The coroutine has blocked the loop, so its frames are on the main thread's stack.
        (frames,) = stacks(only=threading.main_thread().ident).values()
        return describe(frames[frames.index(getattr(awaited, "cr_frame", frames[-1])) :: -1])


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    try:
        _, (place, descriptors, coverage, function, blocking, loop) = connection.recv()
    except EOFError:
        return
    _Worker(connection, place, descriptors, coverage).run(function, blocking, loop)
