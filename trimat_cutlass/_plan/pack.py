"""Copies operands that TMA and cp.async cannot read where they lie."""

import math
from collections.abc import Sequence

from .._jit.spec import Pointer
from .builder import Builder
from .kernel import LINE_BYTES, Strides, ceil_div
from .matrix import VECTOR_BYTES, Matrix
from .program import program
from .structs import cuda_struct

_TILE, _BLOCK_VECTORS = 64, 1024
_Copy = cuda_struct("tile/pack.cu", "Copy")
_Arguments = cuda_struct("tile/pack.cu", "PackArguments", _Copy)


def pack(
    builder: Builder,
    matrices: Sequence[Matrix],
    batch: tuple[int, ...],
    *,
    row_major: Sequence[bool] = (False, False),
    bands: Sequence[tuple[int, int] | None] = (None, None),
    spread: Sequence[bool] = (False, False),
) -> list[Matrix]:
    """One or two matrices of one dtype as engines can read them, copied where they need it.

    A copy keeps the orientation of its source, unless `row_major` is asked for. Of a matrix with a band,
    only the part near that is copied. One to `spread` is always copied, to lines that start on cache lines.
    """
    usable, copies, sources, targets = [], [], [], []
    for matrix, by_rows, band, spreads in zip(matrices, row_major, bands, spread, strict=False):
        if is_readable(matrix, by_rows) and not spreads:
            usable.append(matrix)
            continue
        low, high = band or (-matrix.rows, matrix.cols)
        by_columns = packs_by_columns(matrix, by_rows)
        if by_columns:
            matrix, low, high = matrix.transposed, -high, -low
        sizes = matrix.own_sizes(batch)
        packed = builder.matrix(
            "packed", matrix.dtype, sizes, matrix.rows, matrix.cols, _pitch(matrix, spreads)
        )
        tiles = block_count(matrix, math.prod(sizes))
        copies.append(
            _Copy(Strides.of(matrix), Strides.of(packed), sizes, tiles, matrix.rows, matrix.cols, low, high)
        )
        sources.append(matrix.pointer(sizes))
        # Whole vectors are written, so the padding is too.
        targets.append(packed._replace(cols=packed.row_stride).pointer(sizes, writes=True))
        usable.append(packed.transposed if by_columns else packed)
    if blocks := sum(copy.tiles for copy in copies):
        itemsize = matrices[0].dtype.itemsize
        unused: list[Pointer | None] = [None] * (2 - len(copies))
        code = program("pack", "tile/pack.cu", f"{itemsize}-byte elements", _Arguments, kBytes=itemsize)
        values = *sources, *unused, *targets, *unused
        builder.launch_helper(code, blocks, 256, _Arguments(copies=tuple(copies)), values)
    return usable


def is_readable(matrix: Matrix, row_major: bool) -> bool:
    return matrix.vector_rows if row_major else matrix.has_vector_lines


def block_count(matrix: Matrix, count: int) -> int:
    """Of the row-major copy of so many matrices."""
    if matrix.col_stride == 1:
        vectors = count * matrix.rows * ceil_div(matrix.cols * matrix.dtype.itemsize, VECTOR_BYTES)
        return ceil_div(vectors, _BLOCK_VECTORS)
    return count * ceil_div(matrix.rows, _TILE) * ceil_div(matrix.cols, _TILE)


def packs_by_columns(matrix: Matrix, row_major: bool) -> bool:
    if row_major:
        return False
    # Padding short lines to a whole vector would multiply the size of the copy.
    if min(matrix.rows, matrix.cols) * matrix.dtype.itemsize < VECTOR_BYTES:
        return matrix.cols < matrix.rows
    return matrix.row_stride == 1


def _pitch(matrix: Matrix, spreads: bool) -> int:
    itemsize = matrix.dtype.itemsize
    # Long rows start on cache lines, where the padding costs little.
    multiple = (
        LINE_BYTES if spreads or matrix.cols * itemsize > 2 * LINE_BYTES else VECTOR_BYTES
    ) // itemsize
    return ceil_div(matrix.cols, multiple) * multiple
