import math

from nuvec.models.machines import free_in_container, steadied
from nuvec.models.placement import Machine
from tests.support.folders import write


def pair(memory=1000, speeds=(8.0, 4.0), delay=1.0):
    return [
        Machine(name, memory, 5000, speed, delay) for name, speed in zip("ab", speeds, strict=True)
    ]


def test_noise_changes_no_measurement():
    assert steadied(pair(980, (7.5, 4.4), 1.3), pair()) == pair()


def test_a_real_change_is_taken():
    assert steadied(pair(memory=900), pair()) == pair(memory=900)
    assert steadied(pair(speeds=(8.0, 2.0)), pair()) == pair(speeds=(8.0, 2.0))
    assert steadied(pair(delay=5.0, speeds=(8.1, 3.95)), pair()) == pair(delay=5.0)


def test_a_containers_limit_counts(tmp_path):
    assert free_in_container(tmp_path) == math.inf
    files = {
        "proc/self/cgroup": b"0::/job/rank\n",
        "sys/fs/cgroup/job/rank/memory.max": b"max\n",
        "sys/fs/cgroup/job/rank/memory.stat": b"anon 100\nfile 600\n",
        "sys/fs/cgroup/job/memory.max": b"1000\n",
        "sys/fs/cgroup/job/memory.stat": b"anon 300\nfile 600\n",
    }
    assert free_in_container(write(tmp_path / "2", files)) == 700
    files = {
        "proc/self/cgroup": b"5:cpu:/other\n4:memory:/unseen\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": b"1000\n",
        "sys/fs/cgroup/memory/memory.stat": b"total_rss 400\n",
    }
    assert free_in_container(write(tmp_path / "1", files)) == 600
