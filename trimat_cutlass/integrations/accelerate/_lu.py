"""PyTorch's LU. Each function has its arguments, and gives its results or a reason.

PyTorch makes `lu`, and the `out=` forms that are missing here, of those of `lu_factor_ex` and `lu_solve`.
Its own gradients stay: their solves and products are taken over one by one.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._products.ops import _GEMM
from ..._solves.lu.determinant import _SLOGDET
from ..._solves.lu.factors import _LU_FACTOR
from ..._solves.lu.inverse import _INV
from ..._solves.lu.pivots import signed_diagonal
from ..._solves.lu.solves import _LU_SOLVE, _SOLVE
from ..._torch.bypass import BYPASS
from ..._torch.compat import slogdet_with_factors
from ..._torch.operation import Call, KernelOperation, Shape
from ..._torch.overlap import overlap
from . import _report as why
from . import _speed
from ._plans import Rules, by_columns, by_rows, checked, serve, serve_into
from ._prefetch import Guess

# A solution whose `out` overlaps an operand is made in a temporary, which PyTorch does without.
MOST_TEMPORARY_BYTES = 64 * 2**20


def linalg_lu_factor_ex(a: Tensor, pivot: bool = True, check_errors: bool = False, **outs: Tensor) -> Any:
    if _speed.is_small_lu_step("linalg_lu_factor_ex.out" if outs else "linalg_lu_factor_ex", a):
        return why.SMALL
    if not pivot:
        return why.UNPIVOTED
    if outs:
        batch = a.shape[:-2]
        others = (outs["pivots"], (*batch, min(a.shape[-2:]))), (outs["info"], batch)
        results = serve_into(_LU_FACTOR, _RULES, a, (), outs["LU"], others)
    else:
        results = serve(_LU_FACTOR, _RULES, (a,), (), (), None)
    return checked(results, "torch.linalg.lu_factor_ex") if check_errors else results


def linalg_lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False, out: Tensor | None = None
) -> Any:
    if _speed.is_small_lu_step("linalg_lu_solve", lu, b.numel()):
        return why.SMALL
    if out is not None and out.nbytes > MOST_TEMPORARY_BYTES and (overlap(out, b) or overlap(out, lu)):
        return why.MEMORY
    return serve(_LU_SOLVE, _RULES if left else _RIGHT_RULES, (lu, pivots, b), (left, adjoint), (), out)


def linalg_solve_ex(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    if a.numel() < _speed.LEAST_LU_ENTRIES and b.numel() < _speed.LEAST_LU_ENTRIES:
        return why.SMALL
    results = serve(_SOLVE, _RULES if left else _RIGHT_RULES, (a, b), (left,), (), None)
    if isinstance(results, str):
        return results
    x, info, lu, pivots = results
    return checked((x, lu, pivots, info), "torch.linalg.solve_ex") if check_errors else (x, lu, pivots, info)


def linalg_inv_ex(a: Tensor, check_errors: bool = False, **outs: Tensor) -> Any:
    if a.numel() < _speed.LEAST_LU_ENTRIES:
        return why.SMALL
    if outs:
        results = serve_into(_INV, _INVERSE_RULES, a, (), outs["inverse"], [(outs["info"], a.shape[:-2])])
    else:
        results = serve(_INV, _INVERSE_RULES, (a,), (), (), None)
    return checked(results, "linalg.inv_ex") if check_errors else results


def linalg_slogdet(a: Tensor) -> Any:
    if a.numel() < _speed.LEAST_LU_ENTRIES:
        return why.SMALL
    is_turned = a.dim() > 1 and a.is_contiguous() and _factors_the_transpose(a.is_complex())
    return serve(_SLOGDET, _DETERMINANT_RULES, (a.mT if is_turned else a,), (), (), None)


def linalg_det(a: Tensor) -> Any:
    results = linalg_slogdet(a)
    if isinstance(results, str):
        return results
    sign, _, lu, pivots = results
    if a.is_complex():
        return signed_diagonal(lu, pivots).prod(-1), lu, pivots
    return lu.diagonal(0, -2, -1).prod(-1).copysign_(sign), lu, pivots


@functools.cache
def _factors_the_transpose(is_complex: bool) -> bool:
    """Whether this release's determinants do so for a contiguous matrix, which their gradients rely on."""
    with BYPASS:
        upper = torch.ones(2, 2, dtype=torch.complex64 if is_complex else torch.float32, device="cpu").triu()
        _, _, lu, _ = slogdet_with_factors(upper)
        return not lu[0, 1].item()


def _refusal(call: Call) -> str | None:
    a, *others = call.tensors
    if a.dim() < 2 or (len(others) == 2 and others[0].shape != a.shape[:-1]):  # pivots do not broadcast
        return why.ARGUMENTS
    return _speed.of_lu(a)


def _strides(shape: Shape) -> Sequence[int]:
    """PyTorch takes a batch of vectors for the rows of a matrix."""
    return by_columns(shape) if len(shape) > 1 else (1,)


def _followers(
    op: KernelOperation, tensors: list[Any], flags: Any, x: Tensor, trains: bool
) -> Iterator[Guess]:
    a = tensors[0]
    lu = a.new_empty_strided(a.shape, by_columns(a.shape))
    pivots = a.new_empty(a.shape[:-1], dtype=torch.int32)
    if op is _LU_FACTOR and a.shape[-2] == a.shape[-1]:
        yield _LU_SOLVE, (lu, pivots, a.new_empty(*a.shape[:-1], 1)), (True, False), (), False
    elif op is _SOLVE and trains:
        x = x[..., None] if x.dim() < a.dim() else x
        yield _LU_SOLVE, (lu, pivots, x.new_empty(x.shape)), (flags.left, True), (), False
        yield from _products([(x, x.mT) if flags.left else (x.mT, x)])
    elif op is _SLOGDET:  # whose transposed operand does not tell whether gradients follow
        for adjoint in (False, True):
            yield _LU_SOLVE, (lu, pivots, a.new_empty(a.shape)), (True, adjoint), (), False
    elif op is _INV and trains:
        grad = x.new_empty(x.shape)
        yield from _products([(grad, x.mT), (x, x.mT), (x.mT, grad)])


def _products(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[Guess]:
    for a, b in pairs:
        if a.dtype is torch.float32 and a.numel() * b.shape[-1] >= _speed.LEAST_PRODUCT:
            yield _GEMM, (a, b, None), (), (1, 1), False


_RULES = Rules(_refusal, _strides, _followers)
_RIGHT_RULES = _DETERMINANT_RULES = _RULES._replace(strides=by_rows)
_INVERSE_RULES = _RULES._replace(pytorchs_bytes=lambda call: call.tensors[0].nbytes)  # its factors
