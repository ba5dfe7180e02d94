"""Plans a whole call from a factorization, permutations and substitutions."""

from ...._plan.builder import Builder
from ..problem import LUProblem
from . import factor


def plan(kernel: str, p: LUProblem, builder: Builder) -> None:
    if step := p.elimination:
        with builder:
            factor.plan(step, builder, kernel)
