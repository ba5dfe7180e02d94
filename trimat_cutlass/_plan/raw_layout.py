"""Tensors as the caller gave them, for the reference kernels. See tile/raw_layout.cuh.

Nothing here merges, folds or transposes, so a fault in planning cannot make a reference wrong too.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._jit.spec import Pointer

# Dimensions of size 1 are left out, so more would take a result of over 2**40 elements.
MAX_RANK = 40


class RawTensor(NamedTuple):
    """A tensor that is expanded to the batch of its call."""

    slot: str
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    conj: bool = False

    @classmethod
    def of(cls, slot: str, tensor: torch.Tensor) -> "RawTensor":
        return cls(slot, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())

    @property
    def batch_count(self) -> int:
        return math.prod(self.shape[:-2])

    def pointer(self, writes: bool = False) -> Pointer:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return Pointer(self.slot, 0, 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize, writes)


class RawLayout(ctypes.Structure):
    CUDA_NAME = "RawLayout"
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rows", "cols", "row_stride", "col_stride", "rank")),
        *((name, ctypes.c_int64 * MAX_RANK) for name in ("sizes", "strides")),
    )

    @classmethod
    def of(cls, x: RawTensor | None) -> "RawLayout":
        if x is None:
            return cls()
        axes = [axis for axis, size in enumerate(x.shape[:-2]) if size != 1]
        sizes, strides = (tuple(values[axis] for axis in axes) for values in (x.shape, x.strides))
        return cls(*x.shape[-2:], *x.strides[-2:], len(axes), sizes, strides)


def raw_layout_limit(result: RawTensor | None) -> str | None:
    if result is None:
        return "it serves whole calls, not the steps of another operation"
    return f"it takes fewer than 2**{MAX_RANK} matrices" if result.batch_count >> MAX_RANK else None
