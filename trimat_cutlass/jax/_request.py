"""A call of one of the library's operations, in plain values. It is checked and planned on meta tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._jit.spec import Card, Plan
from .._torch.call_cache import check_fully
from .._torch.operation import Call, KernelOperation, Output
from .._torch.registration import OPERATIONS
from ._failed_factor import with_nan_for_failures

JAX = "jax"  # the kernel that `torch` is for PyTorch


class Operand(NamedTuple):
    """A contiguous row-major array, or its transpose. `shape` is that of the array."""

    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False

    def tensor(self) -> torch.Tensor:
        x = torch.empty(self.shape, dtype=getattr(torch, self.dtype), device="meta")
        return x.mT if self.transposed else x


class Planned(NamedTuple):
    """The buffers of a call are its operands, then its results, then the workspace."""

    plan: Plan | None  # None if the kernel is made of PyTorch's calls
    results: list[Output]
    pointers: list[tuple[int, int] | None]  # for each of the plan's: a buffer, and the bytes into it
    scalars: tuple[float, ...]


class Request(NamedTuple):
    """A compiled function carries its text, so that any process can plan the call again at any time."""

    operation: str
    operands: Mapping[str, Operand]  # in the order of the buffers
    options: Mapping[str, Any]  # the flags, the scalars, and the name of `out_dtype`
    kernel: str | None = None
    most_step_bytes: float = math.inf
    workspace_bytes: int = 0  # that XLA provides

    def text(self) -> str:
        return json.dumps(self, default=lambda number: {"real": number.real, "imag": number.imag})

    @classmethod
    def of_text(cls, text: bytes) -> Request:
        operation, operands, options, *rest = json.loads(text)
        operands = {name: Operand(tuple(shape), *others) for name, (shape, *others) in operands.items()}
        options = {name: complex(**x) if isinstance(x, dict) else x for name, x in options.items()}
        return cls(operation, operands, options, *rest)

    @property
    def op(self) -> KernelOperation:
        return operation_named(self.operation)

    def call(self) -> Call:
        arguments = dict.fromkeys(dict(self.op.tensors)) | dict(self.options)
        arguments |= {name: x.tensor() for name, x in self.operands.items()}
        arguments["kernel"] = None if self.kernel == JAX else self.kernel
        if name := arguments.get("out_dtype"):
            arguments["out_dtype"] = getattr(torch, name, name)
        return self.op.named_call(arguments)

    def check(self) -> tuple[int, ...]:
        """Raises unless the call is valid, and returns the result's shape."""
        for name, x in self.operands.items():
            if not isinstance(getattr(torch, x.dtype, None), torch.dtype):
                raise TypeError(f"{name} has dtype {x.dtype}; expected a floating-point one")
        with _in_jax_terms():
            if self.kernel == "torch":
                self.op.family().check_name(self.kernel)
            return check_fully(self.op, self.call())

    def planned(self, card: Card) -> Planned:
        op, call = self.op, self.call()
        outputs = [x._replace(column_major=False) for x in op.outputs(call, self.check())]
        results = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in outputs]
        problem, views, scalars = op.lower(call, *results)
        if getattr(problem, "tf32", False):  # which PyTorch's setting has allowed, for PyTorch
            problem = dataclasses.replace(problem, tf32=False)
        room = min(op.step_bytes(call, results[0]), self.most_step_bytes)
        with _in_jax_terms():
            choice = op.family().choose(problem, card, self.kernel, room)
        plan = choice.plan
        if op.name == "cholesky_ex":
            plan = with_nan_for_failures(plan, card, results[0], call.flags.upper)
        names = list(self.operands)
        buffers = [names.index(name) if name in names else 0 for name, _ in op.tensors]
        buffers += range(len(names), len(names) + len(results))
        pointers = [None if view is None else (buffers[view[0]], view[1].data_ptr()) for view in views]
        return Planned(None if choice.in_torch else plan, outputs, pointers, scalars(*call.scalars))


def operation_named(name: str) -> KernelOperation:
    op = OPERATIONS[name]
    assert isinstance(op, KernelOperation)
    return op


@contextlib.contextmanager
def _in_jax_terms() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        message = str(error).replace("torch.", "").replace("cholesky_ex", "cholesky")
        for theirs, ours in (("'torch']", "'jax']"), ('"torch" for plain PyTorch', '"jax" for plain JAX')):
            message = message.replace(theirs, ours)
        error.args = (message,)
        raise
