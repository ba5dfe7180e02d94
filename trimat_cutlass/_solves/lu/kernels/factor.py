"""Plans a factorization."""

from ...._jit.spec import Card
from ...._plan.builder import Builder
from ..problem import Elimination
from . import reference

MOST_SMALL = 32


def best(step: Elimination, card: Card) -> tuple[str, str]:
    """A kernel's name, and the reason."""
    if max(step.a.rows, step.a.cols) <= MOST_SMALL:
        return "small", "matrices this small fit in registers"
    return "blocked", "most of the work is in large products, which the engines do best"


def limit(kernel: str, step: Elimination, card: Card) -> str | None:
    """Why the sizes or the card rule this kernel out."""
    if kernel == "small" and max(step.a.rows, step.a.cols) > MOST_SMALL:
        return f"it is for up to {MOST_SMALL} rows and columns"
    return None


def plan(step: Elimination, builder: Builder, kernel: str | None = None) -> tuple[str, str]:
    """By this kernel, or else the best. Says which, and why."""
    choice = (kernel, f"forced by kernel={kernel!r}") if kernel else best(step, builder.card)
    reference.eliminate(step, builder)
    return choice
