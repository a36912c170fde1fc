"""Whether a group works, and the wait until it does not."""

from dataclasses import dataclass

from nuvec.api.scope import Scope
from nuvec.config import launch_report
from nuvec.errors import NuvecError
from nuvec.runtime.waiting.call import Defaults
from nuvec.runtime.waiting.waiters import Waker


@dataclass(frozen=True)
class Health:
    """True while the group works. Once it does not, `error` says why."""

    error: NuvecError | None = None

    def __bool__(self) -> bool:
        return self.error is None


class Failure(Defaults):
    """A `Waitable` for the group's error."""

    def __init__(self, scope: Scope) -> None:
        self._session, self._communicator = scope.session, scope.communicator
        self._waker: Waker | None = None

    def poll(self) -> bool:
        return self._communicator.life.error is not None

    def arm(self, waker: Waker) -> bool:
        self._session.watch(self._communicator, self._waker, waker)
        self._waker = waker
        return self.poll()

    def result(self) -> NuvecError:
        assert self._communicator.life.error is not None
        launch_report.record_delivery(self._communicator.life.error)
        return self._communicator.life.error

    def abandon(self) -> None:
        self._session.watch(self._communicator, self._waker, None)
