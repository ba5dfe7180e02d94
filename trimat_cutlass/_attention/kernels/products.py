"""`products`: stored scores, their softmax and a triangular product, for a block of queries at a time.

Through the products' own dispatch, it brings float64 and wide float32 heads to the tensor cores, and fills
the card with the probabilities of few queries.
"""

from dataclasses import replace

import torch

from ..._jit.spec import Card, Value
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, Kernel, ceil_div, dtype_features, dtype_name
from ..._plan.matrix import Matrix
from ..._products.dispatch import PRODUCTS
from ..._products.problem import Product, Structure
from ..problem import KEY_MASK, KIND_FEATURES, Attention, Kind
from .plain import plan_softmax

_BLOCK_BYTES = 2**28  # unless that leaves it fewer than ROWS
ROWS = 128
_VECTOR = 8  # elements, so that buffers of all types have one pitch
_SHORT_ROW = 32


def _limit(p: Attention, card: Card) -> str | None:
    if p.dtype in HALF_TYPES and p.v:
        return "it takes no 16-bit values"
    if p.out.dtype not in (p.dtype, torch.promote_types(p.dtype, torch.float32)):
        return f"it does not compute {dtype_name(p.out.dtype)} from {dtype_name(p.dtype)}"
    if p.head_size == 0 or p.seen_keys == 0:
        return "there are no scores to compute"
    # The last product would multiply such values by zero, and they may be NaN.
    if p.v and (p.key_mask or p.diagonal < 0):
        return "it takes no key mask and no negative diagonal with values"
    return None


def rows_of_a_block(p: Attention, score_bytes: int) -> int:
    return max(1, _BLOCK_BYTES // (ROWS * p.batch_count * max(p.seen_keys, 1) * score_bytes)) * ROWS


def pitch(cols: int) -> int:
    """Rows that are long enough for an engine are aligned for it. Shorter ones move fastest without gaps."""
    return ceil_div(cols, _VECTOR) * _VECTOR if cols > _SHORT_ROW else cols


def buffer(builder: Builder, dtype: torch.dtype, batch: tuple[int, ...], rows: int, cols: int) -> Matrix:
    # As a block, it has strides of 0 along sizes of 1.
    return builder.matrix("block", dtype, batch, rows, cols, pitch(cols)).block(0, 0, rows, cols)


def multiply(
    p: Attention,
    builder: Builder,
    structure: Structure,
    factors: tuple[Matrix, Matrix],
    d: Matrix,
    diagonal: int,
    alpha: Value = 1.0,
    per_key: bool = False,
    adds: bool = False,
) -> None:
    """`diagonal` is that of the scores. A result `per_key` takes them transposed, and sums its group."""
    a, b = factors
    keys = d.cols if structure is Structure.RESULT else a.cols
    sums = per_key and p.batch[-1] > 1
    if diagonal >= keys - 1:
        structure, diagonal = Structure.DENSE, 0
    if per_key:
        a, diagonal = a.transposed, -diagonal
    product = Product(
        structure,
        a,
        b,
        d if adds else None,
        d,
        p.batch,
        upper=per_key and structure is Structure.OPERAND,
        diagonal=diagonal,
        tf32=p.tf32,
        sums=sums,
        scalars=(alpha, 0.0, float(adds), 0.0, 0.0),
    )
    if d.cols:
        PRODUCTS.add(product.oriented, builder)


def _score_buffer(p: Attention, builder: Builder) -> Matrix:
    return buffer(builder, torch.promote_types(p.dtype, torch.float32), p.batch, p.queries, p.keys)


def _probabilities(p: Attention, builder: Builder, probs: Matrix) -> None:
    assert p.k
    scores = _score_buffer(p, builder) if probs.dtype in HALF_TYPES else probs
    multiply(p, builder, Structure.RESULT, (p.q, p.k.transposed), scores, p.diagonal, "scale")
    step = replace(p, kind=Kind.SOFTMAX, q=scores, k=None, v=None, out=probs)
    plan_softmax(step, builder, (1.0, "scale", 0.0, 1.0))


def _block(p: Attention, top: int, rows: int) -> Attention:
    """Some queries, and the keys that they see."""
    keys = min(p.keys, top + rows + p.diagonal)
    of_queries = {"q": p.q, "out": p.out, "statistics": p.statistics}
    parts = {slot: x.block(top, 0, rows, x.cols) for slot, x in of_queries.items() if x}
    parts |= {slot: x.block(0, 0, keys, x.cols) for slot, x in (("k", p.k), ("v", p.v)) if x}
    return replace(p, diagonal=min(p.diagonal + top, keys - 1), **parts)  # type: ignore[arg-type]


def _plan(p: Attention, builder: Builder) -> None:
    if p.v is None:
        _probabilities(p, builder, p.out)
        return
    step = rows_of_a_block(p, p.dtype.itemsize)
    for top in range(0, p.queries, step):
        block = _block(p, top, min(step, p.queries - top))
        assert block.v
        with builder:
            probs = _score_buffer(block, builder)
            _probabilities(block, builder, probs)
            multiply(block, builder, Structure.OPERAND, (probs, block.v), block.out, block.diagonal)


_KINDS = {KIND_FEATURES[Kind.PROBS], KIND_FEATURES[Kind.ATTENTION]}
KERNEL = Kernel[Attention](
    "products", dtype_features(*HALF_TYPES, torch.float32, torch.float64) | {KEY_MASK, *_KINDS}, _plan, _limit
)
