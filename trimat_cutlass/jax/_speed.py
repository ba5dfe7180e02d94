"""Whether `accelerate` gains by a call. The bounds come from an H200."""

import math

import torch

from .._jit.spec import Card
from .._plan.family import OLDEST_CAPABILITY
from .._solves.triangular import _TRSM
from ..integrations.accelerate._speed import _has_full_rate
from ._request import Request

_SOLVES = ("cholesky_ex", "trsm", "_cholesky_gradient")
# Of an operand. With fewer, a lone call is bound by the host, where Python costs 10 to 30 µs.
_LEAST_SOLVED_ENTRIES = 2**18
# XLA fuses a thin product with its masks.
_LEAST_MULTIPLY_ADDS, _LEAST_SIDE = 2**27, 16


def suits(card: Card, dtype_name: str) -> bool:
    dtype = getattr(torch, dtype_name, None)
    if card.capability < OLDEST_CAPABILITY or not card.rates.known or dtype not in _TRSM.dtypes:
        return False
    return dtype.itemsize > 2 and _has_full_rate(card.rates, dtype)


def gains(request: Request, is_differentiated: bool) -> bool:
    """A derivative has enough steps for XLA to make a CUDA graph, which cannot hold JAX's own solves."""
    shapes = [x.tensor().shape for x in request.operands.values()]
    if request.operation in _SOLVES:
        return is_differentiated or max(map(math.prod, shapes)) >= _LEAST_SOLVED_ENTRIES
    sides = *shapes[0][-2:], shapes[1][-1]
    return min(sides) >= _LEAST_SIDE and math.prod(request.check()) * sides[1] >= _LEAST_MULTIPLY_ADDS
