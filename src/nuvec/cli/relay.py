"""Copies the ranks' output to the launcher's, and its input to the ranks."""

import contextlib
import math
import os
import select
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from io import FileIO
from typing import IO

from nuvec.cli.lines import Output, Screen, write_all

_READ_BYTES = 1 << 20  # the largest pipe buffer, so that one read empties it
_INPUT_BYTES = 4096  # less than a pipe holds, so that one rank never gets a line without the others
# An unfinished line counts as a prompt after this long. A log can afford to wait and be surer.
_PROMPT_SECONDS, _PROMPT_SECONDS_IN_A_LOG = 0.1, 1.0


class Relay(threading.Thread):
    """Copies outputs until they end. A thread, so that a slow reader never delays a stop.

    Other threads only queue requests, which it carries out after copying what was written before.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        super().__init__(name="nuvec-relay", daemon=True)
        self.error: OSError | None = None
        self.ended = False
        self._on_end = on_end
        self._requests: deque[Callable[[], None]] = deque()
        self._wake_reader, self._wake_writer = os.pipe()
        os.set_blocking(self._wake_writer, False)  # If it is full, the thread will wake anyway.
        self._typed = threading.Event()
        self._screens = {1: (out := Screen()), 2: out if os.path.sameopenfile(1, 2) else Screen()}
        self._selector = selectors.DefaultSelector()
        self._outputs: list[Output] = []
        self._expects_more = True

    def add(self, source: IO[bytes], target: int, prefix: str, prompts: bool) -> None:
        """Copies `source` to descriptor 1 or 2, and closes it. With `prompts`, also half a line."""
        is_watched = os.isatty(0) or os.isatty(target)
        seconds = _PROMPT_SECONDS if is_watched else _PROMPT_SECONDS_IN_A_LOG
        patience = seconds if prompts else math.inf
        output = Output(source, target, self._screens[target], prefix.encode(), patience)
        self._request(partial(self._add, output))

    def say(self, line: str) -> None:
        """Writes a line of the launcher's own to stderr."""
        self._request(partial(self._screens[2].write, 2, f"{line}\n".encode()))

    def expect_no_more(self) -> None:
        """Lets it end once the outputs that it has been given do."""
        self._request(partial(setattr, self, "_expects_more", False))

    def finish(self) -> None:
        """Asks it to copy what has been written and end, even if a pipe is still held open."""
        os.close(self._wake_writer)

    def inputs(self, count: int) -> list[FileIO]:
        """New files, each of which reads all of our input. Ranks run in the background of a
        terminal, where reading it would suspend them, so its lines always pass through a pipe."""
        if count == 1 and not os.isatty(0):
            return [FileIO(os.dup(0))]
        pipes = [os.pipe() for _ in range(count)]
        copy = partial(self._copy_input, [writer for _, writer in pipes])
        threading.Thread(target=copy, name="nuvec-input", daemon=True).start()
        return [FileIO(reader) for reader, _ in pipes]

    def run(self) -> None:
        try:
            self._copy()
            for output in self._outputs:
                output.end_line()
        except OSError as error:
            self.error = error
        finally:
            self._selector.close()
            os.close(self._wake_reader)
            self.ended = True
            self._on_end()

    def _request(self, request: Callable[[], None]) -> None:
        self._requests.append(request)
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._wake_writer, b"\0")

    def _add(self, output: Output) -> None:
        self._outputs.append(output)
        self._selector.register(output.source, selectors.EVENT_READ, output)

    def _copy(self) -> None:
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        while self._outputs or self._expects_more:
            due = min((output.due for output in self._outputs), default=math.inf)
            self._selector.select(None if due == math.inf else due - time.monotonic())
            is_finishing = self._copy_what_is_there()
            while self._requests:
                self._copy_what_is_there()
                self._requests.popleft()()
            if is_finishing:
                self._copy_what_is_there()
                return

    def _copy_what_is_there(self) -> bool:
        """Returns whether `finish` has been called."""
        now, is_finishing = time.monotonic(), False
        ready = self._selector.select(0)
        if self._typed.is_set():
            self._typed.clear()
            for output in self._outputs:
                output.on_typed()
        for key, _ in ready:
            data = os.read(key.fd, _READ_BYTES)
            if key.data is None:
                is_finishing = not data
            elif data:
                key.data.feed(data)
            else:
                key.data.end_line()
                self._outputs.remove(key.data)
                self._selector.unregister(key.fd)
                key.data.source.close()
        for output in self._outputs:
            if output.due <= now:
                output.show_unfinished()
        return is_finishing

    def _copy_input(self, writers: list[int]) -> None:
        is_terminal = os.isatty(0)
        with contextlib.suppress(OSError):
            while select.select([0], [], []):
                if is_terminal and os.tcgetpgrp(0) != os.getpgrp():
                    break  # The launcher is in the background, where reading would suspend it.
                if not (data := os.read(0, _INPUT_BYTES)):
                    break
                if is_terminal and data.endswith(b"\n"):
                    self._typed.set()
                for writer in writers:
                    with contextlib.suppress(BrokenPipeError):  # That rank has finished.
                        write_all(writer, data)
        for writer in writers:
            os.close(writer)
