"""`cholesky` and `cholesky_ex`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.docstrings import documented
from .._torch.entry import PLAIN_TYPES, apply
from .._torch.operation import RESULT_OPTIONS, Call, Expectation, Output, Shape
from .._torch.registration import OPERATIONS, register
from .._torch.several import apply_into
from . import bounds
from .base import Gradients, SolveOperation, mirrored, widened
from .cholesky_gradient import _cholesky_gradient, factor_tangent
from .failure import raise_if_failed
from .problem import Form, Kind

_MOST_TEMPORARY_BYTES = 64 * 2**20
_NAMES = ("L", "info")


class _Result(NamedTuple):
    L: Tensor
    info: Tensor


@documented
def cholesky_ex(
    a: Tensor,
    *,
    upper: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> _Result:
    """`cholesky` without the synchronisation: it reports a failure, and does not raise.

    Args:
        a: Hermitian `(..., N, N)`. Only the lower triangle is read, or the upper one with `upper=True`.
        out: a pair `(L, info)` to fill. If `L` is `a`, the matrix is factored in place.
    Returns: `(L, info)`, of `(..., N, N)` and int32 `(...)`. `info` is 0, or the order of the first leading
        minor that is not positive or is NaN. The factor of such a matrix is undefined.
    Example:
        >>> tc.cholesky_ex(torch.tensor([[1.0, 2.0], [2.0, 1.0]])).info
        tensor(2, dtype=torch.int32)
    """
    if out is None:
        return _Result(*apply(_CHOLESKY, (a,), (upper,), (), None, out_dtype, kernel))
    return _Result(*apply_into(_CHOLESKY, _CHOLESKY.call((a,), (upper,), (), out, out_dtype, kernel), _NAMES))


@documented
def cholesky(
    a: Tensor,
    *,
    upper: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The triangle `L` with `L @ L.mH = a`, or `L.mH @ L = a` with `upper=True`. It synchronises.

    Args:
        a: positive definite `(..., N, N)`. Only the triangle of `L` is read, and the diagonal's real part.
        out: it may be `a` itself, and is untouched if this raises.
    Returns: `(..., N, N)`, with zeros in the other triangle.
    Raises:
        torch.linalg.LinAlgError: a matrix is not positive definite. The message gives its batch index.
    Example:
        >>> tc.cholesky(torch.tensor([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    if out is None:
        factor, info = apply(_CHOLESKY, (a,), (upper,), (), None, out_dtype, kernel)
        _raise_for(factor, info)
        return factor
    call = _CHOLESKY.call((a,), (upper,), (), out, out_dtype, kernel)
    is_plain = type(a) in PLAIN_TYPES and not torch.compiler.is_compiling()
    if out is a and is_plain and a.layout == torch.strided and a.nbytes > _MOST_TEMPORARY_BYTES:
        return _factor_in_place(call)
    return apply_into(_CHOLESKY, call, _NAMES[:1], _raise_for)[0]


def _raise_for(factor: Tensor, info: Tensor) -> None:
    raise_if_failed(info, "cholesky")


def _factor_in_place(call: Call) -> Tensor:
    """A copy waits in the host's memory, so that a failure loses nothing."""
    memory = call.out.conj() if call.out.is_conj() else call.out  # which PyTorch may miscopy between devices
    kept = memory.to("cpu", copy=True)
    factor, info = apply_into(_CHOLESKY, call, _NAMES[:1])
    try:
        _raise_for(factor, info)
    except torch.linalg.LinAlgError:
        memory.copy_(kept)
        raise
    return factor


class _Cholesky(SolveOperation):
    name = "cholesky_ex"
    schema = f"Tensor a, bool upper, {RESULT_OPTIONS}"
    results = 2
    operands = 1
    core_ranks = (2, 2, 0)
    in_place = 0

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return Output(shape, call.dtype), Output(shape[:-2], torch.int32)

    def form(self, call: Call, *results: Any) -> Form:
        factor, info = results
        return Form(
            Kind.FACTORIZATION, call.tensors[0], None, factor, info[..., None, None], call.flags.upper
        )

    def compute(self, call: Call, *results: Tensor) -> None:
        (factor, info), upper = results, call.flags.upper
        found, failure = torch.linalg.cholesky_ex(mirrored(widened(call.tensors[0], factor.dtype), upper))
        # Not every LAPACK stops at NaN.
        sound = (~found.diagonal(dim1=-2, dim2=-1).isnan()).cumprod(-1).sum(-1)
        goes_unnoticed = (sound < factor.shape[-1]) & ((failure == 0) | (sound < failure))
        info.copy_(torch.where(goes_unnoticed, sound + 1, failure))
        factor.copy_(found.mH if upper else found)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        def info_of(x: Tensor) -> Tensor:
            return reference(call._replace(tensors=(x,)))[1]

        return bounds.of_factor(call.tensors[0], call.flags.upper, call.dtype, info_of)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        factor, of_factor = (result[0].mH, grad[0].mH) if call.flags.upper else (result[0], grad[0])
        return (_cholesky_gradient(factor, of_factor),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor, None]:
        upper = call.flags.upper
        factor = cholesky_ex(widened(call.tensors[0].mH if upper else call.tensors[0]))[0]
        moved = factor_tangent(factor, mirrored(widened(tangents[0]), upper))
        return (moved.mH if upper else moved).to(call.dtype), None


# `explain` and `verify` know a function by its name.
_CHOLESKY = OPERATIONS["cholesky"] = register(_Cholesky())
