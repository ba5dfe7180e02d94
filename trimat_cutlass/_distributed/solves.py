"""Substitution and Cholesky on sharded matrices. All work in place, on a matrix in the working dtype."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._solves.kernels.trailing_update import depth_for
from .exchange import Pending, ahead, fetch, move
from .layout import LOWER, WHOLE, Block, Triangle, block_size, cuts
from .matrix import COLUMNS, ROWS, Sharded
from .products import staircase, update
from .ranks import Wait
from .steps import Steps

_NO_FAILURE = torch.iinfo(torch.int32).max


def substitute(steps: Steps, a: Sharded, x: Sharded, of_a: Triangle, inverts: bool = False) -> None:
    """Turns `x` into `inv(tri(a)) @ x`. `inverts` promises that both are lower triangles.

    Where the rows of `x` are split, its blocks travel. Where its columns are, the triangle does.
    """
    if x.dim == ROWS and a.dim == COLUMNS:
        _fan_in(steps, a, x, of_a)
    else:
        _fan_out(steps, a, x, of_a, inverts)


def _in_order(x: Sharded, of_a: Triangle) -> list[Block]:
    blocks = list(x.rows.split.blocks)
    if x.rows.split is WHOLE:
        spans = cuts(x.rows.span, block_size(x.shape[0], x.ranks.size))
        blocks = [Block(span, x.ranks.rank) for span in spans]
    return blocks[:: -1 if of_a.upper else 1]


def _fan_out(steps: Steps, a: Sharded, x: Sharded, of_a: Triangle, inverts: bool) -> None:
    """Right-looking: a solved block goes to all ranks, which take it from their own rows."""
    blocks, rows = _in_order(x, of_a), x.rows.span
    panels = ahead(fetch(a[of_a.reaching(rows, k), k], x.rows.split) for k, _ in blocks)
    last: tuple[Sharded, Sharded] | None = None  # a panel, and the block that it multiplies
    for (k, owner), panel in zip(blocks, panels, strict=True):
        block = x[k, range(k.stop) if inverts else x.cols.span]
        if owner == x.ranks.rank:
            if last:
                update(steps, *last, x[k, last[1].cols.span], -1.0)
            steps.solve(panel.at(k, k), block.local, of_a)
        solved = fetch(block, cols=x.cols.split)
        if last:
            update(steps, *last, x[of_a.dense(rows, k), last[1].cols.span], -1.0)
        last = panel, solved()


def _fan_in(steps: Steps, a: Sharded, x: Sharded, of_a: Triangle) -> None:
    """Left-looking, for a triangle whose columns are split: the ranks' partial sums go to a block's owner."""
    blocks, rows, cols, ranks = _in_order(x, of_a), x.rows.span, x.cols.span, x.ranks
    panels = ahead(fetch(a[k, of_a.mT.reaching(rows, k)], cols=x.rows.split) for k, _ in blocks)

    def finish(block: Block, panel: Sharded, total: Tensor, wait: Wait) -> None:
        wait()
        if block.owner == ranks.rank:
            steps.solve(panel.at(block.span, block.span), x.at(block.span, cols).sub_(total), of_a)

    last = None
    for block, panel in zip(blocks, panels, strict=True):
        k, total = block.span, x.local.new_zeros((*x.batch, len(block.span), len(cols)))
        if last:  # All but the last block's share is added while that is still being reduced.
            previous = last[0].span
            earlier = of_a.mT.dense(rows, previous)
            steps.add_product(panel.at(k, earlier), x.at(earlier, cols), total, 1.0)
            finish(*last)
            steps.add_product(panel.at(k, previous), x.at(previous, cols), total, 1.0)
        last = block, panel, total, ranks.reduce(total, block.owner)
    if last:
        finish(*last)


def _panels(x: Sharded) -> Iterator[Block]:
    """The blocks of a factorization, with the first columns apart."""
    depth = depth_for(x.local.dtype)
    for span, owner in x.rows.split.blocks:
        if span.start == 0 and len(span) > depth:
            yield Block(span[:depth], owner)
            span = span[depth:]
        yield Block(span, owner)


def factor(steps: Steps, x: Sharded) -> Tensor:
    """Right-looking, on the lower triangle of dealt rows. It gives `info`, and never looks at it.

    After a failure NaN spreads, and every rank still takes every step.
    """
    n, ranks, blocks = x.shape[0], x.ranks, list(_panels(x))
    failures = x.local.new_zeros((*x.batch, n + 1), dtype=torch.int32)  # each block's, at its first column

    def start(block: Block) -> Pending:
        k, below = block.span, x[range(block.span.stop, n), block.span]
        if block.owner == ranks.rank:
            steps.factor(x.at(k, k), failures[..., k.start])
        if below.rows.span:
            steps.solve(fetch(x[k, k])().local.conj(), below.local.mT, LOWER)
        return fetch(below)

    def subtract(k: range, panel: Sharded, cols: range) -> None:
        for rows, strip, part in staircase(x[range(cols.start, n), cols], LOWER):
            operands = x.at(rows, k), panel.at(strip, k).mH, x.at(rows, strip)
            if k.start == 0 and len(k) <= depth_for(x.local.dtype):
                steps.subtract_in_order(*operands, part)
            else:
                steps.add_product(*operands, -1.0, part)

    pending = start(blocks[0]) if blocks else None
    for (k, _), following in itertools.pairwise(blocks):
        assert pending
        panel, pending = pending(), None
        subtract(k, panel, following.span)
        pending = start(following)  # the look-ahead: this panel travels under the trailing update
        subtract(k, panel, range(following.span.stop, n))
        del panel
    columns = torch.arange(n + 1, dtype=torch.int32, device=failures.device)
    info = torch.where(failures > 0, failures + columns, _NO_FAILURE).amin(-1)
    if info.numel():
        ranks.all_reduce(info, "MIN")()
    return info.masked_fill_(info == _NO_FAILURE, 0)


def factor_gradient(steps: Steps, lower: Sharded, x: Sharded) -> None:
    """Turns the lower triangle of a factor's gradient, in dealt rows, into the matrix's.

    That is the Hermitian `s` with `tril(2 * s @ lower) = tril(x)`, found from the last block on.
    """
    n, ranks, blocks = x.shape[0], x.ranks, x.rows.split.blocks[::-1]
    panels = ahead(fetch(lower[range(k.start, n), k]) for k, _ in blocks)
    for (k, owner), panel in zip(blocks, panels, strict=True):
        later = range(k.stop, n)
        corner, below = panel.at(k, k).to(x.local.dtype), x[later, k]
        if later:
            steps.add_product(x.at(later, later), panel.at(later, k), below.local, -1.0, beta=0.5)
            steps.solve(corner.mT, below.local.mT, LOWER.mT)
            total = x.local.new_zeros((*x.batch, len(k), len(k)))
            own = fetch(panel[later, k], x.rows.split)()
            steps.add_product(below.local.mH, own.local, total, -2.0, LOWER)
            wait = ranks.reduce(total, owner)
            move(below.mH, x[k, later], passes=1)
            wait()
        if owner == ranks.rank:
            steps.factor_gradient(corner, x.at(k, k).add_(total) if later else x.at(k, k))


def invert_from_factor(steps: Steps, lower: Sharded, x: Sharded) -> None:
    """Fills dealt rows with the lower triangle of `inv(lower @ lower.mH)`. `lower` has whole rows."""
    x.local.zero_()
    for diagonal in x.diagonals():
        diagonal.fill_(1)
    substitute(steps, lower, x, LOWER, inverts=True)
    # Each block of rows adds its square to the rows up to its own, as in LAPACK's lauum.
    blocks = [k for k, _ in x.rows.split.blocks]
    for k, panel in zip(blocks, ahead(fetch(x[k, range(k.stop)]) for k in blocks), strict=True):
        leading = range(k.stop)
        x.at(k, leading).zero_()
        update(steps, fetch(panel.mH, x.rows.split)(), panel, x[leading, leading], 1.0, LOWER)
