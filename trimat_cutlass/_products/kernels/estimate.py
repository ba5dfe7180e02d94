"""How long a product takes with a given tile, and whether splitting k would shorten it.

The constants here come from an H100. `trimat tune` fits each tile's `Speed` through these same formulas,
and shows how well they choose.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._plan.kernel import LINE_BYTES, ceil_div
from ..problem import Product, Structure
from .tiling import halved_square_waves, halves_squares, tile_count

L2_BYTES = 32 << 20  # what the cache can keep, in practice

_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32)
_LONG_BLOCKS = 64
# Adding partial sums costs a launch, and a round trip of the sums through L2.
_ADDING_MICROSECONDS = 1.5
_MIRRORING_MICROSECONDS = 0.6
_PART_MICROSECONDS = 0.015
_PARTIAL_BYTES_PER_MICROSECOND = 2.0e6
_CACHED_BYTES_PER_MICROSECOND = 3.0e6
_MEMORY_BYTES_PER_MICROSECOND = 2.6e6
_REREAD = 0.15  # the share of repeated loads that miss L2, where one matrix outgrows it
_MEMORY_LATENCY_MICROSECONDS = 3.0  # under full load, which a ring of stages must cover
_SHARING = 0.7  # below 1, since the shorter neighbours end first
_HEATING_MICROSECONDS = 80  # from here on, Speed.heat counts


class Speed(NamedTuple):
    """A tile's costs in microseconds. A block is 128 bytes of k."""

    launch: float
    block_alone: float  # on an otherwise idle card
    block: float  # the SM's time, on a full card
    tile: float  # likewise, to start and store a tile
    # Smaller tiles move more data for each product, and lose this share once the power limit sets in.
    heat: float = 0.0


class Pace(NamedTuple):
    """A tile on a card."""

    rows: int
    cols: int
    stages: int
    speed: Speed
    units: int  # SMs, or clusters of them
    workers: int  # tiles in progress at once
    persistent: bool

    @property
    def turned(self) -> "Pace":
        return self._replace(rows=self.cols, cols=self.rows)


class Estimate(NamedTuple):
    microseconds: float
    splits: int = 1
    split_tiles: int = 0


def a_exceeds_cache(p: Product) -> bool:
    share = 0.5 if p.structure is Structure.OPERAND else 1
    return share * p.batch_count * p.summed * p.m * p.k * p.dtype.itemsize > L2_BYTES


def comes_from_memory(p: Product) -> bool:
    """Whether the call moves more than L2 can have kept."""
    return _moved_bytes(p, p.k * p.dtype.itemsize / LINE_BYTES / 2) > 1.5 * L2_BYTES


def fastest(p: Product, paces: Sequence[Pace]) -> tuple[int, Estimate]:
    """The index of the best tile, and its estimate. Every new shape pays for this, so it gives up early."""
    demand, best, best_index = Demand(p), Estimate(math.inf), 0
    for index, pace in enumerate(paces):
        if estimate := demand.best_split(pace, best.microseconds):
            best, best_index = estimate, index
    return best_index, best


def _split_counts(blocks: int, split_tiles: int, units: int, workers: int) -> list[int]:
    if not split_tiles:
        return [1]
    most = min(blocks // 2, 4 * workers // split_tiles)
    counts = [splits for splits in _SPLITS if splits <= most]
    if blocks >= _LONG_BLOCKS:  # the counts that just fill the card
        counts = sorted(
            {*counts, *[x for x in (units // split_tiles, workers // split_tiles) if 1 < x <= most]}
        )
    return [1, *counts]


class Demand:
    """What a product asks of the card, whatever the tile."""

    def __init__(self, p: Product) -> None:
        self.p, self.itemsize, self.streams = p, p.dtype.itemsize, a_exceeds_cache(p)
        self._by_side: dict[int, tuple[int, float, float]] = {}

    def with_splits(self, pace: Pace, splits: int) -> Estimate:
        estimate = self.best_split(pace, math.inf, lambda *_: [splits])
        assert estimate
        return estimate

    def every_split(self, pace: Pace) -> list[Estimate]:
        """All that `best_split` chooses from, the unsplit one first."""
        counts = [1]

        def record(*arguments: int) -> list[int]:
            counts[:] = _split_counts(*arguments)
            return []

        self.best_split(pace, math.inf, record)
        return [self.with_splits(pace, splits) for splits in counts]

    def best_split(
        self, pace: Pace, to_beat: float, split_counts: Callable[..., list[int]] = _split_counts
    ) -> Estimate | None:
        """k is split where whole tiles would leave the card idle: in all tiles, or those of the last wave."""
        p, (rows, cols, stages, speed, units, workers, _) = self.p, pace
        launch, block_alone, block, per_tile, heat = speed
        side = max(rows, cols) if p.triangular_b else rows
        longest, average, memory = self._by_side.get(side) or self._count_blocks(side)
        if halves_squares(p, rows, cols):
            busy = halved_square_waves(p, cols, workers) * (workers // units) * (longest * block + per_tile)
            memory *= 1 + (p.batch_count > 1)  # the diagonals of all matrices come last, and read them again
            time = launch + _soft_maximum(longest * block_alone + per_tile, busy, heat, memory)
            return Estimate(time) if time < to_beat else None

        tiles = tile_count(p, rows, cols)
        whole_time = average * block + per_tile
        if memory * _CACHED_BYTES_PER_MICROSECOND > L2_BYTES * p.batch_count:
            loaded = tiles * average * (min(rows, p.m) + min(cols, p.n)) * LINE_BYTES
            memory += _REREAD * max(loaded / _MEMORY_BYTES_PER_MICROSECOND - memory, 0)
        least = launch + max(tiles * whole_time / units, memory)
        if least >= to_beat:
            return None
        if p.n <= cols and self.streams:
            block_alone = max(block_alone, _MEMORY_LATENCY_MICROSECONDS / stages)
        uneven = longest > average + 1  # short tiles fill the gaps between long ones
        split_tiles = tiles if uneven else tiles % workers
        part_bytes = min(rows, p.m) * min(cols, p.n) * max(self.itemsize, 4)
        best = None
        for splits in split_counts(longest, split_tiles, units, workers):
            whole, parts, adding = tiles, 0, 0.0
            if splits > 1:
                whole, parts = tiles - split_tiles, split_tiles * splits
                adding = (
                    _ADDING_MICROSECONDS + _MIRRORING_MICROSECONDS * p.mirrors + _PART_MICROSECONDS * splits
                )
                adding += parts * part_bytes / _PARTIAL_BYTES_PER_MICROSECOND
                if least + adding >= to_beat:
                    break
            part_time = average / splits * block + per_tile
            if uneven:
                busy = (whole * whole_time + parts * part_time) / units
            else:
                busy = -(-whole // units) * whole_time + -(-parts // units) * part_time
            # Jobs that share an SM slow each other down.
            sharing = min(workers // units, -(-(whole + parts) // units))
            slowest = (longest if whole else -(-longest // splits)) * max(
                block_alone, _SHARING * sharing * block
            )
            time = launch + _soft_maximum(slowest + per_tile, busy, heat, memory) + adding
            if time < to_beat:
                best, to_beat = Estimate(time, splits, split_tiles if parts else 0), time
        return best

    def _count_blocks(self, side: int) -> tuple[int, float, float]:
        """The blocks of k in the longest tile and in the average one, and the time that memory takes."""
        p, block = self.p, LINE_BYTES // self.itemsize
        longest = ceil_div(p.k, block)
        average: float = longest
        if p.triangular_b:
            count = ceil_div(p.k, side)
            ends = count + 2 if p.upper == p.b_upper else 2 * count + 1
            average = longest * (count + 1) * ends / (6 * count**2)
        elif p.structure is Structure.OPERAND:
            (low, high), m, k, last = p.band, p.m, p.k, (p.m - 1) // side
            # Five evenly spaced rows of tiles stand for all.
            counts = [
                max(-(-min(min(top + side, m) + high, k) // block) - max(top + low, 0) // block, 0)
                for top in {0, last // 4 * side, last // 2 * side, last * 3 // 4 * side, last * side}
            ]
            longest, average = max(counts), sum(counts) / len(counts)
        moved = _moved_bytes(p, average)
        rate = _MEMORY_BYTES_PER_MICROSECOND if moved > 2 * L2_BYTES else _CACHED_BYTES_PER_MICROSECOND
        self._by_side[side] = longest * p.summed, average * p.summed, moved / rate
        return self._by_side[side]


def _soft_maximum(slowest: float, busy: float, heat: float, memory: float) -> float:
    """Of the three bounds: the longest job, the SMs and the memory."""
    if busy > _HEATING_MICROSECONDS:
        busy *= 1 + heat
    return (slowest**6 + busy**6 + memory**6) ** (1 / 6)


def _moved_bytes(p: Product, blocks: float) -> float:
    """Where the average row of `a` has this many blocks."""
    itemsize = p.dtype.itemsize
    row_bytes = 0 if p.structure is Structure.SYMMETRIC else min(blocks * LINE_BYTES, p.k * itemsize)
    return p.batch_count * (p.summed * (p.m * row_bytes + p.k * p.n * itemsize) + p.m * p.n * itemsize)
