"""Holds an answer to a JSON schema or to a tool call, with a grammar for llguidance."""

import functools
import json
from typing import Any, Literal

import llguidance
import llguidance.hf

from nuvec.server.queries import Function, Refusal, Schema

MAX_SCHEMA_BYTES = 256 << 10
MAX_PROPERTIES = 5000  # of one object, whose cost grows with their square
# llguidance recurses along `$ref`s. A chain of them within that limit can take 100 MB of stack.
STACK_BYTES = 256 << 20

# "open": the prompt has begun the thinking. "allowed": the model may begin it.
Thinking = Literal["open", "allowed", "off"]

# With free white space, a weak model pads its JSON until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        # So that a step need not compile what a request has just checked, for each of its choices.
        self._compiled = functools.lru_cache(8)(self._compile)

    @functools.cached_property
    def tokens(self) -> Any:
        """llguidance's tokenizer. It takes a second to make, so that waits until it is needed."""
        size, ends = max(self._vocabulary, len(self._tokenizer)), self._tokenizer.eos_token_ids
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer._tokenizer, size, sorted(ends))
        except ValueError as error:
            raise Refusal(f"this model's tokenizer allows no schema or logprobs: {error}") from None

    def matcher(self, grammar: str) -> Any:
        """Call it, and `write`, in a thread with `STACK_BYTES`."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> Any:
        return llguidance.LLMatcher(self.tokens, grammar, log_level=0)

    def write(
        self,
        schema: Schema | None,
        tools: list[Function],
        must_call: bool,
        call_start: str,
        thinking: Thinking,
    ) -> str | None:
        """The grammar of an answer, or `None` where it is free. A call is the answer's end."""
        if schema is None and not must_call and not any(tool.strict for tool in tools):
            return None
        _check_width(schema, "response_format")
        _check_width([tool.parameters for tool in tools], "tools")
        rules, answers = [r"TEXT: /(.|\n)*/"], []
        if tools:
            rules.append(f'call: "\\n"? ({" | ".join(map(_call, tools))})')
            if must_call or schema is not None:
                answers.append(f"{self._literal(call_start)} call")
            else:
                rules.append(self._text_until("preamble", call_start))
                answers += ["TEXT", "preamble call"]
        if schema is not None and not must_call:
            answers.append(_json(schema, is_lenient=False))
        start = f"({' | '.join(answers)})"
        if thinking != "off":
            rules.append(self._text_until("thought", self._tokenizer.think_end))
            opening = self._literal(self._tokenizer.think_start)
            start = ("thought " if thinking == "open" else f"({opening} thought)? ") + start
        grammar = "\n".join([f"start: {start}", *rules])
        self._check(grammar, "tools" if schema is None else "response_format")
        return grammar

    def _check(self, grammar: str, param: str) -> None:
        if len(grammar) > MAX_SCHEMA_BYTES:
            raise Refusal(f"the schemas are longer than {MAX_SCHEMA_BYTES} bytes", param)
        matcher = self.matcher(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:500]
            raise Refusal(f"the schema cannot be enforced: {cause}", param)

    def _literal(self, marker: str) -> str:
        return " ".join(
            f"<[{token}]>"
            if self.tokens.is_special_token(token)
            else json.dumps(self.tokens.decode_str([token]))
            for token in self.tokens.tokenize_str(marker, parse_special=True)
        )

    def _text_until(self, name: str, marker: str) -> str:
        """Text never holds a special token. Any other marker has to end it at first sight."""
        literal = self._literal(marker)
        return f"{name}{'' if literal.startswith('<') else '[lazy]'}: TEXT {literal}"


def _check_width(value: object, param: str) -> None:
    if isinstance(value, dict):
        names = [value.get("properties"), value.get("required")]
        if any(isinstance(each, dict | list) and len(each) > MAX_PROPERTIES for each in names):
            raise Refusal(f"an object has more than {MAX_PROPERTIES} properties", param)
        value = list(value.values())
    for each in value if isinstance(value, list) else []:
        _check_width(each, param)


def _call(tool: Function) -> str:
    head = f'{{"name": {json.dumps(tool.name)}, "arguments": '
    schema = {"type": "object", **(tool.parameters or _NO_PARAMETERS)}
    return f'{json.dumps(head)} {_json(schema, is_lenient=not tool.strict)} "}}"'


def _json(schema: Schema, is_lenient: bool) -> str:
    """A lenient schema may have keywords that llguidance cannot enforce."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": is_lenient}})
