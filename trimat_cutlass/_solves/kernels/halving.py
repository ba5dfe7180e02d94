"""Halves a step until one launch is best for it. What lies between the halves goes to the product kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..._jit.spec import Card, Value
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import Matrix
from ..._plan.move import move
from ..._products.dispatch import PRODUCTS
from ..._products.problem import Product, Structure
from ..problem import Factorization, Substitution

ALIGNMENT = 128  # of the halves: the side of the engines' float32 and float64 tiles
# A kernel matrix has most of its weight in a factor's first columns. In one sum with them the other terms
# would be rounded at that size, and a factorization would need several times the jitter.
_LEADING = 32


class Method(NamedTuple):
    """What a kernel's name stands for."""

    substitute: Callable[[Substitution, Builder], None]
    factor: Callable[[Factorization, Builder], None] | None
    halves: Callable[[Substitution | Factorization, Card], bool] = lambda step, card: False
    product_kernel: str | None = None  # one of CUTLASS's plans, or else the default


class _Range(NamedTuple):
    start: int
    size: int


def _halves(n: int, upper: bool) -> tuple[_Range, _Range]:
    """In the order in which they are solved."""
    middle = ceil_div(n, 2 * ALIGNMENT) * ALIGNMENT
    top, bottom = _Range(0, middle), _Range(middle, n - middle)
    return (bottom, top) if upper else (top, bottom)


def _block(x: Matrix, rows: _Range, cols: _Range | None = None) -> Matrix:
    cols = cols or _Range(0, x.cols)
    return x.block(rows.start, cols.start, rows.size, cols.size)


def _corners(x: Matrix, size: int) -> Matrix:
    """The two on the diagonal, in place of an outermost batch dimension of 1."""
    step = size * (x.row_stride + x.col_stride)
    return x.block(0, 0, size, size).with_batch_strides((step, *x.batch_strides[1:]))


@dataclass
class Planner:
    method: Method
    builder: Builder
    batch: tuple[int, ...]
    spare_bytes: int  # for the engines' copies of an unaligned triangle

    def substitute(self, step: Substitution) -> None:
        if not self._splits(step):
            return self.method.substitute(step, self.builder)
        a, b, x = step.a, step.b, step.x
        first, second = _halves(a.rows, step.upper)
        between = _block(a, second, first)
        if b and not step.triangular_b:
            known, rest = _block(x, first), _block(x, second)
            self.substitute(step._replace(a=_block(a, first, first), b=_block(b, first), x=known))
            self._multiply(Structure.DENSE, between, known, _block(b, second), rest, -1.0, step.alpha)
        else:
            # Multiplying by the other half's inverse would be as cheap as solving, but not backward stable.
            known, rest = _block(x, first, first), _block(x, second, first)
            self._substitute_corners(step, first, second)
            move(self.builder, None, _block(x, first, second), self.batch)
            given = b and _block(b, second, first).transposed
            turned = known.transposed, between.transposed, given, rest.transposed
            self._multiply(Structure.OPERAND, *turned, -1.0, step.alpha if b else 0.0, upper=not step.upper)
        last = Substitution(_block(a, second, second), rest, rest, step.batch, step.upper, step.unit)
        return self.substitute(last)

    def factor(self, step: Factorization) -> None:
        if not self._splits(step):
            assert self.method.factor
            return self.method.factor(step, self.builder)
        a, x = step.a, step.x
        first, second = _halves(a.rows, upper=False)
        corner, panel, rest = _block(x, first, first), _block(x, second, first), _block(x, second, second)
        self.factor(step._replace(a=_block(a, first, first), x=corner))
        self.substitute(
            Substitution(corner, _block(a, second, first).transposed, panel.transposed, self.batch)
        )
        leading, later = _Range(0, _LEADING), _Range(_LEADING, first.size - _LEADING)
        for columns, source in ((leading, a), (later, x)):
            terms = _block(x, second, columns)
            self._multiply(
                self._lower_result, terms, terms.transposed, _block(source, second, second), rest, -1.0, 1.0
            )
        move(self.builder, None, _block(x, first, second), self.batch)
        return self.factor(step._replace(a=rest, x=rest, before=step.before + first.size))

    def multiply_transposed(self, lower: Matrix, result: Matrix) -> None:
        """At least the lower triangle of `lower.mT @ lower`, for a triangle that has its zeros."""
        if self._splits(Substitution(lower, None, result, self.batch)):
            first, second = _halves(lower.rows, upper=False)
            for half in (first, second):
                self.multiply_transposed(_block(lower, half, half), _block(result, half, half))
            below, corner = _block(lower, second, first), _block(result, first, first)
            self._multiply(self._lower_result, below.transposed, below, corner, corner, 1.0, 1.0)
            factors = _block(lower, second, second).transposed, below
            self._multiply(Structure.OPERAND, *factors, None, _block(result, second, first), 1.0, upper=True)
            return
        b_upper = None if self.method.product_kernel or lower.rows == 1 else False
        structure = Structure.OPERAND if lower.rows > 1 else Structure.DENSE
        self._multiply(
            structure, lower.transposed, lower, None, result, 1.0, upper=lower.rows > 1, b_upper=b_upper
        )

    def _substitute_corners(self, step: Substitution, *halves: _Range) -> None:
        """Those of a triangular `x` are independent. As a batch, their chains run side by side."""

        def part(corner: Callable[[Matrix], Matrix], batch: tuple[int, ...]) -> Substitution:
            return step._replace(a=corner(step.a), b=step.b and corner(step.b), x=corner(step.x), batch=batch)

        if halves[0].size == halves[1].size and self.batch[0] == 1:
            planner = replace(self, batch=(2, *self.batch[1:]))
            planner.substitute(part(partial(_corners, size=halves[0].size), planner.batch))
            return
        for half in halves:
            self.substitute(part(partial(_block, rows=half, cols=half), step.batch))

    @property
    def _lower_result(self) -> Structure:
        """CUTLASS's plans have no triangular result. What they leave above the diagonal is never read."""
        return Structure.DENSE if self.method.product_kernel else Structure.RESULT

    def _splits(self, step: Substitution | Factorization) -> bool:
        a = step.a
        if a.rows <= ALIGNMENT or not self.method.halves(step, self.builder.card):
            return False
        matrices = math.prod(size for size, stride in zip(self.batch, a.batch_strides, strict=True) if stride)
        copy_bytes = matrices * (a.rows // 2) ** 2 * a.dtype.itemsize
        return a.has_vector_lines or copy_bytes <= self.spare_bytes or bool(self.method.product_kernel)

    def _multiply(
        self,
        structure: Structure,
        a: Matrix,
        b: Matrix,
        c: Matrix | None,
        d: Matrix,
        alpha: float,
        beta: Value = 0.0,
        upper: bool = False,
        b_upper: bool | None = None,
    ) -> None:
        scalars = alpha, 0.0, beta, 0.0, 0.0
        product = Product(structure, a, b, c, d, self.batch, upper, b_upper=b_upper, scalars=scalars)
        PRODUCTS.add(product.oriented, self.builder, self.method.product_kernel)
