"""Gradients of PyTorch's solves that use the triangles. They have the values and layouts of PyTorch's.

Each function has the arguments of a solve. It gives a reason, or a function that adds a node to the results.

Compiled autograd traces the backward passes. Some of PyTorch's formulas read the factor's other triangle,
which gives a second derivative entries there. So a pass that is recorded reads it too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._products.folding import fold_batch
from ..._solves.base import triangle
from ..._solves.cholesky_gradient import _cholesky_gradient
from ..._solves.exact import WHOLE, part, product, product_like
from ..._solves.triangular import trsm
from ..._torch.autograd import wanted_gradients
from ..._torch.compat import SingleLevelFunction
from . import _report as why
from . import _speed
from ._originals import RESULT, original

Recording = Callable[[Any], Any] | str


def linalg_cholesky_ex(a: Tensor, upper: bool = False, check_errors: bool = False) -> Recording:
    return _Cholesky.recording("linalg_cholesky_ex", (a,), (upper,))


def cholesky(a: Tensor, upper: bool = False) -> Recording:
    return _Cholesky.recording("cholesky", (a,), (upper,))


def linalg_solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Recording:
    return _SolveTriangular.recording("linalg_solve_triangular", (a, b), (upper, left, unitriangular))


def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Recording:
    return _CholeskySolve.recording("cholesky_solve", (b, factor), (upper,))


def cholesky_inverse(factor: Tensor, upper: bool = False) -> Recording:
    return _CholeskyInverse.recording("cholesky_inverse", (factor,), (upper,))


class _Node(SingleLevelFunction):
    triangle = 0  # its position among the operands
    reads: tuple[int, ...] = (0, RESULT)  # what `_saved` gives its backward pass

    @classmethod
    def recording(cls, name: str, operands: tuple[Tensor, ...], flags: tuple[bool, ...]) -> Recording:
        first, last = operands[0], operands[-1]
        if first.numel() < _speed.LEAST_GRADIENT_ENTRIES and last.numel() < _speed.LEAST_GRADIENT_ENTRIES:
            return why.SMALL
        if first.is_complex():  # PyTorch's formulas serve, and their solves and products are taken over
            return why.DTYPE
        needs = (first.requires_grad, last.requires_grad)[: len(operands)]
        saving = _saving(name, cls.triangle, cls.reads, needs)
        return why.SAVED if saving is None else lambda results: cls.apply((results, saving, flags), *operands)

    @staticmethod
    def forward(ctx: Any, step: tuple[Any, ...], *operands: Tensor) -> Any:
        results, (places, ctx.indices, ctx.is_triangular), ctx.flags = step
        tensors = (*operands, results[0] if type(results) is tuple else results)
        ctx.save_for_backward(*map(tensors.__getitem__, places))
        ctx.set_materialize_grads(False)
        return results


@functools.cache
def _saving(
    name: str, position: int, reads: tuple[int, ...], needs: tuple[bool, ...]
) -> tuple[Any, ...] | None:
    """What to save, where `reads` are among that, and whether the triangle's gradient is triangular."""
    places, is_triangular = original(name, position, needs)
    if None in places or not {*reads} <= {*places}:
        return None
    return places, tuple(map(places.index, reads)), is_triangular


def _saved(ctx: Any) -> list[Tensor]:
    tensors = ctx.saved_tensors  # once, as checkpointing demands
    return [tensors[index] for index in ctx.indices]


class _Cholesky(_Node):
    reads = (RESULT,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *others: None) -> Any:
        if grad is None:
            return None, None
        (factor,), (upper,) = _saved(ctx), ctx.flags
        return None, _cholesky_gradient(*((factor.mT, grad.mT) if upper else (factor, grad))).mT


class _SolveTriangular(_Node):
    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        (a, x), (upper, left, unit) = _saved(ctx), ctx.flags
        solved = trsm(a, grad.mT, upper=upper, left=not left, unitriangular=unit).mT
        if not wanted_gradients(ctx, (a, x))[1]:
            return None, None, solved
        u, v = (solved, x.mT) if left else (x.mT, solved)
        grad_a = product_like(a, u, v, part(upper), -1.0)
        return None, triangle(grad_a, upper, strict=True) if unit else grad_a, solved


class _CholeskySolve(_Node):
    triangle, reads = 1, (1, RESULT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        (factor, x), (upper,) = _saved(ctx), ctx.flags
        solved, kept = torch.cholesky_solve(grad, factor, upper), part(upper) if ctx.is_triangular else WHOLE
        if not wanted_gradients(ctx, (factor, x))[2]:
            return None, solved, None
        # -(solved @ x.mT + x @ solved.mT) @ lower
        u, v = fold_batch(factor, solved, x.mT)
        folded = factor.reshape(*u.shape[:-2], *factor.shape[-2:])
        read = WHOLE if kept == WHOLE and torch.is_grad_enabled() else part(upper)
        if 3 * u.shape[-1] < u.shape[-2]:
            lower, of_lower = (folded.mT, -read) if upper else (folded, read)
            left, right = torch.cat((u, v.mT), -1), product(torch.cat((v, u.mT), -2), lower, of_b=of_lower)
            left, right = (right.mT, left.mT) if upper else (left, right)
            whole = product(left, right, of_result=kept, alpha=-1.0)
        else:
            half = product(u, v, alpha=-1.0)
            left, right = (folded, half + half.mT) if upper else (half + half.mT, folded)
            whole = product(left, right, read if upper else WHOLE, WHOLE if upper else read, kept)
        return None, solved, whole.reshape(factor.shape)


class _CholeskyInverse(_Node):
    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        (factor, inverse), (upper,) = _saved(ctx), ctx.flags
        kept = part(upper) if ctx.is_triangular else WHOLE
        both = grad + grad.mT
        if kept == WHOLE and torch.is_grad_enabled():
            pair = (product(factor, inverse), both) if upper else (both, product(inverse, factor))
            solved = product(*pair, alpha=-1.0)
        else:  # The inverse times a lower factor is the inverse of that factor's transpose.
            solved = trsm(factor.mT, both, upper=not upper, left=upper, alpha=-1.0)
        left, right = (solved, inverse) if upper else (inverse, solved)
        return None, product(left, right, of_result=kept)
