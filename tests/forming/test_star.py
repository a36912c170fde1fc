import asyncio

import anyio
import pytest

from nuvec.errors import (
    AuthenticationError,
    ConfigError,
    GroupClosedError,
    GroupTimeoutError,
    PeerLostError,
)
from nuvec.forming.all_gather import MAX_VALUE
from nuvec.forming.star import Purpose, form_star
from tests.support.forming import (
    assert_joined,
    formed,
    link_to,
    listening,
    on_service_loop,
    options,
    outcomes,
    read_to_end,
)


def join(root, rank, size, purpose=Purpose.JACCL, **changes):
    return asyncio.create_task(form_star(root, rank, size, options(**changes), purpose=purpose))


async def star(root, size, **changes):
    return await formed(*(join(root, rank, size, **changes) for rank in reversed(range(size))))


@pytest.mark.parametrize(("size", "encrypt"), [(1, False), (2, False), (4, True), (40, False)])
@on_service_loop
async def test_every_rank_gets_every_value_in_rank_order(ports, size, encrypt):
    with await star(ports.address(), size, encrypt=encrypt) as stars:
        for turn in range(3):
            gathers = (each.all_gather({"of": [each.rank, b"x" * turn]}) for each in stars)
            expected = [{"of": [rank, b"x" * turn]} for rank in range(size)]
            assert await asyncio.gather(*gathers) == [expected] * size


@on_service_loop
async def test_its_network_has_control_links_with_nothing_unread(ports):
    root = ports.address()
    with await star(root, 3) as stars:
        await asyncio.gather(*(each.all_gather(b"x" * 900_000) for each in stars))
        two, one, zero = (each.network() for each in stars)
        assert [(link.peer, link.data) for link in zero.links] == [(1, ()), (2, ())]
        for leaf in (one, two):
            assert leaf.addresses == zero.addresses == [str(root), "127.0.0.1", "127.0.0.1"]
            await assert_joined(link_to(zero, leaf.rank), *leaf.links)
        assert {each.hosts[0][0] for each in stars} == {"127.0.0.1"}


@pytest.mark.parametrize("absent", [0, 2])
@on_service_loop
async def test_a_rank_that_never_starts_is_named_on_every_rank(ports, absent):
    root = ports.address()
    joins = [join(root, rank, 4, timeout=0.3 + rank / 30) for rank in range(4) if rank != absent]
    for error in await outcomes(*joins):
        assert isinstance(error, GroupTimeoutError)
        assert error.ranks == (absent,)
        assert str(root) in str(error)


@on_service_loop
async def test_a_rank_may_leave_and_come_back_while_others_are_awaited(ports):
    root = ports.address()
    waiting = join(root, 0, 3)
    with pytest.raises(GroupTimeoutError):
        await join(root, 1, 3, timeout=0.1)
    with await formed(waiting, join(root, 1, 3), join(root, 2, 3)) as stars:
        assert await asyncio.gather(*(each.all_gather(1) for each in stars)) == [[1, 1, 1]] * 3


@on_service_loop
async def test_the_second_claimant_of_a_rank_is_told_and_the_group_still_forms(ports):
    root = ports.address()
    waiting = join(root, 0, 3)
    claimants = [join(root, 1, 3), join(root, 1, 3)]
    (loser,), (winner,) = await asyncio.wait(claimants, return_when=asyncio.FIRST_COMPLETED)
    with pytest.raises(ConfigError, match="two ranks claim the same number"):
        loser.result()
    with await formed(waiting, winner, join(root, 2, 3)):
        pass


@on_service_loop
async def test_strangers_and_ranks_of_other_jobs_do_not_stop_it_forming(ports):
    root = ports.address()
    waiting = join(root, 0, 2)
    async with await listening(root) as browser:
        await browser.send(b"GET / HTTP/1.1\r\n\r\n")
        assert await read_to_end(browser) == b""
    with pytest.raises(AuthenticationError, match="another key"):
        await join(root, 1, 2, key="a key of some other job")
    with pytest.raises(ConfigError, match="disagree on the size"):
        await join(root, 1, 3)
    with pytest.raises(ConfigError, match="a JACCL group, and this rank a rendezvous"):
        await join(root, 1, 2, Purpose.RENDEZVOUS)
    with await formed(waiting, join(root, 1, 2)):
        pass


@pytest.mark.parametrize("lost", [0, 2])
@on_service_loop
async def test_a_rank_lost_in_a_gather_is_named_on_every_rank(ports, lost):
    with await star(ports.address(), 4) as stars:
        stars.reverse()
        stars.pop(lost).close()
        errors = await outcomes(*(each.all_gather(0) for each in stars[:-1]))
        errors += await outcomes(stars[-1].all_gather(0))  # one that comes after the others left
        assert [(type(error), error.ranks) for error in errors] == [(PeerLostError, (lost,))] * 3
        with pytest.raises(GroupClosedError):
            await stars[0].all_gather(0)


@pytest.mark.parametrize("frozen", [0, 2])
@on_service_loop
async def test_a_rank_that_stops_answering_is_named_on_every_rank(ports, frozen):
    root, short, by = ports.address(), options(timeout=0.5), anyio.current_time() + 20
    forming = (form_star(root, n, 4, short, purpose=Purpose.JACCL, deadline=by) for n in range(4))
    with await formed(*forming) as stars:
        errors = await outcomes(*(each.all_gather(0) for each in stars if each.rank != frozen))
        assert {(type(error), error.ranks) for error in errors} == {(GroupTimeoutError, (frozen,))}


@on_service_loop
async def test_a_value_over_the_limit_is_refused_before_it_is_sent(ports):
    with await star(ports.address(), 2) as stars:
        with pytest.raises(ValueError, match="over the limit"):
            await stars[0].all_gather(bytes(MAX_VALUE))
        assert await asyncio.gather(*(each.all_gather(7) for each in stars)) == [[7, 7]] * 2
