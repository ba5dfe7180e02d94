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
MOST_WIDE_ROWS = 32  # of a matrix with more columns
_SHARED_BYTES = 2**15  # beyond which a block takes no further matrix


def fits(rows: int, cols: int) -> bool:
    return rows <= (HEIGHTS[-1] if cols <= MOST_COLUMNS else MOST_WIDE_ROWS)


def factor(
    builder: Builder, batch: tuple[int, ...], a: Matrix, x: Matrix, tau: Matrix | None, q: Matrix | None
) -> None:
    """`x` gets R, and the reflectors if there is a `tau`."""
    if a.cols > MOST_COLUMNS:  # the square comes last, since `x` may be `a`
        a, more = a.block(0, 0, a.rows, a.rows), a.block(0, a.rows, a.rows, a.cols - a.rows)
        launch(builder, batch, a, more=more, x=x)
        x = x.block(0, 0, a.rows, a.rows)
    launch(builder, batch, a, x=x, tau=tau, q=q)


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
    """See `QrSmall`. If `a` and `more` are too wide for a block, `x` gets only the columns of `more`."""
    dtype, more_cols = a.dtype, more.cols if more else 0
    height = next(rows for rows in HEIGHTS if a.rows <= rows)
    pieces = ceil_div(more_cols, MOST_COLUMNS - a.cols) if more else 1
    team = max(a.cols + ceil_div(more_cols, pieces), q.cols if q else 0)
    team_bytes = (2 * height + team * (a.rows | 1)) * dtype.itemsize + VECTOR_BYTES
    teams = max(min(32 // team, _SHARED_BYTES // team_bytes), 1)  # at most a warp of them shares barriers
    matrices = a, more, x, tau, q
    count = tau.rows if tau else min(a.rows, a.cols)
    sizes = a.rows, a.cols, more_cols, count, x.rows if x else 0, q.cols if q else 0, team, teams, pieces
    arguments = _Arguments(*[None] * 5, *map(Strides.of, matrices), batch, *sizes)
    written = zip(matrices, (False, False, True, bool(x), True), strict=True)
    values = tuple(each and each.pointer(batch, writes) for each, writes in written)
    label = f"{dtype_name(dtype)} up to {height} rows"
    code = program("solve_qr_small", _FILE, label, _Arguments, T=dtype, kRows=height)
    blocks, threads = ceil_div(math.prod(batch), teams) * pieces, 32 * ceil_div(team * teams, 32)
    shared_bytes = teams * team_bytes
    builder.launch(Launch(code, blocks, threads, arguments, values, shared_bytes, dependent_launch=True))
