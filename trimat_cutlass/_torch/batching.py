"""The torch.vmap rule of every operation: the mapped dimension becomes one more batch dimension."""

from typing import Any

import torch

from .mutation import write_out
from .operation import Call, Operation, as_tuple


def batched(op: Operation, call: Call, dims: Call, size: int) -> tuple[Any, Any]:
    """`dims` has the mapped dimension of each tensor of `call`, or None."""
    if call.out is not None and dims.out is None:
        raise ValueError("out is not mapped by vmap, though an input is; expected one result for each entry")
    tensors = (*call.tensors, call.out)
    mapped: list[Any] = [
        x if x is None else x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(tensors, (*dims.tensors, dims.out), strict=True)
    ]
    entries = [x if x is None else torch.empty(x.shape[1:], dtype=x.dtype, device="meta") for x in mapped]
    entry = call._replace(tensors=tuple(entries[:-1]), out=entries[-1])
    matrices = op.as_matrices(entry)
    shapes: list[Any] = [x if x is None else x.shape for x in (*matrices.tensors, matrices.out)]
    ranks = list(zip(shapes, op.core_ranks, strict=False))
    batch_rank = max(0, *(len(shape) - core for shape, core in ranks if shape is not None))
    padded: list[Any] = [
        x if x is None else x.view(x.shape[0], *[1] * (batch_rank + core - len(shape)), *shape)
        for x, (shape, core) in zip(mapped, ranks, strict=True)
    ]
    *inputs, out = padded
    if op.sums_broadcasts:  # each entry has results of its own, which broadcasting would add up
        inputs = [x if x is None else x.expand(size, *x.shape[1:]) for x in inputs]
    elif all(dim is None for dim in dims.tensors):
        inputs[0] = inputs[0].expand(size, *inputs[0].shape[1:])
    whole = call._replace(tensors=tuple(inputs), out=out)
    if out is not None:
        write_out(op, whole)
        return None, None
    pairs = zip(as_tuple(op.functional(*op.flatten(whole))), op.outputs(entry, op.shape(entry)), strict=True)
    # A result that depends only on inputs which are not mapped is not mapped either.
    found = [(x.view(size, *y.shape), 0) if x.shape[0] == size else (x.view(y.shape), None) for x, y in pairs]
    results, mapped_dims = zip(*found, strict=True)
    return found[0] if op.results == 1 else (results, mapped_dims)
