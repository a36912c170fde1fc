from ipaddress import IPv4Interface

import pytest

from nuvec.config.options import Options
from nuvec.engines import native
from nuvec.errors import ConfigError
from nuvec.forming.introduction import CARD_BYTES, Card, coordinators, listen

BRIDGE = "172.17.0.1/16"
ROOT = ("169.254.7.1/16", "198.51.100.1/32", BRIDGE, "203.0.113.1/30", "192.0.2.1/24")
CARDS = [
    Card(0, "one", ROOT, 7),
    Card(1, "two", ("169.254.7.2/16", BRIDGE, "203.0.113.2/30", "192.0.2.2/24")),
    Card(2, "three", ("192.0.2.3/24",)),
    Card(3, "one", ROOT),
]


def hosts(cards, rank):
    return [address.host for address in coordinators(cards, rank)]


def test_the_network_that_all_share_is_tried_first_and_an_own_address_never():
    assert hosts(CARDS, 1) == ["192.0.2.1", "203.0.113.1", "198.51.100.1", "169.254.7.1"]


def test_a_rank_beside_rank_0_comes_by_loopback():
    assert hosts(CARDS, 3) == ["127.0.0.1"]


def test_a_job_on_one_machine_is_not_open_to_others():
    with listen([CARDS[0], CARDS[3]], Options(insecure=True)) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_a_rank_0_with_no_address_is_named():
    with pytest.raises(ConfigError, match="one, has no IPv4 address"):
        coordinators([Card(0, "one", (), 7), CARDS[1]], 1)


def test_a_card_has_one_length_however_many_interfaces_there_are():
    interfaces = [IPv4Interface(f"203.100.113.{n}/24") for n in range(100, 200)]
    assert len(Card.of(0, interfaces).encode()) == CARD_BYTES


def test_this_machines_interfaces_are_listed_with_their_masks():
    assert IPv4Interface("127.0.0.1/8") in native.ipv4_interfaces()
