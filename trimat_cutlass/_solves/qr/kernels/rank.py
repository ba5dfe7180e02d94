"""Finds the triangles whose rank is deficient to working precision, by custom_kernels/solves/qr/rank.cu.

The diagonal of an unpivoted R can hide any condition number, so this takes a step of inverse iteration.
"""

import math

from ...._plan.builder import Builder
from ...._plan.kernel import MAX_BLOCKS, Strides, ceil_div, dtype_name
from ...._plan.matrix import Matrix
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ...dispatch import BY_BEST_STEPS
from ...kernels.recursive import Planner
from ...problem import Substitution
from ..problem import least_singular_value

_WARPS, _LANES = 4, 32
_FILE = "solves/qr/rank.cu"
_Arguments = cuda_struct(_FILE, "RankEstimate")


def judge(builder: Builder, r: Matrix, info: Matrix, batch: tuple[int, ...]) -> None:
    """Fills `info` for the upper triangle of the square `r`, which may broadcast, and may be overwritten."""
    n, own = r.rows, r.own_sizes(batch)
    if n <= _LANES:
        _launch(builder, r, None, info, batch)
        return
    with builder:
        vectors = builder.matrix("iterates", r.dtype, own, 2, n, n).transposed
        y, z = vectors.block(0, 0, n, 1), vectors.block(0, 1, n, 1)
        _launch(builder, r, vectors, None, own)
        planner = Planner(BY_BEST_STEPS, builder, own, 0)
        planner.substitute(Substitution(r.transposed, y, y, own))
        planner.substitute(Substitution(r, y, z, own, upper=True))
        _launch(builder, r, vectors, info, batch)


def _launch(
    builder: Builder, r: Matrix, vectors: Matrix | None, info: Matrix | None, batch: tuple[int, ...]
) -> None:
    code = program("solve_qr_rank", _FILE, dtype_name(r.dtype), _Arguments, T=r.dtype)
    numbers = least_singular_value(r.dtype), r.rows, info.cols if info else 0
    arguments = _Arguments(None, None, None, *map(Strides.of, (r, vectors, info)), batch, *numbers)
    scaled = [x and x.pointer(batch, writes=not info) for x in (r, vectors)]
    blocks = min(ceil_div(math.prod(batch) * (1 if info else r.rows), _WARPS), MAX_BLOCKS)
    builder.launch_helper(
        code, blocks, _LANES * _WARPS, arguments, (*scaled, info and info.pointer(batch, writes=True))
    )
