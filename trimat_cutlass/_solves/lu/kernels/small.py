"""`small`: a lane for each row, by custom_kernels/solves/lu/small.cu."""

import math

from ...._plan.builder import Builder
from ...._plan.kernel import ceil_div
from ..problem import Elimination
from .launches import elimination_launch, elimination_program

SIDES = (4, 8, 16, 32)
_THREADS = 128


def factor(step: Elimination, builder: Builder) -> None:
    side = next(x for x in SIDES if x >= max(step.lu.rows, step.lu.cols))
    code = elimination_program(step, "small", f"up to {side}", kSide=side, kThreads=_THREADS)
    builder.launch(elimination_launch(step, code, ceil_div(math.prod(step.batch) * side, _THREADS), _THREADS))
