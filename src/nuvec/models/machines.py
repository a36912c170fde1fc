"""Measuring a rank's memory, speed and links."""

import contextlib
import gc
import math
import os
import socket
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np
import psutil

from nuvec.files.peers import Peers
from nuvec.files.places import machine
from nuvec.models.placement import Machine
from nuvec.models.sizes import Probe
from nuvec.models.steps import together

_USABLE = 0.9  # of the free memory. The rest is for what a step computes.
_SPEED_ROUNDS, _ROUND_SECONDS = 5, 0.025  # A round is long enough to feel a busy machine.
_DELAY_ROUNDS = 9
_SAME_SPEED, _SAME_DELAY = 1.4, 2.0  # Measurements this close to the last count as unchanged.
_CONTROL_GROUPS = [  # versions 2 and 1
    ("0::/", "sys/fs/cgroup", "memory.max", "anon"),
    (":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
]


def bytes_in_variable(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise ValueError(f"{name}={text!r} must be a number of gigabytes")


def measure(peers: Peers, probe: Probe) -> list[Machine]:
    """Every rank's. Ranks on one machine take turns at being timed, or luck would rank them."""
    found: list[Machine] = together(peers, _memory, Machine)
    if len(found) == 1:
        return found
    turns = [[each.name for each in found[:r]].count(found[r].name) for r in range(len(found))]
    delays = together(peers, partial(float, _delay(peers, probe)), float)
    for turn in range(max(turns) + 1):
        timing = partial(_speed, *probe) if turns[peers.view.rank] == turn else None
        for rank, speed in enumerate(together(peers, timing, float)):
            if speed:
                found[rank] = msgspec.structs.replace(found[rank], speed=speed, delay=delays[rank])
    mx.clear_cache()
    return found


def _memory() -> Machine:
    if mx.get_active_memory() > 1 << 20:
        gc.collect()  # A model that was loaded before may be waiting for this.
    mx.clear_cache()
    # Linux gives a name for each boot. Two Macs may have one name, but not one time of boot.
    name = f"{machine()} {psutil.boot_time() if sys.platform == 'darwin' else ''}"
    free = psutil.virtual_memory().available
    if (in_container := free_in_container()) < free:
        name, free = f"{name} {socket.gethostname()}", int(in_container)
    working_set = mx.device_info().get("max_recommended_working_set_size", math.inf)
    memory = int(_USABLE * min(free, working_set - mx.get_active_memory()))
    limit = bytes_in_variable("NUVEC_MODELS_MEMORY_GB")
    return Machine(name, memory, None if limit is None else int(limit), speed=1, delay=0)


def _delay(peers: Peers, probe: Probe) -> float:
    """As in a layer: a state is computed, and summed over the ranks."""
    times = []
    for _ in range(_DELAY_ROUNDS):
        start = time.perf_counter()
        state = np.array((mx.zeros(probe.width, probe.dtype) + 1).view(mx.uint16))
        peers.wait(peers.view.all_sum(state, timeout=math.inf))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def steadied(now: list[Machine], before: list[Machine]) -> list[Machine]:
    """What was measured `before`, wherever that still holds, so that noise moves no tensor."""
    if len(now) != len(before):
        return now
    pairs = list(zip(now, before, strict=True))
    changes = [new.speed / old.speed for new, old in pairs]
    has_speeds = max(changes) <= _SAME_SPEED * min(changes)
    # The choice of a split depends on how much could be multiplied in the time of a sum.
    change = max(m.delay for m in now) / max(m.delay for m in before) * statistics.mean(changes)
    has_delays = 1 / _SAME_DELAY <= change <= _SAME_DELAY
    scale = 1 if has_delays else statistics.mean(changes)
    return [
        msgspec.structs.replace(
            new,
            memory=old.memory if 0.85 <= old.memory / max(new.memory, 1) <= 1.05 else new.memory,
            speed=old.speed * scale if has_speeds else new.speed,
            delay=old.delay if has_speeds and has_delays else new.delay,
        )
        for new, old in pairs
    ]


def _speed(width: int, probe_bytes: int, dtype: Any, bits: int | None) -> float:
    width = max(64, width - width % 64)
    rows = max(64, probe_bytes * 8 // (width * (bits or 8 * dtype.size)))
    x = mx.ones((1, width), dtype)
    if bits:
        scales = mx.ones((rows, width // 64), dtype)
        arrays = [mx.ones((rows, width * bits // 32), mx.uint32), scales, scales + 1]
    else:
        arrays = [mx.ones((rows, width), dtype)]
    mx.eval(x, arrays)
    rates = []
    for _ in range(_SPEED_ROUNDS):
        start, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _ROUND_SECONDS or not count:
            # Several at once, since a GPU takes long to start and to answer.
            mx.eval([_product(x, arrays, bits) for _ in range(4)])
            count += 4
        rates.append(count * sum(array.nbytes for array in arrays) / seconds)
    return float(statistics.median(rates))


def _product(x: Any, arrays: list[Any], bits: int | None) -> Any:
    return mx.quantized_matmul(x, *arrays, group_size=64, bits=bits) if bits else x @ arrays[0].T


def free_in_container(root: Path = Path("/")) -> float:
    """The kernel's figure for free memory knows nothing of the limits of control groups."""
    free = math.inf
    for prefix, mount, limit, used in _CONTROL_GROUPS:
        with contextlib.suppress(OSError):
            lines = (root / "proc/self/cgroup").read_text()
            own = Path(lines.partition(prefix)[2].partition("\n")[0])
            for folder in (root / mount / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    free = min(free, int((folder / limit).read_text()) - int(counts[used]))
    return max(free, 0)
