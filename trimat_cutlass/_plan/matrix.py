"""Where the matrices of a call lie in memory, with the batch reduced to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import methodcaller, mul
from typing import Any, NamedTuple

import torch

from .._jit.spec import Pointer, Repeat

VECTOR_BYTES = 16
# A tensor map has five dimensions, and a matrix takes two.
BATCH_RANK = 3
_MAX_BATCH = 2**31 - 1
_new: Any = tuple.__new__  # a third of the time of a named tuple's own constructor


class Matrix(NamedTuple):
    """A batch of matrices. Strides count elements, and are 0 along a dimension of size 1."""

    slot: str  # the pointer of the call, or the buffer, in which it lies
    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...]
    aligned: bool  # whether it starts on a 16-byte boundary
    offset: int = 0  # of its start within the slot, in bytes
    conj: bool = False  # whether memory holds the conjugates of its entries. Never set for a real dtype.

    @classmethod
    def of(cls, slot: str, tensor: torch.Tensor) -> Matrix:
        """Describes a tensor of two or more dimensions. A meta tensor starts at address 0."""
        shape = tensor.shape
        steps = [0 if size == 1 else stride for size, stride in zip(shape, tensor.stride(), strict=True)]
        aligned = tensor.data_ptr() % VECTOR_BYTES == 0
        layout = shape[-2], shape[-1], steps[-2], steps[-1], tuple(steps[:-2])
        return cls(slot, tensor.dtype, *layout, aligned, 0, tensor.is_conj())

    def block(self, top: int, left: int, rows: int, cols: int) -> Matrix:
        """The same part of every matrix of the batch."""
        assert 0 <= top <= top + rows <= self.rows and 0 <= left <= left + cols <= self.cols
        moved = (top * self.row_stride + left * self.col_stride) * self.dtype.itemsize
        return self._replace(
            rows=rows,
            cols=cols,
            row_stride=self.row_stride * (rows != 1),
            col_stride=self.col_stride * (cols != 1),
            aligned=self.aligned and moved % VECTOR_BYTES == 0,
            offset=self.offset + moved,
        )

    def batch_part(self, axis: int, start: int, size: int) -> Matrix:
        """Some of the matrices along one dimension of the batch."""
        steps = list(self.batch_strides)
        moved = start * steps[axis] * self.dtype.itemsize
        steps[axis] *= size > 1
        aligned = self.aligned and moved % VECTOR_BYTES == 0
        return self._replace(batch_strides=tuple(steps), aligned=aligned, offset=self.offset + moved)

    def pointer(self, batch: Sequence[int], writes: bool = False) -> Pointer:
        """The memory from the first element of a batch of these sizes to the last."""
        slot, dtype, rows, cols, row_stride, col_stride, steps, _, offset, _ = self
        last = (rows - 1) * row_stride + (cols - 1) * col_stride
        if any(steps):
            last += sum(map(mul, batch, steps)) - sum(steps)
        return _new(Pointer, (slot, offset, (last + 1) * dtype.itemsize if rows and cols else 0, writes))

    def own_sizes(self, batch: Sequence[int]) -> tuple[int, ...]:
        """The batch, with 1 where this matrix broadcasts."""
        return tuple(size if step else 1 for size, step in zip(batch, self.batch_strides, strict=True))

    def with_batch_strides(self, steps: tuple[int, ...]) -> Matrix:
        return _new(Matrix, (*self[:6], steps, *self[7:]))

    @property
    def transposed(self) -> Matrix:
        slot, dtype, rows, cols, row_stride, col_stride, steps, aligned, offset, conj = self
        return _new(Matrix, (slot, dtype, cols, rows, col_stride, row_stride, steps, aligned, offset, conj))

    @property
    def conjugated(self) -> Matrix:
        return self._replace(conj=not self.conj) if self.dtype.is_complex else self

    @property
    def adjoint(self) -> Matrix:
        return self.transposed.conjugated

    @property
    def imaginary_diagonal(self) -> Matrix:
        """The memory of those parts of a complex matrix, as a real row."""
        dtype, size = self.dtype.to_real(), min(self.rows, self.cols)
        step, steps = self.row_stride + self.col_stride, tuple(2 * each for each in self.batch_strides)
        layout = 1, size, 0, 2 * step * (size > 1), steps
        return Matrix(self.slot, dtype, *layout, aligned=False, offset=self.offset + dtype.itemsize)

    @property
    def row_major(self) -> bool:
        return self.cols <= 1 or self.col_stride == 1

    @property
    def has_contiguous_lines(self) -> bool:
        """Whether it is row-major or column-major."""
        return self.row_major or self.transposed.row_major

    @property
    def vector_rows(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary, as TMA and cp.async need."""
        _, dtype, rows, cols, row_stride, col_stride, steps, aligned, _, _ = self
        return (
            aligned
            and (cols <= 1 or col_stride == 1)
            and (rows <= 1 or row_stride > 0)
            and math.gcd(row_stride, *steps) * dtype.itemsize % VECTOR_BYTES == 0
        )

    @property
    def has_vector_lines(self) -> bool:
        return self.vector_rows or self.transposed.vector_rows


def halves(length: int) -> list[tuple[int, int]]:
    """The start and the size of each. A long first half is whole tiles, which keeps the second aligned."""
    middle = length // 2 + (-(length // 2) % 128 if length >= 512 else 0)
    return [(0, middle), (middle, length - middle)]


def batch_halves(
    batch: tuple[int, ...], axis: int
) -> list[tuple[tuple[int, ...], Callable[[Matrix], Matrix]]]:
    """The sizes of each half of a batch, and what takes that half of a matrix."""
    return [
        ((*batch[:axis], size, *batch[axis + 1 :]), methodcaller("batch_part", axis, start, size))
        for start, size in halves(batch[axis])
    ]


def merge_batch(shape: Sequence[int], matrices: Sequence[Matrix]) -> tuple[list[int], list[Matrix]]:
    """Drops batch dimensions of size 1, and joins neighbours that every matrix walks as one."""
    if not shape:
        return [], list(matrices)
    sizes: list[int] = []
    strides: list[tuple[int, ...]] = []
    for axis, size in enumerate(shape):
        inner = tuple(matrix.batch_strides[axis] for matrix in matrices)
        if size == 1:
            continue
        if sizes and sizes[-1] * size <= _MAX_BATCH and strides[-1] == tuple(size * step for step in inner):
            sizes[-1], strides[-1] = sizes[-1] * size, inner
        else:
            sizes.append(size)
            strides.append(inner)
    return sizes, [
        matrix.with_batch_strides(tuple([steps[index] for steps in strides]))
        for index, matrix in enumerate(matrices)
    ]


def without_axis(axis: int, sizes: list[int], matrices: Sequence[Matrix]) -> tuple[list[int], list[Matrix]]:
    """Removes a batch dimension that has become rows or columns, so that its strides cannot count again."""
    rest = [x.with_batch_strides(x.batch_strides[:axis] + x.batch_strides[axis + 1 :]) for x in matrices]
    return sizes[:axis] + sizes[axis + 1 :], rest


def fit_batch(
    shape: Sequence[int], matrices: Sequence[Matrix], rank: int = BATCH_RANK
) -> tuple[tuple[int, ...], list[Matrix], tuple[Repeat, ...]]:
    """Exactly `rank` batch dimensions, of fewer than 2**31 matrices, and host loops over the rest."""
    if not shape:
        return (1,) * rank, [x.with_batch_strides((0,) * rank) for x in matrices], ()
    sizes, merged = merge_batch(shape, matrices)
    axes, repeats = list(range(len(sizes))), []
    while len(axes) > rank or math.prod(sizes[axis] for axis in axes) > _MAX_BATCH:
        shortest = min(axes, key=sizes.__getitem__)
        axes.remove(shortest)
        steps = {matrix.slot: matrix.batch_strides[shortest] * matrix.dtype.itemsize for matrix in merged}
        repeats.append(Repeat(sizes[shortest], tuple(steps.items())))
        merged = [m._replace(aligned=m.aligned and steps[m.slot] % VECTOR_BYTES == 0) for m in merged]
    padding = rank - len(axes)
    fitted = [
        matrix.with_batch_strides((0,) * padding + tuple([matrix.batch_strides[axis] for axis in axes]))
        for matrix in merged
    ]
    return (1,) * padding + tuple(sizes[axis] for axis in axes), fitted, tuple(repeats)
