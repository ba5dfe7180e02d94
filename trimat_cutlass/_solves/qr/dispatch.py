"""The heuristic that picks the kernel for a call of the QR family: a pure function of it and the card."""

from collections.abc import Iterator

import torch

from ..._jit.spec import Card
from ..._plan.family import Family
from ..._plan.kernel import Kernel, dtype_traits
from ..._plan.raw_layout import raw_layout_limit
from .kernels import compose, reference
from .problem import Kind, QrProblem

_ALL = dtype_traits(torch.float32, torch.float64) | {kind.value for kind in Kind}


def _empty_limit(p: QrProblem, card: Card) -> str | None:
    return None if p.a.rows and p.a.cols and (not p.tau or p.tau.rows) else "there are no reflectors"


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel[QrProblem]("blocked", _ALL, compose.plan, _empty_limit),
        Kernel[QrProblem]("reference", _ALL, reference.plan, lambda p, card: raw_layout_limit(p.raw["a"])),
    )
}


def _heuristic(p: QrProblem, card: Card) -> Iterator[tuple[str, str]]:
    if _empty_limit(p, card):
        yield "reference", "with no reflectors there is nothing to compute"
    yield "blocked", "it serves every call"


QR = Family(KERNELS, _heuristic)
