"""Ranks that leave cut the ring, and links may be in the making just then. Nobody waits on."""

import asyncio

import pytest

import nuvec
from nuvec.api.group import session_of
from nuvec.api.internal import splits_of
from nuvec.net import service
from tests.support.clusters import running
from tests.support.forming import until


async def test_a_split_group_still_hears_itself_once_the_ranks_between_have_left(tcp):
    async def body(part):
        async with part.tagged("request") as view:
            if part.rank == 0:
                raise KeyError
            await view.barrier(timeout=20)

    async with running(tcp, 8) as ranks:
        parts = await ranks.each(lambda group: group.split(group.rank % 2))
        await asyncio.gather(*(group.aclose() for group in ranks[1::2]))
        errors = await asyncio.gather(*map(body, parts[::2]), return_exceptions=True)
        assert [type(error) for error in errors] == [KeyError, *[nuvec.AbortedError] * 3]
        totals = await asyncio.gather(*(part.all_gather_object(1) for part in parts[::2]))
        assert totals == [[1] * 4] * 4


async def test_a_rank_that_leaves_while_it_is_dialled_ends_the_diallers_wait(tcp):
    for pause in (0.002, 0.004, 0.008):
        async with running(tcp, 4, timeout=1) as ranks:
            await asyncio.gather(ranks[1].aclose(), ranks[3].aclose())
            receiving = ranks[0].recv_array(2, timeout=20)
            await asyncio.sleep(pause)
            await ranks[2].aclose()
            with pytest.raises(nuvec.PeerLostError):
                await receiving


async def test_a_split_does_not_go_on_dialling_a_rank_that_has_left(tcp):
    async with running(tcp, 4, timeout=600, extra_links=False) as ranks:
        for group in ranks:
            service.call_soon(session_of(group).host._network.stop_listening)
        splits = [asyncio.ensure_future(group.split(group.rank % 2)) for group in ranks]
        await until(lambda: all(map(splits_of, ranks)))
        await ranks[2].aclose()
        errors = await asyncio.wait_for(asyncio.gather(*splits, return_exceptions=True), 20)
        assert isinstance(errors.pop(2), nuvec.GroupClosedError)
        assert [error.ranks for error in errors] == [(2,)] * 3
