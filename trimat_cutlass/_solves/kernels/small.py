"""`small`: triangles that fit in registers, by custom_kernels/solves/small_*.cu."""

import math

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..problem import Factorization, Substitution
from .launches import launch, program

ORDERS = (4, 8, 16, 32, 48)
MOST_FACTORED = 16
THREADS = 128


def _order(n: int) -> int:
    return next(order for order in ORDERS if n <= order)


def substitute(step: Substitution, builder: Builder) -> None:
    order = _order(step.a.rows)
    code = program("small_substitute", step.x.dtype, f"up to {order}", kOrder=order)
    launch(builder, step, code, ceil_div(step.systems, THREADS), THREADS)


def factor(step: Factorization, builder: Builder) -> None:
    order = _order(step.a.rows)
    code = program("small_factor", step.x.dtype, f"up to {order}", kOrder=order)
    launch(builder, step, code, ceil_div(math.prod(step.batch) * order, THREADS), THREADS)
