"""`inv` and `inv_ex`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.docstrings import documented
from ..._torch.entry import apply
from ..._torch.operation import Call, Expectation, Output, Shape
from ..._torch.registration import OPERATIONS, register
from ..._torch.several import apply_into
from ..base import Gradients, check_square
from ..exact import product
from ..failure import raise_if_failed
from . import bounds
from .base import LUOperation, has_contiguous_columns
from .problem import Form, Kind


class _Inverse(NamedTuple):
    inverse: Tensor
    info: Tensor


@documented
def inv_ex(a: Tensor, *, out: tuple[Tensor, Tensor] | None = None, kernel: str | None = None) -> _Inverse:
    """`inv` without the synchronisation: it reports a singular matrix, and does not raise.

    Args:
        a: `(..., N, N)`, float32, float64, complex64 or complex128.
        out: a pair `(inverse, info)` to fill.
    Returns: `(inverse, info)`. `info` is as in `lu_factor_ex`. Where it is not 0, the inverse is undefined.
    Example:
        >>> tc.inv_ex(torch.ones(2, 2)).info
        tensor(2, dtype=torch.int32)
    """
    if out is None:
        return _Inverse(*apply(_INV, (a,), (), (), None, None, kernel))
    return _Inverse(*apply_into(_INV, _INV.call((a,), (), (), out, None, kernel), _Inverse._fields))


@documented
def inv(a: Tensor, *, out: Tensor | None = None, kernel: str | None = None) -> Tensor:
    """The inverse, by LU with partial pivoting. It synchronises.

    Args:
        a: `(..., N, N)`, float32, float64, complex64 or complex128.
        out: it may overlap `a`, and is untouched if this raises.
    Returns: column-major `(..., N, N)`.
    Raises:
        torch.linalg.LinAlgError: a pivot is zero. The message gives the matrix's batch index.
    Example:
        >>> tc.inv(torch.tensor([[1.0, 1.0], [2.0, 4.0]])).tolist()
        [[2.0, -0.5], [-1.0, 0.5]]
    """
    if out is not None:
        return apply_into(_INV, _INV.call((a,), (), (), out, None, kernel), ["inverse"], _raise_for)[0]
    inverse, info = apply(_INV, (a,), (), (), None, None, kernel)
    _raise_for(inverse, info)
    return inverse


def _raise_for(inverse: Tensor, info: Tensor) -> None:
    raise_if_failed(info, "inv")


class _Inv(LUOperation):
    name = "inv_ex"
    schema = "Tensor a, str? kernel"
    slots = ("a", "x", "info")
    results = 2
    core_ranks = (2, 2, 0)

    def shape(self, call: Call) -> Shape:
        check_square("a", call.tensors[0])
        return tuple(call.tensors[0].shape)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return Output(shape, call.dtype, column_major=True), Output(shape[:-2], torch.int32)

    def takes_out(self, call: Call) -> bool:
        """It holds the factors until the last launch."""
        return has_contiguous_columns(call.out) or has_contiguous_columns(call.out.mT)

    def form(self, call: Call, *results: Tensor) -> Form:
        return Form(Kind.INVERSE, self.by_slot(*call.tensors, *results))

    def compute(self, call: Call, *results: Tensor) -> None:
        """PyTorch's own may factor the transpose, whose zero pivot lies elsewhere."""
        lu, pivots, info = torch.linalg.lu_factor_ex(call.tensors[0])
        identity = torch.eye(lu.shape[-1], dtype=lu.dtype, device=lu.device).expand_as(lu)
        results[0].copy_(torch.linalg.lu_solve(lu, pivots, identity))
        results[1].copy_(info)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_inverse(call.tensors[0], lambda a: reference(call._replace(tensors=(a,)))[0])

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return (False,)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        x = result[0].mH
        return (product(x, product(grad[0], x), alpha=-1.0),)

    def tangent(self, call: Call, tangents: Sequence[Any]) -> tuple[Tensor, None]:
        x = inv_ex(call.tensors[0]).inverse
        return product(x, product(tangents[0], x), alpha=-1.0), None


_INV = OPERATIONS["inv"] = register(_Inv())
