"""What the operations of LU share."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._plan.family import Family
from ..._torch.checks import lesser
from ..._torch.operation import Call, KernelOperation, Lowering, Output, Shape
from .problem import DTYPES, Form, LUProblem, describe

_SPARE_BYTES = 44 * 2**20  # With what a factorization holds around a step, the workspace stays within 64 MB.


class LUOperation(KernelOperation):
    dtypes = DTYPES
    operands = 1
    autocasts = False
    saves_result = True
    reads_layouts = False
    reads_conjugates = True
    slots: tuple[str, ...]  # of the call's tensors, and then of its results

    @abc.abstractmethod
    def form(self, call: Call, *results: Tensor) -> Form: ...

    def family(self) -> Family[Any]:
        from .dispatch import LU

        return LU

    def step_bytes(self, call: Call, result: Tensor) -> int:
        return _SPARE_BYTES + result.nbytes

    def by_slot(self, *tensors: Tensor) -> dict[str, Tensor]:
        """The call's tensors and results as matrices: pivots are a row, and a number is a 1 x 1 matrix."""
        listed = zip(self.slots, tensors, self.core_ranks, strict=True)
        return {slot: x[(..., *[None] * (2 - rank), *[slice(None)] * rank)] for slot, x, rank in listed}

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        form = self.form(call, *results)
        views = {slot: (self.slots.index(slot), x) for slot, x in form.tensors.items()}
        return Lowering(describe(form), [views.get(slot) for slot in LUProblem.POINTERS], tuple)


def factor_outputs(shape: Shape, dtype: torch.dtype) -> Sequence[Output]:
    """LU, pivots and info, for matrices of this shape."""
    *batch, rows, cols = shape
    return (
        Output(tuple(shape), dtype, column_major=True),
        Output((*batch, lesser(rows, cols)), torch.int32),
        Output(tuple(batch), torch.int32),
    )


def has_contiguous_columns(x: Tensor) -> bool:
    return x.shape[-2] <= 1 or x.stride(-2) == 1
