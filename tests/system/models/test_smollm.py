"""A real model, in real processes."""

import ctypes.util
import json
import re
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import nuvec
from tests.support.mlx_jobs import PATIENCE, ranks, script

pytestmark = pytest.mark.timeout(400)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS, STEPPED = "Once upon a time, there was", 48, 4
MODEL_BYTES = 2 * 134_515_008


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """MLX's own products on a CPU take 30 times as long."""
    if library := ctypes.util.find_library("openblas"):
        monkeypatch.setenv("LD_PRELOAD", library)
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # More would spin on other ranks' cores.


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def run(tmp_path, size, function, *arguments):
    with ranks(
        tmp_path, size, [sys.executable, *script(tmp_path, function, *arguments)]
    ) as started:
        started[0].process.wait(3 * PATIENCE)  # With no OpenBLAS, two cores need minutes.
        return [rank.result() for rank in started]


def _generate(_, folder, cache, prompt, count, stepped):
    """One call reads most of the answer, and says which token it would choose after each."""
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache

    from nuvec.models import machines, texts

    # The shares are given and the tokens are numbers, so 56 loads can do without these.
    machines._speed, texts.load_tokenizer = lambda *_: 1.0, lambda *_: None

    def alone():
        model, tokenizer = mlx_lm.load(folder)
        model.set_dtype(mx.float32)
        words = tokenizer.encode(prompt)
        steps = generate_step(mx.array(words), model, max_tokens=count)
        return words, [token for token, _ in steps]

    def tokens(model):
        kept = make_prompt_cache(model)
        read = model(mx.array([words + answer[: -stepped - 1]]), cache=kept)[0, len(words) - 1 :]
        chosen = read.argmax(-1).tolist()
        steps = generate_step(mx.array(chosen[-1:]), model, max_tokens=stepped, prompt_cache=kept)
        return chosen + [token for token, _ in steps]

    world, found = nuvec.wait(nuvec.init_backend()), []
    words, answer = nuvec.wait(world.broadcast_object(None if world.rank else alone()))
    for size in range(2, world.size + 1):
        group = nuvec.wait(world.split(int(world.rank < size)))
        for split in ("layers", "tensor") if world.rank < size else ():
            for first in (1, 3):
                options = {"split": split, "weights": [first] + [1] * (size - 1), "cache": cache}
                model, _ = nuvec.models.load(folder, group=group, dtype="float32", **options)
                found.append(tokens(model))
    return answer, found


def test_greedy_tokens_equal_one_processs(tmp_path, folder):
    found = run(tmp_path, 5, _generate, folder, str(tmp_path / "cache"), PROMPT, TOKENS, STEPPED)
    answer = found[0][0]
    assert len(set(answer)) > TOKENS // 4
    assert found == [[answer, [answer] * count] for count in (16, 16, 12, 8, 4)]


def _peaks(_, folder, cache, split):
    """What a rank's peak has over its interpreter, which has had mlx-lm and the tokenizer."""
    from pathlib import Path

    import mlx_lm

    def resident(name):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    group = nuvec.wait(nuvec.init_backend())
    mlx_lm.utils.load_tokenizer(folder)
    before = resident("VmHWM")
    model, _ = nuvec.models.load(folder, group=group, split=split, cache=cache)
    return resident("VmHWM") - before - model.placement.shares[group.rank].bytes


@pytest.mark.parametrize("split", ["layers", "tensor"])
def test_a_ranks_peak_is_little_over_its_share(tmp_path, folder, split):
    over = run(tmp_path, 3, _peaks, folder, str(tmp_path / "cache"), split)
    assert max(over) < 0.15 * MODEL_BYTES, over


def test_the_example_in_the_docs_runs(tmp_path, folder, monkeypatch):
    page = Path(__file__).parents[3] / "docs" / "models.md"
    (code,) = re.findall(r"```py\n(.*?)```", page.read_text(), re.S)
    code = code.replace(json.dumps(MODEL), f"{folder!r}, cache={str(tmp_path)!r}, dtype='float32'")
    with ranks(tmp_path, 2, [sys.executable, "-c", code]) as started:
        assert [rank.process.wait(PATIENCE) for rank in started] == [0, 0], started[0].output
    assert "Paris" in started[0].output and "rank 1:" in started[0].output
