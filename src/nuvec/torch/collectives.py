"""Each of torch's calls as nuvec's: checked, started, and with a way to store the result.

A wrong argument raises before anything is sent, with the type of error that gloo gives it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

import nuvec
from nuvec.arrays import dtypes
from nuvec.arrays.dtypes import DType, NDArray
from nuvec.torch.errors import left_out
from nuvec.torch.tensors import Tensor, dtype_for, flat_on_device, read, read_each, writable
from nuvec.torch.work import Part

_NAMES = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_KINDS = dist.ReduceOp.RedOpType.__members__


class Output:
    """A tensor that is filled from an array of nuvec's, once that has arrived."""

    def __init__(self, tensor: Tensor, keep: bool = False, among: int = 1) -> None:
        self.array, self._write_back = writable(tensor, keep, among)

    def fill(self, values: NDArray) -> None:
        self.array[: len(values)] = values
        if self._write_back:
            self._write_back(None)


def _outputs(tensors: Sequence[Tensor], keep: bool = False) -> list[Output]:
    return [Output(tensor, keep, len(tensors)) for tensor in tensors]


# Reductions


def all_reduce(group: nuvec.Group, tensor: Tensor, op: Any, timeout: float) -> Part:
    # DDP's call must not wait for the device, which is still working out other gradients.
    if (flat := flat_on_device(tensor)) is not None:
        name: Any = _name_of(op.op.value, dtype_for(flat))
        if name in dtypes.REDUCTIONS:
            return group.all_reduce(flat, name, flat, timeout=timeout), None
    array, write_back = writable(tensor, True)
    name, then = _reduction(group, op, array, write_back)
    return group.all_reduce(array, name, array, timeout=timeout), then


def all_reduce_coalesced(
    group: nuvec.Group, tensors: Sequence[Tensor], op: Any, timeout: float
) -> Part:
    if len(tensors) == 1:
        return all_reduce(group, tensors[0], op, timeout)
    _require(bool(tensors), "all_reduce_coalesced needs at least one tensor")
    outputs = _outputs(tensors, keep=True)
    joined = np.concatenate(_of_one_dtype([output.array for output in outputs]))
    name, then = _reduction(group, op, joined, partial(_cut, outputs))
    return group.all_reduce(joined, name, joined, timeout=timeout), then


def reduce(group: nuvec.Group, tensor: Tensor, op: Any, root: int, timeout: float) -> Part:
    array, write_back = writable(tensor, True)
    name, then = _reduction(group, op, array, write_back)
    is_root = _rank(group, root) == group.rank
    return group.reduce(array, name, root, array, timeout=timeout), then if is_root else None


def reduce_scatter(
    group: nuvec.Group, output: Tensor, inputs: Sequence[Tensor], op: Any, timeout: float
) -> Part:
    out, write_back = writable(output)
    parts = _one_per_rank(group, read_each(inputs), out.dtype)
    _same_length(parts[group.rank], out)
    (name, then), counts = _reduction(group, op, out, write_back), [len(part) for part in parts]
    call = group.reduce_scatter(np.concatenate(parts), name, out, counts=counts, timeout=timeout)
    return call, then


def reduce_scatter_single(
    group: nuvec.Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any, timeout: float
) -> list[Part]:
    checked = []
    for output, tensor in _pairs(outputs, inputs):
        (out, write_back), x = writable(output, among=len(outputs)), read(tensor, len(inputs))
        _check_shares(group, whole=x, share=out)
        checked.append((x, out, *_reduction(group, op, out, write_back)))
    return [
        (group.reduce_scatter(x, name, out, timeout=timeout), then)
        for x, out, name, then in checked
    ]


def _reduction(group: nuvec.Group, op: Any, out: NDArray, then: Any) -> tuple[Any, Any]:
    """nuvec's name for `op`, and what to call once `out` has the result, which ends in `then`."""
    name = _name_of(op.op.value, out.dtype)
    if name != "integer mean":
        return name, then

    def divide(result: NDArray) -> None:
        # As under NCCL, the sum is divided, and rounded toward zero.
        size = np.array(group.size, f"{out.dtype.kind}8")
        out[...] = (out - np.fmod(out, size)) // size
        if then:
            then(result)

    return "sum", divide


@functools.cache
def _name_of(number: int, dtype: DType) -> str:
    """The name of a `ReduceOp`, if it can be used on `dtype`."""
    kind = next(name for name, member in _KINDS.items() if member.value == number)
    if kind not in _NAMES:
        raise left_out(f"ReduceOp.{kind}")
    if kind == "AVG" and dtype.kind in "iu":
        return "integer mean"
    try:
        dtypes.element_of(dtype, dtypes.REDUCTIONS[_NAMES[kind]])
    except TypeError:
        raise RuntimeError(f"cannot use ReduceOp.{kind} with {dtype}") from None
    return _NAMES[kind]


# Collectives that only move data


def broadcast(group: nuvec.Group, tensor: Tensor, root: int, timeout: float) -> Part:
    is_root = _rank(group, root) == group.rank
    array, write_back = writable(tensor, is_root)
    return group.broadcast(array, root, out=array, timeout=timeout), None if is_root else write_back


def all_gather(
    group: nuvec.Group, outputs: Sequence[Tensor], tensor: Tensor, timeout: float
) -> Part:
    x, targets = read(tensor), _outputs(outputs)
    arrays = _one_per_rank(group, [target.array for target in targets], x.dtype)
    _same_length(x, arrays[group.rank])
    return group.all_gather_list(x, timeout=timeout), partial(_fill_each, "all_gather", targets)


def all_gather_single(
    group: nuvec.Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], timeout: float
) -> list[Part]:
    checked = []
    for output, tensor in _pairs(outputs, inputs):
        (out, write_back), x = writable(output, among=len(outputs)), read(tensor, len(inputs))
        _check_shares(group, whole=out, share=x)
        # FSDP's input is a slice of its output. nuvec would copy the whole, not the share.
        checked.append((x.copy() if np.may_share_memory(x, out) else x, out, write_back))
    return [(group.all_gather(x, out, timeout=timeout), then) for x, out, then in checked]


def all_gather_coalesced(
    group: nuvec.Group,
    outputs: Sequence[Sequence[Tensor]],
    inputs: Sequence[Tensor],
    timeout: float,
) -> Part:
    """`outputs[rank][i]` gets that rank's `inputs[i]`."""
    _require(bool(inputs), "all_gather_coalesced needs at least one tensor")
    _require(len(outputs) == group.size, f"expected {group.size} lists, not {len(outputs)}")
    arrays, targets = _of_one_dtype(read_each(inputs)), []
    for of_rank in outputs:
        for output, x in _pairs(of_rank, arrays):
            targets.append(Output(output, among=group.size * len(inputs)))
            _same_length(*_of_one_dtype([x, targets[-1].array]))
    return group.all_gather(np.concatenate(arrays), timeout=timeout), partial(_cut, targets)


def gather(
    group: nuvec.Group, outputs: Sequence[Tensor], tensor: Tensor, root: int, timeout: float
) -> Part:
    x, store = read(tensor), None
    if _rank(group, root) == group.rank:
        targets = _outputs(outputs)
        _same_length(x, _one_per_rank(group, [target.array for target in targets], x.dtype)[root])
        store = partial(_fill_each, "gather", targets)
    return group.gather(x, root, timeout=timeout), store


def gather_single(
    group: nuvec.Group, output: Tensor, tensor: Tensor, root: int, timeout: float
) -> Part:
    shares: Sequence[Tensor] = []
    if _rank(group, root) == group.rank:
        _require(output.is_contiguous(), "the output of gather_single must be contiguous")
        shares = output.view(-1).tensor_split(group.size)
        _require(
            output.numel() == group.size * tensor.numel(),
            f"{output.numel()} elements are not {group.size} shares of {tensor.numel()}",
        )
    return gather(group, shares, tensor, root, timeout)


def scatter(
    group: nuvec.Group, output: Tensor, inputs: Sequence[Tensor], root: int, timeout: float
) -> Part:
    target, parts = Output(output), None
    if _rank(group, root) == group.rank:
        parts = _one_per_rank(group, read_each(inputs), target.array.dtype)
        _same_length(parts[root], target.array)

    def store(values: NDArray) -> None:
        _check_received(target.array, values, "scatter", root)
        target.fill(values)

    return group.scatter(parts, root, timeout=timeout), store


def all_to_all(
    group: nuvec.Group, outputs: Sequence[Tensor], inputs: Sequence[Tensor], timeout: float
) -> Part:
    targets, parts = _outputs(outputs), read_each(inputs)
    for arrays in (parts, [target.array for target in targets]):
        _one_per_rank(group, arrays, parts[0].dtype if parts else None)
    return group.all_to_all_list(parts, timeout=timeout), partial(_fill_each, "all_to_all", targets)


def all_to_all_single(
    group: nuvec.Group,
    output: Tensor,
    tensor: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    timeout: float,
) -> Part:
    """Always as a list, since one rank may give the sizes that another leaves out."""
    (out, write_back), x = writable(output), read(tensor)
    _of_one_dtype([out, x])
    places, parts = _shares(group, out, output, output_rows), _shares(group, x, tensor, input_rows)

    def store(received: list[NDArray]) -> None:
        for sender, (place, values) in enumerate(zip(places, received, strict=True)):
            _check_received(place, values, "all_to_all_single", sender)
        np.concatenate(received, out=out)
        if write_back:
            write_back(None)

    return group.all_to_all_list(parts, timeout=timeout), store


def _shares(
    group: nuvec.Group, flat: NDArray, tensor: Tensor, rows: Sequence[int]
) -> list[NDArray]:
    _require(tensor.dim() > 0, "a 0-d tensor has no rows to split")
    total, size = tensor.size(0), group.size
    if not rows:
        _require(total % size == 0, f"{total} rows do not divide among {size} ranks")
        rows = [total // size] * size
    _require(len(rows) == size, f"expected {size} split sizes, not {len(rows)}")
    _require(min(rows) >= 0 and sum(rows) == total, f"{list(rows)} does not split {total} rows")
    return _pieces(flat, [count * math.prod(tensor.shape[1:]) for count in rows])


# Point to point. Tag 0 goes untagged, which costs less.


def send(group: nuvec.Group, tensor: Tensor, dst: int, tag: int, timeout: float) -> Part:
    return group.send(read(tensor), _peer(group, dst), tag=_tag(tag), timeout=timeout), None


def recv(group: nuvec.Group, tensor: Tensor, src: int | None, tag: int) -> Part:
    """From any rank if `src` is `None`. Storing the result gives the sender."""
    target = Output(tensor, keep=True)

    def store(sender: int, values: NDArray) -> int:
        # As under gloo, a shorter message fills the start of the tensor.
        _check_received(target.array[: len(values)], values, "recv", sender)
        target.fill(values)
        return sender

    if src is None:
        _require(group.size > 1, "a group of one has no rank to receive from")
        return group.recv_any(tag=_tag(tag), timeout=math.inf), lambda pair: store(*pair)
    return group.recv_array(_peer(group, src), tag=_tag(tag), timeout=math.inf), partial(store, src)


def _tag(tag: int) -> int | None:
    _require(tag >= 0, f"a tag must not be negative, as {tag} is")
    return tag or None


def _peer(group: nuvec.Group, rank: int) -> int:
    _require(rank != group.rank, f"rank {rank} cannot send to or receive from itself")
    return _rank(group, rank)


# Checks


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def _rank(group: nuvec.Group, rank: int) -> int:
    _require(0 <= rank < group.size, f"there is no rank {rank} in a group of {group.size}")
    return rank


def _pairs(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
    _require(len(outputs) == len(inputs), f"{len(inputs)} inputs have {len(outputs)} outputs")
    return list(zip(outputs, inputs, strict=True))


def _of_one_dtype(arrays: list[NDArray], dtype: DType | None = None) -> list[NDArray]:
    expected = arrays[0].dtype if dtype is None else dtype
    for array in arrays:
        if array.dtype != expected:
            raise RuntimeError(f"the tensors must have one dtype, not {expected} and {array.dtype}")
    return arrays


def _one_per_rank(group: nuvec.Group, arrays: list[NDArray], dtype: DType | None) -> list[NDArray]:
    _require(len(arrays) == group.size, f"expected {group.size} tensors, not {len(arrays)}")
    return _of_one_dtype(arrays, dtype)


def _same_length(x: NDArray, out: NDArray) -> None:
    _require(len(x) == len(out), f"an input of {len(x)} elements has an output of {len(out)}")


def _check_shares(group: nuvec.Group, whole: NDArray, share: NDArray) -> None:
    _of_one_dtype([whole, share])
    if len(whole) != group.size * len(share):
        raise RuntimeError(f"{len(whole)} elements are not {group.size} shares of {len(share)}")


def _check_received(place: NDArray, values: NDArray, call: str, sender: int) -> None:
    if (values.dtype, len(values)) != (place.dtype, len(place)):
        raise nuvec.MismatchError(
            f"in {call}, rank {sender} sent {values.dtype}[{len(values)}], but the tensor for it "
            f"is {place.dtype}[{len(place)}]."
        )


# Results


def _pieces(flat: NDArray, lengths: list[int]) -> list[NDArray]:
    ends = itertools.accumulate(lengths)
    return [flat[end - length : end] for end, length in zip(ends, lengths, strict=True)]


def _cut(targets: list[Output], joined: NDArray) -> None:
    pieces = _pieces(joined, [len(target.array) for target in targets])
    for target, values in zip(targets, pieces, strict=True):
        target.fill(values)


def _fill_each(call: str, targets: list[Output], received: list[NDArray]) -> None:
    for sender, (target, values) in enumerate(zip(targets, received, strict=True)):
        _check_received(target.array, values, call, sender)
        target.fill(values)
