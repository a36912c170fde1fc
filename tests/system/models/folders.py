"""Tiny models saved as checkpoints are, and loading them on ranks that are threads."""

import json
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm import utils
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<eos>", *(f"w{number}" for number in range(62))]
TOKENS = [[5, 9, 33, 2, 61, 17]]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 6,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(WORDS),
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
}


def save(folder, *, seed=0, files=1, bits=None, dtype=mx.float32, convert=dict, **changes):
    """`convert` gives the checkpoint's tensors for the model's."""
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    model_class, arguments = utils._get_classes(config)
    mx.random.seed(seed)
    model = model_class(arguments.from_dict(config))
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    (folder / "config.json").write_text(json.dumps(config))
    tensors, homes = list(convert(dict(tree_flatten(model.parameters()))).items()), {}
    for number in range(files):
        name = f"model-{number + 1}-of-{files}.safetensors" if files > 1 else "model.safetensors"
        mx.save_safetensors(str(folder / name), part := dict(tensors[number::files]))
        homes |= dict.fromkeys(part, name)
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits_of(model):
    return np.array(model(mx.array(TOKENS)).astype(mx.float32))


def unsplit(folder, dtype=None):
    model, _ = utils.load_model(folder)
    if dtype:
        model.set_dtype(dtype)
    return logits_of(model)


def on_each(groups, work):
    """What `work(group)` gives on each rank, or the exception that it raises."""
    with ThreadPoolExecutor(len(groups)) as pool:
        futures = [pool.submit(work, group) for group in groups]
        return [future.exception() or future.result() for future in futures]
