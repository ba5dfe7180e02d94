"""The squared residuals of least squares, by custom_kernels/solves/qr/residuals.cu."""

import math

from ...._plan.kernel import MAX_BLOCKS, Strides, ceil_div, dtype_name
from ...._plan.matrix import Matrix
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ...._products.problem import Structure
from ...kernels.recursive import Planner
from .buffers import columns

_WARPS, _PART_ROWS = 4, 256
# Up to here, the kernel forms a @ x by itself: the terms of an entry, and those of a row.
_MOST_TERMS, _MOST_IN_A_ROW = 32, 512
_FILE = "solves/qr/residuals.cu"
_Arguments = cuda_struct(_FILE, "Residuals")


def plan(planner: Planner, a: Matrix, x: Matrix, b: Matrix, result: Matrix) -> None:
    """The row `result` gets the squared norm of each column of `b - a @ x`."""
    builder, batch, terms, squares = planner.builder, planner.batch, a.cols, True
    code = program("solve_qr_residuals", _FILE, dtype_name(a.dtype), _Arguments, T=a.dtype)
    if terms > _MOST_TERMS or terms * b.cols > _MOST_IN_A_ROW:
        given, b, terms = b, columns(builder, a.dtype, batch, b.rows, b.cols), 0
        planner.multiply(Structure.DENSE, a, x, given, b, -1.0, 1.0)
    while b is not result:
        parts = ceil_div(b.rows, _PART_ROWS)
        sums = result if parts == 1 else columns(builder, a.dtype, batch, parts, b.cols)
        numbers = b.rows, terms, b.cols, _PART_ROWS, parts, squares
        arguments = _Arguments(*[None] * 4, *map(Strides.of, (a, x, b, sums)), batch, *numbers)
        values = (*(each.pointer(batch) for each in (a, x, b)), sums.pointer(batch, writes=True))
        blocks = min(ceil_div(math.prod(batch) * parts * b.cols, _WARPS), MAX_BLOCKS)
        builder.launch_helper(code, blocks, 32 * _WARPS, arguments, values)
        b, terms, squares = sums, 0, False
