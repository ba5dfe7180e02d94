"""Solves with small factors in one launch, by custom_kernels/solves/lu/small_solve.cu."""

import math

from ...._jit.spec import Launch
from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ..problem import Systems

ORDERS = (4, 8, 16, 32)
# With more, a thread for each right-hand side is faster, though that takes four launches.
MOST_COLUMNS = 64
_THREADS = 128
_COLUMNS = 4  # that the lanes of a matrix solve together, unless there is only one
_Arguments = cuda_struct("solves/lu/small_solve.cu", "FactoredSystems")


def plan(step: Systems, builder: Builder) -> None:
    lu, pivots, b, x, batch, transposed = step
    order, columns = next(order for order in ORDERS if x.rows <= order), _COLUMNS if x.cols > 1 else 1
    label, file = f"{dtype_name(x.dtype)} up to {order} by {columns}", "solves/lu/small_solve.cu"
    code = program("solve_lu_small_solve", file, label, _Arguments, T=x.dtype, kOrder=order, kColumns=columns)
    strides = map(Strides.of, (lu.transposed if transposed else lu, pivots, b, x))
    conjugates = lu.conj, bool(b and b.conj)
    arguments = _Arguments(*[None] * 4, *strides, batch, x.rows, x.cols, transposed, *conjugates)
    values = lu.pointer(batch), pivots.pointer(batch), b and b.pointer(batch), x.pointer(batch, writes=True)
    blocks = ceil_div(math.prod(batch) * ceil_div(x.cols, columns) * order, _THREADS)
    builder.launch(Launch(code, blocks, _THREADS, arguments, values, dependent_launch=True))
