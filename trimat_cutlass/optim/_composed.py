"""A step of Muon from PyTorch's elementwise operations, for what the fused kernels do not take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._torch.entry import is_distributed
from ._newton_schulz import iterate
from ._rule import Rule, Weight

OWN_BYTES = 6  # for each element, beside the iteration's: a direction in bfloat16, and an update in float32


def step(weights: Sequence[Weight], rule: Rule, lr_factor: float) -> None:
    def orthogonalized(stack: Tensor) -> Tensor:
        matrices = stack.flatten(2) if rule.flattened else stack
        return iterate(matrices, rule.schedule, rule.eps, torch.float32).view(stack.shape)

    # bfloat16 has the range of any gradient, which float16 has only once the norm is divided out.
    first = weights[0].param
    updates: Tensor | list[Tensor]
    if is_distributed(first):
        from ._shards import on_whole_matrices

        directions = [_direction(weight, rule).bfloat16() for weight in weights]
        updates = on_whole_matrices(orthogonalized, directions, 1 if rule.flattened else first.dim() - 1)
    else:
        stack = first.new_empty((len(weights), *first.shape), dtype=torch.bfloat16)
        for weight, place in zip(weights, stack.unbind(), strict=True):
            _direction(weight, rule, out=place)
        updates = orthogonalized(stack)

    lr = float(rule.lr)
    for index, (param, _, _) in enumerate(weights):
        if rule.weight_decay:
            param.mul_(1 - lr * rule.weight_decay)
        param.add_(updates[index], alpha=-lr * lr_factor)


def _direction(weight: Weight, rule: Rule, out: Tensor | None = None) -> Tensor:
    """Takes the gradient into the momentum, and returns what is to be orthogonalised."""
    average = weight.average.lerp_(weight.grad, 1 - rule.momentum)
    if rule.nesterov:
        return torch.lerp(weight.grad, average, rule.momentum, out=out)
    return average if out is None else out.copy_(average)
