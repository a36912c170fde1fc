"""Runs plans on the stream engine's core, over lists of bytes that arrive in random pieces."""

import random

from nuvec.arrays.dtypes import Reduction
from nuvec.config import thresholds
from nuvec.engines.base import Settings
from nuvec.engines.program import bind
from nuvec.engines.stream.channel import Channel
from nuvec.engines.stream.executor import Executor

TOPIC = bytes(16)


class Simulation:
    def __init__(self, size, seed=0):
        self.size = size
        self.random = random.Random(seed)
        self.executors = [Executor(Settings(rank, size, timeout=1)) for rank in range(size)]
        self.channels = {
            (rank, peer): Channel(peer, executor.scheduler, executor.topics, None, None)
            for rank, executor in enumerate(self.executors)
            for peer in range(size)
            if rank != peer
        }
        self.in_transit = {pair: bytearray() for pair in self.channels}
        self.sent = dict.fromkeys(self.channels, 0)

    def start(
        self,
        rank,
        plan,
        source,
        target,
        *,
        call=b"call",
        note=b"",
        element=0,
        reduction=Reduction.SUM,
    ):
        program = bind(plan, range(self.size), reduction, element)
        return self.executors[rank].enqueue(
            program, 0, TOPIC, call, note, thresholds.EAGER_BYTES, (source, target)
        )

    def run(self):
        """Until nothing can move."""
        while moves := self._possible_moves():
            move, pair = self.random.choice(moves)
            move(*pair)

    def _possible_moves(self):
        writes = [
            (self._write, pair) for pair, channel in self.channels.items() if channel.has_output
        ]
        return writes + [(self._read, pair) for pair, data in self.in_transit.items() if data]

    def _write(self, rank, peer):
        data = b"".join(self.channels[rank, peer].next_batch())
        self.in_transit[rank, peer] += data
        self.sent[rank, peer] += len(data)
        self.channels[rank, peer].written()
        self.executors[rank].pump()

    def _read(self, sender, rank):
        channel, data = self.channels[rank, sender], self.in_transit[sender, rank]
        destination = channel.destination()
        place = destination or channel.space()
        count = min(len(place), len(data), self.random.choice([7, 1001, 1 << 20, 1 << 20]))
        place[:count] = data[:count]
        del data[:count]
        (channel.received_in_place if destination else channel.staged)(count)
        self.executors[rank].pump()
