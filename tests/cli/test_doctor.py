"""`nuvec doctor` on one rank."""

import json
import socket

import pytest

import nuvec
from nuvec.cli import main
from nuvec.engines import native, verbs
from nuvec.engines.emulator import Cluster
from nuvec.net import native_tls
from tests.support.forming import KEY
from tests.support.variables import Variables


@pytest.fixture
def env(monkeypatch, tmp_path):
    for name in verbs.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return Variables(monkeypatch, tmp_path)


@pytest.fixture
def doctor(env, capsys):
    """The JSON report, with the text as "text", once it is sure that the two agree."""

    def run(*arguments):
        status = main(["doctor", "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert main(["doctor", *arguments]) == status == (1 if report["problems"] else 0)
        text = capsys.readouterr().out
        for finding in report["problems"] + report["warnings"]:
            assert finding in text
        return {**report, "text": text}

    return run


@pytest.fixture
def hosts(env, ports):
    hosts = [[str(address) for address in host] for host in ports.hosts(3, 2)]
    env(MLX_HOSTFILE=hosts, MLX_RANK=1)
    return hosts


@pytest.fixture
def cluster(env, ports):
    with Cluster(3, "mesh") as cluster:
        env(**cluster.environment(0, str(ports.address())))
        yield cluster


def test_it_warns_of_a_key_file_that_every_user_may_read(env, doctor, tmp_path):
    (file := tmp_path / "key").write_text(KEY)
    env(NUVEC_DISTRIBUTED_KEY_FILE=file)
    file.chmod(0o644)
    assert "chmod 600" in doctor()["warnings"][0]
    file.chmod(0o600)
    assert not doctor()["warnings"]


def test_an_option_that_a_hostfile_cannot_set_is_only_a_warning(env, doctor):
    envs = ["NUVEC_DISTRIBUTED_ENCRYPT=1"]
    env.file("MLX_HOSTFILE").write_text(json.dumps({"hosts": [{"ips": ["::1"]}], "envs": envs}))
    env(MLX_HOSTFILE=env.file("MLX_HOSTFILE"), MLX_RANK=0)
    report = doctor()
    assert not report["problems"] and "NUVEC_DISTRIBUTED_ENCRYPT" in report["warnings"][0]


def test_with_no_variables_it_shows_the_install_and_finds_no_problem(doctor):
    report = doctor()
    assert (report["version"], report["backend"]) == (nuvec.__version__, None)
    assert (report["engine"]["name"], report["engine"]["kernels"]) == ("native", native.kernels())
    assert report["problems"] == report["warnings"] == []
    assert native.kernels() in report["text"] and "group of one" in report["text"]


@pytest.mark.parametrize("arguments", [["--connect"], ["--backend", "ring"]])
def test_asking_for_a_group_that_nothing_describes_is_a_problem(doctor, arguments):
    (problem,) = doctor(*arguments)["problems"]
    assert "MLX_HOSTFILE and MLX_RANK" in problem


def test_a_ring_is_shown_with_why_it_is_chosen_and_its_addresses(doctor, env, hosts):
    env(MLX_IBV_DEVICES="unread.json")
    report = doctor()
    assert (report["backend"], report["problems"], report["formed"]) == ("ring", [], None)
    assert "win over MLX_IBV_DEVICES" in report["why"]
    assert (report["topology"]["rank"], report["topology"]["ranks"]) == (1, hosts)
    assert report["addresses"] == [
        {"address": address, "use": use, "ok": True}
        for use, rank in (("listen", 1), ("dial", 2))
        for address in hosts[rank]
    ]
    assert f"rank 1: {', '.join(hosts[1])} (this one)" in report["text"]


def test_a_launchers_rank_is_shown_with_its_rendezvous(doctor, env, ports):
    address = str(ports.address())
    env(RANK=0, WORLD_SIZE=4, NUVEC_DISTRIBUTED_RENDEZVOUS=address)
    report = doctor()
    assert "torchrun" in report["why"]
    assert f"rank 0 in a ring of 4, meeting rank 0 at {address}" in report["text"]
    assert report["addresses"] == [{"address": address, "use": "listen", "ok": True}]
    env(NUVEC_DISTRIBUTED_WIRE="mlx")
    assert "know only hostfiles" in doctor()["problems"][0]


@pytest.mark.parametrize(
    "name", ["NUVEC_DISTRIBUTED_KEY", "NUVEC_DISTRIBUTED_KEY_FILE", "NUVEC_DISTRIBUTED_KY"]
)
def test_the_key_is_never_shown_even_in_the_wrong_variable(doctor, env, name):
    env(**{name: "0123456789abcdef" * 4})
    shown = json.dumps(doctor())
    assert name in shown and "0123456789abcdef" not in shown


def test_a_key_file_is_shown_by_its_path_alone(doctor, env, tmp_path):
    (tmp_path / "key").write_text(KEY)
    env(NUVEC_DISTRIBUTED_KEY_FILE=tmp_path / "key")
    report = doctor()
    assert report["variables"] == {"NUVEC_DISTRIBUTED_KEY_FILE": str(tmp_path / "key")}
    assert KEY not in json.dumps(report)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"MLX_RANK": 0}, "Missing: MLX_HOSTFILE"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2}, "NUVEC_DISTRIBUTED_RENDEZVOUS is not set"),
        ({"MLX_RANK": 0, "MLX_HOSTFILE": "/absent/\udcff.json"}, "no such file"),
        ({"MLX_RANK": 2, "MLX_HOSTFILE": ["[::1]:1", "[::1]:2"]}, "out of range"),
        ({"NUVEC_DISTRIBUTED_ENCRYPT": 1}, "needs a key"),
        ({"NUVEC_DISTRIBUTED_WIRE": "mlx", "NUVEC_DISTRIBUTED_KEY": KEY}, "cannot use a key"),
    ],
)
def test_a_broken_environment_is_a_problem_with_its_cause(doctor, env, variables, cause):
    env(**variables)
    (problem,) = doctor()["problems"]
    assert cause in problem


def test_all_problems_are_reported_in_one_run(doctor, env, monkeypatch):
    look_up = socket.getaddrinfo

    def no_names(host, *arguments, **options):
        if host == "mini.invalid":
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", no_names)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        own = [f"127.0.0.1:{holder.getsockname()[1]}", "203.0.113.77:5000"]
        env(MLX_HOSTFILE=[own, ["mini.invalid:1", "127.0.0.1:1"]], MLX_RANK=0)
        env(NUVEC_DISTRIBUTED_TIMEOUT="soon", NUVEC_DISTRIBUTED_KEY=KEY)
        report = doctor()
    causes = ["'soon'", "port is taken", "not on this machine", "rank 1's address, mini.invalid:1"]
    for problem, cause in zip(report["problems"], causes, strict=True):
        assert cause in problem
    assert [address["ok"] for address in report["addresses"]] == [False, False, False, True]
    assert "no other machine can reach" in report["warnings"][0]


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"NUVEC_DISTRIBUTED_KEY": "short"}, "nuvec keygen"),
        ({"NUVEC_RENDEZVOUS": "x"}, "Did you mean NUVEC_DISTRIBUTED_RENDEZVOUS?"),
        ({"MLX_HOST_FILE": "x", "MLX_RING_VERBOSE": 1}, "Did you mean MLX_HOSTFILE?"),
    ],
)
def test_what_is_only_suspect_is_a_warning(doctor, env, hosts, variables, advice):
    env(**variables)
    report = doctor()
    (warning,) = report["warnings"]
    assert advice in warning and not report["problems"]


def test_it_says_where_the_key_is_from_or_that_the_job_is_open(doctor, env, tmp_path):
    env(NUVEC_DISTRIBUTED_RENDEZVOUS="192.0.2.1:32323", RANK=1, WORLD_SIZE=2)  # It dials nothing.
    env(HOME=tmp_path, NUVEC_DISTRIBUTED_INSECURE=1)
    report = doctor()
    assert (report["key"], report["problems"]) == (None, [])
    assert "whoever can reach a rank can join" in report["warnings"][0]
    (tmp_path / ".config/nuvec").mkdir(parents=True)
    (tmp_path / ".config/nuvec/key").write_text(KEY)
    report = doctor()
    assert report["key"] == "~/.config/nuvec/key"
    assert not any("no key" in warning for warning in report["warnings"])


def test_an_empty_hostfile_is_pointed_out_and_forms_a_group_of_one(doctor, env, tmp_path):
    (tmp_path / "hosts.json").write_text("\n")
    env(MLX_HOSTFILE=tmp_path / "hosts.json", MLX_RANK=0)
    report = doctor("--connect")
    assert (report["formed"], report["links"], report["problems"]) == (True, [], [])
    assert "hostfile is empty" in report["warnings"][0]
    assert report["text"].endswith("0 problems, 1 warning.\n")


def test_the_stream_engine_comes_with_its_reason(doctor, env, monkeypatch):
    env(NUVEC_DISTRIBUTED_ENCRYPT=1, NUVEC_DISTRIBUTED_KEY=KEY)
    assert doctor()["engine"]["name"] == "native"
    monkeypatch.setattr(native_tls, "problem", lambda: "there is no OpenSSL")
    assert "NumPy kernels (links are encrypted, and there is no OpenSSL" in doctor()["text"]
    monkeypatch.delenv("NUVEC_DISTRIBUTED_ENCRYPT")
    report = doctor()
    assert report["engine"]["name"] == "native" and "DISTRIBUTED_OPENSSL" in report["warnings"][0]
    monkeypatch.setattr(native, "_IMPORT_ERROR", "no module")
    assert "stream, NumPy kernels (the C extension is not built" in doctor()["text"]


def test_it_says_why_links_would_use_no_shared_memory(doctor, env):
    assert doctor()["why_no_shared_memory"] is None
    env(NUVEC_DISTRIBUTED_SHARED_MEMORY=0)
    assert "use no shared memory (it is turned off)" in doctor()["text"]


def test_each_rdma_device_is_shown_with_its_port_and_gid(doctor, cluster):
    report = doctor()
    assert (report["backend"], report["emulated"], report["problems"]) == ("jaccl", True, [])
    assert report["topology"]["ranks"][0] == ["rdma_en2 to rank 1", "rdma_en3 to rank 2"]
    for port in verbs.ports(cluster.library(0)):
        assert f"{port.name}: port active, GID ::ffff:{port.address}" in report["text"]


def test_a_bad_port_is_a_problem_only_for_a_rank_that_needs_it(doctor, env, cluster, ports):
    cluster.set(0, 1, "active", 0)
    cluster.set(0, 2, "gid_index", -1)
    down, no_gid = doctor()["problems"]
    assert "rdma_en2 is down" in down and "ifconfig en3" in no_gid
    env(MLX_HOSTFILE=[str(ports.address()) for _ in range(2)], MLX_RANK=0)
    report = doctor()
    assert not report["problems"] and "rdma_en2: port down" in report["text"]


def test_a_device_or_a_library_that_is_missing_is_named(doctor, env, cluster, monkeypatch):
    env(JACCL_IBV_DEVICES=[[None, "rdma_en9"], ["rdma_en2", None]])
    assert "names rdma_en9" in doctor()["problems"][0]
    monkeypatch.delenv(verbs.EMULATOR)
    env(NUVEC_VERBS_LIBRARY="/absent/librdma")
    assert "cannot be loaded" in doctor()["problems"][0]
