"""Plans a whole call from substitutions, factorizations and conversions."""

import math

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.move import is_column_major, move
from ..problem import Factorization, Kind, Solve, Substitution
from .halving import Method, Planner

_SPARE_BYTES = 2**25


def plan(method: Method, p: Solve, builder: Builder) -> None:
    n, batch, dtype = p.a.rows, p.batch, p.working_dtype
    a = _widened(builder, p.a, batch, dtype, (0, n) if p.upper else (-n, 0))
    x = p.x if p.x.dtype == dtype else _buffer(builder, p.x, batch, dtype)
    b = p.b
    if b and b.dtype != dtype:
        move(builder, b, x, batch)
        b = x
    is_symmetric = p.kind is Kind.FACTORED and not b  # its triangle's inverse takes the room
    room = 0 if is_symmetric else math.prod(batch) * x.rows * x.cols * dtype.itemsize // 2
    planner = Planner(method, builder, batch, _SPARE_BYTES + room)

    if p.info:
        planner.factor(Factorization(a, x, p.info, batch))
    elif p.kind is Kind.TRIANGLE:
        planner.substitute(Substitution(a, b, x, batch, p.upper, p.unit, "alpha", p.triangular_b))
    elif b:
        planner.substitute(Substitution(a, b, x, batch))
        planner.substitute(Substitution(a.transposed, x, x, batch, upper=True))
    else:
        inverse = _buffer(builder, x, batch, dtype)
        planner.substitute(Substitution(a, None, inverse, batch))
        planner.multiply_transposed(inverse, x)
        move(builder, x.transposed, x, batch, (1, n))
    if x is not p.x:
        move(builder, x, p.x, batch)


def _widened(
    builder: Builder, x: Matrix, batch: tuple[int, ...], dtype: torch.dtype, band: tuple[int, int]
) -> Matrix:
    if x.dtype == dtype:
        return x
    sizes = tuple(size if stride else 1 for size, stride in zip(batch, x.batch_strides, strict=True))
    wide = _buffer(builder, x, sizes, dtype)
    move(builder, x, wide, sizes, band)
    return wide


def _buffer(builder: Builder, like: Matrix, batch: tuple[int, ...], dtype: torch.dtype) -> Matrix:
    """In the orientation of `like`. Lines that are long enough for an engine are aligned for it."""
    if is_column_major(like):
        return _buffer(builder, like.transposed, batch, dtype).transposed
    multiple = VECTOR_BYTES // dtype.itemsize if like.cols > 64 else 1
    pitch = ceil_div(like.cols, multiple) * multiple
    return builder.matrix("wide", dtype, batch, like.rows, like.cols, pitch).block(0, 0, like.rows, like.cols)
