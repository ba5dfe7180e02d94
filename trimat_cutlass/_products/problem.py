"""The one form in which kernels see every matrix product: d = alpha * a @ b + beta * c."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch

from .._jit.spec import Repeat, Value
from .._plan.kernel import dtype_name
from .._plan.matrix import BATCH_RANK, Matrix, fit_batch, merge_batch, without_axis
from .._plan.raw_layout import RawTensor


class Structure(enum.IntEnum):
    """Where the triangle is. The values are those of products/product.cuh."""

    DENSE = 0
    OPERAND = 1  # only a triangle of a counts
    RESULT = 2  # only a triangle of d is computed
    SYMMETRIC = 3  # b is a.mT: the lower triangle of d is computed, and stored to both
    MIRRORED = 4  # the same for any b


STRUCTURE_TRAITS = {
    Structure.DENSE: "a dense product",
    Structure.OPERAND: "a triangular operand",
    Structure.RESULT: "a triangular result",
    Structure.SYMMETRIC: "a symmetric result",
    Structure.MIRRORED: "a mirrored result",
}
TRIANGULAR_B = "a second triangular operand"
SUMMED_BATCH = "a batch that is added up"
SHIFT = "a shift of the diagonal"
CONJUGATION = "a conjugated matrix or a Hermitian result"

L2_BYTES = 32 << 20  # what the cache can keep, in practice
SPARE_BYTES = 320 << 20  # of a whole call, as much as Operation.step_bytes


def structure_traits(*structures: Structure, with_c: bool = False) -> frozenset[str]:
    """Each structure has an epilogue of its own, so adding `c` is a feature of each."""
    names = [STRUCTURE_TRAITS[structure] for structure in structures]
    return frozenset(names + [f"c with {name}" for name in names if with_c])


class Traffic(NamedTuple):
    """The least megabytes that a launch moves, and what makes its stores slow."""

    read: float
    written: float
    uncached: float = 0  # from 0, while L2 keeps it all, towards 1
    unaligned: bool = False
    straddling: float = False  # the result's lines do not start on sectors
    transposed: bool = False
    mirrored: bool = False
    adds: bool = False

    @classmethod
    def of(cls, read: float, written: float, *slowness: bool, more: float = 0) -> Traffic:
        """From bytes. `more` also pass through L2."""
        excess = max(read + written + more - L2_BYTES, 0)
        return cls(read / 1e6, written / 1e6, excess / (excess + 0.6 * L2_BYTES), *slowness)


class RawProduct(NamedTuple):
    """The call that a `Product` was made from, for the reference kernel."""

    structure: Structure
    a: RawTensor
    b: RawTensor
    c: RawTensor | None
    d: RawTensor
    left: bool
    upper: bool
    diagonal: int
    unit: bool
    fills: bool
    b_upper: bool | None
    hermitian: bool


@dataclass(unsafe_hash=True)  # not frozen, which would double the time to make one
class Product:
    """One call, or one step of a larger plan. `describe_product` makes that of a call."""

    POINTERS: ClassVar[tuple[str, ...]] = ("a", "b", "c", "d")
    SCALARS: ClassVar[tuple[str, ...]] = ("alpha", "alpha_imag", "beta", "beta_imag", "fill")

    structure: Structure
    a: Matrix
    b: Matrix
    c: Matrix | None
    d: Matrix
    batch: tuple[int, ...]
    upper: bool = False
    diagonal: int = 0
    unit: bool = False
    fills: bool = False  # whether the rest of a triangular result is filled, or left as it is
    tf32: bool = False  # whether the user allows plain TF32
    repeats: tuple[Repeat, ...] = ()
    b_upper: bool | None = None  # which triangle of a square b counts, or None for all of b
    sums: bool = (
        False  # whether the products along the last batch dimension are added up; d has stride 0 there
    )
    scalars: tuple[Value, ...] = SCALARS  # a step may have constants, or the scalars of its own call
    may_cancel: bool = False  # whether sums of squares may be subtracted from each other, as in distances
    two_levels: bool = False  # whether float64 is summed in short runs too, as float32 always is
    shift: float = 0.0  # added to the diagonal of the result, before it is rounded
    spare_bytes: float = 0  # the workspace that it may take only to be faster
    share_of_call: float = 1  # the most of its call's time that it and the steps of its size take
    # Whether the diagonal of a complex triangular result counts as real, in c too, and its mirror image is
    # conjugated. The scalars are then real, and the b of a symmetric product is a.mH.
    hermitian: bool = False
    raw: RawProduct | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.m, self.n, self.k, self.dtype = self.d.rows, self.d.cols, self.a.cols, self.a.dtype
        self.summed = self.batch[-1] if self.sums else 1
        self.result_batch = (*self.batch[:-1], 1) if self.sums else self.batch
        self.batch_count = math.prod(self.result_batch)
        self.triangular_b = self.b_upper is not None
        self.triangular_result, self.mirrors = (
            self.structure >= Structure.RESULT,
            self.structure >= Structure.SYMMETRIC,
        )
        self.conjugates = 0  # the bits of Conjugation in products/product.cuh
        if self.dtype.is_complex:
            flags = self.a.conj, self.b.conj, bool(self.c and self.c.conj), self.d.conj, self.hermitian
            self.conjugates = sum(flag << bit for bit, flag in enumerate(flags))
        options = self.triangular_b, self.sums, self.shift != 0, self.conjugates != 0
        self.traits = _traits(self.dtype, self.structure, self.c is not None, options)
        self.precision = _precision(self.dtype, self.tf32)

    @functools.cached_property
    def traffic(self) -> Traffic:
        d, adds = self.d, self.c is not None
        read = self.stored_bytes(self.a) + (self.structure is not Structure.SYMMETRIC) * self.stored_bytes(
            self.b
        )
        written = self.batch_count * self.m * self.n * d.dtype.itemsize / (1 if self.writes_all else 2)
        pitch = max(d.row_stride, d.col_stride) * d.dtype.itemsize
        slowness = not d.has_vector_lines, pitch > 128 and pitch % 32 > 0, not d.row_major, self.mirrors, adds
        return Traffic.of(read, written, *slowness, more=written * (adds and self.c != d))

    def count(self, operand: Matrix) -> int:
        """Of its distinct matrices."""
        return 1 if self.batch_count * self.summed == 1 else math.prod(operand.own_sizes(self.batch))

    def stored_bytes(self, operand: Matrix) -> int:
        is_triangle = self.structure is Structure.OPERAND if operand is self.a else self.triangular_b
        return self.count(operand) * operand.rows * operand.cols * self.dtype.itemsize // (1 + is_triangle)

    @property
    def writes_all(self) -> bool:
        return self.fills or self.structure is not Structure.RESULT

    @property
    def band(self) -> tuple[int, int]:
        """(low, high): an entry is in the triangle where low <= column - row <= high."""
        cols = self.k if self.structure in (Structure.DENSE, Structure.OPERAND) else self.n
        if self.structure is Structure.DENSE:
            return -self.m, cols
        return (self.diagonal, cols) if self.upper else (-self.m, self.diagonal)

    @property
    def b_band(self) -> tuple[int, int]:
        """The band of b.mT."""
        if self.b_upper is None:
            return -self.n, self.k
        return (-self.n, self.diagonal) if self.b_upper else (self.diagonal, self.k)

    @property
    def oriented(self) -> Product:
        """As kernels expect it: `d` is column-major only where a triangular operand ties it to that."""
        if self.d.row_major or not self.d.transposed.row_major or self.structure is Structure.OPERAND:
            return self
        if not self.mirrors:
            return self.transposed
        return replace(self, d=self.d.adjoint if self.hermitian else self.d.transposed)

    @property
    def transposed(self) -> Product:
        """The same product as d.mT = b.mT @ a.mT.

        A triangular `a` becomes the `b` of a dense product, which only the sm90 engine knows. `diagonal` and
        `unit` are then those of b.mT.
        """
        assert not (self.mirrors or self.triangular_b)
        a, b, c, d = self.b.transposed, self.a.transposed, self.c and self.c.transposed, self.d.transposed
        if self.structure is Structure.OPERAND:
            dense = Structure.DENSE
            return replace(self, structure=dense, a=a, b=b, c=c, d=d, upper=False, b_upper=not self.upper)
        upper = self.structure is Structure.RESULT and not self.upper
        return replace(self, a=a, b=b, c=c, d=d, upper=upper, diagonal=-self.diagonal)


def scalars_like(alpha: complex, beta: complex, fill: float | None = None) -> tuple[Value, ...]:
    """`Product.scalars` for a plan that serves only scalars of these types, and a fill of 0 only as that."""
    varies = True, isinstance(alpha, complex), True, isinstance(beta, complex), fill != 0
    return tuple(name if flag else 0.0 for name, flag in zip(Product.SCALARS, varies, strict=True))


@functools.cache
def _traits(
    dtype: torch.dtype, structure: Structure, has_c: bool, options: tuple[bool, ...]
) -> frozenset[str]:
    names = itertools.compress((TRIANGULAR_B, SUMMED_BATCH, SHIFT, CONJUGATION), options)
    return structure_traits(structure, with_c=has_c) | {dtype_name(dtype), *names}


def _precision(dtype: torch.dtype, tf32: bool) -> str:
    """The key of tables of tiles and of coefficients."""
    if dtype.itemsize == 2:
        return "16-bit"
    return "tf32" if tf32 and not dtype.is_complex else dtype_name(dtype)


def describe_product(
    structure: Structure,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None,
    d: torch.Tensor,
    *,
    left: bool = True,
    upper: bool = False,
    diagonal: int = 0,
    unit: bool = False,
    fills: bool = False,
    tf32: bool = False,
    b_upper: bool | None = None,
    summed: int | None = None,
    may_cancel: bool = False,
    hermitian: bool = False,
    scalars: tuple[Value, ...] = Product.SCALARS,
) -> Product:
    """The canonical form of a checked call. It reads only sizes, strides, dtypes and alignment.

    Every tensor has two or more dimensions and broadcasts to the batch of `d`, which is not empty.
    With `left=False` the product is b @ tri(a). A symmetric product has `a.mT` as `b`. With `b_upper`,
    both operands are square, and the diagonal is the main one. With `summed`, a and b have a last batch
    dimension of that size, which d lacks.
    """
    batch = d.shape[:-2] if summed is None else (*d.shape[:-2], summed)
    a, b = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (a, b))
    c = None if c is None else c.expand(d.shape)
    layouts = (
        RawTensor.of("a", a),
        RawTensor.of("b", b),
        None if c is None else RawTensor.of("c", c),
        RawTensor.of("d", d),
    )
    raw = RawProduct(structure, *layouts, left, upper, diagonal, unit, fills, b_upper, hermitian)
    matrices = [Matrix.of("a", a), Matrix.of("b", b), Matrix.of("d", d)]
    if c is not None:
        matrices.append(Matrix.of("c", c))
    if not left:
        matrices = [matrix.transposed for matrix in matrices]
        upper, diagonal = not upper, -diagonal
    if structure is Structure.MIRRORED and upper:
        matrices, upper = _transposed(matrices), False

    rows, cols = matrices[0].rows, matrices[0 if structure is Structure.OPERAND else 2].cols
    diagonal = max(-rows, min(diagonal, cols))
    covers_all = diagonal <= 1 - rows if upper else diagonal >= cols - 1
    if structure is Structure.DENSE or (covers_all and not (unit or hermitian)):
        structure, upper, diagonal, b_upper = Structure.DENSE, False, 0, None

    sums = False
    if summed is not None:
        matrices, sums = _fold_sum_into_k(structure, summed, matrices)
        batch = batch[:-1]
    fitted, (left_factor, right_factor, result, *addend), repeats = (
        _fit_summed_batch(batch, summed, matrices)
        if sums
        else _fit_batch(structure, batch, matrices, folds=b_upper is None)
    )

    product = Product(
        structure,
        left_factor,
        right_factor,
        addend[0] if addend else None,
        result,
        fitted,
        upper,
        diagonal,
        unit,
        fills and structure is Structure.RESULT,
        tf32 and a.dtype in (torch.float32, torch.complex64),
        repeats,
        b_upper,
        sums,
        scalars,
        may_cancel=may_cancel,
        spare_bytes=SPARE_BYTES,
        hermitian=hermitian,
        raw=raw,
    )
    return product.oriented


Fitted = tuple[tuple[int, ...], list[Matrix], tuple[Repeat, ...]]


def _fit_batch(structure: Structure, batch: Sequence[int], matrices: list[Matrix], folds: bool) -> Fitted:
    sizes, matrices = merge_batch(batch, matrices)
    if sizes and folds and structure in (Structure.DENSE, Structure.OPERAND):
        sizes, matrices = fold_batch_into_columns(sizes, matrices)
    if sizes and structure is Structure.DENSE:
        sizes, matrices = fold_batch_into_columns(sizes, _transposed(matrices))
        matrices = _transposed(matrices)
    return fit_batch(sizes, matrices)


def _fold_sum_into_k(structure: Structure, summed: int, matrices: list[Matrix]) -> tuple[list[Matrix], bool]:
    """Makes the summed dimension part of k if it continues k in both factors. Says whether it is left."""
    a, b, d = matrices
    k, continues = (
        a.cols,
        a.batch_strides[-1] == a.cols * a.col_stride and b.batch_strides[-1] == b.rows * b.row_stride,
    )
    if summed > 1 and (structure is Structure.OPERAND or not continues or k == 1 or k * summed >= 2**31):
        return matrices, True
    a, b = a._replace(cols=k * summed), b._replace(rows=k * summed)
    return [*(x.with_batch_strides(x.batch_strides[:-1]) for x in (a, b)), d], False


def _fit_summed_batch(batch: Sequence[int], summed: Any, matrices: list[Matrix]) -> Fitted:
    steps = matrices[0].batch_strides[-1], matrices[1].batch_strides[-1], 0
    outer = [x.with_batch_strides(x.batch_strides[: len(batch)]) for x in matrices]
    sizes, fitted, repeats = fit_batch(batch, outer, BATCH_RANK - 1)
    pairs = zip(fitted, steps, strict=True)
    return (*sizes, summed), [x.with_batch_strides((*x.batch_strides, step)) for x, step in pairs], repeats


def _transposed(matrices: list[Matrix]) -> list[Matrix]:
    a, b, *results = matrices
    return [matrix.transposed for matrix in (b, a, *results)]


def fold_batch_into_columns(sizes: list[int], matrices: list[Matrix]) -> tuple[list[int], list[Matrix]]:
    """One `a` shared by a batch is read once, if the batch can be seen as more columns of the others."""
    for axis in reversed(range(len(sizes))):
        a, *others = matrices
        cols = others[0].cols
        continues = cols == 1 or all(x.batch_strides[axis] == cols * x.col_stride for x in others)
        if a.batch_strides[axis] == 0 and continues and cols * sizes[axis] < 2**31:
            others = [
                x._replace(
                    cols=cols * sizes[axis], col_stride=x.batch_strides[axis] if cols == 1 else x.col_stride
                )
                for x in others
            ]
            sizes, matrices = without_axis(axis, sizes, [a, *others])
    return sizes, matrices
