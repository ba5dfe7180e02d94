"""The way into every operation: straight to its runner if nothing is watching, else the dispatcher."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import dlpack
from .call_cache import RUNNERS, add_runner, patched_runner, signature
from .checks import as_scalar, check
from .compat import any_autocast, hidden_from_dynamo, increment_versions, is_watched
from .mutation import write_out
from .operation import Call, KernelOperation, Operation, as_tuple
from .registration import OPERATIONS
from .verification import verification_is_on

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_OPTIONS = (bool, int, float, complex, type(None))
_add_runner = hidden_from_dynamo(add_runner)


def apply(
    op: Operation,
    tensors: tuple[Any, ...],
    flags: tuple[Any, ...],
    scalars: tuple[Any, ...],
    out: Any,
    out_dtype: torch.dtype | None,
    kernel: str | None,
) -> Any:
    if not (is_dynamo_compiling() or is_watched() or verification_is_on()):
        if any_autocast() and out is None:
            tensors = _autocast(op, tensors, out_dtype)
        records = False
        for x in tensors if out is None else (*tensors, out):
            if x is not None:
                if type(x) not in PLAIN_TYPES:
                    break
                if x.requires_grad:
                    records = True
        else:
            # Only a call that passed the checks leaves a runner, so finding one stands for them.
            try:
                key, addresses = signature(op, tensors, flags, scalars, out, out_dtype, kernel)
                runner = RUNNERS.get(key) or patched_runner(op, tensors, key)
            except (AttributeError, RuntimeError, TypeError):  # no tensor, no storage, no hash
                runner = None
            else:
                if runner is None and _needs_no_conversion(tensors, flags + scalars, out):
                    runner = _add_runner(op, op.call(tensors, flags, scalars, out, out_dtype, kernel), key)
            if runner is not None and not (records and torch.is_grad_enabled()):
                if out is not None:
                    increment_versions((out,))
                return runner(tensors, addresses, scalars, out)
            if runner is not None and out is None:
                step = runner, (tensors, addresses, scalars, None), (flags, scalars, None, out_dtype), False
                return op.record(step, *tensors)
    return _dispatch(op, op.call(tensors, flags, scalars, out, out_dtype, kernel))


def _needs_no_conversion(tensors: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None) -> bool:
    """Whether the dispatcher would hand these on as they are. It fills in tensors that have no memory."""
    return all(type(x) in _PLAIN_OPTIONS for x in options) and all(
        x is None or (x.data_ptr() and not x.is_meta) for x in (*tensors, out)
    )


def _dispatch(op: Operation, given: Call) -> Any:
    call = prepare(op, given)
    if any(is_distributed(x) for x in (*call.tensors, call.out)):
        from .sharding import apply_sharded

        return apply_sharded(op, call, apply)
    check(op, call)
    if call.out is None:
        result = op.functional(*op.flatten(call))
    else:
        write_out(op, call)
        result = call.out
    for x in (*given.tensors, given.out):
        if dlpack.is_foreign(x):
            dlpack.release(x, as_tuple(result)[0].device)
    return result


def is_distributed(x: Any) -> bool:
    # Asking with isinstance would import DTensor, which takes longer than all of this package.
    return type(x) not in PLAIN_TYPES and isinstance(x, Tensor) and hasattr(x, "device_mesh")


def prepare(op: Operation, call: Call) -> Call:
    """Turns foreign arrays into tensors and NumPy's numbers into Python's, and applies autocast."""
    tensors = tuple(dlpack.as_tensor(name, x) for (name, _), x in zip(op.tensors, call.tensors, strict=True))
    if call.out is None:  # as in PyTorch, out= turns autocast off
        tensors = _autocast(op, tensors, call.out_dtype)
    flags, scalars = [as_python(x) for x in call.flags], [as_scalar(as_python(x)) for x in call.scalars]
    return op.call(tensors, flags, scalars, dlpack.as_tensor("out", call.out), call.out_dtype, call.kernel)


def _autocast(op: Operation, tensors: tuple[Any, ...], out_dtype: Any) -> tuple[Any, ...]:
    first = tensors[0]
    if not (op.autocasts and isinstance(first, Tensor)):
        return tensors
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else None
    if device is None or not torch.is_autocast_enabled(device):
        return tensors
    dtype, cast = torch.get_autocast_dtype(device), list(tensors)
    for index, x in enumerate(tensors):
        if isinstance(x, Tensor) and (own := x.dtype) is not dtype and own.is_floating_point:
            is_wide_addend = index >= op.operands and own is out_dtype
            if own is not torch.float64 and not is_wide_addend:
                cast[index] = x.to(torch.float32 if op.tensors[index][0] in op.stay_wide else dtype)
    return tuple(cast)


def as_python(x: Any) -> Any:
    if x is None or isinstance(x, (int, float, complex)):
        return x
    if not isinstance(x, numbers.Complex):  # NumPy's bool is no number
        return bool(x) if type(x).__module__ == "numpy" and type(x).__name__.startswith("bool") else x
    return (
        int(x) if isinstance(x, numbers.Integral) else float(x) if isinstance(x, numbers.Real) else complex(x)
    )


def bind(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[KernelOperation, Call]:
    """The operation and the prepared call that `function(*args, **kwargs)` would make."""
    # A public function lies beside its operation, and has its name.
    op = OPERATIONS.get(getattr(function, "__name__", ""))
    if not (
        isinstance(op, KernelOperation)
        and inspect.isfunction(function)
        and function.__module__ == op.__module__
    ):
        names = [
            name for name, op in OPERATIONS.items() if isinstance(op, KernelOperation) and name[0] != "_"
        ]
        raise TypeError(f"op is {function!r}; expected one of trimat_cutlass's functions {names}")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    if op.results > 1 and bound.arguments.get("out") is not None:
        raise ValueError(
            f"out is given; expected none, since {function.__name__} only copies its result there"
        )
    op, call = op.bind(bound.arguments)
    return op, prepare(op, call)
