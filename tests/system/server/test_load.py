"""The prompt cache, sharing steps, and admission by memory."""

import asyncio
import random
import signal

import mlx.core as mx
import openai
import pytest
from mlx_lm.models import mamba

from nuvec import testing
from nuvec.server import batches
from nuvec.server.app import Api
from nuvec.server.engine import share_out
from nuvec.server.prompts import Prompter
from nuvec.server.queries import Completion
from nuvec.server.sampling import Token
from nuvec.serving import BatchService
from nuvec.serving.scheduler import MAX_UNREAD
from tests.support.values import eventually
from tests.system.server import tiny
from tests.system.server.conftest import Server

# The client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


def words(count, seed):
    return random.Random(seed).choices(range(20, 49000), k=count)


async def chat_for_five_turns(server, reference, length):
    """Gives each turn's tokens that were not cached."""
    prompt, read = words(length, "chat"), []
    for turn in range(5):
        answer = await server.complete(prompt, 6)
        assert answer.choices[0].token_ids == reference.greedy(prompt, 6)
        read.append(len(prompt) - answer.usage.prompt_tokens_details.cached_tokens)
        # One turn rewrites the end of the last prompt, as templates that drop the thinking do.
        prompt = (prompt[:-3] if turn == 2 else prompt + answer.choices[0].token_ids) + words(
            20, turn
        )
    return read


async def test_a_later_turn_reads_only_its_new_tokens(server, reference):
    assert await chat_for_five_turns(server, reference, 300) == [300, 21, 21, 20, 21]


async def test_a_short_request_shares_the_steps_of_a_long_prompt(server):
    async with await server.complete(words(3000, "long"), 1, stream=True) as long:
        first = asyncio.create_task(anext(long))
        await server.tokens("Hi", 1)
        assert not first.done()
        first.cancel()
        await asyncio.wait([first])


def test_the_shortest_prompts_are_read_first_and_the_oldest_never_starves():
    assert share_out(256, [3000, 10, 500]) == [64, 10, 182]
    assert share_out(256, [3000, *[100] * 3]) == [64, 100, 92, 0]
    assert share_out(256, [3000]) == [256]


def test_unequal_prompts_of_a_recurrent_model_get_the_logits_that_they_get_alone():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "state_size": 4, "time_step_rank": 4}
    config = {"model_type": "mamba", "vocab_size": 40, "num_hidden_layers": 1, "conv_kernel": 3}
    config |= {"use_bias": False, "use_conv_bias": True, **sizes}
    mx.disable_compile()
    mx.random.seed(0)
    model = mamba.Model(mamba.ModelArgs.from_dict(config))
    rows = [batches.Row(list(range(n, 9)), cache=model.make_cache()) for n in (1, 2, 4)]
    batches.read(model, {row: len(row.tokens) - 1 for row in rows})
    alone = [model(mx.array([row.tokens]), cache=model.make_cache())[0, -1] for row in rows]
    assert mx.allclose(batches.Batch(rows).advance(model), mx.stack(alone), atol=1e-5)


async def crowd(server, reference, lengths):
    """They come and go at random, with shared beginnings, and every third leaves early."""

    async def request(n, prompt, expected):
        if n % 3:
            assert await server.tokens(prompt, len(expected), stream=n % 3 == 1) == expected
            return
        async with await server.complete(prompt, 150, stream=True) as stream:
            assert (await anext(stream)).choices[0].token_ids == expected[:1]

    prompts = [words(length, n % 2) + words(n % 4, n) for n, length in enumerate(lengths)]
    expected = [reference.greedy(prompt, 3 + n % 7) for n, prompt in enumerate(prompts)]
    await asyncio.gather(*map(request, range(len(prompts)), prompts, expected))


async def test_a_crowd_of_unequal_requests_each_get_their_own_tokens(server, reference):
    await crowd(server, reference, [1, 2, 700, 5, 9, 30, 31, 40, 9, 650, 1, 100] * 2)


async def test_an_answer_ends_and_frees_its_memory_although_its_client_has_stopped_reading(
    reference,
):
    def step(batch):
        (sequence,) = batch
        sequence.state = (sequence.state or 0) + 1
        for _ in range(MAX_UNREAD):
            sequence.emit(Token(500))
        if sequence.state == 3:
            sequence.emit(Token(500, "length"))
            sequence.finish()

    prompter = Prompter(reference.tokenizer, None, tiny.CONTEXT, 49160)
    prepared = prompter.prepare(Completion(prompt="Hi"), tiny.CONTEXT)
    async with testing.serving(lambda: BatchService(lambda _: step), 1) as service:
        pieces = Api(service, "", prompter, None)._generate(prepared, None)
        await anext(pieces)
        await eventually(lambda: service.health().running + service.health().waiting == 0)
        assert len([piece async for piece in pieces]) == 3 * MAX_UNREAD


async def test_a_small_memory_with_sliding_windows_and_a_key(tmp_path, reference):
    kinds = ["sliding_attention", "full_attention", "full_attention", "full_attention"]
    folder = tiny.write(tmp_path, layer_types=kinds, sliding_window=24)
    reference = tiny.Reference(folder)
    with Server(tmp_path, folder, "-n", 2, "--cache-tokens", 4000, key="secret") as server:
        async with server.connected():
            for header in [{}, {"authorization": "Bearer secreT"}, {"authorization": "Bearer é"}]:
                assert server.http("/v1/models", **header)[1]["error"]["code"] == "invalid_api_key"
            assert server.http("/metrics")[0] == 401
            # A window cannot be cut back, so these hits come from copies made on the way.
            assert await chat_for_five_turns(server, reference, 100) == [100, 21, 21, 34, 21]
            await crowd(server, reference, [1, 2, 200, 5, 9, 30, 31, 40, 9, 150, 1, 100])
            again = await server.complete(words(100, "chat"), 1)
            assert again.usage.prompt_tokens_details.cached_tokens == 0, "it was not evicted"

            with pytest.raises(
                openai.BadRequestError, match="of 3000, which is what fits in memory"
            ):
                await server.complete("Hi", 3000)
            endless = {"stream": True, "logit_bias": {tiny.END_TURN: -100}}
            async with await server.complete("Hi", 2999, **endless):
                waiting = asyncio.create_task(server.complete("Hi", 1, n=32))
                await server.until(lambda: server.has(running=1, waiting=32))
                with pytest.raises(openai.RateLimitError):
                    await server.complete("Hi", 1, n=128, stream=True)
            assert len((await waiting).choices) == 32

            async with await server.complete("Hi", 2999, **endless):
                server.process.send_signal(signal.SIGINT)
                await server.until(lambda: "Stopping" in server.output)
                server.process.send_signal(signal.SIGINT)
                assert await asyncio.to_thread(server.process.wait, 20) == 130
