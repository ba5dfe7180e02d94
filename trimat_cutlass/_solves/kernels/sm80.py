"""`sm80`: a whole step in one launch of tiles on tensor cores, by custom_kernels/solves/sm80_*.cu."""

import math

import torch

from ..._jit.spec import Card, Program
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.move import is_column_major
from ..problem import Factorization, Substitution
from .launches import DATAFLOW_SHARED_BYTES, launch, solve_program

TILE = 64
_STAGES, _COMPLEX_FACTOR_STAGES = 2, 4  # the latter on Hopper, where such a block has a whole SM
_SPLIT_BYTES = 2 * TILE * LINE_BYTES  # of a `SplitProduct`
_MOST_STREAM_BYTES = 2**24
# For a matrix of one tile, and of more.
_BLOCKS_PER_SM = {
    torch.float32: (5, 2),
    torch.float64: (3, 2),
    torch.complex64: (1, 1),
    torch.complex128: (1, 1),
}
# With more critical paths than this for each SM, others run while one waits, and a handoff only adds traffic.
_HANDOFF_PATHS = 1.0
# A step of the critical path, and an SM's time for a thin tile.
_MICROSECONDS = {
    torch.float32: (4.0, 1.5),
    torch.float64: (5.0, 2.2),
    torch.complex64: (7.3, 5.0),
    torch.complex128: (9.8, 5.8),
}


def _threads(dtype: torch.dtype) -> int:
    return 256 if dtype.is_complex else 128


def _streamed_bytes(dtype: torch.dtype) -> int:
    """For each column of tiles: a triangle by the rows of its warps, and a square."""
    return (TILE * (TILE + (8 if dtype.is_complex else 16)) // 2 + TILE**2) * dtype.itemsize


def _staged(dtype: torch.dtype, row_major: bool, depth: int) -> int:
    """The elements of a `Staged` tile."""
    vector = VECTOR_BYTES // dtype.itemsize
    return TILE * (depth + (8 if vector > 1 else 1)) if row_major else depth * (TILE + vector)


def _diagonal_bytes(dtype: torch.dtype) -> int:
    """The size of `Diagonal`."""
    return (_staged(dtype, True, TILE) + 3 * TILE) * dtype.itemsize + 16


def _program(
    step: Substitution | Factorization,
    card: Card,
    name: str,
    left_row_major: bool,
    right_row_major: bool,
    blocks_per_sm: int | None = None,
    wgmma: bool = False,
    streams: bool = False,
) -> tuple[Program, int]:
    """With the bytes of its shared memory."""
    dtype, multi_tile, upper = step.x.dtype, step.x.rows > TILE, isinstance(step, Substitution) and step.upper
    depth, is_factor = max(LINE_BYTES // dtype.itemsize, 16), isinstance(step, Factorization)
    stages = _COMPLEX_FACTOR_STAGES if is_factor and dtype.is_complex and card.capability == 90 else _STAGES
    triangle = _staged(dtype, right_row_major, TILE)
    stage = _staged(dtype, left_row_major, depth) + _staged(dtype, right_row_major, depth)
    ring_bytes = multi_tile * stages * stage * dtype.itemsize
    own_bytes = _diagonal_bytes(dtype) if is_factor else triangle * dtype.itemsize
    shares_ring = is_factor or DATAFLOW_SHARED_BYTES + own_bytes + ring_bytes > card.shared_bytes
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
        kDepth=depth,
        kStages=stages,
        kSharesRing=shares_ring,
        kTriangleElements=triangle,
        kStageElements=stage,
        kBlocksPerSM=blocks_per_sm or _BLOCKS_PER_SM[dtype][multi_tile],
        kWgmma=wgmma,
        kStreams=streams,
    )
    tiles_bytes = max(own_bytes, ring_bytes) if shares_ring else own_bytes + ring_bytes
    return code, wgmma * (1 + dtype.is_complex) * _SPLIT_BYTES + DATAFLOW_SHARED_BYTES + tiles_bytes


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
    code, shared_bytes = _program(
        step, builder.card, "sm80_substitute", is_column_major(x), not is_column_major(a)
    )
    zeros = (4 * (1 + sequences), _handoff_bytes(sequences, x.dtype, builder.card)) if steps > 1 else ()
    launch(builder, step, code, sequences * steps, _threads(x.dtype), shared_bytes, *zeros)


def _is_bound_by_work(matrices: int, tiles: int, card: Card) -> bool:
    """Otherwise a third block on an SM only slows the jobs on the critical path."""
    return matrices * (tiles - 1) > 1.75 * card.sm_count or matrices * tiles**2 > 48 * card.sm_count


def factor(step: Factorization, builder: Builder) -> None:
    dtype, row_major, card = step.x.dtype, not is_column_major(step.x), builder.card
    matrices, tiles = math.prod(step.batch), ceil_div(step.x.rows, TILE)
    slot_bytes = matrices * _streamed_bytes(dtype)
    streams = (
        matrices <= _HANDOFF_PATHS * card.sm_count and 0 < (tiles - 1) * slot_bytes <= _MOST_STREAM_BYTES
    )
    wgmma = tiles > 1 and dtype.to_real() == torch.float32 and card.capability == 90
    is_bound_by_work = not streams or _is_bound_by_work(matrices, tiles, card)
    blocks_per_sm = 3 if wgmma and is_bound_by_work and not dtype.is_complex else None
    code, shared_bytes = _program(
        step, card, "sm80_factor", row_major, row_major, blocks_per_sm, wgmma, streams
    )
    sequences, slots = matrices * tiles, streams * (tiles - 1)
    cleared = min(slots, 2)  # the kernel clears the others
    zeros = (
        (4 * (1 + 2 * sequences), cleared * slot_bytes, (slots - cleared) * slot_bytes) if tiles > 1 else ()
    )
    launch(builder, step, code, sequences * (tiles + 1) // 2, _threads(dtype), shared_bytes, *zeros)
