"""Makes an operation the PyTorch op `trimat_cutlass::NAME`, and with one result also `NAME_out`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import compat
from .autograd import differentiable, recorder, without_gradients
from .batching import batched
from .call_cache import run
from .checks import check, check_kernel_name
from .compile_cache import add_version_to_keys
from .operation import Call, KernelOperation, Operation
from .verification import run_verified, verification_is_on

Registered = TypeVar("Registered", bound=Operation)

OPERATIONS: dict[str, Operation] = {}

LIBRARY = torch.library.Library("trimat_cutlass", "DEF")


def register(op: Registered) -> Registered:
    returns = ", ".join(["Tensor"] * op.results)
    op.functional = _define(op, op.name, f"({op.schema}) -> ({returns})", op.unpack)
    op.record = recorder(op)
    LIBRARY.impl(op.functional, differentiable(op), "Autograd", with_keyset=True)
    if op.results == 1:
        schema = f"(Tensor(a!) out, {op.schema}) -> ()"
        op.mutating = _define(op, f"{op.name}_out", schema, lambda args: op.unpack(args[1:], args[0]))
        LIBRARY.impl(op.mutating, without_gradients(op), "Autograd", with_keyset=True)
        LIBRARY.impl(op.mutating, functools.partial(_bump_version, op), "ADInplaceOrView", with_keyset=True)
    OPERATIONS[op.name] = op
    return op


def _define(op: Operation, name: str, schema: str, unpack: Callable[[tuple[Any, ...]], Call]) -> Any:
    def real(*args: Any) -> Any:
        call = unpack(args)
        if verification_is_on() and isinstance(op, KernelOperation):
            result = run_verified(op, call)
        else:
            result = run(op, call)
        return result if call.out is None else None

    def fake(*args: Any) -> Any:
        add_version_to_keys()
        call = unpack(args)
        outputs = op.outputs(call, check(op, call))
        check_kernel_name(op, call)
        if call.out is not None:
            return None
        results = tuple(call.tensors[0].new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in outputs)
        return results[0] if op.results == 1 else results

    def vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        return batched(op, unpack(args), unpack(dims), info.batch_size)

    # Inductor may then hand over any strides, and need not copy.
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    overload = getattr(torch.ops.trimat_cutlass, name).default
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, compat.hidden_from_dynamo(compat.with_lazy_views(real)), key)
    for key in ("Conjugate", "Negative"):  # plans deal with lazy views
        LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    torch.library.register_vmap(overload, vmap, lib=LIBRARY)
    return overload


def _bump_version(op: Operation, keys: Any, out: Tensor, *args: Any) -> None:
    compat.below_views(op.mutating, keys, out, *args)
    torch.autograd.graph.increment_version(out)
