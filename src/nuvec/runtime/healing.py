"""What ties a session to a job that heals."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from nuvec.forming.member import Member
from nuvec.net import service


class Healing(msgspec.Struct):
    member: Member
    epoch: int
    # For the caller's loop; gives the next group. Whoever makes the group sets it.
    form_again: Callable[[], Awaitable[Any]] | None = None
    has_ended: bool = False  # the member knows that the group has. Owned by the service loop.
    is_replaced: bool = False  # the member has been asked for the next. Owned by the same.

    def on_closed(self) -> None:
        """The program is done with the group, and perhaps with the job."""
        service.call_soon(lambda: None if self.is_replaced else self.member.linger())

    def fall_silent(self) -> None:
        service.call_soon(self.member.fall_silent)

    def halt(self) -> None:
        service.call_soon(self.member.close)
