"""From DTensors to the shards of a schedule, and back. torch.compile traces it.

One dimension of the mesh, the `axis`, cuts the matrices. The others split a batch or replicate.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._torch.checks import check
from .._torch.operation import Axes, Call, Operation
from .._torch.sharding import as_dtensor, choose_split, dimension_names, placements_for
from .formulas import FORMULAS
from .matrix import COLUMNS, REPLICATED, ROWS
from .schedules import forward

_SMALL_SQUARE = 1024  # the order up to which a whole result is no more than a panel or two


class _Cut(NamedTuple):
    mesh: Any
    axis: int
    split: Axes  # the batch dimensions that the mesh's other dimensions split

    def placements(self, shape: Sequence[int], dim: int, elsewhere: Placement) -> list[Placement]:
        found = placements_for(self.split, dimension_names(shape, (None, None)), elsewhere)
        # With dynamic=True, torch.compile takes even a constant of a module for a symbol.
        found[self.axis] = Shard(operator.index(len(shape) + dim)) if dim else Replicate()
        return found

    def own(self, size: int) -> tuple[int, int]:
        """The start and the size of this rank's shard."""
        most = (size + self.mesh.size(self.axis) - 1) // self.mesh.size(self.axis)
        start = min(most * self.mesh.get_local_rank(self.axis), size)
        return start, min(most, size - start)

    def shard(self, x: DTensor, dim: int, is_expanded: bool = False) -> Tensor:
        of_gradient = self.placements(x.shape, dim, Partial())
        if is_expanded:
            of_gradient[self.axis] = Partial()
        moved = x.redistribute(self.mesh, self.placements(x.shape, dim, Replicate()))
        return moved.to_local(grad_placements=of_gradient)


def apply_across_ranks(op: Operation, call: Call) -> tuple[DTensor, ...] | None:
    """See `Operation.across_ranks`."""
    outputs, mesh = op.outputs(call, check(op, call)), call.tensors[0].device_mesh
    if (axis := _cutting_axis(op, call)) is None:
        return None
    if mesh.get_coordinate() is None:  # a rank outside a sub-mesh
        nothing = call.tensors[0].to_local().flatten()
        return tuple(as_dtensor(nothing.to(x.dtype), mesh, [Replicate()] * mesh.ndim, x) for x in outputs)

    formula, shape = FORMULAS[op.name], list(outputs[0].shape)
    # The dimension along which the entries of one right-hand side lie, and the one that a vector lacks.
    along, across = (ROWS, COLUMNS) if getattr(call.flags, "left", True) else (COLUMNS, ROWS)
    is_vector = formula.takes_vectors and call.tensors[1].dim() == 1
    if is_vector:
        shape.insert(len(shape) + 1 + across, 1)
    shapes = [*(() if x is None else x.shape for x in call.tensors), shape]
    names = [dimension_names(sizes, (None, None)) for sizes in shapes]
    cut = _Cut(mesh, axis, choose_split(mesh, call.tensors, shapes, names, axis))
    models = [] if is_vector else [call.out, *(call.tensors[index] for index in formula.laid_out_like)]
    result_dim = [*(_cut_dim(x, axis) for x in models if _cut_dim(x, axis)), along][0]

    shards: list[Any] = [None, None]
    sizes, dims = [0, 0, 0, 0, *shape[-2:]], [REPLICATED, REPLICATED, result_dim]
    for index, x in enumerate(call.tensors):
        if x is None:
            continue
        core, dim = [*x.shape[-2:]], _cut_dim(x, axis) or (along if _splits_batch(x, axis) else REPLICATED)
        if index == formula.addend and core != shape[-2:]:
            # A rank expands it only to its own shard, so that the gradient is no larger.
            local, core, dim = cut.shard(x, REPLICATED, is_expanded=True), shape[-2:], result_dim
            local = local.expand(*local.shape[:-2], *core).narrow(dim, *cut.own(core[0]))
        elif x.dim() == 1:
            local, dim = cut.shard(x, dim).unsqueeze(across), dim and along
            core.insert(2 + across, 1)
        else:
            local = cut.shard(x, dim)
        shards[index], dims[index] = local[(None,) * (len(shape) - local.dim())], dim
        sizes[2 * index : 2 * index + 2] = core

    own = [*torch.broadcast_shapes(*(x.shape[:-2] for x in shards if x is not None)), *shape[-2:]]
    own[result_dim] = cut.own(shape[result_dim])[1]
    flags = [int(x) if isinstance(x, bool) else x for x in call.flags]
    options = flags, *(*call.scalars, 1.0, 1.0)[:2], call.dtype, call.kernel, mesh.get_group(axis).group_name
    result, info = forward(*shards, op.name, sizes, dims, own, *options)

    placements = cut.placements(shape, ROWS if is_vector else result_dim, Replicate())
    found = [as_dtensor(result.squeeze(across) if is_vector else result, mesh, placements, outputs[0])]
    if len(outputs) > 1:
        found.append(as_dtensor(info, mesh, cut.placements(shape, REPLICATED, Replicate()), outputs[1]))
    return tuple(found)


def _sharded_dim(x: Any, axis: int) -> int:
    """Counted from the end. One of size 1 does not count, since it may broadcast."""
    if x is None or not x.placements[axis].is_shard() or x.shape[x.placements[axis].dim] == 1:
        return REPLICATED
    return x.placements[axis].dim % x.dim() - x.dim()


def _splits_batch(x: Any, axis: int) -> bool:
    return _sharded_dim(x, axis) < ROWS


def _cut_dim(x: Any, axis: int) -> int:
    return REPLICATED if _splits_batch(x, axis) else _sharded_dim(x, axis)


def _cutting_axis(op: Operation, call: Call) -> int | None:
    """The first dimension of the mesh that cuts through one problem. One with a single rank comes last."""
    mesh, found = call.tensors[0].device_mesh, None
    for axis in range(mesh.ndim):
        if _splits_batch(call.tensors[FORMULAS[op.name].matrix], axis):
            continue
        for x, names in zip(call.tensors, op.axes(call), strict=False):
            dim = _cut_dim(x, axis)
            if dim and (
                names[dim] is None or (names[dim] == "k" and not _has_small_square(x, mesh.size(axis)))
            ):
                if mesh.size(axis) > 1:
                    return axis
                found = axis
    return found


def _has_small_square(a: DTensor, ranks: int) -> bool:
    """Whether each rank can afford the whole square of its own columns, for one all-reduce to add up."""
    n, k = a.shape[-2:]
    return n < k and (n <= _SMALL_SQUARE or n * ranks <= k)
