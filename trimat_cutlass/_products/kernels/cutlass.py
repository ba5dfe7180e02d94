"""`cutlass_sm80` and `cutlass_sm90`: which emitted GEMM, TRMM or rank-k plan serves a product."""

import math
from functools import partial

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, MAX_BLOCKS, Kernel, ceil_div, dtype_traits
from ..._plan.matrix import VECTOR_BYTES
from ..cost_model import Features
from ..problem import CONJUGATION, Product, Structure
from . import split_k
from .arguments import product_values
from .cutlass_emit import Instance, TileDescription, Triangle, emit
from .modeled import single_kernel
from .split_k import SplitArguments
from .tiling import work_share
from .traits import GENERAL_EPILOGUE

# CUTLASS's coordinates are 32-bit, and a size is added to a diagonal and rounded up to tiles.
_MAX_SIZE = 2**29
_SPLIT = 64  # of k: whole steps of every tile
_LONG_SPLIT = 1024
_FAVOR = 1.03  # a plan is preferred to an own kernel that is no more than so much faster

# All fit the 99 KB of shared memory that the smallest cards have. Wider complex tiles spill registers.
_HALF_TILE = TileDescription((128, 128, 64), (2, 2, 1), (16, 8, 16), stages=3)
_TF32_TILE = TileDescription((128, 128, 16), (2, 2, 1), (16, 8, 8), stages=5)
_LARGE_HOPPER_TILE = TileDescription((128, 128, 16), (4, 2, 1), (16, 8, 4), stages=3)
_TILES = {
    (80, torch.float16): _HALF_TILE,
    (80, torch.bfloat16): _HALF_TILE,
    (80, torch.float32): TileDescription((64, 64, 16), (2, 2, 1), (16, 8, 8), stages=4),
    (80, torch.float64): TileDescription(
        (64, 64, 16), (2, 2, 1), (8, 8, 4), stages=5
    ),  # the classic instance
    (80, torch.complex64): TileDescription((64, 32, 16), (2, 2, 1), (16, 8, 8), 4, 3),
    (80, torch.complex128): TileDescription((64, 32, 8), (2, 2, 1), (8, 8, 4), stages=4),
    (90, torch.float64): TileDescription((64, 64, 16), (2, 2, 1), (16, 8, 4), stages=4),
    (90, torch.complex128): TileDescription((64, 32, 8), (2, 2, 1), (16, 8, 4), 4, 3),
}


def _blocks(p: Product, tile: TileDescription) -> int:
    d = p.d.transposed if _column_major(p)[2] else p.d  # as CUTLASS sees it
    return p.batch_count * ceil_div(d.rows, tile.block[0]) * ceil_div(d.cols, tile.block[1])


def _busy_blocks(p: Product, tile: TileDescription) -> int:
    """About so many multiply. The others lie outside a triangular result."""
    return math.ceil(_blocks(p, tile) * (work_share(p, tile.block[0]) if p.triangular_result else 1))


def _tile(arch: int, p: Product, card: Card) -> TileDescription:
    if p.tf32 and p.dtype == torch.float32:
        return _TF32_TILE
    # Large tiles pay once they fill the card twice, and waste little along the diagonal and the edges.
    large = min(p.m, p.n) >= 1024 and _busy_blocks(p, _LARGE_HOPPER_TILE) >= 2 * card.sm_count
    return _LARGE_HOPPER_TILE if large and (arch, p.dtype) == (90, torch.float64) else _TILES[arch, p.dtype]


def _column_major(p: Product) -> tuple[bool, ...]:
    """Of a, b and d. A single row or column has both layouts, and takes that of the result if it can."""
    assert p.oriented is p, "a step of a plan has a column-major result"
    result = p.structure is Structure.OPERAND and p.d.transposed.row_major
    return (*(x.transposed.row_major if result else not x.row_major for x in (p.a, p.b)), result)


def _whole_vectors(p: Product) -> bool:
    """Whether the dense operands and the result are made of aligned 16-byte vectors."""
    lines = [x.transposed if flag else x for x, flag in zip((p.a, p.b, p.d), _column_major(p), strict=True)]
    dense = lines[1:] if p.structure is Structure.OPERAND else lines
    return all(x.vector_rows and x.cols * x.dtype.itemsize % VECTOR_BYTES == 0 for x in dense)


def _limit(arch: int, p: Product, card: Card) -> str | None:
    if arch == 90 and card.capability != 90:
        return f"it needs a Hopper GPU (sm_90), but this one is sm_{card.capability}"
    if p.structure is Structure.OPERAND and p.dtype in HALF_TYPES:
        return "CUTLASS has no TRMM for 16-bit types"
    if p.dtype.itemsize < 8 and (p.triangular_result or (p.c and p.structure is Structure.OPERAND)):
        return "a triangular result, or c with a triangular operand, must be float64 or complex"
    if not all(x.row_major or x.transposed.row_major for x in (p.a, p.b, p.d)):
        return "every matrix must have contiguous rows or contiguous columns"
    if p.dtype in HALF_TYPES and not _whole_vectors(p):
        return "the rows or columns of 16-bit matrices must start and end on 16-byte boundaries"
    if max(p.m, p.n, p.k) > _MAX_SIZE or _blocks(p, _tile(arch, p, card)) > MAX_BLOCKS:
        return f"it takes sizes up to {_MAX_SIZE}, and up to {MAX_BLOCKS} tiles"
    return None


def _splits(tile: TileDescription, p: Product, card: Card) -> tuple[int, int]:
    """Their count and their length."""
    units, blocks, reach = card.sm_count, _busy_blocks(p, tile), split_k.reach(p)
    # With more waves, the last one counts for less.
    evening_out = min(6 * units // blocks, reach // _LONG_SPLIT)
    return split_k.cut(p, max(2 * units // blocks, evening_out) if reach >= 4 * _SPLIT else 1, _SPLIT)


def _plan(arch: int, p: Product, builder: Builder) -> None:
    card = builder.card
    split_k.launch(p, builder, *_splits(_tile(arch, p, card), p, card), partial(_launch, arch, card))


def _launch(arch: int, card: Card, p: Product, arguments: SplitArguments) -> Launch:
    # Plans for 8- and 16-byte types load single elements.
    vectors = p.dtype.itemsize <= 4 and _whole_vectors(p)
    layouts = _column_major(p)
    instance = Instance(
        arch,
        p.dtype,
        p.d.dtype,
        p.tf32,
        _tile(arch, p, card),
        Triangle(p.upper, p.unit) if p.structure is Structure.OPERAND else None,
        layouts,
        alignment=VECTOR_BYTES // p.dtype.itemsize if vectors else 1,
        conjugates=p.a.conj != p.b.conj,
        rank_k=p.triangular_result and layouts[0] != layouts[1] and p.d.dtype == p.dtype,
    )
    blocks = _blocks(p, instance.tile)
    return Launch(
        emit(instance), blocks, instance.threads, arguments, product_values(p), instance.shared_bytes
    )


def _features(arch: int, p: Product, card: Card) -> tuple[Features, ...]:
    """Plans that differ only in layout or triangle share a row of coefficients."""
    tile = _tile(arch, p, card)
    (rows, cols, depth), (splits, length) = tile.block, _splits(tile, p, card)
    jobs, steps = ceil_div(_busy_blocks(p, tile) * splits, card.sm_count), ceil_div(length, depth)
    row, share = f"cutlass_sm{arch} {rows}x{cols}", 1 if p.triangular_result else work_share(p, rows)
    slowness = p.structure is Structure.OPERAND, p.dtype.itemsize == 4 and not _whole_vectors(p)
    main = Features(row, p.traffic, steps, jobs, jobs * steps * share, *slowness, neighbors=min(jobs - 1, 1))
    return main, *split_k.features(p, card, splits)


def _kernel(arch: int) -> Kernel[Product]:
    types = dtype_traits(*(dtype for own_arch, dtype in _TILES if own_arch == arch))
    traits = types | GENERAL_EPILOGUE | {CONJUGATION}
    plan, limit, features = (partial(function, arch) for function in (_plan, _limit, _features))
    return single_kernel(f"cutlass_sm{arch}", traits, plan, limit, features, _FAVOR)


KERNELS = (_kernel(90), _kernel(80))
