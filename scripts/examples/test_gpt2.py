"""The example gives the tokens that transformers does."""

import asyncio
import subprocess
import sys

import pytest
import torch
import transformers

import nuvec
from nuvec import testing
from scripts.examples import gpt2

PROMPTS = [[5], [1, 2, 3], list(range(1, 150))]  # The last takes three steps to read.


def greedy(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random model's folder, and its 30 tokens for each of the prompts."""
    torch.manual_seed(0)
    sizes = {"n_embd": 40, "n_head": 5, "n_layer": 2, "n_positions": 200, "vocab_size": 300}
    config = transformers.GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    expected = [greedy(model, prompt, 30) for prompt in PROMPTS]
    assert all(len(set(tokens)) > 10 for tokens in expected)
    return folder, expected


@pytest.mark.parametrize("size", [1, 2, 3])
async def test_requests_that_share_their_steps_get_their_own_tokens(tiny, size):
    folder, expected = tiny
    async with testing.serving(lambda: gpt2.make_service(folder), size) as service:
        assert await asyncio.gather(*(service.call(each, 30) for each in PROMPTS)) == expected
        with pytest.raises(ValueError, match="2 to 200 tokens"):
            await service.call([1], 200)


async def test_answers_outlive_a_lost_worker(tiny):
    (folder, expected), groups = tiny, []

    def make_service():
        groups.append(nuvec.default_group())
        return gpt2.make_service(folder)

    async with testing.serving(make_service, 3, options=nuvec.Options(min_size=2)) as service:
        testing.delay(groups[2], 0.02)  # No answer may end before the kill.
        others = asyncio.gather(*(service.call(each, 30) for each in PROMPTS[1:]))
        stream = service.stream(PROMPTS[0], 30)
        first = await anext(stream)
        testing.kill(groups[2])
        assert [[first] + [token async for token in stream], *await others] == expected
        assert service.health().epoch > 0


@pytest.mark.timeout(300)
def test_the_command_continues_a_prompt_with_the_real_model():
    name, prompt = "distilbert/distilgpt2", "The capital of France is"
    command = [sys.executable, "-m", "nuvec", "launch", "-n", "2", gpt2.__file__, prompt]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.GPT2LMHeadModel.from_pretrained(name)
    assert repr(prompt + tokenizer.decode(greedy(model, tokenizer.encode(prompt), 20))) in output
