"""The steps that a rank takes on its own tensors, by the library's operations."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._products import ops
from .._products.base import ProductOperation
from .._solves.cholesky import cholesky_ex
from .._solves.cholesky_gradient import _cholesky_gradient
from .._solves.exact import part, product
from .._solves.triangular import trsm
from .._torch.entry import apply
from .._torch.operation import Call, Lowering
from .._torch.registration import register
from .first_columns import subtract_in_order
from .layout import ROUNDS, Triangle, cuts

_LEAST_ROWS = 16


class _WithoutTf32(ProductOperation):
    def lower(self, call: Call, *results: Tensor) -> Lowering:
        problem, views, scalars = super().lower(call, *results)
        return Lowering(replace(problem, tf32=False), views, scalars)


class _ExactGemm(_WithoutTf32, ops._Gemm):
    name = "_exact_gemm"


class _ExactGemmt(_WithoutTf32, ops._Gemmt):
    name = "_exact_gemmt"


_EXACT_GEMM, _EXACT_GEMMT = register(_ExactGemm()), register(_ExactGemmt())


class Steps:
    """Those of one call. A forced kernel is a solve's or a product's, as the call is.

    One rank alone may meet a step that it cannot serve. That rank carries on, so that no other waits for it.
    """

    def __init__(self, solves: bool, kernel: str | None = None) -> None:
        self.is_exact = solves
        self.solve_kernel = kernel if solves else None
        self.product_kernel = kernel if not solves or kernel == "torch" else None
        self.may_refuse = kernel not in (None, "torch")
        self.refusal: str | None = None

    def _run(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        try:
            function(*args, **options)
        except ValueError as error:
            if not self.may_refuse:
                raise
            self.refusal = self.refusal or str(error)

    def factor(self, x: Tensor, info: Tensor) -> None:
        self._run(cholesky_ex, x, out=(x, info), kernel=self.solve_kernel)

    def factor_gradient(self, factor: Tensor, x: Tensor) -> None:
        x.copy_(_cholesky_gradient(factor, x))

    def solve(self, a: Tensor, x: Tensor, of_a: Triangle) -> None:
        if x.numel():
            options: dict[str, Any] = {"upper": of_a.upper, "unitriangular": of_a.unit}
            self._run(trsm, a.to(x.dtype), x, out=x, kernel=self.solve_kernel, **options)

    def add_triangle_product(self, a: Tensor, b: Tensor, c: Tensor, alpha: Any, of_a: Triangle) -> None:
        """`c += alpha * tri(a) @ b` for a square `a`."""
        a, b = self._operands(a, b, c)
        options: dict[str, Any] = {"upper": of_a.upper, "unitriangular": of_a.unit, "alpha": alpha}
        for _, x, d in self._by_rows(b.mT, c.mT, parts=2):
            if self.is_exact:
                found = product(a, x.mT, part(of_a.upper), alpha=alpha)
            else:
                found = torch.empty_like(d.mT)
                self._run(ops.trmm, a, x.mT, out=found, kernel=self.product_kernel, **options)
            d.mT.add_(found)

    def add_product(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        alpha: Any,
        of_c: Triangle | None = None,
        beta: float = 1.0,
    ) -> None:
        """`c = alpha * a @ b + beta * c`, or only a triangle of that."""
        if not c.numel() or (beta == 1 and not a.shape[-1]):
            return
        (a, b), kernel = self._operands(a, b, c), self.product_kernel
        gemm, gemmt = (_EXACT_GEMM, _EXACT_GEMMT) if self.is_exact else (ops._GEMM, ops._GEMMT)
        for top, x, d in self._by_rows(a, c):
            if of_c is None:
                self._run(apply, gemm, (x, b, d), (), (alpha, beta), d, None, kernel)
            else:
                flags = of_c.upper, of_c.diagonal + top, False
                self._run(apply, gemmt, (x, b, d), flags, (alpha, None, beta), d, None, kernel)

    def subtract_in_order(self, a: Tensor, b: Tensor, c: Tensor, of_c: Triangle) -> None:
        """The lower triangle of `c -= a @ b`, for the first columns of a factor."""
        for top, x, d in self._by_rows(a, c):
            subtract_in_order(x, b, d, of_c.diagonal + top, self.product_kernel)

    def _by_rows(self, a: Tensor, c: Tensor, parts: int = 2 * ROUNDS) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The `torch` kernel makes several temporaries of its result's size, so it gets a few rows a call."""
        height, in_torch = c.shape[-2], c.is_cpu or self.product_kernel == "torch"
        most = max(_LEAST_ROWS, height // parts) if in_torch else height
        for rows in cuts(range(height), most) if c.numel() else ():
            yield rows.start, a[..., rows.start : rows.stop, :], c[..., rows.start : rows.stop, :]

    def _operands(self, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """The products keep 16-bit operands, for their tensor cores."""
        dtype = a.dtype if a.dtype == b.dtype and not self.is_exact else c.dtype
        return a.to(dtype), b.to(dtype)
