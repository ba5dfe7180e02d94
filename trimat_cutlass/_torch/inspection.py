"""`explain` and `verify`."""

import re
from collections.abc import Callable
from typing import Any

from torch.autograd.graph import increment_version

from .._jit.spec import Card
from . import call_cache
from .autograd import refuse_gradients
from .entry import bind, is_distributed
from .explanation import Explanation, explain_call
from .operation import Call, KernelOperation
from .verification import Verification, compare


def explain(op: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Explanation:
    """Which kernel `op(*args, **kwargs)` would run, and why. It runs nothing.

    Args:
        op, args, kwargs: one of the operations, such as `trmm`, and its arguments.
        arch: plan for a typical card of this architecture. That needs no GPU, and takes meta tensors.
    Returns: an `Explanation`.
    Raises: what the call would; `TypeError` for another `op` or a DTensor; `ValueError` for a bad `arch`.
    Example:
        >>> "cutlass_sm80" in tc.explain(tc.trmm, torch.eye(64), torch.eye(64), arch="sm_90").candidates
        True
    """
    return explain_call(*_bind_local(op, args, kwargs), None if arch is None else _typical_card(arch))


def verify(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Runs `op(*args, **kwargs)` and its float64 reference, and compares every element. It synchronises.

    Args:
        op, args, kwargs: one of the operations, such as `trmm`, and its arguments. `out` is written.
    Returns: a `Verification`, which is true if every element is within its error bound.
    Raises: what the call would; `TypeError` for another `op` or a DTensor; `RuntimeError` in a graph capture.
    Example:
        >>> tc.verify(tc.trmm, torch.randn(8, 8), torch.randn(8, 2)).passed
        True
    """
    operation, call = _bind_local(op, args, kwargs)
    if call.out is not None:
        refuse_gradients(operation, (*call.tensors, call.out))
    result, report = compare(operation, call, lambda: call_cache.run(operation, call))
    if call.out is not None:
        increment_version(result)
    return report


def _bind_local(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[KernelOperation, Call]:
    operation, call = bind(op, args, kwargs)
    if any(is_distributed(x) for x in (*call.tensors, call.out)):
        raise TypeError("an argument is a DTensor; expected local tensors, such as its to_local()")
    return operation, call


def _typical_card(arch: str) -> Card:
    if not isinstance(arch, str):
        raise TypeError(f"arch has type {type(arch).__name__}; expected a name such as 'sm_90'")
    match = re.fullmatch(r"sm_(\d{2,3})a?", arch)
    if not match:
        raise ValueError(f"arch is {arch!r}; expected a name such as 'sm_90'")
    return Card.typical(int(match[1]))
