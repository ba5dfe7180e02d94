"""Applies pivots to the rows of matrices, for the derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.checks import broadcast
from ..._torch.entry import apply
from ..._torch.operation import Axes, Call, Expectation, Output, Shape
from ..._torch.registration import register
from ..base import Gradients, in_double
from .base import LUOperation
from .pivots import exchanged
from .problem import Form, Kind


def _exchange_rows(x: Tensor, pivots: Tensor, undo: bool = False, kernel: str | None = None) -> Tensor:
    """`P.mT @ x`, or `P @ x` with `undo=True`. There is at least one pivot, unless `x` is empty."""
    return apply(_EXCHANGE, (x, pivots), (undo,), (), None, None, kernel)


class _Exchange(LUOperation):
    name = "_exchange_rows"
    schema = "Tensor x, Tensor pivots, bool undo, str? kernel"
    slots = ("b", "pivots", "x")
    core_ranks = (2, 1, 2)
    saves_result = False

    def shape(self, call: Call) -> Shape:
        x, pivots = call.tensors
        return (*broadcast("x", x.shape[:-2], "pivots", pivots.shape[:-1]), *x.shape[-2:])

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return [Output(shape, call.dtype, column_major=True)]

    def axes(self, call: Call) -> Sequence[Axes]:
        return (None, "n"), (None,), (None, "n")

    def form(self, call: Call, *results: Tensor) -> Form:
        return Form(Kind.PERMUTATION, self.by_slot(*call.tensors, *results), adjoint=call.flags.undo)

    def compute(self, call: Call, *results: Tensor) -> None:
        results[0].copy_(exchanged(call.tensors[0], call.tensors[1], call.flags.undo))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        exact = exchanged(in_double(call.tensors[0]), call.tensors[1], call.flags.undo)
        return [Expectation(exact, torch.zeros_like(exact.real))]

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return False, True

    def gradients(self, call: Call, result: None, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        return _exchange_rows(grad, call.tensors[1], not call.flags.undo), None

    def tangent(self, call: Call, tangents: Sequence[Any]) -> Tensor:
        return _exchange_rows(tangents[0], call.tensors[1], call.flags.undo)


_EXCHANGE = register(_Exchange())
