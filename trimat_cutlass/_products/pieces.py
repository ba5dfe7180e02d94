"""Splits a product whose operands' copies would take too much memory into smaller ones, which run in turn."""

import math
from dataclasses import replace

from .._plan.matrix import Matrix, batch_halves, halves
from .problem import Product, Structure

_LEAST_SPLIT = 512
_SMALL_BYTES = 96 * 2**20  # of a matrix that need not be split


def split(p: Product) -> list[Product]:
    p = replace(p, raw=None)
    # A large matrix goes first: one that the batch shares would be copied again for every part of that.
    has_large_matrix = max(_bytes(p.a), _bytes(p.b)) > _SMALL_BYTES
    first, second = (_split_matrices, _split_batch) if has_large_matrix else (_split_batch, _split_matrices)
    return first(p) or second(p)


def _split_batch(p: Product) -> list[Product]:
    largest = max(p.a, p.b, key=lambda x: _bytes(x) * math.prod(x.own_sizes(p.batch)))
    sizes = largest.own_sizes(p.result_batch)
    parts = batch_halves(p.batch, sizes.index(max(sizes))) if max(sizes) > 1 else []
    return [replace(p, a=of(p.a), b=of(p.b), c=p.c and of(p.c), d=of(p.d), batch=x) for x, of in parts]


def _split_matrices(p: Product) -> list[Product]:
    accumulates = p.d.dtype.itemsize > 2  # A 16-bit result would be rounded twice.
    is_dense, is_operand = p.structure is Structure.DENSE, p.structure is Structure.OPERAND
    # Splitting one operand copies the other twice, which must be small or get smaller in its turn.
    may_repeat_a, may_repeat_b = (accumulates or _bytes(x) <= _SMALL_BYTES for x in (p.a, p.b))
    length, pieces = max(
        (p.m * (is_dense and may_repeat_b), _by_rows),
        (p.n * ((is_dense or is_operand) and may_repeat_a), _by_columns),
        (2 * p.k * (accumulates and not is_operand), _by_terms),
        (2 * p.k * (accumulates and is_operand and p.m == p.k and not p.diagonal), _by_blocks),
        key=lambda option: option[0],
    )
    return pieces(p) if length >= _LEAST_SPLIT and not p.triangular_b else []


def _bytes(x: Matrix) -> int:
    return x.rows * x.cols * x.dtype.itemsize


def _rows(x: Matrix, start: int, size: int) -> Matrix:
    return x.block(start, 0, size, x.cols)


def _columns(x: Matrix, start: int, size: int) -> Matrix:
    return x.block(0, start, x.rows, size)


def _added(p: Product) -> Product:
    return replace(p, c=p.d, fills=False, scalars=(*p.scalars[:2], 1.0, 0.0, *p.scalars[4:]))


def _by_rows(p: Product) -> list[Product]:
    return [replace(p, a=_rows(p.a, *x), c=p.c and _rows(p.c, *x), d=_rows(p.d, *x)) for x in halves(p.m)]


def _by_columns(p: Product) -> list[Product]:
    return [
        replace(p, b=_columns(p.b, *x), c=p.c and _columns(p.c, *x), d=_columns(p.d, *x)) for x in halves(p.n)
    ]


def _by_terms(p: Product) -> list[Product]:
    first, second = (replace(p, a=_columns(p.a, *x), b=_rows(p.b, *x)) for x in halves(p.k))
    return [first, _added(second)]


def _by_blocks(p: Product) -> list[Product]:
    """The two triangles on the diagonal, and then the dense block between them."""
    parts = list(zip(_by_rows(p), halves(p.k), strict=True))
    triangles = [replace(rows, a=_columns(rows.a, *x), b=_rows(p.b, *x)) for rows, x in parts]
    rows, terms = parts[not p.upper][0], parts[p.upper][1]
    between = replace(rows, a=_columns(rows.a, *terms), b=_rows(p.b, *terms), upper=False, unit=False)
    return [*triangles, _added(replace(between, structure=Structure.DENSE)).oriented]
