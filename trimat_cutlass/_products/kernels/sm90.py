"""`sm90`: the TMA engine of custom_kernels/products/sm90_engine.cu (wgmma) and float64.cu (mma.sync)."""

import ctypes
import functools
import math

from ..._jit.spec import Card, Launch, Program, TensorMap, Value
from ..._plan.kernel import LINE_BYTES
from ..._plan.program import program
from ..._plan.tma import tensor_map
from ..problem import L2_BYTES, Product, Structure
from .arguments import EngineArguments, output_lines
from .engine import Engine, Operands, operand_maps
from .reading import Reading, straddling, tf32_reading
from .tiling import Tile

_WARPGROUP = 128
_CHUNK_BYTES = 64 * LINE_BYTES
_BARRIER_BYTES = 512
_SMALL_TRIANGLE = 512
_EARLY_BLOCKS = 6
_SHORT_K_BYTES = 4 * LINE_BYTES

TILES = {
    "16-bit": (
        Tile(256, 256, 4, cluster_blocks=2),
        Tile(128, 256, 4),
        Tile(128, 192, 4, store_slots=4),
        Tile(128, 128, 5, store_slots=4),
        Tile(128, 128, 8, cluster_blocks=2),
        Tile(128, 64, 7),
        Tile(64, 128, 4, 2),
        Tile(64, 64, 12, is_lone=True),
        Tile(64, 64, 5, 2),
        Tile(64, 64, 5, 2, splits_in_cluster=True),
    ),
    "tf32": (
        Tile(256, 256, 4, cluster_blocks=2),
        Tile(256, 128, 6, cluster_blocks=2),
        Tile(128, 128, 5, store_slots=4),
        Tile(128, 64, 7),
        Tile(64, 64, 12, is_lone=True),
        Tile(64, 64, 5, 2),
        Tile(64, 64, 5, 2, splits_in_cluster=True),
    ),
    "float32": (
        Tile(128, 128, 4),
        Tile(128, 64, 5),
        Tile(64, 64, 4, 2),
        Tile(64, 64, 4, 2, splits_in_cluster=True),
    ),
    "float64": (
        Tile(128, 128, 7, store_slots=0, warp=(64, 32), long_sums=False),
        Tile(128, 64, 8, store_slots=0, warp=(32, 32)),
        Tile(64, 64, 12, store_slots=0, warp=(32, 16)),
        Tile(64, 64, 6, 2, store_slots=0, warp=(32, 32), long_sums=False),
        Tile(32, 64, 12, store_slots=0, warp=(16, 16)),
        Tile(32, 32, 12, 2, store_slots=0, warp=(16, 16)),
        Tile(32, 32, 12, 2, store_slots=0, warp=(16, 16), splits_in_cluster=True),
    ),
}

# Registers of a (producer, decomposer, consumer) thread, by (warpgroups, blocks per SM).
_REGISTERS = {(3, 1): (56, 56, 224), (2, 2): (56, 56, 200), (4, 1): (40, 56, 208), (3, 2): (40, 56, 144)}


def limit(p: Product, card: Card) -> str | None:
    if card.capability != 90:
        return f"wgmma exists only on sm_90, and this card is sm_{card.capability}"
    if p.sums and p.structure is Structure.OPERAND and p.dtype.itemsize == 8:
        return "in float64 it adds up no batch of triangles"
    if p.k == 0:
        return "TMA cannot describe an empty operand"
    return None


def comes_from_memory(p: Product) -> bool:
    """Whether the call moves more than L2 can have kept."""
    rows = 0 if p.structure is Structure.SYMMETRIC else p.m / 2
    return p.batch_count * (p.summed * p.k * (rows + p.n) + p.m * p.n) * p.dtype.itemsize > 1.5 * L2_BYTES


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


def tensor_maps(p: Product, tile: Tile, trims: bool = False) -> tuple[TensorMap, ...]:
    a, b = operand_maps(p, 64 if trims else tile.block_rows, tile.cols // tile.cluster_blocks)
    if tile.warp:
        return a, b
    lines, _ = output_lines(p)
    # A result that TMA cannot address is stored by threads, and its map is never used.
    return a, b, tensor_map(lines, p.batch, LINE_BYTES // p.d.dtype.itemsize) if lines.vector_rows else a


def main_launch(
    p: Product, tile: Tile, workers: int, arguments: EngineArguments, values: tuple[Value, ...]
) -> Launch:
    tile, stores_rows = _fitted_to_short_k(p, tile)
    from_memory = comes_from_memory(p) and not p.sums
    trims = from_memory and _can_trim_triangle(p, tile)
    # Even unused, the check for spoiled sums would slow the shortest ones.
    checks = not stores_rows or p.structure is Structure.OPERAND or p.triangular_b or p.precision == "float32"
    details = (
        ", rows" * stores_rows
        + ", unchecked" * (not checks)
        + ", split in a cluster" * tile.splits_in_cluster
    )
    compiled, threads, shared_bytes = pipeline(
        "float64" if tile.warp else "engine",
        Operands.of(p),
        tile,
        details,
        EngineArguments,
        trims,
        kChecks=checks,
        kStoresRows=stores_rows,
    )
    arguments.early_blocks = max(tile.stages, _EARLY_BLOCKS) if from_memory else 0
    workers = workers if p.fills else max(min(workers, arguments.schedule.jobs), 1)
    blocks, maps = workers * tile.cluster_blocks, tensor_maps(p, tile, trims)
    cluster = tile.cluster_blocks
    if tile.splits_in_cluster:
        blocks, cluster = arguments.schedule.jobs, arguments.schedule.splits
    return Launch(compiled, blocks, threads, arguments, values, shared_bytes, maps, True, cluster)


@functools.cache
def pipeline(
    consumer_name: str,
    operands: Operands,
    tile: Tile,
    details: str,
    arguments: type[ctypes.Structure],
    trims: bool = False,
    **config: bool,
) -> tuple[Program, int, int]:
    """A program on the warp-specialized frame of sm90_pipeline.cuh, with its threads and shared memory."""
    is_fp16x3 = consumer_name == "fp16x3"
    decomposers = operands.is_3xtf32 and not is_fp16x3
    consumers = tile.block_rows * tile.cols // math.prod(tile.warp_shape) // 4
    warpgroups = 1 + decomposers + consumers
    stage_bytes = (tile.block_rows + tile.cols * (1 + decomposers)) * LINE_BYTES
    shared_bytes = tile.stages * stage_bytes + consumers * tile.store_slots * _CHUNK_BYTES + _BARRIER_BYTES
    # Two warpgroups with a whole SM would start with more registers than they ask for.
    register_sharers = 2 if warpgroups == 2 else tile.blocks_per_sm
    producer, decomposer, consumer = _REGISTERS[warpgroups, register_sharers]
    if (tile.warp or is_fp16x3) and warpgroups == 3:  # these producers mask nothing, and consumers need more
        producer, consumer = 40, 232
    elif consumers == 3:
        consumer = 152
    compiled = program(
        "sm90" if consumer_name in ("engine", "float64") else f"sm90_{consumer_name}",
        f"products/sm90_{consumer_name}.cu",
        f"{operands.label(tile.rows, tile.cols)}, {tile.stages} stages{', trimmed' * trims}{details}",
        arguments,
        **operands.config() | {"k3xTF32": decomposers},
        **config,
        kTileM=tile.rows,
        kTileN=tile.cols,
        kWarpM=tile.warp_shape[0],
        kWarpN=tile.warp_shape[1],
        kCluster=tile.cluster_blocks,
        kSplitsInCluster=tile.splits_in_cluster,
        kPacksDiagonal=tile.packs_diagonal,
        kIsLone=tile.is_lone,
        kConsumers=consumers,
        kStages=tile.stages,
        kTrimsA=trims,
        kMostTrimmedBlocks=_SMALL_TRIANGLE // 64,
        kStagingBytes=tile.store_slots * _CHUNK_BYTES,
        kSharedBytes=shared_bytes,
        kThreads=warpgroups * _WARPGROUP,
        kBlocksPerSM=register_sharers,
        kProducerRegisters=producer,
        kDecomposerRegisters=decomposer,
        kConsumerRegisters=consumer,
    )
    return compiled, warpgroups * _WARPGROUP, shared_bytes


def _reading(p: Product) -> Reading:
    return tf32_reading(p) if p.tf32 else Reading(by_tma=True)


_scattering = functools.partial(straddling, by_tma=True)
KERNELS = Engine("sm90", TILES, main_launch, _scattering, limit, _reading, persistent=True).kernels()
