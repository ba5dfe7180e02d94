"""`vector`: one or four right-hand sides at a time on CUDA cores, by custom_kernels/solves/vector.cu."""

import math
from typing import NamedTuple

import torch

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.move import is_column_major
from ..problem import Substitution
from .launches import DATAFLOW_SHARED_BYTES, launch, solve_program

_MOST_WARPS = 4  # that solve
BLOCK_ORDER = 32 * _MOST_WARPS
_RING_BYTES = 16  # for each element of a square
# By the systems of a warp, in float32: its step of the critical path, and an SM's time for a square of
# 32 x 32 and for solving one.
_MICROSECONDS = {1: (0.55, 0.14, 0.0), 4: (0.95, 0.15, 0.12)}


class Layout(NamedTuple):
    microseconds: float
    columns: int  # of a warp
    blocks: int
    handoff_bytes: int


def _stages(dtype: torch.dtype) -> int:
    return max(_RING_BYTES // dtype.itemsize, 2)


def _square_elements(dtype: torch.dtype) -> int:
    return 32 * (32 + VECTOR_BYTES // dtype.itemsize)


def _most_warps(dtype: torch.dtype, card: Card) -> int:
    ring_bytes = _stages(dtype) * _square_elements(dtype) * dtype.itemsize
    return _MOST_WARPS if _MOST_WARPS * ring_bytes < card.shared_bytes else _MOST_WARPS // 2


def layout(x: Matrix, batch: tuple[int, ...], dtype: torch.dtype, card: Card) -> Layout:
    order = 32 * _most_warps(dtype, card)
    chunks, steps = ceil_div(x.rows, 32), ceil_div(x.rows, order)

    def with_columns(columns: int) -> Layout:
        sequences = math.prod(batch) * ceil_div(x.cols, columns)
        step, square, solve = _MICROSECONDS[columns]
        busy = sequences / card.sm_count * chunks * ((chunks + 1) / 2 * square + solve)
        busy *= dtype.itemsize / 6 if dtype.is_complex else 1  # more work for each byte, and fewer blocks
        # Every entry that one block hands to the next takes twice its own size.
        handoff_bytes = sequences * (steps - 1) * order * columns * 2 * dtype.itemsize
        return Layout(
            max(chunks * step, busy) * dtype.itemsize / 4, columns, sequences * steps, handoff_bytes
        )

    return min(map(with_columns, _MICROSECONDS))


def substitute(step: Substitution, builder: Builder) -> None:
    chunks, dtype = ceil_div(step.a.rows, 32), step.x.dtype
    _, columns, blocks, handoff_bytes = layout(step.x, step.batch, dtype, builder.card)
    most_warps, stages, square = _most_warps(dtype, builder.card), _stages(dtype), _square_elements(dtype)
    warps, row_major = min(chunks, most_warps), not is_column_major(step.a)
    elements = 32 * most_warps * columns + warps * min(stages, chunks) * square
    code = solve_program(
        step,
        "vector",
        f"{'mk'[row_major]}{' upper' * step.upper} by {columns}",
        kColumns=columns,
        kWarps=most_warps,
        kStages=stages,
        kRowMajor=row_major,
        kReversed=step.upper,
        kSquareElements=square,
    )
    threads, zeros = 32 * (warps + bool(handoff_bytes)), (4, handoff_bytes) if handoff_bytes else ()
    launch(builder, step, code, blocks, threads, DATAFLOW_SHARED_BYTES + elements * dtype.itemsize, *zeros)
