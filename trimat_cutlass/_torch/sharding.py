"""Runs an operation on DTensors, shard by shard. The first call that has a DTensor imports this module.

Every dimension has a name (see `Operation.axes`), and each dimension of the mesh splits at most one name.
A split through one problem is left to `Operation.across_ranks`. Without that, tensors that are laid out
otherwise are redistributed first, so any placement gives the right result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .autograd import refuse_gradients
from .checks import check
from .operation import Axes, Call, Operation, Output, as_tuple


def apply_sharded(op: Operation, call: Call, apply: Callable[..., Any]) -> Any:
    """`apply` runs the operation on local tensors."""
    outputs, first = op.outputs(call, check(op, call)), len(call.tensors)
    mesh = _common_mesh(op, call)
    if call.out is not None:
        refuse_gradients(op, (*call.tensors, call.out))
    if op.across_ranks and (found := op.across_ranks(op, call)):
        return _delivered(call, *found)
    tensors = (*call.tensors, call.out)
    shapes = [*(() if x is None else tuple(x.shape) for x in call.tensors), *(x.shape for x in outputs)]
    names = [dimension_names(sizes, core) for sizes, core in zip(shapes, op.axes(call), strict=True)]
    split = choose_split(mesh, tensors, shapes, names)
    summed = [axis for axis, name in enumerate(split) if name is not None and name not in names[first]]

    def local(x: Any, own: Axes) -> Tensor | None:
        if x is None:
            return None
        # Each rank sees only its share of the gradient of a tensor that it holds whole.
        placements, of_gradient = (
            placements_for(split, own, Replicate()),
            placements_for(split, own, Partial()),
        )
        return x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)

    inputs = tuple(local(x, own) for x, own in zip(call.tensors, names[:first], strict=True))
    if summed:
        # Partial sums stay in float32, so that the result is rounded once.
        part = Call(inputs, call.flags, call.scalars, None, _at_least_float32(call.dtype), call.kernel)
        leads = all(mesh.get_local_rank(axis) == 0 for axis in summed)
        part = part if leads else op.later_part(part)
    else:
        part = call._replace(tensors=inputs, out=local(call.out, names[first]))

    def distributed(x: Tensor, output: Output, own: Axes, elsewhere: Placement) -> DTensor:
        return as_dtensor(x, mesh, placements_for(split, own, elsewhere), output)

    parts = zip(as_tuple(apply(op, *part)), outputs, names[first:], strict=True)
    elsewhere = Partial() if summed or op.sums_broadcasts else Replicate()
    result, *others = (distributed(*each, elsewhere) for each in parts)
    if summed:
        reduced = result.redistribute(mesh, placements_for(split, names[first], Replicate())).to_local()
        result = distributed(op.finish_sum(reduced).to(call.dtype), outputs[0], names[first], Replicate())
    return _delivered(call, result, *others)


def as_dtensor(x: Tensor, mesh: Any, placements: Sequence[Placement], output: Output) -> DTensor:
    return DTensor.from_local(x, mesh, placements, shape=torch.Size(output.shape), stride=output.strides)


def _delivered(call: Call, result: DTensor, *others: DTensor) -> Any:
    if others:
        return (result, *others)
    if call.out is None:
        return result
    return call.out.copy_(result.redistribute(result.device_mesh, call.out.placements))


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _common_mesh(op: Operation, call: Call) -> Any:
    mesh = None
    for (name, _), x in zip((*op.tensors, ("out", "")), (*call.tensors, call.out), strict=True):
        if x is None:
            continue
        if not isinstance(x, DTensor):
            raise TypeError(
                f"{name} has type {type(x).__name__}; expected a DTensor, as another argument is one"
            )
        if mesh is not None and x.device_mesh != mesh:
            raise ValueError(f"{name} is on {x.device_mesh}; expected {mesh}, like the arguments before it")
        mesh = x.device_mesh
    return mesh


def dimension_names(sizes: Sequence[int], core: Axes) -> Axes:
    """A name for each dimension. One of size 1 may broadcast, so it is never split."""
    batch = tuple(f"batch {distance}" for distance in range(len(sizes) - len(core), 0, -1))
    names = (*batch, *core)[max(len(core) - len(sizes), 0) :]
    return tuple(None if size == 1 else name for size, name in zip(sizes, names, strict=True))


def choose_split(
    mesh: Any, tensors: Sequence[Any], shapes: Sequence[Any], names: Sequence[Axes], taken: int | None = None
) -> Axes:
    """For each dimension of the mesh but `taken`, the name that moves the fewest elements, or None."""
    split: list[str | None] = []
    for axis in range(mesh.ndim):
        best, best_count = None, 0
        wishes = [
            (own[x.placements[axis].dim], x.numel())
            for x, own in zip(tensors, names, strict=False)
            if x is not None and x.placements[axis].is_shard() and axis != taken
        ]
        for name, _ in wishes:
            count = sum(numel for other, numel in wishes if other == name)
            shards = math.prod([mesh.size(i) for i, other in enumerate((*split, name)) if other == name])
            sizes = [shape[own.index(name)] for shape, own in zip(shapes, names, strict=True) if name in own]
            # Sizes differ for grouped heads, and a group must stay with its key head.
            matched = all(size == sizes[0] for size in sizes) or all(size % shards == 0 for size in sizes)
            if name is not None and matched and count > best_count:
                best, best_count = name, count
        split.append(best)
    return tuple(split)


def placements_for(split: Axes, own: Axes, elsewhere: Placement) -> list[Placement]:
    """Of a tensor with these names. `elsewhere` is for mesh dimensions that split a name which it lacks."""
    return [
        Replicate() if name is None else Shard(own.index(name)) if name in own else elsewhere
        for name in split
    ]
