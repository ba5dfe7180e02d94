"""The derivatives of a Cholesky factorization.

The gradient is one operation: as separate calls, its steps would keep a small matrix waiting for the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.family import Family
from .._products.folding import total
from .._torch.checks import broadcast
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Call, Expectation, Shape
from .._torch.registration import register
from . import bounds
from .base import Gradients, SolveOperation, check_square, in_double, mirrored, widened
from .exact import LOWER, product
from .problem import Form, Kind
from .triangular import trsm


def _cholesky_gradient(factor: Tensor, grad: Tensor, kernel: str | None = None) -> Tensor:
    """From the lower triangles of a factor and of its gradient: the x with `tril(2 * x @ factor) = grad`.

    It is Hermitian bit for bit. A complex factor's diagonal is real, so there only the real parts are equal.
    """
    return apply(_GRADIENT, (factor, grad), (), (), None, None, kernel)


def factor_tangent(factor: Tensor, hermitian: Tensor) -> Tensor:
    """How a lower factor moves as its matrix does."""
    lower = trsm(factor.mH, trsm(factor, hermitian), upper=True, left=False).tril()
    lower.diagonal(dim1=-2, dim2=-1).mul_(0.5)
    return product(factor, lower, LOWER, LOWER)


def _in_pytorch(factor: Tensor, grad: Tensor) -> Tensor:
    x = mirrored(factor.tril().mH @ grad.tril()) / 4
    for _ in range(2):
        x = torch.linalg.solve_triangular(factor.mH, x, upper=True).mH
    return x + x.mH


class _Gradient(SolveOperation):
    name = "_cholesky_gradient"
    schema = f"Tensor factor, Tensor grad, {RESULT_OPTIONS}"
    core_ranks = (2, 2, 2)

    def family(self) -> Family[Any]:
        from .gradient_dispatch import GRADIENTS

        return GRADIENTS

    def shape(self, call: Call) -> Shape:
        factor, grad = call.tensors
        check_square("factor", factor)
        if grad.shape[-2:] != factor.shape[-2:]:
            raise ValueError(f"grad has shape {tuple(grad.shape)}; expected matrices like those of factor")
        return (*broadcast("factor", factor.shape[:-2], "grad", grad.shape[:-2]), *factor.shape[-2:])

    def form(self, call: Call, *results: Any) -> Form:
        return Form(Kind.GRADIENT, call.tensors[0], call.tensors[1], results[0])

    def compute(self, call: Call, *results: Tensor) -> None:
        results[0].copy_(_in_pytorch(*(widened(x, results[0].dtype) for x in call.tensors)))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        factor, grad = call.tensors
        return bounds.of_gradient(factor, grad, _in_pytorch(in_double(factor), in_double(grad)), call.dtype)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return True, False

    def gradients(self, call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        grad = widened(grad)
        moved = factor_tangent(widened(call.tensors[0]), (grad + grad.mH) / 2)
        of_factor = product(widened(result), moved, of_result=LOWER, alpha=-2.0) if needed[0] else None
        return of_factor, moved if needed[1] else None

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        (factor, grad), (of_factor, of_grad) = map(widened, call.tensors), tangents
        moved = total(
            of_grad is not None and widened(of_grad),
            of_factor is not None
            and product(_cholesky_gradient(factor, grad), widened(of_factor), of_b=LOWER, alpha=-2.0),
        )
        return _cholesky_gradient(factor, moved).to(call.dtype)


_GRADIENT = register(_Gradient())
