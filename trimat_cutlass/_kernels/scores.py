"""`sm90_scores`: triangular results of short sums, by custom_kernels/sm90/scores.cu."""

import ctypes
from typing import NamedTuple

from .._jit.spec import Card, Launch, Program, Work, layout_checks
from .._problem import Product, Structure
from . import sm90
from .base import LINE_BYTES, Kernel, ceil_div, config_struct, product_slots
from .engine import (
    LAYOUT_CHECKS,
    EngineArguments,
    engine_arguments,
    is_k_major,
    label,
    precision,
    size_refusal,
    with_readable_operands,
)
from .schedule import squares_in_order
from .tma import operand_map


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
    row_bytes: int = 256
    blocks_per_multiprocessor: int = 2
    streams: bool = True
    burst_bytes: int = 3 << 20
    askers: int = 16
    lead: int = 264
    occupancy: int = 0


def _tile(p: Product) -> Tile:
    return Tile(128, 128, 128) if p.d.dtype.itemsize == 2 else Tile(128, 128, 64, 128)


def _block_bytes(p: Product, tile: Tile) -> int:
    return (tile.rows + tile.cols * (2 if precision(p) == "float32" else 1)) * LINE_BYTES


def _shared_bytes(p: Product, tile: Tile) -> int:
    blocks = ceil_div(p.k * p.dtype.itemsize, LINE_BYTES)
    return tile.rows * tile.row_bytes + blocks * _block_bytes(p, tile) + 8


def _refusal(p: Product, card: Card) -> str | None:
    if p.structure is not Structure.RESULT:
        return "it computes only triangular results"
    if precision(p) not in ("16-bit", "tf32", "float32"):
        return f"it has no form for {precision(p)}"
    if not p.d.row_major:
        return "it stores contiguous rows"
    if reason := sm90.refusal(p, card) or size_refusal(p):
        return reason
    if _shared_bytes(p, _tile(p)) > card.shared_bytes:
        return f"all of k must fit in shared memory, and {p.k} does not"
    return None


def _work(p: Product, card: Card) -> Work:
    tile = _tile(p)
    p, packing = with_readable_operands(p, card, p.tf32)
    schedule = squares_in_order(p, tile.cols)
    strips = tile.cols // tile.rows
    config = config_struct(
        In=p.dtype,
        Out=p.d.dtype,
        kSplit=precision(p) == "float32",
        kAKMajor=is_k_major(p.a),
        kBKMajor=is_k_major(p.b.transposed),
        kTileM=tile.rows,
        kTileN=tile.cols,
        kPassN=tile.pass_cols,
        kRowBytes=tile.row_bytes,
        kBlockBytes=_block_bytes(p, tile),
        kBlocksPerMultiprocessor=tile.blocks_per_multiprocessor,
    )
    matrices = max(tile.burst_bytes // ((p.m + p.n) * p.k * p.dtype.itemsize), 1)
    period = matrices * schedule.per_matrix * strips
    launch = Launch(
        Program("trimat_sm90_scores", label(p, tile), config + '#include "sm90/scores.cu"\n' + _CHECKS),
        max(schedule.jobs * strips, 1),
        2 * tile.rows,
        _Arguments(engine_arguments(p, schedule), tile.streams, matrices, tile.askers, max(min(tile.lead, period - tile.askers), 0)),
        ("null", *product_slots(p)),
        max(_shared_bytes(p, tile), 228 * 1024 // tile.occupancy - 1024 if tile.occupancy else 0),
        (
            operand_map(p.a, p.batch, tile.rows, p.tf32),
            operand_map(p.b.transposed, p.batch, tile.pass_cols, p.tf32),
        ),
        overlaps_previous=True,
    )
    return Work((*packing.launches, launch), packing.workspace, main_index=len(packing.launches))


KERNELS = (Kernel[Product]("sm90_scores", _refusal, _work),)
