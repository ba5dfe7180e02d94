"""Takes a factor's first columns from the rest of its matrix, by custom_kernels/solves/trailing_update.cu."""

import math

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.move import is_column_major
from ..problem import Factorization
from .launches import launch, solve_program

_TILE = 64
_THREADS = 256


def depth_for(dtype: torch.dtype) -> int:
    """The columns that it takes. What follows them stays aligned to cache lines."""
    return LINE_BYTES // dtype.itemsize


def plan(step: Factorization, builder: Builder) -> None:
    """Those columns of `step.x` are known. The rest gets zeros beside the corner, and their Schur
    complement in its lower triangle.
    """
    dtype, depth = step.x.dtype, depth_for(step.x.dtype)
    tiles = ceil_div(step.x.rows - depth, _TILE)
    blocks = math.prod(step.batch) * tiles * (tiles + 1) // 2
    turns = is_column_major(step.a) != is_column_major(step.x)
    shared_bytes = 2 * depth * (_TILE * dtype.itemsize + VECTOR_BYTES)
    shared_bytes += turns * _TILE * (_TILE + 1) * dtype.itemsize
    code = solve_program(step, "trailing_update", "turned" * turns, kDepth=depth, kTurns=turns)
    launch(builder, step, code, blocks, _THREADS, shared_bytes)
