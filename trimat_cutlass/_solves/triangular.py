"""`trsm` and `trtri`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._products.folding import conjugate, total
from .._products.ops import product_shape
from .._torch.checks import check_rank
from .._torch.docstrings import documented
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Axes, Call, Expectation, Shape
from .._torch.registration import register
from . import bounds
from .base import Gradients, SolveOperation, check_square, triangle, widened
from .exact import part, product, product_like
from .problem import Form, Kind


@documented
def trsm(
    a: Tensor,
    b: Tensor,
    *,
    upper: bool = False,
    left: bool = True,
    unitriangular: bool = False,
    alpha: complex = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Solves `tri(a) @ x = alpha * b`, or `x @ tri(a) = alpha * b` with `left=False`.

    Args:
        a: `(..., N, N)`. Only the lower triangle counts, or the upper one with `upper=True`.
        b: right-hand sides `(..., N, R)`, or `(..., R, N)` with `left=False`. A 1-D `b` is a vector.
        unitriangular: count the diagonal as ones. Otherwise a zero on it gives Inf or NaN, not an error.
    Returns: `x`, shaped like `b` with the broadcast batch. `out=b` solves in place.
    Example:
        >>> tc.trsm(torch.ones(3, 3), torch.tensor([1.0, 3.0, 6.0]))
        tensor([1., 2., 3.])
    """
    return apply(_TRSM, (a, b), (upper, left, unitriangular), (alpha,), out, out_dtype, kernel)


@documented
def trtri(
    a: Tensor,
    *,
    upper: bool = False,
    unitriangular: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The inverse of a triangle.

    Args:
        a: `(..., N, N)`. Only the lower triangle counts, or the upper one with `upper=True`.
        unitriangular: count the diagonal as ones. Otherwise a zero on it gives Inf or NaN, not an error.
    Returns: `(..., N, N)`, with zeros in the other triangle.
    Example:
        >>> tc.trtri(torch.ones(2, 2)).tolist()
        [[1.0, 0.0], [-1.0, 1.0]]
    """
    return apply(_TRTRI, (a,), (upper, unitriangular), (), out, out_dtype, kernel)


class _Trsm(SolveOperation):
    name = "trsm"
    schema = f"Tensor a, Tensor b, bool upper, bool left, bool unitriangular, Scalar alpha, {RESULT_OPTIONS}"
    core_ranks = (2, 2, 2)
    in_place = 1

    def shape(self, call: Call) -> Shape:
        a, b = call.tensors
        check_square("a", a)
        check_rank("b", b, 1)
        if b.dim() > 1:
            return product_shape(a, b, call.flags.left)
        if b.shape[0] != a.shape[-1]:
            raise ValueError(
                f"b has {b.shape[0]} entries; expected {a.shape[-1]}, for a of shape {tuple(a.shape)}"
            )
        return tuple(a.shape[:-1])

    def as_matrices(self, call: Call) -> Call:
        a, b = call.tensors
        if b.dim() > 1:
            return call
        axis = -1 if call.flags.left else -2
        out = None if call.out is None else call.out.unsqueeze(axis)
        return call._replace(tensors=(a, b.unsqueeze(axis)), out=out)

    def form(self, call: Call, *results: Any) -> Form:
        (a, b), flags, _, x, *_ = self.as_matrices(call._replace(out=results[0]))
        upper, left, unit = flags
        return Form(Kind.TRIANGLE, a, b, x, None, upper, left, unit, isinstance(call.scalars.alpha, complex))

    def axes(self, call: Call) -> Sequence[Axes]:
        free = (None, "n") if call.flags.left else ("n", None)
        return ((None, None), free, free) if call.tensors[1].dim() > 1 else ((None, None), (None,), (None,))

    def compute(self, call: Call, *results: Tensor) -> None:
        _, a, b, x, _, upper, left, unit, _ = self.form(call, *results)
        assert b is not None
        a, b = widened(a, x.dtype), call.scalars.alpha * widened(b, x.dtype)
        x.copy_(torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unit))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_systems(self.form(call, reference(call)), call.dtype, call.scalars.alpha)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return True, False

    def gradients(self, call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        a, (upper, left, unit), alpha = call.tensors[0], call.flags, conjugate(call.scalars.alpha)
        is_vector, axis = result.dim() < a.dim(), -1 if left else -2
        x, grad = (result.unsqueeze(axis), grad.unsqueeze(axis)) if is_vector else (result, grad)
        turned, scale = widened(a).mH, 1.0 if needed[0] else alpha
        solved = trsm(turned, widened(grad), upper=not upper, left=left, unitriangular=unit, alpha=scale)
        grad_a = grad_b = None
        if needed[0]:
            x = widened(x).mH
            grad_a = product_like(a, *((solved, x) if left else (x, solved)), part(upper), -1.0)
            grad_a = triangle(grad_a, upper, strict=True) if unit else grad_a
        if needed[1]:
            grad_b = solved.squeeze(axis) if is_vector else solved
            grad_b = grad_b * alpha if needed[0] and alpha != 1 else grad_b
        return grad_a, grad_b

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        (upper, left, unit), alpha, (da, db) = call.flags, call.scalars.alpha, tangents
        a, b = map(widened, self.as_matrices(call).tensors)
        options: dict[str, Any] = {"upper": upper, "left": left, "unitriangular": unit}
        moved: Tensor | bool = False
        if da is not None:
            x, da = trsm(a, b, alpha=-alpha, **options), triangle(widened(da), upper, unit)
            moved = product(da, x, of_a=part(upper)) if left else product(x, da, of_b=part(upper))
        rhs = total(moved, db is not None and alpha * widened(db).reshape(b.shape))
        return trsm(a, rhs, **options).reshape(self.shape(call)).to(call.dtype)


class _Trtri(SolveOperation):
    name = "trtri"
    schema = f"Tensor a, bool upper, bool unitriangular, {RESULT_OPTIONS}"
    operands = 1
    core_ranks = (2, 2)

    def form(self, call: Call, *results: Any) -> Form:
        upper, unit = call.flags
        return Form(Kind.TRIANGLE, call.tensors[0], None, results[0], upper=upper, unit=unit)

    def compute(self, call: Call, *results: Tensor) -> None:
        (x,), (upper, unit) = results, call.flags
        a = widened(call.tensors[0], x.dtype)
        identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
        x.copy_(triangle(torch.linalg.solve_triangular(a, identity, upper=upper, unitriangular=unit), upper))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        exact = reference(call)
        return [
            *bounds.of_systems(self.form(call, exact), call.dtype),
            bounds.of_zeros(exact, call.flags.upper),
        ]

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (upper, unit), x = call.flags, widened(result).mH
        own = part(upper)
        # The triangle of x @ grad @ x needs only that triangle of x @ grad.
        whole = product(product(x, widened(grad), -own, own), x, own, -own, alpha=-1.0)
        return (triangle(whole, upper, unit),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Tensor:
        (upper, unit), own = call.flags, part(call.flags.upper)
        x = trtri(widened(call.tensors[0]), upper=upper, unitriangular=unit)
        moved = product(x, triangle(widened(tangents[0]), upper, unit), own, own)
        return product(moved, x, own, own, alpha=-1.0).to(call.dtype)


_TRSM, _TRTRI = register(_Trsm()), register(_Trtri())
