"""Which tiles a product's result has."""

from typing import NamedTuple

import torch

from ..._plan.kernel import ceil_div
from ..problem import Product, Structure

_RUN = 12288  # kEngineRun of tile/carry.cuh
_FLOAT64_RUNS = 128  # two of kFloat64Run


class Tile(NamedTuple):
    """One configuration of an engine."""

    rows: int
    cols: int
    stages: int
    blocks_per_sm: int = 1  # as far as registers go
    cluster_blocks: int = 1
    store_slots: int = 2  # chunks of shared memory that a warpgroup stores through
    warp: tuple[int, int] | None = None  # the rows and columns of a warp, if it multiplies by mma.sync
    long_sums: bool = True  # whether it has the registers for them
    splits_in_cluster: bool = False  # it always splits k, and the splits of a tile add up as a cluster
    packs_diagonal: bool = False  # where it can: see Schedule::packed and Schedule::cyclic
    is_lone: bool = False  # see products/sm90_lone_consumer.cuh

    @property
    def block_rows(self) -> int:
        return self.rows // self.cluster_blocks

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.warp or (16, self.cols)


class Grid(NamedTuple):
    """A tile as it lies on the result, and its occupancy on a card."""

    name: str  # of its kernel
    row: str  # of its coefficients
    tile: Tile
    rows: int
    cols: int
    units: int  # SMs, or clusters of them
    workers: int  # tiles in progress at once
    persistent: bool
    splits_k: bool

    @property
    def turned(self) -> "Grid":
        return self._replace(rows=self.cols, cols=self.rows)


def is_long_sum(p: Product) -> bool:
    """Whether the tensor cores would add more terms in a row than they may."""
    if p.dtype == torch.float64:
        return p.two_levels and p.k > _FLOAT64_RUNS
    return (p.dtype.itemsize == 2 or p.tf32) and p.summed * p.k > _RUN


def can_tile(p: Product, rows: int, cols: int) -> bool:
    return rows == cols or not p.triangular_result or halves_squares(p, rows, cols)


def saved_jobs(p: Product, tile: Tile) -> int | None:
    """How many tiles of the diagonal other jobs take over, or None if it is not packed."""
    if not tile.packs_diagonal or p.structure is not Structure.SYMMETRIC or p.c is not None:
        return None
    side = ceil_div(p.m, tile.rows)
    if tile.is_lone:
        return side * p.batch_count if side > 4 else None  # each row needs two tiles
    return side // 4 * p.batch_count


def halves_squares(p: Product, rows: int, cols: int) -> bool:
    """Whether such tiles are halves of the squares of a symmetric result. See Schedule::half_of_square."""
    return (
        cols == 2 * rows
        and p.structure is Structure.SYMMETRIC
        and p.dtype.itemsize < 8
        and not is_long_sum(p)
    )


def work_share(p: Product, side: int) -> float:
    """Of a dense product's steps, those that tiles of this side take."""
    if p.structure is Structure.DENSE:
        return 1
    return min(0.5 + 0.5 * side / p.m, 1) ** (1 + p.triangular_b)


def tile_count(p: Product, rows: int, cols: int) -> int:
    if p.triangular_result:
        return triangle_of_squares(p, rows)[1] * p.batch_count
    return ceil_div(p.m, rows) * ceil_div(p.n, cols) * p.batch_count


def triangle_of_squares(p: Product, side: int) -> tuple[int, int]:
    """Schedule's `reach` and `per_matrix`. An upper triangle is a lower one turned by 180 degrees."""
    rows, cols = ceil_div(p.m, side), ceil_div(p.n, side)
    reach = 1 + (cols - rows - p.diagonal // side if p.upper else ceil_div(p.diagonal, side))
    return reach, staircase(rows + reach, cols) - staircase(reach, cols)


def halved_squares(p: Product, side: int) -> tuple[int, int]:
    """How many wide and narrow tiles there are."""
    count = ceil_div(p.n, side)
    return count * count * p.batch_count, count * p.batch_count


def halved_square_waves(p: Product, side: int, workers: int) -> float:
    # Narrow tiles go to the workers that the last wave of wide ones leaves idle, twice, and then to all.
    wide, narrow = halved_squares(p, side)
    return ceil_div(wide, workers) + 0.5 * ceil_div(max(narrow - 2 * (-wide % workers), 0), workers)


def staircase(steps: int, cols: int) -> int:
    """The sum of min(i, cols) for 0 <= i < steps."""
    steps = max(steps, 0)
    rising = min(steps, cols)
    return rising * (rising - 1) // 2 + (steps - rising) * cols
