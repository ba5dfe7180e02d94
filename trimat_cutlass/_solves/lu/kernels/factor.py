"""Plans a factorization."""

import math

from ...._jit.spec import Card
from ...._plan.builder import Builder
from ...dispatch import BY_CUTLASS, BY_DEFAULT
from ...kernels.compose import SPARE_BYTES
from ...kernels.recursive import Planner
from ..problem import Elimination
from . import blocked, small

MOST_SMALL = small.SIDES[-1]


def best(step: Elimination, card: Card) -> tuple[str, str]:
    """A kernel's name, and the reason."""
    if max(step.a.rows, step.a.cols) <= MOST_SMALL:
        return "small", "matrices this small fit in registers"
    return "blocked", "panels in registers have the shortest critical path, and the engines do the rest"


def limit(kernel: str, step: Elimination, card: Card) -> str | None:
    """Why the sizes or the card rule this kernel out."""
    if kernel == "small" and max(step.a.rows, step.a.cols) > MOST_SMALL:
        return f"it is for up to {MOST_SMALL} rows and columns"
    return None


def plan(step: Elimination, builder: Builder, kernel: str) -> None:
    if kernel == "small":
        return small.factor(step, builder)
    method = BY_CUTLASS if kernel == "cutlass_sm80" else BY_DEFAULT
    lu, matrices = step.lu, math.prod(step.batch)
    # An unaligned matrix needs that room for its aligned copies.
    room = matrices * lu.rows * lu.cols * lu.dtype.itemsize // 4 if lu.has_vector_lines else 0
    planner = Planner(method, builder, step.batch, SPARE_BYTES + room)
    return blocked.factor(step, planner, clusters=kernel == "blocked" and builder.card.capability == 90)
