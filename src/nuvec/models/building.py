"""The whole model as mlx-lm builds it, with no weight read, and arrays for a rank's parts of it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm import utils
from numpy.typing import NDArray

from nuvec.models import boxes
from nuvec.models.boxes import Box
from nuvec.models.sending import Header
from nuvec.models.shares import Cut

_DTYPES = {
    str(each).rpartition(".")[2]: each for each in vars(mx).values() if type(each) is mx.Dtype
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}  # A buffer has no bfloat16.
_FLOATS = ("float16", "bfloat16", "float32")


def build(folder: Path, arrays: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model and its configuration, as if `folder` held a checkpoint of these lazy arrays."""

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        try:
            model_class, arguments_class = utils._get_classes(config)
        except SystemExit:  # as the module for OLMo does
            raise ValueError(f"{config['model_type']} needs a package that is missing") from None

        def make(arguments: Any) -> Any:
            model = model_class(arguments)
            sanitize, load_weights = getattr(model, "sanitize", dict), model.load_weights
            model.sanitize = lambda _: sanitize(arrays)
            model.load_weights = lambda weights, strict: _load_all(load_weights, weights)
            return model

        return make, arguments_class

    # With `strict`, mlx-lm would want to see the files themselves.
    try:
        model, config = utils.load_model(folder, lazy=True, strict=False, get_model_classes=classes)
    except TypeError as error:
        raise ValueError(f"a setting in config.json is missing or mistyped: {error}") from error
    del model.sanitize, model.load_weights
    return model, config


def _load_all(load_weights: Any, weights: Any) -> None:
    try:
        load_weights(weights, strict=True)
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"the model's weights do not fit its config.json. {reason}") from None


def placeholders(headers: dict[str, Header]) -> dict[str, Any]:
    """They take no memory while they stay lazy. Ones pass the checks that `sanitize` may make."""
    return {name: mx.ones(each.shape, _DTYPES[each.dtype]) for name, each in headers.items()}


def headers_of(arrays: dict[str, Any]) -> dict[str, Header]:
    return {name: Header(tuple(x.shape), _NAMES[x.dtype]) for name, x in arrays.items()}


def parameters(model: Any) -> dict[str, Any]:
    return dict(tree_flatten(model.parameters()))


def take_parameters(model: Any, names: Iterable[str]) -> dict[str, Any]:
    """The model lets go of all, since it may be in a cycle that would keep each that is read."""
    arrays = parameters(model)
    model.update(tree_map(lambda _: mx.array(0), model.parameters()))
    return {name: arrays[name] for name in names}


def dtype_name(dtype: Any) -> str | None:
    name = _NAMES.get(dtype) if isinstance(dtype, mx.Dtype) else dtype
    if name is not None and not (isinstance(name, str) and name in _FLOATS):
        raise ValueError(
            f"dtype={dtype!r} must be MLX's {', '.join(_FLOATS)}, or one of those names"
        )
    return name


def cast(model: Any, dtype: str) -> None:
    """As mlx-lm's `convert`: a model may name parameters that must not be narrowed."""
    may_cast = getattr(model, "cast_predicate", lambda _: True)
    chosen = [
        (name, x.astype(_DTYPES[dtype]))
        for name, x in parameters(model).items()
        if mx.issubdtype(x.dtype, mx.floating) and (dtype == "float32" or may_cast(name))
    ]
    model.load_weights(chosen, strict=False)


def _as_numpy(x: Any) -> NDArray[Any]:
    """The two share their memory."""
    bits = mx.contiguous(x).view(_UNSIGNED[x.dtype.size])
    mx.eval(bits)
    return np.array(bits, copy=False).view(_NAMES[x.dtype])


def boxes_of(shape: tuple[int, ...], cut: Cut | None) -> list[Box]:
    box = boxes.whole(shape)
    if cut is None:
        return [box]
    return [boxes.along(box, cut.axis, each.start, each.stop) for each in cut.ranges]


class Parts:
    """This rank's parts of the parameters. None is ever in memory twice.

    On a worker it is a `Target`, which fills MLX's own arrays in place. On rank 0 it is a `Source`.
    """

    def __init__(
        self,
        headers: dict[str, Header],
        cuts: Mapping[str, Cut | None],
        read: Callable[[list[str]], Iterator[Any]] | None,
    ) -> None:
        """`headers` has the whole tensors' shapes, and the dtypes that the parts are to have."""
        self._headers, self._cuts, self._read = headers, cuts, read
        self._bits: dict[str, Any] = {}

    def read(self, names: list[str], own: Container[str]) -> Iterator[NDArray[Any]]:
        assert self._read
        tensors = self._read(names)
        for name in names:
            yield _as_numpy(self._take(name, next(tensors)) if name in own else next(tensors))
        next(tensors, None)  # so that it runs to its end

    def _take(self, name: str, whole: Any) -> Any:
        header, cut = self._headers[name], self._cuts[name]
        part = mx.contiguous((cut.take(whole) if cut else whole).astype(_DTYPES[header.dtype]))
        self._bits[name] = part.view(_UNSIGNED[header.itemsize])
        mx.eval(self._bits[name])
        return whole

    def paste(self, name: str, box: Box, data: NDArray[Any]) -> None:
        header, cut = self._headers[name], self._cuts[name]
        out = np.array(self._bits_of(name), copy=False).view(header.dtype)
        filled = 0
        for wanted in boxes_of(header.shape, cut):
            place = wanted
            if cut:
                start, stop = wanted[cut.axis]
                place = boxes.along(wanted, cut.axis, start - filled, stop)
                filled += stop - start
            if (both := boxes.overlap(wanted, box)) is not None:
                out[boxes.index(both, place)] = data[boxes.index(both, box)]

    def arrays(self) -> dict[str, Any]:
        arrays = {n: self._bits_of(n).view(_DTYPES[self._headers[n].dtype]) for n in self._cuts}
        mx.eval(arrays)
        return arrays

    def _bits_of(self, name: str) -> Any:
        if name not in self._bits:
            header, cut = self._headers[name], self._cuts[name]
            shape = cut.shape(header.shape) if cut else header.shape
            self._bits[name] = mx.zeros(shape, _UNSIGNED[header.itemsize])
            mx.eval(self._bits[name])
        return self._bits[name]
