"""How much a rank may send that its peer has not asked for yet.

1. The messages that a peer has not received may add up to the window.
2. Past that, a send only announces itself. It goes on once the peer has received enough of the
   earlier ones (`Credit`), or has a receive waiting for this very one (`Pull`).
3. A message that is dropped or aborted gives its room back.
4. A send that has to wait for long behind unreceived messages is a *jam*. One is reported once, and
   the next only after half of the window has been free.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from nuvec.protocol.actions import Allow, Outbox
from nuvec.protocol.calls.requests import Request
from nuvec.protocol.relay import Relay
from nuvec.wire.notices import Credit

WINDOW = 64 << 20
# Credit goes back in batches. The window is that much wider, so that they never narrow it.
BATCH_BYTES = 256 << 10
BATCH_MESSAGES = 1024
_LEAST_CHARGE = 64


@dataclass(slots=True)
class _Account:
    """This rank's dealings with one peer."""

    used: int = 0  # of the window
    blocked: dict[int, Request] = field(default_factory=dict)  # by serial
    smallest: list[tuple[int, int]] = field(default_factory=list)  # their sizes and serials: a heap
    received: list[int] = field(default_factory=list)  # serials that the peer is yet to be told
    received_bytes: int = 0  # as they are charged
    received_size: int = 0
    is_jammed: bool = False


class Window:
    def __init__(self, outbox: Outbox, relay: Relay) -> None:
        self.unclaimed: dict[int, Request] = {}  # by serial: sends that take up room
        self._outbox, self._relay = outbox, relay
        self._accounts: dict[int, _Account] = defaultdict(_Account)

    def admit(self, send: Request) -> bool:
        """Whether a new send fits. If not, an `Allow` follows when it may go."""
        account = self._accounts[send.peer]
        if not send.size or _fits(account, send.size):
            self.charge(send)
            return True
        account.blocked[send.serial] = send
        heapq.heappush(account.smallest, (send.size, send.serial))
        return False

    def is_blocked(self, send: Request) -> bool:
        return send.serial in self._accounts[send.peer].blocked

    def take_jams(self, before: float) -> list[tuple[Request, int]]:
        """Per new jam, the send that has waited since `before`, and the room that is taken."""
        jams = []
        for account in self._accounts.values():
            if not (account.is_jammed and account.blocked) and account.used < WINDOW // 2:
                account.is_jammed = False
            send = next(iter(account.blocked.values()), None)
            # One that is larger than the window waits for its receive whatever came before.
            is_behind = send and (send.size <= WINDOW or account.used >= WINDOW // 2)
            if send and is_behind and send.started <= before and not account.is_jammed:
                account.is_jammed = True
                jams.append((send, account.used))
        return jams

    def uncredited(self) -> dict[int, tuple[list[int], int]]:
        """Per peer, the serials and the size of the messages that it does not know are received."""
        accounts = self._accounts.items()
        return {peer: (list(a.received), a.received_size) for peer, a in accounts if a.received}

    def on_pull(self, send: Request) -> None:
        account = self._accounts[send.peer]
        if account.blocked.pop(send.serial, None):
            self.charge(send)
            self._outbox.add(Allow(send))

    def release(self, send: Request) -> None:
        """A message has been received, or never will be. Follow with `refill`."""
        account = self._accounts[send.peer]
        account.blocked.pop(send.serial, None)
        if self.unclaimed.pop(send.serial, None):
            account.used -= max(send.size, _LEAST_CHARGE)

    def refill(self, peer: int) -> None:
        """Let blocked sends go while they fit, the smallest first, since a large one may never."""
        account = self._accounts[peer]
        if len(account.smallest) > 2 * len(account.blocked):
            account.smallest = sorted((send.size, send.serial) for send in account.blocked.values())
        while account.smallest and _fits(account, account.smallest[0][0]):
            if send := account.blocked.get(heapq.heappop(account.smallest)[1]):
                self.on_pull(send)

    def on_received(self, peer: int, serial: int, size: int) -> None:
        account = self._accounts[peer]
        account.received.append(serial)
        account.received_bytes += size if size > _LEAST_CHARGE else _LEAST_CHARGE
        account.received_size += size
        if account.received_bytes >= BATCH_BYTES or len(account.received) >= BATCH_MESSAGES:
            self._relay.tell(peer, Credit(self._relay.context, account.received))
            account.received, account.received_bytes, account.received_size = [], 0, 0

    def charge(self, send: Request) -> None:
        self.unclaimed[send.serial] = send
        self._accounts[send.peer].used += max(send.size, _LEAST_CHARGE)


def _fits(account: _Account, size: int) -> bool:
    return account.used + size <= WINDOW + BATCH_BYTES
