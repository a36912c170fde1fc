"""A model that is not all there is never served."""

import asyncio
import json
import shutil

import mlx.core as mx
import pytest
import transformers
from mlx.utils import tree_flatten
from mlx_lm.models import qwen2

from nuvec import testing
from scripts.server import checkpoint
from tests.system.serving.test_generation import SMALL_MODEL

FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"


def gpt2():
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, n_positions=16)
    weights = transformers.GPT2Model(config).state_dict()
    return config.to_dict(), {name: mx.array(each.numpy()) for name, each in weights.items()}


def qwen():
    model = qwen2.Model(qwen2.ModelArgs(**SMALL_MODEL))
    return SMALL_MODEL, dict(tree_flatten(model.parameters()))


def write(folder, make):
    config, weights = make()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    places = {name: SECOND if ".1." in name else FIRST for name in weights}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    for file in (FIRST, SECOND):
        own = {name: each for name, each in weights.items() if places[name] == file}
        mx.save_safetensors(folder / file, own)
    for file in checkpoint.download("HuggingFaceTB/SmolLM2-135M-Instruct").glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def cut(name, length):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:length])


def change_a_tensor(shape):
    def change(folder):
        weights = mx.load(folder / SECOND)
        mx.eval(weights)
        del weights[name := min(weights)]
        mx.save_safetensors(folder / SECOND, weights | ({name: mx.ones(shape)} if shape else {}))

    return change


DAMAGE = {
    "no weights": (remove(FIRST, SECOND), r"no model\*\.safetensors"),
    "no shard": (remove(SECOND), f"{SECOND} is missing"),
    "no shard or index": (remove(SECOND, INDEX), r"\.1\."),
    "cut data": (cut(SECOND, -4), f"{SECOND} has .* bytes"),
    "cut header": (cut(FIRST, 20), f"{FIRST} is cut short"),
    "empty": (cut(FIRST, 0), f"{FIRST} is cut short"),
    "no tensor": (change_a_tensor(None), r"\.1\."),
    "wrong shape": (change_a_tensor((3,)), "shape"),
    "two versions": (
        lambda at: shutil.copy(at / FIRST, at / "model.safetensors"),
        "more than once",
    ),
    "no config": (remove("config.json"), r"config\.json"),
    "cut settings": (cut("generation_config.json", 5), r"generation_config\.json is cut"),
    "no tokenizer": (remove("tokenizer.json"), r"tokenizer\.json"),
}


@pytest.mark.parametrize("make", [gpt2, qwen])
def test_each_kind_of_damage_is_named(tmp_path, make):
    whole = write(tmp_path / "whole", make)
    assert checkpoint.checked_tokenizer(whole).encode("Hello")
    for name, (damage, words) in DAMAGE.items():
        damage(folder := shutil.copytree(whole, tmp_path / name))
        with pytest.raises((OSError, ValueError), match=words):
            checkpoint.checked_tokenizer(folder)


async def test_the_server_exits_without_having_listened(tmp_path, launch):
    remove(SECOND, INDEX)(folder := write(tmp_path / "model", qwen))
    server = launch(2, "--model", folder)
    assert await asyncio.to_thread(server.process.wait, 100) == 1
    assert "cannot be served: Missing" in server.output and "running on" not in server.output


async def test_a_workers_copy_keeps_no_shard_that_rank_0_no_longer_has(tmp_path):
    folder = write(tmp_path / "model", qwen)

    async def share(group):
        return await checkpoint.share(group, None if group.rank else folder, tmp_path / "cache")

    await testing.run(share, 2)
    (folder / SECOND).rename(folder / "model.safetensors")
    _, copy = await testing.run(share, 2)
    assert sorted(file.name for file in copy.glob("*.safetensors")) == [FIRST, "model.safetensors"]
