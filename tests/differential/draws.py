"""Random calls. Every rank draws the same choices, and values of its own."""

import math
import random

import ml_dtypes
import numpy as np

EXACT = ["bool", "int8", "uint16", "int32", "uint64", "int64"]
ROUNDED = ["float16", ml_dtypes.bfloat16, "float32", "float32", "float64", "complex64"]
TAGS = [None, None, "a", "b", 7]
# Drawn again and again, since a repeated call may take another way than a new one.
_USUAL_LENGTHS = [0, 1, 64, 1024]


class Draws(random.Random):
    def __init__(self, seed, rank):
        super().__init__(seed)
        self._values = np.random.default_rng([self.getrandbits(32), rank])

    def chance(self, share):
        return self.random() < share

    def dtype(self):
        return np.dtype(self.choice(EXACT + ROUNDED))

    def shape(self):
        if self.chance(0.4):
            return (self.choice(_USUAL_LENGTHS),)
        if self.chance(0.1):  # Past the eager limit, and where other plans are chosen.
            return (self.randrange(40_000, 160_000),)
        return tuple(self.randrange(1, 18) for _ in range(self.randrange(4)))

    def array(self, dtype, shape, step=1):
        values = self._values.normal(0, 3, math.prod(shape) * step)
        if dtype.kind in "iu":
            values = (values * 1e6).astype(np.int64)
        return (values > 0 if dtype.kind == "b" else values.astype(dtype))[::step].reshape(shape)

    def ragged(self, dtype):
        return self.array(dtype, (self._values.integers(40), 3))

    def object(self):
        number = int(self._values.integers(1 << 40))
        return self.choice(
            [None, {"n": number, "text": "é" * (number % 9)}, [number << 70, self.ragged(_BYTE)]]
        )

    def collective(self):
        """A function that starts one kind of call, with new values each time."""
        dtype, shape, step = self.dtype(), self.shape(), self.choice([1, 1, 1, 2])
        others = ["and", "or", "xor"] if dtype.kind in "biu" else ["mean"]
        op, root = self.choice(["sum", "product", "max", "min", *others]), self.randrange(60)
        into, counts = self.choice(["new", "new", "x", "other"]), self.choices(range(4), k=8)
        other_dtype, name = self.choice([dtype, self.dtype()]), self.choice(COLLECTIVES)

        def start(group, **keywords):
            size, sender = group.size, root % group.size
            is_root = group.rank == sender
            x = self.array(dtype, shape, step)
            out = {"new": None, "x": x, "other": np.empty_like(x)}[into]

            def rows(count):
                return self.array(dtype, (count, math.prod(shape) // size), step)

            def tree():
                return {"b": [x, None], "a": self.array(other_dtype, (5,))}

            def parts():
                return [self.ragged(dtype) for _ in range(size)]

            def call(*arguments, **more):
                return getattr(group, name.split()[0])(*arguments, **more, **keywords)

            match name:
                case "all_sum" | "all_max" | "all_min":
                    return call(x, out)
                case "all_reduce":
                    return call(x, op, out)
                case "reduce":
                    return call(x, op, sender, out)
                case "sum_scatter" | "all_to_all":
                    return call(rows(size))
                case "reduce_scatter":
                    return call(rows(sum(counts[:size])), op, counts=counts[:size])
                case "broadcast":
                    return call(x if is_root or out is not None else None, sender, out=out)
                case "all_gather":
                    return call(x)
                case "gather":
                    return call(self.ragged(dtype), sender)
                case "scatter":
                    return call(parts() if is_root else None, sender)
                case "all_gather_list":
                    return call(self.ragged(dtype))
                case "all_to_all_list":
                    return call(parts())
                case "broadcast_object":
                    return call(self.object(), sender)
                case "all_gather_object":
                    return call(self.object())
                case "gather_object":
                    return call(self.object(), sender)
                case "scatter_object":
                    return call([self.object() for _ in range(size)], sender)
                case "all_sum number":
                    return call(self.array(dtype, ()).item() % 99 if dtype.kind in "iu" else 0.1)
                case "all_sum tree":
                    return call(x := tree(), x if into == "x" else None)
                case "broadcast tree":
                    return call(tree() if is_root else None, sender)
                case "barrier":
                    return call()
            raise AssertionError(name)

        start.__name__ = name
        return start


_BYTE = np.dtype(np.uint8)
COLLECTIVES = [
    *("all_sum", "all_sum", "all_max", "all_min", "all_reduce", "reduce", "sum_scatter"),
    *("reduce_scatter", "broadcast", "all_gather", "gather", "scatter", "all_gather_list"),
    *("all_to_all", "all_to_all_list", "broadcast_object", "all_gather_object", "barrier"),
    *("all_sum tree", "broadcast tree", "gather_object", "scatter_object", "all_sum number"),
]
