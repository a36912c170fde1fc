"""What two ranks gain over one process: python -m scripts.bench.models [prompt] [tokens]

SmolLM2 in float32, with a core for each rank. On Linux, preload OpenBLAS with one thread.
Exits with 1 if a prompt is read less than 1.7 times as fast by layers, or tokens come less than
1.3 times as fast by tensor.
"""

import argparse
import os
import statistics
import sys
import time
from functools import partial

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = 2000, 30
GOALS = {"prompt": ("layers", 1.7), "tokens": ("tensor", 1.3)}


def prompt(model, **options):
    """Tokens read in a second."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    start = time.perf_counter()
    list(generate_step(mx.arange(PROMPT), model, max_tokens=0, **options))
    return PROMPT / (time.perf_counter() - start)


def tokens(model):
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    times = [time.perf_counter() for _ in generate_step(mx.arange(8), model, max_tokens=TOKENS)]
    return (TOKENS - 2) / (times[-2] - times[0])  # mlx-lm computes one token ahead.


def run_rank(rows, rounds):
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["MLX_RANK"]) % len(cores)]})
    import mlx.core as mx
    import mlx_lm

    import nuvec
    import nuvec.models

    group = nuvec.wait(nuvec.init_backend(strict=True))
    whole = None if group.rank else mlx_lm.load(MODEL)[0]
    if whole is not None:
        whole.set_dtype(mx.float32)
        tokens(whole)
    is_short = False
    for row in rows:
        split, goal = GOALS[row]
        model, _ = nuvec.models.load(MODEL, split=split, weights=[1, 1], dtype=mx.float32)
        tokens(model)
        measure = prompt if row == "prompt" else tokens
        # Short chunks alone speed up a CPU's attention, so one process gets the better of both.
        ways = [measure, partial(prompt, prefill_step_size=128)] if row == "prompt" else [measure]
        rates = []
        for _ in range(rounds):
            alone = None if group.rank else max(way(whole) for way in ways)
            nuvec.wait(group.barrier())
            rates.append((measure(model), alone))
        if not group.rank:
            ratio = statistics.median(together / alone for together, alone in rates)
            together, alone = map(statistics.median, zip(*rates, strict=True))
            print(f"{row} by {split}: {ratio:.2f} ({together:.1f} and {alone:.1f} tokens a second)")
            is_short |= ratio < goal
    nuvec.wait(group.barrier())
    return int(is_short)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(GOALS), metavar="prompt|tokens")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(GOALS):
        parser.error(f"there is no row {min(unknown)}")
    if "MLX_RANK" in os.environ:
        return run_rank(arguments.rows, arguments.rounds)
    launch = [sys.executable, "-m", "nuvec", "launch", "-n", "2", "--"]
    return os.execv(sys.executable, [*launch, sys.executable, "-m", __spec__.name, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
