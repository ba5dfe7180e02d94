"""`cutlass_sm80` and `cutlass_sm90`: which emitted GEMM, TRMM or rank-k plan serves a product."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, MAX_BLOCKS, Candidate, Kernel, ceil_div, dtype_traits
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.move import move
from ..cost_model import Features
from ..problem import CONJUGATION, TRIANGULAR_B, Product, Structure
from . import split_k
from .arguments import product_values
from .cutlass_emit import Instance, TileDescription, Triangle, emit
from .modeled import copy_microseconds, modeled_kernel, scored
from .split_k import SplitArguments
from .tiling import work_share
from .traits import GENERAL_EPILOGUE

# CUTLASS's coordinates are 32-bit, and a size is added to a diagonal and rounded up to tiles.
_MAX_SIZE = 2**29
_SPLIT = 64  # of k: whole steps of every tile
_LONG_SPLIT = 1024
_MOST_FOLDED_ROWS = 2**17  # more would take long to plan
_FAVOR = 1.03  # a plan is preferred to an own kernel that is no more than so much faster

# All fit the 99 KB of shared memory that the smallest cards have. Wider complex64 tiles spill registers.
_Tile = TileDescription
_HALF_TILE = _Tile((128, 128, 64), (2, 2, 1), (16, 8, 16), stages=3)
_TF32_TILE = _Tile((128, 128, 16), (2, 2, 1), (16, 8, 8), stages=5)
_LARGE_HOPPER_TILE = _Tile((128, 128, 16), (4, 2, 1), (16, 8, 4), stages=3)
TILES = {
    (80, torch.float16): (_HALF_TILE,),
    (80, torch.bfloat16): (_HALF_TILE,),
    (80, torch.float32): (_Tile((64, 64, 16), (2, 2, 1), (16, 8, 8), stages=4),),
    (80, torch.float64): (_Tile((64, 64, 16), (2, 2, 1), (8, 8, 4), stages=5),),  # the classic instance
    (80, torch.complex64): (
        _Tile((64, 32, 16), (2, 2, 1), (16, 8, 8), stages=4, blocks_per_sm=3),
        _Tile((32, 32, 16), (2, 2, 1), (16, 8, 8), stages=4, blocks_per_sm=4),
        _Tile((16, 32, 16), (1, 2, 1), (16, 8, 8), stages=4, blocks_per_sm=6),
    ),
    (80, torch.complex128): (_Tile((64, 32, 8), (2, 2, 1), (8, 8, 4), stages=4),),
    (90, torch.float64): (_Tile((64, 64, 16), (2, 2, 1), (16, 8, 4), stages=4),),
    (90, torch.complex128): (
        _Tile((64, 64, 8), (2, 2, 1), (16, 8, 4), stages=3, blocks_per_sm=2),
        _Tile((64, 32, 8), (2, 2, 1), (16, 8, 4), stages=4, blocks_per_sm=3),
        _Tile((32, 32, 16), (2, 2, 1), (16, 8, 4), stages=3, blocks_per_sm=4),
        _Tile((16, 16, 16), (1, 2, 1), (16, 8, 4), stages=4, blocks_per_sm=6),
    ),
}


def _blocks(p: Product, tile: TileDescription) -> int:
    d = p.d.transposed if _column_major(p)[2] else p.d  # as CUTLASS sees it
    return p.batch_count * ceil_div(d.rows, tile.block[0]) * ceil_div(d.cols, tile.block[1])


def _busy_blocks(p: Product, tile: TileDescription) -> int:
    """About so many multiply. The others lie outside a triangular result."""
    share = 0.5 + 0.5 / ceil_div(p.m, max(tile.block[:2])) if p.triangular_result else 1
    return math.ceil(_blocks(p, tile) * share)


def _launched_blocks(p: Product, tile: TileDescription) -> int:
    """Fewer than all tell the kernel to fold the triangle. See Tile::of_block."""
    (rows, cols, _), (low, high) = tile.block, p.band
    if not p.triangular_result or p.fills or p.m > _MOST_FOLDED_ROWS:
        return _blocks(p, tile)
    reached = ((max(top + low, 0), min(top + rows, p.m) + high) for top in range(0, p.m, rows))
    widths = [
        ceil_div(min(end, p.n), cols) - begin // cols if begin < min(end, p.n) else 0
        for begin, end in reached
    ]
    down = ceil_div(len(widths), 2)
    across = max(1, *map(sum, zip_longest(widths[:down], widths[: down - 1 : -1], fillvalue=0)))
    return min(p.batch_count * down * across, _blocks(p, tile))


def _tiles(arch: int, p: Product, card: Card) -> tuple[TileDescription, ...]:
    if p.tf32 and p.dtype == torch.float32:
        return (_TF32_TILE,)
    # Large tiles pay once they fill the card twice, and waste little along the diagonal and the edges.
    large = min(p.m, p.n) >= 1024 and _busy_blocks(p, _LARGE_HOPPER_TILE) >= 2 * card.sm_count
    return (_LARGE_HOPPER_TILE,) if large and (arch, p.dtype) == (90, torch.float64) else TILES[arch, p.dtype]


def _column_major(p: Product) -> tuple[bool, ...]:
    """Of a, b and d. A single row or column has both layouts, and takes that of the result if it can."""
    assert p.oriented is p, "a step of a plan has a column-major result"
    result = p.structure is Structure.OPERAND and p.d.transposed.row_major
    return (*(x.transposed.row_major if result else not x.row_major for x in (p.a, p.b)), result)


def _is_rank_k(p: Product) -> bool:
    of_a, of_b, _ = _column_major(p)
    return p.triangular_result and of_a != of_b and p.d.dtype == p.dtype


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
    if not p.dtype.is_complex and p.c and p.structure is Structure.OPERAND:
        return "c with a triangular operand must be complex"
    if not p.dtype.is_complex and p.triangular_result and not (p.dtype == torch.float64 and _is_rank_k(p)):
        return "a real triangular result must be float64, with b laid out as the transpose of a"
    if p.triangular_b and not (p.dtype.is_complex and p.structure is Structure.OPERAND and not p.unit):
        return "a second triangle must be complex, and the first must have no unit diagonal"
    if p.triangular_b and 2 * p.stored_bytes(p.b) > p.spare_bytes:
        return "a second triangle is copied, and this one is too large"
    if not all(x.has_contiguous_lines for x in (p.a, p.b, p.d)):
        return "every matrix must have contiguous rows or contiguous columns"
    if p.dtype in HALF_TYPES and not _whole_vectors(p):
        return "the rows or columns of 16-bit matrices must start and end on 16-byte boundaries"
    if max(p.m, p.n, p.k) > _MAX_SIZE or _blocks(p, _tiles(arch, p, card)[-1]) > MAX_BLOCKS:
        return f"it takes sizes up to {_MAX_SIZE}, and up to {MAX_BLOCKS} tiles"
    return None


def _splits(tile: TileDescription, p: Product, card: Card) -> set[tuple[int, int]]:
    """The ways to split k: a count and a length."""
    units, blocks, reach = card.sm_count, _busy_blocks(p, tile), split_k.reach(p)
    # With more waves, the last one counts for less.
    evening_out = min(6 * units // blocks, reach // _LONG_SPLIT)
    wanted = [max(2 * units // blocks, evening_out)]
    if p.dtype.is_complex:  # which alone come here with small products
        wanted += 1, tile.blocks_per_sm * units // blocks
    return {split_k.cut(p, count if reach >= 4 * _SPLIT else 1, _SPLIT) for count in wanted}


def _with_masked_b(p: Product, builder: Builder) -> Product:
    """A TRMM masks one operand. The copy of the other is laid out and conjugated so as to need few plans."""
    by_columns = _column_major(p)[2]
    rows, cols = (p.n, p.k) if by_columns else (p.k, p.n)
    copy = builder.matrix("masked", p.dtype, p.b.own_sizes(p.batch), rows, cols, cols)
    copy = (copy.transposed if by_columns else copy)._replace(conj=p.a.conj)
    move(builder, None, copy, p.b.own_sizes(p.batch))
    move(builder, p.b.transposed, copy.transposed, p.b.own_sizes(p.batch), p.b_band)
    return replace(p, b=copy)


def _plan(arch: int, tile: TileDescription, split: tuple[int, int], p: Product, builder: Builder) -> None:
    p = _with_masked_b(p, builder) if p.triangular_b else p
    split_k.launch(p, builder, *split, partial(_launch, arch, tile))


def _launch(arch: int, tile: TileDescription, p: Product, arguments: SplitArguments) -> Launch:
    # Plans for 8- and 16-byte types load single elements.
    vectors = p.dtype.itemsize <= 4 and _whole_vectors(p)
    instance = Instance(
        arch,
        p.dtype,
        p.d.dtype,
        p.tf32,
        tile,
        Triangle(p.upper, p.unit, p.triangular_b) if p.structure is Structure.OPERAND else None,
        _column_major(p),
        alignment=VECTOR_BYTES // p.dtype.itemsize if vectors else 1,
        conjugates=p.a.conj != p.b.conj,
        rank_k=_is_rank_k(p),
    )
    sizes, values = (_launched_blocks(p, tile), instance.threads), product_values(p)
    return Launch(emit(instance), *sizes, arguments, values, instance.shared_bytes, dependent_launch=True)


def _features(name: str, tile: TileDescription, splits: int, length: int, p: Product, card: Card) -> Features:
    """Plans that differ only in layout or triangle share a row of coefficients."""
    rows, cols, depth = tile.block
    jobs, steps = ceil_div(_busy_blocks(p, tile) * splits, card.sm_count), ceil_div(length, depth)
    features = Features(
        f"{name} {rows}x{cols}",
        p.traffic,
        steps,
        jobs,
        jobs * steps * (1 if p.triangular_result else work_share(p, rows)),
        scattered_a=p.structure is Structure.OPERAND,
        scattered_b=p.dtype.itemsize == 4 and not _whole_vectors(p),
        masked=p.triangular_result * min(2 * rows / p.m, 1),
        neighbors=min(jobs - 1, max(tile.blocks_per_sm - 1, 1)),
    )
    if not p.dtype.is_complex:  # real products come here only if they are large
        return features
    loaded = jobs * card.sm_count * (min(rows, p.m) + min(cols, p.n)) * length * p.dtype.itemsize / 1e6
    return features._replace(results=min(p.m / rows, 1) * min(p.n / cols, 1), loaded=loaded)


def _candidates(arch: int, p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    name, size = f"cutlass_sm{arch}", p.stored_bytes(p.b)
    masking = sum(copy_microseconds(p, card, *x) for x in [(0, 2 * size), (size, size)] * p.triangular_b)
    for tile in _tiles(arch, p, card):
        for split in sorted(_splits(tile, p, card)):
            launches = _features(name, tile, *split, p, card), *split_k.features(p, card, split[0])
            found = scored(name, partial(_plan, arch, tile, split), p, card, *launches)
            yield found._replace(score=(found.score + masking) / _FAVOR)


def _kernel(arch: int) -> Kernel[Product]:
    types = dtype_traits(*(dtype for own_arch, dtype in TILES if own_arch == arch))
    traits = types | GENERAL_EPILOGUE | {CONJUGATION, TRIANGULAR_B}
    return modeled_kernel(f"cutlass_sm{arch}", traits, partial(_candidates, arch), partial(_limit, arch))


KERNELS = (_kernel(90), _kernel(80))
