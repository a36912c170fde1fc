"""`group.status()`: who waits for whom, on every engine and transport."""

import asyncio
import contextlib
import json

import numpy as np
import pytest

import nuvec
from nuvec import testing
from nuvec.observe import diagnosis, surveys
from nuvec.observe.snapshot import MAX_CALLS
from nuvec.protocol.calls import timeouts
from tests.support.clusters import NATIVE, running
from tests.support.status import no_patience, status_once
from tests.support.values import eventually

__all__ = ["no_patience"]

MIB = 1 << 20
X = np.ones(4, np.float32)


def calls_of(status):
    return [
        [(call["name"], call["tag"], call["waits_for"]) for call in rank["calls"]]
        for rank in status["ranks"]
    ]


async def test_it_names_the_rank_that_has_not_arrived_and_changes_nothing(transport):
    async with running(transport, 4) as ranks:
        await ranks.each(lambda group: group.all_sum(X))
        idle = await ranks[3].status()
        assert (idle["well"], idle["summary"]) == (True, "All 4 ranks are well.")
        assert [rank["state"] for rank in idle["ranks"]] == ["running"] * 4

        calls = [ranks[rank].all_sum(X) for rank in (0, 1, 3)]
        for asker in ranks:
            status = await asker.status()
            waits = [("all_sum", None, [2])]
            assert calls_of(status) == [waits, waits, [], waits]
            assert (status["well"], status["holding_up"]) == (False, [2])
            assert status["summary"].startswith("Rank 2 (127.0.0.1")
            assert "holds up the job: ranks 0, 1, 3 have waited" in status["summary"]
            assert status["summary"].endswith(" s in all_sum #1 (float32[4]).")
        assert json.loads(json.dumps(status)) == status
        calls.append(ranks[2].all_sum(X))
        assert [(await call)[0] for call in calls] == [4] * 4
        assert all(group.stats()["operations"].keys() == {"all_sum"} for group in ranks)
        assert (await ranks[0].status())["well"]


async def test_asking_sends_nothing_on_the_data_links(tcp):
    def counts(group):  # A wire's own include its probes, which never stop.
        stats = group.stats()
        return stats["operations"], [link | {"wires": []} for link in stats["links"].values()]

    async with running(tcp, 3) as ranks:
        before = [*map(counts, ranks)]
        assert all(each["well"] for each in await ranks.each(lambda group: group.status()))
        assert [*map(counts, ranks)] == before


async def test_a_short_wait_is_shown_but_is_no_trouble(monkeypatch):
    monkeypatch.setattr(diagnosis, "STALL_SECONDS", 1000)
    async with running(NATIVE, 2) as ranks:
        call = ranks[0].barrier()
        status = await ranks[1].status()
        assert calls_of(status) == [[("barrier", None, [1])], []]
        assert status["well"] and not status["holding_up"]
        await ranks[1].barrier(), await call


async def test_the_blame_follows_tags_split_groups_and_receives_to_its_end(tcp):
    async with running(tcp, 4) as ranks:
        parts = await ranks.each(lambda group: group.split(group.rank % 2))
        await ranks.each(lambda group: group.barrier(tag="a"))
        calls = [parts[1].all_max(X, tag="a"), ranks[3].recv_object(2, tag=7), ranks[0].recv_any()]
        status = await parts[1].status()
        assert calls_of(status) == [
            [("recv_any", None, [])],
            [("all_max", "a", [3])],
            [],
            [("recv_object", 7, [2])],
        ]
        assert status["ranks"][1]["calls"][0]["group"] == [1, 3]
        assert status["holding_up"] == [2]
        await parts[3].all_max(X, tag="a")
        await ranks[2].send_object(1, 3, tag=7), await ranks[1].send_object(1, 0)
        # Their results are there, though nobody has awaited them.
        await status_once(ranks[0], lambda status: calls_of(status) == [[]] * 4)
        await asyncio.gather(*calls)


async def test_ranks_that_wait_for_each_other_are_named_together():
    async with running(NATIVE, 3) as ranks:
        calls = [ranks[0].recv_object(1), ranks[1].recv_object(0)]
        status = await ranks[2].status()
        assert status["holding_up"] == [0, 1] and "wait for each other" in status["summary"]
        for call in calls:
            call.close()


async def test_ranks_that_use_different_tags_are_shown_with_them(tcp):
    async with running(tcp, 3) as ranks:
        calls = [group.barrier(tag="b" if group.rank else "a") for group in ranks]
        status = await ranks[1].status()
        others = [("barrier", "b", [0])]
        assert calls_of(status) == [[("barrier", "a", [1, 2])], others, others]
        assert not status["well"] and 0 in status["holding_up"]
        assert "with tag 'a'" in status["summary"] and "with tag 'b'" in status["summary"]
        assert "different groups" not in status["summary"]
        calls += [group.barrier(tag="a" if group.rank else "b") for group in ranks]
        await asyncio.gather(*calls)


async def test_ranks_that_make_one_call_on_different_groups_are_told_so():
    async with running(NATIVE, 2) as ranks:
        parts = await ranks.each(lambda group: group.split(0))
        calls = [ranks[0].barrier(tag="a"), parts[1].barrier(tag="a")]
        assert (await ranks[0].status())["summary"].endswith("are on different groups.")
        await asyncio.gather(*calls, ranks[1].barrier(tag="a"), parts[0].barrier(tag="a"))


async def test_a_retry_that_a_rank_does_not_know_of_is_shown(tcp):
    async with running(tcp, 2) as (retries, finished):
        with finished.tagged("job"):
            pass
        with contextlib.suppress(KeyError), retries.tagged("job"):
            raise KeyError
        with retries.tagged("job") as view:
            calls = [view.all_sum(X), finished.barrier()]
            waits = [[("all_sum", "job", [1])], [("barrier", None, [0])]]
            status = await status_once(retries, lambda status: calls_of(status) == waits)
            assert status["holding_up"] == [0, 1] and "wait for each other" in status["summary"]
            with finished.tagged("job") as theirs:
                await asyncio.gather(*calls, theirs.all_sum(X), retries.barrier())


async def test_a_rank_that_has_one_block_fewer_to_enter_is_named():
    async with running(NATIVE, 2) as (more, fewer):
        await asyncio.gather(more.barrier(tag="job"), fewer.barrier(tag="job"))
        with more.tagged("job") as view:
            call = view.barrier()
            status = await fewer.status()
            assert calls_of(status) == [[("barrier", "job", [1])], []]
            assert status["holding_up"] == [1]
            await asyncio.gather(call, fewer.barrier(tag="job"))


async def test_a_receive_in_the_background_does_not_excuse_a_rank():
    async with running(NATIVE, 3) as ranks:
        background = ranks[2].recv_object(0, tag="stop")
        calls = [group.barrier() for group in ranks[:2]]
        status = await ranks[0].status()
        assert status["holding_up"] == [2] and "Meanwhile, rank 2 has waited" in status["summary"]
        background.close()
        await asyncio.gather(ranks[2].barrier(), *calls)


@pytest.mark.parametrize(
    "tag", ["\x1b[2J\n\udc80", "x" * 100_000, 1 << 200], ids=["odd", "long", "big"]
)
async def test_any_tag_and_any_number_of_calls_can_be_told(tag):
    async with running(NATIVE, 2) as ranks:
        calls = [ranks[0].all_sum({"a": X, "b": [X]}, tag=tag) for _ in range(200)]
        status = await ranks[1].status()
        assert status["summary"].isprintable() and status["holding_up"] == [1]
        first = status["ranks"][0]
        assert (first["calls_in_flight"], len(first["calls"])) == (200, MAX_CALLS)
        calls += [ranks[1].all_sum({"a": X, "b": [X]}, tag=tag) for _ in range(200)]
        await asyncio.gather(*calls)


async def test_unclaimed_messages_are_counted_exactly(tcp, monkeypatch):
    monkeypatch.setattr(surveys, "_PIECE_BYTES", 1000)
    async with running(tcp, 2) as (sender, receiver):
        for number in range(1500):
            await sender.send(X, 1, tag="read" if number % 3 == 0 else "unread")
        for _ in range(500):
            await receiver.recv_array(0, tag="read")
        status = await receiver.status()
        (messages,) = status["ranks"][1]["unclaimed"]
        assert (messages["sender"], messages["count"], messages["bytes"]) == (0, 1000, 16_000)
        assert messages["tags"] == ["unread"] and status["well"]
        for _ in range(1000):
            await receiver.recv_array(0, tag="unread")
        async with asyncio.timeout(20):  # Word of the last receipts may still be on its way.
            while (await sender.status())["ranks"][1]["unclaimed"]:
                pass


async def test_replies_that_nobody_receives_show_in_the_log_and_the_status(caplog, monkeypatch):
    monkeypatch.setattr(timeouts, "_JAM_SECONDS", 0)
    reply = np.zeros(16 * MIB, np.uint8)
    async with running(NATIVE, 2, timeout=1000) as (front, worker):
        for _ in range(4):
            await worker.send(reply, 0, tag="reply")
        blocked = [worker.send(reply, 0, tag="next") for _ in range(2)]
        await eventually(lambda: caplog.messages)
        status = await front.status()
        assert "has not received 64.0 MiB of messages from rank 1" in status["summary"]
        assert status["holding_up"] == [0] and status["ranks"][0]["unclaimed"][0]["blocks_sender"]
        for _ in range(4):
            await front.recv_array(1, tag="reply")
        await asyncio.gather(*blocked)
        assert (await front.status())["well"]
    (line,) = caplog.messages
    assert line.startswith("rank 1 waits in send of uint8[16777216] to rank 0 with tag 'next'")
    assert "has not received 64.0 MiB of its earlier messages, with tag 'reply'" in line


async def test_a_rank_that_has_left_or_is_lost_is_shown_as_such():
    def states(status):
        return [rank["state"] for rank in status["ranks"]]

    async with running(NATIVE, 4) as ranks:
        await ranks[3].aclose()
        await ranks[0].wait_failed()
        assert states(await ranks[0].status()) == ["running"] * 3 + ["left"]
        assert states(await ranks[3].status()) == ["unknown"] * 3 + ["closed"]
    async with running(NATIVE, 3) as ranks:
        testing.kill(ranks[2])
        await ranks[0].wait_failed()
        status = await ranks[0].status()
        assert states(status) == ["failed", "unknown", "lost"] and not status["well"]
        assert status["ranks"][0]["error"].startswith("PeerLostError: rank 2")


def test_it_works_alone_and_from_blocking_code():
    with nuvec.Group.single() as group:
        assert nuvec.wait(group.status())["summary"] == "The only rank is well."


async def test_many_may_ask_at_once_and_give_up():
    async with running(NATIVE, 3) as ranks:
        tasks = [asyncio.create_task(group.status()) for group in ranks for _ in range(100)]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        assert all(status["well"] for status in await asyncio.gather(*tasks[1::2]))
