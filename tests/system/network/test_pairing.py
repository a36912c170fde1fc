"""`nuvec pair` between machines that each have a network and a home of their own."""

import asyncio
import contextlib
import os
import random
import re
import signal
import socket
import stat
import sys

import pytest

from nuvec.cli.pair.codes import Code
from tests.support.namespaces import visiting

KEY = "0123456789abcdef" * 4
OTHER_KEY = "fedcba9876543210" * 4
RELAY_PORT = 4000
MULTICAST = ("224.0.0.251", 5353)
GREETING, SPAKE, GUESS = 17, 33, 80  # bytes
AS_NOBODY = ("setpriv", "--bounding-set=-dac_override,-dac_read_search")
# The command, under another host name, and after a line of Python.
PROGRAM = """
import os, socket, sys
socket.sethostname(os.fsencode(sys.argv[1]))
exec(sys.argv[2])
from nuvec.cli import main
sys.exit(main(["pair", *sys.argv[3:]]))
"""


class Run:
    def __init__(self, process):
        self.process, self.output = process, ""

    async def read_code(self):
        self.output += (await self.process.stdout.readuntil(b"Waiting")).decode()
        self.code = re.search(r"^ +nuvec pair (\S+)$", self.output, re.M)[1]
        self.port = Code.parse(self.code).port

    async def ends(self, status, *phrases):
        self.output += (await self.process.stdout.read()).decode()
        assert await self.process.wait() == status, self.output
        for phrase in phrases:
            assert phrase in self.output
        assert not re.search("Traceback|[0-9a-f]{64}", self.output), self.output
        assert self.output.replace("\n", "").isprintable()


class Machine:
    def __init__(self, name, namespace, address, home, runs):
        self.name, self.namespace, self.address, self.home = name, namespace, address, home
        self.file, self._runs = home / ".config/nuvec/key", runs
        home.mkdir()

    def give(self, content, mode=0o600):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_bytes(content.encode() if isinstance(content, str) else content)
        self.file.chmod(mode)

    def has(self, key):
        assert os.listdir(self.file.parent) == ["key"]
        assert stat.S_IMODE(self.file.stat().st_mode) == 0o600
        return self.file.read_text().strip() == key

    async def start(self, *words, first="", under=(), **variables):
        process = await asyncio.create_subprocess_exec(
            *("ip", "netns", "exec", self.namespace, "unshare", "--uts", *under),
            *(sys.executable, "-W", "error", "-c", PROGRAM, self.name, first, *words),
            env=os.environ | {"HOME": str(self.home)} | variables,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            umask=0,
        )
        self._runs.append(process)
        return Run(process)

    async def offer(self, **settings):
        run = await self.start(**settings)
        await run.read_code()
        return run

    async def fetch(self, code, source, *words, **settings):
        return await self.start(code, "--address", source.address, *words, **settings)

    async def connect(self, other, port):
        with visiting(self.namespace):
            sock = socket.create_connection((other.address, port))
        return await asyncio.open_connection(sock=sock)


@pytest.fixture
async def network(machines, tmp_path):
    """`network(size)` gives machines named a, b, c and so on, on one switch."""
    runs = []

    def make(size, link_local=False):
        addresses = machines.link_local(size) if link_local else machines.switch(size)
        places = zip("abcdef", machines.names, addresses or [None] * size, strict=False)
        return [Machine(*place, tmp_path / place[0], runs) for place in places]

    yield make
    for process in runs:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@contextlib.asynccontextmanager
async def relay(here, there, port, altered=None):
    """Passes one connection on, and gives what went up and down. It flips the `altered` bit."""
    seen, done = {"up": b"", "down": b""}, asyncio.Event()

    async def pass_on(way, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := bytearray(await reader.read(65536)):
                if altered and altered[0] == way and 0 <= altered[1] - len(seen[way]) < len(data):
                    data[altered[1] - len(seen[way])] ^= 1
                seen[way] += data
                writer.write(data)

    async def serve(reader, writer):
        far_reader, far_writer = await here.connect(there, port)
        await asyncio.gather(pass_on("up", reader, far_writer), pass_on("down", far_reader, writer))
        done.set()

    with visiting(here.namespace):
        listener = socket.create_server((here.address, RELAY_PORT))
    async with await asyncio.start_server(serve, sock=listener):
        yield seen
        await done.wait()


def mistyped(code):
    return code[:-1] + ("2" if code[-1] != "2" else "3")


async def test_a_code_gives_the_key_once_however_it_is_typed(network):
    a, b, c = network(3)
    offer = await a.offer()
    typed = offer.code.lower().replace("0", "o").replace("1", "l").split("-")
    await (await b.start(*typed, "--address", a.address)).ends(0, "Paired with a (10.0.0.1)")
    await offer.ends(0, "Wrote a new key", "Paired with b (10.0.0.2)")
    key = a.file.read_text().strip()
    assert re.fullmatch("[0-9a-f]{64}", key) and a.has(key) and b.has(key)
    assert stat.S_IMODE(b.file.parent.stat().st_mode) == 0o700
    await (await c.fetch(offer.code, a)).ends(1, "nobody is waiting with that code")
    assert not c.file.exists()


@pytest.mark.parametrize("link_local", [False, True], ids=["IPv4", "link-local"])
async def test_pairings_at_once_are_found_by_their_codes_and_do_not_mix(network, link_local):
    a, b, c, d, e = network(5, link_local)
    b.give(KEY)
    offers = await asyncio.gather(a.offer(), a.offer(), b.offer())  # a has no key yet
    runs = [await each.start(offer.code) for each, offer in zip((c, d, e), offers, strict=True)]
    for run, name in zip(offers + runs, "cdeaab", strict=True):
        await run.ends(0, f"Paired with {name} (")
    key = a.file.read_text().strip()
    assert key != KEY and a.has(key) and c.has(key) and d.has(key) and e.has(KEY)


async def test_without_multicast_the_error_names_the_option_that_then_works(network, machines):
    a, b = network(2)
    machines.block_multicast(1)
    offer = await a.offer()
    briefly = "import nuvec.cli.pair.meeting as m; m.SEARCH_SECONDS = 1"
    await (await b.start(offer.code, first=briefly)).ends(1, "no machine announces", "--address")
    await (await b.fetch(offer.code, a)).ends(0)
    await offer.ends(0)


async def test_only_the_label_is_announced_and_false_announcements_do_no_harm(network, machines):
    a, b, c = network(3)
    with visiting(c.namespace):
        ear = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with contextlib.ExitStack() as stack:
        stack.enter_context(ear).bind(MULTICAST)
        membership = socket.inet_aton(MULTICAST[0]) + socket.inet_aton(c.address)
        ear.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        ear.setblocking(False)
        offer, packet = await a.offer(), b""
        while f"label={offer.code[:4]}".encode() not in packet:
            packet = await asyncio.get_running_loop().sock_recv(ear, 1500)
        assert not re.search(f"{offer.code[5:9]}-?{offer.code[10:]}".encode(), packet)

        # The same announcement from many addresses, whose port takes callers and says nothing.
        speakers = []
        with visiting(c.namespace):
            stack.enter_context(socket.create_server(("", offer.port), backlog=1024))
            for host in (f"10.0.0.{number}" for number in range(100, 140)):
                machines.ip(2, f"address add {host}/24 dev uplink")
                speakers.append(stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)))
                speakers[-1].bind((host, 0))
        fetch = await b.start(offer.code)
        while fetch.process.returncode is None:
            for speaker in speakers:
                speaker.sendto(packet, MULTICAST)
            await asyncio.sleep(0.2)
    await fetch.ends(0, "Paired with a")


async def test_one_wrong_guess_ends_the_code(network):
    a, b = network(2)
    offer = await a.offer()
    await (await b.fetch(mistyped(offer.code), a)).ends(1, "the code is wrong")
    await offer.ends(1, "10.0.0.2 gave a wrong code")
    await (await b.fetch(offer.code, a)).ends(1, "nobody is waiting")
    assert not b.file.exists()


async def test_of_several_who_come_at_once_only_one_gets_the_key(network):
    a, *others = network(4)
    offer = await a.offer()
    runs = [await each.fetch(offer.code, a) for each in others]
    await offer.ends(0)
    assert sorted([await run.process.wait() for run in runs]) == [0, 1, 1]
    assert sum(each.file.exists() for each in others) == 1


@pytest.mark.parametrize("how", ["waiting", "sleeping"])
async def test_a_code_ends_in_time(network, how):
    a, b = network(2)
    if how == "waiting":
        offer = await a.offer(first="import nuvec.cli.pair as p; p.CODE_SECONDS = 0.5")
    else:  # Only the wall clock moves on, from when the code is shown.
        jump = "lambda real=time.time: real() + 601 * os.path.exists(os.environ['HOME'] + '/woke')"
        offer = await a.offer(first=f"import time; time.time = {jump}")
        (a.home / "woke").touch()
        await (await b.fetch(offer.code, a)).ends(1, "gave no key")
    await offer.ends(1, "not used within ten minutes")


async def test_stray_connections_do_not_end_the_code(network):
    a, b = network(2)
    offer = await a.offer()
    greeting, noise = b"nuvec-pair 1 " + offer.code[:4].encode(), random.Random(0).randbytes
    strays = [b"", b"GET / HTTP/1.1\r\n\r\n", noise(5000), greeting, greeting + noise(SPAKE)]
    strays += [greeting + noise(SPAKE + GUESS - 1), b"nuvec-pair 1 UUUU" + noise(SPAKE + GUESS)]
    with contextlib.ExitStack() as staying:
        for number, data in enumerate(strays * 20):
            _, writer = await b.connect(a, offer.port)
            writer.write(data)
            staying.callback(writer.close)
            if number % 2:
                writer.close()
        await (await b.fetch(offer.code, a)).ends(0)
        await offer.ends(0)


async def test_a_watcher_sees_no_key_code_or_name_and_cannot_replay_what_it_saw(network):
    a, b, c = network(3)
    a.name, b.name = "first-machine", "second-machine"
    a.give(KEY)
    offer = await a.offer()
    async with relay(c, a, offer.port) as seen:
        await (await b.start(offer.code, f"--address={c.address}:{RELAY_PORT}")).ends(0, a.name)
    await offer.ends(0, b.name)
    assert b.has(KEY) and len(seen["down"]) > 1000
    secret = offer.code[5:]
    for text in (KEY[:16], bytes.fromhex(KEY[:16]), secret, secret.replace("-", ""), "machine"):
        assert os.fsencode(text) not in seen["up"] + seen["down"]

    letters = Code.parse(offer.code).letters
    same = f"from nuvec.cli.pair.codes import Code; Code.new = lambda: Code({letters!r})"
    again = await a.offer(first=same)
    reader, writer = await c.connect(a, again.port)
    with contextlib.closing(writer):
        writer.write(seen["up"][: GREETING + SPAKE + GUESS])
        assert len(await reader.read()) == GREETING + SPAKE
    await again.ends(1, "wrong code")


@pytest.mark.parametrize(
    "altered",
    [
        ("up", GREETING),
        ("up", GREETING + 9),
        ("up", GREETING + SPAKE + 3),
        ("down", GREETING + 9),
        ("down", GREETING + SPAKE + 3),
        ("down", GREETING + SPAKE + 70),  # in the key
    ],
    ids=str,
)
async def test_altered_traffic_plants_no_key(network, altered):
    a, b, c = network(3)
    a.give(KEY)
    b.give(OTHER_KEY)
    offer = await a.offer()
    async with relay(c, a, offer.port, altered):
        fetch = await b.start(offer.code, "--force", f"--address={c.address}:{RELAY_PORT}")
        await fetch.ends(1, "gave no key")
    assert a.has(KEY) and b.has(OTHER_KEY)
    if altered != ("down", GREETING + 9):  # With no valid point, the dialler makes no guess.
        await offer.ends(1, "used up")


async def test_an_altered_confirmation_is_not_taken_for_success(network):
    a, b, c = network(3)
    offer = await a.offer()
    async with relay(c, a, offer.port, ("up", GREETING + SPAKE + GUESS)):
        await (await b.start(offer.code, f"--address={c.address}:{RELAY_PORT}")).ends(0)
    await offer.ends(1, "has not confirmed")


async def test_a_different_key_is_replaced_only_by_force(network):
    a, b = network(2)
    a.give(KEY)
    b.give(OTHER_KEY)
    offer = await a.offer()
    await (await b.fetch(offer.code, a)).ends(1, "different key", "--force")
    await offer.ends(1, "has kept it")
    assert b.has(OTHER_KEY)
    offer = await a.offer()
    await (await b.fetch(offer.code, a, "--force")).ends(0, "is now in")
    assert a.has(KEY) and b.has(KEY)


async def test_the_same_key_is_kept_and_made_private(network):
    a, b = network(2)
    a.give(KEY, 0o644)
    b.give(f"\ufeff{KEY}\r\n", 0o640)
    offer = await a.offer()
    fetch = await b.fetch(offer.code, a, NUVEC_DISTRIBUTED_KEY=OTHER_KEY)
    await fetch.ends(0, "was already in", "no longer have", "unset NUVEC_DISTRIBUTED_KEY,")
    await offer.ends(0, "no longer have")
    assert a.has(KEY) and b.has(f"\ufeff{KEY}")


@pytest.mark.parametrize(("content", "mode"), [("", 0o600), (OTHER_KEY, 0)], ids=["empty", "shut"])
async def test_an_unreadable_key_file_needs_force_and_costs_no_code(network, content, mode):
    a, b = network(2)
    a.give("a key of one's own,\nin two lines, caf\u00e9")
    b.give(content, mode)
    await (await b.start(under=AS_NOBODY)).ends(1, "the key file ~/.config/nuvec/key")
    offer = await a.offer()
    await (await b.fetch(offer.code, a, under=AS_NOBODY)).ends(1, "add --force")
    assert b.file.read_text() == content
    await (await b.fetch(offer.code, a, "--force", under=AS_NOBODY)).ends(0)
    assert b.has(a.file.read_text())


async def test_names_are_shown_as_plain_text(network):
    a, b = network(2)
    a.name, b.name = "a\x1b[2J\r\nPaired", "b\u202e\udcff" + "\u00e9" * 29
    # As an end that does not clean its own name.
    raw = "import nuvec.cli.pair.exchange as e; "
    raw += "e._own_name = lambda: os.fsencode(sys.argv[1]).ljust(64)"
    offer = await a.offer(first=raw)
    await (await b.fetch(offer.code, a, first=raw)).ends(0, "with a?[2J??Paired (")
    await offer.ends(0, "with b?\u00e9")


async def test_ctrl_c_ends_the_code_at_once(network):
    a, b = network(2)
    offer = await a.offer()
    _, writer = await b.connect(a, offer.port)
    with contextlib.closing(writer):
        offer.process.send_signal(signal.SIGINT)
        await offer.ends(130)
    await (await b.fetch(offer.code, a)).ends(1, "nobody is waiting")
