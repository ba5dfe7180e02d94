"""`qr`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.checks import check_rank, lesser
from ..._torch.docstrings import documented
from ..._torch.entry import apply
from ..._torch.operation import Call, Expectation, KernelOperation, Output, Shape
from ..._torch.registration import register
from ..._torch.several import apply_into, as_outs
from ..base import Gradients
from . import bounds
from .base import QrOperation
from .derivatives import qr_gradient, qr_tangents
from .problem import Kind

_MODES = ("reduced", "complete", "r")


class _Factors(NamedTuple):
    Q: Tensor
    R: Tensor


@documented
def qr(
    a: Tensor, mode: str = "reduced", *, out: tuple[Tensor, Tensor] | None = None, kernel: str | None = None
) -> _Factors:
    """Factors `a = Q @ R`, with orthonormal columns in `Q` and an upper triangular `R`, at any rank.

    Args:
        a: `(..., M, N)`, float32 or float64.
        mode: "reduced" for `K = min(M, N)`, "complete" for `K = M`, or "r" for the reduced `R` alone.
        out: a pair `(Q, R)` to fill. With `mode="r"`, its `Q` is left as it is.
    Returns: `(Q, R)`, column-major `(..., M, K)` and `(..., K, N)`, with LAPACK's signs. With `mode="r"`,
        `Q` is empty.
    Example:
        >>> tc.qr(torch.tensor([[3.0], [4.0]])).R
        tensor([[-5.]])
    """
    if _checked_mode(mode) == "r":
        unused, target = (None, None) if out is None else as_outs(out, _Factors._fields)
        r = apply(_TRIANGLE, (a,), (), (), target, None, kernel)
        return _Factors(r.new_empty(0) if unused is None else unused, r)
    flags = (mode == "complete",)
    if out is None:
        return _Factors(*apply(_QR, (a,), flags, (), None, None, kernel))
    return _Factors(*apply_into(_QR, _QR.call((a,), flags, (), out, None, kernel), _Factors._fields))


def _checked_mode(mode: Any) -> str:
    if not isinstance(mode, str):
        raise TypeError(f"mode has type {type(mode).__name__}; expected one of {_MODES}")
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {_MODES}")
    return mode


def _refuse_extra_columns(q: Tensor, r: Tensor) -> None:
    if q.shape[-1] > r.shape[-1]:
        raise RuntimeError(
            "qr(): with mode='complete' the last columns of a tall matrix's Q are arbitrary, and have no "
            "derivative. Use mode='reduced'."
        )


class _Qr(QrOperation):
    name = "qr"
    schema = "Tensor a, bool complete, str? kernel"
    kind, slots = Kind.QR, ("a", "q", "x")
    results = 2
    operands = 1
    core_ranks = (2, 2, 2)

    def bind(self, arguments: dict[str, Any]) -> tuple[KernelOperation, Call]:
        mode = _checked_mode(arguments["mode"])
        op = _TRIANGLE if mode == "r" else self
        return op, op.named_call({**arguments, "complete": mode == "complete"})

    def shape(self, call: Call) -> Shape:
        check_rank("a", call.tensors[0], 2)
        *batch, m, n = call.tensors[0].shape
        return (*batch, m, m if call.flags.complete else lesser(m, n))

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        of_r = (*shape[:-2], shape[-1], call.tensors[0].shape[-1])
        return Output(shape, call.dtype, column_major=True), Output(of_r, call.dtype, column_major=True)

    def compute(self, call: Call, *results: Tensor) -> None:
        found = torch.linalg.qr(call.tensors[0], _MODES[call.flags.complete])
        for result, x in zip(results, found, strict=True):
            result.copy_(x)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_factors(call.tensors[0], self.shape(call)[-1])

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        _refuse_extra_columns(*result)
        return (qr_gradient(*result, *grad),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor, Tensor]:
        q, r = qr(call.tensors[0], _MODES[call.flags.complete])
        _refuse_extra_columns(q, r)
        return qr_tangents(q, r, tangents[0])


class _Triangle(QrOperation):
    """R alone. Its derivatives factor again, since they need Q."""

    name = "_qr_triangle"
    schema = "Tensor a, str? kernel"
    kind, slots = Kind.QR, ("a", "x")
    operands = 1
    core_ranks = (2, 2)
    saves_result = False

    def shape(self, call: Call) -> Shape:
        check_rank("a", call.tensors[0], 2)
        *batch, m, n = call.tensors[0].shape
        return (*batch, lesser(m, n), n)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return (Output(shape, call.dtype, column_major=True),)

    def compute(self, call: Call, *results: Tensor) -> None:
        results[0].copy_(torch.linalg.qr(call.tensors[0], "r").R)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_triangle(call.tensors[0])

    def gradients(self, call: Call, result: Any, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        return (qr_gradient(*qr(call.tensors[0]), None, grad),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Tensor:
        return qr_tangents(*qr(call.tensors[0]), tangents[0])[1]


_QR, _TRIANGLE = register(_Qr()), register(_Triangle())
