"""Lists the programs that calls can need, by planning every operation's spread of samples on meta tensors."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from .._bench.case import matmul_precision
from .._bench.families import RECIPES
from .._jit.spec import Card, Launch, Program
from .._torch import sample
from .._torch.explanation import Explanation
from ..optim import _hopper

_STACKS = [
    (n, *sides) for n in (1, 12, 48) for x in (256, 768, 2048) for sides in ((x, x), (x, 4 * x), (4 * x, x))
]


class Precision(NamedTuple):
    operands: torch.dtype
    result: torch.dtype
    tf32: bool = False


class Call(NamedTuple):
    op: str
    sizes: sample.Sizes
    variant: sample.Variant
    precision: Precision


def precisions(dtypes: Iterable[torch.dtype]) -> Iterator[Precision]:
    for dtype in dtypes:
        yield Precision(dtype, dtype)
        if dtype.itemsize == 2:
            yield Precision(dtype, torch.float32)
        if dtype in (torch.float32, torch.complex64):
            yield Precision(dtype, dtype, tf32=True)


def calls(precision: Precision) -> list[Call]:
    return [
        Call(recipe.name, sizes, variant, precision)
        for recipe in RECIPES.values()
        if precision.operands in recipe.dtypes
        for sizes, variant in recipe.spread()
        if precision.operands.is_complex or not variant.conjugated
    ]


def _explain(call: Call, card: Card, kernel: str | None) -> list[Explanation]:
    dtype, out_dtype, tf32 = call.precision
    made = RECIPES[call.op].build(sample.Maker(call.variant, dtype, out_dtype, sample.META), *call.sizes)
    with matmul_precision("tf32" if tf32 else "float32"):
        return made.explain(card, kernel)


@functools.cache
def _candidates(call: Call, card: Card) -> tuple[str, ...]:
    return _explain(call, card, "torch")[0].candidates  # This kernel takes no planning.


def muon_programs(card: Card) -> list[Program]:
    """Of the products in Hopper's plan for the iteration. Other cards take the public calls."""
    plans = (_hopper.plan(card, shape, [(3.0, -3.0, 1.0)] * 3) for shape in _STACKS if card.capability == 90)
    return [launch.program for plan in plans for launch in plan.launches]


def sharded_programs(dtypes: Iterable[torch.dtype]) -> list[Program]:
    """Those that only a factorization across ranks needs."""
    from .._distributed.first_columns import program_for

    return [program_for(torch.promote_types(dtype, torch.float32)) for dtype in dtypes]


def launches(among: Iterable[Call], card: Card, kernel: str | None = None) -> dict[Program, Launch]:
    """Each program that `kernel`, or else default dispatch, needs, with its hungriest launch."""
    found: dict[Program, Launch] = {}
    for call in among:
        if kernel is None or kernel in _candidates(call, card):
            for explained in _explain(call, card, kernel):
                for launch in sample.launches(explained):
                    if launch.shared_bytes >= found.get(launch.program, launch).shared_bytes:
                        found[launch.program] = launch
    return found
