"""The collectives that the schedules use. Those of tensors return at once, with a function that waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], Any]

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed after 2.11


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


class Ranks:
    """A process group. Tensors must be contiguous."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def broadcast(self, x: Tensor, owner: int) -> Wait:
        return dist.broadcast(_real(x), group=self.group, group_src=owner, async_op=True).wait

    def reduce(self, x: Tensor, owner: int) -> Wait:
        return dist.reduce(_real(x), group=self.group, group_dst=owner, async_op=True).wait

    def all_reduce(self, x: Tensor, how: str = "SUM") -> Wait:
        return dist.all_reduce(_real(x), getattr(dist.ReduceOp, how), self.group, async_op=True).wait

    def all_gather(self, parts: Tensor) -> Wait:
        """Each rank has filled `parts[rank]`."""
        whole, own = _real(parts).flatten(), _real(parts[self.rank]).flatten()
        return _all_gather(whole, own, self.group, async_op=True).wait

    def all_to_all(self, received: Tensor, sent: Tensor, taken: Sequence[int], given: Sequence[int]) -> Wait:
        """`taken` and `given` count the elements from and for each rank."""
        arguments = _real(received), _real(sent), list(taken), list(given), self.group
        return dist.all_to_all_single(*arguments, async_op=True).wait

    def of_each(self, value: Any, like: Tensor) -> list[Any]:
        """Every rank's Python value. It synchronises."""
        values = [None] * self.size
        with torch.cuda.device_of(like):  # where NCCL puts them
            dist.all_gather_object(values, value, self.group)
        return values
