"""`vector`: one system at a time on ordinary cores, by custom_kernels/solves/vector.cu."""

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..problem import Substitution
from .launches import CHAIN_SHARED_BYTES, launch, program
from .move import is_column_major

_MOST_WARPS = 4
_RING_BYTES = 16  # for each element of a square


def _warps(n: int) -> int:
    return min(ceil_div(n, 32), _MOST_WARPS)


def blocks(n: int, systems: int) -> int:
    return systems * ceil_div(n, 32 * _MOST_WARPS)


def signal_bytes(n: int, systems: int, itemsize: int) -> int:
    """Every entry that one block hands to the next takes twice its own size."""
    handed_on = (blocks(n, systems) - systems) * 32 * _MOST_WARPS
    return handed_on and 2 * itemsize * (1 + handed_on)


def substitute(step: Substitution, builder: Builder) -> None:
    n, itemsize = step.a.rows, step.x.dtype.itemsize
    warps, stages = _warps(n), _RING_BYTES // itemsize
    row_major, square = not is_column_major(step.a), 32 * (32 + VECTOR_BYTES // itemsize)
    elements = 32 * _MOST_WARPS + warps * min(stages, ceil_div(n, 32)) * square
    members = {"kStages": stages, "kRowMajor": row_major, "kReversed": step.upper, "kSquareElements": square}
    launch(
        builder,
        step,
        program("vector", step.x.dtype, "mk"[row_major] + " upper" * step.upper, **members),
        blocks(n, step.systems),
        32 * (warps + (n > 32 * _MOST_WARPS)),
        CHAIN_SHARED_BYTES + elements * itemsize,
        signal_bytes(n, step.systems, itemsize),
    )
