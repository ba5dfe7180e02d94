"""`sm90`: the wgmma and TMA engine of custom_kernels/sm90/product.cu."""

from typing import NamedTuple

from .._jit.spec import Card, Launch, Program
from .._problem import Product
from .base import config_struct
from .engine import LAYOUT_CHECKS, EngineArguments, engine_kernels, is_k_major, label, output_lines, precision
from .schedule import LINE_BYTES, Arrangement, Pace
from .tma import tensor_map

_WARPGROUP = 128
_CHUNK_BYTES = 64 * LINE_BYTES
_BARRIER_BYTES = 512


class Tile(NamedTuple):
    rows: int
    cols: int
    stages: int
    store_slots: int
    per_block: float  # microseconds, fitted to `trimat bench --sweep` on an H100
    per_tile: float
    cluster: tuple[int, int] = (1, 1)
    blocks_per_multiprocessor: int = 1

    @property
    def cluster_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    def pace(self, card: Card) -> Pace:
        workers = max(card.multiprocessors * self.blocks_per_multiprocessor // self.cluster_blocks, 1)
        return Pace(self.rows, self.cols, workers, self.per_block, self.per_tile)


_PLAIN_TILES = (
    Tile(256, 256, 4, 2, 0.68, 2.0, cluster=(2, 1)),
    Tile(128, 256, 4, 2, 0.73, 1.8),
    Tile(128, 128, 5, 4, 0.42, 0.9),
    Tile(128, 64, 7, 2, 0.28, 0.6),
    Tile(64, 64, 5, 2, 0.36, 0.7, blocks_per_multiprocessor=2),
)
TILES = {
    "16-bit": _PLAIN_TILES,
    "tf32": _PLAIN_TILES,
    "float32": (
        Tile(128, 128, 4, 2, 1.1, 1.5),
        Tile(128, 64, 5, 2, 0.65, 0.9),
        Tile(64, 64, 4, 2, 0.75, 1.0, blocks_per_multiprocessor=2),
    ),
}

# Registers of a (producer, splitter, consumer) thread, by (warpgroups, blocks a multiprocessor).
_REGISTERS = {(3, 1): (56, 56, 224), (2, 2): (56, 56, 200), (4, 1): (40, 56, 208), (3, 2): (40, 56, 144), (2, 3): (48, 48, 112)}


def _refusal(p: Product, card: Card) -> str | None:
    if card.capability != 90:
        return f"wgmma exists only on sm_90, and this card is sm_{card.capability}"
    if p.k == 0:
        return "TMA cannot describe an empty operand"
    return None


def _launch(
    p: Product,
    card: Card,
    tile: Tile,
    arrangement: Arrangement,
    arguments: EngineArguments,
    slots: tuple[str, ...],
) -> Launch:
    split = precision(p) == "float32"
    cluster_m, cluster_n = tile.cluster
    block_m, block_n = tile.rows // cluster_m, tile.cols // cluster_n
    consumers = block_m // 64
    warpgroups = 1 + split + consumers
    stage_bytes = (block_m + block_n * (1 + split)) * LINE_BYTES
    shared_bytes = tile.stages * stage_bytes + consumers * tile.store_slots * _CHUNK_BYTES + _BARRIER_BYTES
    producer, splitter, consumer = _REGISTERS[warpgroups, tile.blocks_per_multiprocessor]
    config = config_struct(
        In=p.dtype,
        Out=p.d.dtype,
        kSplit=split,
        kAKMajor=is_k_major(p.a),
        kBKMajor=is_k_major(p.b.transposed),
        kTileM=tile.rows,
        kTileN=tile.cols,
        kClusterM=cluster_m,
        kClusterN=cluster_n,
        kStages=tile.stages,
        kStoreSlots=tile.store_slots,
        kSharedBytes=shared_bytes,
        kThreads=warpgroups * _WARPGROUP,
        kBlocksPerMultiprocessor=tile.blocks_per_multiprocessor,
        kProducerRegisters=producer,
        kSplitterRegisters=splitter,
        kConsumerRegisters=consumer,
    )
    maps = [
        tensor_map(operand, p.batch, rows, to_tf32=p.tf32)
        if is_k_major(operand)
        else tensor_map(operand.transposed, p.batch, LINE_BYTES // p.dtype.itemsize, to_tf32=p.tf32)
        for operand, rows in ((p.a, block_m // cluster_n), (p.b.transposed, block_n // cluster_m))
    ]
    lines, _ = output_lines(p)
    # A result that TMA cannot address is stored by threads, and its map is never used.
    maps.append(tensor_map(lines, p.batch, LINE_BYTES // p.d.dtype.itemsize) if lines.vector_rows else maps[0])
    workers = arrangement.workers if p.fills else max(min(arrangement.workers, arrangement.schedule.jobs), 1)
    return Launch(
        Program("trimat_sm90", label(p, tile), config + '#include "sm90/product.cu"\n' + LAYOUT_CHECKS),
        workers * tile.cluster_blocks,
        warpgroups * _WARPGROUP,
        arguments,
        slots,
        shared_bytes,
        tuple(maps),
        overlaps_previous=True,
        cluster_blocks=tile.cluster_blocks,
    )


KERNELS = engine_kernels("sm90", TILES, _refusal, _launch, needs_k_major=lambda p: p.tf32)
