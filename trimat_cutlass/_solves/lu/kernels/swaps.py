"""Applies a panel's row interchanges, by custom_kernels/solves/lu/swaps.cu."""

import math

from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ...kernels.pieces import Range
from ..problem import Elimination

MOST_STEPS = 1024
_COLUMNS = 8  # which divides the columns of every job
_THREADS_PER_SM = 2048
_Arguments = cuda_struct("solves/lu/swaps.cu", "Swaps")


def apply(step: Elimination, builder: Builder, before: int, panel: Range, job_cols: int) -> None:
    """To all columns of `step.lu`. In the panel, each run of `job_cols` has had those up to its own end."""
    lu, batch, steps = step.lu, step.batch, min(panel.size, step.lu.rows - panel.start)
    if steps <= job_cols and panel.size == lu.cols:
        return
    x = lu.block(panel.start, 0, lu.rows - panel.start, lu.cols)
    pivots = step.pivots.block(0, panel.start, 1, steps)
    threads, buckets = 32 * ceil_div(steps, 32), max(32, 1 << (steps - 1).bit_length())
    runs, resident = ceil_div(lu.cols, _COLUMNS), builder.card.sm_count * min(_THREADS_PER_SM // threads, 32)
    turns = min(ceil_div(math.prod(batch) * runs, 2 * resident), runs)
    code = program(
        "solve_lu_swaps",
        "solves/lu/swaps.cu",
        dtype_name(lu.dtype),
        _Arguments,
        T=lu.dtype,
        kColumns=_COLUMNS,
    )
    numbers = lu.cols, steps, before + panel.start, *panel, job_cols, buckets, turns
    arguments = _Arguments(None, None, Strides.of(x), Strides.of(pivots), batch, *numbers)
    values = x.pointer(batch, writes=True), pivots.pointer(batch)
    builder.launch_helper(
        code, math.prod(batch) * ceil_div(runs, turns), threads, arguments, values, 12 * buckets
    )
