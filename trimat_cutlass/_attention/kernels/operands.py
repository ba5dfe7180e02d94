"""Brings q, k and v into the form that the tensor-core kernels read: aligned rows of a 16-bit type."""

import math
from dataclasses import replace

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div
from ..._plan.matrix import Matrix
from ..._plan.move import move
from ..._plan.pack import pack
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import Attention
from .documents import with_ranges

PANEL = 64  # 16-bit columns in a line of shared memory
_FEW_ROWS = 8  # which would leave the tiles of `pack` nearly empty
_VECTOR = 8  # 16-bit elements
_FILE, _THREADS, _PER_THREAD = "attention/decompose.cu", 256, 8
_DecomposeArguments = cuda_struct(_FILE, "Decomposition")


def piece_count(p: Attention) -> int:
    """How many 16-bit pieces stand for an entry. Two carry 16 bits, where TF32 has 11."""
    if p.dtype != torch.float32:
        return 1
    return 2 if p.tf32 else 3


def padded(size: int) -> int:
    return max(1, ceil_div(size, PANEL)) * PANEL


def prepare_operands(p: Attention, builder: Builder, *, with_queries: bool = True) -> Attention:
    """The problem with its operands replaced by copies where they need one.

    `v` ends at the last key that a query sees.
    """
    return replace(
        with_ranges(p, builder),
        q=prepared(p.q, p, builder) if with_queries else p.q,
        k=p.k and prepared(p.k, p, builder),
        v=p.v and prepared(p.v._replace(rows=p.seen_keys), p, builder),
    )


def prepared(matrix: Matrix, p: Attention, builder: Builder, width: int | None = None) -> Matrix:
    """One operand. `width` is that of each piece of float32, by default the least."""
    if matrix.dtype == torch.float32:
        return _decompose(builder, matrix, p.batch, piece_count(p), width or padded(matrix.cols))
    if matrix.rows > _FEW_ROWS or matrix.vector_rows:
        return pack(builder, [matrix], p.batch, row_major=[True])[0]
    sizes, pitch = matrix.own_sizes(p.batch), matrix.cols + -matrix.cols % _VECTOR
    copy = builder.matrix("packed", matrix.dtype, sizes, matrix.rows, matrix.cols, pitch)
    move(builder, matrix, copy, sizes)
    return copy


def _decompose(builder: Builder, matrix: Matrix, batch: tuple[int, ...], pieces: int, width: int) -> Matrix:
    sizes, rows = matrix.own_sizes(batch), matrix.rows
    target = builder.matrix("decomposed", torch.bfloat16, sizes, rows, pieces * width, pieces * width)
    per_row, per_block = math.prod(sizes) * width, _THREADS * _PER_THREAD
    builder.launch_helper(
        program("attention_decompose", _FILE, f"{pieces} pieces", _DecomposeArguments, kPieces=pieces),
        ceil_div(rows * per_row, per_block),
        _THREADS,
        _DecomposeArguments(0, 0, Strides.of(matrix), sizes, rows, matrix.cols, width, matrix.vector_rows),
        (matrix.pointer(sizes), target.pointer(sizes, writes=True)),
        blocks_per_length=(matrix.slot in ("k", "v")) * per_row / per_block,
    )
    return target
