"""Plans the gradient of a factorization: the Hermitian x with tril(2 * x @ factor) = tril(grad).

x may be grad.
"""

import math

from ..._plan.matrix import Matrix
from ..._plan.move import Change, move
from ..._products.problem import Structure
from ..problem import Substitution
from . import small
from .pieces import Range, block, mirror, working_buffer
from .recursive import Planner

# Of the factors. Below this, recursion adds more to the critical path of solves than it saves in work.
RECURSIVE_BYTES = 12 * 2**20
# Of the time, the most that the two products of one level take. They have 9/16 of the work at the top.
_SHARE = 0.56


def plan(planner: Planner, factor: Matrix, grad: Matrix, x: Matrix) -> None:
    """Runs a blocked factorization backwards, in as little as a quarter of the formula's work."""
    n, batch, leaf = factor.rows, planner.batch, small.most_gradient_order(x.dtype)
    if n <= leaf:
        return small.gradient(factor, grad, x, batch, planner.builder)
    if math.prod(batch) * n**2 * x.dtype.itemsize <= RECURSIVE_BYTES:
        return _by_formula(planner, factor, grad, x)
    middle = max(n // (2 * leaf), 1) * leaf
    first, last = Range(0, middle), Range(middle, n - middle)
    corner, panel = block(factor, first, first), block(factor, last, first)
    of_corner, of_panel, of_last = block(x, first, first), block(x, last, first), block(x, last, last)
    plan(planner, block(factor, last, last), block(grad, last, last), of_last)
    planner.multiply(
        Structure.DENSE, of_last, panel, block(grad, last, first), of_panel, -2.0, 1.0, share=_SHARE
    )
    turned = of_panel.transposed
    planner.substitute(Substitution(corner.transposed, turned, turned, batch, upper=True, alpha=0.5))
    move(planner.builder, of_panel.adjoint, block(x, first, last), batch)
    planner.multiply(
        Structure.RESULT,
        of_panel.adjoint,
        panel,
        block(grad, first, first),
        of_corner,
        -2.0,
        1.0,
        share=_SHARE,
    )
    return plan(planner, corner, of_corner, of_corner)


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
