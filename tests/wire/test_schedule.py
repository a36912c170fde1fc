"""Choosing wires and sending again, with no socket: in both languages, on simulated cables."""

import ctypes
import os
import random
import shlex
import subprocess
from pathlib import Path

import pytest

from nuvec.engines.stream import wires as stream_wires
from nuvec.wire import pieces
from nuvec.wire.frames import ProtocolError
from nuvec.wire.schedule import Schedule
from scripts.simulation import mutants, wires
from scripts.simulation.wires import Cable, Link
from scripts.simulation.world import World

ROOT = Path(__file__).parents[2]
FRAME = 256 << 10


def rate_of(link, frames):
    started = link.world.now
    link.send(*[FRAME] * frames)
    link.world.run(started + 60, lambda: link.is_done)
    return frames * FRAME / (link.world.now - started)


def bytes_by_wire(link):
    return [link.ends[0].wires.report(wire).bytes_sent for wire in range(len(link.cables))]


@pytest.mark.parametrize("rates", [(8e6, 4e6), (5e5, 8e6), (2e6, 5e5, 8e6)], ids=str)
def test_the_rates_add(rates):
    with Link(World(0), [Cable(rate, 1e-4) for rate in rates]).running() as link:
        rate_of(link, 8)
        assert rate_of(link, 8) > 0.93 * sum(rates)


def test_the_shares_follow_a_rate_down_and_up_again():
    cables = [Cable(rate, 1e-4, buffer=FRAME) for rate in (4e6, 2e6)]
    with Link(World(0), cables).running() as link:
        for cables[0].rate in (4e6, 4e5, 4e6):
            total = cables[0].rate + cables[1].rate
            rate_of(link, int(1.5 * total / FRAME))
            assert rate_of(link, 6) > 0.88 * total


@pytest.mark.parametrize("near", [0, 1])
def test_small_calls_take_the_wire_with_the_least_delay_though_the_other_is_faster(near):
    cables = [Cable(1e8, 0.02)]
    cables.insert(near, Cable(1e7, 1e-4))
    with Link(World(0), cables).running() as link:
        rate_of(link, 8)
        for _ in range(20):
            link.world.run(link.world.now + 0.1)
            link.send(4096)
            link.world.run(link.world.now + 0.001)
            assert link.is_done


def test_no_more_than_the_window_is_sent_and_not_confirmed():
    schedule = Schedule(1)
    schedule.reset(0, True)
    while piece := schedule.choose(1 << 40, 0.0):
        schedule.commit(*piece, 0.0)
    assert schedule.assigned == pieces.WINDOW
    schedule.receipt(0, 5, 0, 0, 0.0)
    assert schedule.choose(1 << 40, 0.0) == (0, pieces.WINDOW, 5)


@pytest.mark.parametrize(("confirmed", "arrived"), [(11, 1), (10, 2), (0, (1 << 32) - 1)])
def test_a_receipt_for_what_was_never_sent_is_refused(confirmed, arrived):
    schedule = Schedule(1)
    schedule.reset(0, True)
    schedule.commit(0, 0, 10, 0.0)
    with pytest.raises(ProtocolError, match="more than was sent"):
        schedule.receipt(0, confirmed, arrived, 0, 0.0)


def test_any_header_is_taken_or_refused_with_a_protocol_error():
    rng, outcomes = random.Random(0), set()
    edges = [0, 0, 0, 0, 1, 5, pieces.MAX_PIECE + 1, pieces.WINDOW, (1 << 32) - 1]
    for _ in range(200):
        with Link(World(0), [Cable(1e6, 0)] * rng.randint(1, 2)).running() as link:
            link.send(100)
            end, buffer = link.ends[0], memoryview(bytearray(64))
            try:
                for _ in range(4):
                    position = rng.choice([*edges, pieces.PROBE, pieces.PROBE - 1])
                    header = pieces.HEADER.pack(position, *rng.choices(edges, k=4))
                    rng.choice(end.sockets).inbox += header + rng.randbytes(rng.choice([0, 1, 5]))
                    outcomes.add(bool(end.wires.receive_nowait(buffer)))
            except ProtocolError as error:
                outcomes.add(str(error))
    assert len(outcomes) == 5  # bytes, none, and each of the three refusals


@pytest.mark.parametrize("mutant", mutants.WIRE_MUTANTS)
def test_the_simulation_finds_a_fault_that_is_put_in(mutant):
    with mutant():
        assert wires.first_failure(range(40)) is not None


def test_the_schedule_in_c_makes_the_same_choices_under_faults(tmp_path, monkeypatch):
    library = tmp_path / "schedule.so"
    flags = ["-std=c11", "-shared", "-fPIC", "-ffp-contract=off", f"-I{ROOT}/src/native"]
    source = ROOT / "tests/native/schedule_check.c"
    subprocess.run(
        [*shlex.split(os.environ.get("CC", "cc")), *flags, source, "-o", library], check=True
    )
    c, time, size = ctypes.CDLL(str(library)), ctypes.c_double, ctypes.c_uint64
    c.new_schedule.restype, c.nv_schedule_receipt.restype = ctypes.c_void_p, ctypes.c_bool

    class Span(ctypes.Structure):
        _fields_ = (("position", size), ("length", size))

    class Both(Schedule):
        def __init__(self, count):
            super().__init__(count)
            self.twin = ctypes.c_void_p(c.new_schedule(count))

        def reset(self, wire, is_open):
            super().reset(wire, is_open)
            c.nv_schedule_reset(self.twin, wire, is_open)

        def choose(self, end, now):
            piece, span = super().choose(end, now), Span()
            wire = c.nv_schedule_choose(self.twin, size(end), time(now), ctypes.byref(span))
            assert piece == (None if wire < 0 else (wire, span.position, span.length))
            return piece

        def commit(self, wire, position, length, now):
            super().commit(wire, position, length, now)
            c.nv_schedule_commit(self.twin, wire, Span(position, length), time(now))

        def receipt(self, wire, confirmed, arrived, arrived_at, now):
            super().receipt(wire, confirmed, arrived, arrived_at, now)
            header = pieces.HEADER.pack(0, confirmed, arrived_at, arrived, 0)
            assert c.nv_schedule_receipt(self.twin, wire, header, time(now))

        def tick(self, now):
            super().tick(now)
            c.nv_schedule_tick(self.twin, time(now))

    monkeypatch.setattr(stream_wires, "Schedule", Both)
    assert wires.first_failure(range(int(os.environ.get("SEEDS", 12)))) is None
