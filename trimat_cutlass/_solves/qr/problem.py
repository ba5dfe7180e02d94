"""The one form in which kernels see every call of the QR family, and the steps that they are made of.

Below, `a` is M x N and K is the lesser of the two.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._jit.spec import Repeat
from ..._plan.kernel import dtype_traits
from ..._plan.matrix import Matrix, fit_batch, merge_batch
from ..._plan.raw_layout import RawTensor
from ..._products.problem import fold_batch_into_columns


class Kind(enum.Enum):
    """Each value is a trait."""

    # x, M x N, gets R and below it the reflectors. tau is K x 1. x may be a.
    GEQRF = "a factorization into reflectors"
    # q, M x N, gets the first columns of the product of the reflectors in a. tau, an input, has 0 to N rows.
    HOUSEHOLDER_PRODUCT = "a product of reflectors"
    # x gets R with its zeros, and has K rows or M. q has as many columns, or is None.
    QR = "a factorization into Q and R"
    # x, N x R, solves a @ x = b. info, 1 x R, is 1 where the rank is deficient.
    # If there are residuals, 1 x R, they get the squared norms of the columns of b - a @ x.
    LSTSQ = "least squares"


RESIDUALS = "residuals"  # a trait


class Form(NamedTuple):
    """A call in views of its own tensors, as matrices."""

    kind: Kind
    a: Tensor
    b: Tensor | None = None
    x: Tensor | None = None
    q: Tensor | None = None
    tau: Tensor | None = None
    info: Tensor | None = None
    residuals: Tensor | None = None


@dataclass
class QrProblem:
    """Results have contiguous columns, at any distance. Inputs have any strides, and may broadcast."""

    POINTERS: ClassVar[tuple[str, ...]] = Form._fields[1:]
    SCALARS: ClassVar[tuple[str, ...]] = ()

    kind: Kind
    a: Matrix
    b: Matrix | None
    x: Matrix | None
    q: Matrix | None
    tau: Matrix | None
    info: Matrix | None
    residuals: Matrix | None
    batch: tuple[int, ...]
    repeats: tuple[Repeat, ...]
    raw: dict[str, RawTensor] = field(repr=False)  # the call as it was made, for the reference kernel

    @property
    def traits(self) -> frozenset[str]:
        return dtype_traits(self.a.dtype) | {self.kind.value, *[RESIDUALS] * bool(self.residuals)}

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)


def least_singular_value(dtype: torch.dtype) -> float:
    """A matrix with columns of norm 1 has full rank if all of its singular values are greater.

    A factorization's rounding errors leave several epsilons in place of an exact zero.
    """
    return 16 * torch.finfo(dtype).eps


def describe(form: Form) -> QrProblem:
    """The canonical form of a checked call. It reads only sizes, strides, dtypes and alignment."""
    given = {slot: x for slot, x in zip(QrProblem.POINTERS, form[1:], strict=True) if x is not None}
    batch = given["x" if "x" in given else "q"].shape[:-2]
    tensors = {slot: x.expand(*batch, -1, -1) for slot, x in given.items()}
    sizes, matrices = merge_batch(batch, [Matrix.of(slot, x) for slot, x in tensors.items()])
    if form.kind is Kind.LSTSQ:
        sizes, matrices = fold_batch_into_columns(sizes, matrices)
    fitted, matrices, repeats = fit_batch(sizes, matrices)
    found = {x.slot: x for x in matrices}
    b, x, q, tau, info, residuals = map(found.get, QrProblem.POINTERS[1:])
    raw = {slot: RawTensor.of(slot, x) for slot, x in tensors.items()}
    return QrProblem(form.kind, found["a"], b, x, q, tau, info, residuals, fitted, repeats, raw)
