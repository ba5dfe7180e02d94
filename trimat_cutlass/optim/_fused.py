"""A step of Muon for a stack of alike parameters on a GPU: two fused passes around the iteration."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.family import OLDEST_CAPABILITY
from .._plan.matrix import VECTOR_BYTES
from .._torch import call_cache
from .._torch.compat import increment_versions
from .._torch.entry import PLAIN_TYPES
from .._torch.overlap import overlaps_itself
from . import _passes
from ._newton_schulz import iterate_scaled
from ._passes import Matrices, padded
from ._polynomials import STACK_SCALE
from ._rule import Rule, Weight

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Layout(NamedTuple):
    """What the kernels need to know of a parameter, its gradient and its momentum."""

    device: torch.device
    param: Matrices
    grad: Matrices
    average: Matrices


def likeness(x: Tensor) -> tuple[Any, ...]:
    """All of a tensor that `layout_of` looks at."""
    return type(x), x.device, x.dtype, x.shape, x.stride(), x.is_neg()


def layout_of(weight: Weight, flattened: bool) -> Layout | None:
    """None if the kernels cannot serve these tensors."""
    param, grad, average = weight
    card = call_cache.card_of(param.device)
    if card is None or card.capability < OLDEST_CAPABILITY or grad.dtype != average.dtype:
        return None
    if any(type(x) not in PLAIN_TYPES or x.is_neg() for x in weight):
        return None
    return _layout(tuple(map(likeness, weight)), flattened)


@functools.lru_cache(maxsize=1024)
def _layout(likenesses: tuple[tuple[Any, ...], ...], flattened: bool) -> Layout | None:
    _, devices, dtypes, shapes, strides, _ = zip(*likenesses, strict=True)
    if len({*devices}) > 1 or len({*shapes}) > 1 or not {*dtypes} <= {*_DTYPES}:
        return None
    param, grad, average = (
        torch.empty_strided(shapes[0], own, dtype=dtype, device="meta")
        for dtype, own in zip(dtypes, strides, strict=True)
    )
    if overlaps_itself(param) or overlaps_itself(average):
        return None
    # The iteration commutes with transposing and with reordering columns, so the stack follows the memory.
    axes = range(param.dim())
    slowest_first = functools.partial(sorted, key=param.stride, reverse=True)
    if flattened:
        order, sizes = [0, *slowest_first(axes[1:])], (1, len(param), math.prod(param.shape[1:]))
    else:
        order = [*slowest_first(axes[:-2]), *slowest_first(axes[-2:])]
        sizes = (math.prod(param.shape[:-2]), param.shape[order[-2]], param.shape[order[-1]])
    if max(sizes) >= 2**31:
        return None
    try:
        views = [x.permute(order).view(sizes) for x in (param, grad, average)]
    except RuntimeError:  # three strides cannot describe them
        return None
    return Layout(devices[0], *(Matrices.of(x) for x in views))


def step(weights: Sequence[Weight], layout: Layout, rule: Rule, lr_factor: float) -> None:
    params, grads, averages = zip(*weights, strict=True)
    addresses = [x.data_ptr() for x in (*params, *grads, *averages)]
    count, device = len(weights), layout.device
    aligned = math.gcd(*addresses) % VECTOR_BYTES == 0
    gather = _passes.loaded(device, _passes.gather, count, layout.grad, layout.average, aligned)
    update = _passes.loaded(device, _passes.update, count, layout.param, aligned)
    increment_versions(params + averages)

    matrices, rows, cols = layout.param.sizes
    stack = torch.empty(count * matrices, padded(rows), padded(cols), dtype=torch.float16, device=device)
    gains = torch.empty(count * matrices, 1, 1, dtype=torch.float32, device=device)
    mixture, stages = (1 - rule.momentum, rule.momentum if rule.nesterov else 1.0), rule.schedule.stages
    gather(stack.data_ptr(), gains.data_ptr(), *addresses[count:], *mixture, rule.eps, stages[0].linear_norm)
    stack = iterate_scaled(stack, gains, stages)

    # A rate that is on the card stays there, so that nothing waits and a CUDA graph follows it.
    if isinstance(rule.lr, Tensor) and rule.lr.device == device:
        lr_on_card = rule.lr.double()
        lr_address, lr = lr_on_card.data_ptr(), 0.0
    else:
        lr_address, lr = 0, float(rule.lr)
    scalars = lr, rule.weight_decay, lr_factor / STACK_SCALE
    update(stack.data_ptr(), gains.data_ptr(), lr_address, *addresses[:count], *scalars)
