"""The `ProcessGroup` that torch calls, from Python and from C++."""

import atexit
import inspect
import math
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import nuvec
from nuvec.api.internal import allow_overlap, ctrl_c, hurry_closing
from nuvec.torch import collectives, work
from nuvec.torch.errors import left_out, translated
from nuvec.torch.forming import Formed, form
from nuvec.torch.progress import Progress, join_all
from nuvec.torch.tensors import Tensor
from nuvec.torch.work import Finished, Part, Work

Tensors: TypeAlias = Sequence[Tensor]

_UNSET = c10d.AllreduceOptions().timeout
_open: dict["ProcessGroup", None] = {}  # oldest first; for exiting


def create(request: Any) -> "ProcessGroup":
    """`request` is torch's `_DistributedBackendOptions`."""
    try:
        return ProcessGroup(request.store, form(request), request.timeout)
    except nuvec.NuvecError as error:
        raise translated(error) from error


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """Its methods have torch's names and arguments."""

    def __init__(self, store: Any, formed: Formed, timeout: timedelta) -> None:
        super().__init__(formed.group.rank, formed.group.size)
        self._store, self._formed, self._group = store, formed, formed.group
        self._timeout = timeout.total_seconds()
        self._progress = Progress()
        self._name = self._description = ""
        # This names the device, by which torch decides where to put objects and checkpoints.
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, None)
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
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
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
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Finished:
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

    # The names that earlier versions of torch call
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point to point

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Finished:
        part = collectives.send(self._group, _only(tensors), dstRank, tag, self._timeout)
        return self._in_flight("send", [part], tensors)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Finished:
        part = collectives.recv(self._group, _only(tensors), srcRank, tag)
        return self._in_flight("receive", [part], tensors, self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Finished:
        return self.recv(tensors, None, tag)

    # Settings. torch keeps these in a C++ backend, which a group in Python does not have.

    def getBackendName(self) -> str:
        return "nuvec"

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

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    # What is left out

    def monitored_barrier(self, *args: object, **kwargs: object) -> NoReturn:
        raise left_out("monitored_barrier. Its barrier names the ranks that did not come in time")

    def split_group(self, *args: object, **kwargs: object) -> NoReturn:
        raise left_out("split_group. Use new_group")

    def merge_remote_group(self, *args: object, **kwargs: object) -> NoReturn:
        raise left_out("merge_remote_group")

    def _start_coalescing(self, device: object) -> NoReturn:
        raise left_out("_coalescing_manager with a device. Leave the device out")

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
        self._store = None  # Rank 0's may be a server, whose port the next group needs.
        owned = self._formed.owned
        if hurry and self._formed.owns_links:
            hurry_closing(owned)
        nuvec.wait(owned.aclose())
        self._progress.close(self._formed.options.timeout)

    def _seconds(self, opts: Any) -> float:
        timeout = opts.timeout
        return self._timeout if timeout == _UNSET else timeout.total_seconds()

    def _work(self, parts: list[Part], outputs: Tensors, opts: Any) -> Finished:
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


for _name, _method in list(vars(ProcessGroup).items()):
    if _name in ("send", "recv", "recv_anysource"):
        setattr(ProcessGroup, _name, ctrl_c.protected(_method, Work.interrupt))
    elif inspect.isfunction(_method) and "opts" in inspect.signature(_method).parameters:
        setattr(ProcessGroup, _name, ctrl_c.protected(_method))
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
