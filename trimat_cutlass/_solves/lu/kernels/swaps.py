"""Applies a panel's row interchanges, by custom_kernels/solves/lu/swaps.cu."""

import math

from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ...kernels.pieces import Range
from ..problem import Elimination

MOST_STEPS = 1024  # a thread for each
# In a turn, unless they are staged. They divide the columns of every job, and fit a thread's registers.
_COLUMNS = {4: 8, 8: 8, 16: 4}  # by the bytes of an element
_DENSE_BYTES = 128  # of a column, for each step. With no more, most of it would be touched anyway.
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
    column_bytes, table_bytes = x.rows * x.dtype.itemsize, 12 * buckets
    staged_bytes = table_bytes + column_bytes
    is_dense = x.rows > MOST_STEPS and column_bytes <= _DENSE_BYTES * steps
    is_staged = is_dense and staged_bytes <= builder.card.shared_bytes
    columns, shared_bytes = (1, staged_bytes) if is_staged else (_COLUMNS[x.dtype.itemsize], table_bytes)

    runs = ceil_div(lu.cols, columns)
    per_sm = min(_THREADS_PER_SM // threads, builder.card.shared_bytes // shared_bytes, 32)
    turns = min(ceil_div(math.prod(batch) * runs, 2 * per_sm * builder.card.sm_count), runs)
    label = dtype_name(lu.dtype) + ", staged" * is_staged
    config = {"kColumns": columns, "kStaged": is_staged}
    code = program("solve_lu_swaps", "solves/lu/swaps.cu", label, _Arguments, T=lu.dtype, **config)
    numbers = x.rows, lu.cols, steps, before + panel.start, *panel, job_cols, buckets, turns
    arguments = _Arguments(None, None, Strides.of(x), Strides.of(pivots), batch, *numbers)
    values = x.pointer(batch, writes=True), pivots.pointer(batch)
    blocks = math.prod(batch) * ceil_div(runs, turns)
    builder.launch_helper(code, blocks, threads, arguments, values, shared_bytes)
