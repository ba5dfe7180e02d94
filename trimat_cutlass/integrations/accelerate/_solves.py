"""PyTorch's solves. Each function has its arguments, and gives its results or a reason."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..._solves.cholesky import _CHOLESKY
from ..._solves.factored import _INVERSE, _SOLVE
from ..._solves.triangular import _TRSM
from ..._torch.bypass import BYPASS
from ..._torch.compat import raise_unless_factored
from ..._torch.operation import Call, KernelOperation
from . import _report as why
from . import _speed
from ._plans import Rules, by_columns, by_rows, checked, serve, serve_into
from ._prefetch import after_solve


def linalg_cholesky_ex(a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    results = _solve(_CHOLESKY, (a,), (upper,))
    return checked(results, "linalg.cholesky_ex") if check_errors else results


def linalg_cholesky_ex_out(a: Tensor, upper: bool = False, check_errors: bool = False, **outs: Tensor) -> Any:
    if a.numel() < _speed.LEAST_SOLVED_ENTRIES:
        return why.SMALL
    results = serve_into(_CHOLESKY, _RULES, a, (upper,), outs["L"], [(outs["info"], a.shape[:-2])])
    return checked(results, "linalg.cholesky_ex") if check_errors else results


def linalg_solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False, out: Any = None
) -> Any:
    rules = _ROW_RULES if a.is_conj() and _is_adjoint_of_rows(a, b) else _RULES
    return _solve(_TRSM, (a, b), (upper, left, unitriangular), (1.0,), out, rules)


def _is_adjoint_of_rows(a: Tensor, b: Tensor) -> bool:
    """Once it is broadcast. PyTorch then makes its result row-major, which spares it a copy of `a`."""
    sizes = zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)
    return a.dim() >= 2 and a.mT.is_contiguous() and all(other in (1, own) for own, other in sizes)


def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    return _solve(_SOLVE, (b, factor), (upper,))


def cholesky_inverse(factor: Tensor, upper: bool = False, out: Tensor | None = None) -> Any:
    return _solve(_INVERSE, (factor,), (upper,), (), out, _INVERSE_RULES)


def cholesky(a: Tensor, upper: bool = False) -> Any:
    results = linalg_cholesky_ex(a, upper)
    if isinstance(results, str):
        return results
    _warn_of_deprecation(torch.cholesky, 1)
    raise_unless_factored(results[1], "cholesky", is_matrix=a.dim() == 2)
    return results[0]


def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    if a.dim() < 2:
        return why.ARGUMENTS
    x = linalg_solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unitriangular)
    if isinstance(x, str):
        return x
    _warn_of_deprecation(torch.triangular_solve, 2)
    shape = (*x.shape[:-2], *a.shape[-2:])
    return x, a.new_empty_strided(shape, by_columns(shape)).copy_(a)


def uncovered(a: Tensor, *args: Any, **kwargs: Any) -> str:
    """Only counts, so that the report can say where the time may go."""
    return why.UNCOVERED if a.numel() >= _speed.LEAST_HEAVY_ENTRIES else why.UNCOUNTED


def _solve(
    op: KernelOperation,
    tensors: tuple[Tensor, ...],
    flags: tuple[bool, ...],
    scalars: Any = (),
    out: Any = None,
    rules: Rules | None = None,
) -> Any:
    for x in tensors:
        if x.numel() >= _speed.LEAST_SOLVED_ENTRIES:
            return serve(op, rules or _RULES, tensors, flags, scalars, out)
    return why.SMALL


def _refusal(call: Call) -> str | None:
    return why.ARGUMENTS if any(x.dim() < 2 for x in call.tensors) else _speed.of_solve(call.tensors[0])


_RULES = Rules(_refusal, by_columns, after_solve)
_ROW_RULES = _RULES._replace(strides=by_rows)
_INVERSE_RULES = _RULES._replace(pytorchs_bytes=lambda call: call.tensors[0].nbytes)


def _warn_of_deprecation(function: Any, operands: int) -> None:
    """By an empty call, so that PyTorch warns in its own words and as often as it would."""
    with BYPASS:
        function(*[torch.empty(0, 0, device="cpu")] * operands)
