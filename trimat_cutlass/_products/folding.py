"""Tensor helpers for derivatives under broadcasting."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._torch.checks import broadcast


def column_major(x: Tensor) -> bool:
    return bool(x.stride(-2) == 1 and x.stride(-1) != 1)


def _batch(x: Tensor, y: Tensor) -> tuple[int, ...]:
    return broadcast("a", x.shape[:-2], "b", y.shape[:-2])


def summed_axes(like: Tensor, batch: tuple[int, ...]) -> list[int]:
    sizes = (*[1] * (len(batch) + 2 - like.dim()), *like.shape[:-2])
    return [axis for axis, size in enumerate(batch) if sizes[axis] == 1 and size != 1]


def is_broadcast(like: Tensor, x: Tensor, y: Tensor) -> bool:
    """Whether x @ y must be summed over some batch dimension to get the shape of `like`."""
    return bool(summed_axes(like, _batch(x, y)))


def fold_batch(like: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Factors whose product is x @ y summed to the batch of `like`: those dimensions become part of K."""
    batch = _batch(x, y)
    summed = summed_axes(like, batch)
    if not summed:
        return x, y
    rank = len(batch)
    kept = [axis for axis in range(rank) if axis not in summed]
    length = math.prod([batch[axis] for axis in summed]) * x.shape[-1]

    def stacked(factor: Tensor) -> Tensor:
        factor = factor.expand(
            *(batch[axis] if axis in summed else size for axis, size in sizes(factor)), -1, -1
        )
        factor = factor.permute(*kept, *summed, rank, rank + 1)
        shape = (*factor.shape[: len(kept)], length, factor.shape[-1])
        if column_major(factor):  # a copy that does not transpose is the faster one
            return factor.movedim(-1, len(kept)).reshape(*shape[:-2], shape[-1], length).mT
        return factor.reshape(shape)

    def sizes(factor: Tensor) -> "enumerate[int]":
        return enumerate((*[1] * (rank + 2 - factor.dim()), *factor.shape[:-2]))

    return stacked(x.mT).mT, stacked(y)


def total(*terms: Tensor | bool) -> Tensor:
    """The sum of the terms that are tensors."""
    return functools.reduce(torch.add, [term for term in terms if isinstance(term, Tensor)])


def conjugate(x: Any) -> Any:
    return x.conjugate() if isinstance(x, complex) else x


def with_room_to_add(grad: Tensor, alpha: Any) -> tuple[Tensor, Any]:
    """The same product, with a gradient that can be added to its transpose without overflowing float16."""
    return (grad / 2, 2 * alpha) if grad.dtype == torch.float16 else (grad, alpha)


def real_diagonal(x: Tensor) -> Tensor:
    """Square matrices without the imaginary part of their diagonal, which may be NaN."""
    return torch.where(torch.eye(x.shape[-1], dtype=torch.bool, device=x.device), x.real, x)


def unmirrored(grad: Tensor, upper: bool, hermitian: bool = False) -> Tensor:
    """The gradient of a triangle, from that of the matrix that it was mirrored into."""
    both, diagonal = grad + (grad.mH if hermitian else grad.mT), grad.diagonal(dim1=-2, dim2=-1)
    strict = both.triu(1) if upper else both.tril(-1)
    return strict + torch.diag_embed(diagonal.real if hermitian else diagonal)
