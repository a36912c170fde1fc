import json

import numpy as np
import pytest

from nuvec.config import devices, hostfile
from nuvec.config.addresses import Address
from nuvec.errors import ConfigError

FLAT = ["203.0.113.9:0", "203.0.113.2:6100", "0.0.0.0:6100", "203.0.113.4:6100", "203.0.113.9:0"]


def parse(document):
    return hostfile.parse(json.dumps(document))


def test_each_address_of_a_rank_is_a_wire_in_the_order_given():
    hosts = [[f"127.0.0.1:{7000 + rank}", f"127.0.0.1:{6000 + rank}"] for rank in range(3)]
    assert parse(hosts) == hosts


def test_names_and_ipv6_are_normalised_and_not_resolved():
    hosts = [[" Mini.invalid:1 "], ["[0:0::1]:2"], ["127.0.0.1: 3"]]
    assert parse(hosts) == [["mini.invalid:1"], ["[::1]:2"], ["127.0.0.1:3"]]


def test_text_read_with_its_mark_and_crlf_is_accepted():
    assert hostfile.parse('\ufeff[\r\n"a:1"]\r\n') == [["a:1"]]


def test_a_port_beside_a_machines_addresses_is_used_and_moves_no_other():
    machines = [{"ips": ["a", "b"], "port": 6100}, {"ips": ["c", "d"], "ssh_port": 22}]
    assert parse(machines) == [["a:6100", "b:6100"], ["c:32325", "d:32326"]]
    assert parse([{"ips": ["a"], "port": "6100"}]) == [["a:6100"]]


@pytest.mark.parametrize("port", [0, 65536, -1, True, 1.5, "ssh", [6100]])
def test_an_impossible_port_beside_them_is_refused(port):
    with pytest.raises(ConfigError, match=r'rank 0.*"port" must be'):
        parse([{"ips": ["a"], "port": port}])


@pytest.mark.parametrize("value", [6100, "6100", [6100, 6101]], ids=repr)
@pytest.mark.parametrize(
    "name", ["ports", "starting_port", "starting-port", "startingPort", "Port", "PORT ", "prot"]
)
def test_a_port_under_another_name_is_refused_by_that_name(name, value):
    for document in ([{"ips": ["a"], name: value}], {"hosts": [{"ips": ["a"]}], name: value}):
        with pytest.raises(ConfigError, match=f'"{name}" would have no effect'):
            parse(document)


@pytest.mark.parametrize(
    "document",
    [
        {"hosts": [{"ips": ["a"]}], "port": 6100},
        {"hosts": [{"ips": ["a"]}], "options": {"port": 6100}},
        [{"ips": ["a"], "ring": {"port": 6100}}],
    ],
)
def test_so_is_one_in_another_place(document):
    with pytest.raises(ConfigError, match='"port" would have no effect'):
        parse(document)


def test_notes_of_the_users_own_are_passed_over():
    notes = {"name": "left", "mac_address": "3c:22:fb:00:00:01", "interface": "en2", "rank": 1}
    notes |= {"ssh_port": 2222, "thunderbolt_port": 12, "ports": ["left", "right"], "ip": "b"}
    notes |= {"switch": {"port": 12}, "key": "~/.ssh/id", "timeout": 5}
    machine = {"ssh": "a", "ips": ["a"], "rdma": [None], **notes}
    document = {"backend": "ring", "envs": ["A=1"], "hosts": [machine], **notes}
    assert parse(document) == [["a:32323"]]
    assert devices.parse(json.dumps(document | {"port": 6100})) == (((),),)


def test_the_second_machine_of_a_file_with_brackets_missing_is_told_so():
    with pytest.raises(ConfigError, match="one pair of brackets"):
        hostfile.checked([["a:1", "b:1"]], 1)


def test_an_empty_file_is_one_rank():
    hosts = hostfile.parse("\n")
    assert hosts == hostfile.checked(hosts, 0) == [[]]
    with pytest.raises(ConfigError, match=r"is empty.*no rank 1"):
        hostfile.checked(hosts, 1)


def test_a_flat_list_is_one_wire_and_may_repeat_its_placeholders():
    assert parse(FLAT) == [[address] for address in FLAT]
    assert hostfile.checked(FLAT, 2) == [[Address.parse(address)] for address in FLAT]


@pytest.mark.parametrize(("rank", "use"), [(0, "listens"), (3, "rank 3 dials it")])
def test_port_0_is_refused_where_it_would_be_used(rank, use):
    with pytest.raises(ConfigError, match=f"port 0.*{use}"):
        hostfile.checked(FLAT, rank)


def test_the_launchers_file_counts_ports_over_ranks_then_addresses():
    machines = [
        {"ssh": "left", "ips": ["203.0.113.1", "2001:db8::1"]},
        {"ssh": "right", "ips": [" 203.0.113.2", "2001:db8::2"], "rdma": []},
    ]
    expected = [
        ["203.0.113.1:32323", "[2001:db8::1]:32324"],
        ["203.0.113.2:32325", "[2001:db8::2]:32326"],
    ]
    assert parse(machines) == parse({"backend": "ring", "hosts": machines}) == expected


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([[]], "rank 0 has no address"),
        ([["a:1"], []], "rank 1 has no address"),
        ([["a:1"], [f"b:{port}" for port in range(1, 66)]], "rank 1 has 65 addresses"),
        ([["a:1"], ["b"]], "rank 1: 'b' has no port"),
        ([["a:1", "a:70000"]], "rank 0, address 2: 'a:70000' has an impossible port"),
        ([["a:1"], ["b:1"], [" A:1"]], "a:1 is given twice, for rank 0 and rank 2"),
        ([["[::1]:1", "[0::1]:1"]], "given twice, for rank 0\\."),
        ([["a:1"], [4000]], 'rank 1: expected "host:port", not 4000'),
        ([[None, "rdma_en1"], ["rdma_en1", None]], "MLX_IBV_DEVICES"),
        ([{"ips": ["a"]}, {"ssh": "b"}], 'rank 1 has no address. Give it one in "ips"'),
        (
            [{"ips": ["a"], "rdma": [None, "d"]}, {"ips": [], "rdma": ["d", None]}],
            "rank 1 has no address.*looks meant for JACCL",
        ),
        ([{"ips": ["a:1"]}], "rank 0, \"ips\": 'a:1' has a port"),
        ([{"ips": ["a"]}, ["b:1"]], "rank 1 is a list, not an object"),
        ({"ranks": []}, 'must have "hosts"'),
        ("a:1", "expected a list"),
    ],
)
def test_a_wrong_hostfile_gets_the_file_the_place_and_the_cause(tmp_path, document, cause):
    (tmp_path / "ring.json").write_text(json.dumps(document))
    with pytest.raises(ConfigError, match=rf"ring\.json: .*{cause}"):
        hostfile.load(tmp_path / "ring.json")


def test_hosts_from_code_may_be_tuples_and_the_rank_a_numpy_integer():
    hosts = (("a:1",), [Address("b", 1)])
    assert hostfile.checked(hosts, np.int64(1)) == [[Address("a", 1)], [Address("b", 1)]]


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_rank_out_of_range_is_refused(rank):
    with pytest.raises(ConfigError, match=f"rank {rank} is out of range: there are 2 ranks"):
        hostfile.checked(["a:1", "b:1"], rank)


@pytest.mark.parametrize(
    ("hosts", "rank", "advice"),
    [("hosts.json", 0, "hostfile.load"), (["a:1"], "0", "an int"), (["a:1"], False, "an int")],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(hosts, rank, advice):
    with pytest.raises(TypeError, match=advice):
        hostfile.checked(hosts, rank)
