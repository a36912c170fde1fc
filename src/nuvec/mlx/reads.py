"""Puts a check in front of each of MLX's ways to read an array: `src/native/mlx/graph.h`."""

import functools
import operator
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nuvec import _mlx
from nuvec.mlx import requirements, threads

Function = Callable[..., Any]

# All else reads through these: iterating, slicing and copying only make more arrays.
_SCALARS = ("item", "__bool__", "__int__", "__float__", "__complex__", "__index__")
_METHODS = ("tolist", "__repr__", "__format__", "__bytes__", "__getstate__", "__dlpack__")
_FUNCTIONS = ("save", "savez", "savez_compressed", "save_safetensors", "save_gguf", "from_dlpack")


class Reads:
    def __init__(self, mx: Any) -> None:
        """Changes MLX's functions for good, so make only one."""
        self._mx = mx
        self._eval: Function = mx.eval  # MLX's own, from the first interception on
        self._swallowed = threading.local()
        _mlx.watch(mx.array, threads.describe)
        _mlx.intercept(mx.eval, self._evaluating)
        _mlx.intercept(mx.async_eval, self._queueing)
        _mlx.intercept(mx.synchronize, self._synchronizing)
        methods = vars(mx.array)
        for names, wrap in ((_SCALARS, self._reading_scalar), (_METHODS, self._reading)):
            # Two names may be of one function.
            for method in {methods[name] for name in names if name in methods}:
                _mlx.intercept(method, wrap)
        _mlx.intercept(methods["__array__"], self._converting)
        for name in _FUNCTIONS:
            _mlx.intercept(getattr(mx, name), self._reading)
        for export in (mx.export_function, mx.exporter):
            _mlx.intercept(export, _exporting)
        _mlx.intercept(mx.compile, _compiling)
        # A subclass has its own copy of the slot, and since Python 3.12, so has `__buffer__`.
        for holder in (*_with_subclasses(mx.array), *filter(None, [methods.get("__buffer__")])):
            size = type(holder).__basicsize__
            if not _mlx.intercept_buffer(mx.array, holder, size, self._before_buffer):
                raise requirements.unknown_mlx(mx, "its arrays' buffers cannot be watched")

    def _evaluating(self, own: Function) -> Function:
        self._eval = own

        def evaluate(*trees: Any) -> None:
            _mlx.evaluate(own, trees, True)

        return evaluate

    def _queueing(self, own: Function) -> Function:
        def async_eval(*trees: Any) -> None:
            _mlx.evaluate(own, trees, False)

        return async_eval

    def _synchronizing(self, own: Function) -> Function:
        mx = self._mx

        def synchronize(stream: Any = None) -> None:
            if isinstance(stream, mx.ThreadLocalStream):
                with mx.stream(stream):
                    stream = mx.default_stream(stream.device)
            elif not isinstance(stream, mx.Stream):
                stream = mx.default_stream(mx.default_device() if stream is None else stream)
            threads.watch_interrupts()
            _mlx.synchronize(stream)

        return synchronize

    def _reading(self, own: Function) -> Function:
        evaluate = self._eval

        def read(*arguments: Any, **keywords: Any) -> Any:
            _mlx.evaluate(evaluate, (arguments, keywords), True)
            return own(*arguments, **keywords)

        return read

    def _reading_scalar(self, own: Function) -> Function:
        evaluate = self._eval

        def read(array: Any, *arguments: Any, **keywords: Any) -> Any:
            if array.size != 1:
                own(array, *arguments, **keywords)  # MLX refuses that, and makes no call for it.
            _mlx.evaluate(evaluate, array, True)
            return own(array, *arguments, **keywords)

        return read

    def _before_buffer(self, array: Any) -> None:
        self._swallowed.interrupted = None
        try:
            _mlx.evaluate(self._eval, array, True)
        except KeyboardInterrupt:
            self._swallowed.interrupted = id(array)
            raise

    def _converting(self, own: Function) -> Function:
        """NumPy swallows whatever taking the buffer raises, and goes on to `__array__`."""
        read = self._reading(own)

        def convert(array: Any, *arguments: Any, **keywords: Any) -> Any:
            if vars(self._swallowed).pop("interrupted", None) == id(array):
                raise KeyboardInterrupt
            return read(array, *arguments, **keywords)

        return convert


def _checked(function: Function, waits: bool) -> Function:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        outputs = function(*arguments, **keywords)
        _mlx.check(outputs, waits)
        return outputs

    return checked


def _exporting(own: Function) -> Function:
    """An exported function takes along the values of the arrays that it has captured."""

    def export(*arguments: Any, **keywords: Any) -> Any:
        if "fun" in keywords:
            keywords["fun"] = _checked(keywords["fun"], waits=True)
        elif len(arguments) > 1:
            arguments = (arguments[0], _checked(arguments[1], waits=True), *arguments[2:])
        return own(*arguments, **keywords)

    return export


def _compiling(own: Function) -> Function:
    """MLX replaces a captured scalar by any constant that equals it, and that has no mark."""

    def compile(fun: Any, *arguments: Any, **keywords: Any) -> Any:
        if callable(fun):
            fun = _with_attributes(_checked(fun, waits=False), of=fun)
        return own(fun, *arguments, **keywords)

    return compile


def _with_attributes(function: Function, of: Function) -> Function:
    """A compiled function has those of what was compiled. MLX looks past any `__getattr__`."""
    if isinstance(of, FunctionType):
        return functools.update_wrapper(function, of)
    names = [name for name in dir(of) if not name.startswith("__")]
    members = {name: property(operator.attrgetter(f"__wrapped__.{name}")) for name in names}
    # In the instance, since a class lives on until a collection, and `of` may be a large model.
    call = property(operator.attrgetter("__function__"))
    stand_in = type(type(of).__name__, (), {**members, "__call__": call})()
    stand_in.__function__ = function
    return functools.update_wrapper(stand_in, of, updated=())


def _with_subclasses(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(each for child in children for each in _with_subclasses(child))]
