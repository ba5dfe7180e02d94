"""A narrow panel of any height, by custom_kernels/solves/lu/tall.cu."""

import math

from ...._jit.spec import Pointer
from ...._plan.builder import Builder
from ...._plan.kernel import ceil_div
from ..problem import Elimination
from .launches import elimination_launch, elimination_program

WIDTH = 16
_THREADS = 256
_SHARED_BYTES = 1024
_BLOCKS_PER_SM = 2


def factor(step: Elimination, builder: Builder, before: int, signals: Pointer) -> None:
    """In place. It has at most `WIDTH` columns, and no more than rows."""
    matrices, resident = math.prod(step.batch), _BLOCKS_PER_SM * builder.card.sm_count
    chunk_rows = _THREADS * ceil_div(step.lu.rows, _THREADS * max(resident // matrices, 1))
    chunks, proposal_bytes = ceil_div(step.lu.rows, chunk_rows), 16 + WIDTH * step.lu.dtype.itemsize
    code = elimination_program(
        step,
        "tall",
        kWidth=WIDTH,
        kThreads=_THREADS,
        kProposalBytes=proposal_bytes,
        kSharedBytes=_SHARED_BYTES,
    )
    with builder:
        proposals = builder.buffer("proposals", 2 * matrices * (chunks + 1) * proposal_bytes)
        sizes = min(2 * matrices * chunks, resident), _THREADS, _SHARED_BYTES
        numbers = {"before": before, "chunks": chunks, "chunk_rows": chunk_rows}
        builder.launch(
            elimination_launch(step, code, *sizes, signals, proposals._replace(writes=True), **numbers)
        )
