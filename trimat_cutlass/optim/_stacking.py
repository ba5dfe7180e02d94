"""Normalises matrices into a stack, and scales them there: by kernels if it can, and else in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._jit.spec import Card, Plan
from .._plan.family import OLDEST_CAPABILITY
from .._plan.matrix import VECTOR_BYTES
from .._torch import call_cache
from .._torch.compat import hidden_from_dynamo, is_watched
from . import _passes
from ._passes import Matrices, padded
from ._polynomials import STACK_SCALE
from ._schedule import Schedule

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_PLANNED = 2**30  # of a side, which the kernels count in 32 bits


def card_for(x: Tensor) -> Card | None:
    """None unless kernels may be launched on its memory, unseen by PyTorch."""
    if is_compiling() or is_watched() or type(x) is not Tensor or x.is_neg() or max(x.shape) >= _MOST_PLANNED:
        return None
    card = call_cache.card_of(x.device)
    return card if card and card.capability >= OLDEST_CAPABILITY else None


def stacked(x: Tensor, schedule: Schedule, eps: float) -> tuple[Tensor, Tensor]:
    """The stack and the gains that `iterate_scaled` takes."""
    if not (card_for(x) and schedule.in_float16 and x.dtype in _KERNEL_DTYPES):
        return _stacked_in_torch(x, schedule, eps)
    count, rows, cols = x.shape
    stack = x.new_empty(count, padded(rows), padded(cols), dtype=torch.float16)
    gains = x.new_empty(count, 1, 1, dtype=torch.float32)
    layout = Matrices.of(x), x.data_ptr() % VECTOR_BYTES == 0
    _run(_passes.normalize, layout, (stack, gains, x), eps, schedule.stages[0].linear_norm)
    return stack, gains


def rescale(stack: Tensor, factors: Tensor) -> None:
    if card_for(stack):
        _run(_passes.rescale, (Matrices.of(stack),), (stack, factors))
    else:
        stack.mul_(factors)


@hidden_from_dynamo
def _run(
    plan: Callable[..., Plan], layout: Sequence[Any], tensors: Sequence[Tensor], *scalars: float
) -> None:
    _passes.loaded(tensors[0].device, plan, *layout)(*(x.data_ptr() for x in tensors), *scalars)


def _stacked_in_torch(x: Tensor, schedule: Schedule, eps: float) -> tuple[Tensor, Tensor]:
    """With the arithmetic of custom_kernels/optim/norm.cu."""
    count, rows, cols = x.shape
    wide = torch.promote_types(x.dtype, torch.float32)
    tiny = torch.finfo(wide).tiny
    stack = x.new_empty(count, rows, cols, dtype=torch.float16 if schedule.in_float16 else torch.float32)
    # The squares of x itself might overflow or underflow.
    peak = torch.linalg.vector_norm(x, math.inf, dim=(1, 2), keepdim=True)
    unit = (peak.to(wide) / STACK_SCALE).clamp_(min=tiny)
    torch.div(x, unit, out=stack)
    norm = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True, dtype=torch.float32).double()
    norm *= unit.double() / STACK_SCALE
    wanted = norm.clamp(min=max(eps / STACK_SCALE, tiny))
    divisor = wanted.minimum(norm / schedule.stages[0].linear_norm).clamp_(min=tiny)
    torch.div(x, divisor.to(wide), out=stack)
    padding = (0, padded(cols) - cols, 0, padded(rows) - rows)
    return torch.nn.functional.pad(stack, padding) if any(padding) else stack, (divisor / wanted).float()
