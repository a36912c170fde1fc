"""What a worker is asked to time."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

Operation: TypeAlias = Literal[
    "all_sum", "all_gather", "sum_scatter", "broadcast", "round_trip",
    "reduce", "gather", "scatter", "all_to_all",
]  # fmt: skip


@dataclass(frozen=True)
class Case:
    size: int  # bytes, in the larger of input and result
    operation: Operation = "all_sum"
    dtype: str = "float32"
    # Where the result goes, if the library gives a choice: over the input, into another array that
    # exists already, or into a new one.
    into: Literal["input", "out", "new"] = "input"
    pacing: Literal["each", "decoding", "in_a_row", "in_flight", "ticker"] = "each"
    tagged: bool = False
    form: str = ""  # one of `forms`, which then says all the rest
