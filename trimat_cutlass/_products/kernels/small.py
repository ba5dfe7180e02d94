"""`sm80_small`: tensor cores for small or thin matrices, without a pipeline."""

import ctypes
import functools
import itertools

import torch

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Kernel, ceil_div, config_struct, dtype_name
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..problem import TRIANGULAR_B, Product, Structure
from .arguments import ProductArguments, product_values
from .effort import Effort, in_whole_waves, runs_along_k, work_share
from .engine import LAYOUT_CHECKS, engine_arguments, extras, precision, size_refusal
from .features import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES
from .schedule import Schedule

_TILE = 16
TILES = ((16, 16), (32, 32), (16, 64))  # of a warp
_WARPS = 4
# It shares no operand between warps, and adds float32 up in one chain.
_MAX_K = 512
_COMPACT_SIDE = 64
_COMPACT_SHARED_BYTES = 64 << 10


class _CompactArguments(ctypes.Structure):
    _fields_ = (
        ("product", ProductArguments),
        *((name, ctypes.c_int32) for name in ("a_bytes", "b_bytes", "d_bytes")),
        *((name, ctypes.c_int32) for name in ("b_offset", "d_offset", "matrix_bytes")),
    )


_COMPACT_CHECKS = LAYOUT_CHECKS + layout_checks(_CompactArguments, "trimat::sm80::CompactArguments")


def _limit(p: Product, card: Card) -> str | None:
    if p.k > _MAX_K:
        return f"it is for sums of at most {_MAX_K} terms"
    return size_refusal(p)


def _plan(tile: tuple[int, int] | None, p: Product, builder: Builder) -> None:
    card = builder.card
    builder.launch(
        _compact_launch(p, card)
        if tile is None and is_compact(p, card)
        else _direct_launch(p, card, tile or TILES[0])
    )


def _program(p: Product, name: str, checks: str, rows: int, cols: int, stores_rows: bool = False) -> Program:
    config = config_struct(
        In=p.dtype,
        Out=p.d.dtype,
        kTriangularB=p.triangular_b,
        k3xTF32=p.dtype in (torch.float32, torch.complex64) and not p.tf32,
        kThreads=32 * _WARPS,
        kRows=rows,
        kCols=cols,
        kStoresRows=stores_rows,
    )
    label = f"{rows}x{cols} {'tf32' if p.tf32 else dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}"
    label += extras(p.triangular_b) + ", rows" * stores_rows
    return Program(f"trimat_sm80_{name}", label, config + f'#include "products/sm80_{name}.cu"\n' + checks)


def stores_rows(p: Product, tile: tuple[int, int]) -> bool:
    return tile == (16, 64) and p.d.dtype.itemsize <= 4 and p.d.row_major and not p.mirrors


def _direct_launch(p: Product, card: Card, tile: tuple[int, int]) -> Launch:
    rows, cols = ceil_div(p.m, tile[0]), ceil_div(p.n, tile[1])
    schedule = Schedule(jobs=p.batch_count * rows * cols, rows=rows, cols=cols)
    return Launch(
        _program(p, "small", LAYOUT_CHECKS, *tile, stores_rows(p, tile)),
        ceil_div(schedule.jobs, _WARPS),
        32 * _WARPS,
        engine_arguments(p, schedule),
        (None, *product_values(p)),
        dependent_launch=True,
    )


def is_compact(p: Product, card: Card) -> bool:
    """Whether the matrices are enough to fill the card, and can go through shared memory as they lie."""
    # A symmetric result is computed whole, and with c or 3xTF32 its halves would differ.
    mirrors_itself = p.c is None and precision(p) != "float32"
    writes_all = {Structure.RESULT: p.fills, Structure.SYMMETRIC: mirrors_itself}.get(
        p.structure, not p.mirrors
    )
    return (
        p.batch_count >= card.sm_count
        and writes_all
        and not (p.triangular_b or p.dtype.is_complex)
        and max(p.m, p.n) <= _COMPACT_SIDE
        and p.k > 0
        and all(map(_is_tight, (p.a, p.b, p.d)))
        and not any(map(_has_bank_conflicts, (p.a, p.b)))
        and _WARPS // ceil_div(p.m, _TILE) * sum(map(_room, (p.a, p.b, p.d))) <= _COMPACT_SHARED_BYTES
    )


def _is_tight(x: Matrix) -> bool:
    return any(y.row_major and (y.rows == 1 or y.row_stride == y.cols) for y in (x, x.transposed))


def _has_bank_conflicts(x: Matrix) -> bool:
    return max(x.row_stride, x.col_stride, 1) * x.dtype.itemsize % LINE_BYTES == 0


def _bytes(x: Matrix) -> int:
    return x.rows * x.cols * x.dtype.itemsize


def _room(x: Matrix) -> int:
    """In shared memory, where a matrix keeps its place within a vector."""
    return (ceil_div(_bytes(x), VECTOR_BYTES) + 1) * VECTOR_BYTES


def _compact_launch(p: Product, card: Card) -> Launch:
    offsets = list(itertools.accumulate(map(_room, (p.a, p.b, p.d))))
    warps = ceil_div(p.m, _TILE)
    matrices = _WARPS // warps
    return Launch(
        _program(p, "compact", _COMPACT_CHECKS, _TILE, next(cols for cols in (16, 32, 64) if cols >= p.n)),
        ceil_div(p.batch_count, matrices),
        32 * warps * matrices,
        _CompactArguments(ProductArguments.of(p), *map(_bytes, (p.a, p.b, p.d)), *offsets),
        product_values(p),
        matrices * offsets[-1],
        dependent_launch=True,
    )


KERNELS = tuple(
    Kernel[Product](
        "sm80_small_{}x{}".format(*tile) if tile else "sm80_small",
        REAL_TYPES
        | GENERAL_EPILOGUE
        | {TRIANGULAR_B}
        | (COMPLEX_TYPES if tile in (None, TILES[0]) else frozenset()),
        functools.partial(_plan, tile),
        _limit,
    )
    for tile in (None, *TILES)
)


def enter(tile: tuple[int, int], p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    (rows, cols), kernel = tile, KERNELS[1 + TILES.index(tile)]
    if (rows > _TILE >= p.m) or (cols > _TILE >= p.n) or kernel.refusal(p, card):
        return None
    warps = in_whole_waves(p.batch_count * ceil_div(p.m, rows) * ceil_div(p.n, cols), card)
    spans = ceil_div(p.k, _TILE)
    steps = warps * spans * work_share(p, max(tile))
    lines = min(rows, p.m) * _scattering(p.a) + min(cols, p.n) * _scattering(p.b.transposed)
    jobs = warps * (work_share(p, max(tile)) if p.triangular_result and not p.fills else 1)
    return kernel, Effort(spans, jobs, steps, steps * lines / _TILE, stores_slowly=not p.d.row_major)


def _scattering(operand: Matrix) -> int:
    if not (operand.row_major or operand.transposed.row_major):
        return 16  # each element comes with a sector of its own
    return runs_along_k(operand)


def enter_compact(p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    if not is_compact(p, card) or KERNELS[0].refusal(p, card):
        return None
    warps, spans = p.batch_count * ceil_div(p.m, _TILE), ceil_div(p.k, _TILE)
    return KERNELS[0], Effort(
        spans, warps, warps * spans * ceil_div(p.n, _TILE), warps * ceil_div(p.n, _TILE)
    )
