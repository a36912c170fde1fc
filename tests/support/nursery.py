"""The far side of `processes`: imports everything once, then forks a rank whenever asked.

A rank runs the functions that it is sent, one at a time in its main task, and ends as any
Python program does, through `atexit`.
"""

import asyncio
import faulthandler
import gc
import importlib
import inspect
import os
import pickle
import signal
import socket
import struct
import sys
import time
import traceback

NUMBER = struct.Struct("q")
FORK, RUNNING = 0, 1 << 32
_LOADED_LATE = "nuvec.api.shortcuts", "nuvec.engines.stream.engine", "uvloop"


def pack(message):
    data = pickle.dumps(message)
    return NUMBER.pack(len(data)) + data


async def unpack(reader):
    (length,) = NUMBER.unpack(await reader.readexactly(NUMBER.size))
    return pickle.loads(await reader.readexactly(length))


def _fork_on_request(requests):
    """Returns a rank's channel in each child. A child is reaped only when it is asked about."""
    children = set()
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, NUMBER.size, 2)
        if not request:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            sys.exit()
        (pid,) = NUMBER.unpack(request)
        if pid != FORK:
            ended, status = os.waitpid(pid, os.WNOHANG)
            children.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else RUNNING
        elif answer := os.fork():
            children.add(answer)
        else:
            requests.close()
            channel, output = descriptors
            os.dup2(output, 1)
            os.dup2(output, 2)
            return socket.socket(fileno=channel)
        for descriptor in descriptors:
            os.close(descriptor)
        requests.sendall(NUMBER.pack(answer))


async def _obey(channel):
    """Returns the last function, which is to run outside this loop."""
    reader, writer = await asyncio.open_unix_connection(sock=channel)
    try:
        while True:
            function, args, is_last = await unpack(reader)
            if is_last:
                return function, args
            try:
                async for value in _values(function(*args)):
                    writer.write(pack((value, None)))
            except Exception as error:
                error.raised_at = time.monotonic()
                error.add_note("In the rank:\n" + "".join(traceback.format_tb(error.__traceback__)))
                writer.write(pack((None, error)))
    finally:
        writer.close()


async def _values(result):
    if inspect.isasyncgen(result):
        async for value in result:
            yield value
    else:
        yield await result if inspect.isawaitable(result) else result


if __name__ == "__main__":
    for module in (*_LOADED_LATE, *sys.argv[2:]):
        importlib.import_module(module)
    gc.freeze()  # A collection in each rank would otherwise copy every page of what was imported.
    own_channel = _fork_on_request(socket.socket(fileno=int(sys.argv[1])))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    last, arguments = asyncio.run(_obey(own_channel))
    if inspect.iscoroutine(ending := last(*arguments)):
        asyncio.run(ending)
