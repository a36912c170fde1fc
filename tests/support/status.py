import asyncio

import pytest

from nuvec.observe import asking as status
from nuvec.observe import diagnosis, surveys


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    """Any wait is a stall, while a rank may take long to answer, as on a loaded machine."""
    monkeypatch.setattr(diagnosis, "STALL_SECONDS", 0)
    monkeypatch.setattr(surveys, "_WAITS", (30,))
    monkeypatch.setattr(status, "WAIT_SECONDS", 30)
    monkeypatch.setattr(status, "_PATIENCE", 30)


async def status_once(group, condition):
    async with asyncio.timeout(30):
        while not condition(latest := await group.status()):
            await asyncio.sleep(0.01)
    return latest
