"""`trtrmm`: the product of two triangles."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.docstrings import documented
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Call, Shape
from .._torch.registration import register
from .base import WITH_COMPLEX, ProductOperation
from .folding import conjugate, is_broadcast
from .form import Form
from .ops import Gradients, bilinear_tangent, product_shape, trmm
from .problem import Structure


@documented
def trtrmm(
    a: Tensor,
    b: Tensor,
    *,
    a_upper: bool = False,
    b_upper: bool = False,
    alpha: complex = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`alpha * tri(a) @ tri(b)`: a sixth of the dense work for triangles on one side, and else a third.

    Args:
        a, b: `(..., N, N)`. Their other triangles do not count. They and `alpha` may be complex.
        a_upper, b_upper: take that operand's upper triangle.
    Returns: `(..., N, N)`.
    Example:
        >>> tc.trtrmm(torch.ones(2, 2), torch.ones(2, 2), b_upper=True).tolist()
        [[1.0, 1.0], [1.0, 2.0]]
    """
    return apply(_TRTRMM, (a, b), (a_upper, b_upper), (alpha,), out, out_dtype, kernel)


class _Trtrmm(ProductOperation):
    name = "trtrmm"
    schema = f"Tensor a, Tensor b, bool a_upper, bool b_upper, Scalar alpha, {RESULT_OPTIONS}"
    dtypes = WITH_COMPLEX
    core_ranks = (2, 2, 2)

    def shape(self, call: Call) -> Shape:
        shape = product_shape(*call.tensors)
        for name, x in zip("ab", call.tensors, strict=True):
            if x.shape[-2] != x.shape[-1]:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; expected square matrices")
        return shape

    def form(self, call: Call, result: Tensor) -> Form:
        (a, b), (a_upper, b_upper) = call.tensors, call.flags
        return Form(Structure.OPERAND, a, b, None, result, upper=a_upper, b_upper=b_upper)

    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        return lambda alpha: (alpha, 0.0, None)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return needed[1], needed[0]

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (a, b), (a_upper, b_upper), alpha = call.tensors, call.flags, conjugate(call.scalars.alpha)
        grad = grad.to(a.dtype)
        return (
            _left_gradient(a, b, grad, a_upper, b_upper, alpha) if needed[0] else None,
            _left_gradient(b.mT, a.mT, grad.mT, not b_upper, not a_upper, alpha).mT if needed[1] else None,
        )

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        return bilinear_tangent(self, call, tangents)


def _left_gradient(a: Tensor, b: Tensor, grad: Tensor, a_upper: bool, b_upper: bool, alpha: Any) -> Tensor:
    """The triangle of `alpha * grad @ tri(b).mH` that `a` has. A batch is summed before it is rounded."""
    dtype = torch.promote_types(a.dtype, torch.float32) if is_broadcast(a, grad, b) else None
    if a_upper == b_upper:  # the result was a triangle, so only that part of grad counts
        product = trtrmm(grad, b.mH, a_upper=a_upper, b_upper=not b_upper, alpha=alpha, out_dtype=dtype)
    else:
        product = trmm(b.mH, grad, upper=not b_upper, left=False, alpha=alpha, out_dtype=dtype)
    product = product.sum_to_size(a.shape).to(a.dtype)
    return product.triu() if a_upper else product.tril()


_TRTRMM = register(_Trtrmm())
