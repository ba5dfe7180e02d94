"""Products of sharded matrices: SUMMA on one dimension, with each panel sent under the one before."""

from collections.abc import Callable, Iterator
from typing import Any

from .._products.folding import fold_batch, summed_axes
from .._torch.checks import broadcast
from .exchange import ahead, fetch, move
from .layout import WHOLE, Triangle, block_size, cuts, overlap
from .matrix import COLUMNS, ROWS, Axis, Sharded
from .steps import Steps


def is_thin(width: int, x: Sharded) -> bool:
    """Whether work on `x` with so many columns is bound by memory, so that balancing it would not pay."""
    return width <= block_size(max(x.shape), x.ranks.size)


def staircase(c: Sharded, part: Triangle) -> Iterator[tuple[range, range, Triangle]]:
    """Covers a rank's rows of a triangle by strips of columns, with one edge in each.

    It gives their rows and columns, and the triangle within each. Each column is in one strip only, so a
    kernel that copies its operands copies the long one once.
    """
    rank, rows, cols = c.ranks.rank, c.rows.span, c.cols.span
    edge = cols.stop if part.upper else cols.start
    for run in c.rows.runs(rank)[:: -1 if part.upper else 1]:
        if part.upper:
            own, strip = range(rows.start, run.stop), overlap(cols, range(run.start + part.diagonal, edge))
        else:
            own, strip = range(run.start, rows.stop), overlap(cols, range(edge, run.stop + part.diagonal))
        if strip:
            above = c.rows.place(rank, run).start - c.rows.place(rank, own).start
            yield own, strip, Triangle(part.upper, run.start - above + part.diagonal - strip.start)
            edge = strip.start if part.upper else strip.stop


def update(
    steps: Steps, a: Sharded, b: Sharded, c: Sharded, alpha: Any, of_c: Triangle | None = None
) -> None:
    """`c += alpha * a @ b`, where this rank has all that its entries of `c` need.

    It sums over the batch dimensions in which `c` is broadcast.
    """
    inner, summed = a.cols.span, summed_axes(c.local, broadcast("a", a.batch, "b", b.batch))
    for rows, cols, part in staircase(c, of_c) if of_c else [(c.rows.span, c.cols.span, None)]:
        x, y, d = a.at(rows, inner), b.at(inner, cols), c.at(rows, cols)
        if summed:
            x, y, d = *fold_batch(d, x, y), d.squeeze(summed)
        steps.add_product(x, y, d, alpha, part)


def _update_by_triangle(steps: Steps, a: Sharded, b: Sharded, c: Sharded, alpha: Any, of_a: Triangle) -> None:
    """`update` by a triangle of `a`. What lies outside it meets no entry of `b`, which may be NaN."""
    rank, cols = a.ranks.rank, c.cols.span
    for inner in a.cols.runs(rank):
        for run in a.rows.runs(rank):
            for rows, terms, on_edge in of_a.edge_pieces(run, inner):
                operands = a.at(rows, terms), b.at(terms, cols), c.at(rows, cols), alpha
                steps.add_triangle_product(*operands, of_a) if on_edge else steps.add_product(*operands)
        rows = of_a.dense(a.rows.span, inner)
        steps.add_product(a.at(rows, inner), b.at(inner, cols), c.at(rows, cols), alpha)


def multiply(
    steps: Steps,
    a: Sharded,
    b: Sharded,
    c: Sharded,
    alpha: Any,
    of_a: Triangle | None = None,
    of_c: Triangle | None = None,
) -> None:
    """`c += alpha * a @ b` in any layouts, with a triangle of `a` or of `c`. `c` stays where it is."""
    if of_c and c.dim == COLUMNS:
        return multiply(steps, b.mT, a.mT, c.mT, alpha, of_c=of_c.mT)
    rows, inner, cols = c.rows.span, a.cols.span, c.cols.span

    def add(x: Sharded, y: Sharded, z: Sharded) -> None:
        _update_by_triangle(steps, x, y, z, alpha, of_a) if of_a else update(steps, x, y, z, alpha, of_c)

    is_narrow = not of_c and is_thin(len(cols), a)
    if is_narrow and a.dim == COLUMNS:  # The partial sums are smaller than `a`, so they travel instead.
        total = Sharded(
            c.local.new_zeros((*c.batch, *c.shape)), Axis(rows, WHOLE), Axis(cols, WHOLE), c.ranks
        )
        add(a, fetch(b, a.cols.split)(), total)
        c.ranks.all_reduce(total.local)()
        return move(total, c, add=True)

    def start(terms: range) -> Callable[[], tuple[Sharded, Sharded]]:
        reached = of_a.reaching(rows, terms) if of_a else rows
        left, right = fetch(a[reached, terms], rows=c.rows.split), fetch(b[terms, cols], cols=c.cols.split)
        return lambda: (left(), right())

    stays = a.dim == ROWS and a.rows.split is c.rows.split
    width = block_size(max(len(inner), min(c.shape)), c.ranks.size)
    for left, right in ahead(map(start, cuts(inner, max(len(inner), 1) if is_narrow and stays else width))):
        add(left, right, c[left.rows.span, cols])
        del left, right
    return None
