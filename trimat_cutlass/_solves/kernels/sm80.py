"""`sm80`: a whole step in one launch of tiles on tensor cores, by custom_kernels/solves/sm80_*.cu."""

import functools
import math

import torch

from ..._jit.spec import Program
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..problem import Factorization, Substitution
from .launches import CHAIN_SHARED_BYTES, launch, program
from .move import is_column_major

TILE = 64
_THREADS = 128
_STAGES = 2
_UNROLL = 1
_BLOCKS_PER_MULTIPROCESSOR = {torch.float32: 3, torch.float64: 2}


def _staged(dtype: torch.dtype, row_major: bool, depth: int) -> int:
    """The elements of a `Staged` tile."""
    return TILE * (depth + 8) if row_major else depth * (TILE + 16 // dtype.itemsize)


def _diagonal_bytes(dtype: torch.dtype) -> int:
    """The size of `Diagonal`."""
    return (_staged(dtype, True, TILE) + 3 * TILE) * dtype.itemsize + 16


@functools.cache
def _program(
    name: str, dtype: torch.dtype, left_row_major: bool, right_row_major: bool, upper: bool = False
) -> tuple[Program, int, int]:
    """With the bytes of its triangle and of its ring."""
    depth = LINE_BYTES // dtype.itemsize
    triangle = _staged(dtype, right_row_major, TILE)
    stage = _staged(dtype, left_row_major, depth) + _staged(dtype, right_row_major, depth)
    code = program(
        name,
        dtype,
        "mk"[left_row_major] + "mk"[right_row_major] + " upper" * upper,
        kLeftRowMajor=left_row_major,
        kRightRowMajor=right_row_major,
        kReversed=upper,
        kStages=_STAGES,
        kUnroll=_UNROLL,
        kDiagonalBytes=_diagonal_bytes(dtype),
        kTriangleElements=triangle,
        kStageElements=stage,
        kBlocksPerMultiprocessor=_BLOCKS_PER_MULTIPROCESSOR[dtype],
    )
    return code, triangle * dtype.itemsize, _STAGES * stage * dtype.itemsize


def substitute(step: Substitution, builder: Builder) -> None:
    a, x = step.a, step.x
    orientations = is_column_major(x), not is_column_major(a)
    code, triangle, ring = _program("sm80_substitute", x.dtype, *orientations, step.upper)
    sequences, steps = math.prod(step.batch) * ceil_div(x.cols, TILE), ceil_div(x.rows, TILE)
    shared_bytes = CHAIN_SHARED_BYTES + triangle + ring * (steps > 1)
    launch(builder, step, code, sequences * steps, _THREADS, shared_bytes, 4 * (1 + sequences) * (steps > 1))


def factor(step: Factorization, builder: Builder) -> None:
    row_major = not is_column_major(step.x)
    code, _, ring = _program("sm80_factor", step.x.dtype, row_major, row_major)
    tiles = ceil_div(step.x.rows, TILE)
    sequences = math.prod(step.batch) * tiles
    shared_bytes = CHAIN_SHARED_BYTES + max(_diagonal_bytes(step.x.dtype), ring * (tiles > 1))
    blocks = sequences * (tiles + 1) // 2
    launch(builder, step, code, blocks, _THREADS, shared_bytes, 4 * (1 + sequences) * (tiles > 1))
