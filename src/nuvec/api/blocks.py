"""The block that `Group.tagged` gives."""

from collections.abc import Callable, Coroutine, Generator
from functools import partial
from types import TracebackType, coroutine
from typing import Any, Generic, Self, TypeVar, cast

from nuvec.api.scope import Scope
from nuvec.protocol.calls.requests import Block, Tag
from nuvec.protocol.failure import causes
from nuvec.runtime.waiting import ctrl_c

View = TypeVar("View")


@coroutine
def _nothing() -> Generator[Any, Any, None]:
    yield from ()


class TaggedBlock(Generic[View]):
    """For `with` and `async with`. Neither end waits, so a cancel cannot cut one short."""

    def __init__(self, scope: Scope, tag: Tag, make_view: Callable[[Scope], View]) -> None:
        self._scope, self._tag, self._make_view = scope, tag, make_view
        self._entered: list[Block | None] = []

    @ctrl_c.leads_in
    def __enter__(self) -> View:
        return self._enter()[0]

    @partial(ctrl_c.protected, give_up=lambda entered: entered[1]._leave(KeyboardInterrupt()))
    def _enter(self) -> tuple[View, Self]:
        scope = self._scope
        is_aborted = scope.block and scope.block.cause  # Such a view cannot be revived this way.
        block = None if is_aborted else scope.session.enter(scope.communicator, self._tag)
        self._entered.append(block)
        ctrl_c.hold(self)
        return self._make_view(scope.in_block(self._tag, block) if block else scope), self

    @ctrl_c.protected
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(error)

    @ctrl_c.leads_in
    async def __aenter__(self) -> View:
        return self.__enter__()

    @ctrl_c.protected
    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        """It leaves at the call, since Python can raise Ctrl-C between that and the await."""
        self._leave(error)
        return cast("Coroutine[Any, Any, None]", _nothing())

    def _leave(self, error: BaseException | None) -> None:
        block = self._entered.pop()
        if not self._entered:
            ctrl_c.release(self)
        if block:
            summary = None if error is None else causes.summary(error)
            self._scope.session.exit(self._scope.communicator, self._tag, block, summary)
