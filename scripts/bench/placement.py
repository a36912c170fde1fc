"""Times the placement that `nuvec.models.load` chooses, with SmolLM2 in float32. Needs Linux.

python -m scripts.bench.placement links     `auto` over 100 Mbit/s and 2 ms, beside `sharded_load`
python -m scripts.bench.placement unequal   one of two ranks at half speed, beside a search

Set LD_PRELOAD to OpenBLAS, or the products take so long that nothing else shows. The exit status
is 1 if the target is missed.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from scripts.bench.delayed import relayed
from scripts.bench.mlx_programs import MODEL
from scripts.bench.team import figures_of

LINKED_RANKS, MEGABITS = 3, 100  # mlx-lm can divide the model's heads only by 3
LEAST_GAIN, MOST_LOSS = 2.0, 1.15


def request(model: Any, tokenizer: Any, prompt: int, tokens: int) -> dict[str, Any]:
    from mlx_lm import stream_generate

    words = tokenizer.encode("Once upon a time, there was a" * prompt)[:prompt]
    list(stream_generate(model, tokenizer, words[:4], max_tokens=2))
    steps = list(stream_generate(model, tokenizer, words, max_tokens=tokens))
    last = steps[-1]
    seconds = prompt / last.prompt_tps + tokens / last.generation_tps
    text = "".join(step.text for step in steps)
    return {"prompt": last.prompt_tps, "tokens": last.generation_tps, "s": seconds, "text": text}


def on_nuvec(args: argparse.Namespace, **options: Any) -> dict[str, Any]:
    import nuvec.models

    group = nuvec.wait(nuvec.init_backend())
    model, tokenizer = nuvec.models.load(
        MODEL, group=group, dtype="float32", cache=args.cache, progress=False, **options
    )
    figures = request(model, tokenizer, args.prompt, args.tokens)
    return figures | {"placement": str(model.placement)}


def on_ring(args: argparse.Namespace) -> dict[str, Any]:
    import mlx.core as mx

    world = mx.distributed.init(strict=True, backend="ring")
    from mlx_lm.utils import sharded_load

    model, tokenizer = sharded_load(MODEL, tensor_group=world)
    model.set_dtype(mx.float32)
    return request(model, tokenizer, args.prompt, args.tokens)


def search(args: argparse.Namespace) -> dict[str, Any]:
    """Each rank has a core, and rank 1 shares its own with a process that never rests."""
    rank = int(os.environ["MLX_RANK"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    with rival() if rank else contextlib.nullcontext():
        found = {"auto": on_nuvec(args)}
        for choice in args.search:
            split, _, weight = choice.partition(":")
            found[choice] = on_nuvec(args, split=split, weights=[float(weight), 1])
    return found


@contextlib.contextmanager
def rival() -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()


def links(command: list[str]) -> bool:
    figures_of([*command, "warm"], LINKED_RANKS)  # Over slow links, that would take long.
    found = {}
    for name in ("nuvec", "ring"):
        with relayed(LINKED_RANKS, MEGABITS) as placement:
            found[name] = figures_of([*command, name], LINKED_RANKS, placement)
    show(found, "nuvec")
    gain = found["nuvec"]["tokens"] / found["ring"]["tokens"]
    print(f"{gain:.2f} times the tokens a second of MLX's ring; the target is {LEAST_GAIN}")
    return gain >= LEAST_GAIN


def unequal(command: list[str]) -> bool:
    show(found := figures_of([*command, "search"], 2), "auto")
    loss = found["auto"]["s"] / min(each["s"] for name, each in found.items() if name != "auto")
    print(f"{loss:.2f} of the time of the best that the search found; the target is {MOST_LOSS}")
    return loss <= MOST_LOSS


def show(found: dict[str, Any], chosen: str) -> None:
    if len({each["text"] for each in found.values()}) > 1:
        sys.exit(f"the answers differ: {found}")
    print(found[chosen]["placement"])
    print("| | prompt, tokens/s | answer, tokens/s | request, s |\n|---|--:|--:|--:|")
    for name, each in found.items():
        print(f"| {name} | {each['prompt']:.0f} | {each['tokens']:.1f} | {each['s']:.2f} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("row", choices=["links", "unequal"])
    parser.add_argument("--prompt", type=int, default=256, help="its tokens")
    parser.add_argument("--tokens", type=int, default=32, help="to generate")
    choices = [f"{split}:{n}" for split in ("layers", "tensor") for n in (1, 1.5, 2, 3, 5, 30)]
    parser.add_argument("--search", nargs="+", default=choices, metavar="SPLIT:WEIGHT")
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        works = {"nuvec": on_nuvec, "ring": on_ring, "search": search, "warm": warm}
        print(json.dumps(works[args.rank](args)))
        return 0
    os.environ.update(OPENBLAS_NUM_THREADS="1", MLX_DISABLE_COMPILE="1")
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--cache", cache, "--rank"]
        return 0 if {"links": links, "unequal": unequal}[args.row](command) else 1


def warm(args: argparse.Namespace) -> dict[str, Any]:
    """Fills the cache that the ranks share with all layers but the first."""
    args.prompt = args.tokens = 2
    return on_nuvec(args, split="layers", weights=[1e-3, 1, 1])


if __name__ == "__main__":
    sys.exit(main())
