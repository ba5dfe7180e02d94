"""What the products that add `beta * c` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.checks import broadcast
from .._torch.entry import apply
from .._torch.operation import Call, Shape
from .base import WITH_COMPLEX, ProductOperation
from .folding import conjugate, total, unmirrored


class WithAddend(ProductOperation):
    """A product whose last tensor is `c`, and whose last scalar is `beta`."""

    dtypes = WITH_COMPLEX
    may_cancel = True

    def variant(self, scalars: tuple[Any, ...]) -> object:
        return scalars[-1] == 0

    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        return lambda alpha, beta: (alpha, beta, None)

    def later_part(self, call: Call) -> Call:
        return call._replace(scalars=call.scalars._replace(beta=0.0))

    def addend(self, call: Call) -> Tensor | None:
        return None if call.scalars.beta == 0 else call.tensors[-1]

    def shape_with_addend(self, call: Call, shape: Shape) -> Shape:
        c, dtype = call.tensors[-1], call.tensors[0].dtype
        if c is None:
            return shape
        if c.dtype not in (dtype, call.dtype):
            raise TypeError(
                f"c has dtype {c.dtype}; expected the operands' {dtype} or the result's {call.dtype}"
            )
        for axis in range(-min(c.dim(), 2), 0):
            if c.shape[axis] != 1 and c.shape[axis] != shape[axis]:
                raise ValueError(f"c has shape {tuple(c.shape)}; expected one that broadcasts to {shape}")
        return (*broadcast("the product", shape[:-2], "c", c.shape[:-2]), *shape[-2:])

    def addend_gradient(self, call: Call, grad: Tensor) -> Tensor:
        c, beta = call.tensors[-1], call.scalars.beta
        if beta == 0:
            return grad.new_zeros(c.shape, dtype=c.dtype)
        grad = grad.sum_to_size(c.shape)
        return (grad if beta == 1 else grad * conjugate(beta)).to(c.dtype)

    def mirrored_addend_gradient(
        self, call: Call, grad: Tensor, upper: bool, hermitian: bool = False
    ) -> Tensor:
        if grad.dtype == torch.float16 and call.scalars.beta != 1:  # which may bring the sum back into range
            grad = grad.float()
        return self.addend_gradient(call, unmirrored(grad, upper, hermitian))

    def tangent_with_addend(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        (a, b, _), (da, db, dc), options = call.tensors, tangents, call[1:]
        return total(
            da is not None and apply(self, (da, b, None), *options),
            db is not None and apply(self, (a, db, None), *options),
            dc is not None and apply(self, (a[..., :0], b[..., :0, :], dc), *options),
        ).expand(self.shape(call))
