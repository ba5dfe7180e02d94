"""Plans a whole call, within its bound on workspace."""

import math
from dataclasses import replace
from typing import NamedTuple

from ...._plan.builder import Builder
from ...._plan.matrix import Matrix, batch_halves
from ...._plan.move import move
from ...._products.problem import Structure
from ...dispatch import BY_BEST_STEPS
from ...kernels.recursive import Planner
from ...problem import Substitution
from ..problem import Kind, QrProblem
from . import rank, residuals, small, tall, vectors
from .blocked import WIDEST, Blocking
from .buffers import columns

_SPARE_BYTES = 60 * 10**6
_MOST_PANELS = 256  # of a width that is chosen to save memory
_PRODUCT_BYTES = 2**24  # the least that a product may take for its copies and its split-K


class Method(NamedTuple):
    """What a kernel's name stands for."""

    is_small: bool = False
    widest: int = WIDEST  # of the panels
    product_kernel: str | None = None
    aligns: bool = False  # whether it works in a copy of a result that the products cannot read as it lies


def plan(method: Method, p: QrProblem, builder: Builder) -> None:
    """The workspace may be as large as the results. A call that has none to factor in may copy its inputs."""
    results, inputs = (
        sum(math.prod(x.own_sizes(p.batch)) * x.rows * x.cols * x.dtype.itemsize for x in matrices if x)
        for matrices in ((p.x, p.q), (p.a, p.b))
    )
    step_bytes = builder.step_bytes
    builder.step_bytes = min(step_bytes, max(results // 2, _PRODUCT_BYTES))
    _plan_within(method, p, builder, (results + inputs if p.b else max(results, inputs)) + _SPARE_BYTES)
    builder.step_bytes = step_bytes


def _plan_within(method: Method, p: QrProblem, builder: Builder, room: float) -> None:
    """By halves of the batch where it does not fit, and a single matrix by narrower panels."""
    if _fits(method, p, builder, room):
        return
    if method.aligns and _fits(method := method._replace(aligns=False), p, builder, room):
        return
    sizes = p.a.own_sizes(p.batch) if p.b else p.batch
    if max(sizes) > 1:
        for batch, part in batch_halves(p.batch, sizes.index(max(sizes))):
            parts = {slot: part(x) for slot in p.POINTERS if (x := getattr(p, slot))}
            _plan_within(method, replace(p, batch=batch, **parts), builder, room)  # type: ignore[arg-type]
        return
    count = min(p.a.rows, p.a.cols)
    widths = [method.widest >> halvings for halvings in range(1, method.widest.bit_length())]
    narrower = (method._replace(widest=width) for width in widths if width * _MOST_PANELS >= count)
    if not any(_fits(each, p, builder, room) for each in narrower):
        _fits(method, p, builder, math.inf)


def _fits(method: Method, p: QrProblem, builder: Builder, room: float) -> bool:
    """The launches stay if it does."""
    mark = builder.mark()
    with builder:
        _plan(method, p, builder)
    if not (fits := builder.bytes_since(mark) <= room):
        builder.undo_since(mark)
    return fits


def _plan(method: Method, p: QrProblem, builder: Builder) -> None:
    planner = Planner(BY_BEST_STEPS._replace(product_kernel=method.product_kernel), builder, p.batch, 0)
    if p.kind is Kind.LSTSQ:
        with builder:
            _lstsq(method, p, planner)
        if p.residuals:
            assert p.b and p.x
            residuals.plan(planner, p.a, p.x, p.b, p.residuals)
    elif method.is_small and p.x and vectors.serves(p):
        vectors.factor(builder, p.batch, p.a, p.x, p.tau)
    elif method.is_small and p.x:
        small.factor(builder, p.batch, p.a, p.x, p.tau, p.q)
    elif method.is_small:
        small.launch(builder, p.batch, p.a, tau=p.tau, q=p.q)
    elif p.kind is Kind.QR:
        assert p.x
        _qr(method, planner, p.a, p.x, p.q)
    elif p.kind is Kind.GEQRF:
        assert p.x and p.tau
        blocking = Blocking(planner, p.x, p.tau.rows, method.widest, method.aligns)
        with blocking.aligned(p.x) as x:
            blocking.factor(p.a, x, p.tau)
    else:
        assert p.q and p.tau
        blocking = Blocking(planner, p.q, p.tau.rows, method.widest, method.aligns, factors=False)
        with blocking.aligned(p.q) as q:
            blocking.form_q(p.a, p.tau, q)


def _qr(method: Method, planner: Planner, a: Matrix, r: Matrix, q: Matrix | None) -> None:
    if method.is_small:
        small.factor(planner.builder, planner.batch, a, r, None, q)
    else:
        widest = q if q and q.cols > a.cols else a
        Blocking(planner, widest, min(a.rows, a.cols), method.widest, method.aligns).qr(a, r, q)


def joins_right_hand_sides(p: QrProblem) -> bool:
    """Whether `b` goes through the factorization as further columns."""
    assert p.b
    return p.a.rows >= p.a.cols and p.b.cols <= max(p.a.cols, 32) and p.a.own_sizes(p.batch) == p.batch


def _lstsq(method: Method, p: QrProblem, planner: Planner) -> None:
    assert p.b and p.x and p.info
    builder, n = planner.builder, min(p.a.rows, p.a.cols)
    if joins_right_hand_sides(p):
        both = _triangulate_with(method, planner, p.a, p.b)
        r = both.block(0, 0, n, n)
        planner.substitute(Substitution(r, both.block(0, n, n, p.b.cols), p.x, p.batch, upper=True))
    else:
        a = p.a if p.a.rows >= p.a.cols else p.a.transposed
        blocking = Blocking(replace(planner, batch=a.own_sizes(p.batch)), a, n, method.widest)
        if method.is_small or not blocking.panels or p.b.cols > n:
            r = _solve_by_q(method, p, planner, blocking)
        else:
            r = _solve_by_reflectors(p, planner, blocking)
    rank.judge(builder, r, p.info, p.batch)


def _triangulate_with(method: Method, planner: Planner, a: Matrix, b: Matrix) -> Matrix:
    """A matrix whose first rows have R, and beside it those of `Q.mT @ b`."""
    builder, batch, cols = planner.builder, planner.batch, a.cols + b.cols
    blocking = Blocking(planner, a._replace(cols=cols), a.cols, method.widest)
    if method.is_small or not blocking.panels:
        both = columns(builder, a.dtype, batch, a.cols, cols)
        if method.is_small:
            small.launch(builder, batch, a, more=b, x=both)
        else:
            tall.triangulate(builder, batch, a, both, None, a.cols, b)
        return both
    both = columns(builder, a.dtype, batch, a.rows, cols)
    move(builder, a, both.block(0, 0, a.rows, a.cols), batch)
    move(builder, b, both.block(0, a.cols, a.rows, b.cols), batch)
    with builder:
        blocking.factor(both, both, columns(builder, a.dtype, batch, a.cols, 1), needs_reflectors=False)
    return both


def _solve_by_q(method: Method, p: QrProblem, planner: Planner, blocking: Blocking) -> Matrix:
    """`blocking` is of `a`, or of its transpose if that is the tall one. Returns R."""
    assert p.b and p.x
    a, builder = blocking.like, planner.builder
    q, r = (columns(builder, a.dtype, blocking.batch, rows, a.cols) for rows in (a.rows, a.cols))
    with builder:
        _qr(method, blocking.planner, a, r, q)
    if a is p.a:
        planner.multiply(Structure.DENSE, q.transposed, p.b, None, p.x, 1.0, two_levels=True)
        planner.substitute(Substitution(r, p.x, p.x, p.batch, upper=True))
    else:
        y = columns(builder, a.dtype, p.batch, a.cols, p.b.cols)
        planner.substitute(Substitution(r.transposed, p.b, y, p.batch))
        planner.multiply(Structure.DENSE, q, y, None, p.x, 1.0)
    return r


def _solve_by_reflectors(p: QrProblem, planner: Planner, blocking: Blocking) -> Matrix:
    """The same, with half the work and the memory for a large matrix."""
    assert p.b and p.x
    a, builder, n = blocking.like, planner.builder, blocking.count
    packed, tau = (columns(builder, a.dtype, blocking.batch, *shape) for shape in ((a.rows, n), (n, 1)))
    blocking.keep_triangles()
    blocking.factor(a, packed, tau)
    r = packed.block(0, 0, n, n)
    if a is p.a:
        y = columns(builder, a.dtype, p.batch, a.rows, p.b.cols)
        move(builder, p.b, y, p.batch)
        blocking.apply_q(planner, packed, tau, y, transposed=True)
        planner.substitute(Substitution(r, y.block(0, 0, n, y.cols), p.x, p.batch, upper=True))
    else:
        move(builder, None, p.x, p.batch)
        planner.substitute(Substitution(r.transposed, p.b, p.x.block(0, 0, n, p.x.cols), p.batch))
        blocking.apply_q(planner, packed, tau, p.x, transposed=False)
    return r
