"""What torch is given for a new group: a whole `ProcessGroup`, or a `Backend` for some devices.

torch's own `ProcessGroup` reaches a backend through c10d's operators. Those have no MPS kernels,
and on 2.14 their `Work` loses every method but `wait` and `get_future`. So a group that is nuvec's
alone is a Python `ProcessGroup`, whose methods are the backend's.
"""

import inspect
import warnings
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import nuvec
from nuvec.torch.backend import CALLS, IS_REAL, Backend
from nuvec.torch.errors import left_out, translated
from nuvec.torch.forming import form

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def create(request: Any) -> Any:
    """`request` is torch's `_DistributedBackendOptions`."""
    named = _backends_by_device()
    others = {f"{device}:{name}" for device, name in named.items() if name != "nuvec"}
    if others and IS_REAL and named.get("mps") != "nuvec":
        group = request.process_group  # torch asks once for each of nuvec's devices.
        made = [group._get_backend(device) for device in group._device_types]
        made = [getattr(each, "wrapped_pg", each) for each in made]  # in debug mode
        found = next((each for each in made if isinstance(each, Backend)), None)
        return found or _form(request, carries_cuda=named.get("cuda") == "nuvec")
    if others:
        reason = "c10d cannot hand it MPS tensors" if IS_REAL else "that needs PyTorch 2.14"
        warnings.warn(
            f"nuvec takes the place of {', '.join(sorted(others))} too. It cannot share this "
            f"group, since {reason}. Make a second group for the other backend.",
            stacklevel=2,
        )
    return ProcessGroup(request, _form(request))


def _backends_by_device() -> dict[str, str]:
    """As in "cpu:nuvec,cuda:nccl", read from the frame of torch's that is making the group.

    torch keeps it nowhere else until the group is made. The request for the first device of
    "cuda:nuvec,cpu:gloo" is just like that for "nuvec", and so is its half-made group.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return dict(frame.f_locals["backend_config"].device_backend_map) if frame else {}


def _form(request: Any, carries_cuda: bool = True) -> Backend:
    try:
        return Backend(form(request, carries_cuda), request.timeout)
    except nuvec.NuvecError as error:
        raise translated(error) from error


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, request: Any, backend: Backend) -> None:
        super().__init__(request.group_rank, request.group_size)
        self._store, self._backend = request.store, backend
        self._name = self._description = ""
        for name in (*CALLS, "monitored_barrier", "getBackendName", "set_timeout"):
            setattr(self, name, getattr(backend, name))
        # By the devices, torch also decides where to put objects and checkpoints.
        for device in dist.Backend.backend_capability["nuvec"]:
            self._register_backend(torch.device(device), _CUSTOM, backend if IS_REAL else None)
        if IS_REAL:
            self._set_default_backend(_CUSTOM)

    def _get_backend(self, device: object) -> Backend:
        return self._backend

    # torch keeps these in a C++ backend, which there is not before 2.14.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    # What is left out

    def split_group(self, *args: object, **kwargs: object) -> NoReturn:
        raise left_out("split_group. Use new_group")

    def merge_remote_group(self, *args: object, **kwargs: object) -> NoReturn:
        raise left_out("merge_remote_group")

    def _start_coalescing(self, device: object) -> NoReturn:
        raise left_out("_coalescing_manager with a device. Leave the device out")

    # The end

    def shutdown(self) -> None:
        self._store = None  # Rank 0's may be a server, whose port the next group needs.
        self._backend.shutdown()

    def abort(self) -> None:
        self._store = None
        self._backend.abort()
