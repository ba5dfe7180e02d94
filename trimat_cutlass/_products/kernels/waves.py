"""How an engine's tiles fill the card in waves, with and without split-K, as features of the cost model."""

import math
from collections.abc import Callable, Iterator, Sequence

from ..._jit.spec import Card
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..cost_model import Features, lower_bound, microseconds
from ..problem import L2_BYTES, Product, Structure
from ..profiles import profile_of
from . import split_k
from .tiling import Grid, halved_square_waves, halves_squares, saved_jobs, staircase, tile_count

_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32)
_LONG_STEPS = 64
_CHUNK = 64  # `sm90` stores unaligned 16-bit results by such squares, however little of one exists
_CLUSTER_SPLITS = (2, 3, 4, 6, 8)
_CLUSTER_STEPS = 8  # fewer take less time than the exchange
# A cluster lies within one GPC, so those of three blocks and more leave SMs unused.
_CLUSTER_OCCUPANCY = 0.85


def ways(
    p: Product,
    card: Card,
    grids: Sequence[Grid],
    scattered: tuple[float, float],
    copying: tuple[Features, ...],
    to_beat: Callable[[], float],
) -> Iterator[tuple[Grid, int, float, tuple[Features, ...]]]:
    """Those that may win, each with the tiles that it splits, its time and its launches.

    A job is a tile or a split of one, and a step takes 128 bytes of k. Every new shape pays for this.
    """
    table, traffic, m, n = profile_of(card).tables[p.precision], p.traffic, p.m, p.n
    before = sum([microseconds(x, table[x.row]) for x in copying])
    (longest, of_rows, of_a_row), of_adding, bounded = _steps(p), table[split_k.OF_TILES], []
    for grid in grids:
        _, row, tile, rows, cols, units, workers, _, splits_k = grid
        c, average = (
            table[row],
            min(of_rows + of_a_row * (max(rows, cols) if p.triangular_b else rows), longest),
        )
        halves = p.mirrors and halves_squares(p, rows, cols)
        tiles = halved_square_waves(p, cols, workers) * workers if halves else tile_count(p, rows, cols)
        if tile.packs_diagonal:
            saved = saved_jobs(p, tile)
            if saved is None and tile.is_lone:  # it has no other form
                continue
            tiles -= saved or 0
        if tile.splits_in_cluster and not (0 < 2 * tiles <= workers and longest >= _CLUSTER_STEPS):
            continue
        uneven = longest > average + 1  # short tiles fill the gaps between long ones
        # Otherwise only the last wave leaves SMs idle.
        split = 0 if halves or not splits_k else int(tiles if uneven else tiles % workers)
        area = split * min(rows, m) * min(cols, n)
        least = before + lower_bound(traffic, tiles / units, tiles / units * average, c)
        if_split = least + of_adding.launch + of_adding.read * area * 8e-6 if split else math.inf
        if tile.splits_in_cluster:
            if_split = least
        bound = min(max(least, before + c.launch + c.serial_step * longest), if_split)
        bounded.append((bound, grid, least, if_split, average, tiles, split, area, halves, uneven))

    for bound, grid, least, if_split, average, tiles, split, area, halves, uneven in sorted(bounded):
        if bound >= to_beat():
            return
        rows, cols, c, reread = grid.rows, grid.cols, table[grid.row], 0.0
        down, across = m / (m + -m % rows), n / (n + -n % cols)
        loaded = tiles * average * (rows * down + cols * across) * LINE_BYTES / 1e6
        if halves:  # the diagonals of all matrices come last, and read them again
            reread = traffic.read * (p.batch_count > 1 and traffic.uncached > 0)
        elif traffic.read * 1e6 > L2_BYTES * p.batch_count:
            reread = loaded
        masked = (
            (p.structure is Structure.OPERAND) + p.triangular_b + p.triangular_result * 2 / (m / rows + 2)
        )
        results = down * across
        if grid.persistent and traffic.unaligned and p.d.dtype.itemsize == 2:
            results *= max(_CHUNK / m, 1) * max(_CHUNK / n, 1)
        of_tile = scattered[0] * down, scattered[1] * across, results, masked
        in_cluster = grid.tile.splits_in_cluster
        for splits in _split_counts(longest, split, grid) if if_split < to_beat() else (1,):
            adding = () if in_cluster else split_k.features(p, card, splits, area)
            after = microseconds(adding[0], of_adding) if adding else 0
            if adding and least + after >= to_beat():
                continue  # the most splits share their sums among more threads, and may be quicker again
            own_split = split * (splits > 1)
            whole, parts = (tiles - own_split) / grid.units, own_split * splits / grid.units
            if not (uneven or halves):
                whole, parts = math.ceil(whole), math.ceil(parts)
            serial, jobs = longest if whole else ceil_div(longest, splits), whole + parts
            # Under programmatic dependent launch, the last kernel's blocks may crowd two onto one SM.
            crowded = 2 * (tiles + own_split * (splits - 1)) > grid.units
            neighbors = min(grid.workers // grid.units - 1, max(math.ceil(jobs) - 1, crowded))
            steps = (whole + parts / splits) * average
            main = Features(grid.row, traffic, serial, jobs, steps, *of_tile, neighbors, loaded, reread)
            if in_cluster:
                main = main._replace(splits=splits)
            if (time := before + microseconds(main, c) + after) < to_beat():
                yield grid, own_split, time, (main, *copying, *adding)


def _split_counts(steps: int, tiles: int, grid: Grid) -> list[int]:
    if grid.tile.splits_in_cluster:  # in one wave
        most = min(steps // 2, max(int(_CLUSTER_OCCUPANCY * grid.workers / tiles), 2))
        return [x for x in _CLUSTER_SPLITS if x <= most]
    # A long sum also gets the counts that just fill the card.
    filling = (grid.units // tiles, grid.workers // tiles) * (steps >= _LONG_STEPS)
    most = min(steps // 2, 4 * grid.workers // tiles)
    return sorted({1, *(x for x in (*_SPLITS, *filling) if 1 < x <= most)})


def _steps(p: Product) -> tuple[int, float, float]:
    """Of the longest tile and of the average row, and what each row of a tile adds to the average tile."""
    step, m, k, (low, high) = LINE_BYTES // p.dtype.itemsize, p.m, p.k, p.band
    longest, average, of_a_row = ceil_div(k, step), float(ceil_div(k, step) * step), 0.0
    if p.triangular_b:
        average, of_a_row = k / (6 if p.upper == p.b_upper else 3), 0.55
    elif p.structure is Structure.OPERAND:
        longest = max(ceil_div(min(m + high, k), step) - max(low, 0) // step, 0)
        ends, starts = (staircase(m + x, k) - staircase(x, k) for x in (high + 1, low))
        average, of_a_row = (ends - starts) / m, 0.5
    return longest * p.summed, average * p.summed / step, of_a_row * p.summed / step
