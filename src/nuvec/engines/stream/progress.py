"""How far one operation has come through its moves. `src/native/core/op.c` is the same in C."""

from collections import deque
from typing import Any

import numpy as np

from nuvec.arrays.dtypes import WIDTHS
from nuvec.config import thresholds
from nuvec.engines import kernels
from nuvec.engines.base import UNLIMITED
from nuvec.engines.program import Program
from nuvec.plans.moves import INPUT, NOTE, NOTHING, OUTPUT, SCRATCH, TRANSFERS, WHOLE, Action, At
from nuvec.wire.frames import GRAIN, MAX_PAYLOAD, Header, Kind, ProtocolError

_EMPTY = memoryview(bytearray())


def _flat(buffer: Any) -> memoryview:
    # Through NumPy, because bfloat16 has no buffer format.
    return _EMPTY if buffer is None else np.frombuffer(buffer, np.uint8).data


def _allocate(length: int) -> memoryview:
    return np.empty(length, np.uint8).data if length else _EMPTY


class Progress:
    def __init__(self, program: Program, note: bytes, eager_limit: int) -> None:
        count = len(program.moves)
        self.program = program
        self.eager_limit = eager_limit
        self.buffers = [_EMPTY] * program.buffers
        self.buffers[NOTE] = memoryview(note)
        self.buffers[SCRATCH] = _allocate(program.scratch)
        self.supplied = False
        self.size = 0  # of the input
        self.unfinished = count
        # By link, how many moves are not fully framed. `unsent` has no entry for a count of 0.
        self.expected = {link: len(moves) for link, moves in program.receives.items()}
        self.unsent = {link: len(moves) for link, moves in program.sends.items()}
        self.peer_serial = 0
        self.peer_serials: dict[int, int] = {}  # link → the serial of the frames taken from it
        self.bytes_sent: dict[int, int] = {}  # by link; absent until the first frame
        self._lengths = [move.length for move in program.moves]
        self._framed = [0] * count  # bytes of the frames made, or accepted
        self._all_framed = [False] * count
        self._moved = [0] * count  # bytes written, or in their place
        self._finished = [False] * count
        self._early: dict[int, deque[memoryview]] = {}  # accepted, but not yet their turn
        self._transfers = count - len(program.locals)
        self._next_local = 0
        self._in_output = -1  # the SIZED buffer that had its expected length, and is OUTPUT

    def set_buffers(self, source: Any, target: Any, supplied: bool) -> None:
        given = self.buffers[INPUT] = _flat(source)
        self.buffers[OUTPUT] = given if target is source else _flat(target)
        if self._in_output >= 0:
            self.buffers[self._in_output] = self.buffers[OUTPUT]
        self.supplied, self.size = supplied, len(given)

    def next_frame(self, link: int, in_order: bool) -> tuple[int, int, memoryview] | None:
        """The move, its length and the payload of a frame that can go out on `link` now."""
        if not self.supplied:
            return None
        moves = self.program.sends[link]
        # The latest first: it forwards what has just arrived, while that is still in cache.
        for index in moves if in_order else reversed(moves):
            if self._all_framed[index]:
                continue
            frame = self._cut_frame(link, index)
            if frame or in_order:
                return frame
        return None

    def may_overwrite(self, index: int) -> bool:
        """Whether it may write over what a move has sent, while the peer may still lack that.

        A receive that follows no move can only be safe because its sender has had those bytes.
        """
        if not self.supplied:
            return False
        sent = self._view(self.program.moves[index].source, 0, self._framed[index])
        for other, move in enumerate(self.program.moves):
            is_free = move.action is Action.RECEIVE and move.follows == NOTHING
            left = self._lengths[other] - self._moved[other]
            if move.action is Action.SEND or is_free or left <= 0:
                continue
            if np.may_share_memory(sent, self._view(move.target, self._moved[other], left)):
                return True
        return False

    def next_header(self, link: int) -> Header:
        """The header that the next bytes from `link` would have, if they came in frames."""
        label = len(self.program.receives[link]) - self.expected[link]
        index = self.program.receives[link][label]
        total = self._lengths[index]
        length = min(total - self._framed[index], MAX_PAYLOAD)
        return Header(b"", total, 0, label, length, 0, Kind.DATA, 0)

    def accept(self, link: int, header: Header) -> int:
        """Check a frame against the plan, and return its move."""
        label, total, length = header.label, header.total, header.length
        moves = self.program.receives[link]
        if label >= len(moves) or self._all_framed[moves[label]]:
            raise ProtocolError("a frame for no move of the plan")
        index = moves[label]
        move = self.program.moves[index]
        if self._lengths[index] == WHOLE:
            self._size_target(index, total)
        framed = self._framed[index] + length
        if total != self._lengths[index] or framed > total:
            raise ProtocolError("a frame that does not fit its move")
        if move.operand and length % self.program.itemsize:
            raise ProtocolError("a frame that splits an element")
        self.peer_serial = self.peer_serials[link] = header.serial
        self._framed[index] = framed
        if framed == total:
            self._all_framed[index] = True
            self.expected[link] -= 1
        return index

    def deliver(self, index: int, data: memoryview) -> None:
        """Put accepted bytes in their place, or keep them until it is their turn."""
        if self._is_turn(index, len(data)):
            self._write(index, data)
        else:
            self._early.setdefault(index, deque()).append(memoryview(bytes(data)))

    def deliver_later(self, index: int, data: bytes) -> None:
        self._early.setdefault(index, deque()).append(memoryview(data))

    def destination(self, index: int, length: int) -> memoryview | None:
        """Where the next `length` accepted bytes may be received directly, if anywhere."""
        move = self.program.moves[index]
        if move.operand or not self._is_turn(index, length):
            return None
        return self._view(move.target, self._moved[index], length)

    def advance(self, index: int, length: int) -> None:
        self._moved[index] += length
        if self._moved[index] == self._lengths[index] and not self._finished[index]:
            self._finished[index] = True
            self.unfinished -= 1
            if self.program.moves[index].action is not Action.LOCAL:
                self._transfers -= 1

    def work(self) -> bool:
        """Do a frame's worth of what needs no link. Returns whether there was any."""
        worked, budget = False, MAX_PAYLOAD
        while self.supplied and budget > 0:
            done = self._write_early() if self._early else None
            if done is None and self._next_local < len(self.program.locals):
                done = self._run_local()
            if done is None:
                break
            worked, budget = True, budget - done
        return worked

    def _reach(self, index: int) -> int:
        """How many bytes in all a move may have moved by now; -1 if it may not even start."""
        move = self.program.moves[index]
        if move.follows == TRANSFERS:
            return -1 if self._transfers else UNLIMITED
        if move.follows == NOTHING or self._finished[move.follows]:
            return UNLIMITED
        return self._moved[move.follows] + move.lead or -1

    def _is_turn(self, index: int, length: int) -> bool:
        in_reach = self._moved[index] + length <= self._reach(index)
        return self.supplied and in_reach and index not in self._early

    def _cut_frame(self, link: int, index: int) -> tuple[int, int, memoryview] | None:
        reach = self._reach(index)
        if reach < 0:
            return None
        source = self.program.moves[index].source
        assert source is not None
        if self._lengths[index] == WHOLE:
            self._lengths[index] = len(self.buffers[source.buffer])
        total, start = self._lengths[index], self._framed[index]
        length = min(total, reach, start + MAX_PAYLOAD) - start
        if link not in self.peer_serials:
            length = min(length, self.eager_limit - self.bytes_sent.get(link, 0))
        if start + length < total:
            length -= length % GRAIN
            must_ask = self.eager_limit == 0 and link not in self.bytes_sent
            if length < thresholds.FORWARD_BYTES and not must_ask:
                return None
        self.bytes_sent[link] = self.bytes_sent.get(link, 0) + length
        self._framed[index] += length
        if start + length == total:
            self._all_framed[index] = True
            self.unsent[link] -= 1
            if not self.unsent[link]:
                del self.unsent[link]
        return index, total, self._view(source, start, length)

    def _write_early(self) -> int | None:
        for index, pieces in self._early.items():
            piece, room = pieces[0], self._reach(index) - self._moved[index]
            if room >= len(piece):
                pieces.popleft()
                if not pieces:
                    del self._early[index]
            elif room >= GRAIN:
                room -= room % GRAIN
                piece, pieces[0] = piece[:room], piece[room:]
            else:
                continue
            self._write(index, piece)
            return len(piece)
        return None

    def _run_local(self) -> int | None:
        index = self.program.locals[self._next_local]
        move, reach = self.program.moves[index], self._reach(index)
        assert move.source is not None
        if reach < 0:
            return None
        if self._lengths[index] == WHOLE:
            self._size_target(index, len(self.buffers[move.source.buffer]))
        (before, after), moved = WIDTHS[move.conversion], self._moved[index]
        length = min(self._lengths[index] - moved, MAX_PAYLOAD)
        if (room := reach // before * after - moved) < length:
            length = room - room % GRAIN
            if length <= 0:
                return None
        data = self._view(move.source, moved // after * before, length // after * before)
        if move.conversion:
            target = self._view(move.target, moved, length)
            kernels.convert(move.conversion, target, data, move.weights.divisor)
            self.advance(index, length)
        else:
            self._write(index, data)
        self._next_local += self._finished[index]
        return length

    def _size_target(self, index: int, length: int) -> None:
        move = self.program.moves[index]
        assert move.target is not None
        if length == move.expected:
            self._in_output = move.target.buffer
            self.buffers[move.target.buffer] = self.buffers[OUTPUT]
        else:
            self.buffers[move.target.buffer] = _allocate(length)
        self._lengths[index] = length

    def _write(self, index: int, data: memoryview) -> None:
        if length := len(data):
            program, start = self.program, self._moved[index]
            move = program.moves[index]
            target = self._view(move.target, start, length)
            if move.operand:
                operand = self._view(move.operand, start, length)
                kernels.reduce(
                    program.reduction, program.element, target, operand, data, move.weights
                )
            else:
                target[:] = data
        self.advance(index, length)

    def _view(self, at: At | None, start: int, length: int) -> memoryview:
        assert at is not None
        return self.buffers[at.buffer][at.offset + start : at.offset + start + length]
