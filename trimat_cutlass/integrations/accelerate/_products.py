"""PyTorch's matrix products. Each function has its arguments, and gives its result or a reason."""

from typing import Any

import torch
from torch import Tensor

from ..._products.ops import _GEMM, _HERK, _SYRK
from ..._torch.call_cache import tf32_allowed
from ..._torch.compat import is_in_backward
from ..._torch.operation import Call
from . import _report as why
from . import _speed
from ._plans import Rules, by_rows, serve
from ._prefetch import after_product

_LARGEST_SCALAR = torch.finfo(torch.float32).max


def mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Any:
    if a.numel() * b.numel() < _speed.LEAST_PRODUCT:  # no less than the product, and quicker to ask
        return why.SMALL
    return _product(2, a, b, None, 1, 1, out)


def bmm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Any:
    if a.numel() * b.numel() < _speed.LEAST_PRODUCT:
        return why.SMALL
    return _product(3, a, b, None, 1, 1, out)


def addmm(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None) -> Any:
    if a.numel() * b.numel() < _speed.LEAST_PRODUCT:
        return why.SMALL
    return _product(2, a, b, c, alpha, beta, out)


def baddbmm(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None) -> Any:
    if a.numel() * b.numel() < _speed.LEAST_PRODUCT:
        return why.SMALL
    return _product(3, a, b, c, alpha, beta, out)


def addmm_(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return addmm(c, a, b, beta, alpha, c)


def baddbmm_(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return baddbmm(c, a, b, beta, alpha, c)


def _product(rank: int, a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, out: Any) -> Any:
    if a.dim() != rank or b.dim() != rank:
        return why.ARGUMENTS
    # With alpha == 0, PyTorch reads neither operand.
    if c is not None and not (alpha and _is_ordinary(alpha) and _is_ordinary(beta)):
        return why.ARGUMENTS
    if a.data_ptr() == b.data_ptr() and (c is None or beta == 0) and _is_transpose(a, b):
        # Some of PyTorch's gradients forbid TF32 in a way that cannot be seen from here.
        if tf32_allowed(a.dtype) and is_in_backward():
            return why.TF32
        op = _SYRK if a.is_conj() == b.is_conj() else _HERK
        return _speed.of_symmetric_product(a) or serve(op, _RULES, (a, c), (), (alpha, beta), out)
    return _speed.of_dense_product(a, b) or serve(_GEMM, _RULES, (a, b, c), (), (alpha, beta), out)


def _is_ordinary(scalar: Any) -> bool:
    return type(scalar) in (int, float) and abs(scalar) <= _LARGEST_SCALAR


def _is_transpose(a: Tensor, b: Tensor) -> bool:
    a_sizes, a_strides = a.shape, a.stride()
    # PyTorch's reshapes choose the stride of a single matrix's batch freely.
    return (
        (*a_sizes[:-2], a_sizes[-1], a_sizes[-2]) == b.shape
        and a_strides[:-3:-1] == b.stride()[-2:]
        and (a.dim() == 2 or a_sizes[0] == 1 or a_strides[0] == b.stride(0))
        and a.dtype is b.dtype
        and a.is_neg() == b.is_neg()
    )


def _refusal(call: Call) -> str | None:
    """PyTorch broadcasts only `c`, and only to the product's shape."""
    *operands, c = call.tensors
    batch = operands[0].shape[:-2]
    fits = operands[-1].shape[:-2] == batch and (c is None or c.shape[:-2] in ((), batch, (1,) * len(batch)))
    return None if fits else why.ARGUMENTS


_RULES = Rules(_refusal, by_rows, after_product)
