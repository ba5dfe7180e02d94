"""The Autograd kernels of the registered ops.

`torch.library.register_autograd` works neither under `torch.func` nor in forward mode. A function that
records one level and leaves the others to the dispatcher, as PyTorch's own ops do, works under both.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import compat
from .operation import Operation, as_tuple

# The GPU computes the gradients of smaller tensors sooner than the host can ask whether they are wanted.
LEAST_ASKED_ENTRIES = 2**16


def wanted_gradients(ctx: Any, tensors: Sequence[Tensor | None]) -> Sequence[bool]:
    """`needs_input_grad`, less the gradients that the running backward pass would throw away.

    `tensors` are those that the gradients are computed from.
    """
    needs = ctx.needs_input_grad
    if is_dynamo_compiling():
        return needs
    for x in tensors:
        if x is not None and isinstance(size := x.numel(), int) and size >= LEAST_ASKED_ENTRIES:
            return _ask(ctx, needs) if sum(needs) > 1 and compat.is_running(ctx) else needs
    return needs


def _ask(ctx: Any, needs: Sequence[bool]) -> list[bool]:
    wanted = (compat.is_wanted(node) for node, _ in ctx.next_functions if node is not None)
    return [need and next(wanted) for need in needs]


def _wants_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


def recorder(op: Operation) -> Callable[..., Any]:
    """A function of a step and the op's tensors, which takes the step and adds the graph's node.

    A step is a function, its arguments, the options of the call, and whether it may have tangents.
    Autograd looks at each argument, so all that is no tensor comes as one.
    """
    count, saves_result, single = len(op.tensors), op.saves_result, op.results == 1
    spares_result, reads_layouts, constant_results = op.spares_result, op.reads_layouts, op.constant_results

    @functools.cache
    def unsaved(needs: tuple[bool, ...]) -> list[int]:
        return [index for index, saved in enumerate(op.saves(needs[1:])) if not saved]

    def forward(ctx: Any, step: tuple[Any, ...], *tensors: Any) -> Any:
        function, arguments, options, may_have_tangents = step
        result = function(*arguments)
        saved, layouts = [*tensors], {}
        for index in unsaved(ctx.needs_input_grad):
            if reads_layouts and (x := saved[index]) is not None:
                layouts[index] = x.shape, x.stride(), x.dtype
            saved[index] = None
        if saves_result:
            saved += as_tuple(result)
        if spares_result and may_have_tangents:  # a tracer or a transform may be looking on
            saved[count], ctx.was_changed = saved[count].clone(), lambda: False
        elif spares_result:
            saved[count], ctx.was_changed = compat.watched_alias(saved[count])
        if constant_results:
            real = [result[index] for index in op.constant_if_real if not result[index].is_complex()]
            ctx.mark_non_differentiable(*real, *[result[index] for index in constant_results])
        ctx.save_for_backward(*saved)
        if may_have_tangents:
            ctx.save_for_forward(*tensors)
        ctx.call = options, layouts
        ctx.set_materialize_grads(False)
        return result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (1 + count)
        saved, (options, layouts) = list(ctx.saved_tensors), ctx.call
        wanted = wanted_gradients(ctx, (*saved, grads[0]))[1:]
        if not any(wanted):
            return (None,) * (1 + count)
        for index, (shape, strides, dtype) in layouts.items():
            saved[index] = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if spares_result and (is_dynamo_compiling() or ctx.was_changed()):  # which Dynamo cannot ask
            saved[count] = None
        result = None if not saves_result else saved[count] if single else tuple(saved[count:])
        call = op.call(saved[:count], *options)
        return (None, *op.gradients(call, result, grads[0] if single else grads, wanted))

    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # With forward mode on, an outer torch.func.jvp differentiates the tangent too.
        with compat.set_forward_mode(True):
            primals = [x if x is None else forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            return op.tangent(op.call(primals, *ctx.call[0]), tangents)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    function: Any = type(op.name.title().replace("_", ""), (compat.SingleLevelFunction,), methods)
    return function.apply


def differentiable(op: Operation) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any) -> Any:
        if not any(_wants_gradient(x) or _has_tangent(x) for x in args):
            return compat.below_autograd(op.functional, keys, *args)
        grad_mode, forward_mode = torch.is_grad_enabled(), compat.forward_mode_is_on()

        def compute() -> Any:
            # Recording turns both modes off, but outer levels of torch.func must still record.
            with torch.set_grad_enabled(grad_mode), compat.set_forward_mode(forward_mode):
                return compat.below_autograd(op.functional, keys, *args)

        call = op.unpack(args)
        options = call.flags, call.scalars, None, call.out_dtype  # a forced kernel is for the forward only
        with compat.single_level():
            return op.record((compute, (), options, True), *call.tensors)

    return kernel


def without_gradients(op: Operation) -> Callable[..., None]:
    def kernel(keys: Any, *args: Any) -> None:
        refuse_gradients(op, args)
        compat.below_autograd(op.mutating, keys, *args)

    return kernel


def refuse_gradients(op: Operation, args: tuple[Any, ...]) -> None:
    if any(_wants_gradient(x) or _has_tangent(x) for x in args):
        raise RuntimeError(
            f"{op.name}(): out= does not support automatic differentiation, but an argument requires grad. "
            "Leave out= away, or call it under torch.no_grad()."
        )
