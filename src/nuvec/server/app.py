"""Rank 0's routes: OpenAI's models, completions and chat completions, /health and /metrics."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from nuvec.server import replies
from nuvec.server.answers import Answer, Piece
from nuvec.server.guard import Guard
from nuvec.server.metrics import metrics
from nuvec.server.prompts import Prepared, Prompter
from nuvec.server.queries import Chat, Completion, Refusal, parse
from nuvec.server.sampling import Order
from nuvec.serving import BatchService, CancelOnDisconnect

# `None` says that a prompt is still being read.
Pieces = AsyncGenerator[Piece | None, None]


class Api:
    def __init__(
        self, service: BatchService, name: str, prompter: Prompter, budget: Callable[[], int]
    ) -> None:
        self._service, self._name, self._prompter, self._budget = service, name, prompter, budget
        self._model: replies.Json = {"id": name, "object": "model", "owned_by": "nuvec"}
        self._model |= {"created": int(time.time()), "max_model_len": prompter.context}
        self._body_limit = max(1 << 20, 32 * prompter.context)

    def app(self, key: str | None, origins: Collection[str], host: str) -> Any:
        cors = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        return Starlette(
            routes=[
                Route("/health", self._health),
                Route("/metrics", partial(metrics, self._service, self._name)),
                Route("/v1/models", lambda _: _json({"object": "list", "data": [self._model]})),
                Route("/v1/models/{name:path}", lambda _: _json(self._model)),
                Route("/v1/completions", partial(self._complete, Completion), methods=["POST"]),
                Route("/v1/chat/completions", partial(self._complete, Chat), methods=["POST"]),
            ],
            middleware=[
                Middleware(CORSMiddleware, origins, allow_private_network=True, **cors),
                Middleware(Guard, key, origins, host),
                Middleware(CancelOnDisconnect),
            ],
            exception_handlers=dict.fromkeys([HTTPException, *replies.ERRORS], _on_error),
        )

    async def _health(self, request: Any) -> Any:
        health = self._service.health()
        return _json(health.as_dict(), 200 if health else 503)

    async def _complete(self, kind: type[Chat | Completion], request: Any) -> Any:
        body = await _read(request, self._body_limit)
        prepared = await asyncio.to_thread(self._prepare, kind, body)
        reply = replies.Reply(prepared, self._name, self._prompter.grammars)
        pieces = self._generate(prepared, reply)
        if not prepared.query.stream:
            return _json(reply.whole([piece async for piece in pieces if piece]))
        first = await anext(pieces)  # before the headers, so that a refusal gets its status

        async def respond(*asgi: Any) -> None:
            async with (
                aclosing(pieces),
                aclosing(_events(prepared, reply, first, pieces)) as events,
            ):
                headers = {"cache-control": "no-cache"}
                await StreamingResponse(events, 200, headers, "text/event-stream")(*asgi)

        return respond

    def _prepare(self, kind: type[Chat | Completion], body: bytes) -> Prepared:
        try:
            return self._prompter.prepare(parse(kind, body), self._budget())
        except RecursionError:
            raise Refusal("the body is nested too deeply") from None

    async def _generate(self, prepared: Prepared, reply: replies.Reply) -> Pieces:
        """The pieces of all choices, as they come. Closing it ends their sequences."""
        # With a bound, a client that has stopped reading would keep its share of memory for ever.
        queue: asyncio.Queue[Piece | Exception | None] = asyncio.Queue()

        async def follow(index: int, order: Order) -> None:
            if not order.max_tokens:
                return queue.put_nowait(Piece(index, reason="length"))
            try:
                answer = Answer(index, prepared, self._prompter.tokenizer)
                async with aclosing(self._service.stream(order)) as items:
                    async for item in items:
                        if isinstance(item, int):
                            reply.cached.setdefault(index, item)
                            queue.put_nowait(None)
                            continue
                        if item.error:
                            raise Refusal(f"the schema cannot be enforced: {item.error}")
                        queue.put_nowait(piece := answer.add(item))
                        if piece.reason:
                            return
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(follow(*each)) for each in enumerate(prepared.orders)]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(piece := await queue.get(), Exception):
                    raise piece
                unfinished -= bool(piece and piece.reason)
                yield piece
        finally:
            for task in tasks:
                task.cancel()


async def _read(request: Any, limit: int) -> bytes:
    too_long = f"the body is longer than {limit} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise Refusal(too_long, code="request_too_large", status=413)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise Refusal(too_long, code="request_too_large", status=413)
    return bytes(body).removeprefix(b"\xef\xbb\xbf")  # Windows saves files with this mark.


async def _events(
    prepared: Prepared, reply: replies.Reply, first: Piece | None, rest: Pieces
) -> AsyncGenerator[bytes, None]:
    def event(piece: Piece | None) -> bytes:
        # A comment keeps clients and proxies from timing out during a long prompt.
        return _event(reply.chunk(piece)) if piece else b": reading\n\n"

    yield event(first)
    try:
        async for piece in rest:
            yield event(piece)
    except replies.ERRORS as error:
        yield _event(replies.error(error)[1])
        return
    if prepared.query.stream_options.include_usage:
        yield _event(reply.usage_chunk())
    yield b"data: [DONE]\n\n"


def _event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def _json(data: object, status: int = 200, headers: Any = None) -> Any:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


async def _on_error(request: Any, error: Any) -> Any:
    headers = None
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error, headers = Refusal(message, status=error.status_code), error.headers
    status, body = replies.error(error)
    return _json(body, status, headers)
