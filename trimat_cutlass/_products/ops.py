"""`trmm`, `gemm`, `gemmt`, `syrk` and `herk`, with their derivatives, which are made of each other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.checks import HALF_TYPES, broadcast, check_rank
from .._torch.docstrings import documented
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Axes, Call, Expectation, Operation, Shape
from .._torch.registration import register
from .addend import WithAddend
from .base import WITH_COMPLEX, ProductOperation
from .folding import (
    column_major,
    conjugate,
    fold_batch,
    is_broadcast,
    real_diagonal,
    total,
    unmirrored,
    with_room_to_add,
)
from .form import Form
from .problem import Structure
from .summed import summed_like, sums_in_kernel

Gradients = Sequence[Tensor | None]


@documented
def trmm(
    a: Tensor,
    b: Tensor,
    *,
    upper: bool = False,
    left: bool = True,
    unitriangular: bool = False,
    diagonal: int = 0,
    alpha: complex = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`alpha * tri(a) @ b`, or `alpha * b @ tri(a)` with `left=False`. All may be complex.

    Args:
        a, b: `(..., M, K)` and `(..., K, N)`; with `left=False`, `b` is `(..., N, M)`. A 1-D `b` is a vector.
        upper, diagonal: `tri(a)` is `a.tril(diagonal)`, or `a.triu(diagonal)`. The rest does not count.
        unitriangular: count the main diagonal as ones. It needs `diagonal=0`.
    Returns: `(..., M, N)`, or `(..., N, K)` with `left=False`; for a vector, without the `N`.
    Example:
        >>> tc.trmm(torch.ones(3, 3), torch.tensor([1.0, 2.0, 3.0]))
        tensor([1., 3., 6.])
    """
    return apply(_TRMM, (a, b), (upper, left, unitriangular, diagonal), (alpha,), out, out_dtype, kernel)


@documented
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * c`. All may be complex.

    Args:
        a, b, c: `(..., M, K)`, `(..., K, N)`, and None or a tensor that broadcasts to the result.
    Returns: `(..., M, N)`.
    Example:
        >>> tc.gemm(torch.ones(1, 3), torch.ones(3, 2), torch.tensor([10.0, 20.0]))
        tensor([[13., 23.]])
    """
    return apply(_GEMM, (a, b, c), (), (alpha, beta), out, out_dtype, kernel)


@documented
def gemmt(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    upper: bool = False,
    diagonal: int = 0,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    fill: float | None = 0.0,
    mirror: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """One triangle of `alpha * a @ b + beta * c`. Only that triangle of `c` counts.

    Args:
        a, b, c: `(..., M, K)`, `(..., K, N)`, and None or a tensor that broadcasts to the result.
        upper, diagonal: the triangle is that of `tril(diagonal)`, or of `triu(diagonal)`.
        mirror: copy it to the other side, in place of `fill`. It needs `M == N` and `diagonal=0`.
        alpha, beta: complex only with complex tensors. `fill` is always real.
    Returns: `(..., M, N)`.
    Example:
        >>> tc.gemmt(torch.ones(2, 3), torch.ones(3, 2)).tolist()
        [[3.0, 0.0], [3.0, 3.0]]
    """
    return apply(_GEMMT, (a, b, c), (upper, diagonal, mirror), (alpha, fill, beta), out, out_dtype, kernel)


@documented
def syrk(
    a: Tensor,
    c: Tensor | None = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`alpha * a @ a.mT + beta * c`. Only the lower triangle of `c` counts. All may be complex.

    Args:
        a, c: `(..., N, K)`, and None or a tensor that broadcasts to the result.
    Returns: both triangles of `(..., N, N)`, symmetric bit for bit.
    Example:
        >>> tc.syrk(torch.tensor([[1.0], [2.0]])).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
    return apply(_SYRK, (a, c), (), (alpha, beta), out, out_dtype, kernel)


@documented
def herk(
    a: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`alpha * a @ a.mH + beta * c`, with real scalars. For real tensors it is `syrk`.

    Args:
        a, c: `(..., N, K)`, and None or a tensor that broadcasts to the result. Only the lower triangle
            of `c` counts, and only the real part of its diagonal.
    Returns: both triangles of `(..., N, N)`, Hermitian bit for bit.
    Example:
        >>> tc.herk(torch.tensor([[1 + 1j], [2 + 1j]])).tolist()
        [[(2+0j), (3+1j)], [(3-1j), (5+0j)]]
    """
    return apply(_HERK, (a, c), (), (alpha, beta), out, out_dtype, kernel)


def _check_real(call: Call, *names: str) -> None:
    for name in names:
        if isinstance(getattr(call.scalars, name), complex):
            raise TypeError(f"{name} has type complex; expected a real number")


def product_shape(a: Tensor, b: Tensor, left: bool = True) -> Shape:
    check_rank("a", a, 2)
    check_rank("b", b, 2)
    x, y = (a, b) if left else (b, a)
    if x.shape[-1] != y.shape[-2]:
        raise ValueError(
            f"b has shape {tuple(b.shape)}; expected {a.shape[-1 if left else -2]} "
            f"{'rows' if left else 'columns'}, to match a of shape {tuple(a.shape)}"
        )
    return (*broadcast("a", a.shape[:-2], "b", b.shape[:-2]), x.shape[-2], y.shape[-1])


class _Trmm(ProductOperation):
    name = "trmm"
    schema = (
        "Tensor a, Tensor b, bool upper, bool left, bool unitriangular, SymInt diagonal, Scalar alpha, "
        + RESULT_OPTIONS
    )
    dtypes = WITH_COMPLEX
    core_ranks = (2, 2, 2)

    def shape(self, call: Call) -> Shape:
        (a, b), (_, left, unit, diagonal) = call.tensors, call.flags
        if unit and diagonal != 0:
            raise ValueError(f"diagonal is {diagonal}; expected 0 with unitriangular=True")
        check_rank("b", b, 1)
        if b.dim() > 1:
            return product_shape(a, b, left)
        check_rank("a", a, 2)
        length = a.shape[-1 if left else -2]
        if b.shape[0] != length:
            raise ValueError(
                f"b has {b.shape[0]} entries; expected {length}, for a of shape {tuple(a.shape)}"
            )
        return (*a.shape[:-2], a.shape[-2 if left else -1])

    def as_matrices(self, call: Call) -> Call:
        a, b = call.tensors
        if b.dim() > 1:
            return call
        axis = -1 if call.flags.left else -2
        out = None if call.out is None else call.out.unsqueeze(axis)
        return call._replace(tensors=(a, b.unsqueeze(axis)), out=out)

    def form(self, call: Call, result: Tensor) -> Form:
        (a, b), (upper, left, unit, diagonal), _, d, *_ = self.as_matrices(call._replace(out=result))
        return Form(Structure.OPERAND, a, b, None, d, left, upper, diagonal, unit)

    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        return lambda alpha: (alpha, 0.0, None)

    def axes(self, call: Call) -> Sequence[Axes]:
        free = (None, "n") if call.flags.left else ("n", None)
        return ((None, None), free, free) if call.tensors[1].dim() > 1 else ((None, None), (None,), (None,))

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return needed[1], needed[0]

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        matrices = self.as_matrices(call._replace(out=grad.to(call.tensors[0].dtype)))
        (a, b), (upper, left, unit, diagonal), grad = matrices.tensors, call.flags, matrices.out
        alpha = conjugate(call.scalars.alpha)
        grad_a = grad_b = None
        if needed[0]:
            x, y = (grad, b.mH) if left else (b.mH, grad)
            grad_a = _gemmt_like(a, x, y, upper, _free_diagonal(call), alpha)
        if needed[1]:
            grad_b = _trmm_like(b, a.mH, grad, not upper, left, -diagonal, alpha, unit)
            grad_b = grad_b.reshape(call.tensors[1].shape)
        return grad_a, grad_b

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        (a, b), (da, db), (upper, left, _, _) = call.tensors, tangents, call.flags
        rest = (call.scalars, None, call.out_dtype, None)
        return total(
            da is not None and apply(self, (da, b), (upper, left, False, _free_diagonal(call)), *rest),
            db is not None and apply(self, (a, db), call.flags, *rest),
        )


def _free_diagonal(call: Call) -> int:
    """The edge of the entries of a trmm's `a` that the result depends on."""
    upper, _, unit, diagonal = call.flags
    return (1 if upper else -1) if unit else diagonal


def _gemmt_like(like: Tensor, x: Tensor, y: Tensor, upper: bool, diagonal: int, alpha: Any) -> Tensor:
    if sums_in_kernel(like, x, y):
        return summed_like(like, x, y, alpha, Structure.RESULT, upper, diagonal)
    x, y = fold_batch(like, x, y)
    if column_major(like):
        return gemmt(y.mT, x.mT, upper=not upper, diagonal=-diagonal, alpha=alpha).mT.reshape(like.shape)
    return gemmt(x, y, upper=upper, diagonal=diagonal, alpha=alpha).reshape(like.shape)


def _trmm_like(
    like: Tensor, a: Tensor, b: Tensor, upper: bool, left: bool, diagonal: int, alpha: Any, unit: bool = False
) -> Tensor:
    """A trmm, summed to the shape of `like` and laid out as it is, which spares autograd a copy."""
    if left and sums_in_kernel(like, a, b):
        return summed_like(like, a, b, alpha, Structure.OPERAND, upper, diagonal, unit)
    if column_major(like) or (not left and sums_in_kernel(like, b, a)):
        return _trmm_like(like.mT, a.mT, b.mT, not upper, not left, -diagonal, alpha, unit).mT
    # A batch of triangles cannot be folded into K, so it is summed afterwards, before rounding.
    dtype = torch.float32 if a.dtype in HALF_TYPES and is_broadcast(like, a, b) else None
    product = apply(_TRMM, (a, b), (upper, left, unit, diagonal), (alpha,), None, dtype, None)
    return product.sum_to_size(like.shape).to(like.dtype)


def _gemm_like(like: Tensor, x: Tensor, y: Tensor, alpha: Any) -> Tensor:
    if sums_in_kernel(like, x, y):
        return summed_like(like, x, y, alpha)
    x, y = fold_batch(like, x, y)
    product = gemm(y.mT, x.mT, alpha=alpha).mT if column_major(like) else gemm(x, y, alpha=alpha)
    return product.reshape(like.shape)


class _Gemmt(WithAddend):
    name = "gemmt"
    schema = (
        f"Tensor a, Tensor b, bool upper, SymInt diagonal, Scalar alpha, Scalar? fill, {RESULT_OPTIONS}, "
        "Tensor? c=None, Scalar beta=1.0, bool mirror=False"
    )
    core_ranks = (2, 2, 2, 2)
    in_place = 2

    def shape(self, call: Call) -> Shape:
        _check_real(call, "fill")
        shape = product_shape(*call.tensors[:2])
        if call.flags.mirror and shape[-2] != shape[-1]:
            raise ValueError(f"a @ b has shape {shape}; expected a square one with mirror=True")
        if call.flags.mirror and call.flags.diagonal != 0:
            raise ValueError(f"diagonal is {call.flags.diagonal}; expected 0 with mirror=True")
        return self.shape_with_addend(call, shape)

    def form(self, call: Call, result: Tensor) -> Form:
        (a, b, _), (upper, diagonal, mirror) = call.tensors, call.flags
        structure = Structure.MIRRORED if mirror else Structure.RESULT
        return Form(structure, a, b, self.addend(call), result, upper=upper, diagonal=diagonal)

    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        return lambda alpha, fill, beta: (alpha, beta, fill)

    def variant(self, scalars: tuple[Any, ...]) -> object:
        return scalars[1] == 0, scalars[2] == 0

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return needed[1], needed[0], False

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (a, b, _), (upper, diagonal, mirror) = call.tensors, call.flags
        whole, alpha, grad_c = grad, call.scalars.alpha, None
        if mirror:
            grad, alpha = with_room_to_add(grad, alpha)
            grad = unmirrored(grad, upper)
        if needed[2] and mirror and grad.dtype == torch.float16:  # `grad` has been halved
            grad_c = self.mirrored_addend_gradient(call, whole, upper)
        elif needed[2]:
            grad_c = self.addend_gradient(call, grad.triu(diagonal) if upper else grad.tril(diagonal))
        return *gemmt_gradients(a, b, grad, upper, diagonal, alpha, needed), grad_c

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        return self.tangent_with_addend(call._replace(scalars=call.scalars._replace(fill=0.0)), tangents)


def gemmt_gradients(
    a: Tensor, b: Tensor, grad: Tensor, upper: bool, diagonal: int, alpha: Any, needed: Sequence[bool]
) -> Gradients:
    grad, alpha = grad.to(a.dtype), conjugate(alpha)
    return (
        _trmm_like(a, grad, b.mH, upper, True, diagonal, alpha) if needed[0] else None,
        _trmm_like(b.mT, grad.mT, a.conj(), not upper, True, -diagonal, alpha).mT if needed[1] else None,
    )


def bilinear_tangent(op: Operation, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
    (a, b), (da, db) = call.tensors, tangents
    return total(
        da is not None and apply(op, (da, b), *call[1:]), db is not None and apply(op, (a, db), *call[1:])
    )


class _Gemm(WithAddend):
    name = "gemm"
    schema = f"Tensor a, Tensor b, Tensor? c, Scalar alpha, Scalar beta, {RESULT_OPTIONS}"
    core_ranks = (2, 2, 2, 2)
    in_place = 2

    def shape(self, call: Call) -> Shape:
        return self.shape_with_addend(call, product_shape(call.tensors[0], call.tensors[1]))

    def form(self, call: Call, result: Tensor) -> Form:
        return Form(Structure.DENSE, call.tensors[0], call.tensors[1], self.addend(call), result)

    def axes(self, call: Call) -> Sequence[Axes]:
        return ("m", "k"), ("k", "n"), ("m", "n"), ("m", "n")

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return needed[1], needed[0], False

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (a, b, _), alpha = call.tensors, conjugate(call.scalars.alpha)
        narrow = grad.to(a.dtype)
        return (
            _gemm_like(a, narrow, b.mH, alpha) if needed[0] else None,
            _gemm_like(b, a.mH, narrow, alpha) if needed[1] else None,
            self.addend_gradient(call, grad) if needed[2] else None,
        )

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        return self.tangent_with_addend(call, tangents)


class _Syrk(WithAddend):
    name = "syrk"
    schema = f"Tensor a, Tensor? c, Scalar alpha, Scalar beta, {RESULT_OPTIONS}"
    operands = 1
    core_ranks = (2, 2, 2)
    in_place = 1
    sources = (0, 0, 1)
    conjugates = False

    def _image(self, x: Tensor) -> Tensor:
        return x.mH if self.conjugates else x.mT

    def shape(self, call: Call) -> Shape:
        a = call.tensors[0]
        check_rank("a", a, 2)
        return self.shape_with_addend(call, (*a.shape[:-1], a.shape[-2]))

    def form(self, call: Call, result: Tensor) -> Form:
        a = call.tensors[0]
        hermitian = self.conjugates and a.is_complex()
        return Form(Structure.SYMMETRIC, a, self._image(a), self.addend(call), result, hermitian=hermitian)

    def axes(self, call: Call) -> Sequence[Axes]:
        return (None, "k"), (None, None), (None, None)

    def finish_sum(self, total: Tensor) -> Tensor:
        # An all-reduce may add an entry and its mirror image in different orders.
        return total.tril() + self._image(total.tril(-1))

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return needed[0], False

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        a, grad_a = call.tensors[0], None
        if needed[0]:
            half, alpha = with_room_to_add(grad, conjugate(call.scalars.alpha))
            grad_a = _gemm_like(a, (half + self._image(half)).to(a.dtype), self._image(a).mH, alpha)
        return grad_a, self.mirrored_addend_gradient(call, grad, False, self.conjugates) if needed[
            1
        ] else None

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        a, (da, dc) = call.tensors[0], tangents
        options = {"alpha": call.scalars.alpha, "out_dtype": call.out_dtype}
        half = None if da is None else gemm(da, self._image(a), **options)
        return total(
            half is not None and half + self._image(half),
            dc is not None and apply(self, (a[..., :0], dc), *call[1:]),
        ).expand(self.shape(call))


class _Herk(_Syrk):
    name = "herk"
    conjugates = True

    def shape(self, call: Call) -> Shape:
        _check_real(call, "alpha", "beta")
        return super().shape(call)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        a, c = call.tensors
        counted = c if c is None else real_diagonal(c.expand(self.shape(call)))  # for the magnitudes
        return super().expected(call._replace(tensors=(a, counted)), reference)


_TRMM, _GEMM, _GEMMT = register(_Trmm()), register(_Gemm()), register(_Gemmt())
_SYRK, _HERK = register(_Syrk()), register(_Herk())
