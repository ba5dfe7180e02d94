"""`few_rows`: up to eight rows against a row-major matrix, by custom_kernels/products/few_rows.cu."""

import ctypes

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import (
    HALF_TYPES,
    MAX_BLOCKS,
    Kernel,
    ceil_div,
    config_struct,
    dtype_features,
    dtype_name,
)
from ..problem import Product, Structure, structure_features
from .arguments import PRODUCT_LAYOUT_CHECKS, ProductArguments, product_values

ROWS, _COLS, _VECTOR = 8, 64, 8
_SHARING_WARPS, _LONE_WARPS = 6, 16  # of a block that shares its multiprocessor, and of one that does not
_TURN = 32  # of k, which a warp reads at once
_LEAST_K, _K_OF_ONE_BLOCK, _K_PER_BLOCK = 40, 1400, 40


class _Arguments(ctypes.Structure):
    _fields_ = (("product", ProductArguments),)


_CHECKS = PRODUCT_LAYOUT_CHECKS + layout_checks(_Arguments, "trimat::FewRowsArguments")


def _lying(p: Product) -> Product:
    return p.transposed if p.n < p.m else p


def _blocks(p: Product) -> int:
    return p.batch_count * ceil_div(max(p.m, p.n), _COLS)


def _limit(p: Product, card: Card) -> str | None:
    if min(p.m, p.n) > ROWS:
        return f"it is for results of at most {ROWS} rows or columns"
    p = _lying(p)
    if p.n % _VECTOR or not p.b.vector_rows:
        return "the larger operand must be made of aligned 16-byte vectors that run along the result"
    if max(p.n, p.k) > MAX_BLOCKS - 2**20 or _blocks(p) > MAX_BLOCKS:
        return "it counts terms and blocks in 32 bits"
    return None


def beats_tiles(p: Product, card: Card) -> bool:
    """Timed on an H100. It does not split k across blocks, so few of those suit only a short sum."""
    fits = p.k >= _LEAST_K and max(p.m, p.n) >= _COLS and p.k <= _K_OF_ONE_BLOCK + _K_PER_BLOCK * _blocks(p)
    return fits and KERNELS[0].refusal(p, card) is None


def _plan(p: Product, builder: Builder) -> None:
    p = _lying(p)
    most = _LONE_WARPS if _blocks(p) <= builder.card.multiprocessors else _SHARING_WARPS
    config = config_struct(In=p.dtype, Out=p.d.dtype, kMostWarps=most)
    label = f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}, up to {most} warps"
    launch = Launch(
        Program("trimat_few_rows", label, config + '#include "products/few_rows.cu"\n' + _CHECKS),
        _blocks(p),
        32 * min(max(ceil_div(p.k, _TURN), p.m // 2, 1), most),
        _Arguments(ProductArguments.of(p)),
        product_values(p),
        overlaps_previous=builder.card.capability >= 90,
    )
    builder.launch(launch)


_FEATURES = dtype_features(*HALF_TYPES) | structure_features(Structure.DENSE, with_c=True)
KERNELS = (Kernel[Product]("few_rows", _FEATURES, _plan, _limit),)
