"""Which rank holds which rows of a matrix. It is arithmetic on ranges, the same on every rank."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ROUNDS = 8  # blocks of a rank, at least. A panel is thus an eighth of a shard, at most.
LEAST_BLOCK, MOST_BLOCK = 32, 2048
_TILE = 128


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def cuts(span: range, most: int) -> list[range]:
    return [range(start, min(start + most, span.stop)) for start in span[::most]]


def block_size(size: int, ranks: int) -> int:
    """Wide blocks suit the kernels, and many blocks balance the ranks."""
    wanted = -(-size // (ranks * ROUNDS))
    multiple = _TILE if wanted > _TILE else LEAST_BLOCK
    return min(max(-(-wanted // multiple), 1) * multiple, MOST_BLOCK)


class Block(NamedTuple):
    span: range
    owner: int


class Split:
    """Deals the indices of one dimension out. Each rank keeps its own in ascending order."""

    def __init__(self, blocks: Sequence[Block], ranks: int) -> None:
        self.blocks = blocks
        self._runs: list[list[range]] = [[] for _ in range(ranks)]
        for span, owner in blocks:
            runs = self._runs[owner]
            start = runs.pop().start if runs and runs[-1].stop == span.start else span.start
            runs.append(range(start, span.stop))
        self._starts = [[run.start for run in runs] for runs in self._runs]
        self._before = [list(itertools.accumulate(map(len, runs), initial=0)) for runs in self._runs]
        self._tables: dict[torch.device, Tensor] = {}

    def table(self, device: torch.device) -> Tensor:
        """Each index's owner, and its place on that rank. The first call for a GPU synchronises."""
        if device not in self._tables:
            sizes = torch.tensor([len(span) for span, _ in self.blocks], device="cpu")
            rows = [(owner, self.count(owner, span.start) - span.start) for span, owner in self.blocks]
            table = torch.tensor(rows, device="cpu").mT.repeat_interleave(sizes, 1)
            table[1] += torch.arange(table.shape[1], device="cpu")
            self._tables[device] = table.to(device, torch.int32)
        return self._tables[device]

    def runs(self, rank: int, span: range) -> list[range]:
        """The rank's indices within `span`."""
        first = max(bisect.bisect(self._starts[rank], span.start) - 1, 0)
        last = bisect.bisect_left(self._starts[rank], span.stop)
        return [part for run in self._runs[rank][first:last] if (part := overlap(run, span))]

    def count(self, rank: int, stop: int) -> int:
        """How many of the rank's indices lie below `stop`."""
        run = bisect.bisect(self._starts[rank], stop) - 1
        if run < 0:
            return 0
        return min(self._before[rank][run] + stop - self._starts[rank][run], self._before[rank][run + 1])


class _Whole(Split):
    """Every rank holds every index."""

    def __init__(self) -> None:
        self.blocks = ()

    def runs(self, rank: int, span: range) -> list[range]:
        return [span] if span else []

    def count(self, rank: int, stop: int) -> int:
        return stop


WHOLE = _Whole()


@functools.lru_cache(64)
def _shards(size: int, ranks: int) -> list[list[range]]:
    """The blocks of each rank's shard. As from `torch.chunk`, the last shards may be short or empty."""
    spans = cuts(range(size), max(-(-size // ranks), 1))
    return [cuts(span, block_size(size, ranks)) for span in spans]


@functools.lru_cache(64)
def contiguous(size: int, ranks: int) -> Split:
    """That of DTensor's `Shard`."""
    return Split([Block(x, rank) for rank, spans in enumerate(_shards(size, ranks)) for x in spans], ranks)


@functools.lru_cache(64)
def cyclic(size: int, ranks: int) -> Split:
    """Block-cyclic, with as many indices for each rank as in its shard, so that both fit one buffer.

    Every other round runs backwards. Otherwise the last rank would get the longest rows of each round.
    """
    blocks, start = [], 0
    for turn, spans in enumerate(itertools.zip_longest(*_shards(size, ranks))):
        for rank, span in list(enumerate(spans))[:: -1 if turn % 2 else 1]:
            if span:
                blocks.append(Block(range(start, start + len(span)), rank))
                start += len(span)
    shards = contiguous(size, ranks)
    return shards if blocks == shards.blocks else Split(blocks, ranks)  # if so, nothing needs to move


class Piece(NamedTuple):
    rows: range
    cols: range
    on_edge: bool = False  # a square whose diagonal is the edge of a triangle


class Triangle(NamedTuple):
    """The entries of `triu(diagonal)` or `tril(diagonal)`."""

    upper: bool = False
    diagonal: int = 0
    unit: bool = False

    @property
    def mT(self) -> Triangle:
        return Triangle(not self.upper, -self.diagonal, self.unit)

    @property
    def rest(self) -> Triangle:
        return Triangle(not self.upper, self.diagonal + (-1 if self.upper else 1))

    def crossing(self, cols: range) -> range:
        """The rows whose entry on the edge is in these columns. Some may lie outside the matrix."""
        return range(cols.start - self.diagonal, cols.stop - self.diagonal)

    def dense(self, rows: range, cols: range) -> range:
        """Those of the rows that have all these columns, none of them on the edge."""
        edge = self.crossing(cols)
        return overlap(rows, range(rows.start, edge.start) if self.upper else range(edge.stop, rows.stop))

    def reaching(self, rows: range, cols: range) -> range:
        """Those of the rows that have any of these columns."""
        edge = self.crossing(cols)
        return overlap(rows, range(rows.start, edge.stop) if self.upper else range(edge.start, rows.stop))

    def edge_pieces(self, rows: range, cols: range) -> Iterator[Piece]:
        """Its part of a rectangle, less the dense rows."""
        for part in cuts(overlap(rows, self.crossing(cols)), MOST_BLOCK):
            square = range(part.start + self.diagonal, part.stop + self.diagonal)
            yield Piece(part, square, True)
            if beside := range(square.stop, cols.stop) if self.upper else range(cols.start, square.start):
                yield Piece(part, beside)

    def pieces(self, rows: range, cols: range) -> Iterator[Piece]:
        """Its part of a rectangle."""
        yield from self.edge_pieces(rows, cols)
        if dense := self.dense(rows, cols):
            yield Piece(dense, cols)


LOWER = Triangle()
