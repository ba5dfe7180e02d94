"""Plans the gradient of a factorization: the Hermitian x with tril(2 * x @ factor) = tril(grad).

x may be grad.
"""

import math

from ..._plan.matrix import Matrix
from ..._plan.move import Change, move
from ..._products.problem import Structure
from ..problem import Substitution
from . import small
from .pieces import STRIP_ORDER, Range, block, mirror, working_buffer
from .recursive import Planner

# Of the factors. Below these, recursion adds more to the critical path of solves than it saves in work.
RECURSIVE_BYTES, _RECURSIVE_ORDER = 12 * 2**20, 768
# Of a block column's corners. With more columns than this, halves win by their larger products.
_CORNER_BYTES, _MOST_COLUMNS = 4 * 2**20, 12
# Of the time, the most that the two products of one level take. They have 9/16 of the work at the top.
_SHARE = 0.56


def plan(planner: Planner, factor: Matrix, grad: Matrix, x: Matrix) -> None:
    """Runs a blocked factorization backwards, in as little as a quarter of the formula's work."""
    n, batch, leaf = factor.rows, planner.batch, small.most_gradient_order(x.dtype)
    entry_bytes = math.prod(batch) * x.dtype.itemsize
    if n <= leaf:
        return small.gradient(factor, grad, x, batch, planner.builder)
    if n**2 * entry_bytes <= RECURSIVE_BYTES and n <= _RECURSIVE_ORDER:
        return _by_formula(planner, factor, grad, x)
    width = _column_width(entry_bytes)
    by_columns = leaf < width < n <= _MOST_COLUMNS * width
    middle = width if by_columns else max(n // (2 * leaf), 1) * leaf
    first, last = Range(0, middle), Range(middle, n - middle)
    panel, of_panel, of_last = block(factor, last, first), block(x, last, first), block(x, last, last)
    plan(planner, block(factor, last, last), block(grad, last, last), of_last)
    planner.multiply(
        Structure.DENSE, of_last, panel, block(grad, last, first), of_panel, -2.0, 1.0, share=_SHARE
    )
    finish = _finish_column if by_columns else _finish_half
    finish(planner, block(factor, None, first), block(grad, first, first), block(x, None, first))
    return move(planner.builder, of_panel.adjoint, block(x, first, last), batch)


def _column_width(entry_bytes: int) -> int:
    """A power of two."""
    return min(1 << math.isqrt(_CORNER_BYTES // entry_bytes or 1).bit_length() - 1, STRIP_ORDER)


def _corner_and_panel(columns: Matrix) -> tuple[Matrix, Matrix]:
    side = columns.cols
    return block(columns, Range(0, side)), block(columns, Range(side, columns.rows - side))


def _solve_from_right(planner: Planner, corner: Matrix, x: Matrix) -> None:
    """Replaces x with the y of `2 * y @ corner = x`."""
    turned = x.transposed
    planner.substitute(Substitution(corner.transposed, turned, turned, planner.batch, upper=True, alpha=0.5))


def _finish_half(planner: Planner, factor: Matrix, grad: Matrix, x: Matrix) -> None:
    """`factor` and `x` are the first columns, and `grad` is their corner. The panel of x is unsolved."""
    (corner, panel), (of_corner, of_panel) = map(_corner_and_panel, (factor, x))
    _solve_from_right(planner, corner, of_panel)
    planner.multiply(Structure.RESULT, of_panel.adjoint, panel, grad, of_corner, -2.0, 1.0, share=_SHARE)
    plan(planner, corner, of_corner, of_corner)


def _finish_column(planner: Planner, factor: Matrix, grad: Matrix, x: Matrix) -> None:
    """The same with the formula for the corner, and one solve less on the critical path.

    The formula multiplies the corner's update by `corner.mH`, which undoes the solve of the panel. So the
    update takes the panel unsolved, and the panel joins the formula's second solve.
    """
    builder, batch = planner.builder, planner.batch
    (corner, panel), (of_corner, of_panel) = map(_corner_and_panel, (factor, x))
    with builder:
        wide = working_buffer(builder, of_corner, batch)
        planner.multiply_triangles(corner.adjoint, grad, wide)
        planner.multiply(Structure.RESULT, of_panel.adjoint, panel, wide, wide, -1.0, 1.0)
        mirror(builder, wide, batch)
        planner.substitute(Substitution(corner.adjoint, wide, of_corner, batch, upper=True, alpha=0.5))
        _solve_from_right(planner, corner, x)
        move(builder, of_corner, wide, batch)
        move(builder, wide, of_corner, batch, change=Change.PLUS_TRANSPOSE)


def _by_formula(planner: Planner, factor: Matrix, grad: Matrix, x: Matrix) -> None:
    """Solves 2 * factor.mH @ x @ factor = the lower triangle of factor.mH @ grad, mirrored.

    Both solves are whole. Solving for a triangle and adding its transpose saves a third of their work, but
    when blocked the two are far larger than their sum, and a kernel matrix's gradient loses several digits.
    """
    builder, batch, upper = planner.builder, planner.batch, factor.adjoint
    with builder:
        wide = working_buffer(builder, x, batch)
        planner.multiply_triangles(upper, grad, wide)
        mirror(builder, wide, batch)
        # By way of x, both results have one layout, and the two solves share their programs.
        half = x.transposed if x.has_vector_lines else wide
        for given, solved in ((wide, half), (half.adjoint, wide.adjoint)):
            planner.substitute(Substitution(upper, given, solved, batch, upper=True, alpha=0.5))
        # The mean keeps the errors of the two triangles cancelling, where a mirrored one would not.
        move(builder, wide, x, batch, change=Change.PLUS_TRANSPOSE)
