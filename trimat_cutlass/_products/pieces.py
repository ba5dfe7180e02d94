"""Splits a product whose operands' copies would take too much memory into smaller ones, which run in turn."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from .._plan.matrix import Matrix, batch_halves, halves
from .problem import Product, Structure

_LEAST_SPLIT = 512
_SMALL_BYTES = 96 * 2**20  # of a matrix that need not be split
_MOST_PIECES = 256  # more would take long to plan


def fitting(p: Product, workspace_bytes: Callable[[Product], int], room: float) -> list[Product]:
    """Products that do the same in turn, each with a workspace that fits in `room`, or none."""
    found, waiting = [], [p]
    while waiting:
        piece = waiting.pop()
        if workspace_bytes(piece) <= room:
            found.append(piece)
        elif len(found) < _MOST_PIECES and (parts := split(piece)):
            waiting += reversed(parts)
        else:
            return []
    return found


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
    if p.triangular_b:
        is_plain = is_operand and p.m == p.n == p.k and not (p.diagonal or p.unit)
        return _by_quadrants(p) if is_plain and accumulates and p.k >= _LEAST_SPLIT else []
    # Splitting one operand copies the other twice, which must be small or get smaller in its turn.
    may_repeat_a, may_repeat_b = (accumulates or _bytes(x) <= _SMALL_BYTES for x in (p.a, p.b))
    length, pieces = max(
        (p.m * (is_dense and may_repeat_b), _by_rows),
        (p.n * ((is_dense or is_operand) and may_repeat_a), _by_columns),
        (2 * p.k * (accumulates and not is_operand), _by_terms),
        (2 * p.k * (accumulates and is_operand and p.m == p.k and not p.diagonal), _by_blocks),
        key=lambda option: option[0],
    )
    return pieces(p) if length >= _LEAST_SPLIT else []


def _bytes(x: Matrix) -> int:
    return x.rows * x.cols * x.dtype.itemsize


def _rows(x: Matrix, start: int, size: int) -> Matrix:
    return x.block(start, 0, size, x.cols)


def _columns(x: Matrix, start: int, size: int) -> Matrix:
    return x.block(0, start, x.rows, size)


def accumulating(p: Product) -> Product:
    """The same product, added to what its result holds."""
    return replace(p, c=p.d, fills=False, scalars=(*p.scalars[:2], 1.0, 0.0, *p.scalars[4:]))


def _by_rows(p: Product) -> list[Product]:
    return [replace(p, a=_rows(p.a, *x), c=p.c and _rows(p.c, *x), d=_rows(p.d, *x)) for x in halves(p.m)]


def _by_columns(p: Product) -> list[Product]:
    return [
        replace(p, b=_columns(p.b, *x), c=p.c and _columns(p.c, *x), d=_columns(p.d, *x)) for x in halves(p.n)
    ]


def _by_terms(p: Product) -> list[Product]:
    first, second = (replace(p, a=_columns(p.a, *x), b=_rows(p.b, *x)) for x in halves(p.k))
    return [first, accumulating(second)]


def _by_blocks(p: Product) -> list[Product]:
    """The two triangles on the diagonal, and then the dense block between them."""
    parts = list(zip(_by_rows(p), halves(p.k), strict=True))
    triangles = [replace(rows, a=_columns(rows.a, *x), b=_rows(p.b, *x)) for rows, x in parts]
    rows, terms = parts[not p.upper][0], parts[p.upper][1]
    between = replace(rows, a=_columns(rows.a, *terms), b=_rows(p.b, *terms), upper=False, unit=False)
    return [*triangles, accumulating(replace(between, structure=Structure.DENSE)).oriented]


def _by_quadrants(p: Product) -> list[Product]:
    """Of two triangles: for each quarter of the result, the products of the quarters that count."""
    parts, pieces = halves(p.k), []
    for i, j in itertools.product((0, 1), repeat=2):
        rows = replace(p, a=_rows(p.a, *parts[i]), c=p.c and _rows(p.c, *parts[i]), d=_rows(p.d, *parts[i]))
        quarter = _by_columns(rows)[j]
        counted = [k for k in (0, 1) if k in (i, p.upper) and k in (j, not p.b_upper)]
        terms = [(parts[k], k == i, k == j) for k in counted] or [((0, 0), False, False)]
        for part, of_a, of_b in terms:
            term = replace(quarter, a=_columns(quarter.a, *part), b=_rows(quarter.b, *part))
            pieces.append(_with_triangles(term, of_a, of_b))
            quarter = accumulating(quarter)
    return pieces


def _with_triangles(p: Product, of_a: bool, of_b: bool) -> Product:
    """Only those of its two triangles."""
    if of_a:
        return p if of_b else replace(p, b_upper=None)
    dense = replace(p, structure=Structure.DENSE, upper=False, b_upper=None)
    return (
        replace(dense.transposed, structure=Structure.OPERAND, upper=not p.b_upper)
        if of_b
        else dense.oriented
    )
