"""Transposes column-major scores and probabilities, which the kernels would move one element at a time."""

from collections.abc import Callable
from dataclasses import replace

from ..._plan.builder import Builder
from ..._plan.matrix import Matrix
from ..._plan.move import is_column_major, move
from ..problem import Attention, Kind
from .stored import buffer

Planner = Callable[[Attention, Builder], None]

_WORTH_A_LAUNCH = 2**15  # scores


def by_rows(plan: Planner) -> Planner:
    def plan_by_rows(p: Attention, builder: Builder) -> None:
        def copy_for(x: Matrix) -> Matrix | None:
            is_slow = x.cols > 1 and is_column_major(x) and p.batch_count * x.rows * x.cols >= _WORTH_A_LAUNCH
            return buffer(builder, x.dtype, p.batch, x.rows, x.cols) if is_slow else None

        if p.kind is Kind.SOFTMAX and (scores := copy_for(p.q)):
            move(builder, p.q, scores, p.batch, band=(-p.queries, p.diagonal))
            p = replace(p, q=scores)
        if p.kind is not Kind.ATTENTION and (probs := copy_for(p.out)):
            plan(replace(p, out=probs), builder)
            move(builder, probs, p.out, p.batch)
        else:
            plan(p, builder)

    return plan_by_rows
