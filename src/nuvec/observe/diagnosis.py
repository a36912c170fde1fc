"""What the ranks' snapshots add up to.

1. A collective waits for the members that have not made it, or that do not answer. A receive waits
   for its sender, and a send that does not fit the window for its receiver. A broadcast of files
   may also wait for its own disk.
2. A wait of `STALL_SECONDS` is a stall. It is held up by the ranks at the end of the chain of such
   waits. If that is a circle, collectives count first, since a receive may be a background task's.
3. A job is well if every rank answers, has a healthy group, and is in no stall or left out.
"""

import graphlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nuvec.observe import arrivals
from nuvec.observe.stats import of_wires
from nuvec.observe.status import (
    CallStatus,
    LinkStatus,
    RankStatus,
    State,
    Status,
    UnclaimedMessages,
)
from nuvec.protocol.calls.flow_control import WINDOW
from nuvec.wire.forming import name_ranks
from nuvec.wire.status import Call, Part, Snapshot, Survey

STALL_SECONDS = 1.0
_MAX_TAGS = 8
_TROUBLES: dict[State, tuple[str, str]] = {
    "lost": ("is lost", "are lost, or the link between them is"),
    "silent": ("does not answer", "do not answer"),
    "left": ("has left", "have left"),
    "failed": ("has failed", "have failed"),
    "forming": ("is waiting for a group to form", "are waiting for a group to form"),
    "closing": ("is closing", "are closing"),
    "closed": ("has closed the group", "have closed the group"),
}


class _Wait(NamedTuple):
    rank: int
    call: Call
    awaited: list[int]
    context: bytes


def diagnose(survey: Survey, forming: Collection[int] = ()) -> Status:
    """`forming` has the ranks that have said so in place of a snapshot."""
    replies = {reply.snapshot.rank: reply for reply in survey.replies}
    snapshots = {rank: reply.snapshot for rank, reply in sorted(replies.items())}
    compared, lateness = arrivals.compare(replies)
    absent: dict[int, State] = dict.fromkeys(forming, "forming")
    for each in snapshots.values():
        absent |= dict.fromkeys(each.left, "left")
        absent |= dict.fromkeys(each.lost, "lost")
    ranks: list[RankStatus] = []
    waits: list[_Wait] = []
    for rank, address in enumerate(survey.addresses):
        snapshot = snapshots.get(rank)
        calls: list[CallStatus] = []
        state = absent.get(rank, "silent" if survey.has_asked else "unknown")
        if snapshot:
            state = "running" if snapshot.phase == "open" else snapshot.phase
        for context, part in snapshot.parts.items() if snapshot else ():
            for call in part.calls:
                awaited = _awaited(call, context, part, snapshots)
                calls.append(_call_status(call, part, awaited))
                if call.kind != "idle" and state == "running":
                    state = "waiting"
                if awaited:
                    waits.append(_Wait(rank, call, awaited, context))
        late = lateness.get(rank, arrivals.Lateness())
        parts = snapshot.parts.values() if snapshot else ()
        wires = sorted(snapshot.wires.items()) if snapshot else ()
        ranks.append(
            RankStatus(
                rank=rank,
                address=address,
                state=state,
                error=snapshot.error if snapshot else None,
                host=snapshot.host if snapshot else None,
                pid=snapshot.pid if snapshot else None,
                engine=snapshot.engine if snapshot else None,
                calls_in_flight=sum(part.call_count for part in parts),
                calls=sorted(calls, key=lambda call: -call["seconds"]),
                unclaimed=[],
                links=[LinkStatus(peer=peer, wires=of_wires(each)) for peer, each in wires],
                arrived_last=late.calls,
                late_seconds=round(late.seconds, 6),
            )
        )
    for receiver, messages in _unclaimed(snapshots):
        ranks[receiver]["unclaimed"].append(messages)
    culprits, stall = _stall(sorted(waits, key=lambda wait: -wait.call.age), ranks)
    sentences = [*_troubles(ranks), *stall, *_disks(snapshots, ranks), *_backlogs(ranks)]
    if those := survey.left_out:
        names = name_ranks(those, [""] * (max(those) + 1))
        sentences.append(f"The group goes on without {names} of the job.")
    if those := survey.joining:
        names = name_ranks(those, [""] * (max(those) + 1))
        sentences.append(f"A regroup() would let in {names}.")
    fine = "The only rank is well." if len(ranks) == 1 else f"All {len(ranks)} ranks are well."
    return Status(
        well=not sentences,
        summary=" ".join(sentences) or fine,
        holding_up=culprits,
        slowest=max(lateness, key=lambda rank: lateness[rank].seconds, default=None),
        calls_compared=compared,
        ranks=ranks,
    )


def _awaited(call: Call, context: bytes, part: Part, snapshots: dict[int, Snapshot]) -> list[int]:
    if call.kind != "collective":
        is_on_its_way = call.kind == "send" and call.peer in snapshots
        return [] if call.peer is None or is_on_its_way else [call.peer]

    def is_absent(snapshot: Snapshot | None) -> bool:
        if snapshot is None:
            return True
        theirs = snapshot.parts.get(context)
        # For a moment after a trim, the ranks count from different positions.
        if theirs is None or theirs.trims != part.trims:
            return False
        return theirs.counts.get(call.tag_id, 0) <= call.position

    return sorted(member for member in part.members if is_absent(snapshots.get(member)))


def _call_status(call: Call, part: Part, awaited: list[int]) -> CallStatus:
    return CallStatus(
        name=call.name,
        description=call.text,
        tag=call.tag,
        group=list(part.members),
        seconds=round(max(call.age, 0.0), 6),
        waits_for=awaited,
    )


def _unclaimed(snapshots: dict[int, Snapshot]) -> Iterator[tuple[int, UnclaimedMessages]]:
    """Only a sender knows its messages' tags, and only their receiver which it has just taken."""
    for sender, snapshot in snapshots.items():
        for context, part in snapshot.parts.items():
            for receiver, sent in part.sent.items():
                theirs = snapshots[receiver].parts.get(context) if receiver in snapshots else None
                if theirs is None:
                    continue
                serials, taken_size = theirs.uncredited.get(sender, ([], 0))
                taken, size = set(serials), max(sent.size - taken_size, 0)
                if not (rest := [message for message in sent.oldest if message[0] not in taken]):
                    continue
                is_blocked = any(
                    call.kind == "full" and call.peer == receiver and call.age >= STALL_SECONDS
                    for call in part.calls
                )
                age = rest[0][1]
                yield (
                    receiver,
                    UnclaimedMessages(
                        sender=sender,
                        group=list(part.members),
                        count=max(sent.count - len(taken), len(rest)),
                        bytes=size,
                        seconds=age,
                        tags=list(dict.fromkeys(tag for *_, tag in rest))[:_MAX_TAGS],
                        blocks_sender=is_blocked or (size >= WINDOW and age >= STALL_SECONDS),
                    ),
                )


def _troubles(ranks: list[RankStatus]) -> Iterator[str]:
    for state, words in _TROUBLES.items():
        if those := [each["rank"] for each in ranks if each["state"] == state]:
            yield f"{_subject(those, ranks)} {words[len(those) > 1]}."


def _stall(waits: list[_Wait], ranks: list[RankStatus]) -> tuple[list[int], list[str]]:
    """The ranks that hold up the rest, and what to say of them. The oldest wait comes first."""
    stalls = [wait for wait in waits if wait.call.age >= STALL_SECONDS]
    for those in (stalls, [wait for wait in stalls if wait.call.kind == "collective"]):
        waiting = {wait.rank for wait in those}
        ends = {rank: None for wait in those for rank in wait.awaited if rank not in waiting}
        if first := next((wait for wait in those if ends.keys() & wait.awaited), None):
            blamed = [rank for rank in first.awaited if rank in ends]
            call = first.call.text, first.call.tag_id
            waiters = {wait.rank for wait in waits if (wait.call.text, wait.call.tag_id) == call}
            verb, waited = "holds" if len(blamed) == 1 else "hold", _waited(waiters, first.call)
            own = [f"Meanwhile, {_waited([w.rank], w.call)}." for w in stalls if w.rank in blamed]
            return list(ends), [f"{_subject(blamed, ranks)} {verb} up the job: {waited}.", *own[:1]]
    graph: dict[int, set[int]] = {}
    for wait in stalls:
        graph.setdefault(wait.rank, set()).update(wait.awaited)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = sorted(set(error.args[1]))
        oldest = {w.rank: w for w in reversed(stalls) if not set(w.awaited).isdisjoint(circle)}
        each = "; ".join(_waited([rank], oldest[rank].call) for rank in circle[:4])
        sentences = [f"{_subject(circle, ranks)} wait for each other: {each}."]
        # Two groups may have the same ranks, and then nothing else tells their calls apart.
        if len({oldest[rank].context for rank in circle}) > 1:
            sentences.append("Those calls are on different groups.")
        return circle, sentences
    return [], []


def _disks(snapshots: dict[int, Snapshot], ranks: list[RankStatus]) -> Iterator[str]:
    stalls = {
        rank: call
        for rank, snapshot in snapshots.items()
        for part in snapshot.parts.values()
        for call in part.calls
        if call.kind == "disk" and call.age >= STALL_SECONDS
    }
    for rank, call in list(stalls.items())[:1]:
        verb = "waits for its disk" if len(stalls) == 1 else "wait for their disks"
        yield f"{_subject(list(stalls), ranks)} {verb}: {_waited([rank], call)}."


def _backlogs(ranks: list[RankStatus]) -> Iterator[str]:
    full = [(each, some) for each in ranks for some in each["unclaimed"] if some["blocks_sender"]]
    for receiver, messages in full[:1]:
        yield (
            f"{_subject([receiver['rank']], ranks)} has not received "
            f"{messages['bytes'] / (1 << 20):.1f} MiB of messages from rank {messages['sender']}, "
            f"and past {WINDOW >> 20} MiB of those, sends to it wait."
        )


def _subject(those: Sequence[int], ranks: list[RankStatus]) -> str:
    return "R" + name_ranks(those, [each["address"] for each in ranks])[1:]


def _waited(waiters: Collection[int], call: Call) -> str:
    numbers = ", ".join(map(str, sorted(waiters)[:8])) + " and more" * (len(waiters) > 8)
    who = f"rank {numbers} has" if len(waiters) == 1 else f"ranks {numbers} have"
    return f"{who} waited {call.age:.1f} s in {call.text}"
