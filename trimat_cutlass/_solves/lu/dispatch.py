"""The kernels of LU, and the choice among them. A call that factors is named by its factorization."""

import functools
from collections.abc import Iterator

import torch

from ..._jit.spec import Card
from ..._plan.family import Family
from ..._plan.kernel import Kernel, dtype_traits
from ..._plan.raw_layout import raw_layout_limit
from .kernels import compose, factor, reference
from .problem import LUProblem

TYPES = dtype_traits(torch.float32, torch.float64)


def _limit(name: str, p: LUProblem, card: Card) -> str | None:
    step = p.elimination
    return factor.limit(name, step, card) if step else None


def _reference_limit(p: LUProblem, card: Card) -> str | None:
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


LU = Family(KERNELS, _heuristic)
