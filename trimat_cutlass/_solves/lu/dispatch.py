"""The kernels of LU, and the choice among them. A call that factors is named by its factorization."""

import functools
from collections.abc import Iterator

from ..._jit.spec import Card
from ..._plan.family import Family
from ..._plan.kernel import Kernel, dtype_traits
from ..._plan.raw_layout import raw_layout_limit
from .kernels import compose, factor, reference, small_solve
from .problem import DTYPES, Kind, LUProblem, halves_of_batch

TYPES = dtype_traits(*DTYPES)


def _limit(name: str, p: LUProblem, card: Card) -> str | None:
    if name == "cutlass_sm80" and p.kind is Kind.SOLUTION:
        solved = (p.matrices[slot] for slot in ("lu", "x"))
        if not all(x.has_contiguous_lines for x in solved):
            return "the factors and the result must have contiguous rows or contiguous columns"
    if step := p.elimination:
        return factor.limit(name, step, card)
    if name == "small" and p.matrices["x"].rows > small_solve.ORDERS[-1]:
        return f"it is for orders up to {small_solve.ORDERS[-1]}"
    return None


def _reference_limit(p: LUProblem, card: Card) -> str | None:
    if p.kind is Kind.PERMUTATION:
        return "a permutation is exact, and needs no reference"
    return raw_layout_limit(next(iter(p.raw.expanded.values())))


def _kernel(name: str) -> Kernel[LUProblem]:
    return Kernel(name, TYPES, functools.partial(compose.plan, name), functools.partial(_limit, name))


KERNELS = {
    **{name: _kernel(name) for name in ("blocked", "sm80", "small", "cutlass_sm80")},
    "reference": Kernel("reference", TYPES, reference.plan, _reference_limit),
}


def _heuristic(p: LUProblem, card: Card) -> Iterator[tuple[str, str]]:
    if step := p.elimination:
        yield factor.best(step, card)
    else:
        yield "small", "factors this small fit in registers"
        yield "blocked", "the pivots become a permutation, and each triangle gets the best kernel of trsm"


LU = Family(KERNELS, _heuristic, split=halves_of_batch)
