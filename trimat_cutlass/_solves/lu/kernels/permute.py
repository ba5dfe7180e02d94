"""Applies pivots to a matrix, by permutation.cu and gather.cu in custom_kernels/solves/lu/."""

import math

import torch

from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.matrix import Matrix
from ...._plan.move import is_column_major
from ...._plan.program import program
from ...._plan.structs import cuda_struct

_THREADS = 256
_STAGED = 2048  # pivots in shared memory
_RUN = 8
_PermutationArguments = cuda_struct("solves/lu/permutation.cu", "Permutation")
_GatherArguments = cuda_struct("solves/lu/gather.cu", "Gather")


def rows(
    builder: Builder, pivots: Matrix, source: Matrix, target: Matrix, batch: tuple[int, ...], undo: bool
) -> None:
    """`target = P.mT @ source`, which makes the exchanges, or `P @ source`, which undoes them."""
    with builder:
        order = _permutation(builder, pivots, target.rows, pivots.own_sizes(batch), undo).transposed
        values = source.pointer(batch), order.pointer(batch), target.pointer(batch, writes=True)
        matrices = [source._replace(row_stride=0), order._replace(col_stride=0), target]
        if is_column_major(target):
            matrices = [x.transposed for x in matrices]
        height, width = matrices[-1].rows, matrices[-1].cols
        strides = map(Strides.of, matrices)
        numbers = source.row_stride, batch, height, width, source.conj != target.conj
        arguments = _GatherArguments(*[None] * 3, *strides, *numbers)
        label, file = dtype_name(target.dtype), "solves/lu/gather.cu"
        code = program("solve_lu_gather", file, label, _GatherArguments, T=target.dtype, kRun=_RUN)
        blocks = ceil_div(math.prod(batch) * ceil_div(height, _RUN) * width, _THREADS)
        builder.launch_helper(code, blocks, _THREADS, arguments, values)


def _permutation(builder: Builder, pivots: Matrix, n: int, batch: tuple[int, ...], inverse: bool) -> Matrix:
    order, threads = builder.matrix("order", torch.int32, batch, 1, n, n), min(n + -n % 32, _THREADS)
    file = "solves/lu/permutation.cu"
    code = program("solve_lu_permutation", file, "int32", _PermutationArguments, kStaged=_STAGED)
    arguments = _PermutationArguments(None, None, Strides.of(pivots), batch, n, pivots.cols, inverse)
    values = pivots.pointer(batch), order.pointer(batch, writes=True)
    shared_bytes = 4 * min(pivots.cols + -pivots.cols % 32, _STAGED)
    blocks = math.prod(batch) * ceil_div(n, threads)
    builder.launch_helper(code, blocks, threads, arguments, values, shared_bytes)
    return order
