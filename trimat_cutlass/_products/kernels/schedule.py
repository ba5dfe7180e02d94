"""Lays a product's tiles out over the card. See products/schedule.cuh."""

from ..._plan.kernel import ceil_div
from ..problem import L2_BYTES, Product, Structure
from .arguments import Schedule
from .tiling import Grid, halved_squares, halves_squares, saved_jobs, staircase, triangle_of_squares

# What stays in L2 between two waves of tiles.
_CACHED_BYTES = L2_BYTES // 2
# A band of this many rows makes a wave of tiles nearly square.
_BAND_ROWS = 1536
# Where the card hands out the tiles, long ones must not come late.
_SHORT_BAND = 4
# More would leave L2 between their long tiles and their short ones.
_FEW_MATRICES = 4


def arrange(p: Product, grid: Grid, splits: int, split_tiles: int) -> tuple[Schedule, int, bool]:
    """With the workers of a persistent kernel, and whether `a` should pass through L2 without staying."""
    if halves_squares(p, grid.rows, grid.cols):
        return _halved_squares_in_order(p, grid), grid.workers, False
    rows, cols = ceil_div(p.m, grid.rows), ceil_div(p.n, grid.cols)
    reach, per_matrix = 0, rows * cols
    if p.triangular_result:
        assert grid.rows == grid.cols
        reach, per_matrix = triangle_of_squares(p, grid.rows)
    tiles = per_matrix * p.batch_count
    if (saved := saved_jobs(p, grid.tile)) is not None:
        reach, per_matrix, tiles = 0, per_matrix - rows, tiles - saved
    band, workers = _band_and_workers(p, grid, rows, cols)
    if p.triangular_b and grid.rows == grid.cols and p.batch_count <= _FEW_MATRICES and rows < 2**15:
        band, workers, reach = 0, grid.workers, p.upper == p.b_upper
    schedule = Schedule(
        jobs=tiles + split_tiles * (splits - 1),
        whole_tiles=tiles - split_tiles,
        splits=splits,
        rows=rows,
        cols=cols,
        band=band,
        reversed=p.upper if p.triangular_result else p.structure is Structure.OPERAND and not p.upper,
        per_matrix=per_matrix,
        reach=reach,
    )
    streams_a = cols == 1 and not p.triangular_result and p.stored_bytes(p.a) > L2_BYTES and not _shares_a(p)
    return schedule, workers, streams_a


def _shares_a(p: Product) -> bool:
    return any(size > 1 and not step for size, step in zip(p.batch, p.a.batch_strides, strict=True))


def squares_in_order(p: Product, side: int) -> Schedule:
    """A job for each square of the result that is computed or filled, row by row."""
    rows, cols = ceil_div(p.m, side), ceil_div(p.n, side)
    reach, per_matrix = (cols, rows * cols) if p.writes_all else triangle_of_squares(p, side)
    jobs = per_matrix * p.batch_count
    return Schedule(jobs, jobs, 1, rows, cols, band=1, reversed=p.upper, per_matrix=per_matrix, reach=reach)


def _halved_squares_in_order(p: Product, grid: Grid) -> Schedule:
    side, jobs = ceil_div(p.n, grid.cols), sum(halved_squares(p, grid.cols))
    band = min(_BAND_ROWS // grid.cols, side)
    return Schedule(jobs, jobs, 1, side, side, band, per_matrix=staircase(side, side))


def _band_and_workers(p: Product, grid: Grid, rows: int, cols: int) -> tuple[int, int]:
    b_bytes = p.k * p.n * p.dtype.itemsize
    tall = max(_BAND_ROWS // grid.rows, 1)
    if p.triangular_result:
        return (1 if b_bytes <= _CACHED_BYTES else min(tall, rows)), grid.workers
    if p.structure is Structure.DENSE:
        return min(tall, rows), grid.workers
    if not grid.persistent:
        return min(_SHORT_BAND, rows), grid.workers
    # Between two rows of tiles, all of b must outlast a wave's worth of a.
    reread_bytes = b_bytes * p.batch_count * (2 if p.batch_count > 1 else 1)
    if reread_bytes <= _CACHED_BYTES:
        return 1, grid.workers  # strictly the longest tiles first
    waves = rows * cols * p.batch_count // grid.workers
    # If two waves hold whole columns of a band, each worker's two tiles add up to the same length.
    if p.batch_count > 1 and waves > 1 and rows <= min(2 * tall, grid.workers // 4):
        step = rows if rows % 2 else rows // 2
        workers = grid.workers // step * step
        if grid.workers == grid.units:  # workers that would shorten no wave only compete for memory
            tiles = rows * cols * p.batch_count
            workers = ceil_div(tiles, ceil_div(tiles, workers) * step) * step
        return rows, workers
    # Lengths differ within a band, and it takes many waves to even that out.
    return max(min(waves // 4, tall, rows), 1), grid.workers
