"""The whole iteration as one plan of products, for Hopper, where `sm90_symmetric` can shift the diagonal."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._jit.spec import Card, Plan
from .._plan.builder import Builder
from .._plan.matrix import Matrix
from .._products.dispatch import PRODUCTS
from .._products.problem import Product, Structure
from ._polynomials import GRAM, GRAM_ALPHA, SCALE, SQUARES, Step, runs

_BLOCK = 1024, 2048
# That kernel scales its addend with the product. This much of a product vanishes in the rounding.
_LEAST_ALPHA = 2.0**-60


@functools.lru_cache(maxsize=1024)
def executable(load: Callable[[Plan], Any], card: Card, shape: Sequence[int], steps: Sequence[Step]) -> Any:
    """With the index of the stack that ends up with the result."""
    return load(plan(card, shape, steps)), len([*runs(steps, *shape[1:])]) % 2


def plan(card: Card, shape: Sequence[int], steps: Sequence[Step]) -> Plan:
    """It goes to and fro between the stacks `x` and `spare`, whose sides are multiples of 8."""
    count, rows, cols = shape
    builder, batch, short = Builder(card, ("x", "spare"), ()), (1, 1, count), min(rows, cols)
    strides = (0, 0, rows * cols * (count > 1))
    x, spare = (Matrix(slot, torch.float16, rows, cols, cols, 1, strides, True) for slot in ("x", "spare"))
    squares = [builder.matrix("square", torch.float16, batch, short, short, short) for _ in range(SQUARES)]

    def product(
        structure: Structure, a: Matrix, b: Matrix, d: Matrix, alpha: float = 1 / SCALE, beta: float = 0.0
    ) -> Product:
        return Product(structure, a, b, None, d, batch, scalars=(alpha, 0.0, beta, 0.0, 0.0))

    for run in runs(steps, rows, cols):
        wide = x.transposed if rows > cols else x
        PRODUCTS.add(product(Structure.SYMMETRIC, wide, wide.transposed, squares[GRAM], GRAM_ALPHA), builder)
        for target, left, right, alpha, beta, diagonal in run:
            a, alpha = squares[left], max(alpha, beta * _LEAST_ALPHA, key=abs)
            p = product(Structure.MIRRORED, a, squares[right].transposed, squares[target], alpha, beta)
            PRODUCTS.add(replace(p, c=a if beta else None, shift=diagonal), builder)
        factor = squares[run[-1].target]
        factors = (x, factor) if rows > cols else (factor, x)
        PRODUCTS.add(_in_blocks(product(Structure.DENSE, *factors, spare)), builder)
        x, spare = spare, x
    return builder.finish()


def _in_blocks(p: Product) -> Product:
    """The same dense product as a larger batch, whose order finishes with each operand while L2 has it.

    The engine takes a band of rows of all matrices before the next band, and so reads `b` once for each.
    """
    rows, cols = (
        block if size % block == 0 else size for size, block in zip((p.m, p.n), _BLOCK, strict=True)
    )
    batch = (p.batch[2], p.n // cols, p.m // rows)

    def cut(x: Matrix, down: bool, across: bool) -> Matrix:
        steps = (
            x.batch_strides[2],
            cols * (across and cols < p.n),
            rows * x.row_stride * (down and rows < p.m),
        )
        return x.block(0, 0, rows if down else x.rows, cols if across else x.cols).with_batch_strides(steps)

    return replace(p, a=cut(p.a, True, False), b=cut(p.b, False, True), d=cut(p.d, True, True), batch=batch)
