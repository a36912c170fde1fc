"""Shows the calls to torch's profiler and dispatch modes, and hides them from its compiler."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.autograd import profiler
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from nuvec.torch.errors import left_out

F = TypeVar("F", bound=Callable[..., Any])

_count_modes = torch._C._len_torch_dispatch_stack
_mode, _KEYS = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey
_is_profiling = torch._C._autograd._profiler_enabled


def uncompiled(function: F) -> F:
    """As `torch.compiler.disable`, which would take seconds to import Dynamo in every program."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function.__dict__["_torchdynamo_disable"] = True
    return function


def observed(method: Callable[..., Any], name: str, label: str) -> Callable[..., Any]:
    """`name` is torch's for this method of a group, and `label` is shown in a profile."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _count_modes():
            if work := _show_to_modes(name, args[0]._group, args[1:], kwargs):
                return work
            with _disable_current_modes():
                return call(*args, **kwargs)
        if not _is_profiling():
            return method(*args, **kwargs)
        with profiler.record_function(label) as span:
            work = method(*args, **kwargs)
            if not work.is_completed():
                span._call_end_callbacks_on_future(work.get_future())
        return work

    return call


def _show_to_modes(name: str, group: Any, args: Any, kwargs: Any) -> Any:
    """A mode such as `CommDebugMode` sees only c10d's operators, which a Python group passes by.

    So the operator is run first, with empty tensors, on a group that sends nothing. Under
    `FakeTensorMode` that is the whole call, and this gives its work.
    """
    if _mode(_KEYS.PROXY):  # Its graph would keep the group that sends nothing.
        raise left_out("make_fx over torch.distributed's calls. Use the functional collectives")
    if not (is_fake := _mode(_KEYS.FAKE)):
        with _disable_current_modes():
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda x: torch.empty(x.shape, dtype=x.dtype, device="cpu"),
                (args, kwargs),
            )
    silent, kind = dist.ProcessGroup(group.rank, group.size), dist.ProcessGroup.BackendType.CUSTOM
    backend = FakeProcessGroup._create_internal(group.rank, group.size, FakeProcessGroup.Options())
    silent._register_backend(torch.device("cpu"), kind, backend)
    work = getattr(silent, name)(*args, **kwargs)
    return work if is_fake else None
