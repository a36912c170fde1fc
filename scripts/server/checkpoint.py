"""A model's files: from the Hub to rank 0, and from there to the other ranks."""

import hashlib
import importlib
import json
import os
from pathlib import Path

from huggingface_hub import snapshot_download

import nuvec.files

FILES = ["*.json", "*.jinja", "*.txt", "*.tiktoken", "*.model", "model*.safetensors"]


def download(name):
    """The folder with a model's files. `name` is such a folder, or a name on the Hub."""
    if not Path(name).is_dir():
        name = snapshot_download(name, allow_patterns=FILES, ignore_patterns="*/*")
    return Path(name).resolve()


async def share(group, folder, cache):
    """This rank's copy of rank 0's `folder`."""
    # A snapshot's path holds its revision, so two revisions never mix their files.
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16] if group.rank == 0 else None
    name = await group.broadcast_object(name)
    if group.rank > 0:
        folder = cache.expanduser() / Path(name).name
    await nuvec.files.broadcast(folder, group=group)
    # A shard that is left from an earlier version of the model would be loaded with the rest.
    names = await group.broadcast_object([file.name for file in model_files(folder)])
    for file in model_files(folder) if group.rank > 0 else ():
        if file.name not in names:
            file.unlink(missing_ok=True)
    return folder


def model_files(folder):
    return sorted({file for pattern in FILES for file in folder.glob(pattern)})


def tensors_in(path):
    """The header of a safetensors file, and where its data start. Raises if the file is cut."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8) if start <= min(size, 100 << 20) else "")
        except ValueError:
            raise ValueError(f"{path.name} is cut short, or is no safetensors file") from None
    header.pop("__metadata__", None)
    wanted = start + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    if size != wanted:
        raise ValueError(f"{path.name} has {size:,} bytes, and its header says {wanted:,}")
    return header, start


def check_files(folder):
    """The loaders would go on without a file, a shard or a tensor, with random weights."""
    for path in [folder / "config.json", *folder.glob("*.json")]:
        try:
            json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path.name} is cut short or damaged: {error}") from None
    shards = {path.name: tensors_in(path)[0] for path in folder.glob("model*.safetensors")}
    if not shards:
        raise ValueError("there is no model*.safetensors file")
    if (index := folder / "model.safetensors.index.json").exists():
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
        # A conversion may leave the index of the original behind, and that names no file here.
        if (missing := listed - shards.keys()) and missing != listed:
            raise ValueError(f"{min(missing)} is missing")
    tensors = [tensor for shard in shards.values() for tensor in shard]
    if len(set(tensors)) < len(tensors):
        raise ValueError(f"{', '.join(sorted(shards))} hold the same tensors more than once")


def checked_tokenizer(folder):
    """The tokenizer, if the whole model is there. Raises `OSError` or `ValueError` if not."""
    check_files(folder)
    code_for(folder).check_weights(folder)
    return code_for(folder).Tokenizer(folder)


def code_for(folder):
    """The module with this model's `Model`, `Tokenizer` and `check_weights`. GPT-2 needs no MLX."""
    kind = json.loads((folder / "config.json").read_text()).get("model_type", "gpt2")
    return importlib.import_module(".gpt2" if kind == "gpt2" else ".mlx_models", __package__)
