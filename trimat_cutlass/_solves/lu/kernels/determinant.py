"""Multiplies the pivots, by custom_kernels/solves/lu/determinant.cu."""

import math

from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ..problem import LUProblem

_THREADS = 128
_Arguments = cuda_struct("solves/lu/determinant.cu", "Determinant")


def plan(p: LUProblem, builder: Builder) -> None:
    lu, pivots, sign, logarithm = (p.matrices[slot] for slot in ("lu", "pivots", "sign", "x"))
    lanes = next((lanes for lanes in (1, 2, 4, 8, 16) if lu.rows <= lanes), 32)
    file = "solves/lu/determinant.cu"
    code = program("solve_lu_determinant", file, dtype_name(p.dtype), _Arguments, T=p.dtype)
    arguments = _Arguments(*[None] * 4, *map(Strides.of, (lu, pivots, sign)), p.batch, lu.rows, lanes)
    results = (x.pointer(p.batch, writes=True) for x in (sign, logarithm))
    values = lu.pointer(p.batch), pivots.pointer(p.batch), *results
    builder.launch_helper(code, ceil_div(math.prod(p.batch) * lanes, _THREADS), _THREADS, arguments, values)
