"""Plans a whole call from a factorization, permutations and substitutions."""

import math

import torch

from ...._plan.builder import Builder
from ...._plan.matrix import Matrix, fit_batch, merge_batch
from ...._plan.move import move
from ...._products.problem import fold_batch_into_columns
from ...dispatch import BY_CUTLASS, BY_DEFAULT
from ...kernels.compose import SPARE_BYTES
from ...kernels.pieces import working_buffer
from ...kernels.recursive import Planner
from ...problem import Substitution
from ..problem import Elimination, Kind, LUProblem, Systems
from . import determinant, factor, permute, small_solve


def plan(kernel: str, p: LUProblem, builder: Builder) -> None:
    found, step = p.matrices, p.elimination
    if step:
        step = _with_buffers(kernel, p, step, builder)
        with builder:
            factor.plan(step, builder, kernel)
    if p.kind is Kind.PERMUTATION:
        permute.rows(builder, found["pivots"], found["b"], found["x"], p.batch, undo=p.transposed)
    elif p.kind is Kind.DETERMINANT:
        determinant.plan(p, builder)
    elif p.kind is not Kind.FACTORS:
        lu, pivots = (step.lu, step.pivots) if step else (found["lu"], found["pivots"])
        systems = Systems(lu, pivots, found.get("b"), found["x"], p.batch, p.transposed)
        if _is_one_launch(kernel, systems.x):
            small_solve.plan(systems, builder)
        else:
            (_solve_transposed if p.transposed else _solve if systems.b else _invert)(
                kernel, systems, builder
            )


def _is_one_launch(kernel: str, x: Matrix) -> bool:
    return kernel == "small" and x.rows <= small_solve.ORDERS[-1] and x.cols <= small_solve.MOST_COLUMNS


def _with_buffers(kernel: str, p: LUProblem, step: Elimination, builder: Builder) -> Elimination:
    """An inverse's factors lie in its result, unless one launch would read them as it writes that."""
    if p.kind is Kind.DETERMINANT:
        return step._replace(info=builder.matrix("info", torch.int32, p.batch, 1, 1, 1))
    if p.kind is Kind.INVERSE:
        n = step.a.cols
        lu = working_buffer(builder, step.lu, p.batch) if _is_one_launch(kernel, step.lu) else step.lu
        return step._replace(lu=lu, pivots=builder.matrix("pivots", torch.int32, p.batch, 1, n, n))
    return step


def _solve(kernel: str, step: Systems, builder: Builder) -> None:
    lu, pivots, b, x, batch, _ = step
    assert b
    permute.rows(builder, pivots, b, x, batch, undo=False)
    spare_bytes = SPARE_BYTES + math.prod(batch) * x.rows * x.cols * x.dtype.itemsize // 2
    _substitute(kernel, Substitution(lu, x, x, batch, unit=True), builder, spare_bytes)
    _substitute(kernel, Substitution(lu, x, x, batch, upper=True), builder, spare_bytes)


def _solve_transposed(kernel: str, step: Systems, builder: Builder) -> None:
    lu, pivots, b, x, batch, _ = step
    solved = working_buffer(builder, x, batch)
    if lu.own_sizes(batch) != batch:  # the batch of a copy can become more columns
        move(builder, b, solved, batch)
        b = solved
    _substitute(kernel, Substitution(lu.transposed, b, solved, batch), builder)
    _substitute(kernel, Substitution(lu.transposed, solved, solved, batch, upper=True, unit=True), builder)
    permute.rows(builder, pivots, solved, x, batch, undo=True)


def _invert(kernel: str, step: Systems, builder: Builder) -> None:
    """Solves for the identity before its rows are exchanged, whose zeros save a third of the work."""
    lu, pivots, _, x, batch, _ = step
    solved = working_buffer(builder, x, batch)
    _substitute(kernel, Substitution(lu, None, solved, batch, unit=True), builder)
    _substitute(kernel, Substitution(lu, solved, solved, batch, upper=True), builder)
    permute.rows(builder, pivots, solved.transposed, x.transposed, batch, undo=True)


def _substitute(kernel: str, step: Substitution, builder: Builder, spare_bytes: int = SPARE_BYTES) -> None:
    if step.b == step.x:
        sizes, matrices = fold_batch_into_columns(*merge_batch(step.batch, [step.a, step.x]))
        batch, (a, x), _ = fit_batch(sizes, matrices)
        step = step._replace(a=a, b=x, x=x, batch=batch)
    method = BY_CUTLASS if kernel == "cutlass_sm80" else BY_DEFAULT
    with builder:
        Planner(method, builder, step.batch, spare_bytes).substitute(step)
