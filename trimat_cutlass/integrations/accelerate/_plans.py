"""Runs an operation from inside one of PyTorch's kernels, with results laid out as PyTorch's are."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._jit.pool import LIKELY_NEXT
from ..._torch import call_cache
from ..._torch.call_cache import SWITCH_RUNNERS, Runner, signature
from ..._torch.compat import has_names, raise_unless_factored
from ..._torch.entry import PLAIN_TYPES
from ..._torch.operation import Call, KernelOperation, Shape
from ..._torch.overlap import overlaps_itself
from ..._torch.verification import run_verified, verification_is_on
from . import _report as why
from ._prefetch import Followers, likely_programs

MOST_WORKSPACE_BYTES = 240 * 2**20  # with the allocator's rounding, within 256 MB
STEP_BYTES = 192 * 2**20


class Rules(NamedTuple):
    """They are applied once to all calls with the same layouts."""

    refusal: Callable[[Call], str | None]
    strides: Callable[[Shape], Sequence[int]]  # of PyTorch's result
    followers: Followers
    pytorchs_bytes: Callable[[Call], int] = lambda call: 0  # of its own workspace, which we may have too


def serve(
    op: KernelOperation,
    rules: Rules,
    tensors: tuple[Any, ...],
    flags: tuple[Any, ...],
    scalars: tuple[Any, ...],
    out: Tensor | None,
) -> Any:
    """The results, or a string that says why there are none."""
    for x in (*tensors, out):
        if x is not None and (type(x) not in PLAIN_TYPES or has_names(x)):
            return why.SPECIAL_TENSOR
    if out is not None and not out.numel():
        if (out.dtype, out.device) != (tensors[0].dtype, tensors[0].device):
            return why.OUT
        call = op.call(tensors, flags, scalars)
        if isinstance(reason := _runner(op, rules, call, signature(op, *call)[0]), str):
            return reason
        shape = op.shape(call)
        out.resize_(shape).as_strided_(shape, rules.strides(shape))
    key, addresses = signature(op, tensors, flags, scalars, out, None, None)
    runner = SWITCH_RUNNERS.get(key) or _runner(op, rules, op.call(tensors, flags, scalars, out), key)
    if isinstance(runner, str):
        return runner
    if verification_is_on():
        run = functools.partial(runner, tensors, addresses, scalars, out)
        return run_verified(op, op.call(tensors, flags, scalars, out), run)
    try:
        return runner(tensors, addresses, scalars, out)
    except torch.OutOfMemoryError:  # All is allocated before the first launch, so nothing has been written.
        return why.MEMORY


def serve_into(
    op: KernelOperation,
    rules: Rules,
    a: Tensor,
    flags: tuple[Any, ...],
    out: Tensor,
    others: Sequence[tuple[Tensor, Sequence[int]]],
    dtype: torch.dtype = torch.int32,
) -> Any:
    """`serve` for a factorization. Its later results, of this `dtype`, go to `others`, with their shapes."""
    for x, shape in others:
        fits = not x.numel() or (x.shape == shape and not overlaps_itself(x))
        if not fits or (x.dtype, x.device) != (dtype, a.device):
            return why.OUT
    if sum(math.prod(shape) * x.itemsize for x, shape in others) > STEP_BYTES:  # they are made in temporaries
        return why.MEMORY
    results = serve(op, rules, (a,), flags, (), out)
    if isinstance(results, str):
        return results
    for (x, shape), found in zip(others, results[1:], strict=True):
        (x if x.numel() else x.resize_(shape).as_strided_(shape, found.stride())).copy_(found)
    return out, *(x for x, _ in others)


def checked(results: Any, name: str) -> Any:
    """Raises as PyTorch's `name` does for a matrix that has failed. The last result is `info`."""
    if not isinstance(results, str):
        raise_unless_factored(results[-1].contiguous(), name, is_matrix=not results[-1].dim())
    return results


def _runner(op: KernelOperation, rules: Rules, call: Call, key: Hashable) -> Runner | str:
    return SWITCH_RUNNERS.get(key) or call_cache.remember(SWITCH_RUNNERS, key, _plan(op, rules, call))


def _plan(op: KernelOperation, rules: Rules, call: Call) -> Runner | str:
    given = [x for x in (*call.tensors, call.out) if x is not None]
    if any(x.is_neg() for x in given) or (call.out is not None and call.out.is_conj()):
        return why.SPECIAL_TENSOR
    if reason := rules.refusal(call):
        return reason
    try:
        shape = call_cache.check_fully(op, call._replace(out=None))
    except (TypeError, ValueError):
        return why.ARGUMENTS
    dtype = call.tensors[0].dtype
    if 0 in shape or not all(x.numel() for x in call.tensors if x is not None):
        return why.SMALL
    if call.out is not None and (call.out.shape != shape or call.out.dtype != dtype):
        return why.OUT
    try:
        call_cache.check_fully(op, call)
    except (TypeError, ValueError):
        return why.ARGUMENTS
    if call.out is not None and not op.takes_out(call):  # PyTorch has such a temporary too
        runner = _plan(op, rules, call._replace(out=None))
        return runner if isinstance(runner, str) else functools.partial(_copying, runner)
    results = call_cache.blank_results(op, call, shape)
    if call.out is None:
        results[0] = torch.empty_strided(shape, rules.strides(shape), dtype=dtype, device="meta")
    token = LIKELY_NEXT.set(
        functools.partial(likely_programs, rules.followers, op, call, results[0], STEP_BYTES)
    )
    try:
        room = MOST_WORKSPACE_BYTES + rules.pytorchs_bytes(call)
        return call_cache.make_runner(op, call, shape, None, results, room, STEP_BYTES)
    except MemoryError:
        return why.MEMORY
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        # The program never asked for this kernel, so a broken compiler or cache must not end it.
        warnings.warn(f"trimat_cutlass leaves {op.name} to PyTorch: {error}", RuntimeWarning, stacklevel=1)
        return f"no kernel could be loaded: {str(error).partition(chr(10))[0]}"
    finally:
        LIKELY_NEXT.reset(token)


def _copying(
    runner: Runner, tensors: tuple[Any, ...], addresses: list[int], scalars: tuple[Any, ...], out: Any
) -> Any:
    results = runner(tensors, addresses, scalars, None)
    return (out.copy_(results[0]), *results[1:]) if isinstance(results, tuple) else out.copy_(results)


def by_rows(shape: Shape) -> Sequence[int]:
    return torch.empty(shape, device="meta").stride()


def by_columns(shape: Shape) -> Sequence[int]:
    *batch, row, column = by_rows((*shape[:-2], shape[-1], shape[-2]))
    return (*batch, column, row)
