"""Muon on DTensors. The first step that has one imports this module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard


def on_whole_matrices(
    function: Callable[[Tensor], Tensor], tensors: Sequence[Any], batch_dims: int
) -> list[Tensor]:
    """Stacks `tensors`, deals the matrices to the ranks, each to one, and brings the results back.

    The stack's first `batch_dims` dimensions count matrices. If it is split along one, it stays as it is.
    """
    # Stacked shard by shard, since `torch.stack` of PyTorch 2.11 misplaces a strided shard's dimension.
    mesh, shape, placements = tensors[0].device_mesh, tensors[0].shape, tensors[0].placements
    shards = torch.stack([x.redistribute(mesh, placements).to_local() for x in tensors])
    stack = _distributed(shards, mesh, [_in_stack(p) for p in placements], (len(tensors), *shape))
    longest = max(range(batch_dims), key=stack.size)
    dealt = [p if type(p) is Shard and p.dim < batch_dims else Shard(longest) for p in stack.placements]
    whole = _distributed(function(stack.redistribute(mesh, dealt).to_local()), mesh, dealt, stack.shape)
    home = [Replicate() if p.is_partial() else p for p in placements]
    results = whole.redistribute(mesh, [_in_stack(p) for p in home]).to_local()
    return [_distributed(results[i], mesh, home, shape) for i in range(len(tensors))]


def _in_stack(placement: Any) -> Any:
    if hasattr(placement, "split_factor"):  # of FSDP2 within tensor parallelism
        return type(placement)(placement.dim + 1, split_factor=placement.split_factor)
    return Shard(placement.dim + 1) if isinstance(placement, Shard) else placement


def _distributed(local: Tensor, mesh: Any, placements: list[Any], shape: Sequence[int]) -> DTensor:
    blank = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=blank.shape, stride=blank.stride())
