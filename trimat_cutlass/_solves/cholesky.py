"""`cholesky` and `cholesky_ex`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import dlpack
from .._torch.autograd import refuse_gradients
from .._torch.call_cache import run
from .._torch.checks import check
from .._torch.compat import increment_versions, is_watched
from .._torch.docstrings import documented
from .._torch.entry import PLAIN_TYPES, apply, is_distributed, prepare
from .._torch.operation import RESULT_OPTIONS, Call, Expectation, Output, Shape
from .._torch.overlap import check_writable
from .._torch.registration import OPERATIONS, register
from .._torch.verification import run_verified, verification_is_on
from . import bounds
from .base import Gradients, SolveOperation, mirrored, widened
from .cholesky_gradient import _cholesky_gradient, factor_tangent
from .failure import raise_if_failed
from .problem import Form, Kind

_MOST_TEMPORARY_BYTES = 64 * 2**20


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
        a: symmetric `(..., N, N)`. Only the lower triangle is read, or the upper one with `upper=True`.
        out: a pair `(L, info)` to fill. If `L` is `a`, the matrix is factored in place.
    Returns: `(L, info)`, of `(..., N, N)` and int32 `(...)`. `info` is 0, or the order of the first leading
        minor that is not positive or is NaN. The factor of such a matrix is undefined.
    Example:
        >>> tc.cholesky_ex(torch.tensor([[1.0, 2.0], [2.0, 1.0]])).info
        tensor(2, dtype=torch.int32)
    """
    if out is None:
        return _Result(*apply(_CHOLESKY, (a,), (upper,), (), None, out_dtype, kernel))
    if not isinstance(out, (tuple, list)) or len(out) != 2 or any(x is None for x in out):
        raise TypeError(f"out has type {type(out).__name__}; expected a pair of tensors (L, info)")
    factor = _checked_out(a, upper, out[0], out_dtype)
    info = _checked_info(out[1], factor)
    results = _factor_into(factor, a, upper, kernel)
    return _Result(_written(factor, results.L, out[0]), _written(info, results.info, out[1]))


@documented
def cholesky(
    a: Tensor,
    *,
    upper: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The triangle `L` with `L @ L.mT = a`, or `L.mT @ L = a` with `upper=True`. It synchronises.

    Args:
        a: symmetric positive definite `(..., N, N)`. Only the triangle of `L` is read.
        out: it may be `a` itself, and is untouched if this raises.
    Returns: `(..., N, N)`, with zeros in the other triangle.
    Raises:
        torch.linalg.LinAlgError: a matrix is not positive definite. The message gives its batch index.
    Example:
        >>> tc.cholesky(torch.tensor([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    target = None if out is None else _checked_out(a, upper, out, out_dtype)
    out_dtype = out_dtype if target is None else target.dtype
    if (
        out is a
        and type(a) in PLAIN_TYPES
        and not torch.compiler.is_compiling()
        and a.nbytes > _MOST_TEMPORARY_BYTES
    ):
        return _factor_in_place(a, upper, kernel)
    factor, info = cholesky_ex(a, upper=upper, out_dtype=out_dtype, kernel=kernel)
    whole: Any = info
    raise_if_failed(whole.full_tensor() if is_distributed(info) else info)
    return factor if target is None else _written(target, factor, out)


def _factor_in_place(a: Tensor, upper: bool, kernel: str | None) -> Tensor:
    """A copy waits in the host's memory, so that a failure loses nothing."""
    kept = a.to("cpu", copy=True)
    factor, info = _factor_into(a, a, upper, kernel)
    try:
        raise_if_failed(info)
    except torch.linalg.LinAlgError:
        a.copy_(kept)
        raise
    return _written(a, factor, a)


def _factor_into(out: Tensor, a: Any, upper: bool, kernel: str | None) -> _Result:
    """The registered op has no `out`, so where PyTorch must see the call, the factor is a new tensor."""
    is_plain = type(a) in PLAIN_TYPES and type(out) in PLAIN_TYPES
    if torch.compiler.is_compiling() or is_watched() or not is_plain or a.is_meta:
        return cholesky_ex(a, upper=upper, out_dtype=out.dtype, kernel=kernel)
    call = prepare(_CHOLESKY, _CHOLESKY.call((a,), (upper,), (), out, None, kernel))
    increment_versions((out,))
    return _Result(*(run_verified if verification_is_on() else run)(_CHOLESKY, call))


def _checked_out(a: Tensor, upper: bool, out: Any, out_dtype: torch.dtype | None) -> Tensor:
    call = prepare(_CHOLESKY, _CHOLESKY.call((a,), (upper,), (), out, out_dtype))
    check(_CHOLESKY, call)
    refuse_gradients(_CHOLESKY, (*call.tensors, call.out))
    if not torch.compiler.is_compiling():  # where strides may be symbolic
        check_writable("out", call.out)
    return call.out


def _checked_info(out: Any, factor: Tensor) -> Tensor:
    info = dlpack.as_tensor("out", out)
    if not isinstance(info, Tensor) or info.dtype != torch.int32:
        raise TypeError(f"out[1] is {getattr(info, 'dtype', type(info).__name__)}; expected an int32 tensor")
    if info.layout != torch.strided:
        raise TypeError(f"out[1] is a {info.layout} tensor; expected a dense one")
    if info.shape != factor.shape[:-2] or info.device != factor.device:
        raise ValueError(
            f"out[1] has shape {tuple(info.shape)} on {info.device}; "
            f"expected {tuple(factor.shape[:-2])} on {factor.device}"
        )
    if not torch.compiler.is_compiling():
        check_writable("out[1]", info)
    return info


def _written(target: Tensor, result: Tensor, out: Any) -> Tensor:
    """`target` is the caller's `out` as a tensor."""
    if result is not target:
        target.copy_(result)
    if dlpack.is_foreign(out):
        dlpack.release(out, target.device)
    return target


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
        factor.copy_(found.mT if upper else found)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        def info_of(x: Tensor) -> Tensor:
            return reference(call._replace(tensors=(x,)))[1]

        return bounds.of_factor(call.tensors[0], call.flags.upper, call.dtype, info_of)

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        factor, of_factor = (result[0].mT, grad[0].mT) if call.flags.upper else (result[0], grad[0])
        return (_cholesky_gradient(factor, of_factor),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor, None]:
        upper = call.flags.upper
        factor = cholesky_ex(widened(call.tensors[0].mT if upper else call.tensors[0]))[0]
        moved = factor_tangent(factor, mirrored(widened(tangents[0]), upper))
        return (moved.mT if upper else moved).to(call.dtype), None


# `explain` and `verify` know a function by its name.
_CHOLESKY = OPERATIONS["cholesky"] = register(_Cholesky())
