"""One rank of the server: it loads its share after each forming, and leads or works."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import mlx.core as mx
import uvicorn
from mlx_lm.models.cache import make_prompt_cache

import nuvec
import nuvec.models
from nuvec.config import environment
from nuvec.config.addresses import Address
from nuvec.config.options import MIN_SIZE
from nuvec.server.app import Api
from nuvec.server.engine import Engine, Memory
from nuvec.server.grammars import STACK_BYTES, Grammars
from nuvec.server.prompts import Prompter
from nuvec.server.sampling import Order, Sampler
from nuvec.serving import BatchService, Sequence

DRAIN_SECONDS = 30
_CONTEXT_NAMES = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_context_length", "model_max_length"),
)


@dataclass(frozen=True)
class Settings:
    """Rank 0's count on every rank."""

    model: str
    split: Literal["auto", "layers", "tensor"]
    weights: list[float] | None  # by the job's ranks
    float32: bool
    cache_tokens: int | None


@dataclass(frozen=True)
class Front:
    """Where rank 0 takes requests, and from whom."""

    listener: socket.socket
    host: str
    key: str | None
    origins: list[str]


class Rank:
    def __init__(self, settings: Settings, cache: str | None) -> None:
        self._settings, self._cache = settings, cache
        # The model's thread sets these in `_load`, and the loop reads them afterwards.
        self._memory = Memory(0, 0, False)
        self._prompter: Prompter | None = None
        self.is_stopping = False  # a worker that has had a signal
        self._options = _healing_options()
        self._service = BatchService(
            self._load,
            resume=True,
            cost=self._cost,
            budget=self._budget,
            drain_timeout=DRAIN_SECONDS,
            connect=partial(nuvec.init_backend, options=self._options),
        )

    async def lead(self, front: Front) -> None:
        threading.stack_size(STACK_BYTES)
        _say(f"Loading {self._settings.model}")
        async with self._service as service:
            assert self._prompter
            api = Api(service, self._settings.model, self._prompter, self._budget)
            config = uvicorn.Config(
                api.app(front.key, front.origins, front.host),
                lifespan="off",
                ws="none",
                log_level=logging.WARNING,
                timeout_keep_alive=75,  # Longer than clients', or they race with the close.
                # The service ends requests first, so that their clients are told why.
                timeout_graceful_shutdown=DRAIN_SECONDS + 2,
            )
            server = _Server(config)

            async def stop() -> None:
                _say("Stopping once the requests in flight have finished. Ctrl-C stops at once.")
                server.should_exit = True
                await service.drain()

            with _on_signal(stop):
                _say(f"Serving at http://{Address(front.host, front.listener.getsockname()[1])}/v1")
                serving = asyncio.create_task(server.serve([front.listener]))
                while not serving.done():
                    server.should_exit |= service.health().draining  # A worker can end it too.
                    await asyncio.wait([serving], timeout=0.1)
                await serving

    async def work(self) -> None:
        """On a signal this rank leaves, and the others go on if they can."""

        async def stop() -> None:
            self.is_stopping = True
            await (self._service.leave() if self._options.min_size else self._service.drain())

        with _on_signal(stop):
            await self._service.work()

    def _cost(self, order: Order) -> int:
        return self._memory.cost(order)

    def _budget(self) -> int:
        return self._memory.budget

    def _load(self, group: nuvec.Group) -> Callable[[list[Sequence]], None]:
        settings = nuvec.wait(group.broadcast_object(self._settings, type=Settings))
        model, tokenizer = nuvec.models.load(
            settings.model,
            group=group,
            split=settings.split,
            weights=settings.weights and [settings.weights[rank] for rank in group.members],
            dtype=mx.float32 if settings.float32 else None,
            cache=self._cache,
        )
        # A model that cannot run fails here, and config.json need not give its vocabulary's size.
        logits = model(mx.array([[0]]), cache=(cache := make_prompt_cache(model)))
        mx.eval(logits, [entry.state for entry in cache])
        memory = self._memory = Memory.of(model, cache, group, settings.cache_tokens)
        if group.rank == 0:
            words = logits.shape[-1]
            self._prompter = self._prompter or _make_prompter(model.config, tokenizer, words)
            _say(str(model.placement))
        return Engine(model, group, memory, self._make_sampler).step

    def _make_sampler(self, order: Order, made: list[int]) -> Sampler:
        assert self._prompter
        return Sampler(order, made, self._prompter.tokenizer.eos_token_ids, self._prompter.grammars)


class _Server(uvicorn.Server):  # type: ignore[misc]
    """It leaves signals to `_on_signal`."""

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()


@contextlib.contextmanager
def _on_signal(stop: Callable[[], Awaitable[None]]) -> Iterator[None]:
    """A Ctrl-C after the first signal ends the process at once, also after the block."""
    signalled = asyncio.Event()

    def note(number: int) -> None:
        if signalled.is_set() and number == signal.SIGINT:
            os._exit(128 + number)
        signalled.set()

    async def stop_on_signal() -> None:
        await signalled.wait()
        await stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, note, number)
    stopping = asyncio.create_task(stop_on_signal())
    try:
        yield
    finally:
        stopping.cancel()


def _make_prompter(config: dict[str, Any], tokenizer: Any, vocabulary: int) -> Prompter:
    config = config | config.get("text_config", {})
    context = next((int(config[name]) for name in _CONTEXT_NAMES if config.get(name)), 32768)
    return Prompter(tokenizer, Grammars(tokenizer, vocabulary), context, vocabulary)


def _healing_options() -> nuvec.Options:
    """Heal down to one rank, unless the user says otherwise. A JACCL ring cannot."""
    setup = environment.complete_setup(nuvec.Backend.ANY, None)
    if MIN_SIZE in os.environ or (isinstance(setup, environment.JacclSetup) and setup.ring):
        return nuvec.Options.from_env()
    return nuvec.Options(min_size=1)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
