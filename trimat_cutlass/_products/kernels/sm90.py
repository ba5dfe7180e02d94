"""`sm90`: the TMA engine of custom_kernels/products/sm90_engine.cu (wgmma) and float64.cu (mma.sync)."""

import functools
import math
from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program, TensorMap, Value
from ..._plan.kernel import LINE_BYTES, config_struct
from ..._plan.matrix import Matrix
from ..._plan.tma import tensor_map
from ..problem import Product, Structure
from .engine import (
    LAYOUT_CHECKS,
    Engine,
    EngineArguments,
    Operands,
    operand_maps,
    output_lines,
    precision,
)
from .estimate import Pace, Speed, comes_from_memory
from .reading import Reading, tf32_reading
from .schedule import Arrangement
from .tiling import can_tile, halves_squares

_WARPGROUP = 128
_CHUNK_BYTES = 64 * LINE_BYTES
_BARRIER_BYTES = 512
_SMALL_TRIANGLE = 512
_EARLY_BLOCKS = 6
_MICROSECONDS_PER_CACHE_LINE = 0.00125  # that one SM's TMA touches
_SHORT_K_BYTES = 4 * LINE_BYTES


def _straddling(p: Product, operand: Matrix) -> float:
    """The share of a block's lines that lie in two cache lines. A packed copy has none."""
    pitch = max(operand.row_stride, operand.col_stride) * p.dtype.itemsize
    if pitch <= 2 * LINE_BYTES or not operand.has_vector_lines:
        return 0
    return 1 - math.gcd(pitch, LINE_BYTES) / LINE_BYTES


class Tile(NamedTuple):
    rows: int
    cols: int
    stages: int
    store_slots: int
    cluster_blocks: int = 1
    blocks_per_sm: int = 1
    warp: tuple[int, int] | None = None  # the rows and columns of a warp, if it multiplies by mma.sync

    @property
    def block_rows(self) -> int:
        return self.rows // self.cluster_blocks

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.warp or (16, self.cols)

    def covers(self, p: Product) -> bool:
        return can_tile(p, self.rows, self.cols) or halves_squares(p, self.rows, self.cols)

    def pace(self, card: Card, speed: Speed, straddling: tuple[float, float]) -> Pace:
        units = max(card.sm_count // self.cluster_blocks, 1)
        workers = units * self.blocks_per_sm
        extra_lines = self.rows * straddling[0] + self.cols * straddling[1]
        if extra_lines and not self.warp:  # float64 showed no such bound
            loading = (
                (self.rows + self.cols + extra_lines) / self.cluster_blocks * _MICROSECONDS_PER_CACHE_LINE
            )
            speed = speed._replace(
                block_alone=max(speed.block_alone, loading), block=max(speed.block, loading)
            )
        return Pace(self.rows, self.cols, self.stages, speed, units, workers, persistent=True)


TILES = {
    "16-bit": (
        Tile(256, 256, 4, 2, cluster_blocks=2),
        Tile(256, 128, 6, 2, cluster_blocks=2),
        Tile(128, 256, 4, 2),
        Tile(128, 192, 4, 4),
        Tile(128, 128, 5, 4),
        Tile(128, 128, 8, 2, cluster_blocks=2),
        Tile(128, 64, 7, 2),
        Tile(64, 128, 4, 2, blocks_per_sm=2),
        Tile(64, 64, 12, 2),
        Tile(64, 64, 5, 2, blocks_per_sm=2),
    ),
    "tf32": (
        Tile(256, 256, 4, 2, cluster_blocks=2),
        Tile(256, 128, 6, 2, cluster_blocks=2),
        Tile(128, 256, 4, 2),
        Tile(128, 128, 5, 4),
        Tile(128, 64, 7, 2),
        Tile(64, 64, 12, 2),
        Tile(64, 64, 5, 2, blocks_per_sm=2),
    ),
    "float32": (
        Tile(128, 128, 4, 2),
        Tile(128, 64, 5, 2),
        Tile(64, 64, 4, 2, blocks_per_sm=2),
    ),
    "float64": (
        Tile(128, 128, 7, 0, warp=(64, 32)),
        Tile(128, 64, 8, 0, warp=(32, 32)),
        Tile(64, 64, 12, 0, warp=(32, 16)),
        Tile(64, 64, 6, 0, blocks_per_sm=2, warp=(32, 32)),
        Tile(32, 64, 12, 0, warp=(16, 16)),
        Tile(32, 32, 12, 0, blocks_per_sm=2, warp=(16, 16)),
    ),
}

# Registers of a (producer, decomposer, consumer) thread, by (warpgroups, blocks an SM).
_REGISTERS = {(3, 1): (56, 56, 224), (2, 2): (56, 56, 200), (4, 1): (40, 56, 208), (3, 2): (40, 56, 144)}


def limit(p: Product, card: Card) -> str | None:
    if card.capability != 90:
        return f"wgmma exists only on sm_90, and this card is sm_{card.capability}"
    if p.sums and p.structure is Structure.OPERAND and p.dtype.itemsize == 8:
        return "in float64 it adds up no batch of triangles"
    if p.k == 0:
        return "TMA cannot describe an empty operand"
    return None


def _fitted_to_short_k(p: Product, tile: Tile) -> tuple[Tile, bool]:
    """The tile, and whether warps store whole rows. A short k is bound by its stores, so they get a stage."""
    if p.summed * p.k * p.dtype.itemsize > _SHORT_K_BYTES or tile.cols not in (128, 256) or tile.warp:
        return tile, False
    if tile.store_slots < 4:
        tile = tile._replace(stages=tile.stages - 1, store_slots=4)
    fits = tile.cols * p.d.dtype.itemsize <= tile.store_slots * LINE_BYTES
    # Unfilled float32 results measured faster through TMA.
    pays = p.d.dtype.itemsize == 2 or p.fills
    return tile, fits and pays and p.d.vector_rows and not p.mirrors


def _can_trim_triangle(p: Product, tile: Tile) -> bool:
    """Whether to read only the live vectors of diagonal blocks, which are much of a small triangle."""
    one_triangle = p.structure is Structure.OPERAND and not p.triangular_b
    small_triangles = one_triangle and max(p.m, p.n, p.k) <= _SMALL_TRIANGLE
    return small_triangles and p.dtype.itemsize == 2 and tile.cluster_blocks == 1


def _tensor_maps(p: Product, tile: Tile, trims: bool) -> tuple[TensorMap, ...]:
    a, b = operand_maps(p, 64 if trims else tile.block_rows, tile.cols // tile.cluster_blocks)
    if tile.warp:
        return a, b
    lines, _ = output_lines(p)
    # A result that TMA cannot address is stored by threads, and its map is never used.
    return a, b, tensor_map(lines, p.batch, LINE_BYTES // p.d.dtype.itemsize) if lines.vector_rows else a


def _launch(
    p: Product,
    card: Card,
    tile: Tile,
    arrangement: Arrangement,
    arguments: EngineArguments,
    values: tuple[Value, ...],
) -> Launch:
    tile, stores_rows = _fitted_to_short_k(p, tile)
    from_memory = comes_from_memory(p) and not p.sums
    trims = from_memory and _can_trim_triangle(p, tile)
    # Even unused, the check for spoiled sums would slow the shortest ones.
    checks = (
        not stores_rows or p.structure is Structure.OPERAND or p.triangular_b or precision(p) == "float32"
    )
    program, threads, shared_bytes = _program(Operands.of(p), tile, stores_rows, trims, checks)
    arguments.early_blocks = max(tile.stages, _EARLY_BLOCKS) if from_memory else 0
    workers = arrangement.workers if p.fills else max(min(arrangement.workers, arrangement.schedule.jobs), 1)
    blocks, maps = workers * tile.cluster_blocks, _tensor_maps(p, tile, trims)
    return Launch(program, blocks, threads, arguments, values, shared_bytes, maps, True, tile.cluster_blocks)


@functools.cache
def _program(
    operands: Operands, tile: Tile, stores_rows: bool, trims: bool, checks: bool
) -> tuple[Program, int, int]:
    """With its threads and its shared memory."""
    is_3xtf32 = operands.is_3xtf32
    consumers = tile.block_rows * tile.cols // math.prod(tile.warp_shape) // 4
    warpgroups = 1 + is_3xtf32 + consumers
    stage_bytes = (tile.block_rows + tile.cols * (1 + is_3xtf32)) * LINE_BYTES
    shared_bytes = tile.stages * stage_bytes + consumers * tile.store_slots * _CHUNK_BYTES + _BARRIER_BYTES
    # Two warpgroups with a whole SM would start with more registers than they ask for.
    register_sharers = 2 if warpgroups == 2 else tile.blocks_per_sm
    producer, decomposer, consumer = _REGISTERS[warpgroups, register_sharers]
    if (
        tile.warp and warpgroups == 3
    ):  # float64's producer masks nothing, and its consumers are short of registers
        producer, consumer = 40, 232
    config = config_struct(
        **operands.config(),
        kTileM=tile.rows,
        kTileN=tile.cols,
        kWarpM=tile.warp_shape[0],
        kWarpN=tile.warp_shape[1],
        kCluster=tile.cluster_blocks,
        kConsumers=consumers,
        kStages=tile.stages,
        kTrimsA=trims,
        kChecks=checks,
        kMostTrimmedBlocks=_SMALL_TRIANGLE // 64,
        kStagingBytes=tile.store_slots * _CHUNK_BYTES,
        kStoresRows=stores_rows,
        kSharedBytes=shared_bytes,
        kThreads=warpgroups * _WARPGROUP,
        kBlocksPerSM=register_sharers,
        kProducerRegisters=producer,
        kDecomposerRegisters=decomposer,
        kConsumerRegisters=consumer,
    )
    label = f"{operands.label(tile)}, {tile.stages} stages{', rows' * stores_rows}{', trimmed' * trims}"
    label += ", unchecked" * (not checks)
    text = config + f'#include "products/sm90_{"float64" if tile.warp else "engine"}.cu"\n' + LAYOUT_CHECKS
    return Program("trimat_sm90", label, text), warpgroups * _WARPGROUP, shared_bytes


ENGINE = Engine(
    "sm90",
    TILES,
    _launch,
    limit,
    reading=lambda p: tf32_reading(p) if p.tf32 else Reading(),
    straddling=lambda p: (_straddling(p, p.a), _straddling(p, p.b.transposed)),
)
KERNELS = ENGINE.kernels
