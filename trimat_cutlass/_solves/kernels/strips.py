"""`strips`: a block solves for a few right-hand sides whole, by custom_kernels/solves/strips.cu."""

import math

import torch

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.move import is_column_major
from ..problem import Substitution
from .launches import launch, solve_program

# So many entries of 32 systems fit in registers.
MOST_ORDER = {torch.float32: 512, torch.float64: 256, torch.complex64: 256, torch.complex128: 128}
_THREADS = 384
SLAB = 16  # systems
_STAGES = 5


def _shared_bytes(dtype: torch.dtype, row_major: bool, stages: int) -> int:
    order, vector = MOST_ORDER[dtype], VECTOR_BYTES // dtype.itemsize
    group, columns = 32 * (8 + vector), 8 * (order + (0 if row_major else vector))
    columns += order * (row_major and vector == 1)
    return (4 * group + order + stages * columns) * dtype.itemsize + 32 * 4


def _blocks(step: Substitution, slabs: int) -> int:
    return math.prod(step.batch) * ceil_div(step.x.cols, slabs * SLAB)


def run_at_once(step: Substitution, card: Card) -> bool:
    return _blocks(step, 2) <= card.sm_count


def _slabs(step: Substitution, card: Card) -> int:
    """Narrow strips have the shorter critical path, and wide ones read the triangle half as often."""
    return 2 if step.x.cols > SLAB and _blocks(step, 1) > card.sm_count else 1


def substitute(step: Substitution, builder: Builder) -> None:
    dtype, row_major = step.x.dtype, not is_column_major(step.a)
    stages = _STAGES - (_shared_bytes(dtype, row_major, _STAGES) > builder.card.shared_bytes)
    slabs, shared_bytes = _slabs(step, builder.card), _shared_bytes(dtype, row_major, stages)
    code = solve_program(
        step,
        "strips",
        f"{'mk'[row_major]}{' upper' * step.upper} by {slabs * SLAB}",
        kOrder=MOST_ORDER[dtype],
        kSystems=slabs * SLAB,
        kStages=stages,
        kRowMajor=row_major,
        kReversed=step.upper,
        kSharedBytes=shared_bytes,
    )
    launch(builder, step, code, _blocks(step, slabs), _THREADS, shared_bytes)
