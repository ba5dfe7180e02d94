"""Whether `accelerate` gains by a call. The bounds come from an H200."""

import math

import torch

from .._jit.spec import Card
from .._plan.family import OLDEST_CAPABILITY
from .._solves.triangular import _TRSM
from ..integrations.accelerate._speed import _has_full_rate
from ._request import Request

# Below these, a lone call is bound by the host, where Python costs it 5 to 30 µs.
_TINY_ORDER = 32  # JAX has a quick kernel for smaller factors
_LEAST_FACTORED_ENTRIES = {"tiny": 2**21, "batch": 2**16, "single": 2**17}
_LEAST_SOLVED_ENTRIES, _LEAST_SOLVED_MULTIPLY_ADDS = 2**18, 2**22  # of a batch, and of one triangle
# XLA fuses a thin product with its masks.
_LEAST_MULTIPLY_ADDS, _LEAST_SIDE = 2**27, 16


def suits(card: Card, dtype_name: str) -> bool:
    dtype = getattr(torch, dtype_name, None)
    if card.capability < OLDEST_CAPABILITY or not card.rates.known or dtype not in _TRSM.dtypes:
        return False
    is_timed = card.capability == 90 or not dtype.is_complex
    return dtype.itemsize > 2 and is_timed and _has_full_rate(card.rates, dtype)


def gains(request: Request, is_differentiated: bool) -> bool:
    """A derivative has enough steps for XLA to make a CUDA graph, which cannot hold JAX's own solves."""
    first, *others = (x.tensor().shape for x in request.operands.values())
    if request.operation not in ("cholesky_ex", "trsm", "_cholesky_gradient"):
        sides = *first[-2:], others[0][-1]
        return min(sides) >= _LEAST_SIDE and math.prod(request.check()) * sides[1] >= _LEAST_MULTIPLY_ADDS
    if is_differentiated:
        return True
    order, is_batch = first[-1], first[:-2].numel() > 1
    if not others:
        kind = "tiny" if order < _TINY_ORDER else "batch" if is_batch else "single"
        return first.numel() >= _LEAST_FACTORED_ENTRIES[kind]
    if is_batch:
        return max(first.numel(), others[0].numel()) >= _LEAST_SOLVED_ENTRIES
    return order * others[0].numel() >= _LEAST_SOLVED_MULTIPLY_ADDS
