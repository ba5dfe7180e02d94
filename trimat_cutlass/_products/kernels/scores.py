"""`sm90_scores`: large results of short sums, by custom_kernels/products/sm90_scores.cu."""

import ctypes
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, LINE_BYTES, RESERVED_SHARED_BYTES, ceil_div, dtype_traits
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import L2_BYTES, Product, Structure, structure_traits
from . import sm90
from .arguments import EngineArguments, engine_arguments, product_values
from .engine import Operands, operand_maps, size_refusal
from .modeled import single_kernel
from .reading import Reading, copy_features, with_readable_operands
from .schedule import squares_in_order
from .tiling import work_share

_BURST_BYTES = 1 << 20  # of operands; three times that where `fill` keeps memory busier with writes
_BURST_ASKERS = 32
_Arguments = cuda_struct("products/sm90_scores.cu", "sm90::ScoresArguments", EngineArguments)


class Passes(NamedTuple):
    """A tile, which a block computes in passes over its columns."""

    rows: int
    cols: int
    pass_cols: int
    row_bytes: int  # that a warp stores at once
    blocks_per_sm: int  # as far as registers go


class _Tiles(NamedTuple):
    usual: Passes
    wide: Passes  # for unaligned rows, where memory pays for every piece's ends


_TO_16_BITS = _Tiles(Passes(64, 128, 128, 256, 4), Passes(64, 256, 256, 512, 2))
_TO_32_BITS = _Tiles(Passes(64, 128, 64, 256, 4), Passes(64, 128, 128, 512, 4))
_3XTF32 = _Tiles(Passes(128, 128, 64, 128, 2), Passes(128, 128, 64, 256, 2))


def _written_bytes(p: Product) -> int:
    return p.batch_count * p.m * p.n * p.d.dtype.itemsize // (1 if p.writes_all else 2)


def outgrows_cache(p: Product) -> bool:
    return _written_bytes(p) > L2_BYTES * 3 // 4


def _tile(p: Product, card: Card) -> Passes:
    is_3xtf32 = p.precision == "float32"
    usual, wide = _3XTF32 if is_3xtf32 else _TO_16_BITS if p.d.dtype.itemsize == 2 else _TO_32_BITS
    has_room = _shared_bytes(p, wide) * (1 if is_3xtf32 else 2) <= card.shared_bytes
    return wide if not p.d.vector_rows and outgrows_cache(p) and has_room else usual


def _block_bytes(p: Product, tile: Passes) -> int:
    return (tile.rows + tile.cols * (2 if p.precision == "float32" else 1)) * LINE_BYTES


def _shared_bytes(p: Product, tile: Passes) -> int:
    blocks = ceil_div(p.k * p.dtype.itemsize, LINE_BYTES)
    return tile.rows * tile.row_bytes + blocks * _block_bytes(p, tile) + 8


def _reading(p: Product) -> Reading:
    return Reading(k_major=(p.tf32, p.tf32), by_tma=True)


def _limit(p: Product, card: Card) -> str | None:
    if not p.d.row_major:
        return "it stores contiguous rows"
    if p.mirrors and p.precision == "float32":
        return "it computes both halves of a symmetric result, which would differ in float32"
    if reason := sm90.limit(p, card) or size_refusal(p):
        return reason
    if _shared_bytes(p, _tile(p, card)) > card.shared_bytes:
        return f"all of k must fit in shared memory, and {p.k} does not"
    return None


def _resident_blocks(p: Product, card: Card, tile: Passes) -> tuple[int, int]:
    """The blocks on an SM, and the shared memory that each asks for."""
    room, needed = card.shared_bytes + RESERVED_SHARED_BYTES, _shared_bytes(p, tile)
    blocks = min(room // (needed + RESERVED_SHARED_BYTES), tile.blocks_per_sm)
    if not (p.fills and p.d.vector_rows and outgrows_cache(p)):
        return blocks, needed
    # Blocks that only fill flood memory's queues, and every read waits behind them. Fewer are faster.
    blocks = min(blocks, 3 if p.d.dtype.itemsize == 2 else 2)
    return blocks, room // blocks - RESERVED_SHARED_BYTES


def _arguments(p: Product, tile: Passes, lead: int) -> ctypes.Structure:
    schedule = squares_in_order(p, tile.cols)
    burst_bytes, matrix_bytes = _BURST_BYTES * (3 if p.fills else 1), (p.m + p.n) * p.k * p.dtype.itemsize
    matrices = max(burst_bytes // matrix_bytes, 1)
    period = matrices * schedule.per_matrix * tile.cols // tile.rows
    askers = min(_BURST_ASKERS, period) if outgrows_cache(p) and matrix_bytes <= 6 * _BURST_BYTES else 0
    # Unfilled, only a large matrix pushes its own operands out of L2.
    streams = outgrows_cache(p) and (p.writes_all or _written_bytes(p) // p.batch_count > L2_BYTES // 8)
    return _Arguments(engine_arguments(p, schedule), streams, matrices, askers, min(lead, period - askers))


def _plan(p: Product, builder: Builder) -> None:
    card = builder.card
    tile = _tile(p, card)
    p = with_readable_operands(p, builder, _reading(p))
    if p.mirrors:  # its halves are the same products in the same order
        p = replace(p, structure=Structure.DENSE)
    operands = Operands.of(p)
    compiled = program(
        "sm90_scores",
        "products/sm90_scores.cu",
        f"{operands.label(tile.rows, tile.cols)}, {tile.row_bytes}-byte rows",
        _Arguments,
        **operands.config(),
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
        compiled,
        max(arguments.engine.schedule.jobs * tile.cols // tile.rows, 1),
        2 * tile.rows,
        arguments,
        (None, *product_values(p)),
        shared_bytes,
        operand_maps(p, tile.rows, tile.pass_cols),
        dependent_launch=True,
    )
    builder.launch(launch)


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    tile, steps = _tile(p, card), ceil_div(p.k * p.dtype.itemsize, LINE_BYTES)
    tiles = (
        p.batch_count * ceil_div(p.m, tile.rows) * ceil_div(p.n, tile.cols) * tile.cols / 128 / card.sm_count
    )
    computed = tiles * (work_share(p, tile.cols) if p.structure is Structure.RESULT else 1)
    alone = 1 / _resident_blocks(p, card, tile)[0]  # nothing hides the loads of a block that has its SM alone
    masked = (p.structure is Structure.RESULT) * 2 / (p.m / tile.cols + 1)
    jobs, ragged = tiles if p.fills else computed, p.n % tile.cols / p.n
    main = Features(
        "sm90_scores", p.traffic, steps, jobs, computed * steps, alone, p.fills, 1 + ragged, masked
    )
    return main, *copy_features(p, card, _reading(p))


_TRAITS = dtype_traits(*HALF_TYPES, torch.float32) | structure_traits(
    Structure.DENSE, Structure.RESULT, Structure.SYMMETRIC
)
KERNELS = (single_kernel("sm90_scores", _TRAITS, _plan, _limit, _features),)
