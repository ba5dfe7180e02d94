"""The products in the derivatives of solves. Unlike the public ones, they ignore TF32 and autocast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._products.base import WITH_COMPLEX, ProductOperation
from .._products.folding import fold_batch
from .._products.form import Form
from .._products.ops import bilinear_tangent, product_shape
from .._products.problem import Structure
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Call, Lowering, Shape
from .._torch.registration import register
from .base import Gradients

# The part of a matrix that counts. That of its transpose is the negative.
LOWER, WHOLE, UPPER = -1, 0, 1
SPARE_ENTRIES = 2**21  # The card adds up so many sooner than the host could arrange to spare them.


def part(upper: bool) -> int:
    return UPPER if upper else LOWER


def is_known(condition: Any) -> bool:
    """False for symbolic sizes, since a guard on them would make torch.compile trace again."""
    return condition is True


def product(
    a: Tensor, b: Tensor, of_a: int = WHOLE, of_b: int = WHOLE, of_result: int = WHOLE, alpha: float = 1.0
) -> Tensor:
    """A part of `alpha * a @ b` for parts of `a` and `b`, and zeros elsewhere."""
    if of_result and (of_a or of_b):  # no kernel has both
        whole = product(a, b, of_a, of_b, WHOLE, alpha)
        return whole.triu() if of_result == UPPER else whole.tril()
    return apply(_PRODUCT, (a, b), (of_a, of_b, of_result), (alpha,), None, None, None)


def product_like(like: Tensor, a: Tensor, b: Tensor, of_result: int, alpha: float) -> Tensor:
    """A part of `alpha * a @ b`, as a gradient of `like`. `a` and `b` have one batch shape.

    Autograd adds up the batch, unless a matrix for each term would be much larger than copies of `a` and `b`.
    """
    *batch, order, terms = a.shape
    excess = math.prod(batch) * order * (order - 2 * terms)
    if a.shape[:-2] == like.shape[:-2] or is_known(excess <= SPARE_ENTRIES):
        return product(a, b, WHOLE, WHOLE, of_result, alpha)
    return product(*fold_batch(like, a, b), of_result=of_result, alpha=alpha).reshape(like.shape)


class _Product(ProductOperation):
    name = "_exact_product"
    schema = f"Tensor a, Tensor b, SymInt of_a, SymInt of_b, SymInt of_result, Scalar alpha, {RESULT_OPTIONS}"
    core_ranks = (2, 2, 2)
    autocasts = False
    dtypes = WITH_COMPLEX

    def shape(self, call: Call) -> Shape:
        return product_shape(*call.tensors)

    def form(self, call: Call, result: Tensor) -> Form:
        (a, b), (of_a, of_b, of_result) = call.tensors, call.flags
        if of_a:
            b_upper = of_b == UPPER if of_b else None
            return Form(Structure.OPERAND, a, b, None, result, upper=of_a == UPPER, b_upper=b_upper)
        if of_b:
            return Form(Structure.OPERAND, b, a, None, result, left=False, upper=of_b == UPPER)
        structure = Structure.RESULT if of_result else Structure.DENSE
        return Form(structure, a, b, None, result, upper=of_result == UPPER)

    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        return lambda alpha: (alpha, 0.0, 0.0)

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        problem, views, scalars = super().lower(call, *results)
        if call.flags.of_b and not call.flags.of_a:
            views = [
                (source, view[1]) if view else None for source, view in zip((1, 0, 0, 2), views, strict=True)
            ]
        return Lowering(replace(problem, tf32=False), views, scalars)

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (a, b), (of_a, of_b, of_result), alpha = call.tensors, call.flags, call.scalars.alpha
        return (
            product(grad, b.mH, of_result, -of_b, of_a, alpha) if needed[0] else None,
            product(a.mH, grad, -of_a, of_result, of_b, alpha) if needed[1] else None,
        )

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        return bilinear_tangent(self, call, tangents)


_PRODUCT = register(_Product())
