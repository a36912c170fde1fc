"""Reading what a model writes, with mlx-lm's format for tools and with the server's own."""

import json

import pytest
from mlx_lm.utils import load_tokenizer

from nuvec.server.answers import Answer
from nuvec.server.grammars import Grammars
from nuvec.server.prompts import Prompter
from nuvec.server.queries import Chat, parse
from nuvec.server.sampling import Token
from tests.system.server import tiny

FUNCTION = {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
STRICT = [{"type": "function", "function": FUNCTION | {"strict": True}}]


def call(x):
    return "<tool_call>" + json.dumps({"name": "f", "arguments": {"x": x}}, ensure_ascii=False)


@pytest.fixture(scope="module", params=["its own", "the server's"])
def prompter(request, reference):
    tokenizer = reference.tokenizer if request.param == "its own" else load_tokenizer(tiny.SMOLLM)
    assert tokenizer.has_tool_calling == (request.param == "its own")
    return Prompter(tokenizer, Grammars(tokenizer, len(tokenizer)), 4096, len(tokenizer))


def prepare(prompter, **fields):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields})
    return prompter.prepare(parse(Chat, body.encode()), 4096)


def read(prompter, text, **fields):
    """The content, the reasoning, each call's `x`, and the reason for the end."""
    prepared = prepare(prompter, **fields)
    ids = prompter.tokenizer.encode(text)
    if prepared.grammar:
        assert prompter.grammars.matcher(prepared.grammar).consume_tokens([*ids, tiny.END_TURN])
    answer, pieces = Answer(0, prepared, prompter.tokenizer), []
    for token in [*map(Token, ids), Token(tiny.END_TURN, "stop", True)]:
        pieces.append(answer.add(token))
        if pieces[-1].reason:
            break
    calls = [each for piece in pieces for each in piece.calls]
    assert [each["index"] for each in calls] == list(range(len(calls)))
    return (
        "".join(piece.content for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [json.loads(each["function"]["arguments"])["x"] for each in calls],
        pieces[-1].reason,
    )


def test_calls_come_apart_from_the_content(prompter):
    text = f"Well. {call('東京')}</tool_call>\n{call('b')}</tool_call>"
    assert read(prompter, text, tools=TOOLS) == ("Well. ", "", ["東京", "b"], "tool_calls")
    assert read(prompter, text, tools=TOOLS, parallel_tool_calls=False)[2] == ["東京"]


def test_a_call_that_is_malformed_or_has_no_tool_is_given_as_it_was_written(prompter):
    for text in ["<tool_call>{oops", "<tool_call>{oops</tool_call> So."]:
        assert read(prompter, text, tools=TOOLS) == (text, "", [], "stop")
    text = call("a") + "</tool_call>"
    assert read(prompter, text) == (text, "", [], "stop")


def test_a_strict_tool_leaves_the_text_free_and_holds_the_call(prompter):
    assert read(prompter, "No need 🙂", tools=STRICT) == ("No need 🙂", "", [], "stop")
    assert read(prompter, "So: " + call("a"), tools=STRICT) == ("So: ", "", ["a"], "tool_calls")
    matcher = prompter.grammars.matcher(prepare(prompter, tools=STRICT).grammar)
    assert not matcher.consume_tokens(prompter.tokenizer.encode("So: " + call(1)))


def test_a_stop_string_that_only_begins_is_not_lost(prompter):
    assert read(prompter, "one two", stop="two three") == ("one two", "", [], "stop")
    assert read(prompter, "one<|im_start|> two three!", stop="two three")[0] == "one "


def test_thinking_is_not_content_and_no_stop_ends_it(prompter):
    text = "<think>so, so</think>\n\nYes, yes"
    expected = ("Yes", "so, so") if prompter.tokenizer.has_thinking else ("<think>so", "")
    assert read(prompter, text, stop=",")[:2] == expected


def test_a_marker_inside_json_is_text():
    tokenizer = load_tokenizer(tiny.SMOLLM)
    prompter = Prompter(tokenizer, Grammars(tokenizer, len(tokenizer)), 4096, len(tokenizer))
    text, fields = '{"a": "<tool_call>"}', {"response_format": {"type": "json_object"}}
    assert read(prompter, text, tools=TOOLS, **fields) == (text, "", [], "stop")
    assert read(prompter, call("</tool_call>"), tools=STRICT)[2] == ["</tool_call>"]


def test_every_template_shows_the_tools_the_calls_and_their_results(prompter):
    made = {"id": "a", "function": {"name": "f", "arguments": '{"x": "asked"}'}}
    history = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "answered"}]
    text = prompter.tokenizer.decode(prepare(prompter, messages=history, tools=TOOLS).prompts[0])
    assert all(part in text for part in ["properties", '{"x": "asked"}', "answered"])
