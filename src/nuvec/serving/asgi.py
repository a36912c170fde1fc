"""Turning a client's disconnect into a cancel, which ASGI servers do not do."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_BODY = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
# A disconnect comes behind the body, so that has to be read ahead of the app. Past this much, an
# upload is held back, since a client could fill the memory.
_READ_AHEAD = 16 << 20
_LEAST_CHARGE = 256


class _Inbox:
    """The messages that the app has yet to receive."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._size = 0
        self._last: Message | Exception | None = None  # given again and again
        self._changed = asyncio.Event()

    async def put(self, message: Message) -> None:
        self._messages.append(message)
        self._size += _charge(message)
        self._changed.set()
        while self._size > _READ_AHEAD and message.get("more_body"):
            await self._change()

    def end(self, last: Message | Exception) -> None:
        self._last = last
        self._changed.set()

    async def get(self) -> Message:
        while not self._messages:
            if isinstance(self._last, Exception):
                raise self._last
            if self._last:
                return self._last
            await self._change()
        self._size -= _charge(self._messages[0])
        self._changed.set()
        return self._messages.popleft()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _charge(message: Message) -> int:
    return max(len(message.get("body", b"")), _LEAST_CHARGE)


class CancelOnDisconnect:
    """ASGI middleware that cancels an HTTP request whose client leaves before its response ends."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        inbox, answered = _Inbox(), False

        async def listen() -> None:
            try:
                while (message := await receive())["type"] != "http.disconnect":
                    await inbox.put(message)
            except Exception as error:
                return inbox.end(error)
            # Servers also report a disconnect once the response has ended.
            if not answered:
                client.reschedule(0)
                await asyncio.sleep(0)  # The cancel goes first, or an app that reads would raise.
            inbox.end(message)

        async def note_and_send(message: Message) -> None:
            nonlocal answered
            if message["type"] in _BODY and not message.get("more_body"):
                answered = True
            await send(message)

        try:
            async with asyncio.timeout(None) as client:
                listener = asyncio.create_task(listen())
                try:
                    await self._app(scope, inbox.get, note_and_send)
                finally:
                    listener.cancel()
        except TimeoutError:
            if not client.expired():
                raise
