"""Machines that find each other, with no hostfile, address or rank."""

import json
import signal
import time
from pathlib import Path

import pytest

from tests.support.discovery import RANK


def formed(ranks):
    reports = [each.report() for each in ranks]
    size = len(ranks)
    assert [each.get("sum", each) for each in reports] == [size * (size + 1) // 2] * size
    assert sorted(each["rank"] for each in reports) == list(range(size))
    return reports


def test_a_switch_gives_one_wire_a_pair_and_one_too_many_disturbs_nobody(machines, cluster):
    machines.switch(5)
    for machine in range(4):  # Docker's bridge, and one that leads nowhere
        machines.ip(machine, "link add docker0 up type bridge")
        machines.ip(machine, "address add 172.17.0.1/16 dev docker0")
        machines.ip(machine, f"address add 172.18.0.{machine + 1}/16 dev docker0")
    ranks = [cluster.rank(machine, 4) for machine in range(4)]
    reports = formed(ranks)
    assert [each["rank"] for each in reports] == [0, 1, 2, 3]
    assert {len(wires) for each in reports for wires in each["wires"].values()} == {1}
    error = cluster.rank(4, 4).report()["error"]
    assert "one too many" in error and "mini3 (10.0.0.4)" in error
    assert cluster.nuvec(2, "status", discover=4).wait() == 0
    assert [len(each.output) for each in ranks] == [1] * 4


def test_a_cable_between_two_of_three_is_a_second_wire(machines, cluster):
    machines.switch(3)
    machines.join(0, 2)
    reports = formed([cluster.rank(machine, 3) for machine in range(3)])
    cabled = {reports[0]["rank"], reports[2]["rank"]}
    for each in reports:
        for peer, wires in each["wires"].items():
            assert wires == ["up"] * (2 if {each["rank"], int(peer)} == cabled else 1)


@pytest.mark.parametrize("size", [2, 3])
def test_doctor_times_each_wire_that_was_found_alone(machines, cluster, size):
    machines.switch(size)
    machines.join(0, 1)
    words = ("doctor", "--connect", "--json")
    doctors = [cluster.nuvec(machine, *words, discover=size) for machine in range(size)]
    for report in [json.loads(each.expect("{")) for each in doctors]:
        assert not report["problems"]
        vias = [link["via"] for link in report["links"] if link["ranks"] == [0, 1]]
        assert vias == ["10.0.0.2:32308", "[fe80::2%to1]:32308"]


def test_the_ring_follows_the_fastest_links(machines, cluster):
    for _ in range(4):
        machines.add()
    for number, (one, other) in enumerate([(0, 2), (2, 1), (1, 3), (3, 0), (0, 1), (2, 3)]):
        machines.join(one, other, f"10.1.{number}")
    for one, other in [(0, 1), (1, 0), (2, 3), (3, 2)]:
        machines.slow(one, f"to{other}", 10)
    ranks = [each["rank"] for each in formed([cluster.rank(machine, 4) for machine in range(4)])]
    assert abs(ranks[0] - ranks[1]) == abs(ranks[2] - ranks[3]) == 2


def test_link_local_addresses_are_enough_and_a_rank_can_be_claimed(machines, cluster):
    machines.link_local(2)
    reports = formed([cluster.rank(0, 2), cluster.rank(1, 2, MLX_RANK=0)])
    assert [each["wires"] for each in reports] == [{"0": ["up"]}, {"1": ["up"]}]


@pytest.mark.parametrize("peers", [["10.0.0.2, 10.0.0.3", "", ""], ["", "10.0.0.1", "10.0.0.1"]])
def test_with_no_multicast_one_that_knows_the_others_is_enough(machines, cluster, peers):
    machines.switch(3)
    for machine in range(3):
        machines.block_multicast(machine)
    formed([cluster.rank(machine, 3, peers=peers[machine]) for machine in range(3)])


def test_doctor_finds_a_server_and_one_with_another_key(machines, cluster):
    machines.switch(3)
    cluster.rank(0, 2, job="serve", form_timeout=60)
    other = cluster.rank(1, 2, job="serve", key="another key, long enough", form_timeout=60)
    cluster.nuvec(0, "launch", "--machines", 3, "--job=serve", "--", "true").expect("mini1 (")
    found = json.loads(cluster.nuvec(2, "doctor", "--discover", "--json").expect("{"))["found"]
    assert sum("Found mini0" in each for each in found) == 2 and other.output == []
    assert ["has another key" in each for each in found if "mini1" in each] == [True]
    assert not [each for each in found if "mini2" in each]


JOIN = """
import nuvec
from nuvec.cli import machines
try:
    machines.wait(machines.DiscoverySetup(0), machines.server_options())
except nuvec.ConfigError as error:
    print("refused:", error)
"""


def test_a_waiting_worker_uses_no_cpu_and_the_doctor_sees_it_unnoticed(machines, cluster):
    def cpu_seconds():
        threads = Path(f"/proc/{worker.process.pid}/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[0]) for each in threads) / 1e9

    machines.switch(2)
    (worker := cluster.run(0, "-c", JOIN)).expect("Waiting for `nuvec serve")
    found = json.loads(cluster.nuvec(1, "doctor", "--discover", "--json").expect("{"))["found"]
    assert len(found) == 1 and found[0].startswith("Found mini0 (10.0.0.1), which waits in `nuvec")
    assert len(worker.output) == 1
    before = cpu_seconds()
    time.sleep(2)
    assert cpu_seconds() - before < 0.05


def test_a_worker_too_many_is_told_so(machines, cluster):
    machines.switch(3)
    formed([cluster.rank(rank, 2, job="serve", min_size=1, MLX_RANK=rank) for rank in (0, 1)])
    cluster.run(2, "-c", JOIN).expect("refused: this process is one too many")


def test_a_machine_takes_its_old_place_at_a_new_address(machines, cluster):
    machines.switch(3)
    settings = {"min_size": 2, "timeout": 3, "form_timeout": 30}
    ranks = [cluster.rank(machine, 3, **settings) for machine in range(3)]
    before = formed(ranks)[1]["rank"]
    machines.ip(1, "link set uplink down")  # so that nobody hears of its end
    ranks[1].close()
    machines.ip(1, "address flush dev uplink")
    machines.ip(1, "address add 10.0.0.77/24 dev uplink")
    machines.ip(1, "link set uplink up")
    back = cluster.rank(1, 3, **settings).report()
    assert (back.get("rank", back), back["sum"]) == (before, 6)


def test_running_processes_find_each_other_when_all_addresses_change(machines, cluster):
    machines.switch(2)
    ranks = [cluster.rank(machine, 2, min_size=2, timeout=3, form_timeout=30) for machine in (0, 1)]
    formed(ranks)
    for machine in (0, 1):
        machines.ip(machine, "address flush dev uplink")
    for machine in (0, 1):
        machines.ip(machine, f"address add 10.9.0.{machine + 1}/24 dev uplink")
    formed(ranks)


def test_with_no_min_size_the_survivors_keep_their_ranks_for_the_next_forming(machines, cluster):
    machines.switch(4)
    ranks = [cluster.rank(machine, 3) for machine in (1, 2, 3)]
    formed(ranks)
    ranks.pop().close()
    assert [each["rank"] for each in formed([*ranks, cluster.rank(0, 3)])] == [0, 1, 2]


SERVICE = """
import asyncio, nuvec
from nuvec.serving import Service

async def count(group):
    return await group.all_sum(1)

async def main():
    service = Service(count)
    if (await nuvec.init_backend()).rank:
        print("working")
        return await service.work()
    async with service:
        print("counted", await service.call())
        while service.health():
            await asyncio.sleep(0.05)

asyncio.run(main())
"""


def test_a_worker_that_waits_for_a_group_hears_that_the_service_has_ended(machines, cluster):
    machines.switch(3)
    front, worker, lost = (cluster.run(machine, "-c", SERVICE, discover=3) for machine in range(3))
    front.expect("counted 3")
    lost.close()
    assert (front.wait(), worker.wait()) == (0, 0), front.output + worker.output


def test_with_min_size_a_quorum_starts_alone_and_takes_the_last_in(machines, cluster):
    machines.switch(3)
    ranks = [cluster.rank(machine, 3, min_size=2, form_timeout=6) for machine in (0, 2)]
    formed(ranks)
    assert cluster.rank(1, 3, min_size=2).report()["sum"] == 6


def test_jobs_never_mix_and_a_timeout_says_who_was_found(machines, cluster):
    machines.switch(4)
    ranks = [cluster.rank(0, 3, job="a", form_timeout=60), cluster.rank(1, 2, job="b")]
    stranger = cluster.rank(2, 3, job="a", key="another key, long enough", form_timeout=60)
    formed([ranks[1], cluster.rank(1, 2, job="b")])
    late = cluster.rank(3, 3, job="a", form_timeout=4)
    doctor = cluster.nuvec(3, "doctor", "--json", job="a", discover=3)
    found = " ".join(json.loads(doctor.expect("{"))["found"])
    error = late.report()["error"]
    assert "GroupTimeoutError" in error and "found 2 of 3" in error and "PEERS" in error
    for text in (error, found):
        assert "Found mini0 (10.0.0.1)" in text
        assert "has another key" in text.partition("mini2 (")[2].partition("--force")[0]
        assert "has the job name 'b'" in text
        assert "10.0.0.3 called" not in text and "127.0.0.1 has" not in text
    assert ranks[0].output == stranger.output == []


FLOOD = """
import itertools, socket, time, zeroconf
mute = socket.create_server(("", 40000), backlog=1)
sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton("10.0.0.3"))
print("flooding")
for count in itertools.count():
    info = zeroconf.ServiceInfo(
        "_nuvec._tcp.local.", f"{count}._nuvec._tcp.local.", 40000 + count % 50, server="x.local.",
        properties={"id": str(count), "name": "\\x1b[2J", "job": ""},
    )
    out = zeroconf.DNSOutgoing(0x8400)
    for record in (info.dns_pointer(), info.dns_service(), info.dns_text()):
        out.add_answer_at_time(record, 0)
    sock.sendto(out.packets()[0], ("224.0.0.251", 5353))
    time.sleep(0.0005)
"""


def test_a_flood_of_false_announcements_keeps_nobody_from_forming(machines, cluster):
    machines.switch(3)
    cluster.run(2, "-c", FLOOD).expect("flooding")
    first = cluster.nuvec(0, "launch", "--machines", 2, "--", "echo", "started")
    assert first.expect("does not answer").startswith("?[2J (10.0.0.3)")
    formed([cluster.rank(machine, 2, job="") for machine in (0, 1)])
    assert len(first.output) < 20


SHOW = """
import os, nuvec
group = nuvec.wait(nuvec.init_backend(strict=True))
store = os.environ.get("MASTER_ADDR"), nuvec.wait(group.all_sum(1))
print("is", group.rank, os.environ.get("RANK"), os.environ.get("WORLD_SIZE"), *store)
"""


def test_launchers_wait_for_each_other_and_give_torch_its_variables(machines, cluster, tmp_path):
    machines.switch(3)
    (script := tmp_path / "show.py").write_text(SHOW)
    launched = [cluster.nuvec(machine, "launch", "--machines", 3, script) for machine in (0, 1)]
    launched[0].expect("Found mini1 (10.0.0.2)")
    plain = cluster.run(2, script, discover=3)
    launched[0].expect("[rank 0] is 0 0 3 127.0.0.1 3")
    launched[1].expect("[rank 1] is 1 1 3 10.0.0.1 3")
    plain.expect("is 2 None None None 3")
    assert [each.wait() for each in (*launched, plain)] == [0, 0, 0]


def test_status_and_doctor_find_a_launched_job_with_no_variables(machines, cluster, tmp_path):
    machines.switch(2)
    (script := tmp_path / "rank.py").write_text(RANK.replace("add_reader(0, ended.set)", "time()"))
    launched = [cluster.nuvec(m, "launch", "--machines=2", "--job=a", script) for m in (0, 1)]
    for each in launched:
        each.expect('"sum": 3')
    doctor = cluster.nuvec(1, "doctor", "--discover", "--json", job="a")
    cluster.nuvec(1, "status").expect("All 2 ranks are well")
    assert sorted(json.loads(doctor.expect("{"))["found"]) == [
        f"Found mini{rank} (10.0.0.{rank + 1}), which is rank {rank} of 2." for rank in (0, 1)
    ]


def test_one_machine_needs_no_key_and_waits_for_nobody(machines, cluster):
    machines.add()
    alone = cluster.nuvec(0, "launch", "--machines=1", "--", "printenv", "WORLD_SIZE", key=None)
    assert (alone.wait(), alone.output) == (0, ["[rank 0] 1\n"])


def test_a_program_that_keeps_multicast_to_itself_is_named_as_the_cause(machines, cluster):
    machines.switch(1)
    holding = "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('', 5353));"
    cluster.run(0, "-c", f"{holding} input('bound\\n')").expect("bound")
    assert "keeps UDP port 5353" in cluster.rank(0, 2, form_timeout=1).report()["error"]


def test_with_no_key_nothing_is_announced(machines, cluster):
    machines.switch(1)
    error = cluster.rank(0, 2, key=None).report()["error"]
    assert "will not look for other machines" in error and "nuvec pair" in error


def test_ctrl_c_ends_a_wait_quietly(machines, cluster):
    machines.switch(1)
    waiting = cluster.nuvec(0, "launch", "--machines", 2, "--", "true")
    waiting.expect("Waiting for 1 more")
    waiting.process.send_signal(signal.SIGINT)
    assert (waiting.wait(), len(waiting.output)) == (130, 1)
