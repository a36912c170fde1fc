"""Times discovery against the best hostfile: python -m scripts.bench.discovery

It needs root, for network namespaces. Four machines share a slow switch, and a ring of faster
cables joins them in another order than their names'.
"""

import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.discovery import Cluster
from tests.support.namespaces import PORT, Machines

_RING, _SWITCH_MEGABITS, _CABLE_MEGABITS, _ROUNDS = (0, 2, 1, 3), 40, 200, 3
_RANK = """
import json, time, numpy, nuvec
group = nuvec.wait(nuvec.init_backend(strict=True))
formed, x, times = time.time(), numpy.ones(1 << 20, "f4"), []
for _ in range(7):
    nuvec.wait(group.barrier())
    start = time.perf_counter()
    assert (nuvec.wait(group.all_sum(x)) == 4).all()
    times.append(time.perf_counter() - start)
print(json.dumps({"formed": formed, "seconds": sorted(times[2:])[2]}))
"""


def _cable(machines: Machines) -> list[list[str]]:
    """Returns the best hostfile."""
    switch, hosts = machines.switch(4), []
    for rank, machine in enumerate(_RING):
        before = _RING[rank - 1]
        machines.join(before, machine, f"10.1.{rank}")
        machines.slow(before, f"to{machine}", _CABLE_MEGABITS)
        machines.slow(machine, f"to{before}", _CABLE_MEGABITS)
        machines.slow(machine, "uplink", _SWITCH_MEGABITS)
        hosts.append([f"10.1.{rank}.2:{PORT}", f"{switch[machine]}:{PORT}"])
    return hosts


def _run(
    machines: Machines, folder: Path, settings: list[dict[str, object]]
) -> tuple[float, float]:
    """Seconds from starting the processes to the last one's group, and for a sum."""
    with contextlib.closing(Cluster(machines, folder)) as cluster:
        started = time.time()
        ranks = [cluster.run(m, "-c", _RANK, **own) for m, own in zip(_RING, settings, strict=True)]
        reports = [each.report() for each in ranks]
    return max(r["formed"] for r in reports) - started, max(r["seconds"] for r in reports)


def main() -> None:
    with contextlib.closing(Machines()) as machines, tempfile.TemporaryDirectory() as name:
        (hostfile := Path(name, "hosts.json")).write_text(json.dumps(_cable(machines)))
        ways: dict[str, list[dict[str, object]]] = {
            "hostfile": [{"MLX_HOSTFILE": hostfile, "MLX_RANK": rank} for rank in range(4)],
            "discovery": [{"discover": 4}] * 4,
        }
        runs = [[_run(machines, Path(name), way) for way in ways.values()] for _ in range(_ROUNDS)]
    with contextlib.closing(Machines()) as machines, tempfile.TemporaryDirectory() as name:
        machines.switch(4)
        plain = [_run(machines, Path(name), ways["discovery"])[0] for _ in range(_ROUNDS)]
    print("on a plain switch, discovery forms in", ", ".join(f"{t:.2f}" for t in plain), "s")
    for index, way in enumerate(ways):
        print(way, "forms in", ", ".join(f"{run[index][0]:.2f}" for run in runs), "s")
    share = statistics.median(listed[1] / found[1] for listed, found in runs)
    print(f"discovery sums 4 MiB at {share:.0%} of the hostfile's rate")


if __name__ == "__main__":
    main()
