from ipaddress import IPv4Interface

import msgspec
import pytest

from nuvec.config.addresses import Address
from nuvec.config.options import Options
from nuvec.errors import ConfigError
from nuvec.forming.addresses import Card, dialling_hosts, listening_host
from nuvec.jaccl import _CARD_BYTES
from nuvec.net import names
from tests.support.forming import options

HOME, ANY = "127.0.0.1", names.every_interface()
A, B, A2, C = "192.0.2.1", "192.0.2.2", "198.51.100.1", "198.51.100.3"
BRIDGE = "172.17.0.1/16"
ROOT = ("169.254.7.1/16", "198.51.100.1/32", BRIDGE, "203.0.113.1/30", "192.0.2.1/24")
CARDS = [
    Card(0, machine="one", interfaces=ROOT),
    Card(1, machine="two", interfaces=("169.254.7.2/16", BRIDGE, "203.0.113.2/30", f"{B}/24")),
    Card(2, machine="three", interfaces=("192.0.2.3/24",)),
    Card(3, machine="one", interfaces=ROOT),
]


def routes(cards):
    ranks = range(len(cards))
    return (
        [listening_host(cards, rank, options()) for rank in ranks],
        [[dialling_hosts(cards, rank, peer)[0] for peer in ranks] for rank in ranks],
    )


@pytest.fixture(params=["rendezvous", "torch's store"])
def at_a_hub(request, monkeypatch):
    """Cards for rank 0 and others, each with its own address, the hub's, and the hub's own."""

    def cards(*others):
        paths = {rank: (own, host) for rank, (host, _, own) in enumerate(others, 1)}
        if request.param != "rendezvous":
            hubs = {hub: own for _, hub, own in others}
            monkeypatch.setattr(names, "as_own", hubs.get)
            paths = {}
        far = (Card(rank, host, hub) for rank, (host, hub, _) in enumerate(others, 1))
        return [Card(0, HOME, HOME, paths), *far]

    return cards


def test_a_rank_that_came_by_loopback_is_reached_at_the_hubs_outside_address(at_a_hub):
    cards = at_a_hub((HOME, "127.0.1.1", "127.0.1.1"), (B, A, A))
    assert routes(cards) == ([A, A, B], [[A, A, B]] * 3)


def test_with_several_networks_each_rank_reaches_the_hub_the_way_it_came(at_a_hub):
    assert routes(at_a_hub((HOME, HOME, HOME), (B, A, A), (C, A2, A2))) == (
        [ANY, ANY, B, C],
        [[HOME, HOME, B, C], [HOME, HOME, B, C], [A, A, B, C], [A2, A2, B, C]],
    )


def test_a_link_local_address_is_dialled_in_the_diallers_own_zone(at_a_hub):
    listening, dialling = routes(
        at_a_hub(
            ("fe80::2%en5", "fe80::1%en5", "fe80::1%en2"),
            ("fe80::3%eth0", "fe80::1%eth0", "fe80::1%en2"),
            ("::1", "::1", "::1"),
        )
    )
    assert listening == ["fe80::1%en2", "fe80::2%en5", "fe80::3%eth0", "fe80::1%en2"]
    for hosts, zone in zip(dialling, ["en2", "en5", "eth0", "en2"], strict=True):
        assert hosts == [f"fe80::{machine}%{zone}" for machine in (1, 2, 3, 1)]


def test_a_rank_that_advertises_listens_everywhere_and_is_dialled_there(at_a_hub):
    hub, far = at_a_hub((B, A, A))
    assert routes([hub, far.advertising(Address(C, 0))]) == ([A, ANY], [[A, C], [A, C]])


@pytest.mark.parametrize(
    "cards",
    [
        [Card.at_hub(0), Card(1, HOME, "127.0.1.1"), Card(2, A, A)],
        [Card(0, B, A), Card(1, B, A)],
        [CARDS[0], msgspec.structs.replace(CARDS[3], rank=1)],
    ],
    ids=["at the hub", "away from it", "with none"],
)
def test_a_job_on_one_machine_stays_on_loopback_and_only_that_needs_no_key(cards):
    assert routes(cards) == ([HOME] * len(cards), [[HOME] * len(cards)] * len(cards))
    assert listening_host(cards, 0, Options()) == HOME
    with pytest.raises(ConfigError, match="join ranks on other machines"):
        listening_host([*cards, Card(len(cards), C, A2)], 0, Options())


def test_with_no_hub_the_network_that_all_share_is_tried_first_and_an_own_address_never():
    assert dialling_hosts(CARDS, 1, 0) == [A, "203.0.113.1", A2, "169.254.7.1"]
    assert dialling_hosts(CARDS, 3, 0) == [HOME]
    assert listening_host(CARDS, 0, options()) == ANY


@pytest.mark.parametrize(
    ("interfaces", "first"), [((), "far"), ((f"{C}/24",), C), ((f"{C}/24", "10.0.0.1/8"), "far")]
)
def test_the_host_name_decides_where_the_interfaces_do_not(interfaces, first):
    cards = [Card(0, machine="far", interfaces=interfaces), *CARDS[1:]]
    assert dialling_hosts(cards, 2, 0)[0] == first


def test_a_card_fits_a_callers_all_gather_however_many_interfaces_there_are(monkeypatch):
    many = [IPv4Interface(f"203.100.113.{n}/24") for n in range(100, 200)]
    monkeypatch.setattr(names, "ipv4_interfaces", lambda: many)
    longest = msgspec.structs.replace(Card.with_no_hub(1 << 20), machine="m" * 255, port=65535)
    assert len(msgspec.json.encode(longest)) <= _CARD_BYTES


def test_this_machines_interfaces_are_listed_with_their_masks():
    assert IPv4Interface("127.0.0.1/8") in names.ipv4_interfaces()
    assert (names.as_own(HOME), names.as_own("192.0.2.254")) == (HOME, "")
