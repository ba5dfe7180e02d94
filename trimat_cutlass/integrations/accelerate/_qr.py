"""PyTorch's QR and least squares. Each function has its arguments, and gives its results or a reason.

PyTorch's own gradients stay: the solves and products that they are made of are taken over one by one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._solves.failure import has_failed
from ..._solves.qr.factors import _QR, _TRIANGLE
from ..._solves.qr.least_squares import _LSTSQ, _LSTSQ_WITH_RESIDUALS
from ..._solves.qr.reflectors import _GEQRF, _PRODUCT
from ..._torch.operation import Call, Shape
from ..._torch.overlap import overlap
from . import _report as why
from . import _speed
from ._plans import Rules, by_columns, serve, serve_into

# Of results that may go to `out` through temporaries, which PyTorch does without. With a workspace like them,
# they fit the switch's memory.
MOST_TEMPORARY_BYTES = 80 * 2**20


def linalg_qr(a: Tensor, mode: str = "reduced", **outs: Tensor) -> Any:
    if mode not in ("reduced", "complete", "r") or a.dim() < 2:
        return why.ARGUMENTS
    if outs:
        return _qr_into(a, mode, outs["Q"], outs["R"])
    if mode != "r":
        return serve(_QR, _RULES, (a,), (mode == "complete",), (), None)
    r = serve(_TRIANGLE, _TRIANGLE_RULES, (a,), (), (), None)
    return r if isinstance(r, str) else (a.new_empty(0), r)


def _qr_into(a: Tensor, mode: str, q: Tensor, r: Tensor) -> Any:
    *batch, m, n = a.shape
    k = m if mode == "complete" else min(m, n)
    if math.prod(batch) * (m + n) * k * a.itemsize > MOST_TEMPORARY_BYTES:
        return why.MEMORY
    if mode != "r":
        return serve_into(_QR, _RULES, a, (mode == "complete",), q, [(r, (*batch, k, n))], a.dtype)
    if (q.shape, q.dtype, q.device) != ((0,), a.dtype, a.device):
        return why.OUT
    outcome = serve(_TRIANGLE, _TRIANGLE_RULES, (a,), (), (), r)
    return outcome if isinstance(outcome, str) else (q, r)


def geqrf(given: Tensor, **outs: Tensor) -> Any:
    if not outs:
        return serve(_GEQRF, _RULES, (given,), (), (), None)
    of_tau = (*given.shape[:-2], min(given.shape[-2:], default=0))
    return serve_into(_GEQRF, _RULES, given, (), outs["a"], [(outs["tau"], of_tau)], given.dtype)


def householder_product(a: Tensor, tau: Tensor, out: Tensor | None = None) -> Any:
    if a.shape[:-2] != tau.shape[:-1]:  # PyTorch does not broadcast
        return why.ARGUMENTS
    if out is not None and out.nbytes > MOST_TEMPORARY_BYTES and overlap(out, a):
        return why.MEMORY
    return serve(_PRODUCT, _RULES, (a, tau), (), (), out)


def linalg_lstsq(a: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None) -> Any:
    """The driver "gels" ignores `rcond`, and gives no rank or singular values."""
    is_vector = b.shape == a.shape[:-1]
    is_gels = not a.is_cpu if driver is None else driver.lower() == "gels"
    if not is_gels or a.dim() < 2 or not (is_vector or a.dim() == b.dim()):
        return why.ARGUMENTS
    m, n = a.shape[-2:]
    # The operation takes only one vector for all. PyTorch's autograd would take no view of its result.
    is_viewed = is_vector and b.dim() > 1
    op, rules = _LSTSQ_WITH_RESIDUALS if m > n else _LSTSQ, _lstsq_rules(max(m, n))
    results = serve(op, rules, (a, b.unsqueeze(-1) if is_viewed else b), (), (), None)
    if isinstance(results, str):
        return results
    x, info, *residuals = results
    x = x.new_empty(0).set_(x.squeeze(-1)) if is_viewed else x
    results = x, *(residuals or [a.new_empty(0)]), a.new_empty(0, dtype=torch.int64), a.new_empty(0)
    return why.DEFICIENT if has_failed(info) else results  # Whether PyTorch then raises depends on the sizes.


def _refusal(call: Call) -> str | None:
    return why.ARGUMENTS if call.tensors[0].dim() < 2 else _speed.of_qr(call.tensors[0])


def _copy_of_tall(call: Call) -> int:
    a = call.tensors[0]
    return a.nbytes * (a.shape[-2] > a.shape[-1])


@functools.lru_cache
def _lstsq_rules(rows: int) -> Rules:
    """PyTorch factors a copy, and its solution is the top of a matrix with so many rows."""

    def strides(shape: Shape) -> Sequence[int]:
        return by_columns((*shape[:-2], rows, shape[-1])) if len(shape) > 1 else (1,)

    return _RULES._replace(strides=strides, pytorchs_bytes=lambda call: call.tensors[0].nbytes)


_RULES = Rules(_refusal, by_columns, lambda *call: iter(()))
_TRIANGLE_RULES = _RULES._replace(pytorchs_bytes=_copy_of_tall)

KERNELS: dict[str, Callable[..., Any]] = {
    "linalg_qr": linalg_qr,
    "linalg_qr.out": linalg_qr,
    "geqrf": geqrf,
    "geqrf.a": geqrf,
    "linalg_householder_product": householder_product,
    "linalg_householder_product.out": householder_product,
    "linalg_lstsq": linalg_lstsq,
}
