"""The checks that all operations share. torch.compile traces them, with sizes that may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .operation import Call, KernelOperation, Operation, Shape

HALF_TYPES = (torch.float16, torch.bfloat16)
_SIZE_LIMIT = 2**31


def check(op: Operation, call: Call) -> Shape:
    """Raises unless the call is valid, and returns the result's shape."""
    _check_tensors(op, call)
    _check_dtypes(op, call)
    _check_options(op, call)
    shape = op.shape(call)
    if call.out is not None and tuple(call.out.shape) != shape:
        raise ValueError(f"out has shape {tuple(call.out.shape)}; expected the result's, {shape}")
    return shape


def check_kernel_name(op: Operation, call: Call) -> None:
    """Apart from `check`, since it imports the kernels, which torch.compile cannot trace."""
    if call.kernel not in (None, "torch") and isinstance(op, KernelOperation):
        op.family().check_name(call.kernel)


def as_scalar(x: Any) -> Any:
    """PyTorch takes no int beyond 64 bits, such as a `fill` of -10**30."""
    return float(x) if type(x) is int and not -(2**63) <= x < 2**63 else x


def check_rank(name: str, tensor: Tensor, least: int) -> None:
    if tensor.dim() < least:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {least} or more dimensions")


def lesser(first: int, second: int) -> int:
    """Of two sizes, with no guard. PyTorch 2.11 cannot trace `torch.sym_min` of plain numbers."""
    is_plain = isinstance(first, int) and isinstance(second, int)
    return min(first, second) if is_plain else torch.sym_min(first, second)


def broadcast(first_name: str, first: Sequence[int], second_name: str, second: Sequence[int]) -> Shape:
    """The batch shape that two batch shapes broadcast to."""
    sizes = []
    for axis in range(-max(len(first), len(second)), 0):
        x = first[axis] if -axis <= len(first) else 1
        y = second[axis] if -axis <= len(second) else 1
        if x != 1 and y != 1 and x != y:
            raise ValueError(
                f"{second_name} has batch shape {tuple(second)}; expected one that broadcasts with "
                f"{tuple(first)}, the batch shape of {first_name}"
            )
        sizes.append(y if x == 1 else x)
    return tuple(sizes)


def _check_tensors(op: Operation, call: Call) -> None:
    device, traced = None, torch.compiler.is_dynamo_compiling()
    for (name, kind), x in zip((*op.tensors, ("out", "Tensor?")), (*call.tensors, call.out), strict=True):
        if x is None and kind == "Tensor?":
            continue
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} has type {type(x).__name__}; expected a torch.Tensor or a DLPack array")
        if x.is_nested or x.layout != torch.strided:
            found = "nested" if x.is_nested else x.layout
            raise TypeError(f"{name} is a {found} tensor; expected a dense one")
        if device is None:
            device = x.device
        elif x.device != device:
            raise ValueError(f"{name} is on {x.device}; expected {device}, like {op.tensors[0][0]}")
        # Asking this of a symbolic size would become a guard; the real call is checked again.
        for size in () if traced else x.shape:
            if isinstance(size, int) and size >= _SIZE_LIMIT:
                raise ValueError(f"{name} has shape {tuple(x.shape)}; expected every size below 2**31")
    first = call.tensors[0]
    if not (first.is_cuda or first.is_cpu or first.is_meta):
        raise ValueError(f"{op.tensors[0][0]} is on {device}; expected a CUDA or CPU tensor")


def _check_dtypes(op: Operation, call: Call) -> None:
    first, dtype = op.tensors[0][0], call.tensors[0].dtype
    if dtype not in op.dtypes:
        raise TypeError(f"{first} has dtype {dtype}; {op.name} expected one of {op.dtypes}")
    for index in range(1, op.operands):
        if call.tensors[index].dtype != dtype:
            name, found = op.tensors[index][0], call.tensors[index].dtype
            raise TypeError(f"{name} has dtype {found}; expected {dtype}, like {first}")
    allowed = (dtype, torch.float32) if dtype in HALF_TYPES else (dtype,)
    if call.out_dtype is not None:
        if not isinstance(call.out_dtype, torch.dtype) or call.out_dtype not in allowed:
            raise TypeError(f"out_dtype is {call.out_dtype!r}; expected one of {allowed} from {dtype} inputs")
        allowed = (call.out_dtype,)
    if call.out is not None and call.out.dtype not in allowed:
        raise TypeError(f"out has dtype {call.out.dtype}; expected one of {allowed}")


def _check_options(op: Operation, call: Call) -> None:
    for (name, kind), value in zip(op.flags + op.scalars, (*call.flags, *call.scalars), strict=True):
        if value is None and kind.endswith("?"):
            if name == "fill" and call.out is None:
                raise ValueError("fill=None leaves a triangle of out as it was, but out is None; pass out=")
        elif kind == "bool":
            _check_type(name, value, isinstance(value, bool), "a bool")
        elif kind.startswith("SymInt"):
            is_integer = isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)
            _check_type(name, value, is_integer, "an int")
            if not -(2**62) < value < 2**62:
                raise ValueError(f"{name} is {value}; expected a magnitude below 2**62")
        elif not (isinstance(value, complex) and call.tensors[0].is_complex()):
            is_real = isinstance(value, (int, float, torch.SymInt, torch.SymFloat))
            _check_type(name, value, is_real, "a Python number, real unless the tensors are complex")
    if call.kernel is not None:
        _check_type("kernel", call.kernel, isinstance(call.kernel, str), "a kernel's name or None")


def _check_type(name: str, value: Any, valid: bool, expected: str) -> None:
    if not valid:
        raise TypeError(f"{name} has type {type(value).__name__}; expected {expected}")
