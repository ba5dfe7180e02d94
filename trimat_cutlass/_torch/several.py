"""`out=` of an operation with several results, whose registered op has none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import dlpack
from .autograd import refuse_gradients
from .call_cache import run
from .checks import check
from .compat import increment_versions, is_watched
from .entry import PLAIN_TYPES, apply, is_distributed, prepare
from .operation import Call, KernelOperation, Output
from .overlap import check_writable
from .verification import run_verified, verification_is_on


def apply_into(
    op: KernelOperation, call: Call, names: Sequence[str], raise_for: Callable[..., None] | None = None
) -> tuple[Tensor, ...]:
    """All results of a call, of which the first ones, with these `names`, go into `call.out`.

    That is a tensor for one name, and a tuple for more. `raise_for` sees the results before any is written.
    """
    given = as_outs(call.out, names)
    call = prepare(op, call._replace(out=given[0]))
    outputs = op.outputs(call, check(op, call))
    targets = [call.out]
    for index in range(1, len(given)):
        targets.append(_checked(f"out[{index}]", given[index], outputs[index], call.out.device))
    refuse_gradients(op, (*call.tensors, *targets))
    if not torch.compiler.is_compiling():  # where strides may be symbolic
        for index, target in enumerate(targets):
            check_writable(f"out[{index}]" if index else "out", target)

    if raise_for is None and _is_unobserved(call):
        increment_versions((call.out,))
        results = (run_verified if verification_is_on() else run)(op, call)
    else:
        is_sharded = is_distributed(call.out) and is_distributed(call.tensors[0])
        results = (is_sharded and op.across_ranks and op.across_ranks(op, call)) or apply(
            op, call.tensors, tuple(call.flags), tuple(call.scalars), None, call.dtype, call.kernel
        )
    if raise_for is not None:
        raise_for(*results)
    for target, result, array in zip(targets, results, given, strict=False):
        if result is not target:
            target.copy_(result)
        if dlpack.is_foreign(array):
            dlpack.release(array, target.device)
    return (*targets, *results[len(targets) :])


def as_outs(out: Any, names: Sequence[str]) -> Sequence[Any]:
    if len(names) == 1:
        return (out,)
    if not isinstance(out, (tuple, list)) or len(out) != len(names) or any(x is None for x in out):
        group = "a pair of" if len(names) == 2 else f"a tuple of {len(names)}"
        raise TypeError(f"out has type {type(out).__name__}; expected {group} tensors ({', '.join(names)})")
    return out


def _checked(name: str, out: Any, output: Output, device: torch.device) -> Tensor:
    target = dlpack.as_tensor("out", out)
    if not isinstance(target, Tensor) or target.dtype != output.dtype:
        wanted = str(output.dtype).removeprefix("torch.")
        raise TypeError(
            f"{name} is {getattr(target, 'dtype', type(target).__name__)}; "
            f"expected {'an' if wanted.startswith('i') else 'a'} {wanted} tensor"
        )
    if target.layout != torch.strided:
        raise TypeError(f"{name} is a {target.layout} tensor; expected a dense one")
    if tuple(target.shape) != output.shape or target.device != device:
        raise ValueError(
            f"{name} has shape {tuple(target.shape)} on {target.device}; expected {output.shape} on {device}"
        )
    return target


def _is_unobserved(call: Call) -> bool:
    """Whether the kernel may write the first result where it belongs, behind the dispatcher's back."""
    if torch.compiler.is_compiling() or is_watched() or call.out.is_meta:
        return False
    return all(x is None or type(x) in PLAIN_TYPES for x in (*call.tensors, call.out))
