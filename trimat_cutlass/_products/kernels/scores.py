"""`sm90_scores`: large results of short sums, by custom_kernels/products/sm90_scores.cu."""

import ctypes
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, LINE_BYTES, Kernel, ceil_div, config_struct, dtype_features
from ..problem import Product, Structure, structure_features
from . import sm90
from .arguments import product_values
from .effort import Effort, work_share
from .engine import (
    LAYOUT_CHECKS,
    EngineArguments,
    Operands,
    engine_arguments,
    operand_maps,
    precision,
    size_refusal,
)
from .estimate import L2_BYTES
from .reading import Reading, copies, with_readable_operands
from .schedule import squares_in_order

_BURST_BYTES = 1 << 20  # of operands; three times that where `fill` keeps memory busier with writes
_BURST_ASKERS = 32
_RESERVED_SHARED_BYTES = 1024  # of each block


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("engine", EngineArguments),
        ("streams", ctypes.c_int32),
        *((f"burst_{name}", ctypes.c_uint32) for name in ("matrices", "askers", "lead")),
    )


_CHECKS = LAYOUT_CHECKS + layout_checks(_Arguments, "trimat::sm90::ScoresArguments")


class Tile(NamedTuple):
    rows: int
    cols: int
    pass_cols: int
    row_bytes: int  # that a warp stores at once
    blocks_per_sm: int  # as far as registers go


class _Tiles(NamedTuple):
    usual: Tile
    wide: Tile  # for unaligned rows, where memory pays for every piece's ends


_TO_16_BITS = _Tiles(Tile(64, 128, 128, 256, 4), Tile(64, 256, 256, 512, 2))
_TO_32_BITS = _Tiles(Tile(64, 128, 64, 256, 4), Tile(64, 128, 128, 512, 4))
_3XTF32 = _Tiles(Tile(128, 128, 64, 128, 2), Tile(128, 128, 64, 256, 2))


def beats_engine(p: Product) -> bool:
    """The engine loads the next tile's operands early, which counts once k is long or the result small."""
    longest = (32 if precision(p) == "float32" else 64) * (2 if p.fills or p.d.dtype != p.dtype else 1)
    if p.fills or p.d.dtype.itemsize == 2:
        return p.k <= longest and _written_bytes(p) >= L2_BYTES // (2 if p.fills else 4)
    return p.k <= longest and _written_bytes(p) > L2_BYTES


def _written_bytes(p: Product) -> int:
    return p.batch_count * p.m * p.n * p.d.dtype.itemsize // (1 if p.writes_all else 2)


def _outgrows_cache(p: Product) -> bool:
    return _written_bytes(p) > L2_BYTES * 3 // 4


def _tile(p: Product, card: Card) -> Tile:
    is_3xtf32 = precision(p) == "float32"
    usual, wide = _3XTF32 if is_3xtf32 else _TO_16_BITS if p.d.dtype.itemsize == 2 else _TO_32_BITS
    has_room = _shared_bytes(p, wide) * (1 if is_3xtf32 else 2) <= card.shared_bytes
    return wide if not p.d.vector_rows and _outgrows_cache(p) and has_room else usual


def _block_bytes(p: Product, tile: Tile) -> int:
    return (tile.rows + tile.cols * (2 if precision(p) == "float32" else 1)) * LINE_BYTES


def _shared_bytes(p: Product, tile: Tile) -> int:
    blocks = ceil_div(p.k * p.dtype.itemsize, LINE_BYTES)
    return tile.rows * tile.row_bytes + blocks * _block_bytes(p, tile) + 8


def _limit(p: Product, card: Card) -> str | None:
    if not p.d.row_major:
        return "it stores contiguous rows"
    if p.mirrors and precision(p) == "float32":
        return "it computes both halves of a symmetric result, which would differ in float32"
    if reason := sm90.limit(p, card) or size_refusal(p):
        return reason
    if _shared_bytes(p, _tile(p, card)) > card.shared_bytes:
        return f"all of k must fit in shared memory, and {p.k} does not"
    return None


def _resident_blocks(p: Product, card: Card, tile: Tile) -> tuple[int, int]:
    """The blocks on an SM, and the shared memory that each asks for."""
    room, needed = card.shared_bytes + _RESERVED_SHARED_BYTES, _shared_bytes(p, tile)
    blocks = min(room // (needed + _RESERVED_SHARED_BYTES), tile.blocks_per_sm)
    if not (p.fills and p.d.vector_rows and _outgrows_cache(p)):
        return blocks, needed
    # Blocks that only fill flood memory's queues, and every read waits behind them. Fewer are faster.
    blocks = min(blocks, 3 if p.d.dtype.itemsize == 2 else 2)
    return blocks, room // blocks - _RESERVED_SHARED_BYTES


def _arguments(p: Product, tile: Tile, lead: int) -> _Arguments:
    schedule = squares_in_order(p, tile.cols)
    burst_bytes, matrix_bytes = _BURST_BYTES * (3 if p.fills else 1), (p.m + p.n) * p.k * p.dtype.itemsize
    matrices = max(burst_bytes // matrix_bytes, 1)
    period = matrices * schedule.per_matrix * tile.cols // tile.rows
    askers = min(_BURST_ASKERS, period) if _outgrows_cache(p) and matrix_bytes <= 6 * _BURST_BYTES else 0
    # Unfilled, only a large matrix pushes its own operands out of L2.
    streams = _outgrows_cache(p) and (p.writes_all or _written_bytes(p) // p.batch_count > L2_BYTES // 8)
    return _Arguments(engine_arguments(p, schedule), streams, matrices, askers, min(lead, period - askers))


def _plan(p: Product, builder: Builder) -> None:
    card = builder.card
    tile = _tile(p, card)
    p = with_readable_operands(p, builder, Reading(k_major=(p.tf32, p.tf32)))
    if p.mirrors:  # its halves are the same products in the same order
        p = replace(p, structure=Structure.DENSE)
    config = config_struct(
        **Operands.of(p).config(),
        kTileM=tile.rows,
        kTileN=tile.cols,
        kPassN=tile.pass_cols,
        kRowBytes=tile.row_bytes,
        kBlockBytes=_block_bytes(p, tile),
        kBlocksPerSM=tile.blocks_per_sm,
    )
    resident, shared_bytes = _resident_blocks(p, card, tile)
    arguments = _arguments(p, tile, lead=resident * card.sm_count)
    launch = Launch(
        Program(
            "trimat_sm90_scores",
            f"{Operands.of(p).label(tile)}, {tile.row_bytes}-byte rows",
            config + '#include "products/sm90_scores.cu"\n' + _CHECKS,
        ),
        max(arguments.engine.schedule.jobs * tile.cols // tile.rows, 1),
        2 * tile.rows,
        arguments,
        (None, *product_values(p)),
        shared_bytes,
        operand_maps(p, tile.rows, tile.pass_cols),
        dependent_launch=True,
    )
    builder.launch(launch)


_FEATURES = dtype_features(*HALF_TYPES, torch.float32) | structure_features(
    Structure.DENSE, Structure.RESULT, Structure.SYMMETRIC
)
KERNELS = (Kernel[Product]("sm90_scores", _FEATURES, _plan, _limit),)


def enter(p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    if KERNELS[0].refusal(p, card):
        return None
    tile, blocks = _tile(p, card), ceil_div(p.k * p.dtype.itemsize, LINE_BYTES)
    tiles = p.batch_count * ceil_div(p.m, tile.rows) * ceil_div(p.n, tile.cols) * tile.cols / 128
    computed = tiles * (work_share(p, tile.cols) if p.structure is Structure.RESULT else 1)
    alone = computed * blocks / _resident_blocks(p, card, tile)[0]
    needed = copies(p, Reading(k_major=(p.tf32, p.tf32)))
    return KERNELS[0], Effort(blocks, tiles if p.fills else computed, computed * blocks, alone, copies=needed)
