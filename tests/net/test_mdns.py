"""An announcement is a stranger's input. Nothing here opens a socket."""

import contextlib
import random

import msgspec
import zeroconf

from nuvec.config.addresses import Address
from nuvec.net import mdns
from nuvec.wire import discovery

SERVICE = "_nuvec._tcp.local."


def packet(fields, service=SERVICE):
    info = zeroconf.ServiceInfo(
        service, f"x.{service}", 7, properties=fields, server="x.local.", addresses=[b"\1\2\3\4"]
    )
    out = zeroconf.DNSOutgoing(0x8400)
    for record in (info.dns_pointer(), info.dns_service(), info.dns_text(), *info.dns_addresses()):
        out.add_answer_at_time(record, 0)
    return out.packets()[0]


def damaged(data, count):
    rng = random.Random(0)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(copy))
            copy[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([1, 1, 1, 3]))
        yield bytes(copy)


def test_only_the_sender_is_dialled_and_its_text_is_short_and_plain():
    fields = {"name": "a\x1b[2J\n\u202e".encode() + b"\xff", "job": "j" * 250}
    (heard,) = mdns.read(packet(fields), SERVICE, "192.0.2.1")
    assert heard == (Address("192.0.2.1", 7), {"name": "a?[2J??\ufffd", "job": "j" * 128})
    assert mdns.read(packet({}, "_other._tcp.local."), SERVICE, "192.0.2.1") == []
    assert mdns.read(packet({}) + bytes(mdns.MAX_PACKET), SERVICE, "192.0.2.1") == []


def test_a_damaged_announcement_raises_nothing():
    packets = damaged(packet({"id": "1" * 32, "name": "mini", "job": ""}), 5000)
    heard = [each for data in packets for each in mdns.read(data, SERVICE, "192.0.2.1")]
    assert len(heard) > 100
    assert all("".join([*each.fields, *each.fields.values()]).isprintable() for each in heard)


def test_a_damaged_profile_is_refused_or_can_be_used():
    interfaces = (discovery.Interface("en0", ("192.0.2.1/24", "fe80::1/64")),)
    roster = (None, discovery.Seat(b"i", b"m"))
    good = discovery.Profile(b"i", b"m", "mini", 1, 2, 2, interfaces=interfaces, roster=roster)
    assert discovery.decode(msgspec.msgpack.encode([good])) == [good]
    kept = []
    for data in damaged(msgspec.msgpack.encode([good]), 3000):
        with contextlib.suppress(ValueError):
            kept += message if isinstance(message := discovery.decode(data), list) else []
    assert kept and all(each.rank < each.size for each in kept if each.roster)
    assert all(interface.ips for each in kept for interface in each.interfaces)
