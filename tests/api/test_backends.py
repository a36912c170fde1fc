"""The rules of init_backend, and the default group. The peer is formed with init_with."""

import asyncio
import inspect
import json

import numpy as np
import pytest

import nuvec
from nuvec import Backend, ConfigError, GroupClosedError, Options, PeerLostError
from nuvec.api import backends
from nuvec.engines import native, verbs
from tests.support.forming import KEY, options
from tests.support.variables import Variables


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "_cache", backends.Cache())
    return Variables(monkeypatch, tmp_path)


class Job:
    """This process is rank 0 by its variables."""

    def __init__(self, hosts):
        self.hosts, self.groups = hosts, []

    async def peer(self):
        self.groups.append(await nuvec.init_with(self.hosts, 1, options()))
        return self.groups[-1]

    async def form(self, **arguments):
        group, peer = await asyncio.gather(nuvec.init_backend(**arguments), self.peer())
        return group, peer


@pytest.fixture
async def job(variables, ports):
    job = Job([[str(address) for address in host] for host in ports.hosts(2)])
    variables(MLX_HOSTFILE=job.hosts, MLX_RANK=0, NUVEC_DISTRIBUTED_KEY=KEY)
    yield job
    for group in (*job.groups, *backends.cache().groups.values()):
        await group.aclose()


async def test_an_unknown_backend_is_quoted_beside_the_three():
    with pytest.raises(ConfigError, match=r"'mpi'.*'any'.*'ring'.*'jaccl'"):
        await nuvec.init_backend(backend="mpi")
    with pytest.raises(ConfigError):
        nuvec.is_available("mpi")
    with pytest.raises(TypeError, match="backend='ring'"):
        await nuvec.init_backend("ring")
    assert nuvec.is_available() and nuvec.is_available(Backend.RING)


async def test_a_formed_group_is_cached_under_both_names_and_is_the_default(job):
    group, peer = await job.form(options=Options(timeout=60))
    assert (group.backend, group.engine, group.size) == (Backend.RING, "native", 2)
    assert await nuvec.init_backend(backend="ring") is group
    assert await nuvec.init_backend(True, Backend.ANY, options=Options(key=KEY, timeout=1)) is group
    assert nuvec.default_group() is group
    assert await asyncio.gather(nuvec.all_sum(np.ones(1)), peer.all_sum(np.ones(1))) == [2, 2]


@pytest.mark.parametrize(
    "other",
    [
        {"key": "another key"},
        {"key": None},
        {"encrypt": True},
        {"wire": "mlx"},
        {"engine": "stream"},
        {"shared_memory": False},
    ],
)
async def test_options_that_the_cached_group_does_not_fit_are_refused(job, other):
    await job.form()
    with pytest.raises(ConfigError, match=f"another {next(iter(other))}") as caught:
        await nuvec.init_backend(options=Options(**other))
    assert KEY not in str(caught.value)


async def test_a_group_whose_peer_left_is_formed_anew_from_the_deleted_file(job, variables):
    old, peer = await job.form()
    variables.file("MLX_HOSTFILE").unlink()
    await peer.aclose()
    await old.wait_failed()

    forming = asyncio.create_task(nuvec.init_backend())
    await asyncio.sleep(0)
    assert nuvec.default_group().size == 1
    with pytest.raises(PeerLostError) as caught:
        await nuvec.all_sum(np.ones(1))
    assert caught.value.rank == 1

    peer = await job.peer()
    assert await forming is nuvec.default_group() is not old
    assert await asyncio.gather(nuvec.all_sum(np.ones(1)), peer.all_sum(np.ones(1))) == [2, 2]


async def test_a_closed_group_leaves_the_cache(job, monkeypatch):
    group, _ = await job.form()
    await group.aclose()
    monkeypatch.delenv("MLX_HOSTFILE")
    monkeypatch.delenv("MLX_RANK")
    assert (await nuvec.init_backend()).size == 1
    with pytest.raises(GroupClosedError):
        await nuvec.barrier()
    nuvec.set_default_group(nuvec.Group.single())
    await nuvec.barrier()


async def test_a_partial_sum_never_passes_for_the_whole(job):
    with pytest.raises(ConfigError, match="init_backend"):
        await nuvec.all_sum(np.ones(1))
    assert await nuvec.all_sum(np.ones(1), group=nuvec.Group.single()) == 1


async def test_a_broken_environment_is_an_error_even_when_not_strict(variables):
    variables(MLX_HOSTFILE="/no/such/file.json", MLX_RANK=0)
    with pytest.raises(ConfigError, match=r"/no/such/file\.json"):
        await nuvec.init_backend()


async def test_with_no_environment_the_group_is_single_and_not_cached(variables):
    assert await nuvec.init_backend() is not await nuvec.init_backend()
    assert await nuvec.all_sum(np.ones(1)) == 1
    with pytest.raises(ConfigError, match=r"MLX_HOSTFILE and MLX_RANK.*JACCL_COORDINATOR"):
        await nuvec.init_backend(strict=True)
    variables(MLX_RANK=0)
    with pytest.warns(RuntimeWarning, match="group of one"):
        assert (await nuvec.init_backend()).size == 1


async def test_the_empty_hostfile_of_one_rank_forms_a_cached_group(variables):
    variables(MLX_HOSTFILE=[], MLX_RANK=0)
    variables.file("MLX_HOSTFILE").write_text("\n")
    group = await nuvec.init_backend(strict=True)
    assert (group.size, group.backend) == (1, "ring") and await nuvec.init_backend() is group


async def test_without_the_native_part_only_what_needs_it_is_refused(job, monkeypatch):
    monkeypatch.setattr(native, "_IMPORT_ERROR", "no module")
    monkeypatch.setattr(verbs, "IS_BUILT", False)
    assert not nuvec.is_available("jaccl")
    for arguments in ({"backend": "jaccl"}, {"options": Options(engine="native")}):
        with pytest.raises(ConfigError, match="compiler"):
            await nuvec.init_backend(**arguments)
    assert (await job.form())[0].engine == "stream"


async def test_tasks_share_one_forming_that_survives_a_cancel(job):
    tasks = [
        asyncio.create_task(nuvec.init_backend(backend=name)) for name in ("any", "ring", "any")
    ]
    await asyncio.sleep(0)
    tasks[0].cancel()
    await job.peer()
    assert await tasks[1] is await tasks[2] and tasks[0].cancelled()


async def test_a_cancelled_forming_frees_its_ports_for_the_next(job):
    for delay in (0, 0.001, 0.02):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(nuvec.init_backend(), delay)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(nuvec.init_with(job.hosts, 0, options()), delay)
    assert (await job.form())[0].health()


async def test_a_rank_that_never_starts_is_named_with_its_address(job):
    with pytest.raises(nuvec.GroupTimeoutError, match=job.hosts[1][0]) as caught:
        await nuvec.init_backend(options=Options(timeout=0.2))
    assert caught.value.ranks == (1,)


async def test_init_with_is_neither_cached_nor_the_default(job):
    group, _ = await asyncio.gather(
        nuvec.init_with(nuvec.hostfile.parse(json.dumps(job.hosts)), 0, options()), job.peer()
    )
    async with group:
        assert nuvec.default_group().size == 1 and not backends.cache().groups


def test_every_call_of_a_group_exists_at_module_level():
    methods = inspect.getmembers(nuvec.Group, inspect.isfunction)
    calls = {name: inspect.signature(m).parameters for name, m in methods if name[0] != "_"}
    calls = {name: parameters for name, parameters in calls.items() if "timeout" in parameters}
    assert len(calls) >= 18
    for name, parameters in calls.items():
        ours = inspect.signature(getattr(nuvec, name)).parameters
        assert [(p.name, p.default, p.kind) for p in ours.values() if p.name != "group"] == [
            (p.name, p.default, p.kind) for p in parameters.values() if p.name != "self"
        ]


async def test_module_level_calls_pass_their_arguments_on(job):
    _, peer = await job.form()
    await nuvec.send(np.arange(3), 1, tag="t")
    await peer.send(await peer.recv_array(0, tag="t") * 2, 0)
    assert (await nuvec.recv((3,), np.int64, 1)).tolist() == [0, 2, 4]
    assert await asyncio.gather(nuvec.broadcast_object(None, 1), peer.broadcast_object(7, 1)) == [
        7,
        7,
    ]
    with pytest.raises(TypeError, match="Group"):
        nuvec.barrier(group="ring")


async def test_two_machines_in_one_pair_of_brackets_are_no_silent_group_of_one(variables):
    hosts = [["127.0.0.1:32323", "203.0.113.2:32323"]]  # a group of one dials nothing
    variables(MLX_HOSTFILE=hosts, MLX_RANK=0)
    for form in (lambda: nuvec.init_with(hosts, 0), lambda: nuvec.init_backend(strict=True)):
        with pytest.warns(RuntimeWarning, match=r"one rank's addresses.*\(203.0.113.2:32323\)"):
            await (await form()).aclose()
    await (await nuvec.init_with([["127.0.0.1:32323", "[::1]:32323"]], 0)).aclose()
