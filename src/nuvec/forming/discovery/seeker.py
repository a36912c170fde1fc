"""One process's wait for a rank. It lasts as long as its job, to answer those who come later."""

import contextlib
import fcntl
import hashlib
import itertools
import math
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

import anyio

from nuvec.config import keys
from nuvec.config.addresses import DATA_PORTS, DISCOVERY_PORTS, Address
from nuvec.config.environment import DiscoverySetup, RingSetup
from nuvec.config.options import DISCOVER, FORM_TIMEOUT, JOB, MIN_SIZE, PEERS, Options
from nuvec.errors import ConfigError, GroupClosedError, GroupTimeoutError
from nuvec.forming.condition import Condition
from nuvec.forming.discovery import leads
from nuvec.forming.discovery.leads import Notes, logger
from nuvec.forming.discovery.mesh import Mesh
from nuvec.forming.discovery.seating import Seating, reach
from nuvec.net import interfaces, loopback, service, sockets
from nuvec.net.farewell import JobEnded, has_served, is_ending
from nuvec.net.interfaces import plain
from nuvec.wire.discovery import Profile
from nuvec.wire.handshake import ID_BYTES

_UNKNOWN = Address("0.0.0.0", 0)  # a placeholder, as in a hostfile

# Both by the job's name, and owned by the service loop.
healing: dict[str | None, "Seeker"] = {}  # those that outlast their groups
_last_ranks: dict[str | None, int] = {}
os.register_at_fork(after_in_child=healing.clear)
os.register_at_fork(after_in_child=_last_ranks.clear)


class Seeker:
    """Owned by the service loop. With a size of 0 it is in no job, until `follow_rank_0`."""

    def __init__(self, setup: DiscoverySetup, options: Options, is_launcher: bool = False) -> None:
        """Raises `ConfigError`."""
        check(options)
        self.on_job_end: Callable[[], None] = lambda: None
        self.is_overdue = False  # it has gone on without some, since its time was up
        self._options = options
        self._error: Exception | None = None  # that has closed it
        self._change = Condition()
        self._logged: set[bytes] = set()
        with contextlib.ExitStack() as stack:
            bound = stack.enter_context(leads.listen(DISCOVERY_PORTS, options))
            data = stack.enter_context(
                leads.listen(range(0) if is_launcher else DATA_PORTS, options)
            )
            own = Profile(
                secrets.token_bytes(ID_BYTES),
                _machine(),
                interfaces.machine_name(),
                bound.getsockname()[1],
                data.getsockname()[1],
                setup.size,
                heals=options.min_size is not None,
                claim=setup.rank,
                last_rank=_last_ranks.get(options.job),
                is_launcher=is_launcher,
                is_ending=is_ending.get(),
                interfaces=interfaces.own(),
                advertised=Address.parse_advertised(host).host
                if (host := options.advertise)
                else "",
            )
            self._mesh, self._data = Mesh(own, options, bound, self._on_change, self.close), [data]
            stack.pop_all()
        if own.heals and not (is_launcher or own.is_ending):
            healing[options.job] = self
        service.spawn(self._run())

    @property
    def size(self) -> int:
        return self._mesh.own.size

    @property
    def rank(self) -> int:
        rank = self._mesh.own.rank
        assert rank is not None
        return rank

    @property
    def has_rank(self) -> bool:
        return bool(self._mesh.own.roster)

    @property
    def ring(self) -> RingSetup:
        """Its place in the job. `addresses_of` has the others', which may change."""
        own = [Address(_UNKNOWN.host, self._mesh.own.data_port)]
        return RingSetup(
            [own if r == self.rank else [_UNKNOWN] for r in range(self.size)], self.rank
        )

    def addresses_of(self, rank: int) -> list[Address]:
        """One for each wire, or a placeholder."""
        own = self._mesh.own
        if rank == own.rank:
            host = own.interfaces[0].host(own.interfaces[0].ips[0]) if own.interfaces else "::1"
            return [Address(host, own.data_port)]
        if (far := self._seating().holders.get(rank)) is None:
            return [_UNKNOWN]
        hosts = self._mesh.hosts_of(far.instance)
        return [Address(host, far.data_port) for host in hosts] or [_UNKNOWN]

    def take_listeners(self) -> list[socket.socket]:
        """The socket at which the others expect this rank. Only the first caller gets it."""
        taken, self._data = self._data, []
        return taken

    def close(self, error: Exception | None = None) -> None:
        self._error = self._error or error or GroupClosedError("this rank has left the job")
        if healing.get(self._options.job) is self:
            del healing[self._options.job]
        self._mesh.close()
        sockets.close_all(self.take_listeners())
        self._change.notify_all()

    async def take_rank(self, seconds: float = math.inf) -> None:
        """Raises `ConfigError` for one too many, `GroupTimeoutError` or `JobEnded`."""
        if has_served.get():
            self.on_job_end = lambda: self.close(JobEnded())
        deadline = anyio.current_time() + seconds
        while not self.has_rank:
            seating = self._seating()
            if self._mesh.own.is_ending:
                await anyio.sleep_forever()
            if seating.is_one_too_many:
                raise self._too_many(seating)
            # A job that heals has room, or will have once it misses this machine's last process.
            will_take_it = seating.is_running and self._mesh.own.heals
            is_overdue = anyio.current_time() >= deadline
            if roster := seating.roster(self._options.min_size if is_overdue else None):
                self._mesh.update(roster=roster)
                self.is_overdue = None in roster
                _last_ranks[self._options.job] = self.rank
            elif is_overdue and not will_take_it and not await self._may_yet_go_on(deadline):
                raise self._timeout(seconds)
            elif not is_overdue or will_take_it:
                with anyio.CancelScope(deadline=math.inf if is_overdue else deadline):
                    await self._changed()
        self.on_job_end = lambda: None

    async def follow_rank_0(self) -> None:
        """Take a rank in the job of whichever process claims rank 0, however large that is."""

        async def give_up_with_it(scope: anyio.CancelScope) -> None:
            await self.rank_0_gone()
            scope.cancel()

        while not self.has_rank:
            while not (sizes := self._sizes_of_rank_0()):
                self._mesh.update(size=0)
                await self._changed()
            self._mesh.update(size=min(sizes))
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(give_up_with_it, tasks.cancel_scope)
                    await self.take_rank()
                    tasks.cancel_scope.cancel()
            except ExceptionGroup as group:
                raise service.first_cause(group) from None

    async def rank_0_gone(self) -> None:
        while self.size in self._sizes_of_rank_0():
            await self._changed()

    async def everyone_seated(self) -> None:
        while len(self._seating().holders) < self.size:
            await self._changed()

    def found(self) -> list[str]:
        """A sentence on each process of this job."""
        return [self._describe(each) for each in self._others()]

    def strangers(self, *beside: "Seeker") -> list[str]:
        """A sentence on each that was heard, but is not of this job or of those `beside` it."""
        seekers = (self, *beside)
        known = {met.hex() for each in seekers for met in (*each._logged, *each._mesh.live)}
        return Notes.lines([each._mesh.notes for each in seekers], but=known)

    async def _run(self) -> None:
        try:
            await self._mesh.run()
        except Exception as error:
            self.close(service.first_cause(error))

    async def _changed(self) -> None:
        if not self._error:
            await self._change.wait()
        if self._error:
            raise self._error

    async def _may_yet_go_on(self, deadline: float) -> bool:
        """With `min_size`, the process that is to make the roster may have started later."""
        seating, least = self._seating(), self._options.min_size
        if least is None or len(seating.fellows) < max(least, self.size / 2):
            return False
        with anyio.CancelScope(deadline=deadline + self._options.form_timeout) as scope:
            await self._changed()
        return not scope.cancel_called

    def _seating(self) -> Seating:
        return Seating(self._mesh.own, self._mesh.live.values())

    def _others(self) -> list[Profile]:
        """A launcher and the process that it has started count as one."""
        own, live = self._mesh.own, self._mesh.live.values()
        started = {(each.machine, each.claim) for each in live if not each.is_launcher}
        return [
            each
            for each in live
            if not (each is own or each.only_looks)
            and not (each.is_launcher and each.roster and (each.machine, each.rank) in started)
        ]

    def _sizes_of_rank_0(self) -> list[int]:
        return [each.size for each in self._others() if each.claim == 0 and not each.is_ending]

    def _on_change(self) -> None:
        own = self._mesh.own
        for each in self._others():
            if each.is_ending and each.size == own.size:
                self.on_job_end()
            elif each.instance not in self._logged and not each.is_ending:
                is_probed = each.instance in own.tried or 0 != each.size != own.size != 0
                if is_probed:
                    self._logged.add(each.instance)
                    logger.info("%s", self._describe(each))
        self._change.notify_all()

    # Messages

    def _name(self, profile: Profile) -> str:
        listed = [each.addresses[0].partition("/")[0] for each in profile.interfaces]
        hosts = self._mesh.hosts_of(profile.instance) or listed
        return f"{plain(profile.name)} ({', '.join(hosts)})" if hosts else plain(profile.name)

    def _describe(self, far: Profile) -> str:
        own, found = self._mesh.own, f"Found {self._name(far)}"
        if not far.size:
            return f"{found}, which waits in `nuvec join`."
        if far.roster and not own.size:
            return f"{found}, which is rank {far.rank} of {far.size}."
        if far.size != own.size:
            but = f", and this one for {own.size}" if own.size else ""
            return f"{found}, which looks for a job of {far.size}{but}."
        if far.heals != own.heals:
            return f"{found}, but only one of the two has min_size ({MIN_SIZE})."
        if far.claim is not None and far.claim == own.claim:
            return f"{found}, which claims rank {far.claim} too."
        if far.instance in own.tried and not reach(own, far).wires:
            return f"{found}, which cannot be dialled from here."
        return f"{found}."

    def _too_many(self, seating: Seating) -> ConfigError:
        job = f"the job {self._options.job!r}" if self._options.job else "the job"
        if (claim := self._mesh.own.claim) is not None:
            what = f"{job} has a rank {claim} already, on {self._name(seating.holders[claim])}"
        else:
            names = ", ".join(self._name(each) for _, each in sorted(seating.holders.items()))
            what = f"{job} has all its {self.size} ranks already: {names}"
        return ConfigError(
            f"this process is one too many: {what}. To run a second job beside it, give that "
            f"another name ({JOB}, or --job)."
        )

    def _timeout(self, seconds: float) -> GroupTimeoutError:
        seating = self._seating()
        count, missing = len(seating.fellows), []
        if seating.is_running:
            what = "the job is running without this process, and has no min_size to take it in"
        elif count < self.size:
            what = f"found {count} of {self.size} processes, counting this one"
            claimed = {each.claim for each in seating.fellows}
            missing = [] if None in claimed else [r for r in range(self.size) if r not in claimed]
        else:
            what = f"found {count} processes, but they make no ring of {self.size}"
        cut = [
            f"{self._name(one)} cannot dial {self._name(other)}."
            for one, other in itertools.permutations(seating.fellows, 2)
            if other.instance in one.tried and not reach(one, other).wires
        ]
        lines = [f"the group did not form within {seconds:g} s: {what}."]
        lines += [*self.found(), *cut[:8], *self.strangers()]
        lines.append(f"{ADVICE} To wait longer, set {FORM_TIMEOUT}.")
        return GroupTimeoutError("\n".join(lines), missing)


ADVICE = (
    f"Start each process with the same {DISCOVER}, key and job name. Let UDP port 5353 and TCP "
    f"ports {DISCOVERY_PORTS[0]} to {DATA_PORTS[-1]} through firewalls, and on a Mac allow the "
    "terminal to use the Local Network. Where multicast does not pass, as over a VPN, list the "
    f"other hosts in {PEERS}."
)


def check(options: Options) -> None:
    if options.wire == "mlx":
        raise ConfigError(
            'wire="mlx" cannot go with discover, since MLX ranks know only hostfiles. Set '
            'MLX_HOSTFILE and MLX_RANK, or use wire="nuvec".'
        )
    if options.key is None and not options.insecure:
        raise loopback.refusal("look for other machines")


def _machine() -> bytes:
    """The same after a restart. Machines may share a name or a home, so it comes from both."""
    mark = ""
    # There may be no home to write to.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        path = Path(keys.USER_FILE).expanduser().with_name("machine")
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                print(secrets.token_hex(16), file=file)
            file.seek(0)
            mark = file.read(64)
    return hashlib.sha256(f"{interfaces.machine_name()} {mark}".encode()).digest()[:ID_BYTES]
