"""Tokens into content, reasoning and tool calls, as they come."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from mlx_lm.generate import TextStateMachine, make_text_state_machine
from mlx_lm.tool_parsers import json_tools

from nuvec.server.prompts import CALL_END, CALL_START, Prepared, for_template
from nuvec.server.queries import Chat
from nuvec.server.sampling import Token


@dataclass
class Piece:
    """What one token adds to a choice, or all of them."""

    index: int
    tokens: list[Token] = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    reason: str | None = None


class Answer:
    """One choice. A token may end in the middle of a character, a marker or a stop string."""

    def __init__(self, index: int, prepared: Prepared, tokenizer: Any) -> None:
        self._index, self._prepared, self._tokenizer = index, prepared, tokenizer
        self._detokenizer = tokenizer.detokenizer
        query = prepared.query
        if not isinstance(query, Chat):  # At the start of a text, a space would be dropped.
            self._decode(tokenizer.encode("a", add_special_tokens=False)[-1])
        self._parts = _first_state(prepared, tokenizer)
        self._stops = TextStateMachine({"normal": [(s, None) for s in query.stops]}).make_state()
        self._special = set(tokenizer.all_special_ids)
        self._is_json = isinstance(query, Chat) and query.response_format.schema is not None
        self._one_call = isinstance(query, Chat) and not query.parallel_tool_calls
        self._call: list[str] = []  # the text of the one that is being made
        self._calls = 0
        self._has_content = self._skips_space = False

    def add(self, token: Token) -> Piece:
        piece = Piece(self._index, [token], reason=token.reason)
        text = "" if token.is_end else self._decode(token.id)
        if token.reason:
            self._detokenizer.finalize()
            text += self._detokenizer.last_segment
        self._parts, segments = TextStateMachine.split(self._parts, text)
        state = self._parts[0]
        # Within a grammar's JSON, a marker is part of a string.
        is_json = state == "tool" or (state == "normal" and self._is_json and segments[-1][1])
        if token.reason or (self._prepared.grammar and is_json):
            segments[-1] = state, segments[-1][1] + TextStateMachine.flush(self._parts)[1]
            self._parts = TextStateMachine().make_state(state)
        for place, (state, text) in enumerate(segments, 1):
            self._take(piece, state, text, is_closed=place < len(segments))
        self._find_stop(piece)
        if token.id in self._special and not self._prepared.grammar:
            name = self._tokenizer.decode([token.id])
            piece.content = piece.content.replace(name, "")
        if self._calls and (self._one_call or piece.reason == "stop"):
            piece.reason = "tool_calls"
        return piece

    def _decode(self, token: int) -> str:
        if token < len(self._tokenizer):  # A model may have more rows than its tokenizer words.
            self._detokenizer.add_token(token)
        text: str = self._detokenizer.last_segment
        return text

    def _take(self, piece: Piece, state: str, text: str, is_closed: bool) -> None:
        if state == "reasoning":
            piece.reasoning += text
            self._skips_space = not self._has_content
        elif state == "tool":
            self._call.append(text)
            if is_closed or piece.reason:
                self._end_call(piece, is_closed)
        elif state == "normal" and (text := text.lstrip() if self._skips_space else text):
            piece.content += text
            self._has_content, self._skips_space = True, False

    def _end_call(self, piece: Piece, is_closed: bool) -> None:
        text, self._call = "".join(self._call), []
        if not (calls := self._parse(text)):  # It was cut off, or is malformed.
            start, end = self._tokenizer.tool_call_start, self._tokenizer.tool_call_end
            start, end = (start, end or "") if start else (CALL_START, CALL_END)
            piece.content += start + text + end * is_closed
            self._skips_space = False
            return
        for call in calls[: 1 - self._calls] if self._one_call else calls:
            piece.calls.append({"index": self._calls, "type": "function", **call})
            self._calls += 1
        self._skips_space = True

    def _parse(self, text: str) -> list[dict[str, Any]]:
        own_parser = None if self._prepared.grammar else self._tokenizer.tool_parser
        if not self._prepared.tools:
            return []
        try:
            found = (own_parser or json_tools.parse_tool_call)(
                text, for_template(self._prepared.tools)
            )
            return [_written(call) for call in (found if isinstance(found, list) else [found])]
        except Exception:  # The parsers raise many kinds, since the text can be anything.
            return []

    def _find_stop(self, piece: Piece) -> None:
        self._stops, piece.content, state = TextStateMachine.step(self._stops, piece.content)
        if state is None:
            piece.reason = "stop"
        elif piece.reason or piece.calls:
            self._stops, held, _ = TextStateMachine.flush(self._stops)
            piece.content += held


def _first_state(prepared: Prepared, tokenizer: Any) -> Any:
    """Of the machine that tells content, reasoning and calls apart."""
    if not isinstance(prepared.query, Chat):
        return TextStateMachine().make_state()
    first = "reasoning" if prepared.thinking == "open" else "normal"
    if tokenizer.has_tool_calling and not prepared.grammar:
        machine = make_text_state_machine(tokenizer)
        return machine.make_state(tokenizer.response_initial_state or first)
    edges: dict[str, list[tuple[str, str]]] = {"normal": []}
    if tokenizer.has_thinking:
        edges["normal"].append((tokenizer.think_start, "reasoning"))
        edges["reasoning"] = [(tokenizer.think_end, "normal")]
    if prepared.tools:
        edges["normal"].append((tokenizer.tool_call_start or CALL_START, "tool"))
        edges["tool"] = [] if prepared.grammar else [(CALL_END, "normal")]
    return TextStateMachine(edges).make_state(first)


def _written(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
    if not isinstance(name, str):
        raise TypeError("a tool's name must be a string")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    (name + arguments).encode()  # JSON can spell half a character, which no reply can hold.
    # Mistral's templates take back only ids of nine letters and digits.
    call_id = str(call.get("id") or secrets.token_hex(5)[:9])
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}
