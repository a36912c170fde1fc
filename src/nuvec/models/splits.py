"""Whether a model can be split, and into what."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from nuvec.api.group import Group
from nuvec.models import architectures
from nuvec.models.layers import ByLayers
from nuvec.models.running import SplitModel, hold_only, parameters_of
from nuvec.models.shares import Share
from nuvec.models.tensors import ByTensor


class _Split(Protocol):
    sums: int

    def shares(self, weights: Sequence[float]) -> list[Share]: ...

    def assemble(self, shares: Sequence[Share], arrays: Mapping[str, Any], group: Group) -> Any: ...


class Division:
    """One way to split a whole mlx-lm model, whose parameters it never evaluates."""

    def __init__(self, model: Any, split: _Split | None) -> None:
        self._model, self._split = model, split
        self.sums = split.sums if split else 0

    def shares(self, weights: Sequence[float]) -> list[Share]:
        """One for each rank, as near to `weights` as can be. `ValueError` if there are too many."""
        if len(weights) > 1 and self._split:
            return self._split.shares(weights)
        tensors = dict.fromkeys(parameters_of(self._model))
        return [Share(tensors, range(len(self._model.layers)), 1.0, "the whole model")]

    def assemble(self, shares: Sequence[Share], arrays: Mapping[str, Any], group: Group) -> Any:
        """Turns the model into this rank's share, which has `arrays`."""
        if group.size > 1 and self._split:
            return self._split.assemble(shares, arrays, group)
        hold_only(self._model, arrays)
        return SplitModel(self._model, group)


def divide(model: Any, split: str, ranks: int = 2) -> Division:
    """`split` is "layers" or "tensor". Raises `ValueError` unless it is known to be right."""
    if ranks == 1:
        return Division(model, None)
    name = architectures.name_of(model)
    try:
        if split == "layers" and name in architectures.BY_LAYERS:
            loop = architectures.LOOPS.get(name, architectures.Loop())
            return Division(model, ByLayers(model, loop))
        if split == "tensor" and name in architectures.BY_TENSOR:
            return Division(model, ByTensor(model, name))
    except ValueError as error:
        raise ValueError(f"this {name} model cannot be split by {split}: {error}") from None
    raise ValueError(f"the architecture {name} cannot be split by {split}")
