"""The checks of PyTorch and MLX. Each rank's input is still being computed when it is passed."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

import nuvec
from nuvec.cli.doctor.self_test.operations import expect, inputs
from nuvec.cli.doctor.self_test.verdicts import DoesNotApplyError, require

_CASES = [(5, "int32"), (3001, "bfloat16"), (3001, "float16"), (5_000_003, "float32")]
_FLOAT = np.dtype("float32")


def check_torch(folder: Path, device: str) -> str:
    torch = _imported("torch")
    if not getattr(torch, device).is_available():
        raise DoesNotApplyError(f"PyTorch {torch.__version__} finds no {device.upper()} device")
    options, dist = nuvec.Options(pieces=True), torch.distributed  # The other calls copy whole.
    group = nuvec.wait(nuvec.init_backend(strict=True, options=options))
    importlib.import_module("nuvec_torch").register()
    store = dist.FileStore(str(folder / "store"), group.size)  # A TCP store would be open to all.
    dist.init_process_group("nuvec", store=store, rank=group.rank, world_size=group.size)

    def own(count: int, dtype: str) -> Any:
        whole = torch.from_numpy(inputs(group.size, count, _FLOAT)[group.rank])
        return (whole.to(device) * 2 / 2).to(getattr(torch, dtype))

    def confirm(call: str, got: Any, wanted: Any) -> None:
        require(got.device.type == device, f"{call} has left its result on {got.device}")
        expect(f"{call} on {device}", (got.float() + 1).cpu().numpy(), wanted + 1)

    for count, dtype in _CASES:
        every = inputs(group.size, count, _FLOAT)
        total = every.sum(axis=0)
        confirm("all_sum", nuvec.wait(group.all_sum(own(count, dtype))), total)
        nuvec.wait(group.all_sum(x := own(count, dtype), out=x))
        confirm("all_sum in place", x, total)
        tree = nuvec.wait(group.all_sum({"strided": own(count, dtype)[::2]}))
        confirm("all_sum of a tree", tree["strided"], total[::2])
        dist.all_reduce(x := own(count, dtype))
        confirm("the backend's all_reduce", x, total)
        dist.broadcast(x := own(count, dtype), src=1, async_op=True).wait()
        confirm("the backend's broadcast", x, every[1])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    model(own(8, "float32")).sum().backward()
    confirm("DDP", model.module.weight.grad[0], inputs(group.size, 8, _FLOAT).mean(axis=0))
    dist.destroy_process_group()
    return f"nuvec's calls, the backend and DDP are right on {device}"


def check_mlx(_: Path, on_metal: bool) -> str:
    mx = _imported("mlx.core")
    if on_metal and not mx.metal.is_available():
        raise DoesNotApplyError(f"MLX {mx.__version__} finds no Metal device")
    mx.set_default_device(mx.gpu if on_metal else mx.cpu)
    group = nuvec.wait(nuvec.init_backend(strict=True))
    importlib.import_module("nuvec.mlx").init(group)

    def own(count: int, dtype: str) -> Any:
        whole = mx.array(inputs(group.size, count, _FLOAT)[group.rank])
        return (whole * 2 / 2).astype(getattr(mx, dtype))

    def confirm(call: str, got: Any, wanted: Any) -> None:
        expect(call, np.array(got.astype(mx.float32) + 1), wanted + 1)

    for count, dtype in _CASES:
        every = inputs(group.size, count, _FLOAT)
        total = every.sum(axis=0)
        confirm("all_sum", nuvec.wait(group.all_sum(own(count, dtype))), total)
        confirm("MLX's all_gather", mx.distributed.all_gather(own(count, dtype)), every.ravel())
        x = own(count, dtype)
        for _layer in range(4):  # As in a model, the device and the network take turns.
            x = mx.distributed.all_sum(x) / group.size
        confirm("MLX's all_sum", x * group.size, total)
    if on_metal:
        limit = mx.device_info().get("max_recommended_working_set_size")
        require(limit, "MLX gives no limit on Metal's memory, which placing a model needs")
    return f"nuvec's calls and mx.distributed are right on {'Metal' if on_metal else 'the CPU'}"


def _imported(name: str) -> Any:
    """One that is installed, but fails to load, is a failure."""
    if importlib.util.find_spec(package := name.partition(".")[0]) is None:
        raise DoesNotApplyError(f"{package} is not installed")
    return importlib.import_module(name)
