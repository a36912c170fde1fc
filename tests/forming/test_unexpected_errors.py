"""An exception in one of forming's tasks fails the forming, or afterwards reaches the group."""

import asyncio

import pytest

from nuvec.forming.direct import RingNetwork
from nuvec.forming.exchange import StatusExchange
from nuvec.forming.rendezvous import form_ring_at
from nuvec.forming.ring import form_ring
from nuvec.net.dialler import Dialler
from nuvec.net.listener import Listener
from tests.support.forming import listening, on_service_loop, options, outcomes, ring, until

BUG = ZeroDivisionError("a bug")


async def raise_bug(*_):
    raise BUG


@pytest.mark.parametrize(
    ("cls", "method"),
    [
        (Listener, "_accept"),
        (Listener, "_authenticate"),
        (Dialler, "_open"),
        (StatusExchange, "_send_statuses"),
    ],
)
@pytest.mark.parametrize("kind", ["ring", "rendezvous"])
@on_service_loop
async def test_during_forming_it_is_what_the_forming_raises(ports, monkeypatch, kind, cls, method):
    monkeypatch.setattr(cls, method, raise_bug)
    hosts, limits = ports.hosts(2), options(timeout=1000)
    formings = [
        asyncio.create_task(
            form_ring(hosts, rank, limits)
            if kind == "ring"
            else form_ring_at(hosts[0][0], rank, 2, limits)
        )
        for rank in range(2)
    ]
    done, _ = await asyncio.wait(formings, return_when=asyncio.FIRST_COMPLETED)
    for forming in formings:
        forming.cancel()
    with await outcomes(*formings):
        assert {forming.exception() for forming in done} == {BUG}


@pytest.mark.parametrize(
    ("cls", "method", "rank"),
    [(Dialler, "_open", 0), (Listener, "_authenticate", 2), (RingNetwork, "_is_chosen", 0)],
)
@on_service_loop
async def test_while_a_direct_link_is_made_it_goes_to_on_error(
    ports, monkeypatch, cls, method, rank
):
    errors = []
    with await ring(ports.hosts(4)) as networks:
        monkeypatch.setattr(cls, method, raise_bug)
        networks[rank].on_error = errors.append
        connecting = asyncio.create_task(networks[0].connect(2))
        await until(lambda: errors)
    await outcomes(connecting)
    assert errors[0] is BUG


@on_service_loop
async def test_one_from_on_link_goes_to_on_error(ports):
    errors = []
    with await ring(ports.hosts(4)) as networks:
        networks[2].on_link, networks[2].on_error = lambda link: 1 / 0, errors.append
        await networks[0].connect(2)
        await until(lambda: errors)
    assert [type(error) for error in errors] == [ZeroDivisionError]


@on_service_loop
async def test_one_that_comes_before_on_error_is_set_is_kept(ports, monkeypatch):
    hosts, errors = ports.hosts(2), []
    with await ring(hosts) as networks:
        monkeypatch.setattr(Listener, "_authenticate", raise_bug)
        async with await listening(hosts[0][0]):
            await until(lambda: networks[0]._listener.closed)
        networks[0].on_error = errors.append
        await until(lambda: errors)
    assert errors == [BUG]
