"""MLX's own calls, on a nuvec group."""

import os
import re
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import nuvec.mlx
from nuvec.mlx import requirements
from tests.support.mlx_jobs import ON_NUVEC, ranks, run, script


@pytest.mark.parametrize(("size", "invariant", "encrypt"), [(2, 0, 0), (3, 1, 0), (4, 0, 1)])
def test_collectives_give_the_bits_of_nuvecs_own_calls(tmp_path, size, invariant, encrypt):
    def body(world):
        ours, wrong = nuvec.default_group(), []
        names = "bool_ int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
        for name in [*names.split(), "float64", "complex64"]:
            lengths = [1, 7, 1001, 40_003, 300_007] if "f" in name else [5, 150_001]
            for length in lengths:
                values = np.random.default_rng([world.rank(), length]).uniform(0, 9, (2, length))
                is_complex = name == "complex64"
                x = mx.array(values[0].round() + 1j * values[1] if is_complex else values[0])
                x = x.astype(getattr(mx, name))
                for call in ("all_sum", "all_max", "all_min", "all_gather"):
                    lazy = getattr(mx.distributed, call)(x)
                    mx.async_eval(lazy)  # so the two kinds of call are in flight at once
                    if not mx.array_equal(lazy, nuvec.wait(getattr(ours, call)(x))):
                        wrong.append([call, name, length])
        assert mx.distributed.all_sum(mx.zeros(0)).tolist() == []
        in_place = mx.distributed.all_sum(mx.ones(500_001) * 2)
        is_shared = "shared_memory" in ours.stats()["transports"].values()
        return wrong, in_place.min().item(), in_place.max().item(), is_shared

    results = run(tmp_path, size, body, invariant=invariant, encrypt=encrypt)
    assert results == [[[], 2 * size, 2 * size, not encrypt and rank != 2] for rank in range(size)]


def test_every_backend_is_the_one_group_and_the_graph_stays_lazy(tmp_path):
    def body(world):
        for backend in ("any", "mpi", "ring", "jaccl"):
            assert mx.distributed.init(strict=True, backend=backend) is world
        assert nuvec.mlx.init() is world
        if world.rank() == 0:
            mx.distributed.all_max(mx.ones(3))  # never evaluated, so never made
        return mx.distributed.all_sum(mx.array(world.rank() + 1)).item()

    assert run(tmp_path, 2, body) == [3, 3]


def test_a_factory_that_the_ranks_would_need_is_refused(tmp_path):
    def body(world):
        def init():
            return mx.distributed.init(backend="jaccl", all_gather_factory=lambda *_: 1 / 0)

        assert init() is world
        os.environ.update(JACCL_RANK="1", JACCL_IBV_DEVICES="devices.json")
        os.environ.pop("MLX_HOSTFILE", None)
        try:
            return init() is world
        except nuvec.ConfigError as error:
            return "all_gather_factory" in str(error) and "refused"

    assert run(tmp_path, 1, body) == ["refused"]


def test_split_and_messages_between_any_two_ranks(tmp_path):
    def body(world):
        rank = world.rank()
        mx.eval(mx.distributed.send(mx.full(70_000, rank), (rank + 2) % 4))
        across = mx.distributed.recv((70_000,), mx.int32, (rank + 2) % 4).max().item()
        # MLX frees this group while the call is still queued.
        gathered = mx.distributed.all_gather(
            mx.array([rank]), group=world.split(rank % 2, 9 - rank)
        )
        mx.async_eval(gathered)
        return across, gathered.tolist(), world.split(rank).size()

    assert run(tmp_path, 4, body) == [
        [2, [2, 0], 1],
        [3, [3, 1], 1],
        [0, [2, 0], 1],
        [1, [3, 1], 1],
    ]


def test_a_sender_stops_at_the_window_and_goes_on_as_its_messages_are_received(tmp_path):
    def body(world):
        ours, block = nuvec.default_group(), mx.ones(1 << 20, mx.uint8)
        if world.rank() == 0:
            for count in range(80):
                mx.eval(mx.distributed.send(block, 1))
                if count == 63:
                    nuvec.wait(ours.barrier())
            mx.eval(mx.distributed.send(mx.ones(80 << 20, mx.uint8), 1))
        else:
            nuvec.wait(ours.barrier())
            time.sleep(0.3)
            held = nuvec.api.group.session_of(ours).engine.unexpected_bytes(0)
            assert 64 << 20 <= held < 69 << 20, held
            for _ in range(80):
                mx.eval(mx.distributed.recv_like(block, 0))
            assert mx.distributed.recv((80 << 20,), mx.uint8, 0)[-1].item() == 1
        for _ in range(80):  # Both send first, for more than a window in all.
            mx.eval(mx.distributed.send(block, 1 - world.rank()))
            mx.eval(mx.distributed.recv_like(block, 1 - world.rank()))

    assert run(tmp_path, 2, body) == [None, None]


def test_synchronize_and_bytes_wait_for_calls(tmp_path):
    def body(world):
        totals = []
        for length in (1, 2_000_000):
            total = mx.distributed.all_sum(mx.ones(length, mx.uint8))
            mx.async_eval(total)
            mx.synchronize()
            mx.clear_cache()
            totals.append(bytes(mx.distributed.all_sum(total))[-1])
        return totals

    assert run(tmp_path, 3, body) == [[9, 9]] * 3


def test_a_rank_that_waits_for_its_peer_sleeps(tmp_path):
    def body(world):
        mx.eval(mx.distributed.all_sum(mx.ones(1)))
        time.sleep(2 * world.rank())
        before = time.process_time()
        mx.eval(mx.distributed.all_sum(mx.ones(1)))
        return time.process_time() - before

    assert run(tmp_path, 2, body)[0] < 0.2


def test_calls_that_name_no_group_follow_the_latest_init(tmp_path):
    def body(world):
        from mlx.core.distributed import all_gather

        ours, rank = nuvec.default_group(), mx.array(world.rank())
        half = nuvec.mlx.init(nuvec.wait(ours.split(ours.rank // 2)))
        assert mx.distributed.init() is half
        seen = [all_gather(rank).tolist(), all_gather(rank, group=world).tolist()]
        for group in (nuvec.Group.single(), nuvec.wait(ours.split(0, 9 - ours.rank)), ours):
            last = nuvec.mlx.init(group)
            seen.append(all_gather(rank).tolist())
        assert last is world
        return seen

    assert run(tmp_path, 4, body) == [
        [[rank // 2 * 2, rank // 2 * 2 + 1], [0, 1, 2, 3], rank, [3, 2, 1, 0], [0, 1, 2, 3]]
        for rank in range(4)
    ]


def _growing(_):
    from mlx.core.distributed import all_sum, init  # before nuvec.mlx.init

    ours, one = nuvec.wait(nuvec.init_backend()), mx.ones(1)
    nuvec.mlx.init(nuvec.Group.single())
    alone = all_sum(one).item()
    nuvec.mlx.init(ours)
    return alone, all_sum(one).item(), init().size()


def test_a_group_of_one_can_grow(tmp_path):
    path, arguments = script(tmp_path, _growing)
    path.write_text(path.read_text().replace("mx.distributed.init()", "None"))
    with ranks(tmp_path, 3, [sys.executable, path, arguments]) as started:
        assert [rank.result() for rank in started] == [[1, 3, 3]] * 3


def _too_early(_):
    early = mx.distributed.init(backend="nccl")  # It finds no peers.
    nuvec.mlx.init()
    try:
        return mx.distributed.all_sum(mx.ones(1), group=early).item()
    except nuvec.ConfigError as error:
        return str(error)


def test_a_group_of_one_from_before_init_is_refused(tmp_path):
    path, arguments = script(tmp_path, _too_early)
    path.write_text(path.read_text().replace("mx.distributed.init()", "None"))
    with ranks(tmp_path, 2, [sys.executable, path, arguments]) as started:
        assert ["before anything uses" in str(rank.result()) for rank in started] == [True] * 2


def test_sum_scatter_gives_each_rank_its_part(tmp_path):
    def body(world):
        return mx.distributed.sum_scatter(mx.arange(4).reshape(2, 2) + world.rank()).tolist()

    assert run(tmp_path, 2, body) == [[[1, 3]], [[5, 7]]]


def test_an_array_with_too_many_elements_is_refused_at_the_call(tmp_path):
    def body(world):
        calls, refusals = mx.distributed, []
        for shape in [(1 << 16, 1 << 15), (1 << 16, 1 << 16), (5, 1 << 30)]:
            x, peer = mx.broadcast_to(mx.array(1, mx.uint8), shape), 1 - world.rank()
            for call, *arguments in [
                *((calls.all_sum, x), (calls.all_gather, x), (calls.send, x, peer)),
                *((calls.recv, shape, mx.uint8, peer), (calls.recv_like, x, peer)),
            ]:
                try:
                    call(*arguments)
                except ValueError as error:
                    refusals.append("at most 2,147,483,647 elements" in str(error))
        return refusals, calls.all_sum(mx.array(1)).item()

    assert run(tmp_path, 2, body) == [[[True] * 15, 2]] * 2


def test_a_gather_whose_length_overflows_is_refused_at_the_call(tmp_path):
    def body(world):
        try:
            mx.distributed.all_gather(mx.zeros(1 << 30, mx.uint8))
        except ValueError as error:
            return str(error), mx.distributed.all_gather(mx.zeros((1, 1 << 30), mx.uint8)).shape

    for message, shape in run(tmp_path, 2, body):
        assert "at most 2,147,483,647" in message and shape == [2, 1 << 30]


def test_a_read_that_mlx_refuses_makes_no_call(tmp_path):
    def body(world):
        import contextlib

        unused = mx.distributed.all_sum(mx.ones(2))
        for read in (bool, int, float, mx.array.item) * world.rank():
            with contextlib.suppress(ValueError):
                read(unused)
        return mx.distributed.all_sum(mx.ones(1)).item()

    assert run(tmp_path, 2, body) == [2, 2]


def test_a_compiled_function_follows_the_latest_init(tmp_path):
    def body(world):
        mx.enable_compile()
        total, ours, seen = (
            mx.compile(lambda x: mx.distributed.all_sum(x)),
            nuvec.default_group(),
            [],
        )
        for group in (ours, nuvec.Group.single(), ours):
            nuvec.mlx.init(group)
            seen.append(total(mx.ones(1)).item())
        try:
            mx.eval(total(mx.ones(1 + world.rank())))
        except RuntimeError:
            nuvec.mlx.init()
            return [*seen, total(mx.ones(1)).item()]

    assert run(tmp_path, 2, body) == [[2, 1, 2, 2]] * 2


def test_a_compiled_object_keeps_its_attributes(tmp_path):
    def body(world):
        import inspect

        from mlx import nn

        layer = nn.Identity()
        compiled = mx.compile(layer)
        layer.eval()
        assert not compiled.training and compiled.parameters() == {}
        assert mx.compile(compiled)(mx.array(3)).item() == 3
        return mx.compile(mx.abs)(mx.array(-2)).item(), mx.compile(inspect.isclass).__name__

    assert run(tmp_path, 1, body) == [[2, "isclass"]]


def test_groups_that_the_program_has_dropped_leave_nothing(tmp_path):
    def body(world):
        import gc

        def count(kind):
            gc.collect()
            return sum(type(each).__name__ == kind for each in gc.get_objects())

        inner = world.split(0).split(0)  # It outlives the program's hold on its parent.
        for _ in range(40):
            assert mx.distributed.all_sum(mx.array(1), group=world.split(0)).item() == 2
        assert mx.distributed.all_sum(mx.array(1), group=inner).item() == 2
        ours = nuvec.default_group()
        nuvec.wait(ours.barrier())
        held = nuvec.api.group.session_of(ours).engine.unexpected_bytes(1 - ours.rank)
        splits = len(nuvec.api.internal.splits_of(ours))
        for _ in range(10):
            nuvec.wait(nuvec.default_group().barrier())
            nuvec.wait(nuvec.default_group().aclose())
            nuvec.mlx.init()
            assert mx.distributed.all_sum(mx.array(1)).item() == 2
        return splits, held, count("_Lent")

    for splits, held, lent in run(tmp_path, 2, body):
        assert splits < 8 and held < 5000 and lent < 8


def test_the_example_in_the_docs_runs(tmp_path):
    page = Path(__file__).parents[3] / "docs" / "mlx.md"
    (code,) = re.findall(r"```py\n(.*?)```", page.read_text(), re.S)
    with ranks(tmp_path, 2, [sys.executable, "-c", code]) as started:
        for rank in started:
            assert rank.process.wait(60) == 0 and "['rank 0', 'rank 1']" in rank.output


def _alone(world):
    return world.rank(), world.size(), mx.distributed.all_sum(mx.array(5)).item(), sys.argv[1]


def test_alone_it_is_a_group_of_one(tmp_path):
    command = [*ON_NUVEC, *script(tmp_path, _alone)]
    assert subprocess.check_output(command, text=True) == 'result [0, 1, 5, "[]"]\n'
    assert run(tmp_path, 1, _alone) == [[0, 1, 5, "[]"]]


_NO_OPENSSL = "import _ssl, nuvec.net.native_tls as t; del _ssl.__file__; t._INSTALLED.clear()"


@pytest.mark.parametrize(
    ("before", "variables", "words"),
    [
        ("", {"engine": "stream"}, "because it was asked for"),
        (_NO_OPENSSL, {"encrypt": 1}, "MLX's calls cannot encrypt here"),
        ("mx.__version__ = '0.32.1'", {}, "MLX 0.32.1 is too old"),
        ("sys.modules['nuvec._mlx'] = None", {}, "native parts, which are not built"),
        ("sys.modules['mlx.core'] = None", {}, "MLX cannot be imported"),
        ("mx.int8, mx.uint8 = mx.uint8, mx.int8", {}, "its dtypes are numbered differently"),
        ("del mx.save_gguf", {}, "one of its functions cannot be watched"),
    ],
)
def test_where_it_cannot_work_it_says_so_before_the_program(tmp_path, before, variables, words):
    launch = "runpy.run_module('nuvec.mlx', run_name='__main__')"
    code = f"import runpy, sys, mlx.core as mx\n{before}\n{launch}"
    with ranks(tmp_path, 2, [sys.executable, "-c", code, "-m", "this"], **variables) as started:
        for rank in started:
            assert rank.process.wait(60) == 1
            assert rank.output.startswith("nuvec.mlx: ConfigError: ") and words in rank.output
            assert "Zen" not in rank.output


def test_a_newer_mlx_is_refused_only_if_its_declarations_differ(tmp_path):
    def newer(folder):
        module = types.ModuleType("mlx.core")
        vars(module).update(vars(mx), __version__="0.99.0")
        module.__file__ = str(folder / installed.name)
        return module

    installed = Path(mx.__file__)
    requirements.check_mlx(newer(installed.parent))
    with pytest.raises(nuvec.ConfigError, match="is not installed"):
        requirements.check_mlx(newer(tmp_path))
    shutil.copytree(installed.parent / "include/mlx", tmp_path / "include/mlx")
    header = tmp_path / "include/mlx/distributed/distributed_impl.h"
    header.write_text(header.read_text().replace("int dst,", "int dst, int tag,"))
    with pytest.raises(nuvec.ConfigError, match=r"0\.99\.0: its distributed/\S+ has changed"):
        requirements.check_mlx(newer(tmp_path))


def test_mlx_is_not_imported_until_it_is_used():
    code = "import sys, nuvec.mlx; assert 'mlx' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
