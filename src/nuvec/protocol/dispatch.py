"""Handing each notice for a communicator to the part that it concerns."""

from nuvec.protocol.calls.requests import ALL
from nuvec.protocol.communicator import Communicator
from nuvec.wire import notices


def dispatch(group: Communicator, rank: int, notice: notices.Notice, now: float) -> None:
    """`rank` is the sender, numbered as in the group. Raises `ProtocolError`."""
    match notice:
        case notices.Relayed():
            if inner := group.relay.on_relayed(notice):
                dispatch(group, notice.origin, inner, now)
        case notices.Failed():
            group.fail(notice.cause, now, notice.position, announce=False)
        case _ if not group.life.is_listening:
            pass
        case notices.Aborted():
            group.tagging.on_vote(rank, notice)
        case notices.Released():
            group.tagging.on_released(rank, notice.tag)
        case notices.Trim():
            group.trimmer.on_trim(notice)
        case notices.Trimmed():
            group.trimmer.on_trimmed(rank, notice.epoch)
        case notices.Overdue():
            group.absences.on_overdue(rank, now)
        case notices.Counts() | notices.Left() | notices.Drained():
            group.absences.on_goodbye(rank, notice)
        case notices.Credit():
            group.requests.on_credit(rank, notice.serials)
        case notices.Query():
            answer = _has_arrived(group, notice)
            group.relay.tell_all(notices.Answer(group.context, rank, notice.serial, answer))
        case notices.Answer() if notice.asker == group.rank:
            group.requests.deadlines.on_answer(notice.serial, rank, notice.arrived, now)
            group.absences.roll_call.on_answer(rank, notice.serial)


def _has_arrived(group: Communicator, query: notices.Query) -> bool:
    late = sum(each.peer == ALL and each.topic.startswith(query.tag) for each in group.late)
    return group.trimmer.has_made(query.tag, query.base, query.position + late)
