"""`lu_factor` and `lu_factor_ex`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import call_cache
from ..._torch.checks import check_rank
from ..._torch.docstrings import documented
from ..._torch.entry import apply
from ..._torch.operation import Call, Expectation, Output, Shape
from ..._torch.registration import OPERATIONS, register
from ..._torch.several import apply_into
from ..base import Gradients
from ..failure import raise_if_failed
from . import bounds
from .base import LUOperation, factor_outputs, has_contiguous_columns
from .derivatives import factors_gradient, factors_tangent
from .problem import Form, Kind


class _Factors(NamedTuple):
    LU: Tensor
    pivots: Tensor


class _FactorsAndInfo(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


@documented
def lu_factor_ex(
    a: Tensor, *, out: tuple[Tensor, Tensor, Tensor] | None = None, kernel: str | None = None
) -> _FactorsAndInfo:
    """`lu_factor` without the synchronisation: it reports a zero pivot, and does not raise.

    Args:
        a: `(..., M, N)`, float32, float64, complex64 or complex128.
        out: `(LU, pivots, info)` to fill. If `LU` is `a` and column-major, the matrix is factored in place.
    Returns: `(LU, pivots, info)`. `info` is int32 `(...)`: 0, or the place of the first zero pivot, from 1.
        The factorization of such a matrix is still finished.
    Example:
        >>> tc.lu_factor_ex(torch.ones(2, 2)).info
        tensor(2, dtype=torch.int32)
    """
    if out is None:
        return _FactorsAndInfo(*apply(_LU_FACTOR, (a,), (), (), None, None, kernel))
    call = _LU_FACTOR.call((a,), (), (), out, None, kernel)
    return _FactorsAndInfo(*apply_into(_LU_FACTOR, call, _FactorsAndInfo._fields))


@documented
def lu_factor(a: Tensor, *, out: tuple[Tensor, Tensor] | None = None, kernel: str | None = None) -> _Factors:
    """Factors `a = P @ L @ U` with partial pivoting. It synchronises.

    Args:
        a: `(..., M, N)`, float32, float64, complex64 or complex128.
        out: a pair `(LU, pivots)` to fill. It is untouched if this raises.
    Returns: `(LU, pivots)`. `LU` is column-major `(..., M, N)`: `U`, and below it `L` without its diagonal of
        ones. `pivots` is int32 `(..., min(M, N))`: step `k` exchanged rows `k` and `pivots[k] - 1`.
    Raises:
        torch.linalg.LinAlgError: a pivot is zero. The message gives the matrix's batch index.
    Example:
        >>> LU, pivots = tc.lu_factor(torch.tensor([[1.0, 3.0], [2.0, 4.0]]))
        >>> LU.tolist(), pivots.tolist()
        ([[2.0, 4.0], [0.5, 1.0]], [2, 2])
    """
    if out is None:
        results = apply(_LU_FACTOR, (a,), (), (), None, None, kernel)
        _raise_for(*results)
    else:
        results = apply_into(
            _LU_FACTOR, _LU_FACTOR.call((a,), (), (), out, None, kernel), _Factors._fields, _raise_for
        )
    return _Factors(results[0], results[1])


def _raise_for(lu: Tensor, pivots: Tensor, info: Tensor) -> None:
    raise_if_failed(info, "lu_factor")


def exact_factors(a: Tensor) -> tuple[Tensor, ...]:
    """By the reference, for `verify`."""
    kernel = "reference" if call_cache.card_of(a.device) else "torch"
    return call_cache.run(_LU_FACTOR, _LU_FACTOR.call((a,), (), (), kernel=kernel))


class _LuFactor(LUOperation):
    name = "lu_factor_ex"
    schema = "Tensor a, str? kernel"
    slots = ("a", "lu", "pivots", "info")
    results = 3
    core_ranks = (2, 2, 1, 0)
    in_place = 0

    def shape(self, call: Call) -> Shape:
        check_rank("a", call.tensors[0], 2)
        return tuple(call.tensors[0].shape)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return factor_outputs(shape, call.dtype)

    def takes_out(self, call: Call) -> bool:
        return has_contiguous_columns(call.out)

    def form(self, call: Call, *results: Tensor) -> Form:
        return Form(Kind.FACTORS, self.by_slot(*call.tensors, *results))

    def compute(self, call: Call, *results: Tensor) -> None:
        for result, found in zip(results, torch.linalg.lu_factor_ex(call.tensors[0]), strict=True):
            result.copy_(found)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_factors(call.tensors[0], exact_factors)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        return (factors_gradient(result[0], result[1], grad[0]),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor, None, None]:
        lu, pivots, _ = lu_factor_ex(call.tensors[0])
        return factors_tangent(lu, pivots, tangents[0]), None, None


# `explain` and `verify` know a function by its name.
_LU_FACTOR = OPERATIONS["lu_factor"] = register(_LuFactor())
