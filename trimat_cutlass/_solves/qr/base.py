"""What the operations of the QR family share."""

from typing import Any

import torch
from torch import Tensor

from ..._plan.family import Family
from ..._torch.operation import Call, KernelOperation, Lowering
from .problem import Form, Kind, describe


class QrOperation(KernelOperation):
    dtypes = (torch.float32, torch.float64)
    autocasts = False
    saves_result = True
    reads_layouts = False
    kind: Kind
    slots: tuple[str, ...]  # in the problem, of each tensor and then of each result

    def matrices(self, call: Call, *results: Tensor) -> tuple[Tensor, ...]:
        """Views of the call's tensors and results, with two or more dimensions."""
        given = zip(self.slots, (*call.tensors, *results), strict=True)
        return tuple(x.unsqueeze(-1) if slot == "tau" else x for slot, x in given)

    def takes_out(self, call: Call) -> bool:
        return call.out.shape[-2] == 1 or call.out.stride(-2) == 1

    def family(self) -> Family[Any]:
        from .dispatch import QR

        return QR

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        form = Form(self.kind, **dict(zip(self.slots, self.matrices(call, *results), strict=True)))
        views = zip(Form._fields[1:], form[1:], strict=True)
        sources = [None if x is None else (self.slots.index(slot), x) for slot, x in views]
        return Lowering(describe(form), sources, tuple)
