"""Ranks that have no version in common."""

import functools

import anyio
import pytest

from nuvec import ConfigError, Options
from nuvec.forming.forming import new_terms
from nuvec.forming.ring import form_ring
from nuvec.net import handshaking
from nuvec.net.dialler import Dialler
from nuvec.net.listener import Handlers, Listener
from nuvec.wire import handshake
from nuvec.wire.handshake import Purpose
from tests.support.forming import on_service_loop, options


@on_service_loop
async def test_both_ranks_of_a_ring_get_the_error_though_one_comes_later(ports, monkeypatch):
    def speaking(script, first, *rest, **named):
        terms = first(None).terms if callable(first) else first
        return script(first, *rest, versions=(terms.rank + 1,) * 2, **named)

    for module, name in ((handshaking, "dial"), (handshake, "answer")):
        monkeypatch.setattr(module, name, functools.partial(speaking, getattr(handshake, name)))
    hosts = ports.hosts(2)

    async def form(rank):
        await anyio.sleep(0.3 * rank)  # so that rank 0 has begun to dial less often
        with pytest.raises(ConfigError, match=f"this rank {rank + 1} to {rank + 1}"):
            await form_ring(hosts, rank, Options(timeout=20))

    async with anyio.create_task_group() as tasks:
        for rank in range(2):
            tasks.start_soon(form, rank)


@on_service_loop
async def test_a_rank_of_another_version_is_not_taken_for_a_plain_mlx_rank(ports, monkeypatch):
    """A rank that heals dials on after the error, and reports the `problem` in the end."""
    monkeypatch.setattr(handshake, "answer", functools.partial(handshake.answer, versions=(1, 1)))
    monkeypatch.setattr(handshaking, "_AFTER_BEING_REFUSED", 0)
    theirs, ours = (new_terms(Purpose.MEMBERSHIP, rank, 2, 1, options()) for rank in range(2))
    address, dialler = ports.address(), Dialler(ours, options(), 0)
    listener = Listener(Handlers(theirs, pytest.fail, pytest.fail, pytest.fail), options(), ())
    await listener.open([address])
    try:
        with pytest.raises(ConfigError, match="versions 1 to 1"):
            await dialler.dial([address])
    finally:
        listener.close()
    assert "MLX" not in dialler.problem
