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

_WARPS = 4
_FILE = "solves/qr/rank.cu"
_Arguments = cuda_struct(_FILE, "RankEstimate")


def judge(builder: Builder, r: Matrix, info: Matrix, batch: tuple[int, ...]) -> None:
    """Fills `info` for the upper triangle of the square `r`, which may broadcast, and is overwritten."""
    n, own = r.rows, r.own_sizes(batch)
    code = program("solve_qr_rank", _FILE, dtype_name(r.dtype), _Arguments, T=r.dtype)
    with builder:
        vectors = builder.matrix("iterates", r.dtype, own, 2, n, n).transposed
        y, z = vectors.block(0, 0, n, 1), vectors.block(0, 1, n, 1)

        def launch(result: Matrix | None, sizes: tuple[int, ...], warps: int) -> None:
            numbers = least_singular_value(r.dtype), n, info.cols
            arguments = _Arguments(None, None, None, *map(Strides.of, (r, vectors, result)), sizes, *numbers)
            scaled = [x.pointer(sizes, writes=not result) for x in (r, vectors)]
            values = (*scaled, result and result.pointer(sizes, writes=True))
            blocks = min(ceil_div(math.prod(sizes) * warps, _WARPS), MAX_BLOCKS)
            builder.launch_helper(code, blocks, 32 * _WARPS, arguments, values)

        launch(None, own, n)
        planner = Planner(BY_BEST_STEPS, builder, own, 0)
        planner.substitute(Substitution(r.transposed, y, y, own))
        planner.substitute(Substitution(r, y, z, own, upper=True))
        launch(info, batch, 1)
