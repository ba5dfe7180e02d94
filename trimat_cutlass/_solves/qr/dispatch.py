"""The heuristic that picks the kernel for a call of the QR family: a pure function of it and the card."""

import functools
from collections.abc import Callable, Iterator

import torch

from ..._jit.spec import Card
from ..._plan.family import Family
from ..._plan.kernel import Kernel, dtype_traits
from ..._plan.raw_layout import raw_layout_limit
from .kernels import compose, reference, small, vectors
from .kernels.compose import Method
from .problem import RESIDUALS, Kind, QrProblem

_ALL = dtype_traits(torch.float32, torch.float64) | {kind.value for kind in Kind}
_LONGEST = 2**31 - 2**13  # rows, with their padding, are counted in 32 bits


def _limit(p: QrProblem, card: Card) -> str | None:
    if not (p.a.rows and p.a.cols) or (p.tau and not p.tau.rows):
        return "there are no reflectors"
    return f"it is for sides up to {_LONGEST}" if max(p.a.rows, p.a.cols) > _LONGEST else None


def _factored_shape(p: QrProblem) -> tuple[int, int]:
    """With the most columns that the reflectors are applied to."""
    if not p.b:
        return p.a.rows, max(p.a.cols, p.q.cols if p.q else 0)
    if compose.joins_right_hand_sides(p):
        return p.a.rows, p.a.cols + p.b.cols
    return max(p.a.rows, p.a.cols), min(p.a.rows, p.a.cols)


def _small_limit(p: QrProblem, card: Card) -> str | None:
    if not (small.fits(*_factored_shape(p)) or vectors.serves(p)):
        rows, cols = small.HEIGHTS[-1], small.MOST_COLUMNS
        return f"it is for up to {rows} rows and {cols} columns, or {small.MOST_WIDE_ROWS} rows of any width"
    return _limit(p, card)


def _cutlass_limit(p: QrProblem, card: Card) -> str | None:
    if p.b and not all(x.has_contiguous_lines for x in (p.b, p.x) if x):
        return "every matrix must have contiguous rows or contiguous columns"
    return _limit(p, card)


def _kernel(name: str, method: Method, limit: Callable[[QrProblem, Card], str | None]) -> Kernel[QrProblem]:
    return Kernel(name, _ALL | {RESIDUALS}, functools.partial(compose.plan, method), limit)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        _kernel("small", Method(is_small=True), _small_limit),
        _kernel("blocked", Method(aligns=True), _limit),
        _kernel("cutlass_sm80", Method(widest=64, product_kernel="cutlass_sm80"), _cutlass_limit),
        Kernel[QrProblem]("reference", _ALL, reference.plan, lambda p, card: raw_layout_limit(p.raw["a"])),
    )
}


def _heuristic(p: QrProblem, card: Card) -> Iterator[tuple[str, str]]:
    if refusal := _limit(p, card):
        yield "reference", f"no other kernel serves this call: {refusal}"
    if not _small_limit(p, card):
        yield "small", "a thread, or part of a warp, can keep a whole column"
    yield "blocked", "blocks keep strips of a panel in registers, and the product kernels do the rest"


QR = Family(KERNELS, _heuristic)
