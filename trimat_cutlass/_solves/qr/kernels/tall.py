"""Panels of any height. One that is too tall for a block goes by TSQR, and still has LAPACK's reflectors.

Leaves below the top rows are each reduced to a triangle. That is an orthogonal change of rows which hold no
diagonal entry, so it commutes with Householder's method: the stack of the top rows and those triangles has
the panel's own R and tau, and the leaves' reflectors take its reflectors, or its Q, back to the panel's.
"""

import math

from ...._jit.spec import Card
from ...._plan.builder import Builder
from ...._plan.kernel import ceil_div
from ...._plan.matrix import Matrix
from . import panel
from .buffers import columns
from .panel import MOST_ROWS, Leaves, Reflectors

_LEAF_ROWS = (512, 1024, 2048, MOST_ROWS)
_ONE_RUN_BYTES = 2**28


def factor(
    builder: Builder, batch: tuple[int, ...], a: Matrix, x: Matrix, tau: Matrix, keeps: bool
) -> Reflectors | None:
    """As geqrf. With `keeps` it returns the reflectors, unless it went by leaves."""
    if a.rows <= MOST_ROWS:
        return panel.factor(builder, batch, a, x, tau.rows, tau=tau, packs=True, keeps=keeps)
    with builder:
        leaves, stack = _stack_for(builder, batch, a, a.cols, a.cols)
        reflectors = panel.factor(builder, batch, a, stack, a.cols, keeps=True, leaves=leaves)
        factor(builder, batch, stack, stack, tau, keeps=False)
        assert reflectors
        panel.form(builder, batch, reflectors, stack, x, leaves)
    return None


def triangulate(
    builder: Builder,
    batch: tuple[int, ...],
    a: Matrix,
    r: Matrix,
    q: Matrix | None,
    count: int,
    more: Matrix | None = None,
) -> None:
    """`r` gets the first rows of `Q.mT @ a` and of `Q.mT @ more`, for the Q of the first `count` columns."""
    with builder:
        if a.rows <= MOST_ROWS:
            reflectors = panel.factor(builder, batch, a, r, count, more=more, keeps=bool(q))
            if q and reflectors:
                panel.form(builder, batch, reflectors, None, q)
            return
        leaves, stack = _stack_for(builder, batch, a, count, r.cols)
        if q:
            reflectors = panel.factor(builder, batch, a, stack, count, keeps=True, leaves=leaves)
            triangulate(builder, batch, stack, r, stack, count)
            assert reflectors
            panel.form(builder, batch, reflectors, stack, q, leaves)
        else:
            _reduce(builder, batch, a, more, stack, count, leaves)
            triangulate(builder, batch, stack, r, None, count)


def _reduce(
    builder: Builder,
    batch: tuple[int, ...],
    a: Matrix,
    more: Matrix | None,
    stack: Matrix,
    count: int,
    leaves: Leaves,
) -> None:
    """Nothing needs these reflectors afterwards, so the halves of a large matrix share their memory."""
    factored = leaves.pieces - 1
    run = ceil_div(factored, 2) if a.rows * count * a.dtype.itemsize > _ONE_RUN_BYTES else factored
    # The rows that a run only copies lie on the last triangle of the run above, which therefore comes later.
    for first in reversed(range(0, factored, run)):
        own, top = leaves._replace(pieces=min(run, factored - first) + 1), first * leaves.rows
        rows = min(own.head + (own.pieces - 1) * own.rows, a.rows - top)
        part = stack.block(first * own.head, 0, own.pieces * own.head, stack.cols)
        with builder:
            beside = more and more.block(top, 0, rows, more.cols)
            panel.factor(builder, batch, a.block(top, 0, rows, a.cols), part, count, more=beside, leaves=own)


def _stack_for(
    builder: Builder, batch: tuple[int, ...], a: Matrix, count: int, cols: int
) -> tuple[Leaves, Matrix]:
    """A stack's leaves start where its triangles do, which keeps their zeros exact."""
    head = max(1 << (count - 1).bit_length(), 4)
    options = [_leaves(a.rows, head, most) for most in _LEAF_ROWS if most >= 4 * head]
    leaves = min(options, key=lambda x: _time(x, a, math.prod(batch), builder.card))
    return leaves, columns(builder, a.dtype, batch, leaves.pieces * head, cols)


def _leaves(rows: int, head: int, most: int) -> Leaves:
    own = ceil_div(rows - head, ceil_div(rows - head, most) * head) * head
    return Leaves(1 + ceil_div(rows - head, own), head, own)


def _time(leaves: Leaves, a: Matrix, matrices: int, card: Card) -> float:
    """For each column. A stack that is too tall has leaves of its own."""

    def both_ways(rows: int, count: int) -> list[float]:
        return [panel.best_strip(a, rows, matrices * count, card, forward)[0] for forward in (True, False)]

    stack = leaves.pieces * leaves.head
    forward, backward = both_ways(min(stack, MOST_ROWS), ceil_div(stack, MOST_ROWS))
    of_stack = forward if stack <= MOST_ROWS else 2 * forward + backward
    return sum(both_ways(leaves.rows, leaves.pieces - 1)) + of_stack
