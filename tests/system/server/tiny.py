"""Small random models with SmolLM2's tokenizer, and a template that has thinking and tools."""

import json

import mlx.core as mx
import transformers
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.generate import generate_step
from mlx_lm.models import llama

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINK, END_THINK, CALL, END_CALL = range(49152, 49156)
START_TURN, END_TURN = 1, 2
CONTEXT = 4096

TEMPLATE = """\
{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{% if reasoning_effort %}<|im_start|>effort {{ reasoning_effort }}<|im_end|>{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}
{%- for tool_call in (message.tool_calls or []) | map(attribute="function") -%}
<tool_call>{{ tool_call.name }} {{ tool_call.arguments | tojson }}</tool_call>
{%- endfor %}<|im_end|>{% endfor %}<|im_start|>assistant
{% if begin_thinking and enable_thinking %}<think>{% endif %}"""


def write(folder, **changes):
    config = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64}
    config |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}
    config |= {"vocab_size": 49160, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    config |= {"max_position_embeddings": CONTEXT, "eos_token_id": END_TURN, **changes}
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    # Large weights make every token depend on the whole context, so that a wrong cache shows.
    weights = {name: x * 3 if x.ndim == 2 else x for name, x in tree_flatten(model.parameters())}
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(MARKERS)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


class Reference:
    """mlx-lm alone, in this process."""

    def __init__(self, folder):
        self.model, self.tokenizer = load(str(folder))

    def greedy(self, prompt, count):
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return [token for token, _ in generate_step(mx.array(tokens), self.model, max_tokens=count)]
