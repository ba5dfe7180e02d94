"""A window on a matrix whose rows or columns lie on several ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import WHOLE, Piece, Split, Triangle, contiguous, cyclic
from .ranks import Ranks

# The dimension that is sharded, as an index into a tensor's shape.
ROWS, COLUMNS, REPLICATED = -2, -1, 0


class Axis(NamedTuple):
    span: range
    split: Split

    def runs(self, rank: int) -> list[range]:
        return self.split.runs(rank, self.span)

    def count(self, rank: int) -> int:
        return self.split.count(rank, self.span.stop) - self.split.count(rank, self.span.start)

    def place(self, rank: int, span: range) -> slice:
        """Where the rank keeps its indices within `span`."""
        if self.split is WHOLE:
            return slice(span.start - self.span.start, span.stop - self.span.start)
        first = self.split.count(rank, self.span.start)
        return slice(self.split.count(rank, span.start) - first, self.split.count(rank, span.stop) - first)


@dataclass(frozen=True)
class Sharded:
    """At most one axis is split. Windows keep the indices of the whole matrix."""

    local: Tensor  # this rank's entries, after any batch dimensions
    rows: Axis
    cols: Axis
    ranks: Ranks

    @staticmethod
    def of(local: Tensor, shape: Sequence[int], dim: int, ranks: Ranks) -> Sharded:
        """As DTensor lays it out."""
        rows, cols = (
            Axis(range(shape[own]), contiguous(shape[own], ranks.size) if own == dim else WHOLE)
            for own in (ROWS, COLUMNS)
        )
        return Sharded(local, rows, cols, ranks)

    def new(self, batch: Sequence[int], shape: Sequence[int], dim: int, dtype: torch.dtype) -> Sharded:
        """Uninitialised, row-major, and on the same ranks."""
        x = Sharded.of(self.local, shape, dim, self.ranks)
        return x.holding(self.local.new_empty((*batch, *x.local_shape), dtype=dtype))

    def holding(self, local: Tensor) -> Sharded:
        return Sharded(local, self.rows, self.cols, self.ranks)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.local.shape[:-2])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows.span), len(self.cols.span)

    @property
    def local_shape(self) -> tuple[int, int]:
        return self.rows.count(self.ranks.rank), self.cols.count(self.ranks.rank)

    @property
    def dim(self) -> int:
        return ROWS if self.rows.split is not WHOLE else REPLICATED if self.cols.split is WHOLE else COLUMNS

    @property
    def mT(self) -> Sharded:
        return Sharded(self.local.mT, self.cols, self.rows, self.ranks)

    @property
    def mH(self) -> Sharded:
        return self.mT.conj()

    def conj(self) -> Sharded:
        return self.holding(self.local.conj())

    def at(self, rows: range, cols: range) -> Tensor:
        """This rank's entries in these rows and columns."""
        rank = self.ranks.rank
        return self.local[..., self.rows.place(rank, rows), self.cols.place(rank, cols)]

    def __getitem__(self, spans: tuple[range, range]) -> Sharded:
        rows, cols = Axis(spans[0], self.rows.split), Axis(spans[1], self.cols.split)
        return Sharded(self.at(*spans), rows, cols, self.ranks)

    def dealt(self) -> Sharded:
        """The same memory, standing for other lines: those that are dealt to this rank block-cyclically."""
        if self.dim == COLUMNS:
            return self.mT.dealt().mT
        return replace(self, rows=Axis(self.rows.span, cyclic(self.shape[0], self.ranks.size)))

    def pieces(self, part: Triangle) -> Iterator[Piece]:
        """This rank's entries of a triangle."""
        for rows, cols in itertools.product(self.rows.runs(self.ranks.rank), self.cols.runs(self.ranks.rank)):
            yield from part.pieces(rows, cols)

    def diagonals(self) -> list[Tensor]:
        """This rank's parts of the main diagonal."""
        runs = (self.cols if self.dim == COLUMNS else self.rows).runs(self.ranks.rank)
        return [self.at(run, run).diagonal(dim1=-2, dim2=-1) for run in runs]

    def make_diagonal_real(self) -> None:
        for diagonal in self.diagonals() if self.local.is_complex() else ():
            diagonal.imag.zero_()

    def clear(self, part: Triangle) -> None:
        for rows, cols, on_edge in self.pieces(part):
            x = self.at(rows, cols)
            if not on_edge:
                x.zero_()
            elif part.upper:
                x.tril_(-1)
            else:
                x.triu_(1)
