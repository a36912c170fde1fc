"""JACCL's device matrix: row i, column j names the devices by which rank i reaches rank j.

The k-th name in [i][j] and the k-th in [j][i] are the two ends of one cable.
"""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from nuvec.config import launcher_file, textfile
from nuvec.config.textfile import described, located
from nuvec.errors import ConfigError

Matrix: TypeAlias = tuple[tuple[tuple[str, ...], ...], ...]
Topology: TypeAlias = Literal["mesh", "ring"]

MAX_CABLES = 4
MAX_MESH = 8

_EXAMPLE = '[[null, "rdma_en2"], ["rdma_en2", null]]'
_DEVICE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,63}")  # ibverbs keeps a name in 64 bytes


def parse(text: str) -> Matrix:
    """The matrix in `text`: bare, or as the "rdma" rows of a file for `mlx.launch`."""
    if textfile.is_blank(text):
        raise ConfigError(f"the file is empty. Write a matrix like {_EXAMPLE}.")
    document = textfile.parse_json(text)
    if (machines := launcher_file.machines(document)) is not None:
        document = [_rdma_row(rank, machine) for rank, machine in enumerate(machines)]
    return checked(document)


def load(path: str | os.PathLike[str]) -> Matrix:
    """Like `parse`, from a file. Errors name the file."""
    with located(f"device matrix {os.fspath(path)}"):
        return parse(textfile.read(path))


def checked(rows: object) -> Matrix:
    """A matrix from nested lists, whose cells are `None`, a name or a list of names."""
    if not isinstance(rows, list | tuple):
        raise ConfigError(f"expected a matrix such as {_EXAMPLE}, not {described(rows)}")
    if not rows:
        raise ConfigError(f"the list is empty, so it has no ranks. Write one like {_EXAMPLE}.")
    matrix = tuple(_row(rank, row, len(rows)) for rank, row in enumerate(rows))
    for rank, peer in itertools.permutations(range(len(matrix)), 2):
        ours, theirs = len(matrix[rank][peer]), len(matrix[peer][rank])
        if ours > theirs:
            cables = "a cable" if ours == 1 else f"{ours} cables"
            raise ConfigError(
                f"rank {rank} lists {cables} to rank {peer}, and rank {peer} {theirs or 'none'} "
                f"to rank {rank}. List each cable at both of its ends."
            )
    return matrix


def topology(matrix: Matrix, prefer_ring: bool) -> Topology:
    """A mesh if every pair has a cable, unless a ring is preferred; else a ring in rank order."""
    size = len(matrix)
    for rank, peer in _neighbours(size):
        if not matrix[rank][peer]:
            raise ConfigError(
                f"the matrix is neither a mesh nor a ring: rank {rank} has no cable to rank "
                f"{peer}. A mesh needs one between every two ranks, and a ring from each rank to "
                "the next and from the last to rank 0. Add it, or number the ranks in cable order."
            )
    is_full = all(matrix[rank][peer] for rank, peer in itertools.combinations(range(size), 2))
    return "mesh" if is_full and size <= MAX_MESH and not prefer_ring else "ring"


def in_use(matrix: Matrix, shape: Topology) -> Matrix:
    """`matrix` without the cables that `shape` leaves idle: in a ring, those of non-neighbours."""
    if shape == "mesh":
        return matrix
    used = {frozenset(pair) for pair in _neighbours(len(matrix))}
    return tuple(
        tuple(cables if frozenset((rank, peer)) in used else () for peer, cables in enumerate(row))
        for rank, row in enumerate(matrix)
    )


def _neighbours(size: int) -> Iterator[tuple[int, int]]:
    return ((rank, (rank + 1) % size) for rank in range(size) if size > 1)


def _rdma_row(rank: int, machine: dict[str, Any]) -> object:
    if not machine.get("rdma"):
        raise ConfigError(
            f'rank {rank} has no "rdma" row. Add one, or if the file is meant for the TCP ring, '
            "give it as MLX_HOSTFILE."
        )
    return machine["rdma"]


def _row(rank: int, row: object, size: int) -> tuple[tuple[str, ...], ...]:
    if not isinstance(row, list | tuple):
        raise ConfigError(f"row {rank} is {described(row)}, not a list{_if_address(row)}")
    cells = []
    for peer, cell in enumerate(row):
        with located(f"row {rank}, column {peer}"):
            cells.append(_cables(cell))
    if len(cells) != size:
        raise ConfigError(
            f"the matrix is not square: it has {size} rows, but row {rank} has {len(cells)} "
            "entries. Give each row one entry per rank, with null where there is no cable."
        )
    if cells[rank]:
        raise ConfigError(f"row {rank}, column {rank} must be null: no rank has a cable to itself")
    return tuple(cells)


def _cables(cell: object) -> tuple[str, ...]:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return ()
    names = tuple(map(_device, cell if isinstance(cell, list | tuple) else [cell]))
    if len(names) > MAX_CABLES:
        raise ConfigError(f"{len(names)} cables are listed; a pair can use at most {MAX_CABLES}")
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"{name} is given twice; each cable has a device of its own")
    return names


def _device(name: object) -> str:
    if not isinstance(name, str) or not _DEVICE_NAME.fullmatch(name.strip()):
        raise ConfigError(
            f'expected a device name such as "rdma_en2", not {described(name)}{_if_address(name)}'
        )
    return name.strip()


def _if_address(value: object) -> str:
    if isinstance(value, str) and ":" in value:
        return ". The file looks meant for the TCP ring: give it as MLX_HOSTFILE."
    return ""
