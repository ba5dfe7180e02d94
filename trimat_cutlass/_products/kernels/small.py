"""`sm80_small`: tensor cores for small or thin matrices, without a pipeline."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ..._jit.spec import Card, Launch, Program
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Candidate, ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import SUMMED_BATCH, TRIANGULAR_B, Product, Structure
from .arguments import (
    EngineArguments,
    ProductArguments,
    Schedule,
    engine_arguments,
    product_program,
    product_values,
)
from .engine import size_refusal
from .modeled import modeled_kernel, scored
from .reading import scattering
from .tiling import work_share
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

_TILE = 16
TILES = ((16, 16), (32, 32), (16, 64))  # of a warp
_WARPS = 4
# It shares no operand between warps, and adds float32 up in one chain.
_MAX_K = 512
_COMPACT_SIDE = 64
_COMPACT_SHARED_BYTES = 64 << 10
_CompactArguments = cuda_struct("products/sm80_compact.cu", "sm80::CompactArguments", ProductArguments)


def _limit(p: Product, card: Card) -> str | None:
    if p.summed * p.k > _MAX_K:
        return f"it is for sums of at most {_MAX_K} terms"
    return size_refusal(p)


def _program(
    p: Product, name: str, arguments: type[ctypes.Structure], rows: int, cols: int, stores_rows: bool = False
) -> Program:
    config = {
        "kTriangularB": p.triangular_b,
        "k3xTF32": p.dtype in (torch.float32, torch.complex64) and not p.tf32,
        "kSums": p.sums,
        "kThreads": 32 * _WARPS,
        "kRows": rows,
        "kCols": cols,
        "kStoresRows": stores_rows,
    }
    details = f", {rows}x{cols}" + ", rows" * stores_rows + ", summed" * p.sums
    return product_program(name, p, arguments, details, config)


def _mirrors_itself(p: Product) -> bool:
    """Whether a symmetric result may be computed whole. With c or 3xTF32 its halves would differ."""
    return p.structure is Structure.SYMMETRIC and p.c is None and p.precision != "float32"


def _can_store_rows(p: Product) -> bool:
    return p.d.dtype.itemsize <= 4 and p.d.row_major and (not p.mirrors or _mirrors_itself(p))


def _plan(tile: tuple[int, int], p: Product, builder: Builder) -> None:
    rows, cols = ceil_div(p.m, tile[0]), ceil_div(p.n, tile[1])
    schedule = Schedule(jobs=p.batch_count * rows * cols, rows=rows, cols=cols)
    stores_rows = tile == (16, 64) and _can_store_rows(p)
    if stores_rows and p.mirrors:
        p = replace(p, structure=Structure.DENSE)
    launch = Launch(
        _program(p, "sm80_small", EngineArguments, *tile, stores_rows),
        ceil_div(schedule.jobs, _WARPS),
        32 * _WARPS,
        engine_arguments(p, schedule),
        (None, *product_values(p)),
        dependent_launch=True,
    )
    builder.launch(launch)


def is_compact(p: Product, card: Card) -> bool:
    """Whether the matrices are enough to fill the card, and can go through shared memory as they lie."""
    writes_all = p.writes_all and (not p.mirrors or _mirrors_itself(p))
    return (
        p.batch_count >= card.sm_count
        and writes_all
        and not (p.triangular_b or p.sums or p.dtype.is_complex)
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


def _plan_compact(p: Product, builder: Builder) -> None:
    offsets = list(itertools.accumulate(map(_room, (p.a, p.b, p.d))))
    warps, cols = ceil_div(p.m, _TILE), next(cols for cols in (16, 32, 64) if cols >= p.n)
    matrices = _WARPS // warps
    launch = Launch(
        _program(p, "sm80_compact", _CompactArguments, _TILE, cols),
        ceil_div(p.batch_count, matrices),
        32 * warps * matrices,
        _CompactArguments(ProductArguments.of(p), *map(_bytes, (p.a, p.b, p.d)), *offsets),
        product_values(p),
        matrices * offsets[-1],
        dependent_launch=True,
    )
    builder.launch(launch)


def _candidates(
    only: tuple[int, int] | None, p: Product, card: Card, to_beat: Callable[[], float]
) -> Iterator[Candidate]:
    spans, (of_a, of_b) = p.summed * ceil_div(p.k, _TILE), scattering(p)
    for rows, cols in [only] if only else TILES[: 1 if p.dtype.is_complex or p.sums else None]:
        if only or not (rows > _TILE >= p.m or cols > _TILE >= p.n):
            is_whole = p.mirrors and cols == 64 and _can_store_rows(p)
            name, share = f"sm80_small_{rows}x{cols}", 1 if is_whole else work_share(p, max(rows, cols))
            blocks = ceil_div(
                p.batch_count * ceil_div(p.m, rows) * ceil_div(p.n, cols), _WARPS * card.sm_count
            )
            jobs = blocks * (share if p.triangular_result and not p.fills else 1)
            scattered = min(p.m / rows, 1) * of_a, min(p.n / cols, 1) * of_b
            features = Features(
                name,
                p.traffic._replace(mirrored=False) if is_whole else p.traffic,
                spans,
                jobs,
                blocks * spans * share,
                *scattered,
                results=min(p.m / rows, 1) * min(p.n / cols, 1),
                masked=p.structure is not Structure.DENSE and not is_whole,
            )
            yield scored(name, functools.partial(_plan, (rows, cols)), p, card, features)
    if not only and is_compact(p, card):
        warps, across = p.batch_count * ceil_div(p.m, _TILE) / card.sm_count, ceil_div(p.n, _TILE)
        features = Features("sm80_small, compact", p.traffic, spans, warps, warps * spans * across, 1 / spans)
        yield scored("sm80_small", _plan_compact, p, card, features)


KERNELS = tuple(
    modeled_kernel(
        "sm80_small_{}x{}".format(*tile) if tile else "sm80_small",
        REAL_TYPES
        | GENERAL_EPILOGUE
        | {TRIANGULAR_B}
        | (COMPLEX_TYPES | {SUMMED_BATCH} if tile in (None, TILES[0]) else frozenset()),
        functools.partial(_candidates, tile),
        _limit,
    )
    for tile in (None, *TILES)
)
