"""`small`: short matrices with a column for each thread, by custom_kernels/solves/qr/small.cu."""

import math

from ...._jit.spec import Launch
from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.matrix import VECTOR_BYTES, Matrix
from ...._plan.program import program
from ...._plan.structs import cuda_struct

_FILE = "solves/qr/small.cu"
_Arguments = cuda_struct(_FILE, "QrSmall")
HEIGHTS = (16, 64)
MOST_COLUMNS = 128
_SHARED_BYTES = 2**15  # beyond which a block takes no further matrix


def fits(rows: int, cols: int) -> bool:
    return rows <= HEIGHTS[-1] and cols <= MOST_COLUMNS


def launch(
    builder: Builder,
    batch: tuple[int, ...],
    a: Matrix,
    *,
    more: Matrix | None = None,
    x: Matrix | None = None,
    tau: Matrix | None = None,
    q: Matrix | None = None,
) -> None:
    """`x` gets R, and the reflectors if there is a `tau`. Without `x`, `a` and `tau` have them already."""
    dtype, more_cols = a.dtype, more.cols if more else 0
    height = next(rows for rows in HEIGHTS if a.rows <= rows)
    team = max(a.cols + more_cols, q.cols if q else 0)
    team_bytes = (2 * height + team * (a.rows | 1)) * dtype.itemsize + VECTOR_BYTES
    teams = max(
        min(32 // team, _SHARED_BYTES // team_bytes), 1
    )  # only the matrices of one warp share barriers
    matrices = a, more, x, tau, q
    count = tau.rows if tau else min(a.rows, a.cols)
    sizes = a.rows, a.cols, more_cols, count, x.rows if x else 0, q.cols if q else 0, team, teams
    arguments = _Arguments(*[None] * 5, *map(Strides.of, matrices), batch, *sizes)
    written = False, False, True, bool(x), True
    values = tuple(
        each and each.pointer(batch, writes) for each, writes in zip(matrices, written, strict=True)
    )
    label = f"{dtype_name(dtype)} up to {height} rows"
    code = program("solve_qr_small", _FILE, label, _Arguments, T=dtype, kRows=height)
    blocks, threads = ceil_div(math.prod(batch), teams), 32 * ceil_div(team * teams, 32)
    builder.launch(
        Launch(code, blocks, threads, arguments, values, teams * team_bytes, dependent_launch=True)
    )
