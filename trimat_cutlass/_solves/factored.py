"""`cholesky_solve` and `cholesky_inverse`: what a Cholesky factor is for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._products.folding import total
from .._torch.checks import broadcast, check_rank
from .._torch.docstrings import documented
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Axes, Call, Expectation, Shape
from .._torch.registration import register
from . import bounds
from .base import Gradients, SolveOperation, check_square, mirrored, widened
from .exact import LOWER, UPPER, is_known, product, product_like
from .problem import Form, Kind
from .triangular import trsm


@documented
def cholesky_solve(
    b: Tensor,
    factor: Tensor,
    upper: bool = False,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Solves `a @ x = b`, given `factor = cholesky(a, upper=upper)`.

    Args:
        b, factor: right-hand sides `(..., N, R)`, and `(..., N, N)`, whose other triangle does not count.
    Returns: `x`, `(..., N, R)`. `out=b` solves in place.
    Example:
        >>> tc.cholesky_solve(torch.tensor([[4.0], [8.0]]), tc.cholesky(4 * torch.eye(2))).tolist()
        [[1.0], [2.0]]
    """
    return apply(_SOLVE, (b, factor), (upper,), (), out, out_dtype, kernel)


@documented
def cholesky_inverse(
    factor: Tensor,
    upper: bool = False,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The inverse of `a`, given `factor = cholesky(a, upper=upper)`.

    Args:
        factor: `(..., N, N)`. Its other triangle does not count.
    Returns: both triangles of `(..., N, N)`, symmetric or Hermitian bit for bit.
    Example:
        >>> tc.cholesky_inverse(torch.ones(2, 2)).tolist()
        [[2.0, -1.0], [-1.0, 1.0]]
    """
    return apply(_INVERSE, (factor,), (upper,), (), out, out_dtype, kernel)


def _as_lower(x: Tensor, call: Call) -> Tensor:
    return widened(x.mH if call.flags.upper else x)


def _as_given(lower: Tensor, call: Call) -> Tensor:
    return lower.mH if call.flags.upper else lower


def _of_factor(lower: Tensor, x: Tensor, solved: Tensor) -> Tensor:
    """The triangle of -(solved @ x.mH + x @ solved.mH) @ lower, in the order that takes less work."""
    if x.shape[:-2] == lower.shape[:-2] and is_known(x.shape[-2] <= 3 * x.shape[-1]):
        half = product(solved, x.mH, alpha=-1.0)
        return product(half + half.mH, lower, of_b=LOWER, of_result=LOWER)
    images = product(lower.mH, torch.cat((x, solved), -1), of_a=UPPER)
    return product_like(lower, torch.cat((solved, x), -1), images.mH, LOWER, -1.0)


class _CholeskySolve(SolveOperation):
    name = "cholesky_solve"
    schema = f"Tensor b, Tensor factor, bool upper, {RESULT_OPTIONS}"
    core_ranks = (2, 2, 2)
    in_place = 0
    sources = (1, 0)

    def shape(self, call: Call) -> Shape:
        b, factor = call.tensors
        check_square("factor", factor)
        check_rank("b", b, 2)
        if b.shape[-2] != factor.shape[-1]:
            raise ValueError(
                f"b has shape {tuple(b.shape)}; expected {factor.shape[-1]} rows, "
                f"to match factor of shape {tuple(factor.shape)}"
            )
        return (*broadcast("b", b.shape[:-2], "factor", factor.shape[:-2]), *b.shape[-2:])

    def form(self, call: Call, *results: Any) -> Form:
        return Form(Kind.FACTORED, call.tensors[1], call.tensors[0], results[0], upper=call.flags.upper)

    def axes(self, call: Call) -> Sequence[Axes]:
        return (None, "n"), (None, None), (None, "n")

    def compute(self, call: Call, *results: Tensor) -> None:
        b, factor = (widened(x, results[0].dtype) for x in call.tensors)
        results[0].copy_(torch.cholesky_solve(b, factor, call.flags.upper))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_systems(self.form(call, reference(call)), call.dtype)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return False, True

    def gradients(self, call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        factor = _as_lower(call.tensors[1], call)
        solved = cholesky_solve(widened(grad), factor)
        grad_factor = _as_given(_of_factor(factor, widened(result), solved), call) if needed[1] else None
        return solved if needed[0] else None, grad_factor

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        (db, moved), b, factor = tangents, widened(call.tensors[0]), _as_lower(call.tensors[1], call)
        terms: list[Tensor | bool] = [db is not None and widened(db)]
        if moved is not None:
            x, moved = cholesky_solve(b, factor), _as_lower(moved, call)
            for outer, inner in ((moved, factor), (factor, moved)):
                terms.append(product(outer, product(inner.mH, x, of_a=UPPER), of_a=LOWER, alpha=-1.0))
        return cholesky_solve(total(*terms), factor).to(call.dtype)


class _CholeskyInverse(SolveOperation):
    name = "cholesky_inverse"
    schema = f"Tensor factor, bool upper, {RESULT_OPTIONS}"
    operands = 1
    core_ranks = (2, 2)

    def overwritten(self, call: Call) -> int | None:
        """The factor is inverted into a buffer first, unless the inverse is found column by column."""
        return 0 if call.tensors[0].itemsize > 2 and call.kernel != "reference" else None

    def form(self, call: Call, *results: Any) -> Form:
        return Form(Kind.FACTORED, call.tensors[0], None, results[0], upper=call.flags.upper)

    def compute(self, call: Call, *results: Tensor) -> None:
        factor, upper = widened(call.tensors[0], results[0].dtype), call.flags.upper
        # torch.cholesky_inverse would raise at a zero on the diagonal.
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        results[0].copy_(mirrored(torch.cholesky_solve(identity, factor, upper)))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_symmetric_inverse(self.form(call, reference(call)), call.dtype)

    def gradients(self, call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        factor, grad = _as_lower(call.tensors[0], call), widened(grad)
        # The inverse times the factor is the inverse of its transpose.
        solved = trsm(factor.mH, grad + grad.mH, upper=True, left=False)
        return (_as_given(product(widened(result), solved, of_result=LOWER, alpha=-1.0), call),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Tensor:
        factor, moved = _as_lower(call.tensors[0], call), _as_lower(tangents[0], call)
        half = trsm(factor, product(cholesky_inverse(factor), moved, of_b=LOWER), left=False, alpha=-1.0)
        return (half + half.mH).to(call.dtype)


_SOLVE, _INVERSE = register(_CholeskySolve()), register(_CholeskyInverse())
