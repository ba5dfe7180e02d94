"""Moves entries between layouts. What is in flight is about a panel."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from .layout import ROUNDS, WHOLE, Piece, Split, Triangle, cuts, overlap
from .matrix import COLUMNS, REPLICATED, ROWS, Axis, Sharded
from .ranks import Wait

T = TypeVar("T")
Pending = Callable[[], Sharded]
Share = tuple[int, int]  # an index and a count of passes, each of which takes some of the columns

LEAST_PASS = 2**14  # entries. A collective of fewer would be all latency.


def ahead(started: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Finishes each transfer, and starts the next one before the caller works on it."""
    transfers = iter(started)
    pending = next(transfers, None)
    while pending:
        arrived = [pending()]  # in a list, so that this frame need not keep it
        del pending
        pending = next(transfers, None)
        yield arrived.pop()


def fetch(source: Sharded, rows: Split = WHOLE, cols: Split = WHOLE) -> Pending:
    """Starts to bring a panel into another layout. The result may be a view of the source."""
    if source.rows.split is rows and source.cols.split is cols:
        return lambda: source
    if source.dim == COLUMNS:
        turned = fetch(source.mT, cols, rows)
        return lambda: turned().mT
    if source.dim == ROWS and rows is WHOLE and cols is WHOLE:
        return _gather(source)
    target = _room(source, rows, cols)
    wait = _exchange(source, target)
    return lambda: (wait(), target)[1]


def move(
    source: Sharded, target: Sharded, part: Triangle | None = None, add: bool = False, passes: int = ROUNDS
) -> None:
    """Copies or adds all of the target's window, or a triangle of it.

    A copy may be within one buffer, if both are split along one dimension or the triangle is mirrored.
    """
    if source.dim == COLUMNS:
        return move(source.mT, target.mT, part and part.mT, add, passes)
    entries = math.prod((*source.batch, *target.shape))
    passes = 1 if _is_local(source, target) else min(passes, -(-entries // LEAST_PASS))
    if source.dim != REPLICATED and target.dim == REPLICATED:
        for cols in cuts(target.cols.span, max(-(-target.shape[1] // max(passes, 1)), 1)):
            move(fetch(source[target.rows.span, cols])(), target[target.rows.span, cols], part, add)
        return None
    for index in range(passes):
        _exchange(source, target, part, add, (index, passes))()
    return None


def mirror(x: Sharded, conjugates: bool) -> None:
    """Copies the lower triangle to the upper one."""
    move(x.mH if conjugates else x.mT, x, Triangle(True, 1))
    if conjugates:
        x.make_diagonal_real()


def _place(x: Sharded) -> tuple[object, ...]:
    return x.local.data_ptr(), x.local.shape, x.local.stride(), x.dim


def _is_local(source: Sharded, target: Sharded) -> bool:
    alike = source.rows.split is target.rows.split and source.cols.split is target.cols.split
    return alike or source.dim == REPLICATED


def _room(source: Sharded, rows: Split = WHOLE, cols: Split = WHOLE) -> Sharded:
    """For the same window. The batch lies within each row, so that any run of rows is contiguous."""
    x = Sharded(source.local, Axis(source.rows.span, rows), Axis(source.cols.span, cols), source.ranks)
    height, width = x.local_shape
    return x.holding(source.local.new_empty((height, *source.batch, width)).movedim(0, -2))


def _broadcast(source: Sharded, holders: list[int]) -> Pending:
    target, waits = _room(source), []
    for rank in holders:
        for run in source.rows.runs(rank):
            window = target.at(run, target.cols.span)
            if rank == source.ranks.rank:
                window.copy_(source.at(run, source.cols.span))
            waits.append(source.ranks.broadcast(window.movedim(-2, 0), rank))
    return lambda: ([wait() for wait in waits], target)[1]


def _gather(source: Sharded) -> Pending:
    """From rows that are split, to a new buffer on every rank."""
    ranks, (rows, cols), (span, split) = source.ranks, source.shape, source.rows
    if 0 in (*source.batch, rows, cols):
        return lambda: _room(source)
    starts = [split.count(rank, span.start) for rank in range(ranks.size)]
    stops = [split.count(rank, span.stop) for rank in range(ranks.size)]
    holders = [rank for rank in range(ranks.size) if stops[rank] > starts[rank]]
    first = min(starts[rank] for rank in holders)
    longest = max(stops[rank] for rank in holders) - first
    # An all-gather pads every share to the longest, which a few wide ones cannot afford.
    if len(holders) == 1 or (longest * ranks.size > 2 * rows and cols > rows):
        return _broadcast(source, holders)

    shares = source.local.new_empty((ranks.size, longest, *source.batch, cols))
    if ranks.rank in holders:
        own = slice(starts[ranks.rank] - first, stops[ranks.rank] - first)
        shares[ranks.rank, own] = source.local.movedim(-2, 0)
    wait = ranks.all_gather(shares)

    def finish() -> Sharded:
        target, (owners, places) = _room(source), split.table(shares.device)[:, span.start : span.stop]
        order = torch.add(places - first, owners, alpha=longest)
        wait()
        torch.index_select(shares.flatten(0, 1), 0, order, out=target.local.movedim(-2, 0))
        return target

    return finish


def _common(first: Axis, first_rank: int, second: Axis, second_rank: int) -> list[range]:
    runs = first.split.runs(first_rank, overlap(first.span, second.span))
    return [part for run in runs for part in second.split.runs(second_rank, run)]


def _pieces(
    source: Sharded, sender: int, target: Sharded, receiver: int, part: Triangle | None, share: Share
) -> Iterator[Piece]:
    """What one rank has and another needs."""
    (index, passes), runs = share, _common(source.rows, sender, target.rows, receiver)
    for cols in _common(source.cols, sender, target.cols, receiver) if runs else ():
        cols = cols[len(cols) * index // passes : len(cols) * (index + 1) // passes]
        for rows in runs if cols else ():
            yield from part.pieces(rows, cols) if part else [Piece(rows, cols)]


def _packed(like: Sharded, pieces: list[list[Piece]]) -> tuple[Tensor, list[int], list[tuple[Piece, Tensor]]]:
    """A buffer for each rank's pieces, the count of each rank's entries, and each piece with its view."""
    batch, flat = like.batch, list(itertools.chain(*pieces))
    sizes = [[math.prod((*batch, len(x.rows), len(x.cols))) for x in each] for each in pieces]
    buffer = like.local.new_empty(sum(map(sum, sizes)))
    parts = zip(flat, buffer.split(list(itertools.chain(*sizes))), strict=True) if flat else ()
    return buffer, list(map(sum, sizes)), [(x, y.view(*batch, len(x.rows), len(x.cols))) for x, y in parts]


def _store(target: Sharded, pieces: list[tuple[Piece, Tensor]], part: Triangle | None, add: bool) -> None:
    for piece, values in pieces:
        x = target.at(piece.rows, piece.cols)
        if part and piece.on_edge:
            ones = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
            inside = ones.triu_() if part.upper else ones.tril_()
            x.copy_(torch.where(inside, x + values if add else values, x))
        elif add:
            x.add_(values)
        else:
            x.copy_(values)


def _exchange(
    source: Sharded, target: Sharded, part: Triangle | None = None, add: bool = False, share: Share = (0, 1)
) -> Wait:
    """One all-to-all, for a source whose columns are whole."""
    ranks, rank = source.ranks, source.ranks.rank

    def between(sender: int, receiver: int) -> list[Piece]:
        return [] if sender == receiver else [*_pieces(source, sender, target, receiver, part, share)]

    own = [(x, source.at(x.rows, x.cols)) for x in _pieces(source, rank, target, rank, part, share)]
    if _place(source) == _place(target):
        # Rows that keep their place need no copy, and the others could overwrite each other.
        old, new = source.rows.place, target.rows.place
        own = [(x, values.clone()) for x, values in own if old(rank, x.rows) != new(rank, x.rows)]
    if _is_local(source, target):
        _store(target, own, part, add)
        return lambda: None
    sent, given, leaving = _packed(source, [between(rank, other) for other in range(ranks.size)])
    received, taken, arriving = _packed(source, [between(other, rank) for other in range(ranks.size)])
    for piece, view in leaving:
        view.copy_(source.at(piece.rows, piece.cols))
    wait = ranks.all_to_all(received, sent, taken, given)
    _store(target, own, part, add)

    def finish() -> None:
        wait()
        _store(target, arriving, part, add)

    return finish
