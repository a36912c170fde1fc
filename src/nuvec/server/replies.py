"""Answers and errors in the forms of OpenAI's API."""

import secrets
import time
from collections import Counter
from typing import Any

from nuvec import serving
from nuvec.server.answers import Piece
from nuvec.server.grammars import Grammars
from nuvec.server.prompts import Prepared
from nuvec.server.queries import Chat, Refusal

Json = dict[str, Any]

# The first that matches counts.
_FAILURES: dict[type[Exception], tuple[int, str]] = {
    serving.OverBudgetError: (400, "context_length_exceeded"),
    serving.OverloadedError: (429, "rate_limit_exceeded"),
    serving.HandlerError: (500, "model_failed"),
    serving.UnavailableError: (503, "unavailable"),
}
ERRORS: tuple[type[Exception], ...] = (Refusal, *_FAILURES)


def error(cause: Exception) -> tuple[int, Json]:
    """The status and the body for one of `ERRORS`."""
    if isinstance(cause, Refusal):
        status, code, param = cause.status, cause.code, cause.param
    else:
        status, code = next(each for kind, each in _FAILURES.items() if isinstance(cause, kind))
        param = None
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return status, {"error": {"message": str(cause), "type": kind, "param": param, "code": code}}


class Reply:
    """Of one request: `chunk` for each piece and then `usage_chunk`, or `whole`."""

    def __init__(self, prepared: Prepared, model: str, grammars: Grammars) -> None:
        self._prepared, self._grammars = prepared, grammars
        self._is_chat = isinstance(prepared.query, Chat)
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * prepared.query.stream
        self._head: Json = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model}
        self.cached: dict[int, int] = {}  # by choice
        self._made: Counter[int] = Counter()
        self._offsets: Counter[int] = Counter()
        self._reasoned = 0

    def chunk(self, piece: Piece) -> Json:
        first = {} if self._made[piece.index] else {"role": "assistant", "content": ""}
        parts = {"content": piece.content, "reasoning": piece.reasoning, "tool_calls": piece.calls}
        delta = first | {name: part for name, part in parts.items() if part}
        self._count(piece)
        usage = {"usage": None} if self._prepared.query.stream_options.include_usage else {}
        return {**self._head, "choices": [self._choice(piece, {"delta": delta})], **usage}

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def whole(self, pieces: list[Piece]) -> Json:
        answers: list[list[Piece]] = [[] for _ in self._prepared.orders]
        for piece in pieces:
            answers[piece.index].append(piece)
            self._count(piece)
        choices = [self._choice(each, {"message": _message(each)}) for each in map(_join, answers)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _count(self, piece: Piece) -> None:
        self._made[piece.index] += len(piece.tokens)
        self._reasoned += bool(piece.reasoning)

    def _usage(self) -> Json:
        read, made = sum(map(len, self._prepared.prompts)), self._made.total()
        firsts = range(0, len(self._prepared.orders), self._prepared.query.n)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(self.cached.get(n, 0) for n in firsts)},
            "completion_tokens_details": {"reasoning_tokens": self._reasoned},
        }

    def _choice(self, piece: Piece, of_chat: Json) -> Json:
        logprobs = None
        if self._prepared.orders[piece.index].alternatives is not None:
            logprobs = self._chat_logprobs(piece) if self._is_chat else self._text_logprobs(piece)
        return {
            "index": piece.index,
            **(of_chat if self._is_chat else {"text": piece.content}),
            "token_ids": [token.id for token in piece.tokens],
            "logprobs": logprobs,
            "finish_reason": piece.reason,
        }

    def _described(self, piece: Piece) -> list[list[Json]]:
        """For each token, itself and then the likeliest."""

        def describe(token: int, logprob: float) -> Json:
            data = self._grammars.tokens.decode_bytes([token])
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        tokens = [token for token in piece.tokens if not token.is_end]
        return [[describe(*pair) for pair in token.logprobs] for token in tokens]

    def _chat_logprobs(self, piece: Piece) -> Json:
        content = [own | {"top_logprobs": others} for own, *others in self._described(piece)]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, piece: Piece) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for own, *others in self._described(piece):
            result["tokens"].append(own["token"])
            result["token_logprobs"].append(own["logprob"])
            result["top_logprobs"].append({e["token"]: e["logprob"] for e in [*others, own]})
            result["text_offset"].append(self._offsets[piece.index])
            self._offsets[piece.index] += len(own["token"])
        return result


def _join(pieces: list[Piece]) -> Piece:
    return Piece(
        pieces[0].index,
        [token for piece in pieces for token in piece.tokens],
        "".join(piece.content for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [call for piece in pieces for call in piece.calls],
        pieces[-1].reason,
    )


def _message(answer: Piece) -> Json:
    message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
    if answer.reasoning:
        message["reasoning"] = answer.reasoning
    if answer.calls:
        calls = [{k: v for k, v in call.items() if k != "index"} for call in answer.calls]
        message |= {"content": answer.content or None, "tool_calls": calls}
    return message
