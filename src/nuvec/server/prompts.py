"""A query into what the engine is to do for each of its choices."""

import inspect
import itertools
import json
import random
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import msgspec
from transformers import PreTrainedTokenizerBase

from nuvec.server.grammars import Grammars, Thinking
from nuvec.server.queries import MAX_CHOICES, Chat, Completion, Function, Message, Refusal, Sampling
from nuvec.server.sampling import Order

# How a model calls tools if mlx-lm knows no format of its own.
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_TOOL_GUIDE = (
    "You have these tools:\n{tools}\n\nTo use one, answer with "
    f'{CALL_START}{{{{"name": NAME, "arguments": OBJECT}}}}{CALL_END}'
)
# These steer the renderer itself. `chat_template` would let a client run a template of its own.
_NOT_VARIABLES = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}


@dataclass
class Prepared:
    """A query's orders, and what is needed to read their answers."""

    query: Chat | Completion
    prompts: list[list[int]]
    orders: list[Order] = field(default_factory=list)
    tools: list[Function] = field(default_factory=list)
    thinking: Thinking = "off"
    grammar: str | None = None


class Prompter:
    def __init__(self, tokenizer: Any, grammars: Grammars, context: int, vocabulary: int) -> None:
        self.tokenizer, self.grammars, self.context = tokenizer, grammars, context
        self._vocabulary = vocabulary

    def prepare(self, query: Chat | Completion, budget: int) -> Prepared:
        """`budget` is the most tokens that memory allows. This blocks, and raises `Refusal`."""
        if isinstance(query, Chat):
            prepared, param = self._chat(query), "messages"
            alternatives = query.top_logprobs if query.logprobs else None
        else:
            prepared, param = Prepared(query, self._texts(query)), "prompt"
            alternatives = query.logprobs
        if alternatives is not None:
            _ = self.grammars.tokens  # Replies name tokens by it, on the loop.
        if not all(key.isascii() and key.isdecimal() and len(key) < 10 for key in query.logit_bias):
            raise Refusal("the keys of logit_bias must be token ids", "logit_bias")
        self._check_tokens([int(key) for key in query.logit_bias], "logit_bias")
        sampling = Sampling(**{name: getattr(query, name) for name in Sampling.__struct_fields__})
        seeds = random.Random(query.seed)
        for prompt in prepared.prompts:
            self._check_tokens(prompt, param)
            limit = self._max_tokens(len(prompt), query.max_tokens, budget, param)
            prepared.orders += [
                Order(
                    prompt, limit, sampling, seeds.getrandbits(62), alternatives, prepared.grammar
                )
                for _ in range(query.n)
            ]
        return prepared

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise Refusal(f"tokens must be from 0 to {self._vocabulary - 1}", param)

    def _max_tokens(self, length: int, asked: int | None, budget: int, param: str) -> int:
        if not length:
            raise Refusal("the prompt is empty", param)
        most = min(self.context, budget)
        if length + (1 if asked is None else asked) > most:
            what = "the model's context" if most == self.context else "what fits in memory"
            raise Refusal(
                f"the prompt's {length} tokens and {asked or 1} more exceed the maximum context "
                f"length of {most}, which is {what}",
                param,
                "context_length_exceeded",
            )
        # Memory is set aside for all that a request may make, so the default leaves others some.
        return min(most - length, max(budget // 8, 4096)) if asked is None else asked

    def _texts(self, query: Completion) -> list[list[int]]:
        given: Any = query.prompt
        if isinstance(given, str) or all(isinstance(each, int) for each in given):
            given = [given]
        if any(isinstance(each, int) for each in given):
            raise Refusal("the prompt mixes single tokens with whole prompts", "prompt")
        if len(given) * query.n > MAX_CHOICES:
            raise Refusal(f"the request asks for more than {MAX_CHOICES} choices", "prompt")
        encode = self.tokenizer.encode
        return [encode(each, verbose=False) if isinstance(each, str) else each for each in given]

    def _chat(self, query: Chat) -> Prepared:
        tokenizer = self.tokenizer
        tools, must_call = query.choose_tools()
        variables = _variables(query)
        text = self._render(query.messages, tools, variables)
        thinking: Thinking = "off"
        if tokenizer.has_thinking and text.rstrip().endswith(tokenizer.think_start):
            thinking = "open"
        elif tokenizer.has_thinking and variables.get("enable_thinking", True):
            thinking = "allowed"
        call_start = tokenizer.tool_call_start or CALL_START
        schema = query.response_format.schema
        grammar = self.grammars.write(schema, tools, must_call, call_start, thinking)
        prompt = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return Prepared(query, [prompt], [], tools, thinking, grammar)

    def _render(
        self, given: list[Message], tools: list[Function], variables: dict[str, Any]
    ) -> str:
        if not self.tokenizer.has_chat_template:
            raise Refusal("this model has no chat template; use /v1/completions", "messages")
        messages = [_for_template(message) for message in given]
        if not self.tokenizer.has_tool_calling:
            messages = _with_tools_as_text(messages, tools)
        elif tools:
            variables = variables | {"tools": for_template(tools)}
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # A template is code, and may raise anything.
            raise Refusal(f"the chat template refuses the messages: {error}", "messages") from None
        return text


def for_template(tools: list[Function]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in tools]


def _variables(query: Chat) -> dict[str, Any]:
    if names := sorted(query.chat_template_kwargs.keys() & _NOT_VARIABLES):
        raise Refusal(f"chat_template_kwargs cannot set {names[0]}", "chat_template_kwargs")
    if (effort := query.reasoning_effort) is None:
        return query.chat_template_kwargs
    implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return implied | query.chat_template_kwargs


def _for_template(message: Message) -> dict[str, Any]:
    reasoning = message.reasoning or message.reasoning_content
    calls = []
    for call in message.tool_calls or []:
        try:
            arguments = msgspec.json.decode(call.function.arguments or "{}")
        except (msgspec.DecodeError, RecursionError):  # An agent sends a model's mistakes back.
            arguments = call.function.arguments
        function = {"name": call.function.name, "arguments": arguments}
        calls.append({"id": call.id, "type": "function", "function": function})
    optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
    optional |= {"reasoning": reasoning, "reasoning_content": reasoning}
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.text} | {k: v for k, v in optional.items() if v}


def _with_tools_as_text(messages: list[dict[str, Any]], tools: list[Function]) -> list[Any]:
    """For a template that would leave out the tools, the calls and their results."""
    result = []
    for role, run in itertools.groupby(messages, itemgetter("role")):
        if role == "tool":  # as one turn, since many templates want the roles to alternate
            texts = [f"<tool_response>{each['content']}</tool_response>" for each in run]
            result.append({"role": "user", "content": "\n".join(texts)})
            continue
        for message in run:
            for call in message.pop("tool_calls", []):
                written = json.dumps(call["function"], ensure_ascii=False)
                message["content"] += f"{CALL_START}{written}{CALL_END}"
            result.append(message)
    if tools:
        guide = _TOOL_GUIDE.format(tools=b"\n".join(map(msgspec.json.encode, tools)).decode())
        if result[0]["role"] == "system":
            guide = f"{result.pop(0)['content']}\n\n{guide}"
        result.insert(0, {"role": "system", "content": guide})
    return result
