"""Whether a call gains. Each function gives the reason why not, or None.

The bounds come from an H100. They leave room for the host's time, and for planning each new shape.
"""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._jit.spec import Rates
from ..._torch.call_cache import card_of, tf32_allowed
from . import _report as why

_SOLVE_TYPES = (torch.float32, torch.float64)
_COMPLEX_TYPES = (torch.complex64, torch.complex128)

# Products are counted in multiply-adds, as if dense.
LEAST_PRODUCT = 2**30
LEAST_SIDE, LEAST_COMPLEX_SIDE = 32, 128
LEAST_IN_A_BATCH = 2**19
# The least product, order of the result and length of the sum.
LEAST_SYMMETRIC = {
    torch.bfloat16: (2**34, 1024, 512),
    torch.float16: (2**34, 1024, 512),
    "tf32": (2**33, 1024, 512),
    torch.float32: (2**30, 32, 32),
    torch.float64: (2**30, 256, 128),
    torch.complex64: (2**30, 256, 128),
    torch.complex128: (2**30, 256, 128),
}
# A mask costs PyTorch a pass of its own, so these gain sooner.
LEAST_MASKED_PRODUCT, LEAST_MASKED_ENTRIES, LEAST_MASKED_SIDE = 2**32, 2**23, 64

LEAST_SOLVED_ENTRIES = 2**12
LEAST_GRADIENT_ENTRIES = 2**12
LEAST_LU_ENTRIES = 2**12
# Up to these orders PyTorch has quick kernels for LU's two steps, and our time on the host shows. They then
# need so many entries. With `out=`, the pivots and `info` cost a copy each.
LU_ORDERS = (32, 64, 160)
LEAST_LU_STEP = {
    "linalg_lu_factor_ex": (2**23, 2**12, 2**12),
    "linalg_lu_factor_ex.out": (2**24, 2**19, 2**17),
    "linalg_lu_solve": (2**21, 2**21, 2**17),
    "linalg_lu_solve.out": (2**21, 2**21, 2**17),
}
LEAST_HEAVY_ENTRIES = 2**14  # of a call that is not covered, for the report to name it

# Attention's multiply-adds are those of its scores, as if dense. With fewer, the host's time for the backward
# pass shows. A head counts as NARROW_HEAD wide at most, since PyTorch is more efficient at wider ones.
LEAST_SCORE_PRODUCT, LEAST_GROUPED_PRODUCT = 3 * 2**30, 2**31
LEAST_QUERY_ENTRIES, LEAST_LENGTH, LEAST_HEAD = 2**18, 256, 16
NARROW_HEAD, _WIDEST_HEAD = 64, 128


def _of_card(x: Tensor, gains: Callable[[Rates, torch.dtype], bool]) -> str | None:
    card = card_of(x.device)
    if card and card.capability >= 80:
        return None if card.rates.known and gains(card.rates, x.dtype) else why.CARD
    if card:
        why.warn_of_no_gpu()
    return why.OLD_CARD


def _has_full_rate(rates: Rates, dtype: torch.dtype) -> bool:
    """Whether the card is as fast in this arithmetic, beside its other units, as the one that was timed."""
    return not rates.slow_float64 if dtype.to_real() is torch.float64 else rates.fast_tf32


def _of_hopper(x: Tensor) -> str | None:
    """For kernels that have another form on other cards, where it was never timed."""
    card = card_of(x.device)
    return _of_card(x, _has_full_rate) or (None if card and card.capability == 90 else why.CARD)


def _gains_by_a_triangle(rates: Rates, dtype: torch.dtype) -> bool:
    """Half the work gains wherever it runs at about cuBLAS's rate, as it does on CUDA cores too."""
    if rates.slow_mma_sync:
        return False
    if dtype.itemsize == 2 or tf32_allowed(dtype):
        return True
    return _has_full_rate(rates, dtype) or (dtype is torch.float32 and rates.slow_tf32)


def of_dense_product(a: Tensor, b: Tensor) -> str | None:
    if a.dtype not in (torch.float32, torch.complex64):
        return why.DENSE
    (*_, rows, terms), columns = a.shape, b.shape[-1]
    if a.numel() * columns < LEAST_PRODUCT:
        return why.SMALL
    if tf32_allowed(torch.float32):
        return why.TF32
    least_side = LEAST_COMPLEX_SIDE if a.is_complex() else LEAST_SIDE
    if min(rows, terms, columns) < least_side or rows * terms * columns < LEAST_IN_A_BATCH:
        return why.THIN
    return _of_card(a, _has_full_rate)


def of_symmetric_product(a: Tensor) -> str | None:
    bounds = LEAST_SYMMETRIC.get("tf32" if a.dtype is torch.float32 and tf32_allowed(a.dtype) else a.dtype)
    if bounds is None:
        return why.DTYPE
    if a.dtype is torch.complex64 and tf32_allowed(a.dtype):
        return why.TF32
    order, terms = a.shape[-2:]
    if a.numel() * order < bounds[0]:
        return why.SMALL
    if order < bounds[1] or terms < bounds[2] or order * order * terms < LEAST_IN_A_BATCH:
        return why.THIN
    return _of_card(a, _gains_by_a_triangle)


def of_masked_product(result: Tensor, entries: int, triangle: Sequence[int], others: int) -> str | None:
    """`entries` counts the triangle's over the batch, and `others` is the product's third size."""
    if result.dtype not in LEAST_SYMMETRIC or result.is_complex():
        return why.DTYPE
    least = LEAST_MASKED_PRODUCT if result.dtype.itemsize == 2 else LEAST_PRODUCT
    if entries * others < least and entries < LEAST_MASKED_ENTRIES:
        return why.SMALL
    return why.THIN if min(triangle) < LEAST_MASKED_SIDE else _of_card(result, _gains_by_a_triangle)


def of_attention(q: Tensor, v: Tensor) -> str | None:
    """Of causal float32 attention that has LEAST_QUERY_ENTRIES."""
    length, heads = min(q.shape[-2], v.shape[-2]), (q.shape[-1], v.shape[-1])
    least = LEAST_SCORE_PRODUCT if q.shape[1] == v.shape[1] else LEAST_GROUPED_PRODUCT
    if q.shape[:-1].numel() * length * min(heads[0], NARROW_HEAD) < least:
        return why.SMALL
    if length < LEAST_LENGTH or min(heads) < LEAST_HEAD:
        return why.THIN
    if max(heads) > _WIDEST_HEAD:
        return why.WIDE
    return _of_hopper(q)


def of_solve(a: Tensor) -> str | None:
    """Of one that has LEAST_SOLVED_ENTRIES in an operand."""
    if a.dtype in _COMPLEX_TYPES:
        return _of_hopper(a)
    return _of_card(a, _has_full_rate) if a.dtype in _SOLVE_TYPES else why.DTYPE


def is_small_lu_step(name: str, a: Tensor, solved: int = 0) -> bool:
    """`solved` counts the entries of the right-hand sides. gate.cpp has the same rule."""
    entries, order = a.numel(), max(a.shape[-2:], default=0)
    if solved < LEAST_LU_ENTRIES and entries < LEAST_LU_ENTRIES + bool(solved):  # one of order 64 only ties
        return True
    if solved * order > 2 * entries:  # Beyond two columns, PyTorch's way may take many more launches.
        return False
    tier = bisect.bisect_left(LU_ORDERS, order)
    return tier < len(LU_ORDERS) and entries < LEAST_LU_STEP[name][tier]


def of_lu(a: Tensor) -> str | None:
    """Of a call that has LEAST_LU_ENTRIES in an operand."""
    return _of_hopper(a) if a.dtype in _SOLVE_TYPES + _COMPLEX_TYPES else why.DTYPE


def of_qr(a: Tensor) -> str | None:
    """It gains at any size, since PyTorch's smallest calls take 40 to 160 µs of the host's time."""
    return why.DTYPE if a.is_complex() else of_lu(a)
