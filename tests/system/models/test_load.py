"""`nuvec.models.load`, with tiny models. Each rank is a thread with a cache of its own."""

import json
import os
import shutil
import sys
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import nuvec
from nuvec.files import FileError
from nuvec.models import checkpoint, loading, machines, sending, splits
from tests.system.models.folders import edit, logits_of, on_each, save, unsplit


class Loaded(NamedTuple):
    logits: np.ndarray
    placement: nuvec.models.Placement
    sent: int  # bytes, to all the workers
    total: int


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(machines, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(machines.gc, "collect", lambda: 0)
    mx.disable_compile()  # On a CPU, each kernel takes a C++ compiler seconds.
    yield
    mx.enable_compile()


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model")


@pytest.fixture
def load_on(tmp_path):
    def load_on(group, name, **options):
        seen = []
        options.setdefault("cache", tmp_path / f"cache{group.rank}")
        options.setdefault("progress", lambda *counts: seen.append(counts))
        model, tokenizer = nuvec.models.load(None if group.rank else name, group=group, **options)
        assert tokenizer.encode("w3 w0") == [5, 2] and tokenizer.eos_token_ids == {1}
        assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]
        return Loaded(logits_of(model), model.placement, seen[0][1] - seen[0][0], seen[0][1])

    return load_on


@pytest.fixture
def load(load_on):
    """Checks that all ranks give mlx-lm's logits."""

    def load(groups, folder, **options):
        options.setdefault("weights", [1] * len(groups))
        results = on_each(groups, partial(load_on, name=folder, **options))
        for result in results:
            if isinstance(result, BaseException):
                raise result
            np.testing.assert_allclose(result.logits, expected(folder, options), atol=2e-5)
            assert result[1:] == results[0][1:]
        return results[0]

    def expected(folder, options):
        return unsplit(folder, options.get("dtype"))

    return load


@pytest.fixture
def refusal(load_on):
    """The error that every rank raises, after which the group still works."""

    def refusal(groups, folder, kind=ValueError, **options):
        errors = on_each(groups, partial(load_on, name=folder, **options))
        assert [type(error) for error in errors] == [kind] * len(groups), errors
        assert len(set(map(str, errors))) == 1
        assert on_each(groups, lambda group: nuvec.wait(group.barrier())) == [None] * len(groups)
        return str(errors[0])

    return refusal


def pieces(cache):
    return [path for path in cache.glob("pieces-1/*") if path.suffix != ".note"]


def unstacked(tensors):
    """Mixtral's experts as the Hub has them, which `sanitize` renames and stacks."""
    names = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    saved = {}
    for name, tensor in tensors.items():
        block, is_expert, rest = name.partition(".switch_mlp.")
        for number, each in enumerate(tensor) if is_expert else ():
            projection, kind = rest.split(".")
            saved[f"{block}.experts.{number}.{names[projection]}.{kind}"] = each
        if not is_expert:
            saved[name] = tensor
    return saved


EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "convert": unstacked}
KINDS = {
    "one file": {},
    "three files": {"files": 3},
    "4 bits": {"bits": 4},
    "tied": {"tie_word_embeddings": True},
    "stacked experts": EXPERTS | {"files": 2, "num_attention_heads": 4, "hidden_size": 128},
    "fused projections": {"model_type": "phi3"},
}


@pytest.mark.parametrize("split", ["layers", "tensor"])
@pytest.mark.parametrize("kind", KINDS)
async def test_every_rank_gives_the_unsplit_logits(nuvec_groups, tmp_path, load, kind, split):
    folder = save(tmp_path / "model", **KINDS[kind])
    result = load(await nuvec_groups(3), folder, split=split, weights=[2, 1, 1])
    assert result.placement.split == split
    assert result.sent == result.total == sum(each.bytes for each in result.placement.shares[1:])


@pytest.mark.parametrize("split", ["layers", "tensor"])
async def test_tensors_in_many_pieces_are_cast(nuvec_groups, tmp_path, load, monkeypatch, split):
    monkeypatch.setattr(sending, "_LEAST_PIECE_BYTES", 5000)
    folder = save(tmp_path / "model", dtype=mx.bfloat16)
    result = load(await nuvec_groups(2), folder, split=split, dtype=mx.float32)
    assert result.placement.shares[1].bytes == 2 * result.sent


def test_a_group_of_one_keeps_nothing_and_generates(tmp_path, folder):
    with nuvec.Group.single() as group:
        loaded = nuvec.models.load(folder, group=group, cache=tmp_path / "cache")
        text = mlx_lm.generate(*loaded, "w1 w2", max_tokens=5)
    assert text and text == mlx_lm.generate(*mlx_lm.load(folder), "w1 w2", max_tokens=5)
    assert loaded[0].config["max_position_embeddings"] == 256
    assert not (tmp_path / "cache").exists()


async def test_a_worker_is_sent_only_its_own_and_only_once(nuvec_groups, tmp_path, folder, load):
    groups = await nuvec_groups(2)

    def received(folder, **options):
        before = groups[1].stats()["links"][0]["bytes_received"]
        result = load(groups, folder, split="layers", **options)
        return result, groups[1].stats()["links"][0]["bytes_received"] - before

    first, count = received(folder)
    assert first.sent < count < 1.03 * first.sent
    again, count = received(shutil.copytree(folder, tmp_path / "moved"))
    assert again.sent == 0 and count < 0.03 * first.sent
    more, _ = received(folder, weights=[1, 2])
    assert 0 < more.sent == more.total - first.total


async def test_a_new_placement_sends_only_the_difference(nuvec_groups, folder, load):
    groups = await nuvec_groups(2)
    quarter = load(groups, folder, split="tensor", weights=[3, 1])
    half = load(groups, folder, split="tensor")
    assert 0 < half.sent == half.total - quarter.total
    assert load(groups, folder, split="tensor", weights=[3, 1]).sent == 0
    layers = load(groups, folder, split="layers")
    assert layers.sent == pytest.approx(layers.total / 2, rel=0.02)


async def test_new_weights_are_told_by_content_alone(nuvec_groups, tmp_path, folder, load):
    groups, path = await nuvec_groups(2), folder / "model.safetensors"
    first, status = load(groups, folder, split="layers"), path.stat()
    other = save(tmp_path / "other", seed=1)
    original = shutil.copytree(folder, tmp_path / "original")
    with path.open("r+b") as file:
        file.write((other / path.name).read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(groups, folder, split="layers").sent > 0.99 * first.sent
    assert load(groups, original, split="layers").sent == 0


async def test_a_damaged_piece_is_sent_again(nuvec_groups, tmp_path, folder, load):
    groups = await nuvec_groups(2)
    load(groups, folder, split="layers")
    cut, flipped, gone = sorted(pieces(tmp_path / "cache1"), key=os.path.getsize)[-3:]
    size = sum(map(os.path.getsize, (cut, flipped, gone)))
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[::-1])
    gone.unlink()
    assert load(groups, folder, split="layers").sent == size
    assert load(groups, folder, split="layers").sent == 0


async def test_a_load_that_was_stopped_resumes(nuvec_groups, folder, load, load_on, monkeypatch):
    def stop_halfway(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    def stopped(group):
        progress = stop_halfway if group.rank else False
        return load_on(group, folder, split="layers", weights=[1, 1], progress=progress)

    monkeypatch.setattr(sending, "_LEAST_PIECE_BYTES", 50_000)
    groups = await nuvec_groups(2)
    assert list(map(type, on_each(groups, stopped))) == [nuvec.AbortedError, KeyboardInterrupt]
    result = load(groups, folder, split="layers")
    assert 0 < result.sent < result.total / 2


async def test_data_that_is_damaged_on_its_way_is_refused(
    nuvec_groups, folder, refusal, monkeypatch
):
    def damage(self, reader, chunk, buffer, real=sending.Sending._pack):
        digests = real(self, reader, chunk, buffer)
        buffer[7] ^= "layers" in chunk[0].name
        return digests

    monkeypatch.setattr(sending.Sending, "_pack", damage)
    assert "damaged on its way" in refusal(await nuvec_groups(3), folder, FileError)


@pytest.mark.parametrize("length", [None, 1000])
async def test_a_file_that_changes_meanwhile_is_refused(nuvec_groups, folder, refusal, length):
    def change(done, total):
        path = folder / "model.safetensors"
        os.truncate(path, length) if length else os.utime(path, (1, 1))

    assert "changed" in refusal(await nuvec_groups(2), folder, FileError, progress=change)


async def test_ranks_share_a_bounded_cache(nuvec_groups, tmp_path, folder, load, monkeypatch):
    groups, cache = await nuvec_groups(3), tmp_path / "shared"
    first = load(groups, folder, split="layers", cache=cache)
    assert load(groups, folder, split="layers", cache=cache).sent == 0
    strangers = [cache / "notes.txt", cache / "pieces-1" / "notes.txt"]
    for path in strangers:
        path.write_text("mine")
    monkeypatch.setenv("NUVEC_MODELS_CACHE_GB", str((bound := first.total // 2) / 1e9))
    other = save(tmp_path / "other", seed=1, hidden_size=96)
    sent = []
    for _ in range(2):
        sent.append(load(groups, other, split="layers", cache=cache).sent)
        assert bound * 0.8 < sum(map(os.path.getsize, pieces(cache))) <= bound + len("mine")
    assert sent[1] < sent[0] - bound * 0.8
    assert [path.read_text() for path in strangers] == ["mine"] * 2


async def test_a_cache_that_cannot_be_made_is_named(nuvec_groups, folder, refusal):
    message = refusal(await nuvec_groups(2), folder, FileError, cache=folder / "config.json")
    assert "cannot write" in message and "config.json" in message


SECOND = "model-2-of-3.safetensors"
FAULTS = {
    f"{SECOND} is missing": lambda at: (at / SECOND).unlink(),
    f"{SECOND} has 5,000 bytes": lambda at: os.truncate(at / SECOND, 5000),
    f"{SECOND} is cut short": lambda at: os.truncate(at / SECOND, 100),
    f"{SECOND} is damaged": lambda at: (at / SECOND).write_bytes(
        (at / SECOND).read_bytes().replace(b"[64,256]", b"[64,999]")
    ),
    "git lfs pull": lambda at: (at / SECOND).write_text("version https://git-lfs.github.com/"),
    "both hold": lambda at: shutil.copy(at / SECOND, at / "model copy.safetensors"),
    "Expected shape": lambda at: edit(at / "config.json", intermediate_size=128),
    "Missing 9 parameters": lambda at: edit(at / "config.json", num_hidden_layers=7),
    "not in model": lambda at: edit(at / "config.json", num_hidden_layers=5),
    "missing or mistyped": lambda at: edit(at / "config.json", hidden_size="64"),
    "config.json is missing": lambda at: (at / "config.json").unlink(),
    "config.json is cut short": lambda at: os.truncate(at / "config.json", 30),
    "tokenizer.json is missing": lambda at: (at / "tokenizer.json").unlink(),
    "tokenizer cannot be loaded": lambda at: (at / "tokenizer.json").write_text("{}"),
    "novel not supported": lambda at: edit(at / "config.json", model_type="novel"),
    "olmo needs a package": lambda at: edit(at / "config.json", model_type="olmo"),
    "there is no folder": shutil.rmtree,
}


async def test_a_bad_file_is_the_same_error_on_every_rank(nuvec_groups, tmp_path, refusal):
    groups, whole = await nuvec_groups(3), save(tmp_path / "whole", files=3)
    for number, (expected, spoil) in enumerate(FAULTS.items()):
        spoil(folder := shutil.copytree(whole, tmp_path / str(number)))
        assert expected in refusal(groups, folder)
    assert max(map(os.path.getsize, pieces(tmp_path / "cache1"))) < 3000  # No weight was sent.


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_files_as_editors_save_them(nuvec_groups, tmp_path, load_on, encoding):
    expected = unsplit(folder := save(tmp_path / "model", files=2))
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, None, "\r\n")
    (folder / "._model-1-of-2.safetensors").write_bytes(b"\0\5\26\7")
    folder = folder.rename(tmp_path / "my [best] modèl")
    for result in on_each(await nuvec_groups(2), partial(load_on, name=str(folder))):
        np.testing.assert_allclose(result.logits, expected, atol=2e-5)


async def test_an_index_may_list_files_that_mlx_lm_does_not_read(nuvec_groups, tmp_path, load):
    index = save(tmp_path / "model", files=2) / "model.safetensors.index.json"
    mx.save_safetensors(str(index.with_name("mtp.safetensors")), {"mtp.weight": mx.ones(2)})
    homes = json.loads(index.read_text())["weight_map"]
    edit(index, weight_map=homes | {"mtp.weight": "mtp.safetensors"})
    load(await nuvec_groups(2), index.parent)


OWN_TOKENIZER = {"auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
SETTINGS = [
    ("config.json", {"model_file": "own.py"}, "never run"),
    ("config.json", {"model_type": "llama.os"}, "not allowed"),
    ("config.json", {"tokenizer_class": "AutoModel"}, "not allowed"),
    ("tokenizer_config.json", OWN_TOKENIZER | {"tokenizer_class": "AutoTokenizer"}, "not allowed"),
    ("tokenizer_config.json", {"tokenizer_class": "RagTokenizer"}, "not allowed"),
    ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizerFast"}, "not allowed"),
    ("tokenizer_config.json", {"chat_template_type": "../own"}, "not allowed"),
    ("tokenizer_config.json", {"tool_parser_type": "json_tools.json"}, "not allowed"),
]


async def test_a_models_own_code_is_never_sent_or_run(nuvec_groups, tmp_path, refusal, load):
    def with_code(folder):
        (save(folder) / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        return folder

    groups = await nuvec_groups(2)
    for number, (name, changes, expected) in enumerate(SETTINGS):
        edit((folder := with_code(tmp_path / str(number))) / name, **changes)
        assert expected in refusal(groups, folder)
    folder = with_code(tmp_path / "optional")
    edit(folder / "config.json", auto_map={"AutoConfig": "own.OwnConfig"})
    edit(folder / "tokenizer_config.json", **OWN_TOKENIZER, trust_remote_code=True)
    load(groups, folder)
    assert not (tmp_path / "ran").exists()
    assert not any(b"open(" in path.read_bytes() for path in pieces(tmp_path / "cache1"))


@pytest.mark.parametrize("name", ["../../../out.model", "{}/out.model", "own.py", "a\0.model"])
async def test_a_worker_refuses_other_names_of_files(
    nuvec_groups, tmp_path, folder, refusal, monkeypatch, name
):
    class Careless(checkpoint.Checkpoint):
        def __init__(self, folder):
            super().__init__(folder)
            self.texts[name.format(tmp_path)] = b"1"

    monkeypatch.setattr(loading, "Checkpoint", Careless)
    assert "not allowed" in refusal(await nuvec_groups(2), folder)
    assert not [*tmp_path.rglob("out.model"), *tmp_path.rglob("*.py")]


async def test_what_cannot_be_split_or_does_not_fit(nuvec_groups, tmp_path, refusal, monkeypatch):
    groups, folder = await nuvec_groups(3), save(tmp_path / "model", num_hidden_layers=2)
    assert "2 layers" in refusal(groups, folder, split="layers")
    monkeypatch.setenv("NUVEC_MODELS_MEMORY_GB", "0.0001")
    assert "300,000 free" in refusal(groups, folder, MemoryError)


async def test_wrong_arguments_are_the_same_error_on_every_rank(
    nuvec_groups, folder, refusal, load_on
):
    groups = await nuvec_groups(2)
    for weights in ([1], [1, 0], [1, float("nan")], "12", 2):
        assert "2 positive numbers" in refusal(groups, folder, weights=weights)
    assert "split='pipeline'" in refusal(groups, folder, split="pipeline")
    assert "dtype=" in refusal(groups, folder, dtype=mx.int8)
    assert "progress" in refusal(groups, folder, TypeError, progress=True)
    errors = on_each(groups, lambda group: load_on(group, folder, weights=[1, 1 + group.rank]))
    assert [type(error) for error in errors] == [nuvec.MismatchError] * 2
    errors = on_each(groups, lambda group: load_on(group, folder, weights=[1, 1 - group.rank]))
    assert all(str(error).startswith("on rank 1: weights=[1, 0]") for error in errors)


async def test_a_failure_in_the_last_step_is_the_same_error_on_every_rank(
    nuvec_groups, folder, refusal, monkeypatch
):
    def assemble(self, shares, arrays, group, real=splits.Division.assemble):
        if group.rank == 1:
            raise MemoryError("no room")
        return real(self, shares, arrays, group)

    monkeypatch.setattr(splits.Division, "assemble", assemble)
    assert refusal(await nuvec_groups(3), folder, MemoryError) == "on rank 1: no room"


async def test_a_missing_extra_is_named(nuvec_groups, folder, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert "extra `models`" in refusal(await nuvec_groups(2), folder, ImportError)
