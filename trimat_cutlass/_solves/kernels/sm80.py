"""`sm80`: a whole step in one launch of tiles on tensor cores, by custom_kernels/solves/sm80_*.cu."""

import math

import torch

from ..._jit.spec import Card, Program
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.matrix import Matrix
from ..._plan.move import is_column_major
from ..problem import Factorization, Substitution
from .launches import DATAFLOW_SHARED_BYTES, launch, solve_program

TILE = 64
_THREADS = 128
_STAGES = 2
# For a matrix of one tile, and of more.
_BLOCKS_PER_SM = {torch.float32: (5, 2), torch.float64: (3, 2)}
# With more critical paths than this for each SM, others run while one waits, and a handoff only adds traffic.
_HANDOFF_PATHS = 1.0
# A step of the critical path, and an SM's time for a thin tile.
_MICROSECONDS = {torch.float32: (4.0, 1.5), torch.float64: (5.0, 2.2)}


def _staged(dtype: torch.dtype, row_major: bool, depth: int) -> int:
    """The elements of a `Staged` tile."""
    return TILE * (depth + 8) if row_major else depth * (TILE + 16 // dtype.itemsize)


def _diagonal_bytes(dtype: torch.dtype) -> int:
    """The size of `Diagonal`."""
    return (_staged(dtype, True, TILE) + 3 * TILE) * dtype.itemsize + 16


def _program(
    step: Substitution | Factorization, name: str, left_row_major: bool, right_row_major: bool
) -> tuple[Program, int, int]:
    """With the bytes of its triangle and of its ring."""
    dtype, multi_tile, upper = step.x.dtype, step.x.rows > TILE, isinstance(step, Substitution) and step.upper
    depth = LINE_BYTES // dtype.itemsize
    triangle = _staged(dtype, right_row_major, TILE)
    stage = _staged(dtype, left_row_major, depth) + _staged(dtype, right_row_major, depth)
    code = solve_program(
        step,
        name,
        "mk"[left_row_major] + "mk"[right_row_major] + " upper" * upper + ", one tile" * (not multi_tile),
        kLeftRowMajor=left_row_major,
        kRightRowMajor=right_row_major,
        kReversed=upper,
        kMultiTile=multi_tile,
        kDiagonalBytes=_diagonal_bytes(dtype),
        kTriangleElements=triangle,
        kStageElements=stage,
        kBlocksPerSM=_BLOCKS_PER_SM[dtype][multi_tile],
    )
    return code, triangle * dtype.itemsize, multi_tile * _STAGES * stage * dtype.itemsize


def thin_microseconds(x: Matrix, batch: tuple[int, ...], dtype: torch.dtype, card: Card) -> float:
    """Of a substitution with few columns: the longer of its critical path and its tiles."""
    steps = ceil_div(x.rows, TILE)
    tiles = math.prod(batch) * ceil_div(x.cols, TILE) * steps * (steps + 1) / 2 / card.sm_count
    step, tile = _MICROSECONDS[dtype]
    return max(steps * step, tiles * tile)


def _handoff_bytes(paths: int, dtype: torch.dtype, card: Card) -> int:
    return paths * 4 * TILE**2 * dtype.itemsize if paths <= _HANDOFF_PATHS * card.sm_count else 0


def substitute(step: Substitution, builder: Builder) -> None:
    a, x = step.a, step.x
    sequences, steps = math.prod(step.batch) * ceil_div(x.cols, TILE), ceil_div(x.rows, TILE)
    code, triangle, ring = _program(step, "sm80_substitute", is_column_major(x), not is_column_major(a))
    zeros = (4 * (1 + sequences), _handoff_bytes(sequences, x.dtype, builder.card)) if steps > 1 else ()
    launch(builder, step, code, sequences * steps, _THREADS, DATAFLOW_SHARED_BYTES + triangle + ring, *zeros)


def factor(step: Factorization, builder: Builder) -> None:
    dtype, row_major = step.x.dtype, not is_column_major(step.x)
    matrices, tiles = math.prod(step.batch), ceil_div(step.x.rows, TILE)
    code, _, ring = _program(step, "sm80_factor", row_major, row_major)
    sequences, shared_bytes = matrices * tiles, DATAFLOW_SHARED_BYTES + max(_diagonal_bytes(dtype), ring)
    zeros = (4 * (1 + 2 * sequences), _handoff_bytes(matrices, dtype, builder.card)) if tiles > 1 else ()
    launch(builder, step, code, sequences * (tiles + 1) // 2, _THREADS, shared_bytes, *zeros)
