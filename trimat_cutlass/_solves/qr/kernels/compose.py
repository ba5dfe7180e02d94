"""Plans a whole call from factorizations, formations of Q, substitutions and products."""

from ...._plan.builder import Builder
from ...._plan.matrix import Matrix
from ...._plan.move import move
from ...._products.problem import Structure
from ...dispatch import BY_BEST_STEPS
from ...kernels.pieces import triangle_band
from ...kernels.recursive import Planner
from ...problem import Substitution
from ..problem import Factorization, Formation, Kind, QrProblem
from . import rank
from .steps import factor, form_q


def plan(p: QrProblem, builder: Builder) -> None:
    if p.kind is Kind.GEQRF:
        assert p.x and p.tau
        factor(Factorization(p.a, p.x, p.tau, p.batch), builder)
    elif p.kind is Kind.HOUSEHOLDER_PRODUCT:
        assert p.tau and p.q
        form_q(Formation(p.a, p.tau, p.q, p.batch), builder)
    elif p.kind is Kind.QR:
        _qr(p, builder)
    else:
        _lstsq(p, builder)


def _columns(builder: Builder, like: Matrix, batch: tuple[int, ...], rows: int, cols: int) -> Matrix:
    return builder.matrix("columns", like.dtype, batch, cols, rows, rows).transposed


def _factored(builder: Builder, a: Matrix, batch: tuple[int, ...]) -> Factorization:
    x, tau = _columns(builder, a, batch, a.rows, a.cols), _columns(builder, a, batch, min(a.rows, a.cols), 1)
    factor(step := Factorization(a, x, tau, batch), builder)
    return step


def _qr(p: QrProblem, builder: Builder) -> None:
    assert p.x
    _, x, tau, batch = _factored(builder, p.a, p.batch)
    move(builder, None, p.x, batch)
    move(builder, x.block(0, 0, p.x.rows, x.cols), p.x, batch, triangle_band(p.x, upper=True))
    if p.q:
        form_q(Formation(x, tau, p.q, batch), builder)


def _lstsq(p: QrProblem, builder: Builder) -> None:
    assert p.b and p.x and p.info
    is_tall, own = p.a.rows >= p.a.cols, p.a.own_sizes(p.batch)
    _, x, tau, _ = _factored(builder, p.a if is_tall else p.a.transposed, own)
    q, r = _columns(builder, x, own, x.rows, x.cols), x.block(0, 0, x.cols, x.cols)
    form_q(Formation(x, tau, q, own), builder)
    planner = Planner(BY_BEST_STEPS, builder, p.batch, 0)
    if is_tall:
        planner.multiply(Structure.DENSE, q.transposed, p.b, None, p.x, 1.0)
        planner.substitute(Substitution(r, p.x, p.x, p.batch, upper=True))
    else:
        y = _columns(builder, x, p.batch, p.b.rows, p.b.cols)
        planner.substitute(Substitution(r.transposed, p.b, y, p.batch))
        planner.multiply(Structure.DENSE, q, y, None, p.x, 1.0)
    rank.judge(builder, r, p.info, p.batch)
