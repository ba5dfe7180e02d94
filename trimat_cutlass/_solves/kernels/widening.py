"""Plans a 16-bit call on float32 copies, piece by piece where whole copies would take too much memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..._jit.spec import Value
from ..._plan.builder import Builder
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.move import move
from ..._products.problem import Structure
from ..problem import Factorization, Kind, Solve, Substitution
from . import compose
from .pieces import (
    ALIGNMENT,
    Range,
    block,
    cuts,
    halves,
    mirror,
    triangle_band,
    working_buffer,
    working_bytes,
)
from .recursive import Method, Planner

SPARE_BYTES = 2**25  # for copies, beyond the size of the result. The kernels may take as much again.
BLOCK_ORDER = 2048  # A copy of such a block takes half of that, and stays in the cache until it is read.


def plan(method: Method, p: Solve, builder: Builder) -> None:
    if p.a.dtype == p.working_dtype:
        return compose.plan(method, p, builder)
    room = math.prod(p.batch) * p.x.rows * p.x.cols * p.x.dtype.itemsize + SPARE_BYTES
    for run in _runs(p, room):
        with builder:
            planner = Planner(method, builder, run.batch, spare_bytes=0)
            if _copied_bytes(run, run.a.rows) <= room or run.kind is Kind.GRADIENT:
                _plan_whole(method, run, builder)
            elif run.info:
                _factor_by_halves(planner, Factorization(run.a, run.x, run.info, run.batch))
            elif run.b:
                _solve_by_columns(planner, run, run.b, room)
            else:
                _invert_by_columns(planner, run)
    return None


def _copied_bytes(p: Solve, order: int) -> int:
    """With a triangle of that order at a time."""
    square = p.a.block(0, 0, order, order)
    of_triangle = 0 if p.info else working_bytes(square, p.a.own_sizes(p.batch))
    return of_triangle + ((p.x.dtype != p.working_dtype) + p.has_buffer) * working_bytes(p.x, p.batch)


def _runs(p: Solve, room: int) -> Iterator[Solve]:
    """Parts of the batch that fit, or else single matrices."""
    order = min(p.a.rows, BLOCK_ORDER)
    of_all = _copied_bytes(p, order)
    if of_all <= room or max(p.batch) == 1:
        yield p
        return
    axis, size = next((axis, size) for axis, size in enumerate(p.batch) if size > 1)
    of_one = _copied_bytes(_part(p, axis, Range(0, 1)), order)
    most = 1 + (room - of_one) * (size - 1) // (of_all - of_one) if of_one <= room else 1
    # Eight matrices of any size keep the alignment of the next run.
    for cut in cuts(size, most, 8):
        yield from _runs(_part(p, axis, cut), room)


def _part(p: Solve, axis: int, cut: Range) -> Solve:
    def of(x: Matrix) -> Matrix:
        return x.batch_part(axis, *cut)

    batch = (*p.batch[:axis], cut.size, *p.batch[axis + 1 :])
    return replace(p, a=of(p.a), b=p.b and of(p.b), x=of(p.x), info=p.info and of(p.info), batch=batch)


def _widened(
    builder: Builder, x: Matrix, batch: tuple[int, ...], band: tuple[int, int] | None = None
) -> Matrix:
    sizes = x.own_sizes(batch)
    wide = working_buffer(builder, x, sizes)
    move(builder, x, wide, sizes, band)
    return wide


def _wide_result(builder: Builder, x: Matrix, batch: tuple[int, ...]) -> Matrix:
    return x if x.dtype.itemsize > 2 else working_buffer(builder, x, batch)


def _round(builder: Builder, wide: Matrix, x: Matrix, batch: tuple[int, ...]) -> None:
    if wide is not x:
        move(builder, wide, x, batch)


def _plan_whole(method: Method, p: Solve, builder: Builder) -> None:
    x, batch = _wide_result(builder, p.x, p.batch), p.batch
    if given := p.a if p.info else p.b:
        is_triangle = p.kind in (Kind.FACTORIZATION, Kind.GRADIENT)
        move(builder, given, x, batch, triangle_band(x) if is_triangle else None)
    a = x if p.info else _widened(builder, p.a, batch, triangle_band(p.a, p.upper))
    compose.plan(method, replace(p, a=a, b=p.b and x, x=x), builder)
    _round(builder, x, p.x, batch)


def _blocks(p: Solve) -> list[Range]:
    """In the order in which they are solved."""
    return cuts(p.a.rows, BLOCK_ORDER, ALIGNMENT)[:: -1 if p.upper else 1]


def _solve_by_columns(planner: Planner, p: Solve, b: Matrix, room: int) -> None:
    builder, batch, order = planner.builder, p.batch, min(p.a.rows, BLOCK_ORDER)
    left = room - working_bytes(p.a.block(0, 0, order, order), p.a.own_sizes(batch))
    for columns in cuts(b.cols, p.x.cols * left // working_bytes(p.x, batch), 8):
        with builder:
            wide = _wide_result(builder, x := block(p.x, None, columns), batch)
            move(builder, block(b, None, columns), wide, batch)
            _solve_by_blocks(planner, p, wide, _blocks(p), "alpha" if p.kind is Kind.TRIANGLE else 1.0)
            _round(builder, wide, x, batch)


def _invert_by_columns(planner: Planner, p: Solve) -> None:
    """Columns of the identity need only the triangle from their ones on."""
    builder, batch, blocks = planner.builder, p.batch, _blocks(p)
    for index, columns in enumerate(blocks):
        with builder:
            wide = _wide_result(builder, x := block(p.x, None, columns), batch)
            move(builder, None, wide, batch)
            _solve_by_blocks(planner, p, wide, blocks[index:], inverts=True)
            _round(builder, wide, x, batch)
    if p.kind is Kind.FACTORED:
        mirror(builder, p.x, batch)


def _solve_by_blocks(
    planner: Planner, p: Solve, x: Matrix, blocks: Sequence[Range], alpha: Value = 1.0, inverts: bool = False
) -> None:
    """In place, with one block of the triangle in float32 at a time."""
    step = Substitution(p.a, None if inverts else x, x, p.batch, p.upper, p.unit, alpha)
    _substitute(planner, step, blocks)
    if p.kind is Kind.FACTORED:
        _substitute(planner, Substitution(p.a.transposed, x, x, p.batch, upper=True), blocks[::-1])


def _substitute(planner: Planner, step: Substitution, blocks: Sequence[Range]) -> None:
    builder, batch = planner.builder, step.batch
    for index, rows in enumerate(blocks):
        x, alpha = block(step.x, rows), step.alpha
        for known in blocks[:index]:
            with builder:
                between = _widened(builder, block(step.a, rows, known), batch)
                planner.multiply(Structure.DENSE, between, block(step.x, known), x, x, -1.0, alpha)
            alpha = 1.0
        with builder:
            corner = block(step.a, rows, rows)
            wide = _widened(builder, corner, batch, triangle_band(corner, step.upper))
            planner.substitute(step._replace(a=wide, b=x if index or step.b else None, x=x, alpha=alpha))


def _factor_by_halves(planner: Planner, step: Factorization) -> None:
    """The second corner takes the room of the first, so only half of the matrix is in float32 at a time."""
    builder, (a, x, _, batch, _) = planner.builder, step
    first, second = halves(a.rows, VECTOR_BYTES // a.dtype.itemsize)
    corner, panel = (working_buffer(builder, block(x, rows, first), batch) for rows in (first, second))
    move(builder, block(a, first, first), corner, batch, triangle_band(corner))
    planner.factor(step._replace(a=corner, x=corner))
    move(builder, block(a, second, first), panel, batch)
    planner.substitute(Substitution(corner, panel.transposed, panel.transposed, batch))
    for source, rows, cols in ((corner, first, first), (panel, second, first), (None, first, second)):
        move(builder, source, block(x, rows, cols), batch)

    rest = corner.block(0, 0, second.size, second.size)
    move(builder, block(a, second, second), rest, batch, triangle_band(rest))
    planner.subtract_square(panel, rest, rest)
    planner.factor(step._replace(a=rest, x=rest, before=first.size))
    move(builder, rest, block(x, second, second), batch)
