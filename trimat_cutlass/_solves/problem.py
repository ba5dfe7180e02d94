"""The one form in which kernels see every solve, and the two steps that all of them are made of."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._jit.spec import Repeat, Value
from .._plan.kernel import dtype_traits
from .._plan.matrix import Matrix, fit_batch, merge_batch
from .._plan.raw_layout import RawTensor
from .._products.problem import fold_batch_into_columns


class Kind(enum.Enum):
    """Without `b`, the first two give an inverse."""

    TRIANGLE = enum.auto()  # tri(a) @ x = alpha * b
    FACTORED = enum.auto()  # tri(a) @ tri(a).mH @ x = b
    FACTORIZATION = enum.auto()  # x @ x.mH = a
    GRADIENT = enum.auto()  # tri(2 * x @ tri(a)) = tri(b), for a Hermitian x


class Form(NamedTuple):
    """A call in views of its own tensors, as matrices."""

    kind: Kind
    a: Tensor
    b: Tensor | None
    x: Tensor
    info: Tensor | None = None
    upper: bool = False
    left: bool = True
    unit: bool = False
    has_complex_alpha: bool = False


class RawSolve(NamedTuple):
    """The call that a `Solve` was made from, for the reference kernel."""

    a: RawTensor
    b: RawTensor | None
    x: RawTensor
    upper: bool
    left: bool


@dataclass
class Solve:
    """The triangle is on the left. Only that of Kind.TRIANGLE can be an upper one."""

    POINTERS: ClassVar[tuple[str, ...]] = ("a", "b", "x", "info")
    SCALARS: ClassVar[tuple[str, ...]] = ("alpha", "alpha_imag")

    kind: Kind
    a: Matrix
    b: Matrix | None
    x: Matrix
    info: Matrix | None
    batch: tuple[int, ...]
    upper: bool
    unit: bool
    repeats: tuple[Repeat, ...]
    raw: RawSolve = field(repr=False)
    alpha_imag: Value  # the call's, or a constant 0, which spares the updates a pass over b

    @property
    def traits(self) -> frozenset[str]:
        step = GRADIENT if self.kind is Kind.GRADIENT else FACTORIZATION if self.info else SUBSTITUTION
        return dtype_traits(self.a.dtype) | {step}

    @property
    def has_buffer(self) -> bool:
        """Whether its steps need a second matrix like x."""
        return self.kind is Kind.GRADIENT or (self.kind is Kind.FACTORED and not self.b)

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.a.dtype, torch.float32)


FACTORIZATION, SUBSTITUTION, GRADIENT = "a factorization", "a solve or an inverse", "a gradient"


class Substitution(NamedTuple):
    """tri(a) @ x = alpha * b in one dtype. `x` may be `b`, which is None for the identity."""

    a: Matrix
    b: Matrix | None
    x: Matrix
    batch: tuple[int, ...]
    upper: bool = False
    unit: bool = False
    alpha: Value = 1.0
    alpha_imag: Value = 0.0

    @property
    def systems(self) -> int:
        """The right-hand sides of all matrices. Each column of `b` makes one system."""
        return math.prod(self.batch) * self.x.cols


class Factorization(NamedTuple):
    """x @ x.mH = a, from its lower triangle, in one dtype. `x` may be `a`."""

    a: Matrix
    x: Matrix
    info: Matrix
    batch: tuple[int, ...]
    before: int = 0  # the order of the part that earlier steps have factored


def describe_solve(form: Form) -> Solve:
    """The canonical form of a checked call. It reads only sizes, strides, dtypes and alignment."""
    kind, upper, batch = form.kind, form.upper, form.x.shape[:-2]
    tensors = {
        slot: x.expand(*batch, -1, -1)
        for slot, x in zip(Solve.POINTERS, form[1:5], strict=True)
        if x is not None
    }
    layouts = {slot: RawTensor.of(slot, x) for slot, x in tensors.items()}
    raw = RawSolve(layouts["a"], layouts.get("b"), layouts["x"], upper, form.left)
    matrices = [Matrix.of(slot, x) for slot, x in tensors.items()]
    if not form.left or (kind is Kind.FACTORIZATION and upper):
        matrices, upper = [x.transposed for x in matrices], not upper
    elif kind is Kind.FACTORED and upper:
        matrices[0], upper = matrices[0].adjoint, False
    sizes, matrices = merge_batch(batch, matrices)
    if form.b is not None and kind is not Kind.GRADIENT:
        sizes, matrices = fold_batch_into_columns(sizes, matrices)
    fitted, matrices, repeats = fit_batch(sizes, matrices)
    found = {x.slot: x for x in matrices}
    a, b, x, info = found["a"], found.get("b"), found["x"], found.get("info")
    alpha_imag = "alpha_imag" if form.has_complex_alpha else 0.0
    return Solve(kind, a, b, x, info, fitted, upper, form.unit, repeats, raw, alpha_imag)
