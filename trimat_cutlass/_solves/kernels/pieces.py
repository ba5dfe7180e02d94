"""The parts of matrices that solves work on, and room for their copies."""

import math
from typing import NamedTuple

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.move import is_column_major, move

ALIGNMENT = 128  # of the halves: the side of the engines' float32 and float64 tiles
STRIP_ORDER = 512  # the longest triangle that one launch of `strips` solves


class Range(NamedTuple):
    start: int
    size: int


def cuts(length: int, most: int, multiple: int = 1) -> list[Range]:
    """Of about the same size."""
    multiple = multiple if most >= multiple else 1
    size = ceil_div(length, ceil_div(length, max(most - most % multiple, 1)) * multiple) * multiple
    return [Range(start, min(size, length - start)) for start in range(0, length, size)]


def halves(n: int, multiple: int = ALIGNMENT) -> tuple[Range, Range]:
    middle = ceil_div(n, 2 * multiple) * multiple
    return Range(0, middle), Range(middle, n - middle)


def block(x: Matrix, rows: Range | None, cols: Range | None = None) -> Matrix:
    """None stands for all."""
    rows, cols = rows or Range(0, x.rows), cols or Range(0, x.cols)
    return x.block(rows.start, cols.start, rows.size, cols.size)


def triangle_band(x: Matrix, upper: bool = False) -> tuple[int, int]:
    return (0, x.cols) if upper else (-x.rows, 0)


def mirror(builder: Builder, x: Matrix, batch: tuple[int, ...]) -> None:
    """Makes it Hermitian, from its lower triangle."""
    move(builder, x.adjoint, x, batch, (1, x.cols))
    if x.dtype.is_complex:
        move(builder, None, x.imaginary_diagonal, batch)


def working_buffer(builder: Builder, like: Matrix, batch: tuple[int, ...]) -> Matrix:
    """In the orientation of `like`, and in at least float32."""
    if is_column_major(like):
        return working_buffer(builder, like.transposed, batch).transposed
    dtype, pitch = _dtype_and_pitch(like)
    return builder.matrix("wide", dtype, batch, like.rows, like.cols, pitch).block(0, 0, like.rows, like.cols)


def working_bytes(like: Matrix, batch: tuple[int, ...]) -> int:
    lines = like.transposed if is_column_major(like) else like
    dtype, pitch = _dtype_and_pitch(lines)
    return math.prod(batch) * lines.rows * pitch * dtype.itemsize


def _dtype_and_pitch(like: Matrix) -> tuple[torch.dtype, int]:
    """Lines that are long enough for an engine are aligned for it."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    multiple = VECTOR_BYTES // dtype.itemsize if like.cols > 64 else 1
    return dtype, ceil_div(like.cols, multiple) * multiple
