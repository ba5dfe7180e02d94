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

_MOST_THREADS = 256
_MOST_CHUNKS = 8  # the largest cluster that is portable
_LEAST_CHUNK_ROWS = 256
_LEAST_JOBS_TO_FOLLOW = 4  # of each matrix at once


class Tile(NamedTuple):
    """A thread's part of a job."""

    rows: int
    cols: int
    blocks_per_sm: int = 1  # of the most threads, where the critical path does not matter
    can_follow: bool = True  # whether it has the registers to apply columns as they are made


# For each, the fewest rows first: more threads have the shorter critical path.
_TILES = {
    torch.float32: (Tile(2, 16, 2), Tile(4, 16), Tile(8, 8), Tile(16, 8, can_follow=False)),
    torch.float64: (Tile(2, 16), Tile(4, 8), Tile(8, 8, can_follow=False)),
    torch.complex64: (Tile(1, 16, 2), Tile(2, 16), Tile(4, 8), Tile(8, 8, can_follow=False)),
    torch.complex128: (Tile(1, 8, 2), Tile(2, 8), Tile(4, 8, can_follow=False)),
}


class Layout(NamedTuple):
    """How a job's columns are spread over a block, or over a cluster of `chunks` blocks."""

    dtype: torch.dtype
    tile: Tile
    rows: int
    chunks: int = 1
    follows: bool = False  # whether jobs apply the last columns before their own as they are made

    @property
    def chunk_rows(self) -> int:
        return 32 * ceil_div(self.rows, 32 * self.chunks)

    @property
    def threads(self) -> int:
        return 32 * ceil_div(self.chunk_rows, 32 * self.tile.rows)

    @property
    def followed_columns(self) -> int:
        """As many as are made while a job applies the ones before in a block. A cluster makes them slower."""
        most = 32 * self.tile.rows - self.tile.cols  # Their rows and its own must lie in the first warp.
        return self.follows * min(32 if self.chunks == 1 else 16, most)

    @property
    def blocks_per_sm(self) -> int:
        return 1 if self.follows else self.tile.blocks_per_sm

    @property
    def fixed_bytes(self) -> int:
        """At least `Shared` of panel.cu."""
        itemsize, width, clusters = self.dtype.itemsize, self.tile.cols, self.chunks > 1
        row = width * itemsize + VECTOR_BYTES
        proposals, exchanged = 8 * (row + 2 * itemsize), (2 * width + 1) * width * itemsize + 32
        return (3 + clusters) * proposals + 2 * width * row + (1 + clusters) * exchanged + 4 * width + 32

    @property
    def shared_bytes(self) -> int:
        return self.fixed_bytes + (self.chunk_rows + 1) * self.tile.cols * self.dtype.itemsize

    @property
    def handoff_bytes(self) -> int:
        """For each matrix."""
        return self.follows * (self.followed_columns + self.tile.cols) * self.rows * 2 * self.dtype.itemsize

    def resident(self, card: Card) -> int:
        """The jobs that the card runs at once."""
        by_registers = self.blocks_per_sm * _MOST_THREADS // self.threads
        return card.sm_count * min(by_registers, card.shared_bytes // self.shared_bytes) // self.chunks


def layout_for(step: Elimination, rows: int, cols: int, card: Card, clusters: bool) -> Layout | None:
    """None if no block or cluster holds so many rows. The diagonal must lie in a cluster's first block."""
    dtype = step.lu.dtype
    spare_sms = card.sm_count // (math.prod(step.batch) * _LEAST_JOBS_TO_FOLLOW)  # for each job
    most = max(min(_MOST_CHUNKS, rows // max(cols, _LEAST_CHUNK_ROWS)), 1) if clusters else 1
    alone = [Layout(dtype, tile, rows) for tile in _TILES[dtype]]
    spread = [x._replace(chunks=min(ceil_div(rows, x.tile.rows * _MOST_THREADS), most)) for x in alone]
    # A cluster's exchange takes longer than a thread's second pair of rows, but not than its next four.
    for layout in [*alone[:2], *spread] if most <= spare_sms else [*alone, *spread]:
        if layout.threads <= _MOST_THREADS and layout.resident(card):
            follows = layout.tile.can_follow and layout.chunks <= spare_sms and cols > layout.tile.cols
            return layout._replace(follows=follows)
    return None


def factor(
    step: Elimination,
    builder: Builder,
    layout: Layout,
    before: int = 0,
    signals: Pointer | None = None,
    handoff: Pointer | None = None,
    most_blocks: float = math.inf,
) -> int:
    """Gives the blocks that it takes. Only a matrix of one job needs no signals."""
    tile, matrices, resident = layout.tile, math.prod(step.batch), layout.resident(builder.card)
    jobs = matrices * ceil_div(step.lu.cols, tile.cols)
    workers = int(min(jobs, resident, most_blocks / layout.chunks)) if signals else jobs
    code = elimination_program(
        step,
        "panel",
        f"{tile.rows}x{tile.cols}{', clusters' * (layout.chunks > 1)}{', following' * layout.follows}",
        kRows=tile.rows,
        kWidth=tile.cols,
        kCluster=layout.chunks > 1,
        kFollowed=layout.followed_columns,
        kLeastBlocks=layout.blocks_per_sm,
        kFixedBytes=layout.fixed_bytes,
    )
    wave = ceil_div(matrices, ceil_div(matrices, resident))
    sizes = workers * layout.chunks, layout.threads, layout.shared_bytes
    numbers = {"before": before, "chunks": layout.chunks, "chunk_rows": layout.chunk_rows, "wave": wave}
    launch = elimination_launch(step, code, *sizes, signals, handoff, **numbers)
    builder.launch(launch._replace(cluster_blocks=layout.chunks))
    return launch.blocks
