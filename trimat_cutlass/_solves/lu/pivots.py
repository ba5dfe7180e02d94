"""Pivots in plain PyTorch, for CPU tensors and for `verify`."""

import math

import torch
from torch import Tensor


def are_valid(pivots: Tensor, rows: int) -> Tensor:
    """For each matrix, as `(..., 1, 1)`: whether every pivot names a row."""
    return ((pivots >= 1) & (pivots <= rows)).all(-1)[..., None, None]


def signed_diagonal(lu: Tensor, pivots: Tensor) -> Tensor:
    """That of `U`, negated where a step exchanged rows. Its product is the determinant."""
    diagonal, steps = lu.diagonal(dim1=-2, dim2=-1), torch.arange(1, lu.shape[-1] + 1, device=lu.device)
    return diagonal.where(pivots == steps, -diagonal)


def exchanged(x: Tensor, pivots: Tensor, undo: bool = False) -> Tensor:
    """`P.mT @ x`, or `P @ x` with `undo=True`. Pivots that are not valid give NaN."""
    rows, steps = x.shape[-2], pivots.shape[-1]
    partners = pivots.cpu().long().clamp(1, rows) - 1  # a GPU would take several launches for each step
    order = torch.arange(rows, device="cpu").repeat(*pivots.shape[:-1], 1)
    for k in reversed(range(steps)) if undo else range(steps):
        partner, own = partners[..., k, None], order[..., k, None].clone()
        order[..., k, None] = order.gather(-1, partner)
        order.scatter_(-1, partner, own)
    x, index = torch.broadcast_tensors(x, order.to(x.device)[..., None])
    return x.gather(-2, index).where(are_valid(pivots, rows), math.nan)
