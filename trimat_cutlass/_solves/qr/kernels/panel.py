"""Makes or applies the reflectors of a panel in one launch, by custom_kernels/solves/qr/panel.cu."""

import math
from typing import NamedTuple

import torch

from ...._jit.spec import Card, Launch, Pointer
from ...._plan.builder import Builder
from ...._plan.kernel import LINE_BYTES, Strides, ceil_div, dtype_name
from ...._plan.matrix import VECTOR_BYTES, Matrix
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ...kernels.launches import DATAFLOW_SHARED_BYTES, zeros

_FILE = "solves/qr/panel.cu"
_Arguments = cuda_struct(_FILE, "QrPanel")
_WARPS = 8
MOST_ROWS = 4096
_GROUP_BYTES = 24 * 2**20  # of reflectors that running jobs read, and that L2 should keep


class Strip(NamedTuple):
    """What a thread keeps, and its nanoseconds on an H200."""

    rows: int
    cols: int
    blocks_per_sm: int
    applying: int  # one reflector, for each warp on a scheduler
    making: int  # what a column of the critical path takes besides

    def warps(self, rows: int) -> int:
        return ceil_div(rows, 32 * self.rows)


STRIPS = {
    torch.float32: (Strip(4, 8, 2, 110, 190), Strip(8, 8, 2, 150, 280), Strip(16, 8, 1, 250, 330)),
    torch.float64: (Strip(4, 8, 2, 230, 280), Strip(8, 4, 2, 180, 470), Strip(16, 4, 1, 270, 700)),
}
_THIN = Strip(4, 4, 3, 75, 170)  # for matrices that have no more columns
_SUM_NANOSECONDS = 175


class Leaves(NamedTuple):
    """Runs of rows that are factored apart. The first, of `head` rows, is only copied."""

    pieces: int
    head: int
    rows: int


class Reflectors(NamedTuple):
    """Written out in a buffer, as in custom_kernels/solves/qr/reflectors.cuh."""

    memory: Pointer
    dtype: torch.dtype
    rows: int
    cols: int

    @property
    def pitch(self) -> int:
        return pitch_for(self.rows, self.dtype)

    def matrix(self, batch: tuple[int, ...]) -> Matrix:
        area = self.pitch * self.cols
        steps = tuple(area * math.prod(batch[axis + 1 :]) * (size > 1) for axis, size in enumerate(batch))
        whole = Matrix(self.memory.slot, self.dtype, self.rows, self.cols, 1, self.pitch, steps, aligned=True)
        return whole.block(0, 0, self.rows, self.cols)


def pitch_for(rows: int, dtype: torch.dtype) -> int:
    multiple = LINE_BYTES if rows >= 512 else 2 * VECTOR_BYTES
    return ceil_div(rows * dtype.itemsize + 2 * VECTOR_BYTES, multiple) * multiple // dtype.itemsize


def best_strip(like: Matrix, rows: int, matrices: int, card: Card, forward: bool) -> tuple[float, Strip]:
    """For the dtype and the columns of `like`. It comes after its nanoseconds for each reflector."""

    def time(strip: Strip) -> float:
        warps, jobs = strip.warps(rows), matrices * ceil_div(like.cols, strip.cols)
        turns = max(ceil_div(warps, 4), warps * jobs / (4 * card.sm_count))
        return _SUM_NANOSECONDS + turns * strip.applying + forward * strip.making

    strips = *STRIPS[like.dtype], *[_THIN] * (like.cols <= _THIN.cols)
    return min((time(x), x) for x in strips if x.warps(rows) <= _WARPS)


def factor(
    builder: Builder,
    batch: tuple[int, ...],
    a: Matrix,
    x: Matrix,
    count: int,
    *,
    more: Matrix | None = None,
    tau: Matrix | None = None,
    packs: bool = False,
    keeps: bool = False,
    leaves: Leaves | None = None,
) -> Reflectors | None:
    """`x` gets the first rows of `a` and `more`, side by side, after `count` reflections.

    With `packs`, it has the reflectors below its diagonal. With `keeps`, they are also returned.
    """
    rows = leaves.rows if leaves else a.rows
    factored = math.prod(batch) * (leaves.pieces - 1 if leaves else 1)
    _, strip = best_strip(x, rows, factored, builder.card, forward=True)
    size = factored * count * pitch_for(rows, a.dtype) * a.dtype.itemsize
    memory = tickets = None
    if more or a.cols > strip.cols:
        cleared = zeros(builder, size + 4)
        memory, tickets = cleared._replace(size=size), cleared._replace(offset=size, size=4)
    elif keeps:
        memory = builder.buffer("reflectors", size)._replace(writes=True)
    _launch(builder, batch, strip, (a, more, x, tau), (memory, tickets), count, leaves, packs=packs)
    return memory and Reflectors(memory._replace(writes=False), a.dtype, rows, count)


def form(
    builder: Builder,
    batch: tuple[int, ...],
    reflectors: Reflectors,
    triangle: Matrix | None,
    q: Matrix,
    leaves: Leaves | None = None,
) -> None:
    """`q` gets the product of the reflectors with an upper triangle above zeros, or with the identity."""
    factored = math.prod(batch) * (leaves.pieces - 1 if leaves else 1)
    _, strip = best_strip(q, reflectors.rows, factored, builder.card, forward=False)
    matrices, memory = (triangle, None, q, None), (reflectors.memory, None)
    _launch(builder, batch, strip, matrices, memory, reflectors.cols, leaves, backward=True)


def _vectors(x: Matrix | None) -> int:
    """The value of `Vectors` in strip.cuh."""
    return 0 if x is None else 1 if x.transposed.vector_rows else 2 * x.vector_rows


def _launch(
    builder: Builder,
    batch: tuple[int, ...],
    strip: Strip,
    matrices: tuple[Matrix | None, Matrix | None, Matrix, Matrix | None],
    memory: tuple[Pointer | None, Pointer | None],
    count: int,
    leaves: Leaves | None,
    backward: bool = False,
    packs: bool = False,
) -> None:
    source, more, target, tau = matrices
    long, short = (target, source or target) if backward else (source or target, target)
    dtype, more_cols = target.dtype, more.cols if more else 0
    leaves, cols = leaves or Leaves(1, short.rows, long.rows), target.cols - more_cols
    pitch, units = pitch_for(leaves.rows, dtype), math.prod(batch) * leaves.pieces
    groups = ceil_div(units * count * pitch * dtype.itemsize, _GROUP_BYTES)
    arguments = _Arguments(
        *[None] * 6,
        *map(Strides.of, matrices),
        batch,
        *(long.rows, leaves.head, cols, more_cols, count, pitch, leaves.pieces, leaves.rows),
        *(ceil_div(units, groups), backward, packs),
        *map(_vectors, matrices[:3]),
    )
    reads = (x and x.pointer(batch) for x in (source, more))
    writes = (x and x.pointer(batch, writes=True) for x in (target, tau))
    config = {"kRows": strip.rows, "kCols": strip.cols, "kWarps": _WARPS, "kBlocksPerSM": strip.blocks_per_sm}
    label = f"{dtype_name(dtype)} {strip.rows}x{strip.cols}"
    code = program("solve_qr_panel", _FILE, label, _Arguments, T=dtype, **config)
    blocks = units * (ceil_div(cols, strip.cols) + ceil_div(more_cols, strip.cols))
    shared_bytes = DATAFLOW_SHARED_BYTES + 2 * strip.cols * (_WARPS + 1) * dtype.itemsize
    threads, values = 32 * strip.warps(leaves.rows), (*reads, *writes, *memory)
    builder.launch(Launch(code, blocks, threads, arguments, values, shared_bytes, dependent_launch=True))
