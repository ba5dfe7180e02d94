"""The gradient of a Cholesky factorization."""

import torch
from torch import Tensor

from .._torch.compat import is_watched
from .exact import LOWER, UPPER, product
from .triangular import divided_triangle, trsm

# n**3, over the batch. Below this, halving adds more to the chain of solves than it saves in work.
WORTH_HALVING = 2**33
HALVED_STEP = 128


def half_triangle(x: Tensor) -> Tensor:
    """The lower triangle with half of its diagonal, which with its transpose makes up a symmetric matrix."""
    lower = x.tril()
    lower.diagonal(dim1=-2, dim2=-1).mul_(0.5)
    return lower


def factorization_gradient(factor: Tensor, grad: Tensor) -> Tensor:
    """From a lower factor and the lower triangle of its gradient. It is symmetric bit for bit."""
    # Blocks are written in place, which would cost a compiler copies, and a guard on the order.
    is_plain = type(factor) is type(grad) is Tensor and not (torch.compiler.is_compiling() or is_watched())
    return _by_halves(factor, grad) if is_plain else _by_formula(factor, grad)


def _by_formula(factor: Tensor, grad: Tensor) -> Tensor:
    middle = half_triangle(product(factor.mT, grad, UPPER, LOWER))
    half = trsm(factor.mT, divided_triangle(middle, factor, 0.5), upper=True)
    return half + half.mT


def _by_halves(factor: Tensor, grad: Tensor) -> Tensor:
    """Runs a blocked factorization backwards, in as little as a third of the formula's work."""
    order = factor.shape[-1]
    half = order // (2 * HALVED_STEP) * HALVED_STEP
    if not half or factor.numel() * order <= WORTH_HALVING:
        return _by_formula(factor, grad)
    first, last = slice(half), slice(half, None)
    corner, panel = factor[..., first, first], factor[..., last, first]
    result = grad.new_empty(grad.shape)
    result[..., last, last] = of_last = _by_halves(factor[..., last, last], grad[..., last, last])
    moved = product(of_last, panel, alpha=-2.0).add_(grad[..., last, first])
    result[..., last, first] = of_panel = trsm(corner, moved, left=False, alpha=0.5)
    result[..., first, last] = of_panel.mT
    moved = product(of_panel.mT, panel, of_result=LOWER, alpha=-2.0).add_(grad[..., first, first])
    result[..., first, first] = _by_halves(corner, moved)
    return result
