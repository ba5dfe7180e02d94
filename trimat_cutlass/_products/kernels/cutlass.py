"""`cutlass_sm80` and `cutlass_sm90`: which emitted TRMM or GEMM plan serves a product."""

import functools
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, MAX_BLOCKS, Kernel, ceil_div, dtype_features
from ..._plan.matrix import VECTOR_BYTES
from ..problem import Product, Structure, structure_features
from .arguments import product_values
from .cutlass_emit import Plan, Tile, Triangle, emit
from .effort import Effort, work_share
from .estimate import Pace, Speed
from .parts import PartedArguments, launch_in_parts, reach

# CUTLASS's coordinates are 32-bit, and a size is added to a diagonal and rounded up to tiles.
_MAX_SIZE = 2**29
_PART = 64  # of k: whole steps of every tile
_LONG_PART = 1024

# All fit the 99 KB of shared memory that the smallest cards have. Wider complex tiles spill registers.
_HALF_TILE = Tile((128, 128, 64), (2, 2, 1), (16, 8, 16), stages=3)
_TF32_TILE = Tile((128, 128, 16), (2, 2, 1), (16, 8, 8), stages=5)
_LARGE_HOPPER_TILE = Tile((128, 128, 16), (4, 2, 1), (16, 8, 4), stages=3)
_TILES = {
    (80, torch.float16): _HALF_TILE,
    (80, torch.bfloat16): _HALF_TILE,
    (80, torch.float32): Tile((64, 64, 16), (2, 2, 1), (16, 8, 8), stages=4),
    (80, torch.float64): Tile((64, 64, 16), (2, 2, 1), (8, 8, 4), stages=5),  # the classic instance
    (80, torch.complex64): Tile((64, 32, 16), (2, 2, 1), (16, 8, 8), stages=4),
    (80, torch.complex128): Tile((64, 32, 8), (2, 2, 1), (8, 8, 4), stages=4),
    (90, torch.float64): Tile((64, 64, 16), (2, 2, 1), (16, 8, 4), stages=4),
    (90, torch.complex128): Tile((64, 32, 8), (2, 2, 1), (16, 8, 4), stages=4),
}


def _blocks(p: Product, tile: Tile) -> int:
    d = p.d.transposed if _column_major(p)[2] else p.d  # as CUTLASS sees it
    return p.batch_count * ceil_div(d.rows, tile.block[0]) * ceil_div(d.cols, tile.block[1])


def _tile(arch: int, p: Product, card: Card) -> Tile:
    if p.tf32 and p.dtype == torch.float32:
        return _TF32_TILE
    # Large tiles pay once they fill the card twice, and waste little along the diagonal and the edges.
    large = min(p.m, p.n) >= 1024 and _blocks(p, _LARGE_HOPPER_TILE) >= 2 * card.sm_count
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
    if not all(x.row_major or x.transposed.row_major for x in (p.a, p.b, p.d)):
        return "every matrix must have contiguous rows or contiguous columns"
    if p.dtype in HALF_TYPES and not _whole_vectors(p):
        return "the rows or columns of 16-bit matrices must start and end on 16-byte boundaries"
    if max(p.m, p.n, p.k) > _MAX_SIZE or _blocks(p, _tile(arch, p, card)) > MAX_BLOCKS:
        return f"it takes sizes up to {_MAX_SIZE}, and up to {MAX_BLOCKS} tiles"
    return None


def _parts(arch: int, p: Product, card: Card) -> int:
    units, blocks = card.sm_count, _blocks(p, _tile(arch, p, card))
    # With more waves, the last one counts for less.
    evening_out = min(6 * units // blocks, reach(p) // _LONG_PART)
    return max(2 * units // blocks, evening_out) if reach(p) >= 4 * _PART else 1


def _plan(arch: int, p: Product, builder: Builder) -> None:
    card = builder.card
    launch_in_parts(p, builder, _parts(arch, p, card), _PART, functools.partial(_launch, arch, card))


def _launch(arch: int, card: Card, p: Product, arguments: PartedArguments) -> Launch:
    # Plans for 8- and 16-byte types load single elements.
    vectors = p.dtype.itemsize <= 4 and _whole_vectors(p)
    plan = Plan(
        arch,
        p.dtype,
        p.d.dtype,
        p.tf32,
        _tile(arch, p, card),
        Triangle(p.upper, p.unit) if p.structure is Structure.OPERAND else None,
        _column_major(p),
        alignment=VECTOR_BYTES // p.dtype.itemsize if vectors else 1,
    )
    blocks = _blocks(p, plan.tile)
    return Launch(emit(plan), blocks, plan.threads, arguments, product_values(p), plan.shared_bytes)


def _kernel(arch: int) -> Kernel[Product]:
    features = (
        dtype_features(*(dtype for own_arch, dtype in _TILES if own_arch == arch))
        | structure_features(Structure.DENSE, with_c=True)
        | structure_features(Structure.OPERAND)
    )
    return Kernel(
        f"cutlass_sm{arch}", features, functools.partial(_plan, arch), functools.partial(_limit, arch)
    )


KERNELS = (_kernel(90), _kernel(80))


def enter(p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    for arch, kernel in zip((90, 80), KERNELS, strict=True):
        if kernel.refusal(p, card) is None:
            tile = _tile(arch, p, card)
            parts = max(min(_parts(arch, p, card), p.k // _PART), 1)
            blocks, chain = _blocks(p, tile) * parts, ceil_div(p.k, tile.block[2] * parts)
            steps = max(blocks, card.sm_count) * chain * work_share(p, tile.block[0])
            return kernel, Effort(chain, blocks, steps, adds_parts=parts > 1)
    return None


class Rival(NamedTuple):
    """A plan as the estimate sees it. Plans that differ only in layout or triangle share a row of costs."""

    kernel: Kernel[Product]
    row: str
    tile: Tile

    def pace(self, card: Card, speed: Speed) -> Pace:
        # The fitted costs take in how many blocks share an SM.
        rows, cols, _ = self.tile.block
        units = card.sm_count
        return Pace(rows, cols, self.tile.stages, speed, units, units, persistent=False)


def rival(p: Product, card: Card) -> Rival | None:
    """The plan for this call, if it is of the kind that `trimat tune` times: unsplit, with full loads."""
    for arch, kernel in zip((90, 80), KERNELS, strict=True):
        if kernel.refusal(p, card) is None:
            if _parts(arch, p, card) > 1 or not (p.dtype.itemsize > 4 or _whole_vectors(p)):
                return None
            tile = _tile(arch, p, card)
            operation = "trmm" if p.structure is Structure.OPERAND else "gemm"
            return Rival(kernel, "{} {} {}x{}".format(kernel.name, operation, *tile.block), tile)
    return None
