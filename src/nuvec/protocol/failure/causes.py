"""The words of the errors that a running group raises."""

from collections.abc import Callable, Iterable, Sequence

from nuvec import errors
from nuvec.protocol.failure.failure_detector import Loss
from nuvec.wire import calls
from nuvec.wire.control import Reason
from nuvec.wire.notices import Cause

Namer = Callable[[int], str]  # a rank with its address

_FORM_AGAIN = "Call init_backend() again once it is back."
INHERITED = " (Ranks are numbered as in the group that this one was split from.)"

CLOSED = Cause("GroupClosedError", "the group is closed", "Call init_backend() for a new one.")
FORKED = Cause(
    "GroupClosedError",
    "this group belongs to the process that this one was forked from",
    "Use it there, or form a group for this process on ports of its own.",
)


def name(addresses: Sequence[str], rank: int) -> str:
    return f"rank {rank} ({addresses[rank]})" if addresses[rank] else f"rank {rank}"


def to_error(cause: Cause, during: str = "", recent: Iterable[str] = ()) -> errors.NuvecError:
    """A new error each time, so that tracebacks do not pile up on one."""
    if "\n" in cause.what:
        message = f"{cause.what}\n{cause.advice}"
    elif during in cause.what:
        message = f"{cause.what}. {cause.advice}"
    else:
        message = f"{cause.what}, during {during}. {cause.advice}"
    message = message.rstrip()
    if last := "; ".join(recent):
        message += f"\nLast calls here: {last}"
    if cause.error == "AbortedError":
        return errors.AbortedError(message, *cause.ranks[:1])
    if cause.error in ("PeerLostError", "GroupTimeoutError"):
        return getattr(errors, cause.error)(message, cause.ranks)  # type: ignore[no-any-return]
    return getattr(errors, cause.error)(message)  # type: ignore[no-any-return]


def lost(loss: Loss, name: Namer, timeout: float) -> Cause:
    report = loss.report
    detail = report.detail and f" ({report.detail})"
    if len(loss.ranks) == 2:
        how = {
            Reason.SILENT: f"has been silent for {timeout:g} s",
            Reason.STALLED: f"has carried no data for {timeout:g} s",
        }.get(Reason(report.reason), "broke")
        what = f"the link between {' and '.join(map(name, loss.ranks))} {how}{detail}"
        advice = "Check the cable, the network and both machines, then call init_backend() again."
    elif report.reason in (Reason.SILENT, Reason.STALLED):
        what = f"{name(report.suspect)} has been silent for {timeout:g} s"
        advice = (
            "Its process may be suspended or its link down, or its machine asleep "
            f"(`caffeinate -i` keeps a Mac awake). {_FORM_AGAIN}"
        )
    else:
        what = f"{name(report.suspect)} is gone: its connection ended with no goodbye{detail}"
        advice = f"Its process has probably crashed or been killed; see its log. {_FORM_AGAIN}"
    return Cause("PeerLostError", what, advice, loss.ranks)


def left(rank: int, name: Namer) -> Cause:
    advice = f"It closed the group or exited; see its log. {_FORM_AGAIN}"
    return Cause("PeerLostError", f"{name(rank)} has left the group", advice, (rank,))


def followed(rank: int, first: int, name: Namer) -> Cause:
    what = f"{name(first)} has left the group, and after it {name(rank)}"
    advice = "They closed the group or exited; see their logs. Call init_backend() again."
    return Cause("PeerLostError", what, advice, (first,))


def hung_up(rank: int, name: Namer, detail: str = "") -> Cause:
    what = f"{name(rank)} has closed its connection{detail and f' ({detail})'}"
    advice = 'It has exited, crashed or lost another rank; wire="mlx" cannot tell. See its log.'
    return Cause("PeerLostError", what, f"{advice} {_FORM_AGAIN}", (rank,))


def garbled(rank: int, name: Namer, problem: object) -> Cause:
    advice = "Check that every rank runs the same versions of nuvec, NumPy and ml_dtypes."
    return Cause("PeerLostError", f"{name(rank)} sent {problem}", advice, (rank,))


def out_of_memory(rank: int, name: Namer, doing: str) -> Cause:
    advice = "Free some memory there or use smaller arrays, then call init_backend() again."
    return Cause("PeerLostError", f"{name(rank)} ran out of memory {doing}", advice, (rank,))


def crashed(rank: int, name: Namer, problem: str) -> Cause:
    what = f"nuvec itself failed on {name(rank)}, with {problem}"
    advice = "That rank's log has the traceback; please report it. Call init_backend() again."
    return Cause("PeerLostError", what, advice, (rank,))


def struck(rank: int, name: Namer, how: str) -> Cause:
    advice = "Calling init_backend() here stands for starting it again."
    return Cause("PeerLostError", f"{name(rank)} was {how} by the test", advice, (rank,))


def no_route(problem: str) -> Cause:
    return Cause("NoRouteError", problem.rstrip("."), "The group is healthy.")


def no_message(senders: Sequence[int], name: Namer, seconds: float) -> Cause:
    what = f"no message has come from {list_ranks(senders, name)} in {seconds:g} s"
    advice = "The group is healthy, and a later receive will get it."
    return Cause("GroupTimeoutError", what, advice, tuple(senders))


def wrong_kind(sender: int, sent: str, rank: int, receive: str, expected: str | None) -> Cause:
    rescue = "recv_object" if sent == calls.OBJECT else "recv_array"
    return Cause(
        "MismatchError",
        f"the message from rank {sender} is not what was expected.\n"
        f"  rank {sender}: sent {sent[:200]}\n"
        f"  rank {rank}: {receive} of {expected or 'an array'}",
        f"The group is healthy, and the message is still there for {rescue}.",
    )


def mismatch(operation: str, sides: dict[int, str], advice: str = "") -> Cause:
    lines = "".join(f"\n  rank {rank}: {sides[rank]}" for rank in sorted(sides))
    advice = advice or "Every rank must make the same calls, in the same order."
    return Cause("MismatchError", f"the ranks disagree on {operation}.{lines}", advice)


def no_input(rank: int, operation: str, error: BaseException) -> Cause:
    what = f"rank {rank} could not prepare its array for {operation}: {summary(error)}"
    return Cause("MismatchError", what)


def overlap(rank: int, first: str, second: str) -> Cause:
    return Cause(
        "ConcurrencyError",
        f"on rank {rank}, one task called {second} while another was waiting for {first}",
        "Other ranks could pair them the other way round. Give each independent request a tag=.",
    )


def late(rank: int, operation: str, seconds: float, missing: Sequence[int], name: Namer) -> Cause:
    whom = f"for {list_ranks(missing, name)}" if missing else "although every rank had arrived"
    return Cause(
        "GroupTimeoutError",
        f"{operation} on rank {rank} waited {seconds:g} s {whom}",
        "See what they are doing, or allow more with timeout= or op_timeout.",
        tuple(missing),
    )


def aborted(rank: int, tag: str, why: str) -> Cause:
    what = f"rank {rank} gave up tag {tag}: {why}"
    return Cause("AbortedError", what, "The group is healthy; other tags go on.", (rank,))


def forgotten(rank: int, limit: int) -> Cause:
    return Cause(
        "MismatchError",
        f"rank {rank} has come to a tag whose abort it has had to forget, since it is over the "
        f"limit of {limit:,} aborts of blocks that it has yet to enter",
        "Have every rank enter every tagged block, and keep them in step with a collective now "
        "and then. Call init_backend() again.",
    )


def inherited(cause: Cause) -> Cause:
    return Cause(cause.error, cause.what, cause.advice + INHERITED, cause.ranks)


def is_inherited(cause: Cause) -> bool:
    return cause.advice.endswith(INHERITED)


def list_ranks(ranks: Sequence[int], name: Namer) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(map(name, ranks[:8])) + more


def summary(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return " ".join(text[:500].encode(errors="replace").decode().split())
