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
_PAUSE = 8
_ROLLED = False


class Strip(NamedTuple):
    """What a thread keeps."""

    rows: int
    cols: int
    blocks_per_sm: int

    def warps(self, rows: int) -> int:
        return ceil_div(rows, 32 * self.rows)


STRIPS = {
    torch.float32: (Strip(4, 8, 2), Strip(8, 8, 2), Strip(16, 8, 1)),
    torch.float64: (Strip(4, 8, 2), Strip(8, 8, 1), Strip(16, 4, 1)),
}
# Clocks to apply one reflector: those that a block waits, and a warp's instructions besides its FMAs.
_LATENCY, _OVERHEAD = 330, 90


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


def step_clocks(dtype: torch.dtype, rows: int, cols: int, matrices: int, card: Card) -> tuple[float, Strip]:
    """The time in which all jobs apply one reflector, with the strip that takes the least."""

    def clocks(strip: Strip) -> float:
        warps = strip.warps(rows)
        turns = max(ceil_div(warps, 4), warps * matrices * ceil_div(cols, strip.cols) / (4 * card.sm_count))
        return _LATENCY + turns * (strip.rows * strip.cols // 2 + _OVERHEAD // 4) * dtype.itemsize

    return min((clocks(x), x) for x in STRIPS[dtype] if x.warps(rows) <= _WARPS)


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
    _, strip = step_clocks(a.dtype, rows, x.cols, factored, builder.card)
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
    _, strip = step_clocks(q.dtype, reflectors.rows, q.cols, factored, builder.card)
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
        _PAUSE,
    )
    reads = (x and x.pointer(batch) for x in (source, more))
    writes = (x and x.pointer(batch, writes=True) for x in (target, tau))
    config = {"kRows": strip.rows, "kCols": strip.cols, "kWarps": _WARPS, "kBlocksPerSM": strip.blocks_per_sm}
    label = f"{dtype_name(dtype)} {strip.rows}x{strip.cols}"
    code = program("solve_qr_panel", _FILE, label, _Arguments, T=dtype, kRolled=_ROLLED, **config)
    blocks = units * (ceil_div(cols, strip.cols) + ceil_div(more_cols, strip.cols))
    shared_bytes = DATAFLOW_SHARED_BYTES + 2 * strip.cols * (_WARPS + 1) * dtype.itemsize
    threads, values = 32 * strip.warps(leaves.rows), (*reads, *writes, *memory)
    builder.launch(Launch(code, blocks, threads, arguments, values, shared_bytes, dependent_launch=True))
