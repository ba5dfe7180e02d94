"""Muon on DTensors. The first step that has one imports this module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard


def on_whole_matrices(function: Callable[[Tensor], Tensor], stack: Any, batch_dims: int) -> Tensor:
    """Deals the matrices of `stack` to the ranks, each to one, and brings the results back to their shards.

    The first `batch_dims` dimensions count matrices. A stack that is split along one of them stays as it is.
    """
    mesh, longest = stack.device_mesh, max(range(batch_dims), key=stack.size)
    dealt = [p if type(p) is Shard and p.dim < batch_dims else Shard(longest) for p in stack.placements]
    results = function(stack.redistribute(mesh, dealt).to_local())
    home = [Replicate() if p.is_partial() else p for p in stack.placements]
    strides = torch.empty(stack.shape, device="meta").stride()
    whole = DTensor.from_local(results, mesh, dealt, shape=stack.shape, stride=strides)
    return whole.redistribute(mesh, home)
