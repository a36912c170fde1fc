"""OpenAI's API, through its own client. The client's types are generated from its spec."""

import asyncio
import json
from typing import Literal

import mlx.core as mx
import openai
import pydantic
import pydantic_ai
import pytest
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.system.server import tiny

# The client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]


class Weather(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima", "東京"]
    degrees: int = pydantic.Field(ge=-50, le=50)
    is_wet: bool


SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "w", "schema": Weather.model_json_schema()},
}
REPORT = {"name": "report", "parameters": Weather.model_json_schema()}
TOOLS = [{"type": "function", "function": each} for each in (REPORT, {"name": "rest"})]


def checked(kind, reply):
    return kind.model_validate_json(reply.to_json(), strict=True)


async def test_it_shows_the_placement_and_gives_the_tokens_of_one_process(server, reference):
    assert "split by layers" in server.output and "rank 1: layers" in server.output
    answer = checked(Completion, await server.complete(["Once upon", "A"], 12, n=2))
    expected = [reference.greedy(prompt, 12) for prompt in ["Once upon"] * 2 + ["A"] * 2]
    assert [choice.token_ids for choice in answer.choices] == expected
    assert answer.choices[0].text == reference.tokenizer.decode(expected[0])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 48)
    (model,) = (await server.client.models.list()).data
    assert await server.client.models.retrieve(model.id) == model


async def test_a_streamed_chat_is_the_whole_one_in_pieces(server):
    options = {"max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = checked(ChatCompletion, await server.chat("Hello", **options))
    stream = await server.chat("Hello", True, stream_options={"include_usage": True}, **options)
    *chunks, last = [checked(ChatCompletionChunk, chunk) async for chunk in stream]
    choices, (choice,) = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(each.delta.content or "" for each in choices) == choice.message.content
    assert [each.delta.role for each in choices] == ["assistant"] + [None] * 8
    assert [each.finish_reason for each in choices] == [None] * 8 + ["length"]
    assert "refusal" in choice.message.model_fields_set
    spelled = b"".join(bytes(each.bytes) for each in choice.logprobs.content)
    assert spelled.decode(errors="replace").strip() == choice.message.content.strip()
    assert last.usage.total_tokens == whole.usage.total_tokens and not last.choices


async def test_logprobs_are_the_models(server, reference):
    logits = reference.model(mx.array([[5, 6, 7]]))[0, -1]
    best = sorted((logits - mx.logsumexp(logits)).tolist())[:-4:-1]
    (choice,) = checked(Completion, await server.complete([5, 6, 7], 1, logprobs=3)).choices
    assert list(choice.logprobs.top_logprobs[0].values()) == pytest.approx(best, abs=1e-4)
    assert choice.logprobs.token_logprobs == pytest.approx(best[:1], abs=1e-4)


async def test_a_seed_gives_the_same_choices_alone_and_in_a_crowd(server):
    async def choices(seed):
        answer = await server.complete("Hi", 6, temperature=1.5, seed=seed, n=2)
        return [tuple(choice.token_ids) for choice in answer.choices]

    alone, crowd = await choices(1), await asyncio.gather(*map(choices, [0, 1, -(2**70)]))
    assert crowd[1] == alone and len({each for pair in crowd for each in pair}) == 6


@pytest.mark.parametrize("option", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"top_p": 1e-6}])
async def test_a_filter_that_leaves_one_token_is_greedy(server, reference, option):
    assert await server.tokens("Hi", 5, temperature=2, **option) == reference.greedy("Hi", 5)


async def test_a_bias_repeats_a_token_until_a_penalty_outweighs_it(server):
    bias = {"logit_bias": {"500": 60}}
    assert await server.tokens("Hi", 50, **bias) == [500] * 50
    assert 22 < (await server.tokens("Hi", 50, frequency_penalty=2, **bias)).count(500) < 35
    assert (await server.tokens("Hi", 5, repetition_penalty=100, **bias)).count(500) == 1
    twice = {"logit_bias": {"500": 99, "501": 99}, "temperature": 0}
    plain, fined = [await server.tokens("Hi", 12, presence_penalty=p, **twice) for p in (0, -2)]
    assert plain != fined


async def test_it_stops_at_a_string_a_special_token_and_a_token_id(server, reference):
    tokens = reference.greedy("Hi", 8)
    text = reference.tokenizer.decode(tokens)
    for options, expected in [
        ({"stop": ["never said", text[9:16]]}, text[:9]),
        ({"stop_token_ids": [tokens[3]]}, reference.tokenizer.decode(tokens[:3])),
        ({"stop": "<|im_start|>", "logit_bias": {tiny.START_TURN: 100}}, ""),
        ({"logit_bias": {tiny.END_TURN: 100}}, ""),
    ]:
        (choice,) = (await server.complete("Hi", 1000, **options)).choices
        assert (choice.text, choice.finish_reason) == (expected, "stop")


async def test_no_tokens_and_null_content_are_valid(server):
    history = [*HELLO, {"role": "assistant", "content": None}, *HELLO]
    answer = checked(ChatCompletion, await server.chat(history, max_tokens=0, stop=None))
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("", "length")


async def test_the_output_of_a_random_model_fits_the_schema(server):
    off = {"reasoning_effort": "none"}
    answer = await server.chat("Hi", response_format=SCHEMA, temperature=2, n=8, seed=0, **off)
    assert len({Weather.model_validate_json(c.message.content).city for c in answer.choices}) > 1
    assert {choice.finish_reason for choice in answer.choices} == {"stop"}


@pytest.mark.parametrize("is_begun", [False, True])
async def test_thinking_comes_apart_and_the_schema_begins_after_it(server, is_begun):
    bias = {tiny.THINK: 30, 500: 22, tiny.END_THINK: 12}  # The penalty ends the run of 500s.
    options = {"logit_bias": bias, "frequency_penalty": 2, "response_format": SCHEMA}
    if is_begun:
        options |= {"chat_template_kwargs": {"begin_thinking": True}}
        del bias[tiny.THINK]
    answer = await server.chat("Hi", **options)
    assert answer.choices[0].message.reasoning
    assert answer.usage.completion_tokens_details.reasoning_tokens > 0
    Weather.model_validate_json(answer.choices[0].message.content)


async def test_the_template_gets_the_effort_the_tools_and_their_history(server, reference):
    call = {"id": "a", "type": "function", "function": {"name": "rest", "arguments": '{"x":1}'}}
    history = [{"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "ok"}]}]
    answer = await server.chat(history, tools=TOOLS[1:], reasoning_effort="low", max_tokens=4)
    prompt = (
        f"<|im_start|>tools {json.dumps(TOOLS[1:])}<|im_end|><|im_start|>effort low<|im_end|>"
        '<|im_start|>assistant <tool_call>rest {"x": 1}</tool_call><|im_end|>'
        "<|im_start|>tool ok<|im_end|><|im_start|>assistant\n"
    )
    assert answer.choices[0].token_ids == reference.greedy(prompt, 4)


async def test_a_call_can_be_required_named_or_forbidden(server):
    answer = await server.chat(
        "Hi",
        tools=TOOLS,
        tool_choice="required",
        reasoning_effort="none",
        temperature=2,
        n=8,
        seed=0,
    )
    calls = [choice.message.tool_calls for choice in checked(ChatCompletion, answer).choices]
    assert {call.function.name for (call,) in calls} == {"report", "rest"}
    named = {"type": "function", "function": {"name": "report"}}
    async with server.client.chat.completions.stream(
        model="any",
        messages=HELLO,
        tools=[openai.pydantic_function_tool(Weather, name="report")],
        tool_choice=named,
        reasoning_effort="none",
    ) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Weather)
    eager = {"logit_bias": {tiny.CALL: 100}, "max_tokens": 3}
    answer = await server.chat("Hi", tools=TOOLS, tool_choice="none", **eager)
    assert answer.choices[0].message.tool_calls is None


@pytest.mark.parametrize("streams", [False, True])
async def test_an_agent_of_pydantic_ai_calls_its_tool_and_gives_typed_output(server, streams):
    asked = []

    async def until_used(context, definition):
        return None if asked else definition

    def look_up(city: Literal["Oslo", "Lima"]) -> str:
        asked.append(city)
        return "rain"

    agent = pydantic_ai.Agent(
        OpenAIChatModel("any", provider=OpenAIProvider(openai_client=server.client)),
        tools=[pydantic_ai.Tool(look_up, prepare=until_used)],
        output_type=pydantic_ai.NativeOutput(Weather),
        model_settings={
            "temperature": 0,
            "logit_bias": {str(tiny.CALL): 100, str(tiny.THINK): -100},
        },
    )
    if streams:
        async with agent.run_stream("How is the weather?") as result:
            output = await result.get_output()
    else:
        output = (await agent.run("How is the weather?")).output
    assert len(asked) == 1 and isinstance(output, Weather)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": tiny.CONTEXT}, "messages"),
        ({"n": 129}, "n"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"logit_bias": {"49160": 1}}, "logit_bias"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (
            schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
            "response_format",
        ),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (schema({"$ref": "other.json"}), "response_format"),
        (schema({"enum": list(range(100_000))}), "response_format"),
        (schema({"items": {"required": list(map(str, range(5001)))}}), "response_format"),
    ],
)
async def test_a_bad_request_is_told_which_field_is_wrong(server, fields, param):
    status, body = server.http("/v1/chat/completions", {"messages": HELLO, **fields})
    assert (status, ErrorObject.model_validate(body["error"]).param) == (400, param)
    assert body["error"].keys() == {"message", "type", "param", "code"}


async def test_the_longest_chain_of_references_is_followed(server):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5500)}
    chain = {"$defs": links | {"5500": {}}, "$ref": "#/$defs/0", "type": "array"}
    answer = await server.chat("Hi", max_tokens=1, n=2, reasoning_effort="none", **schema(chain))
    assert [choice.message.content[0] for choice in answer.choices] == ["[", "["]


async def test_a_body_that_is_no_json_or_too_long_is_refused(server):
    for body in [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"user":' + b"[" * 99999,
    ]:
        assert server.http("/v1/completions", body)[0] == 400
    for prompt in ["", [], [1, "a"], [-1], ["a"] * 129]:
        assert server.http("/v1/completions", {"prompt": prompt})[1]["error"]["param"] == "prompt"
    assert server.http("/v1/completions", b"", content_length=str(1 << 40))[0] == 413
    assert server.http("/v1/completions", b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 0}')[0] == 200
    assert server.http("/v1/embeddings")[1]["error"]["message"] == "Not Found: GET /v1/embeddings"


async def test_only_listed_pages_and_known_names_are_answered(server):
    body = {"prompt": "a", "max_tokens": 0}
    for headers in [
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"host": "other.example"},
    ]:
        assert server.http("/v1/completions", body, **headers)[0] == 403
    for host in ["localhost:1", "[::1]:1"]:
        assert server.http("/v1/completions", body, host=host)[0] == 200
    asking = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "authorization",
    }
    for origin, allowed in [("http://app.example",) * 2, ("http://other.example", None)]:
        with server.open("/v1/completions", None, "OPTIONS", origin=origin, **asking) as preflight:
            assert preflight.headers["access-control-allow-origin"] == allowed
    assert server.http("/v1/completions", body, origin="http://app.example")[0] == 200
