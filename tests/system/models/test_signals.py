"""A real process that is killed, or gets Ctrl-C, while a model loads or generates."""

import signal
import sys

import pytest

import nuvec
from tests.support.mlx_jobs import ranks, script
from tests.system.models.folders import save


def _signalled(_, folder, cache):
    import os
    import signal

    import mlx_lm

    from nuvec.models import running, sending

    sending._LEAST_PIECE_BYTES = 50_000
    group, seen = nuvec.wait(nuvec.init_backend()), {}

    def load(split, number=0):
        def progress(done, total):
            seen.setdefault(f"kept for {split}", []).append(done / total)
            if number and group.rank == 1 and done > total / 2:
                os.kill(os.getpid(), number)

        options = {"split": split, "weights": [1, 1], "cache": cache, "progress": progress}
        seen.pop(f"kept for {split}", None)
        return nuvec.models.load(folder, group=group, **options)

    def attempt(label, work, *arguments):
        try:
            seen[label] = work(*arguments)
        except (KeyboardInterrupt, nuvec.NuvecError) as error:
            seen[label] = f"{type(error).__name__}: {error}"

    def interrupt_once(call, x):
        if pending:
            os.kill(os.getpid(), pending.pop())
        return call(x)

    attempt("loading", load, "layers", signal.SIGINT)
    for split in ("layers", "tensor"):
        model, tokenizer = load(split)
        seen[f"resumed by {split}"], pending = seen[f"kept for {split}"][0], []
        running.intercept(model.model.layers[-1].mlp, interrupt_once)
        for when in ("before", "during", "after"):
            pending += [signal.SIGINT] * (when == "during" and group.rank == 1)
            attempt(f"{when} by {split}", mlx_lm.generate, model, tokenizer, "w1 w2 w3")
    cache += " again"
    attempt("killed", load, "layers", signal.SIGKILL)
    return seen


@pytest.mark.timeout(200)
def test_the_other_rank_is_told_and_ctrl_c_leaves_the_group_usable(tmp_path):
    arguments = str(save(tmp_path / "model", seed=2)), str(tmp_path / "cache")
    command = [sys.executable, *script(tmp_path, _signalled, *arguments)]
    with ranks(tmp_path, 2, command) as (first, second):
        seen = first.result()
        assert second.process.wait() == -signal.SIGKILL
    for label in ("loading", "during by layers", "during by tensor"):
        assert seen[label].startswith("AbortedError") and "KeyboardInterrupt" in seen[label]
    assert 0.4 < seen["resumed by layers"] < 1
    answers = {seen[f"{a} by {b}"] for a in ("before", "after") for b in ("layers", "tensor")}
    assert len(answers) == 1 and answers.pop().startswith("w")
    assert seen["killed"].startswith("PeerLostError") and "rank 1" in seen["killed"]
