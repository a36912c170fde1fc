"""The job's status, as a rank gets it and as a process beside the job does."""

import asyncio
import math
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from nuvec.config.addresses import Address
from nuvec.config.keys import KEY, KEY_FILE, USER_FILE
from nuvec.config.options import Options
from nuvec.errors import AuthenticationError, ConfigError, NoRouteError
from nuvec.net import service, sockets
from nuvec.net.status import ask
from nuvec.observe.diagnosis import diagnose
from nuvec.observe.status import Status
from nuvec.observe.surveys import WAIT_SECONDS
from nuvec.runtime.session import Session
from nuvec.runtime.waiting.blocking import may_block
from nuvec.runtime.waiting.call import Call, Pending
from nuvec.wire import handshake
from nuvec.wire.handshake import Terms
from nuvec.wire.status import EVERYONE, ITSELF, Reply, Survey

# For a rank that has begun to ask the others.
_PATIENCE = WAIT_SECONDS + 1.0
NOT_ON_MLX_WIRE = 'wire="mlx" carries nothing but arrays, so it cannot tell a status'


@may_block
async def status_of(session: Session) -> Status:
    if session.options.wire == "mlx":
        raise ConfigError(NOT_ON_MLX_WIRE)
    if session.forked:
        assert session.rank.root.life.error is not None
        raise session.rank.root.life.error
    survey = await Call(Pending(session.do(session.driver.surveys.start, True)))
    return diagnose(_with_left_out(survey, session))


async def survey_of(session: Session, everyone: bool) -> Survey:
    """On the service loop."""
    survey = await asyncio.wrap_future(session.do(session.driver.surveys.start, everyone))
    return _with_left_out(survey, session)


def _with_left_out(survey: Survey, session: Session) -> Survey:
    if session.healing is None:
        return survey
    member = session.healing.member
    left_out = tuple(sorted(set(range(member.setup.size)) - set(session.rank.job_ranks)))
    if session.rank.root.life.error:  # It does not go on, and the next group may have them.
        return survey
    return replace(survey, left_out=left_out, joining=member.joining)


@may_block
async def status_at(
    addresses: Sequence[Address], options: Options, met_at: Sequence[Address] = ()
) -> Status:
    """The status of the job that has a rank at any of `addresses`, or met at any of `met_at`.

    Raises `AuthenticationError`, `ConfigError`, or `NoRouteError` if no rank answers.
    """
    if options.wire == "mlx":  # A rank that is forming would take the caller for its neighbour.
        raise ConfigError(NOT_ON_MLX_WIRE)
    future = service.spawn(_Inspection(addresses, options, met_at).run())
    return await Call(Pending(future, future.cancel))


class _Inspection:
    """Dials every address at once. The first rank to answer asks the rest over the job's links.

    The others speak only for themselves, which shows ranks that are cut off from that one.
    """

    def __init__(
        self, addresses: Sequence[Address], options: Options, met_at: Sequence[Address]
    ) -> None:
        self._options, self._met_at = options, met_at
        self._problems: dict[Address, Exception | None] = dict.fromkeys([*addresses, *met_at])
        self._answers: dict[Address, tuple[Terms, Survey | None]] = {}
        self._gatherers: dict[bytes, Terms] = {}  # per group; ranks that are forming have no id
        self._gathering = 0

    async def run(self) -> Status:
        self._started = anyio.current_time()
        with anyio.move_on_after(WAIT_SECONDS) as self._scope:
            async with anyio.create_task_group() as tasks:
                for address in self._problems:
                    tasks.start_soon(self._ask, address)
        if not self._answers:
            raise self._error()
        return self._merged()

    def _question(self, terms: Terms) -> bytes:
        if self._gatherers.setdefault(terms.job, terms) is not terms:
            return ITSELF
        self._gathering += 1
        self._scope.deadline = anyio.current_time() + _PATIENCE
        return EVERYONE

    async def _ask(self, address: Address) -> None:
        try:
            answer = await ask(address, self._options, self._question, address in self._met_at)
            terms, _ = self._answers[address] = answer
        except (OSError, ConfigError, handshake.HandshakeError) as error:
            self._problems[address] = error
        else:
            self._gathering -= self._gatherers[terms.job] is terms
            if not self._gathering:
                self._scope.deadline = self._started + WAIT_SECONDS

    def _merged(self) -> Status:
        answers = self._answers.values()
        terms, best = max(answers, key=lambda answer: len(answer[1].replies) if answer[1] else 0)
        if best is None:
            known = {each.rank: str(address) for address, (each, _) in self._answers.items()}
            listed = list(self._problems) if len(self._problems) == terms.size else None
            names = [known.get(r, str(listed[r]) if listed else "") for r in range(terms.size)]
            # A rank that is forming has asked nobody, so only one that was dialled is silent.
            best = Survey(tuple(names), [], has_asked=len(self._problems) >= terms.size)
        replies = {reply.snapshot.rank: reply for reply in best.replies}
        for theirs, survey in answers:
            for reply in survey.replies if survey and theirs.job == terms.job else ():
                # Its times are on another clock.
                replies.setdefault(reply.snapshot.rank, Reply(reply.snapshot, -math.inf, math.inf))
        size = len(best.addresses)
        forming = [each.rank for each, survey in answers if not survey and each.size == size]
        has_asked = best.has_asked or len(self._problems) >= terms.size
        return diagnose(replace(best, replies=list(replies.values()), has_asked=has_asked), forming)

    def _error(self) -> Exception:
        for address, problem in self._problems.items():
            if isinstance(problem, ConfigError):
                return problem
            if isinstance(problem, handshake.Unproven):
                return AuthenticationError(
                    f"the rank at {address} and this command do not have the same key. Copy the "
                    f"job's {USER_FILE}, or set its {KEY} or {KEY_FILE}."
                )
        reasons = [f"{address}: {_reason(problem)}" for address, problem in self._problems.items()]
        more = "; and so on" * (len(reasons) > 8)
        return NoRouteError(f"no rank answers. {'; '.join(reasons[:8])}{more}.")


def _reason(problem: Exception | None) -> str:
    if problem is None:
        return "no answer in time, as from a process that is suspended or holds the GIL"
    if isinstance(problem, handshake.Busy):
        return "it is busy"
    return sockets.explain(problem) if isinstance(problem, OSError) else f"it {problem}"
