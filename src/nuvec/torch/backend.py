"""The methods that torch calls, from Python and from C++, on every version."""

import atexit
import inspect
import math
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import nuvec
from nuvec.api.internal import allow_overlap, ctrl_c, hurry_closing
from nuvec.torch import collectives, tools, work
from nuvec.torch.errors import left_out
from nuvec.torch.forming import Formed
from nuvec.torch.progress import Progress, join_all
from nuvec.torch.tensors import Tensor
from nuvec.torch.work import Finished, Part, Work

Tensors: TypeAlias = Sequence[Tensor]

# Before 2.14, C++ cannot call a `Backend` that is written in Python.
IS_REAL: bool = torch.__version__ >= (2, 14)

_UNSET = c10d.AllreduceOptions().timeout
_open: dict["Backend", None] = {}  # oldest first; for exiting


class _PythonBackend:
    """What torch's Python code asks of a backend before 2.14."""

    def __init__(self, rank: int, size: int) -> None:
        pass

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`_set_pg_timeout` passes over any backend but gloo and NCCL. Nothing else asks."""
        return getattr(dist, "ProcessGroupGloo", type(self))


class Backend(c10d.Backend if IS_REAL else _PythonBackend):  # type: ignore[misc]
    """Its methods have torch's names and arguments."""

    # torch's own properties recurse without end in a subclass.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = supports_reconfigure = supports_window = supports_abort_hooks = False

    def __init__(self, formed: Formed, timeout: timedelta) -> None:
        super().__init__(formed.group.rank, formed.group.size)
        self._formed, self._group = formed, formed.group
        self._timeout = timeout.total_seconds()
        self._progress = Progress()
        self._collectives = 0
        allow_overlap(self._group)
        _open[self] = None

    # Reductions

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        if type(opts) is not c10d.AllreduceOptions:
            opts = _options(c10d.AllreduceOptions, opts, "reduceOp")
        tensor = _only(tensors)
        part = collectives.all_reduce(self._group, tensor, opts.reduceOp, self._seconds(opts))
        return self._work([part], [tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts = _options(c10d.AllreduceCoalescedOptions, opts)
        seconds = self._seconds(opts)
        part = collectives.all_reduce_coalesced(self._group, tensors, opts.reduceOp, seconds)
        return self._work([part], tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, tensor = _options(c10d.ReduceOptions, opts, "rootRank"), _only(tensors)
        seconds = self._seconds(opts)
        part = collectives.reduce(self._group, tensor, opts.reduceOp, opts.rootRank, seconds)
        return self._work([part], [tensor], opts)

    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = None
    ) -> Finished:
        opts = _options(c10d.ReduceScatterOptions, opts, "reduceOp")
        output, inputs = _only(output_tensors), _only_list(input_tensors)
        seconds = self._seconds(opts)
        part = collectives.reduce_scatter(self._group, output, inputs, opts.reduceOp, seconds)
        return self._work([part], [output], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self._reduce_scatter_each([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self._reduce_scatter_each(outputs, inputs, opts)

    def _reduce_scatter_each(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Finished:
        opts = _options(c10d.ReduceScatterOptions, opts)
        op, seconds = opts.reduceOp, self._seconds(opts)
        parts = collectives.reduce_scatter_single(self._group, outputs, inputs, op, seconds)
        return self._work(parts, outputs, opts)

    # Collectives that only move data

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, tensor = _options(c10d.BroadcastOptions, opts, "rootRank"), _only(tensors)
        part = collectives.broadcast(self._group, tensor, opts.rootRank, self._seconds(opts))
        return self._work([part], [tensor], opts)

    def allgather(
        self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> Finished:
        opts = _options(c10d.AllgatherOptions, opts)
        outputs, tensor = _only_list(output_tensors), _only(input_tensors)
        part = collectives.all_gather(self._group, outputs, tensor, self._seconds(opts))
        return self._work([part], outputs, opts)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None
    ) -> Finished:
        opts = _options(c10d.AllgatherOptions, opts)
        seconds = self._seconds(opts)
        part = collectives.all_gather_coalesced(self._group, output_lists, input_list, seconds)
        return self._work([part], [tensor for each in output_lists for tensor in each], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self._all_gather_each([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
        return self._all_gather_each(outputs, inputs, opts)

    def _all_gather_each(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Finished:
        opts = _options(c10d.AllgatherOptions, opts)
        parts = collectives.all_gather_single(self._group, outputs, inputs, self._seconds(opts))
        return self._work(parts, outputs, opts)

    def gather(
        self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> Finished:
        opts = _options(c10d.GatherOptions, opts, "rootRank")
        outputs, tensor = _only_list(output_tensors), _only(input_tensors)
        part = collectives.gather(self._group, outputs, tensor, opts.rootRank, self._seconds(opts))
        return self._work([part], outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        opts = _options(c10d.GatherOptions, opts, "rootRank")
        root, seconds = opts.rootRank, self._seconds(opts)
        part = collectives.gather_single(self._group, output, input, root, seconds)
        return self._work([part], [output], opts)

    def scatter(
        self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = None
    ) -> Finished:
        opts = _options(c10d.ScatterOptions, opts, "rootRank")
        output, inputs = _only(output_tensors), _only_list(input_tensors)
        part = collectives.scatter(self._group, output, inputs, opts.rootRank, self._seconds(opts))
        return self._work([part], [output], opts)

    def alltoall(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> Finished:
        opts = _options(c10d.AllToAllOptions, opts)
        seconds = self._seconds(opts)
        part = collectives.all_to_all(self._group, output_tensors, input_tensors, seconds)
        return self._work([part], output_tensors, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Finished:
        opts = _options(c10d.AllToAllOptions, opts)
        part = collectives.all_to_all_single(
            self._group, output, input, output_split_sizes, input_split_sizes, self._seconds(opts)
        )
        return self._work([part], [output], opts)

    def barrier(self, opts: Any = None) -> Finished:
        """As under gloo, it also waits for the collectives that were started before it."""
        opts, earlier = _options(c10d.BarrierOptions, opts), self._progress.in_flight("collective")
        call = self._group.barrier(timeout=self._seconds(opts))
        return self._work([(call, lambda _: join_all(earlier, math.inf))], [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late. C++ gives options, not a timeout."""
        self.barrier(timeout).wait()

    # Point to point

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Finished:
        part = collectives.send(self._group, _only(tensors), dstRank, tag, self._timeout)
        return self._in_flight("send", [part], tensors)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Finished:
        return self._receive(tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Finished:
        return self._receive(tensors, None, tag)

    def _receive(self, tensors: Tensors, src: int | None, tag: int) -> Finished:
        part = collectives.recv(self._group, _only(tensors), src, tag)
        return self._in_flight("receive", [part], tensors, self._timeout)

    # Settings

    def getBackendName(self) -> str:
        return "nuvec"

    def _get_sequence_number_for_group(self) -> int:
        """`TORCH_DISTRIBUTED_DEBUG=DETAIL` compares it among the ranks of a shared group."""
        return self._collectives

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    # The end

    def shutdown(self) -> None:
        """Collectives and sends in flight get as long to end as a peer may be silent."""
        try:
            join_all(self._progress.in_flight("collective", "send"), self._formed.options.timeout)
        finally:
            self._close(hurry=bool(self._progress.in_flight("collective", "send")))

    def abort(self) -> None:
        self._close(hurry=True)

    @ctrl_c.protected
    def _close(self, hurry: bool) -> None:
        _open.pop(self, None)
        owned = self._formed.owned
        if hurry and self._formed.owns_links:
            hurry_closing(owned)
        nuvec.wait(owned.aclose())
        self._progress.close(self._formed.options.timeout)

    def _seconds(self, opts: Any) -> float:
        timeout = opts.timeout
        return self._timeout if timeout == _UNSET else timeout.total_seconds()

    def _work(self, parts: list[Part], outputs: Tensors, opts: Any) -> Finished:
        self._collectives += 1
        if opts.asyncOp and parts:
            return self._in_flight("collective", parts, outputs)
        work.run(parts)
        return Finished(list(outputs))

    def _in_flight(
        self, kind: str, parts: list[Part], outputs: Tensors, patience: float = math.inf
    ) -> Finished:
        started = self._progress.add(kind, parts, list(outputs), patience)
        ctrl_c.undo_with(Work.interrupt, started)
        if c10d._allow_inflight_collective_as_graph_input():
            for tensor in outputs:  # A compiled graph waits by the tensor, and has no handle.
                c10d._register_work(tensor, started)
        return started


# Each call, and its name in a profile, which is the one that gloo and NCCL give it.
CALLS = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "reduce": "reduce",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter",
    "broadcast": "broadcast",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "all_gather_single": "all_gather",
    "all_gather_single_coalesced": "all_gather",
    "gather": "gather",
    "gather_single": "gather",
    "scatter": "scatter",
    "alltoall": "all_to_all",
    "all_to_all_single": "all_to_all",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv",
    "recv_anysource": "recv",
}
for _old, _name in {  # the names that earlier versions of torch call
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}.items():
    CALLS[_old] = CALLS[_name]
    setattr(Backend, _old, getattr(Backend, _name))
for _name, _label in CALLS.items():
    _give_up = Work.interrupt if _label in ("send", "recv") else None
    _method = tools.observed(getattr(Backend, _name), _name, f"nuvec:{_label}")
    setattr(Backend, _name, tools.uncompiled(ctrl_c.protected(_method, _give_up)))
for _method in (Finished.get_future, Work.wait, Work.is_completed, Work.get_future, Work.result):
    tools.uncompiled(_method)
# These start a call and then wait for it, and their caller has no handle to end it by.
ctrl_c.leads_in(inspect.unwrap(dist.send))
ctrl_c.leads_in(inspect.unwrap(dist.recv))


def _options(kind: type, given: object, field: str = "") -> Any:
    """The short forms, as in `group.broadcast(tensor, 0)`, pass one field in place of options."""
    if isinstance(given, kind):
        return given
    options = kind()
    if isinstance(given, timedelta):
        options.timeout = given
    elif given is not None:
        if not field:
            raise TypeError(f"expected {kind.__name__}, not {type(given).__name__}")
        setattr(options, field, given)
    return options


def _only(tensors: Any) -> Tensor:
    if type(tensors) is not list and isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise left_out(f"{len(tensors)} tensors per rank in one call, only one")
    return tensors[0]


def _only_list(lists: Any) -> Any:
    """The list in a list of one, or of none on a rank that has no use for it."""
    return lists if not lists or isinstance(lists[0], torch.Tensor) else _only(lists)


def _close_all() -> None:
    """A thread that ran torch's code while the interpreter ends would abort the process."""
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for group in reversed(list(_open)):
        (group.abort if has_failed else group.shutdown)()


atexit.register(_close_all)  # after nuvec's own, so it runs first
os.register_at_fork(after_in_child=_open.clear)
