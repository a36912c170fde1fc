"""What one rank is doing, for the job's status.

1. Taking a snapshot changes nothing.
2. Lists are cut to their oldest entries, and counts stay whole.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from nuvec.protocol.calls.flow_control import BATCH_MESSAGES
from nuvec.protocol.calls.matching import ANYTHING, Receive
from nuvec.protocol.calls.requests import ALL, Request, Tag
from nuvec.protocol.communicator import Communicator
from nuvec.protocol.failure import causes
from nuvec.protocol.failure.lifecycle import Phase
from nuvec.protocol.rank import Rank
from nuvec.wire import frames
from nuvec.wire.frames import TAG_BYTES
from nuvec.wire.status import Call, Part, Sent, Snapshot

MAX_CALLS = 64
_MAX_TAG_LENGTH = 200
_MAX_ERROR_LENGTH = 2000
_IDLE_TAGS = 128
_GROUPS_WITH_ARRIVALS = 8


class NativeCalls(NamedTuple):
    """What native code has done on one communicator, without the protocol."""

    collectives: int
    ages: list[float]  # of the latest of those, newest first
    # The call that it waits in: its name, peer (or `ALL`), number, dtype and shape, and age.
    waiting: tuple[str, int, int, str, float] | None


def take(
    rank: Rank, native: dict[bytes, NativeCalls], process: tuple[str, int, str], now: float
) -> Snapshot:
    """`native` is by context. `process` is the host's name, the process's id and the engine."""
    life = rank.root.life
    phase: Literal["open", "closing", "closed", "failed"] = "failed" if life.stopped else "open"
    if life.stopped is causes.CLOSED:
        phase = "closing" if life.phase is Phase.CLOSING else "closed"
    is_loss = life.stopped and life.stopped.error == "PeerLostError"
    lost = list(life.stopped.ranks) if life.stopped and is_loss else []
    error = _text(f"{type(life.error).__name__}: {life.error}", _MAX_ERROR_LENGTH)
    latest = sorted(rank.communicators.values(), key=_last_arrival)[-_GROUPS_WITH_ARRIVALS:]
    parts = {
        context: _part(each, native.get(context), each in latest, now)
        for context, each in rank.communicators.items()
    }
    left = list(rank.root.departures.causes)
    return Snapshot(
        rank.job.rank, *process, phase, error if phase == "failed" else None, left, lost, parts
    )


def _last_arrival(communicator: Communicator) -> float:
    return communicator.arrivals[-1][-1] if communicator.arrivals else 0.0


def _part(
    communicator: Communicator, native: NativeCalls | None, with_arrivals: bool, now: float
) -> Part:
    members, tags, window = communicator.members, communicator.tags, communicator.requests.window
    requests = sorted(_in_flight(communicator), key=lambda request: request.started)
    calls = [_call(communicator, request, now) for request in requests[:MAX_CALLS]]
    states = *tags.busy.values(), *islice(reversed(tags.idle.values()), _IDLE_TAGS)
    counts = {state.id: state.count - state.origin for state in states}
    for request in communicator.late:
        if request.peer == ALL and request.topic[:TAG_BYTES] in counts:
            counts[request.topic[:TAG_BYTES]] -= 1
    arrivals = [
        (_key(topic, position), now - started, now - ended)
        for topic, position, started, ended in (communicator.arrivals if with_arrivals else ())
    ]
    for tag, (name, text, since) in communicator.disk_waits.items():
        text = _text(text, _MAX_ERROR_LENGTH)
        calls.append(Call(name, text, _tag(tag), now - since, "disk", None, b"", 0))
    call_count = len(requests) + len(communicator.disk_waits)
    if native:
        tag_id = frames.strand_id(communicator.context)
        counts[tag_id] = native.collectives
        # Each had ended by the time of the next.
        for back, (age, end) in enumerate(zip(native.ages[1:], native.ages, strict=False), 2):
            arrivals.append((_key(tag_id, native.collectives - back), age, end))
        if native.waiting:
            calls.append(_native_call(members, tag_id, *native.waiting))
            call_count += 1
    uncredited = {members[peer]: each for peer, each in window.uncredited().items()}
    trims, sent = communicator.trimmer.base(b"").epoch, _sent(communicator, now)
    return Part(members, trims, counts, calls, call_count, sent, uncredited, arrivals)


def _in_flight(communicator: Communicator) -> Iterator[Request]:
    """Each call once, though it may be several steps, or a receive for every sender."""
    is_shown: set[tuple[bytes, float]] = set()
    for request in communicator.requests.transfers.values():
        call = request.topic, request.started
        if request not in communicator.late and not (request.is_further_part and call in is_shown):
            is_shown.add(call)
            yield request
    for state in communicator.tags.busy.values():
        wildcards: list[Receive] = []
        for mailbox in state.mailboxes.values():
            yield from (each for each in mailbox.waiting if each.expected != ANYTHING)
            here = [each for each in mailbox.waiting if each.expected == ANYTHING]
            wildcards = max(wildcards, here, key=len)
        yield from wildcards


def _call(communicator: Communicator, request: Request, now: float) -> Call:
    kind: Literal["collective", "send", "full", "receive", "idle"]
    peer, position = None if request.peer == ALL else communicator.members[request.peer], 0
    if peer is None:
        state = communicator.requests.state_of(request)
        kind, position = "collective", request.position - (state.origin if state else 0)
    elif not isinstance(request, Receive):
        kind = "full" if communicator.requests.window.is_blocked(request) else "send"
    elif request.expected == ANYTHING or request.tag in communicator.uncounted:
        kind, peer = "idle", None
    else:
        kind = "receive"
    name, tag_id, age = request.signature.name, request.topic[:TAG_BYTES], now - request.started
    return Call(name, request.describe(), _tag(request.tag), age, kind, peer, tag_id, position)


def _native_call(
    members: tuple[int, ...], tag_id: bytes, name: str, peer: int, number: int, of: str, age: float
) -> Call:
    if peer == ALL:
        text = f"MLX's {name} #{number} ({of})"
        return Call(name, text, None, age, "collective", None, tag_id, number)
    text = f"MLX's {name} of {of} {'to' if name == 'send' else 'from'} rank {peer}"
    # Such a send sleeps only while its receiver takes nothing more.
    return Call(name, text, None, age, "receive", members[peer], tag_id, 0)


def _sent(communicator: Communicator, now: float) -> dict[int, Sent]:
    sends: dict[int, list[Request]] = defaultdict(list)
    for send in communicator.requests.window.unclaimed.values():
        sends[communicator.members[send.peer]].append(send)
    # Fewer than a batch can have been received, so the oldest that has not is among these.
    return {
        peer: Sent(
            len(each),
            sum(send.size for send in each),
            [(s.serial, round(now - s.started, 2), _tag(s.tag)) for s in oldest],
        )
        for peer, each in sends.items()
        for oldest in [each[: BATCH_MESSAGES + MAX_CALLS]]
    }


def _key(topic: bytes, position: int) -> bytes:
    return topic[:6] + (position & 0xFFFFFFFF).to_bytes(4)


def _tag(tag: Tag | None) -> Tag | None:
    """As MessagePack can carry it."""
    if tag is None or (isinstance(tag, int) and abs(tag) < 1 << 63):
        return tag
    return _text(str(tag), _MAX_TAG_LENGTH)


def _text(text: str, length: int) -> str:
    return text[:length].encode(errors="backslashreplace").decode()
