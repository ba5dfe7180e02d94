"""Recursive blocking: cuts a step in two until one launch is best for it.

What lies between the halves goes to the product kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Value
from ..._plan.builder import Builder
from ..._plan.matrix import Matrix
from ..._plan.move import move
from ..._products.dispatch import PRODUCTS
from ..._products.problem import Product, Structure
from ..problem import Factorization, Substitution
from . import trailing_update, vector
from .pieces import ALIGNMENT, STRIP_ORDER, Range, block, cuts, halves

# The float64 engines sum in one level. With longer sums, a factorization would near twice PyTorch's jitter.
FLOAT64_RUN = 16 * ALIGNMENT

# Of the time, the most that the updates of one level take: the levels below have as much work.
_LEVEL = 0.6


class Method(NamedTuple):
    """What a kernel's name stands for."""

    substitute: Callable[[Substitution, Builder], None]
    factor: Callable[[Factorization, Builder], None] | None
    recurses: Callable[[Substitution | Factorization, Card], bool] = lambda step, card: False
    product_kernel: str | None = None  # one of CUTLASS's plans, or else the default


def _corners(x: Matrix, size: int) -> Matrix:
    """The two on the diagonal, in place of an outermost batch dimension of 1."""
    step = size * (x.row_stride + x.col_stride)
    return x.block(0, 0, size, size).with_batch_strides((step, *x.batch_strides[1:]))


@dataclass
class Planner:
    method: Method
    builder: Builder
    batch: tuple[int, ...]
    spare_bytes: int  # for the products' copies of their operands
    optional_share: float = 1  # of those, for copies that only make a product faster
    most_terms: int | None = None  # of one product, where longer sums are to be cut

    def substitute(self, step: Substitution) -> None:
        if not self._recurses(step):
            return self.method.substitute(step, self.builder)
        a, b, x = step.a, step.b, step.x
        # Whole strips are fewer, and so are the products between them.
        parts = halves(a.rows, STRIP_ORDER if b and a.rows > 2 * STRIP_ORDER else ALIGNMENT)
        first, second = parts[:: -1 if step.upper else 1]  # in the order in which they are solved
        between = block(a, second, first)
        if b:
            known, rest = block(x, first), block(x, second)
            self.substitute(step._replace(a=block(a, first, first), b=block(b, first), x=known))
            update = between, known, block(b, second), rest, -1.0, step.alpha
            self.multiply(Structure.DENSE, *update, share=_LEVEL, beta_imag=step.alpha_imag)
        else:
            # Multiplying by the other half's inverse would be as cheap as solving, but not backward stable.
            known, rest = block(x, first, first), block(x, second, first)
            self._substitute_corners(step, first, second)
            move(self.builder, None, block(x, first, second), self.batch)
            turned = known.transposed, between.transposed, None, rest.transposed
            self.multiply(Structure.OPERAND, *turned, -1.0, upper=not step.upper)
        last = Substitution(block(a, second, second), rest, rest, step.batch, step.upper, step.unit)
        return self.substitute(last)

    def factor(self, step: Factorization) -> None:
        recurses = self._recurses(step)
        if recurses and step.x.dtype.to_real() == torch.float64 and not self.most_terms:
            return replace(self, most_terms=FLOAT64_RUN).factor(step)
        if recurses and step.before == 0:
            step = self._factor_first_columns(step)
        if not recurses or step.a.rows <= ALIGNMENT:
            assert self.method.factor
            return self.method.factor(step, self.builder)
        a, x = step.a, step.x
        first, second = halves(a.rows)
        corner, panel, rest = block(x, first, first), block(x, second, first), block(x, second, second)
        self.factor(step._replace(a=block(a, first, first), x=corner))
        self.substitute(
            Substitution(corner.conjugated, block(a, second, first).transposed, panel.transposed, self.batch)
        )
        self.subtract_square(panel, block(a, second, second), rest)
        move(self.builder, None, block(x, first, second), self.batch)
        return self.factor(step._replace(a=rest, x=rest, before=step.before + first.size))

    def _factor_first_columns(self, step: Factorization) -> Factorization:
        """Gives what remains. These columns hold nearly all of a smooth kernel matrix, so they go by FMA.

        An engine would round at their size, and the factorization would need several times the jitter.
        """
        a, x, depth = step.a, step.x, trailing_update.depth_for(step.x.dtype)
        first, others = Range(0, depth), Range(depth, a.rows - depth)
        corner, rest = block(x, first, first), block(x, others, others)
        self.factor(step._replace(a=block(a, first, first), x=corner))
        given, panel = (block(each, others, first).transposed for each in (a, x))
        vector.substitute(Substitution(corner.conjugated, given, panel, self.batch), self.builder)
        trailing_update.plan(step, self.builder)
        return step._replace(a=rest, x=rest, before=depth)

    def subtract_square(self, panel: Matrix, source: Matrix, rest: Matrix) -> None:
        """At least the lower triangle of `rest = source - panel @ panel.mH`."""
        self.multiply(self._lower_result, panel, panel.adjoint, source, rest, -1.0, 1.0, share=_LEVEL)

    def multiply_adjoint(self, lower: Matrix, result: Matrix) -> None:
        """At least the lower triangle of `lower.mH @ lower`, for a triangle that has its zeros."""
        if self._recurses(Substitution(lower, None, result, self.batch)):
            first, second = halves(lower.rows)
            for half in (first, second):
                self.multiply_adjoint(block(lower, half, half), block(result, half, half))
            below, corner = block(lower, second, first), block(result, first, first)
            self.multiply(self._lower_result, below.adjoint, below, corner, corner, 1.0, 1.0)
            factors = block(lower, second, second).adjoint, below
            self.multiply(Structure.OPERAND, *factors, None, block(result, second, first), 1.0, upper=True)
        else:
            self.multiply_triangles(lower.adjoint, lower, result)

    def multiply_triangles(self, upper: Matrix, lower: Matrix, result: Matrix) -> None:
        """CUTLASS's plans read all of `lower`."""
        if lower.rows == 1:
            return self.multiply(Structure.DENSE, upper, lower, None, result, 1.0)
        b_upper = None if self.method.product_kernel else False
        return self.multiply(Structure.OPERAND, upper, lower, None, result, 1.0, upper=True, b_upper=b_upper)

    def _substitute_corners(self, step: Substitution, *parts: Range) -> None:
        """Those of an inverse are independent. As a batch, their critical paths run side by side."""

        def part(corner: Callable[[Matrix], Matrix], batch: tuple[int, ...]) -> Substitution:
            return step._replace(a=corner(step.a), x=corner(step.x), batch=batch)

        if parts[0].size == parts[1].size and self.batch[0] == 1:
            planner = replace(self, batch=(2, *self.batch[1:]))
            planner.substitute(part(partial(_corners, size=parts[0].size), planner.batch))
            return
        for half in parts:
            self.substitute(part(partial(block, rows=half, cols=half), step.batch))

    @property
    def _lower_result(self) -> Structure:
        """CUTLASS's plans have no triangular result. What they leave above the diagonal is never read."""
        return Structure.DENSE if self.method.product_kernel else Structure.RESULT

    def _recurses(self, step: Substitution | Factorization) -> bool:
        a = step.a
        if a.rows <= ALIGNMENT or not self.method.recurses(step, self.builder.card):
            return False
        matrices = math.prod(a.own_sizes(self.batch))
        copy_bytes = matrices * (a.rows // 2) ** 2 * a.dtype.itemsize
        return a.has_vector_lines or copy_bytes <= self.spare_bytes or bool(self.method.product_kernel)

    def multiply(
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
        two_levels: bool = False,
        share: float = 1,
        beta_imag: Value = 0.0,
    ) -> None:
        if self.most_terms and a.cols > self.most_terms:
            for run in cuts(a.cols, self.most_terms, ALIGNMENT):
                self.multiply(
                    structure, block(a, None, run), block(b, run), c, d, alpha, beta, beta_imag=beta_imag
                )
                c, beta, beta_imag = d, 1.0, 0.0
            return
        scalars = alpha, 0.0, beta, beta_imag, 0.0
        product = Product(
            structure, a, b, c, d, self.batch, upper, b_upper=b_upper, scalars=scalars, two_levels=two_levels
        )
        product.share_of_call = share
        if not self.builder.next_runs_beside:  # a product that began with copies would wait
            product.spare_bytes = min(self.optional_share * self.spare_bytes, self.builder.step_bytes)
        PRODUCTS.add(product.oriented, self.builder, self.method.product_kernel)
