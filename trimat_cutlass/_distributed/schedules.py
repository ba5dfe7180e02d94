"""A whole schedule as one PyTorch op on local shards, so that torch.compile sees no collective."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.autograd import wanted_gradients
from .._torch.checks import check_kernel_name
from .._torch.compat import ORDERED_EFFECT, group_named, with_lazy_views
from .._torch.compile_cache import add_version_to_keys
from .._torch.operation import Call
from .._torch.registration import LIBRARY, OPERATIONS
from .exchange import move
from .formulas import FORMULAS, working
from .matrix import REPLICATED, Sharded
from .ranks import Ranks
from .steps import Steps

_TENSORS = "Tensor first, Tensor? second"
# `sizes` and `dims` are the whole matrices' rows and columns, and the dimensions in which they are sharded:
# of both tensors, and then of the result. `shape` is that of the result's shard.
_OPTIONS = (
    "str name, SymInt[] sizes, int[] dims, SymInt[] shape, SymInt[] flags, Scalar alpha, Scalar beta, "
    "ScalarType dtype, str? kernel, str group"
)

# For each process group, the calls on whose shapes its ranks have agreed.
_AGREED: weakref.WeakKeyDictionary[Any, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


class Options(NamedTuple):
    name: str
    sizes: Sequence[int]
    dims: Sequence[int]
    shape: Sequence[int]
    flags: Sequence[int]
    alpha: Any
    beta: Any
    dtype: torch.dtype
    kernel: str | None
    group: str

    def whole_shape(self, index: int) -> Sequence[int]:
        return self.sizes[2 * index : 2 * index + 2]

    def matrix(self, index: int, local: Tensor | None, ranks: Ranks) -> Any:
        if local is None:
            return None
        return Sharded.of(local.detach(), self.whole_shape(index), self.dims[index], ranks)

    def call(self, tensors: Sequence[Any]) -> Call:
        op = OPERATIONS[self.name]
        flags = [bool(x) if kind == "bool" else x for x, (_, kind) in zip(self.flags, op.flags, strict=True)]
        scalars = (self.alpha, self.beta)[: len(op.scalars)]
        return op.call(tensors[: len(op.tensors)], flags, scalars, None, self.dtype, self.kernel)


def _check_shards(options: Options, call: Call, ranks: Ranks) -> None:
    """DTensor takes a shard on trust. The first call with these shapes asks all ranks, so that all raise."""
    named = zip(OPERATIONS[options.name].tensors, call.tensors, strict=True)
    own = [(name, x.shape, x.local.shape[-2:], x.local_shape) for (name, _), x in named if x is not None]
    agreed, key = _AGREED.setdefault(ranks.group, set()), (options.name, *options.sizes, *options.dims)
    each = {ranks.rank: own} if key in agreed else dict(enumerate(ranks.of_each(own, call.tensors[0].local)))
    first = next(iter(each.values()))
    for rank, tensors in each.items():
        for (name, shape, shard, wanted), (_, first_shape, *_) in zip(tensors, first, strict=True):
            if shape != first_shape:
                raise ValueError(
                    f"{name} has shape {shape} on rank {rank}; expected {first_shape}, as on rank 0. "
                    "Give DTensor.from_local the shape and the stride of the whole matrix"
                )
            if shard != wanted:
                raise ValueError(
                    f"{name} has a shard of {tuple(shard)} on rank {rank}; expected {wanted}, "
                    f"as torch.chunk cuts a matrix of {shape}"
                )
    agreed.add(key)


def _forward(first: Tensor, second: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    options = Options(*arguments)
    formula, ranks = FORMULAS[options.name], Ranks(group_named(options.group))
    call = options.call([options.matrix(i, x, ranks) for i, x in enumerate((first, second))])
    check_kernel_name(OPERATIONS[options.name], call)
    _check_shards(options, call, ranks)
    result = first.new_empty(options.shape, dtype=working(options.dtype))
    steps = Steps(formula.solves, options.kernel)
    info = formula.forward(steps, call, options.matrix(2, result, ranks))
    if steps.may_refuse and (refusals := [*filter(None, ranks.of_each(steps.refusal, first))]):
        raise ValueError(f"{refusals[0]} (in a step on one rank's blocks)")
    return result.to(options.dtype), _no_info(first, options) if info is None else info


def _no_info(like: Tensor, options: Options) -> Tensor:
    return like.new_empty(options.shape[:-2], dtype=torch.int32)


def _laid_out_like(x: Sharded, like: Sharded) -> Tensor:
    x = x.holding(x.local.sum_to_size(*like.batch, *x.local_shape).to(like.local.dtype))
    return x.local if x.dim == like.dim else _copied(x, like.dim)


def _copied(x: Sharded, dim: int) -> Tensor:
    target = x.new(x.batch, x.shape, dim, x.local.dtype)
    move(x, target)
    return target.local


def _backward(
    first: Tensor,
    second: Tensor | None,
    result: Tensor | None,
    grad: Tensor,
    needed: list[bool],
    *arguments: Any,
) -> list[Tensor]:
    options = Options(*arguments)
    formula, ranks = FORMULAS[options.name], Ranks(group_named(options.group))
    call = options.call([options.matrix(i, x, ranks) for i, x in enumerate((first, second))])
    known, incoming = (options.matrix(2, x, ranks) for x in (result, grad))
    found: Any = formula.backward(Steps(formula.solves), call, known, incoming, needed)
    return [
        _laid_out_like(x, like) for x, like, need in zip(found, call.tensors, needed, strict=False) if need
    ]


forward = torch.library.custom_op(
    "trimat_cutlass::_sharded",
    with_lazy_views(_forward),
    mutates_args=(),
    schema=f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)",
)
backward = torch.library.custom_op(
    "trimat_cutlass::_sharded_backward",
    with_lazy_views(_backward),
    mutates_args=(),
    schema=f"({_TENSORS}, Tensor? result, Tensor grad, bool[] needed, {_OPTIONS}) -> Tensor[]",
)
# Every rank must keep them, in one order, whatever a compiler makes of its own shards' sizes.
forward.register_effect(ORDERED_EFFECT)
backward.register_effect(ORDERED_EFFECT)
for _name, _key in itertools.product(("_sharded", "_sharded_backward"), ("Conjugate", "Negative")):
    LIBRARY.impl(_name, torch.library.fallthrough_kernel, _key)  # PyTorch would copy such a shard


@forward.register_fake
def _(first: Tensor, second: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    add_version_to_keys()
    options = Options(*arguments)
    return first.new_empty(options.shape, dtype=options.dtype), _no_info(first, options)


@backward.register_fake
def _(first: Tensor, second: Any, result: Any, grad: Tensor, needed: list[bool], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip((first, second), needed, strict=True) if need]


class _Moved(torch.autograd.Function):
    """A shard in another layout."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shape: Sequence[int], old: int, new: int, ranks: Ranks) -> Tensor:
        ctx.way_back = shape, new, old, ranks
        return _copied(Sharded.of(local, shape, old, ranks), new)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Moved.apply(grad, *ctx.way_back), None, None, None, None


def _recorded_gradients(options: Options, tensors: Sequence[Any], needed: Sequence[bool]) -> list[Tensor]:
    """For `create_graph=True`: by the operation's own formulas, which need whole matrices."""
    op, ranks = OPERATIONS[options.name], Ranks(group_named(options.group))

    def moved(x: Any, index: int, gathers: bool) -> Any:
        dims = (options.dims[index], REPLICATED)[:: 1 if gathers else -1]
        return x if x is None else _Moved.apply(x, options.whole_shape(index), *dims, ranks)

    *inputs, result, grad = (moved(x, min(index, 2), True) for index, x in enumerate(tensors))
    if op.results > 1:
        result, grad = (result, None), (grad, None)
    found = op.gradients(options.call(inputs)._replace(kernel=None), result, grad, needed[: len(op.tensors)])
    return [moved(x, index, False) for index, x in enumerate(found) if needed[index]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options, ctx.unsaved, tensors = Options(*inputs[2:]), {}, list(inputs[:2])
    op = OPERATIONS[ctx.options.name]
    for index, saved in enumerate(op.saves(ctx.needs_input_grad[: len(op.tensors)])):
        if not saved and (x := tensors[index]) is not None:
            ctx.unsaved[index], tensors[index] = (x.shape, x.dtype), None
    ctx.save_for_backward(*tensors, output[0] if op.saves_result else None)


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    # The ranks must agree on what is wanted, so the sizes of the whole matrices decide whether to ask.
    wholes = [torch.empty(ctx.options.whole_shape(index), device="meta") for index in range(2)]
    tensors, needed = [*ctx.saved_tensors, grad], [*wanted_gradients(ctx, wholes)[:2]]
    for index, (shape, dtype) in ctx.unsaved.items():
        tensors[index] = grad.new_empty((), dtype=dtype).expand(shape)  # only its layout is read
    if torch.is_grad_enabled():
        found = _recorded_gradients(ctx.options, tensors, needed)
    else:
        found = backward(*tensors, needed, *ctx.options)
    return *(found.pop(0) if need else None for need in needed), *[None] * len(Options._fields)


forward.register_autograd(_gradients, setup_context=_save)
