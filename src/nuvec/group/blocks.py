"""The block that `Group.tagged` gives."""

from collections.abc import Callable
from types import TracebackType
from typing import Generic, TypeVar

from nuvec.group.scope import Scope
from nuvec.protocol import causes
from nuvec.protocol.requests import Block, Tag
from nuvec.runtime import ctrl_c

View = TypeVar("View")


class TaggedBlock(Generic[View]):
    """For `with` and `async with`. Neither end waits, so a cancel cannot cut one short."""

    def __init__(self, scope: Scope, tag: Tag, make_view: Callable[[Scope], View]) -> None:
        self._scope, self._tag, self._make_view = scope, tag, make_view
        self._entered: list[Block | None] = []

    @ctrl_c.protected
    def __enter__(self) -> View:
        scope = self._scope
        is_aborted = scope.block and scope.block.cause  # Such a view cannot be revived this way.
        block = None if is_aborted else scope.session.enter(scope.communicator, self._tag)
        self._entered.append(block)
        ctrl_c.hold(self)
        ctrl_c.undo_with(self._leave, KeyboardInterrupt())
        return self._make_view(scope.in_block(self._tag, block) if block else scope)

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

    @ctrl_c.leads_in
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)

    def _leave(self, error: BaseException | None) -> None:
        block = self._entered.pop()
        if not self._entered:
            ctrl_c.release(self)
        if block:
            summary = None if error is None else causes.summary(error)
            self._scope.session.exit(self._scope.communicator, self._tag, block, summary)
