"""`geqrf` and `householder_product`: the factorization in LAPACK's format, and its Q."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._products.folding import total
from ..._torch.checks import broadcast, check_rank, lesser
from ..._torch.docstrings import documented
from ..._torch.entry import apply
from ..._torch.operation import Call, Expectation, Output, Shape
from ..._torch.registration import register
from ..._torch.several import apply_into
from ..base import Gradients
from ..exact import LOWER, UPPER, product
from ..triangular import trsm
from . import bounds
from .base import QrOperation
from .derivatives import over_transpose, over_upper, qr_gradient, qr_tangents, with_zero_columns
from .problem import Kind


class _Reflectors(NamedTuple):
    a: Tensor
    tau: Tensor


@documented
def geqrf(a: Tensor, *, out: tuple[Tensor, Tensor] | None = None, kernel: str | None = None) -> _Reflectors:
    """The QR factorization in LAPACK's format, which `householder_product` and `torch.ormqr` take.

    Args:
        a: `(..., M, N)`, float32 or float64.
        out: a pair `(a, tau)` to fill. If that `a` is the argument and column-major, it is factored in place.
    Returns: `(a, tau)`. `a` is column-major `(..., M, N)`: `R`, and below it each reflector's vector `v`
        without its leading 1. `tau` is `(..., min(M, N))`: a reflector is `I - tau * outer(v, v)`.
    Example:
        >>> tc.geqrf(torch.tensor([[3.0], [4.0]])).a.tolist()
        [[-5.0], [0.5]]
    """
    if out is None:
        return _Reflectors(*apply(_GEQRF, (a,), (), (), None, None, kernel))
    return _Reflectors(*apply_into(_GEQRF, _GEQRF.call((a,), (), (), out, None, kernel), _Reflectors._fields))


@documented
def householder_product(
    a: Tensor, tau: Tensor, *, out: Tensor | None = None, kernel: str | None = None
) -> Tensor:
    """The first `N` columns of the product of the reflectors that `geqrf` gives: its `Q`.

    Args:
        a: `(..., M, N)` with `M >= N`, float32 or float64. Only what is below the diagonal of its first `K`
            columns counts.
        tau: `(..., K)` with `K <= N`.
    Returns: column-major `(..., M, N)`, with the broadcast batch.
    Example:
        >>> tc.householder_product(*tc.geqrf(torch.tensor([[0.0], [2.0]]))).tolist()
        [[0.0], [-1.0]]
    """
    return apply(_PRODUCT, (a, tau), (), (), out, None, kernel)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(*like.shape[-2:], dtype=like.dtype, device=like.device)


def _vectors(a: Tensor, k: int) -> Tensor:
    return a[..., :k].tril(-1) + _identity(a[..., :k])


def _factors(x: Tensor, tau: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, R, and the upper triangle U of the LU factorization `I - Q = V @ U`, whose diagonal is tau.

    The derivatives of V and tau are those of that factorization. A reflector of nothing has none, and its
    pivot is replaced so that it spoils no others.
    """
    k = tau.shape[-1]
    q = householder_product(x[..., :k], tau)
    upper = trsm(x[..., :k, :k], _identity(q[..., :k, :]) - q[..., :k, :], unitriangular=True)
    return q, x[..., :k, :].triu(), upper.triu(1) + torch.diag_embed(tau.masked_fill(tau == 0, 1))


class _Geqrf(QrOperation):
    name = "geqrf"
    schema = "Tensor a, str? kernel"
    kind, slots = Kind.GEQRF, ("a", "x", "tau")
    results = 2
    operands = 1
    core_ranks = (2, 2, 1)
    in_place = 0

    def shape(self, call: Call) -> Shape:
        check_rank("a", call.tensors[0], 2)
        return tuple(call.tensors[0].shape)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        of_tau = (*shape[:-2], lesser(*shape[-2:]))
        return Output(shape, call.dtype, column_major=True), Output(of_tau, call.dtype)

    def compute(self, call: Call, *results: Tensor) -> None:
        for result, x in zip(results, torch.geqrf(call.tensors[0]), strict=True):
            result.copy_(x)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_reflectors(call.tensors[0])

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        (x, tau), (of_x, of_tau) = result, grad
        of_x, k = torch.zeros_like(x) if of_x is None else of_x, tau.shape[-1]
        q, r, upper = _factors(x, tau)
        top, rest, of_rest = x[..., :k, :k], x[..., k:, :k], of_x[..., k:, :k]
        inner = total(
            product(_vectors(top, k).mT, of_x[..., :k, :k].tril(-1), UPPER, LOWER).tril(-1),
            product(rest.mT, of_rest, of_result=UPPER, alpha=-1.0),
            of_tau is not None and torch.diag_embed(of_tau * tau),
        )
        of_top = trsm(top.mT, inner, upper=True, unitriangular=True)
        of_q = -over_transpose(torch.cat((of_top, of_rest), -2), upper)
        return (qr_gradient(q, r, of_q, of_x[..., :k, :]),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor, Tensor]:
        x, tau = geqrf(call.tensors[0])
        (m, n), k = x.shape[-2:], tau.shape[-1]
        q, r, upper = _factors(x, tau)
        of_q, of_r = qr_tangents(q, r, tangents[0])
        solved = over_upper(-of_q, upper)
        inner = trsm(x[..., :k, :k], solved[..., :k, :], unitriangular=True)
        of_vectors = (solved - product(_vectors(x, k), inner, of_b=UPPER)).tril(-1)
        of_x = with_zero_columns(of_vectors, n) + with_zero_columns(of_r.mT, m).mT
        return of_x, inner.diagonal(dim1=-2, dim2=-1) * tau


class _Compact(NamedTuple):
    """A product of reflectors as `I - V @ Y`, where `(I + tau * S) @ Y = tau * V[:N].mT`.

    Nothing is divided by tau, which may be 0.
    """

    v: Tensor
    tau: Tensor  # a column
    s: Tensor  # the strict upper triangle of V.mT @ V
    y: Tensor

    @classmethod
    def of(cls, a: Tensor, tau: Tensor) -> "_Compact":
        v, tau = _vectors(a, tau.shape[-1]), tau.unsqueeze(-1)
        s = product(v.mT, v, of_result=UPPER).triu(1)
        return cls(
            v, tau, s, trsm(tau * s, tau * v[..., : a.shape[-1], :].mT, upper=True, unitriangular=True)
        )

    @property
    def y_over_tau(self) -> Tensor:
        return self.v[..., : self.y.shape[-1], :].mT - product(self.s, self.y, of_a=UPPER)


class _HouseholderProduct(QrOperation):
    name = "householder_product"
    schema = "Tensor a, Tensor tau, str? kernel"
    kind, slots = Kind.HOUSEHOLDER_PRODUCT, ("a", "tau", "q")
    core_ranks = (2, 1, 2)
    saves_result = False

    def shape(self, call: Call) -> Shape:
        a, tau = call.tensors
        check_rank("a", a, 2)
        check_rank("tau", tau, 1)
        if a.shape[-2] < a.shape[-1]:
            raise ValueError(f"a has shape {tuple(a.shape)}; expected at least as many rows as columns")
        if tau.shape[-1] > a.shape[-1]:
            raise ValueError(
                f"tau has shape {tuple(tau.shape)}; expected at most {a.shape[-1]} entries for each matrix, "
                f"as a has shape {tuple(a.shape)}"
            )
        return (*broadcast("a", a.shape[:-2], "tau", tau.shape[:-1]), *a.shape[-2:])

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return (Output(shape, call.dtype, column_major=True),)

    def compute(self, call: Call, *results: Tensor) -> None:
        results[0].copy_(bounds.product_in_pytorch(*call.tensors))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_product(*call.tensors)

    def gradients(self, call: Call, result: Any, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        v, tau, s, y = compact = _Compact.of(*call.tensors)
        solved = trsm((tau * s).mT, product(v.mT, grad), unitriangular=True, alpha=-1.0)
        of_a = of_tau = None
        if needed[0]:
            scaled = tau * solved
            of_s = product(scaled, y.mT, of_result=UPPER, alpha=-1.0).triu(1)
            of_v = (
                product(v, of_s + of_s.mT) - product(grad, y.mT) + with_zero_columns(scaled, v.shape[-2]).mT
            )
            of_a = with_zero_columns(of_v.tril(-1), grad.shape[-1])
        if needed[1]:
            of_tau = (solved * compact.y_over_tau).sum(-1)
        return of_a, of_tau

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        v, tau, s, y = compact = _Compact.of(*call.tensors)
        of_a, of_tau = tangents
        rhs: list[Tensor | bool] = [of_tau is not None and of_tau.unsqueeze(-1) * compact.y_over_tau]
        direct: Tensor | bool = False
        if of_a is not None:
            of_v = of_a[..., : v.shape[-1]].tril(-1)
            half = product(of_v.mT, v)
            rhs.append(tau * (of_v[..., : y.shape[-1], :].mT - product((half + half.mT).triu(1), y, UPPER)))
            direct = product(of_v, y, alpha=-1.0)
        of_y = trsm(tau * s, total(*rhs), upper=True, unitriangular=True)
        return total(product(v, of_y, alpha=-1.0), direct)


_GEQRF, _PRODUCT = register(_Geqrf()), register(_HouseholderProduct())
