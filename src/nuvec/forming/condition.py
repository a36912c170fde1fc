"""A condition variable for tasks of one loop."""

import anyio


class Condition:
    """Unlike anyio's, it has no lock, so a plain callback can notify it."""

    def __init__(self) -> None:
        self._notified = anyio.Event()

    def notify_all(self) -> None:
        self._notified.set()
        self._notified = anyio.Event()

    async def wait(self) -> None:
        await self._notified.wait()
