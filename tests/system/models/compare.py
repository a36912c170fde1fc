"""Run on every rank: splits tiny models, and compares their logits with the whole model's."""

import asyncio
import copy
import os
import zlib
from functools import partial
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache

import nuvec
from nuvec import testing
from nuvec.models import layers, running
from nuvec.models.splits import divide
from tests.system.models import tiny

TOKENS = np.random.default_rng(0).integers(1, tiny.VOCABULARY, (3, 40))


def on_ranks(size, function, *arguments):
    """What `function(group, *arguments)` returns in each of `size` processes."""
    rank = partial(_in_the_main_thread, function, arguments)
    # On a CPU, each compiled kernel takes a C++ compiler seconds.
    with mock.patch.dict(os.environ, MLX_DISABLE_COMPILE="1"):
        return asyncio.run(testing.run(rank, size, processes=True))


async def _in_the_main_thread(function, arguments, group):
    """MLX can abort at exit once it has run in another."""
    return function(group, *arguments)


def split_up(whole, split, group, weights=None):
    division = divide(whole, split)
    shares = division.shares(weights or [1] * group.size)
    parameters = dict(tree_flatten(whole.parameters()))
    arrays = {
        name: cut.take(parameters[name]) if cut else parameters[name]
        for name, cut in shares[group.rank].tensors.items()
    }
    model = division.assemble(shares, arrays, group)
    model.agree(nuvec.wait(group.all_gather_object(running.offer(), type=running.Offer)))
    return model


def _in_chunks(model):
    """Two rows, from inside the window to well past it, with a copy of the cache that goes back."""
    tokens, cache = mx.array(TOKENS[:2]), make_prompt_cache(model)
    logits = [model(tokens[:, :5], cache=cache)]
    cache = copy.deepcopy(cache)
    start = 5 - (trim_prompt_cache(cache, 2) if can_trim_prompt_cache(cache) else 0)
    for stop in (18, 21, 22, 23):
        logits.append(model(tokens[:, start:stop], cache=cache))
        start = stop
    return mx.concatenate(logits, axis=1)


def _in_a_batch(model):
    """Prompts of unequal lengths, of which one comes late and one leaves early."""
    generator = BatchGenerator(model, sampler=lambda rows: mx.full(len(rows), 7))
    generator.insert([TOKENS[0, :14].tolist(), TOKENS[1, :4].tolist()], max_tokens=[4, 2])
    responses = generator.next_generated()
    generator.insert([TOKENS[2, :6].tolist()], max_tokens=[2])
    while more := generator.next_generated():
        responses += more
    generator.close()
    assert len(responses) == 8
    return mx.stack([response.logprobs for response in responses])


def _results(model, is_batched):
    runs = [_in_chunks, _in_a_batch] if is_batched else [_in_chunks]
    return np.nan_to_num(
        np.concatenate([np.array(run(model).astype(mx.float32)).ravel() for run in runs]),
        nan=np.nan,
        neginf=0,
    )


def compare(group, cases):
    """For each case, the refusal, or the logits' checksum and on one rank their greatest error."""
    layers.SHORTEST_CHUNK = 4
    expected = {}
    for index, case in list(enumerate(cases))[group.rank :: group.size]:
        whole = tiny.build(**case["model"])
        if case["model"]["name"] == "gemma2":  # mlx-lm alone gets its batches wrong.
            whole = split_up(whole, "layers", nuvec.Group.single())
        expected[index] = _results(whole, case["is_batched"])
    outcomes = []
    for index, case in enumerate(cases):
        outcome = {}
        for split in case["splits"]:
            try:
                model = split_up(tiny.build(**case["model"]), split, group, case.get("weights"))
                found = _results(model, case["is_batched"])
            except Exception as error:
                outcome[split] = {"raised": repr(error)}
                continue
            outcome[split] = {"checksum": zlib.crc32(found.tobytes())}
            if index in expected:
                outcome[split]["error"] = float(np.abs(found - expected[index]).max())
        outcomes.append(outcome)
    return outcomes
