"""Picks the kernel for a product: a pure function of the problem and the card."""

from collections.abc import Iterator
from typing import Any

import torch

from .._jit.spec import Card
from .._plan.family import Family
from .._plan.kernel import Kernel
from . import contest, other_cards
from .kernels import (
    cutlass,
    direct,
    dots,
    few_rows,
    panels,
    plain,
    scores,
    simt,
    sm80,
    sm90,
    small,
    strided,
    trimat_steps,
    vector,
)
from .kernels.engine import Engine
from .kernels.rivalry import least_time
from .problem import Product, Structure

KERNELS = {
    kernel.name: kernel
    for family in (
        sm90,
        scores,
        sm80,
        small,
        strided,
        vector,
        few_rows,
        dots,
        direct,
        simt,
        panels,
        cutlass,
        trimat_steps,
        plain,
    )
    for kernel in family.KERNELS
}

_ENGINES: dict[str, Engine[Any]] = {"sm80": sm80.ENGINE, "sm90": sm90.ENGINE}

_SHORT_K = 128
_BY_PROFILE = ", by this card's profile from `trimat tune`"


def _default(p: Product, card: Card) -> tuple[Kernel[Product], str]:
    rules = _rules(p, card)
    if min(p.m, p.n) <= few_rows.ROWS and few_rows.beats_tiles(p, card):
        return KERNELS["few_rows"], "a few rows are bound by reading the other operand once"
    if contest.is_open(p) and (found := contest.winner(p, card)):
        entrant, kernel = found
        engine = _ENGINES.get(entrant.name)
        rules = iter([*other_cards.rules(p, card), (entrant.name, entrant.reason)])
        # An engine still has to beat what suits other cards, and CUTLASS's plan.
        if not (engine and (any(other_cards.rules(p, card)) or engine.table(p, card).has_cutlass)):
            reason = f"{entrant.reason}; it has the least estimated time"
            return kernel, reason + _BY_PROFILE * contest.prices(p, card).tuned
    name, reason = next(rule for rule in rules if KERNELS[rule[0]].refusal(p, card) is None)
    if engine := _ENGINES.get(name):
        kernel, reason = least_time(engine, reason, p, card)
        return kernel, reason + _BY_PROFILE * engine.table(p, card).tuned
    return KERNELS[name], reason


def _rules(p: Product, card: Card) -> Iterator[tuple[str, str]]:
    """For large products: kernels in order of preference. The first that can serve the problem gets it."""
    if p.dtype.is_complex:
        yield "cutlass_sm90", "CUTLASS's complex plan for Hopper's float64 tensor cores"
        yield "cutlass_sm80", "CUTLASS's complex plan for tensor cores"
    yield from other_cards.rules(p, card)
    if p.structure is Structure.RESULT and scores.beats_engine(p):
        yield "sm90_scores", "a triangular result of a short sum is bound by its stores"
    if p.dtype == torch.float64:
        if p.fills and p.k <= _SHORT_K < p.m:
            yield "sm80", "a block for each tile spreads the stores of a short float64 sum best"
        yield "sm90", "TMA feeds the float64 tensor cores with the least work on the side"
    yield "sm90", contest.SM90.reason
    yield "sm80", contest.SM80.reason
    yield "tiled", "no tensor-core kernel can serve this call"


PRODUCTS = Family(KERNELS, _default)
