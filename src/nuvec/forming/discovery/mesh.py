"""One process's links to the others that have its key and job name.

Every profile is passed on over every link, so one link to any of them is enough to hear of all.
A process is alive for as long as some chain of links leads to it.
"""

import asyncio
import dataclasses
import functools
import hashlib
import socket
from collections.abc import Callable
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskGroup

from nuvec.config.addresses import Address
from nuvec.config.options import MAX_DISCOVER, Options
from nuvec.errors import AuthenticationError, NuvecError
from nuvec.forming.condition import Condition
from nuvec.forming.discovery import wires
from nuvec.forming.discovery.leads import CALLERS, OTHER_JOBS, Leads, Notes
from nuvec.forming.discovery.link import DiscoveryLink
from nuvec.forming.forming import new_terms
from nuvec.net import mdns
from nuvec.net.dialler import Dialler
from nuvec.net.listener import Handlers, Listener
from nuvec.net.mdns import Announcement
from nuvec.net.pending import PendingLink
from nuvec.wire import handshake
from nuvec.wire.discovery import Interface, Profile, Reach
from nuvec.wire.handshake import ID_BYTES, Purpose, Verdict

SERVICE = "nuvec"
OTHER_KEY = (
    "has another key. To give it this one, run `nuvec pair` here, and what that prints there, "
    "with --force."
)

_DIAL_SECONDS = 3.0  # for an address that accepts but never answers
_LONGEST_PAUSE = 10.0  # between tries to reach a process that is known only through others
_MOST_PROFILES = 8 * MAX_DISCOVER


class _QuietListener(Listener):
    """Other jobs call here as a matter of course, which is worth no warning."""

    notes: Notes

    def _refuse(self, kind: type[Exception], source: Address, reason: str) -> None:
        if kind is handshake.Unproven:
            sentence = f"A process at {source.host} called with another key or job name."
            self.notes.add(CALLERS, source.host, sentence)


class Mesh:
    """Owned by the service loop."""

    def __init__(
        self,
        own: Profile,
        options: Options,
        bound: socket.socket,
        on_change: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """Takes over `bound`. `on_change` is called when `own` or `live` may have changed."""
        self.own, self.live = own, {own.instance: own}
        self.notes = Notes()
        self._options, self._on_change = options, on_change
        self._terms = dataclasses.replace(
            new_terms(Purpose.DISCOVERY, 0, 1, 1, options),
            instance=own.instance,
            job=hashlib.sha256((options.job or "").encode()).digest()[:ID_BYTES],
            shared_memory=False,
        )
        handlers = Handlers(self._terms, lambda _: Verdict.WELCOME, self._accept, on_error)
        self._listener = _QuietListener(handlers, options, [bound])
        self._listener.notes = self.notes
        self._profiles: dict[bytes, Profile] = {}  # of the others, alive or not
        self._met_at = {Address("127.0.0.1", own.port): own.instance.hex()}  # who last answered
        self._links: list[DiscoveryLink] = []
        self._wires: dict[bytes, list[DiscoveryLink]] = {}  # for each that is being probed
        self._change, self._timing = Condition(), anyio.Lock()
        self._scope = anyio.CancelScope()
        self._tasks: TaskGroup

    async def run(self) -> None:
        """Until it is closed."""
        with self._scope:
            async with anyio.create_task_group() as self._tasks:
                await self._listener.open([])
                leads = Leads(self._follow, self._tasks)
                self._tasks.start_soon(leads.ask, Address("127.0.0.1", 0))
                for peer in self._options.peers:
                    self._tasks.start_soon(
                        leads.keep_asking, Address.parse_advertised(peer), self.notes
                    )
                fields = {
                    "id": self.own.instance.hex(),
                    "name": self.own.name,
                    "job": self._options.job or "",
                }

                def on_heard(heard: Announcement) -> None:
                    self.notes.know(heard.address.host)
                    if self._is_wanted(heard):
                        leads.add(heard)

                def on_interfaces(present: tuple[Interface, ...]) -> None:
                    leads.subnets = [ip.network for each in present for ip in each.ips]
                    self.update(interfaces=present)

                port = 0 if self.own.only_looks else self.own.port
                on_problem = functools.partial(self.notes.add, "multicast", "")
                await mdns.run(SERVICE, on_heard, port, fields, on_interfaces, on_problem)

    def close(self) -> None:
        self._scope.cancel()
        self._listener.close()
        for link in self._links:
            link.close()

    def update(self, **changes: Any) -> None:
        if self._change_own(changes):
            self._refresh()

    def hosts_of(self, instance: bytes) -> list[str]:
        """One for each wire that works, the likeliest first."""
        links = self._wires.get(instance, ())
        return [link.dialled.host for link in links if link.dialled and not link.is_closed]

    # Links

    def _is_wanted(self, heard: Announcement) -> bool:
        who, job = heard.fields.get("id", ""), heard.fields.get("job", "")
        if job != (self._options.job or ""):
            has = f"the job name {job!r}" if job else "no job name"
            self.notes.add(OTHER_JOBS, who, f"{_shown(heard)} has {has}.")
            return False
        return not self._is_linked(who)

    def _is_linked(self, who: str) -> bool:
        return who == self.own.instance.hex() or any(
            link.instance.hex() == who and link.dialled for link in self._links
        )

    async def _follow(self, lead: Announcement) -> None:
        address, who = lead.address, lead.fields.get("id", lead.address.host)
        if self._is_linked(lead.fields.get("id") or self._met_at.get(address, "")):
            return
        try:
            if not await self._dial(address, wires.CONNECT_SECONDS) and lead.fields:
                sentence = f"{_shown(lead)} was heard, but port {address.port} does not answer."
                self.notes.add("mute", who, sentence)
        except AuthenticationError:
            # Only an announcement says which job it is, and a job's name is part of its key.
            cause = OTHER_KEY if lead.fields else "has another key or job name."
            self.notes.add("keys", who, f"{_shown(lead)} {cause}")
        except NuvecError as error:
            cause = str(error).partition("the process there ")[2].partition(". If that")[0]
            if lead.fields:
                self.notes.add("others", who, f"{_shown(lead)} {cause.rstrip('.')}.")

    async def _dial(self, address: Address, seconds: float) -> DiscoveryLink | None:
        """Raises `NuvecError` if something else than a process of this job is there."""
        for link in self._links:
            if link.dialled == address:
                return link
        with anyio.move_on_after(_DIAL_SECONDS):
            dialler = Dialler(self._terms, self._options, 0)
            if pending := await dialler.dial([address], seconds):
                self._met_at[address] = pending.peer.instance.hex()
                self.notes.know(address.host)
                return self._take(pending, address)
        return None

    def _accept(self, pending: PendingLink) -> None:
        self._take(pending, None)

    def _take(self, pending: PendingLink, dialled: Address | None) -> DiscoveryLink | None:
        if self._scope.cancel_called or pending.peer.instance == self.own.instance:
            pending.close()
            return None
        link = DiscoveryLink(pending, self._options.timeout, dialled)
        self._links.append(link)
        self._tasks.start_soon(self._serve, link)
        self._refresh()
        return link

    async def _serve(self, link: DiscoveryLink) -> None:
        await link.run(self._on_profiles)
        self._links.remove(link)
        self._refresh()

    # Profiles

    def _change_own(self, changes: dict[str, Any]) -> bool:
        if is_new := any(getattr(self.own, name) != value for name, value in changes.items()):
            self.own = msgspec.structs.replace(self.own, version=self.own.version + 1, **changes)
        return is_new

    def _on_profiles(self, profiles: list[Profile]) -> None:
        for each in profiles:
            held = self._profiles.get(each.instance)
            if each.instance != self.own.instance and (not held or each.version > held.version):
                self._profiles[each.instance] = each
        self._refresh()
        for gone in [each for each in self._profiles if each not in self.live][:-_MOST_PROFILES]:
            del self._profiles[gone]

    def _refresh(self) -> None:
        if self._scope.cancel_called:
            return
        self._change_own({"linked": frozenset(link.instance for link in self._links)})
        live, frontier = {self.own.instance: self.own}, [self.own]
        while frontier:
            for instance in (frontier.pop().linked & self._profiles.keys()) - live.keys():
                live[instance] = self._profiles[instance]
                frontier.append(live[instance])
        self.live = live
        for link in self._links:
            link.send(live.values())
        for instance in live.keys() - self._wires.keys():
            if self._fellow(instance):
                self._wires[instance] = []
                self._tasks.start_soon(self._keep_probing, instance)
        self._change.notify_all()
        self._on_change()

    # Wires

    def _fellow(self, instance: bytes) -> Profile | None:
        far = self.live.get(instance)
        return far if far and far is not self.own and far.size == self.own.size != 0 else None

    def _dialled(self, instance: bytes) -> list[DiscoveryLink]:
        return [
            link
            for link in self._links
            if link.instance == instance and link.dialled and not link.is_closed
        ]

    async def _keep_probing(self, instance: bytes) -> None:
        """Again whenever an interface or a link changes, and now and then if there is no wire."""
        pause = wires.CONNECT_SECONDS
        while far := self._fellow(instance):
            ends = (self.own.interfaces, far.interfaces)
            chosen = await self._probe(far)
            with anyio.move_on_after(None if chosen else (pause := min(2 * pause, _LONGEST_PAUSE))):
                while (
                    (far := self._fellow(instance))
                    and (self.own.interfaces, far.interfaces) == ends
                    and {*self._dialled(instance)} == {*chosen}
                ):
                    await self._change.wait()
            await anyio.sleep(0.05)
        del self._wires[instance]
        self._change_own({"tried": {k: v for k, v in self.own.tried.items() if k != instance}})
        self._refresh()

    async def _probe(self, far: Profile) -> list[DiscoveryLink]:
        async def dial(address: Address, seconds: float) -> DiscoveryLink | None:
            try:
                link = await self._dial(address, seconds)
            except NuvecError:
                return None
            return link if link and link.instance == far.instance else None

        known = [link.dialled for link in self._dialled(far.instance) if link.dialled]
        chosen = self._wires[far.instance] = await wires.choose(self.own, far, known, dial)
        for link in self._dialled(far.instance):
            if chosen and link not in chosen:
                link.close()
        rate = self.own.tried.get(far.instance, Reach(0)).rate
        # Up to three ranks make only one ring, and a running job has its order already.
        is_open = self.own.size > 3 and not any(each.roster for each in self.live.values())
        if is_open and not rate and self.own.instance < far.instance:
            async with self._timing:
                rate = max(await asyncio.gather(*(link.rate() for link in chosen)), default=0)
        self.update(tried=self.own.tried | {far.instance: Reach(len(chosen), rate)})
        return chosen


def _shown(lead: Announcement) -> str:
    name, host = lead.fields.get("name"), lead.address.host
    return f"{name} ({host})" if name else f"A process at {host}"
