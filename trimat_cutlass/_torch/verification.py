"""Runs a call beside its reference, and compares every element."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import call_cache
from .bypass import BYPASS
from .compat import with_lazy_views
from .explanation import explain_call
from .operation import Call, Expectation, KernelOperation, Shape, as_tuple, keeps_part_of_out

# Every call asks, and os.environ.get takes six times as long. Changes to os.environ reach the C library too.
_getenv = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None).getenv
_getenv.restype = ctypes.c_char_p


def verification_is_on() -> bool:
    return _getenv(b"TRIMAT_VERIFY") not in (None, b"", b"0")


@dataclass(frozen=True)
class Verification:
    """From `verify`. It has `passed` if `max_error`, the largest ratio of error to bound, is at most 1.

    `kernel` is what ran, `mismatches` counts the elements beyond their bound, and `worst` describes one.
    Example:
        >>> tc.verify(tc.syrk, torch.eye(2)).mismatches
        0
    """

    kernel: str
    max_error: float
    mismatches: int = 0
    worst: str = ""

    @property
    def passed(self) -> bool:
        return self.max_error <= 1

    def __bool__(self) -> bool:
        """So that `assert verify(...)` can fail."""
        return self.passed


def run_verified(op: KernelOperation, call: Call, run: Callable[[], Any] | None = None) -> Any:
    result, report = compare(op, call, run or (lambda: call_cache.run(op, call)))
    if not report.passed:
        raise RuntimeError(f"TRIMAT_VERIFY: {op.name} does not match its reference: {report}")
    return result


@torch.no_grad()
@BYPASS
@with_lazy_views
def compare(op: KernelOperation, call: Call, run: Callable[[], Any]) -> tuple[Any, Verification]:
    kernel = explain_call(op, call).kernel
    device = call.tensors[0].device
    if device.type == "meta":
        raise ValueError("the tensors are on meta; verification expected tensors with values")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("verification synchronises, so it cannot run while a CUDA graph is being captured")
    shape = op.shape(call)
    if 0 in shape:
        return run(), Verification(kernel, 0.0)
    # The reference goes first, since the call may overwrite its inputs.
    plain = call._replace(tensors=call_cache.resolved(call.tensors))
    expectations = op.expected(plain, functools.partial(_reference, op, shape))
    result = run()
    results = call_cache.resolved(as_tuple(result))
    reports = [_compared(kernel, claim, claim.observe(*results)) for claim in expectations]
    worst = max(reports, key=lambda report: report.max_error)
    return result, replace(worst, mismatches=sum(report.mismatches for report in reports))


def _compared(kernel: str, expectation: Expectation, result: Tensor) -> Verification:
    exact, bound = expectation.exact, expectation.bound
    # Whether a complex product with Inf has a NaN part depends on the order of its operations.
    is_nan, may_be_nan = (~x.isfinite() if x.is_complex() else x.isnan() for x in (result, exact))
    agrees = (result == exact.to(result.dtype)) | (is_nan & may_be_nan)
    ratios = (result - exact).abs().div_(bound).nan_to_num_(math.inf, math.inf)
    # Where the bound is zero or not finite, nothing but the rounded exact value is right.
    ratios.masked_fill_(agrees & (ratios > 1), 0.0).masked_fill_(~agrees & ~bound.isfinite(), math.inf)
    position = int(ratios.argmax())
    index: list[int] = []
    for size in reversed(result.shape):
        position, coordinate = divmod(position, size)
        index.insert(0, coordinate)
    at = tuple(index)
    worst = f"at {at}: got {result[at].item()}, expected {exact[at].item()}"
    return Verification(kernel, ratios[at].item(), int((ratios > 1).sum()), worst)


def _reference(op: KernelOperation, shape: Shape, call: Call) -> Any:
    first = call.tensors[0]
    dtype, result = torch.promote_types(first.dtype, torch.float64), None
    if keeps_part_of_out(call):
        result = torch.empty(shape, dtype=dtype, device=first.device).copy_(call.out)
    kernel = "reference" if call_cache.card_of(first.device) else "torch"
    call = op.call(call.tensors, call.flags, call.scalars, result, dtype, kernel)
    addresses = call_cache.signature(op, *call)[1]
    return call_cache.make_runner(op, call, shape)(call.tensors, addresses, call.scalars, result)
