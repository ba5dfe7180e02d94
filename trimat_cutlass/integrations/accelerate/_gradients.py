"""Gradients of PyTorch's solves that use the triangles. They have the values and layouts of PyTorch's.

Each function has the arguments of a solve. It gives a reason, or the node and what that takes.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..._products.folding import fold_batch
from ..._solves.base import triangle
from ..._solves.cholesky_gradient import _cholesky_gradient
from ..._solves.exact import LOWER, UPPER, WHOLE, part, product, product_like
from ..._solves.triangular import trsm
from ..._torch.bypass import BYPASS
from ..._torch.compat import SingleLevelFunction
from . import _report as why
from . import _speed


def linalg_cholesky_ex(a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    return _reason(a, a) or (_Cholesky, a, upper)


def cholesky(a: Tensor, upper: bool = False) -> Any:
    return linalg_cholesky_ex(a, upper)


def linalg_solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    return _reason(a, b) or (_SolveTriangular, a, b, upper, left, unitriangular)


def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    return _reason(factor, b) or (_CholeskySolve, b, factor, upper)


def cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    return _reason(factor, factor) or (_CholeskyInverse, factor, upper)


def _reason(a: Tensor, b: Tensor) -> str | None:
    return why.SMALL if max(a.numel(), b.numel()) < _speed.LEAST_GRADIENT_ENTRIES else None


class _Cholesky(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], a: Tensor, upper: bool) -> Any:
        results = compute()
        ctx.save_for_backward(results if isinstance(results, Tensor) else results[0])
        ctx.upper = upper
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *others: None) -> Any:
        if grad is None:
            return None, None, None
        (factor,) = ctx.saved_tensors
        return None, _cholesky_gradient(*((factor.mT, grad.mT) if ctx.upper else (factor, grad))).mT, None


class _SolveTriangular(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], a: Tensor, b: Tensor, *flags: bool) -> Tensor:
        x = compute()
        ctx.save_for_backward(a, x)
        ctx.flags = flags
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 6
        (a, x), (upper, left, unit) = ctx.saved_tensors, ctx.flags
        solved = trsm(a, grad.mT, upper=upper, left=not left, unitriangular=unit).mT
        u, v = (solved, x.mT) if left else (x.mT, solved)
        grad_a = product_like(a, u, v, part(upper), -1.0)
        return None, triangle(grad_a, upper, strict=True) if unit else grad_a, solved, None, None, None


class _CholeskySolve(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], b: Tensor, factor: Tensor, upper: bool) -> Tensor:
        x = compute()
        ctx.save_for_backward(b, factor, x)  # as PyTorch does, since checkpointing counts them
        ctx.upper = upper
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 4
        _, factor, x = ctx.saved_tensors
        solved = torch.cholesky_solve(grad, factor, ctx.upper)
        # -(solved @ x.mT + x @ solved.mT) @ lower
        lower, kept = factor.mT if ctx.upper else factor, _kept_part("cholesky_solve", ctx.upper)
        u, v = fold_batch(factor, solved, x.mT)
        if 3 * u.shape[-1] < u.shape[-2]:
            left, right = torch.cat((u, v.mT), -1), product(torch.cat((v, u.mT), -2), lower, of_b=LOWER)
            left, right = (right.mT, left.mT) if ctx.upper else (left, right)
            whole = product(left, right, of_result=kept, alpha=-1.0)
        else:
            half = product(u, v, alpha=-1.0)
            left, right = (factor, half + half.mT) if ctx.upper else (half + half.mT, factor)
            whole = product(left, right, UPPER if ctx.upper else WHOLE, WHOLE if ctx.upper else LOWER, kept)
        return None, solved, whole.reshape(factor.shape), None


class _CholeskyInverse(SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], factor: Tensor, upper: bool) -> Tensor:
        inverse = compute()
        ctx.save_for_backward(factor, inverse)
        ctx.upper = upper
        ctx.set_materialize_grads(False)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        (factor, inverse), upper = ctx.saved_tensors, ctx.upper
        # The inverse times a lower factor is the inverse of that factor's transpose.
        solved = trsm(factor.mT, grad + grad.mT, upper=not upper, left=upper, alpha=-1.0)
        left, right = (solved, inverse) if upper else (inverse, solved)
        return None, product(left, right, of_result=_kept_part("cholesky_inverse", upper)), None


@functools.cache
def _kept_part(name: str, upper: bool) -> int:
    """Of the factor's gradient. Some releases of PyTorch give only its triangle, and others all of it."""

    @BYPASS
    def probe() -> bool:
        factor = torch.eye(2, dtype=torch.float64, device="cpu", requires_grad=True)
        result = getattr(torch, name)(*[factor.detach()] * (name == "cholesky_solve"), factor)
        return bool(torch.autograd.grad(result.sum(), factor)[0][0, 1])

    with ThreadPoolExecutor(1) as fresh:  # where none of the program's modes and hooks are active
        return WHOLE if fresh.submit(probe).result() else part(upper)
