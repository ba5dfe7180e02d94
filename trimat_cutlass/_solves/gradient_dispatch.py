"""Picks the kernel for the gradient of a factorization."""

import functools

from .._jit.spec import Card
from .._plan.builder import Builder
from .._plan.family import Family
from .._plan.kernel import Kernel
from .dispatch import BY_BEST_STEPS, TYPES
from .kernels import small, widening
from .problem import GRADIENT, Solve


def _plan_small(p: Solve, builder: Builder) -> None:
    assert p.b
    small.gradient(p.a, p.b, p.x, p.batch, builder)


def _small_limit(p: Solve, card: Card) -> str | None:
    if p.a.rows > (most := small.most_gradient_order(p.a.dtype)):
        return f"it is for orders up to {most}"
    return None if p.a.dtype == p.x.dtype else "its result has the dtype of the factor"


_SMALL = Kernel("small", TYPES | {GRADIENT}, _plan_small, _small_limit)
_BLOCKED = Kernel[Solve]("blocked", TYPES | {GRADIENT}, functools.partial(widening.plan, BY_BEST_STEPS))


_RULES = (
    ("small", "a matrix this small fits in shared memory"),
    ("blocked", "each of its steps gets the kernel that suits it"),
)
GRADIENTS = Family({kernel.name: kernel for kernel in (_SMALL, _BLOCKED)}, lambda p, card: _RULES)
