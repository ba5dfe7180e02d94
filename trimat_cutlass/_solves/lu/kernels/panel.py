"""A panel or a whole matrix in one launch, by custom_kernels/solves/lu/panel.cu."""

import math
from typing import NamedTuple

import torch

from ...._jit.spec import Card, Pointer
from ...._plan.builder import Builder
from ...._plan.kernel import ceil_div
from ...._plan.matrix import VECTOR_BYTES
from ..problem import Elimination
from .launches import elimination_launch, elimination_program

MOST_CHUNKS = 8  # the largest cluster that every Hopper context has
_MOST_THREADS = 256
PHASES = 2
PUBLISH = 0


class Tile(NamedTuple):
    """A thread's part of a job."""

    rows: int
    cols: int
    blocks_per_sm: int = 1  # of the most threads, for the registers that it leaves


class Layout(NamedTuple):
    """How a job's columns are spread over a block, or over a cluster of `chunks` blocks."""

    tile: Tile
    chunks: int
    chunk_rows: int

    @classmethod
    def of(cls, tile: Tile, rows: int, chunks: int = 1) -> "Layout":
        chunk_rows = 32 * ceil_div(rows, 32 * chunks)
        return cls(tile, ceil_div(rows, chunk_rows), chunk_rows)

    @property
    def threads(self) -> int:
        return 32 * ceil_div(self.chunk_rows, 32 * self.tile.rows)

    def fixed_bytes(self, itemsize: int) -> int:
        """At least `Shared` of panel.cu."""
        width, clusters = self.tile.cols, self.chunks > 1
        row = width * itemsize + VECTOR_BYTES
        search, exchanged = 9 * row + 16 * itemsize, 2 * width * (width + 1) * itemsize + 32
        return (3 + clusters) * search + 2 * width * row + (1 + clusters) * exchanged + 4 * width + 32

    def shared_bytes(self, itemsize: int) -> int:
        return self.fixed_bytes(itemsize) + (self.chunk_rows + 1) * self.tile.cols * itemsize

    def resident(self, itemsize: int, card: Card) -> int:
        """The jobs that the card runs at once."""
        by_registers = self.tile.blocks_per_sm * _MOST_THREADS // self.threads
        by_memory = card.shared_bytes // self.shared_bytes(itemsize)
        return card.sm_count * min(by_registers, by_memory, 32) // self.chunks


TILES = {
    torch.float32: (Tile(2, 16, 2), Tile(4, 16), Tile(8, 16), Tile(16, 8)),
    torch.float64: (Tile(2, 16), Tile(4, 16), Tile(8, 8)),
}


def layout_for(step: Elimination, rows: int, card: Card, clusters: bool) -> Layout | None:
    """None if no block or cluster holds so many rows."""
    dtype = step.lu.dtype
    tiles = TILES[dtype]
    most_chunks = MOST_CHUNKS if clusters else 1
    options = [(tile, 1) for tile in tiles[:2]] + [(x, chunks) for x in tiles[1:] for chunks in (8,)]
    for tile, chunks in options if clusters else [(tile, 1) for tile in tiles]:
        layout = Layout.of(tile, rows, min(chunks, most_chunks))
        if layout.chunks > 1 and layout.chunk_rows < 512:
            layout = Layout.of(tile, rows, rows // 512)
        if layout.threads <= _MOST_THREADS and layout.resident(dtype.itemsize, card):
            return layout
    return None


def factor(
    step: Elimination, builder: Builder, layout: Layout, before: int, signals: Pointer | None, most_jobs: int
) -> int:
    """With at most `most_jobs` of each matrix in progress. Gives the SMs that it takes.

    Only a matrix of one job needs no signals. In a cluster, the diagonal must lie in the first chunk.
    """
    tile, itemsize, matrices = layout.tile, step.lu.dtype.itemsize, math.prod(step.batch)
    jobs, resident = ceil_div(step.lu.cols, tile.cols), layout.resident(itemsize, builder.card)
    workers = min(matrices * min(jobs, most_jobs), resident) if signals else matrices
    code = elimination_program(
        step,
        "panel",
        f"{tile.rows}x{tile.cols}{', clusters' * (layout.chunks > 1)}",
        kRows=tile.rows,
        kWidth=tile.cols,
        kCluster=layout.chunks > 1,
        kMostThreads=_MOST_THREADS,
        kLeastBlocks=tile.blocks_per_sm,
        kFixedBytes=layout.fixed_bytes(itemsize),
        kPhases=PHASES,
        kPublish=PUBLISH,
    )
    wave = ceil_div(matrices, ceil_div(matrices, resident))
    sizes = workers * layout.chunks, layout.threads, layout.shared_bytes(itemsize)
    numbers = {"before": before, "chunks": layout.chunks, "chunk_rows": layout.chunk_rows, "wave": wave}
    launch = elimination_launch(step, code, *sizes, signals, None, **numbers)
    builder.launch(launch._replace(cluster_blocks=layout.chunks))
    return min(launch.blocks, builder.card.sm_count)
