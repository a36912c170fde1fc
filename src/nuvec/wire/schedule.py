"""Which wire takes each piece of a link's stream, and what has to go again. No I/O, and no clock.

1. A piece goes on the wire that will deliver it first: when that is clear, or after its delay, plus
   the piece at its rate. Pieces are cut to take equally long on each.
2. Receipts say when pieces arrived on the peer's clock, and forecasts are on that clock too. So a
   receipt that was held up, as behind the peer's own data, misleads no one.
3. A piece goes again if its connection ends, if its wire's receipts stop, or if another wire would
   deliver it much sooner. The peer drops what it has already.
4. Every wire is probed at each tick. One that a busy link passes over gets bytes with its probe, so
   that it is noticed if it has become faster.
5. A wire may take a burst far faster than it can go on. So a rate rises quickly only on pieces that
   had to queue, and a new or stalled connection earns what it may have in flight by delivering.

`src/native/transport/schedule.c` is the same in C.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from nuvec.wire.frames import ProtocolError
from nuvec.wire.pieces import MAX_PIECE, MAX_PROBE, PROBE, WINDOW

MAX_FLIGHTS = 256
LEAST_PIECE, LARGE_PIECE = 4 << 10, 256 << 10
PIECE_SECONDS = 0.002  # which is about how far apart the wires finish
SMALL = 16 << 10  # the time that fewer bytes take shows a wire's delay, and not its rate
FIRST_RATE, LEAST_RATE = 32e6, 1e3  # bytes a second
MEMORY_SECONDS = 0.1  # a rate is the mean over about this much busy time
DOUBT_SECONDS = 0.4  # and over this much, for what may have been a burst
FIRST_CREDIT = 64 << 10
HORIZON_SECONDS = 0.1  # no wire is given more work than this
MARGIN_SECONDS = 0.02  # "much sooner"
PATIENCE_SECONDS = 0.4  # for a receipt, which may wait for the peer's next tick
TICKS_PER_RENEWAL = 5  # a delay is the least over so many ticks, so it can rise too

_WRAP = 1 << 32


@dataclass(slots=True)
class Flight:
    """A piece for which no receipt has come."""

    position: int
    length: int
    number: int
    sent_at: float
    due: float = 0.0
    repeated: bool = False  # it has been given up, and goes on another wire too


@dataclass(slots=True)
class Path:
    """What the sender knows of one connection of a wire."""

    is_open: bool = False
    rate: float = FIRST_RATE
    wants_probe: bool = False
    stalled: bool = False
    has_rate: bool = False
    used: bool = False  # since the last tick
    is_passed_over: bool = False
    flights: deque[Flight] = field(default_factory=deque)
    numbered: int = 0
    receipted: int = 0
    bytes_given: int = 0
    bytes_arrived: int = 0
    measured_for: float = 0.0
    lag: float = math.inf  # the delay one way, plus the difference between the clocks
    round_trip: float = math.inf
    recent_lag: float = math.inf  # these two are the least since the last renewal
    recent_round_trip: float = math.inf
    was_idle: bool = False  # for one of those samples
    arrived_at: float = 0.0  # this and the next are on the peer's clock
    clear_at: float = 0.0
    moved_at: float = 0.0

    @property
    def is_trusted(self) -> bool:
        return self.is_open and not self.stalled and self.lag < math.inf

    @property
    def has_credit(self) -> bool:
        return self.bytes_given - self.bytes_arrived < FIRST_CREDIT + self.bytes_arrived // 2

    def free_at(self, now: float) -> float:
        """When the first byte of a piece that is sent now would arrive."""
        return max(self.clear_at, now + self.lag)

    def forecast(self, flights: Iterable[Flight]) -> None:
        due, lag, rate = self.clear_at, self.lag, self.rate
        for flight in flights:  # This runs for every receipt, so it makes no calls.
            start = flight.sent_at + lag
            flight.due = due = (start if start > due else due) + flight.length / rate
        self.clear_at = due

    def take_receipt(self, arrived_at: float, now: float) -> None:
        """The pieces up to `receipted` have arrived."""
        flights = []
        while self.flights and self.flights[0].number <= self.receipted:
            flights.append(self.flights.popleft())
            self.bytes_arrived += flights[-1].length
        if flights and flights[-1].number == self.receipted:
            self._measure(flights, arrived_at, now)
        if self.stalled:
            self.bytes_given, self.bytes_arrived = self.bytes_given - self.bytes_arrived, 0
        self.arrived_at, self.moved_at, self.stalled = arrived_at, now, False

    def renew(self) -> None:
        if self.was_idle:
            self.lag, self.round_trip = self.recent_lag, self.recent_round_trip
        self.recent_lag = self.recent_round_trip = math.inf
        self.was_idle = False

    def _measure(self, flights: list[Flight], arrived_at: float, now: float) -> None:
        last = flights[-1]
        lag, round_trip = arrived_at - last.sent_at, now - last.sent_at
        self.wants_probe |= self.lag == math.inf  # The first may have waited for the peer to start.
        self.lag, self.recent_lag = min(self.lag, lag), min(self.recent_lag, lag)
        self.round_trip = min(self.round_trip, round_trip)
        self.recent_round_trip = min(self.recent_round_trip, round_trip)

        # Only the last run of pieces counts, in which the wire always had something to carry.
        size, started, cleared = 0, 0.0, self.arrived_at
        for flight in flights:
            start = max(cleared, flight.sent_at + self.lag)
            if flight is flights[0] or start > cleared + PIECE_SECONDS:
                size, started = 0, start
            self.was_idle |= flight is last and start > cleared and flight.length < SMALL
            cleared = start + flight.length / self.rate
            size += flight.length
        busy = max(arrived_at - started, 0)
        if self.stalled:
            self.measured_for = 0
        elif size >= (SMALL if busy < MARGIN_SECONDS else LEAST_PIECE):
            weight = self.measured_for
            if size > self.rate * busy:
                was_queued = lag - self.lag > PIECE_SECONDS
                weight = weight + PIECE_SECONDS if was_queued else DOUBT_SECONDS
            self.rate = max((self.rate * weight + size) / (weight + busy), LEAST_RATE)
            self.measured_for, self.has_rate = min(self.measured_for + busy, MEMORY_SECONDS), True


class Schedule:
    def __init__(self, wires: int) -> None:
        self.paths = [Path() for _ in range(wires)]
        self.assigned = 0  # how much of the stream has been given to some wire
        self.confirmed = 0
        self.repeats: list[tuple[int, int]] = []  # a heap of starts and ends
        self._is_alone = wires == 1
        self._ticks = self._assigned_at_tick = 0

    def reset(self, wire: int, is_open: bool) -> None:
        """The wire has a new connection, or none. What its last had not delivered goes again."""
        old = self.paths[wire]
        if self._is_alone:
            self.repeats = [(self.confirmed, self.assigned)] * (self.confirmed < self.assigned)
        else:
            for flight in filter(self._is_owed, old.flights):
                self._repeat(flight)
        self.paths[wire] = Path(is_open, old.rate, wants_probe=is_open)

    def choose(self, end: int, now: float) -> tuple[int, int, int] | None:
        """The wire, position and length of the next piece of a stream that is `end` long so far."""
        repeats = self.repeats
        while repeats and repeats[0][1] <= self.confirmed:
            heapq.heappop(repeats)
        if repeats:
            position, end = max(repeats[0][0], self.confirmed), repeats[0][1]
        else:
            position, end = self.assigned, min(end, self.confirmed + WINDOW)
        length = min(end - position, MAX_PIECE)
        if length <= 0:
            return None
        if self._is_alone:
            return (0, position, length) if self.paths[0].is_open else None
        wire, length = self._earliest(length, now)
        if wire < 0:
            return None
        path = self.paths[wire]
        is_booked = path.is_trusted and path.clear_at > now + path.lag + HORIZON_SECONDS
        is_full = len(path.flights) >= (1 if is_booked or not path.has_credit else MAX_FLIGHTS)
        return None if is_full else (wire, position, length)

    def probe(self, wire: int) -> int | None:
        """The length of the probe that is due on a wire, if one is."""
        path = self.paths[wire]
        if not path.wants_probe or len(path.flights) == MAX_FLIGHTS:
            return None
        return MAX_PROBE if path.is_passed_over else 0

    def commit(self, wire: int, position: int, length: int, now: float) -> None:
        """What `choose` or `probe` has just given is being sent."""
        path = self.paths[wire]
        path.numbered += 1
        if position == PROBE:
            path.wants_probe = path.is_passed_over = False
        else:
            path.used = True
            if not self.repeats:
                self.assigned = position + length
            elif (end := heapq.heappop(self.repeats)[1]) > position + length:
                heapq.heappush(self.repeats, (position + length, end))
            # A wire with no rival is only measured, which needs no record of every piece.
            if self._is_alone and (length < SMALL or len(path.flights) == MAX_FLIGHTS):
                return
        path.bytes_given += length
        path.flights.append(Flight(position, length, path.numbered, now))
        if path.lag < math.inf:
            path.forecast([path.flights[-1]])

    def receipt(self, wire: int, confirmed: int, arrived: int, arrived_at: int, now: float) -> None:
        """Take what a header from the peer says. Raises `ProtocolError`."""
        path = self.paths[wire]
        receipted = path.receipted + (arrived - path.receipted) % _WRAP
        if confirmed > self.assigned or (path.is_open and receipted > path.numbered):
            raise ProtocolError("a receipt for more than was sent")
        if confirmed > self.confirmed:
            self.confirmed = confirmed
        if receipted == path.receipted or not path.is_open:
            return
        path.receipted = receipted
        if path.flights:
            path.take_receipt(arrived_at / 1e6, now)
        if not self._is_alone:
            path.clear_at = path.arrived_at
            path.forecast(path.flights)
            self._review(now)

    def tick(self, now: float) -> None:
        self._ticks += 1
        renews = self._ticks % TICKS_PER_RENEWAL == 0
        is_busy = self.assigned - self._assigned_at_tick >= 4 * LARGE_PIECE
        self._assigned_at_tick = self.assigned
        for path in self.paths:
            if not path.is_open:
                continue
            patience = PATIENCE_SECONDS + (2 * path.round_trip if path.lag < math.inf else 0)
            if path.flights and now > max(path.moved_at, path.flights[0].sent_at) + patience:
                path.stalled = True
            path.wants_probe |= renews or not self._is_alone
            path.is_passed_over = is_busy and not (path.used or path.flights)
            path.used = False
            if renews:
                path.renew()
        self._review(now)

    def gave_up(self, wire: int) -> bool:
        """Whether the last piece that a wire was given is going on another too."""
        flights = self.paths[wire].flights
        return not self._is_alone and not (flights and self._is_owed(flights[-1]))

    def _earliest(self, wanted: int, now: float) -> tuple[int, int]:
        seconds = 0.0  # A small piece is never cut, so it need not know.
        if wanted >= LEAST_PIECE + LEAST_PIECE // 4:
            top_rate = max((p.rate for p in self.paths if p.is_trusted), default=LEAST_RATE)
            seconds = min(PIECE_SECONDS, LARGE_PIECE / top_rate)
        best, best_due = None, math.inf
        for wire, path in enumerate(self.paths):
            if not path.is_trusted or now + path.lag >= best_due:
                continue
            length = max(int(path.rate * seconds), LEAST_PIECE)
            if wanted < length + LEAST_PIECE // 4:
                length = wanted
            due = path.free_at(now) + length / path.rate
            if not path.has_credit:
                due += MARGIN_SECONDS
            if due < best_due:
                best, best_due = (wire, length), due
        if best:
            return best
        others = [(path.stalled, wire) for wire, path in enumerate(self.paths) if path.is_open]
        return min(others, default=(True, -1))[1], min(wanted, SMALL)

    def _is_owed(self, flight: Flight) -> bool:
        is_confirmed = flight.position + flight.length <= self.confirmed
        return not (flight.repeated or flight.position == PROBE or is_confirmed)

    def _repeat(self, flight: Flight) -> None:
        flight.repeated = True
        heapq.heappush(self.repeats, (flight.position, flight.position + flight.length))

    def _review(self, now: float) -> None:
        """Give up the pieces that another wire would deliver much sooner."""
        for path in self.paths:
            if not (path.flights and (path.stalled or path.lag < math.inf)):
                continue
            others = [other for other in self.paths if other is not path and other.is_trusted]
            if not others:
                continue
            best = min(others, key=lambda other: other.free_at(now))
            instead = best.free_at(now) + MARGIN_SECONDS
            if path.clear_at <= instead and not path.stalled:
                continue
            for flight in path.flights:
                sooner = instead + flight.length / best.rate
                if (path.stalled or flight.due > sooner) and self._is_owed(flight):
                    self._repeat(flight)
                    instead = sooner
