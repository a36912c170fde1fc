"""Gives MLX a group of its own kind for each of nuvec's, and keeps it off its own transports."""

import atexit
import functools
import itertools
import os
import sys
from dataclasses import dataclass
from typing import Any

import nuvec
from nuvec import Group, _mlx
from nuvec.api import internal
from nuvec.config import environment
from nuvec.errors import ConfigError, GroupClosedError, NuvecError
from nuvec.mlx.reads import Function, Reads

_OUR_BACKENDS = ("any", "mpi", "ring", "jaccl")
_CALLS = ("all_sum", "all_max", "all_min", "all_gather", "sum_scatter", "send", "recv", "recv_like")
_MAX_COUNT = (1 << 31) - 1
# Keeps MLX's splits from pairing with the program's own calls on the group.
_SPLIT_TAG = "nuvec.mlx split"
_NO_FACTORY = (
    "nuvec.mlx forms its group before mx.distributed.init is called, so all_gather_factory cannot "
    "bring the ranks together, and this one would run alone. Set JACCL's variables, with "
    "JACCL_COORDINATOR, before the program starts. Or form the group with "
    "nuvec.jaccl.init_with(config, all_gather=...), and pass it to the first nuvec.mlx.init."
)


@dataclass
class _Lent:
    """A group that MLX refers to."""

    strand: internal.Strand | None  # a group of one needs none
    group: Group | None  # until it has stopped
    # MLX's group for one that the program gave. A group can have only one strand.
    kept: Any = None
    # MLX's group that this one was split from. Closing that would close this one.
    parent: Any = None


class Adapter:
    def __init__(self, mx: Any) -> None:
        """Changes MLX's functions for good, so make only one."""
        self._mx = mx
        self._lent: dict[int, _Lent] = {}  # by number
        self._numbers = itertools.count()
        self._own_init: Function = mx.distributed.init  # MLX's own, once that is intercepted
        self._current: Any = mx.distributed.init(backend="nccl")
        self._process = os.getpid()
        Reads(mx)
        _mlx.intercept(mx.distributed.init, self._initializing)
        _mlx.intercept(vars(mx.distributed.Group)["split"], self._splitting)
        for name in _CALLS:
            calling = functools.partial(self._calling, gathers=name == "all_gather")
            _mlx.intercept(getattr(mx.distributed, name), calling)

    def use(self, group: Group) -> Any:
        """Make it the group of calls that name none, and give MLX's group for it."""
        group = internal.untagged(group)
        lent = list(self._lent.values())
        same = [each.kept for each in lent if each.group and internal.is_same(each.group, group)]
        chosen = same[0] if same else self._lend(group, None)
        if chosen is not self._current:
            _mlx.finish_own()
            _mlx.forget_traces()  # A trace holds the group that its calls had.
            self._current = chosen
            # Last, so that it runs before what closes the groups.
            atexit.unregister(self._flush)
            atexit.register(self._flush)
        self._tidy()
        return chosen

    def _lend(self, group: Group, parent: Any) -> Any:
        strand = internal.strand_for(group) if group.size > 1 else None
        made = self._own_init(backend="nccl")  # With no variables, a new object for a group of one.
        number = next(self._numbers)
        self._lent[number] = _Lent(strand, group, None if parent else made, parent)
        # Threads that each have a split of their own need not have the same names on every rank.
        _mlx.attach(made, number, strand.lend() if strand else 0, parent is None)
        return made

    def _tidy(self) -> None:
        """Forget stopped groups, and close the splits that the program has dropped."""
        for lent in list(self._lent.values()):
            # A group holds its error, and so the frames that it was raised in, with their models.
            if lent.group and lent.kept is not self._current and internal.is_stopped(lent.group):
                lent.group = lent.kept = None
        while (number := _mlx.next_released()) is not None:
            lent = self._lent.pop(number)
            if lent.group:
                internal.start_closing(lent.group)
            lent.parent = None

    def _initializing(self, own: Function) -> Function:
        self._own_init = own

        def init(strict: bool = False, backend: str = "any", **options: Any) -> Any:
            # A factory is JACCL's side channel, and an error with any other backend.
            factory = options.get("all_gather_factory")
            is_plain = factory is None or (backend == "jaccl" and callable(factory))
            if backend in _OUR_BACKENDS and is_plain and options.keys() <= {"all_gather_factory"}:
                if factory and self._current.size() == 1 and environment.several_ranks():
                    raise ConfigError(_NO_FACTORY)
                return self._current
            return own(strict, backend, **options)

        return init

    def _splitting(self, own: Function) -> Function:
        def split(parent: Any, /, color: int, key: int = -1) -> Any:
            is_group = isinstance(parent, self._mx.distributed.Group)
            if not is_group or (number := _mlx.number_of(parent)) is None:
                return own(parent, color, key)
            self._tidy()
            try:
                return self._lend(_split(self._lent[number].group, color, key), parent)
            except NuvecError as error:  # as MLX's other calls raise it
                raise RuntimeError(f"nuvec.{type(error).__name__}: {error}") from None

        return split

    def _calling(self, own: Function, gathers: bool) -> Function:
        def call(*arguments: Any, group: Any = None, **keywords: Any) -> Any:
            group = self._current if group is None else group
            result = own(*arguments, group=group, **keywords)
            if group is not self._current and _mlx.number_of(group) is None:
                self._check_foreign(group)
            # Each rank's part counts. `recv` takes a shape, which is its result's.
            x: Any = arguments[0] if arguments else keywords.get("x")
            count = getattr(x, "size", result.size)
            if count > _MAX_COUNT and group.size() > 1:
                raise ValueError(
                    f"an array may have at most {_MAX_COUNT:,} elements, and this one has "
                    f"{count:,}. Pass it in parts."
                )
            # MLX lets a gather's length overflow, and would give the call too little memory.
            if gathers and getattr(x, "shape", None) and len(x) * group.size() > _MAX_COUNT:
                raise ValueError(
                    f"the first axis of all_gather's result may have at most {_MAX_COUNT:,} "
                    "elements. Pass the array in parts, or with more axes."
                )
            return result

        return call

    def _check_foreign(self, group: Any) -> None:
        if group.size() == 1 < self._current.size():
            raise ConfigError(
                "this group is MLX's own, and has only this rank. Call nuvec.mlx.init before "
                "anything uses mx.distributed, or run the program with python -m nuvec.mlx."
            )

    def _flush(self) -> None:
        """At exit, before the groups close: the other ranks may need the calls that are queued."""
        if os.getpid() != self._process:
            return
        has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        for lent in list(self._lent.values()):
            if lent.group and lent.strand and has_crashed:
                internal.leave(lent.group)
            elif lent.group and lent.strand:
                lent.strand.hurry(internal.options_of(lent.group).timeout)
        _mlx.finish_all()


def _split(group: Group | None, color: int, key: int) -> Group:
    if group is None:
        raise GroupClosedError("the group is closed. Split the one that nuvec.mlx.init gave last.")
    return nuvec.wait(group.split(color, group.rank if key < 0 else key, tag=_SPLIT_TAG))
