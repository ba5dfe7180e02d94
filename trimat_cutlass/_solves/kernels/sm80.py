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
_SPLIT_BYTES = 2 * TILE * LINE_BYTES  # of a `SplitProduct`
_STREAMED_ELEMENTS = 52 * _THREADS  # for each column of tiles: a triangle by warps, and a square
_MOST_STREAM_BYTES = 2**24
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
    step: Substitution | Factorization,
    name: str,
    left_row_major: bool,
    right_row_major: bool,
    blocks_per_sm: int | None = None,
    wgmma: bool = False,
    streams: bool = False,
) -> tuple[Program, int, int]:
    """With the bytes of its triangle and of its ring."""
    dtype, multi_tile, upper = step.x.dtype, step.x.rows > TILE, isinstance(step, Substitution) and step.upper
    depth = LINE_BYTES // dtype.itemsize
    triangle = _staged(dtype, right_row_major, TILE)
    stage = _staged(dtype, left_row_major, depth) + _staged(dtype, right_row_major, depth)
    code = solve_program(
        step,
        name,
        "mk"[left_row_major]
        + "mk"[right_row_major]
        + " upper" * upper
        + ", one tile" * (not multi_tile)
        + ", streamed" * streams
        + f", {blocks_per_sm} to an SM" * bool(blocks_per_sm),
        kLeftRowMajor=left_row_major,
        kRightRowMajor=right_row_major,
        kReversed=upper,
        kMultiTile=multi_tile,
        kDiagonalBytes=_diagonal_bytes(dtype),
        kTriangleElements=triangle,
        kStageElements=stage,
        kBlocksPerSM=blocks_per_sm or _BLOCKS_PER_SM[dtype][multi_tile],
        kWgmma=wgmma,
        kStreams=streams,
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


def _is_bound_by_work(matrices: int, tiles: int, card: Card) -> bool:
    """Otherwise a third block on an SM only slows the jobs on the critical path."""
    return matrices * (tiles - 1) > 1.75 * card.sm_count or matrices * tiles**2 > 48 * card.sm_count


def factor(step: Factorization, builder: Builder) -> None:
    dtype, row_major, card = step.x.dtype, not is_column_major(step.x), builder.card
    matrices, tiles = math.prod(step.batch), ceil_div(step.x.rows, TILE)
    slot_bytes = matrices * _STREAMED_ELEMENTS * dtype.itemsize
    streams = (
        matrices <= _HANDOFF_PATHS * card.sm_count and 0 < (tiles - 1) * slot_bytes <= _MOST_STREAM_BYTES
    )
    wgmma = tiles > 1 and dtype == torch.float32 and card.capability == 90
    blocks_per_sm = 3 if wgmma and (not streams or _is_bound_by_work(matrices, tiles, card)) else None
    code, _, ring = _program(step, "sm80_factor", row_major, row_major, blocks_per_sm, wgmma, streams)
    shared_bytes = wgmma * _SPLIT_BYTES + DATAFLOW_SHARED_BYTES + max(_diagonal_bytes(dtype), ring)
    sequences, slots = matrices * tiles, streams * (tiles - 1)
    cleared = min(slots, 2)  # the kernel clears the others
    zeros = (
        (4 * (1 + 2 * sequences), cleared * slot_bytes, (slots - cleared) * slot_bytes) if tiles > 1 else ()
    )
    launch(builder, step, code, sequences * (tiles + 1) // 2, _THREADS, shared_bytes, *zeros)
