"""`slogdet`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._products.folding import total
from ..._torch.docstrings import documented
from ..._torch.entry import apply
from ..._torch.operation import Call, Expectation, Output, Shape
from ..._torch.registration import register
from ..._torch.several import apply_into
from ..base import Gradients, check_square
from . import bounds
from .base import LUOperation, factor_outputs
from .derivatives import is_differentiated
from .factors import exact_factors
from .inverse import inv_ex
from .pivots import signed_diagonal
from .problem import Form, Kind
from .solves import lu_solve

# Dynamo cannot trace `dtype.to_real`.
_REAL_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}


class _Determinant(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@documented
def slogdet(
    a: Tensor, *, out: tuple[Tensor, Tensor] | None = None, kernel: str | None = None
) -> _Determinant:
    """The sign of the determinant and the logarithm of its magnitude, by LU with partial pivoting.

    Args:
        a: `(..., N, N)`, float32, float64, complex64 or complex128.
        out: a pair `(sign, logabsdet)` to fill.
    Returns: `(sign, logabsdet)`, each `(...)`. `logabsdet` is real, and a complex `sign` has the modulus 1. A
        zero pivot gives 0 and `-inf`.
    Example:
        >>> [x.item() for x in tc.slogdet(torch.tensor([[0.0, 1.0], [1.0, 0.0]]))]
        [-1.0, 0.0]
    """
    if out is None:
        results = apply(_SLOGDET, (a,), (), (), None, None, kernel)
    else:
        results = apply_into(_SLOGDET, _SLOGDET.call((a,), (), (), out, None, kernel), _Determinant._fields)
    return _Determinant(results[0], results[1])


class _Slogdet(LUOperation):
    """The gradient uses its factors again."""

    name = "slogdet"
    schema = "Tensor a, str? kernel"
    slots = ("a", "sign", "x", "lu", "pivots")
    results = 4
    constant_results = (2,)
    constant_if_real = (0,)
    core_ranks = (2, 0, 0, 2, 1)

    def shape(self, call: Call) -> Shape:
        check_square("a", call.tensors[0])
        return tuple(call.tensors[0].shape[:-2])

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        factors = factor_outputs(call.tensors[0].shape, call.dtype)[:2]
        return Output(shape, call.dtype), Output(shape, _REAL_TYPES.get(call.dtype, call.dtype)), *factors

    def takes_out(self, call: Call) -> bool:
        return call.out.is_contiguous()

    def form(self, call: Call, *results: Tensor) -> Form:
        return Form(Kind.DETERMINANT, self.by_slot(*call.tensors, *results))

    def compute(self, call: Call, *results: Tensor) -> None:
        lu, pivots, _ = torch.linalg.lu_factor_ex(call.tensors[0])
        diagonal = signed_diagonal(lu, pivots)
        sign = diagonal.sgn().prod(-1) + 0  # never -0
        for result, found in zip(results, (sign, diagonal.abs().log().sum(-1), lu, pivots), strict=True):
            result.copy_(found)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        a = call.tensors[0]
        of_factors = bounds.of_factors(a, exact_factors) if a.numel() else []
        return [*bounds.of_determinant(a), *bounds.observing(of_factors, 2, 3)]

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        (a,), (sign, _, lu, pivots) = call.tensors, result
        if is_differentiated():
            inverse = inv_ex(a).inverse
        else:
            inverse = lu_solve(lu, pivots, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device))
        of_logarithm = grad[1]  # of the determinant, whose imaginary part is the angle of the sign
        if a.is_complex() and grad[0] is not None:
            of_logarithm = total(grad[1] is not None and grad[1], 1j * (grad[0] * sign.conj()).imag)
        return (of_logarithm[..., None, None] * inverse.mH,)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor | None, ...]:
        (a,) = call.tensors
        moved = (inv_ex(a).inverse.mT * tangents[0]).sum((-2, -1))
        if not a.is_complex():
            return None, moved, None, None
        return 1j * moved.imag * slogdet(a).sign, moved.real, None, None


_SLOGDET = register(_Slogdet())
