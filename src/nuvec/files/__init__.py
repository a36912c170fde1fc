"""Sending a file or a folder, such as a model's weights, from one rank to all the others."""

import inspect
import os
from functools import partial
from pathlib import Path

from nuvec.api import backends
from nuvec.api.group import Group
from nuvec.api.internal import Call, Refusal, Started, integer, is_view, starts_call, tagged_like
from nuvec.errors import NuvecError
from nuvec.files import peers
from nuvec.files.background import Background, Progress
from nuvec.files.errors import FileError
from nuvec.files.transfer import Result, transfer

__all__ = ["FileError", "Result", "broadcast"]


@starts_call
def broadcast(
    path: str | bytes | os.PathLike[str] | os.PathLike[bytes],
    root: int = 0,
    *,
    group: Group | None = None,
    progress: Progress | None = None,
) -> Started[Result]:
    """Make each rank's `path`, a file or a folder, a copy of the root's. It ends once all have it.

    What a rank already has is skipped, and nothing is removed. Whatever is in the way on one rank,
    such as a file where the root has a folder, is found before anything changes on any.

    Broadcasts pair in the order of their calls; on a view, in order with that view's collectives.
    In a service's handler or step it carries that one's tag, as a layer does.

    `progress(done, total)` is called by the task or thread that waits. `total` is the bytes of all
    the root's files, and `done` is those that are no longer to be sent.

    The await raises `FileError` on every rank if one cannot read or write, `MismatchError` if they
    name different roots, and otherwise as a collective does. A cancel ends it on the other ranks
    too, with `AbortedError`. After any of these, another call resumes it.
    """
    try:
        ranks = backends.resolve(group)
    except NuvecError as error:
        return Call(Refusal(error))
    if (request := backends.request_view.get()) and not is_view(ranks):
        ranks = tagged_like(request, ranks)
    try:
        where, sender = _checked_path(path), _checked_root(root, ranks)
        _check_progress(progress)
    except (TypeError, ValueError):
        peers.introduce(ranks, None).close()  # Or ranks that go ahead would wait for this one.
        raise
    work = partial(transfer, ranks, where, sender)
    return Call(Background(peers.introduce(ranks, sender), work, progress))


def _checked_path(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> bytes:
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise ValueError(f"path={text!r} cannot name a file or a folder")
    return os.fsencode(Path(text).absolute())


def _checked_root(root: int, group: Group) -> int:
    checked = integer("root", root)
    if not 0 <= checked < group.size:
        raise ValueError(f"root={checked} is no rank of this group, which has {group.size}")
    return checked


def _check_progress(progress: object) -> None:
    if progress is not None and (not callable(progress) or inspect.iscoroutinefunction(progress)):
        raise TypeError(f"progress must be a plain function of (done, total), not {progress!r}")
