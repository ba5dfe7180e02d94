"""Plans a whole call in its working dtype from substitutions, factorizations and products."""

import math

from ..._plan.builder import Builder
from ..problem import Factorization, Kind, Solve, Substitution
from . import gradient
from .pieces import mirror, working_buffer
from .recursive import Method, Planner

SPARE_BYTES = 2**25


def plan(method: Method, p: Solve, builder: Builder) -> None:
    a, b, x, batch = p.a, p.b, p.x, p.batch
    size = math.prod(batch) * x.rows * x.cols * x.dtype.itemsize
    room = 0 if p.has_buffer else size // 2
    if p.kind is Kind.GRADIENT:  # only its corners take the buffer
        room = max(size // 2 - gradient.RECURSIVE_BYTES, 0)
    if x.dtype.is_complex and not p.info and all(each.has_vector_lines for each in (a, b or x, x)):
        room = 2 * room + SPARE_BYTES // 2  # The real forms are twice as large, and nothing needs aligning.
    # A factorization in place should take little beside its matrix, and give the same bits as any other.
    planner = Planner(method, builder, batch, SPARE_BYTES + room, 1 / 3 if p.info else 1)

    if p.info:
        planner.factor(Factorization(a, x, p.info, batch))
    elif p.kind is Kind.TRIANGLE:
        planner.substitute(Substitution(a, b, x, batch, p.upper, p.unit, "alpha", p.alpha_imag))
    elif not b:
        inverse = working_buffer(builder, x, batch)
        planner.substitute(Substitution(a, None, inverse, batch))
        planner.multiply_adjoint(inverse, x)
        mirror(builder, x, batch)
    elif p.kind is Kind.GRADIENT:
        gradient.plan(planner, a, b, x)
    else:
        planner.substitute(Substitution(a, b, x, batch))
        planner.substitute(Substitution(a.adjoint, x, x, batch, upper=True))
