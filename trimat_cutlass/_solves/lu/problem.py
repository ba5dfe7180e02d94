"""The one form in which kernels see every call that makes or uses an LU factorization."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._jit.spec import Repeat
from ..._plan.kernel import dtype_traits
from ..._plan.matrix import Matrix, batch_halves, fit_batch
from ..._plan.raw_layout import RawTensor

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Kind(enum.Enum):
    FACTORS = enum.auto()  # a = P @ L @ U
    SOLUTION = enum.auto()  # a @ x = b. Without `a`, its factors are given.
    INVERSE = enum.auto()  # a @ x = I
    DETERMINANT = enum.auto()  # sign * exp(x) = det(a)
    PERMUTATION = enum.auto()  # P @ x = b


class Form(NamedTuple):
    """A call in views of its own tensors, as matrices, by their slots. Their batches broadcast."""

    kind: Kind
    tensors: Mapping[str, Tensor]
    left: bool = True
    adjoint: bool = False


class RawCall(NamedTuple):
    """The call that an `LUProblem` was made from, for the reference kernel."""

    own: Mapping[str, RawTensor]
    expanded: Mapping[str, RawTensor]  # to the batch of the call
    left: bool
    adjoint: bool


class Elimination(NamedTuple):
    """a = P @ L @ U, by partial pivoting, in one dtype. No size is 0."""

    a: Matrix  # m x n, with any strides. It may be conjugated.
    lu: Matrix  # column-major, with any column stride. It may be `a`.
    pivots: Matrix  # int32, 1 x min(m, n), contiguous, counted from 1
    info: Matrix  # int32, 1 x 1
    batch: tuple[int, ...]


class Systems(NamedTuple):
    """a @ x = b, or a.mT @ x = b, given the factors of a. `b` is None for the identity, and is not `x`.

    `lu` and `b` may be conjugated.
    """

    lu: Matrix
    pivots: Matrix
    b: Matrix | None
    x: Matrix
    batch: tuple[int, ...]
    transposed: bool


@dataclass
class LUProblem:
    """The matrix is on the left. `lu`, `pivots` and `info` broadcast where `b` has the larger batch."""

    POINTERS: ClassVar[tuple[str, ...]] = ("a", "lu", "pivots", "info", "b", "x", "sign")
    SCALARS: ClassVar[tuple[str, ...]] = ()

    kind: Kind
    dtype: torch.dtype
    matrices: Mapping[str, Matrix]  # by slot
    batch: tuple[int, ...]
    transposed: bool  # whether the system's matrix is a.mT, or P.mT
    repeats: tuple[Repeat, ...]
    raw: RawCall = field(repr=False)

    @property
    def traits(self) -> frozenset[str]:
        return dtype_traits(self.dtype)

    @property
    def elimination(self) -> Elimination | None:
        """Its factorization, if it has one. What is no result of the call gets its slot from the plan."""
        found = self.matrices
        if "a" not in found or not found["a"].rows:
            return None
        lu = _by_columns(found["x"]) if self.kind is Kind.INVERSE else found["lu"]
        blank = Matrix("", torch.int32, 1, 1, 0, 1, lu.batch_strides, aligned=True)
        pivots, info = found.get("pivots", blank._replace(cols=lu.cols)), found.get("info", blank)
        return Elimination(found["a"], lu, pivots, info, lu.own_sizes(self.batch))


def halves_of_batch(p: LUProblem) -> list[LUProblem]:
    """Along a dimension in which no factorization is shared, or none."""
    sizes = step.batch if (step := p.elimination) else p.batch
    if max(sizes) == 1:
        return []
    return [
        replace(p, matrices={slot: half(x) for slot, x in p.matrices.items()}, batch=batch)
        for batch, half in batch_halves(p.batch, sizes.index(max(sizes)))
    ]


def _by_columns(square: Matrix) -> Matrix:
    """The memory of a matrix with contiguous rows or columns, as a column-major one."""
    return square if square.transposed.row_major else square.transposed


def describe(form: Form) -> LUProblem:
    """The canonical form of a checked call. It reads only sizes, strides, dtypes and alignment."""
    tensors = form.tensors
    result = tensors["lu" if form.kind is Kind.FACTORS else "x"]
    batch = result.shape[:-2]
    expanded = {slot: x.expand(*batch, -1, -1) for slot, x in tensors.items()}
    own, whole = ({slot: RawTensor.of(slot, x) for slot, x in each.items()} for each in (tensors, expanded))
    matrices = [Matrix.of(slot, x) for slot, x in expanded.items()]
    if not form.left:
        matrices = [x.transposed if x.slot in ("b", "x") else x for x in matrices]
    if form.adjoint:  # the conjugates of a matrix's factors are the factors of its conjugate
        matrices = [x.conjugated if x.slot == "lu" else x for x in matrices]
    fitted, matrices, repeats = fit_batch(batch, matrices)
    found, raw = {x.slot: x for x in matrices}, RawCall(own, whole, form.left, form.adjoint)
    dtype = tensors.get("lu", result).dtype
    return LUProblem(form.kind, dtype, found, fitted, form.adjoint == form.left, repeats, raw)
