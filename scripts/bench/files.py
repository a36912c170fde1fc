"""Times files.broadcast on 4 ranks with shaped links: python -m scripts.bench.files

It needs root. The time is the slowest rank's, for the whole call, into empty folders. Exits with 1
if the median round's bytes of file per second are under 85% of a link's rate.
"""

import argparse
import filecmp
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nuvec
from nuvec.cli.arguments import positive_int
from nuvec.cli.local_job import json_file, rank_environments
from nuvec.config.thresholds import MIB
from scripts.bench.contenders import OVER_TCP
from scripts.bench.shaped import RANKS, placement, shaped_ring
from scripts.bench.team import ROOT

TARGET = 0.85
_FILES = 4
_PORT = 32323  # The namespaces are new, so it is free.


def measure(mebibytes: int, megabits: int, rounds: int, engine: str) -> list[float]:
    """Each round's share of the rate."""
    with (
        tempfile.TemporaryDirectory(prefix="nuvec-files-") as folder,
        shaped_ring([megabits]) as machines,
        json_file(placement(machines.names, [0], _PORT).hostfiles[0]) as hostfile,
    ):
        Path(folder, "0").mkdir()
        for number in range(_FILES):
            with Path(folder, "0", f"shard{number}").open("wb") as file:
                file.writelines(os.urandom(MIB // _FILES) for _ in range(mebibytes))
        command = [sys.executable, "-m", __spec__.name, f"--rounds={rounds}", f"--rank-in={folder}"]
        environments = rank_environments(
            RANKS, MLX_HOSTFILE=hostfile, NUVEC_DISTRIBUTED_ENGINE=engine, **OVER_TCP
        )
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *command], env=env, cwd=ROOT, stdout=subprocess.PIPE
            )
            for name, env in zip(machines.names, environments, strict=True)
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
        if any(rank.returncode for rank in ranks):
            sys.exit("a rank failed")
    by_round = zip(*map(json.loads, outputs), strict=True)
    return [mebibytes * MIB * 8 / (megabits * 1e6) / max(seconds) for seconds in by_round]


def run_rank(folder: Path, rounds: int) -> None:
    with nuvec.wait(nuvec.init_backend(strict=True)) as group:
        path, seconds = folder / str(group.rank), []
        for _ in range(rounds):
            nuvec.wait(group.barrier())
            start = time.perf_counter()
            nuvec.wait(nuvec.files.broadcast(path, group=group))
            seconds.append(time.perf_counter() - start)
            if group.rank:
                for source in (folder / "0").iterdir():
                    if not filecmp.cmp(source, path / source.name, shallow=False):
                        sys.exit(f"{path / source.name} is wrong")
                shutil.rmtree(path)
        print(json.dumps(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.files", description=__doc__)
    parser.add_argument("--mebibytes", type=positive_int, default=256)
    parser.add_argument("--link-megabits", type=positive_int, default=500)
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--engine", choices=("native", "stream"), default="native")
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_in:
        return run_rank(args.rank_in, args.rounds)
    shares = measure(args.mebibytes, args.link_megabits, args.rounds, args.engine)
    median, rounds = statistics.median(shares), ", ".join(f"{share:.1%}" for share in shares)
    print(f"{median:.1%} of {args.link_megabits} Mbit/s; target {TARGET:.0%}; rounds {rounds}")
    sys.exit(median < TARGET)


if __name__ == "__main__":
    main()
