"""The derivatives of an LU factorization, and of a solve with respect to its factors.

Each is made of differentiable operations, so it has derivatives itself.
"""

import torch
from torch import Tensor

from ..._torch.checks import lesser
from ..._torch.compat import has_tangents
from ..exact import LOWER, UPPER, product, product_like
from ..triangular import trsm
from .permutation import _exchange_rows


def is_differentiated() -> bool:
    """Whether a gradient may be, and so cannot use factors that autograd takes for constants."""
    return torch.is_grad_enabled() or has_tangents()


def factors_gradient(lu: Tensor, pivots: Tensor, grad: Tensor) -> Tensor:
    """What lies beside or below the square corner is a solve with one of its triangles."""
    m, n = lu.shape[-2:]
    k = lesser(m, n)
    corner, of_corner, others = lu[..., :k, :k], grad[..., :k, :k], []
    if m < n:
        others = [trsm(corner.mH, grad[..., k:], upper=True, unitriangular=True)]
        of_corner = of_corner - product(others[0], lu[..., k:].mH, of_result=LOWER).tril(-1)
    elif m > n:
        others = [trsm(corner.mH, grad[..., k:, :], left=False)]
        of_corner = of_corner - product(lu[..., k:, :].mH, others[0], of_result=UPPER)
    of_lower = product(corner.tril(-1).mH, of_corner, UPPER, LOWER) + of_corner
    inner = of_lower.tril(-1) + product(of_corner, corner.mH, UPPER, LOWER).triu()
    whole = trsm(corner.mH, trsm(corner.mH, inner, left=False), upper=True, unitriangular=True)
    return _exchange_rows(torch.cat([whole, *others], -1 if m < n else -2) if others else whole, pivots, True)


def factors_tangent(lu: Tensor, pivots: Tensor, tangent: Tensor) -> Tensor:
    m, n = lu.shape[-2:]
    k = lesser(m, n)
    corner, moved = lu[..., :k, :k], _exchange_rows(tangent, pivots)
    inner = trsm(corner, trsm(corner, moved[..., :k, :k], unitriangular=True), upper=True, left=False)
    below = inner.tril(-1)
    of_lower = product(corner.tril(-1), below, LOWER, LOWER) + below
    of_upper = product(inner, corner, UPPER, UPPER)
    if m < n:
        rest = moved[..., k:] - product(of_lower, lu[..., k:], of_a=LOWER)
        return torch.cat((of_lower + of_upper, trsm(corner, rest, unitriangular=True)), -1)
    if m > n:
        rest = moved[..., k:, :] - product(lu[..., k:, :], of_upper, of_b=UPPER)
        return torch.cat((of_lower + of_upper, trsm(corner, rest, upper=True, left=False)), -2)
    return of_lower + of_upper


def gradient_of_factors(lu: Tensor, pivots: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """From that of their matrix, which is `-u @ v.mH`."""
    u = _exchange_rows(u, pivots)
    of_lower = product_like(lu, u, product(lu, v, of_a=UPPER).mH, LOWER, -1.0)
    return of_lower.tril(-1) + product_like(lu, product(lu.tril(-1).mH, u, of_a=UPPER) + u, v.mH, UPPER, -1.0)


def moved_product(lu: Tensor, pivots: Tensor, tangent: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    """How `a @ x`, or `a.mH @ x`, moves as the factors of `a` do."""
    lower, of_lower = lu.tril(-1), tangent.tril(-1)
    if adjoint:
        x = _exchange_rows(x, pivots)
        first = product(lu.mH, product(of_lower.mH, x, of_a=UPPER), of_a=LOWER)
        return first + product(tangent.mH, product(lower.mH, x, of_a=UPPER) + x, of_a=LOWER)
    first, second = product(of_lower, product(lu, x, of_a=UPPER), of_a=LOWER), product(tangent, x, of_a=UPPER)
    return _exchange_rows(first + product(lower, second, of_a=LOWER) + second, pivots, True)
