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

_ROWS, _COLS, _VECTOR = 8, 64, 8
_MOST_WARPS = 6
_TURN = 32  # of k, which a warp reads at once


class _Arguments(ctypes.Structure):
    _fields_ = (("product", ProductArguments),)


_CHECKS = PRODUCT_LAYOUT_CHECKS + layout_checks(_Arguments, "trimat::FewRowsArguments")


def _lying(p: Product) -> Product:
    return p.transposed if p.n < p.m else p


def _blocks(p: Product) -> int:
    return p.batch_count * ceil_div(max(p.m, p.n), _COLS)


def _limit(p: Product, card: Card) -> str | None:
    if min(p.m, p.n) > _ROWS:
        return f"it is for results of at most {_ROWS} rows or columns"
    p = _lying(p)
    if p.n % _VECTOR or not p.b.vector_rows:
        return "the larger operand must be made of aligned 16-byte vectors that run along the result"
    if max(p.n, p.k) > MAX_BLOCKS - 2**20 or _blocks(p) > MAX_BLOCKS:
        return "it counts terms and blocks in 32 bits"
    return None


def _plan(p: Product, builder: Builder) -> None:
    p = _lying(p)
    text = config_struct(In=p.dtype, Out=p.d.dtype) + '#include "products/few_rows.cu"\n' + _CHECKS
    launch = Launch(
        Program("trimat_few_rows", f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}", text),
        _blocks(p),
        32 * min(max(ceil_div(p.k, _TURN), p.m // 2, 1), _MOST_WARPS),
        _Arguments(ProductArguments.of(p)),
        product_values(p),
        overlaps_previous=builder.card.capability >= 90,
    )
    builder.launch(launch)


_FEATURES = dtype_features(*HALF_TYPES) | structure_features(Structure.DENSE, with_c=True)
KERNELS = (Kernel[Product]("few_rows", _FEATURES, _plan, _limit),)
