"""Factors single columns, by custom_kernels/solves/qr/column.cu, and single rows, which need no reflector."""

import math

from ...._jit.spec import Launch
from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.matrix import Matrix
from ...._plan.move import move
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ..problem import QrProblem

_FILE = "solves/qr/column.cu"
_Arguments = cuda_struct(_FILE, "QrColumn")
_THREADS = 256
_RUN = 8


def serves(p: QrProblem) -> bool:
    """A warp or a thread for each column would be idle or alone. It forms no Q."""
    return not (p.q or p.b) and (p.a.rows == 1 or (p.a.cols == 1 and p.a.rows <= 32 * _RUN))


def factor(builder: Builder, batch: tuple[int, ...], a: Matrix, x: Matrix, tau: Matrix | None) -> None:
    if a.cols > 1:
        move(builder, a, x, batch)
        if tau:
            move(builder, None, tau, batch)
        return
    log_lanes = (ceil_div(a.rows, _RUN) - 1).bit_length()
    arguments = _Arguments(None, None, None, *map(Strides.of, (a, x, tau)), batch, a.rows, log_lanes)
    values = a.pointer(batch), x.pointer(batch, writes=True), tau and tau.pointer(batch, writes=True)
    code = program("solve_qr_column", _FILE, dtype_name(a.dtype), _Arguments, T=a.dtype, kRun=_RUN)
    blocks = ceil_div(math.prod(batch) << log_lanes, _THREADS)
    builder.launch(Launch(code, blocks, _THREADS, arguments, values, dependent_launch=True))
