"""`products`: stored scores, their softmax and a triangular product, for a block of queries at a time.

Through the products' own dispatch, it brings float64 and wide float32 heads to the tensor cores, and fills
the card with the probabilities of few queries.
"""

from dataclasses import replace

import torch

from ..._jit.spec import Card, Value
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, Kernel, ceil_div, dtype_features, dtype_name
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._products.dispatch import PRODUCTS
from ..._products.problem import Product, Structure
from ..problem import KEY_MASK, KIND_FEATURES, Attention, Kind
from .plain import plan_softmax

_SCORE_BYTES = 2**28  # of a block, unless that leaves it fewer than _ROWS
_ROWS = 128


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


def _multiply(
    p: Attention, builder: Builder, structure: Structure, a: Matrix, b: Matrix, d: Matrix, alpha: Value
) -> None:
    diagonal = p.diagonal
    if diagonal >= p.keys - 1:
        structure, diagonal = Structure.DENSE, 0
    scalars = alpha, 0.0, 0.0, 0.0, 0.0
    product = Product(structure, a, b, None, d, p.batch, diagonal=diagonal, tf32=p.tf32, scalars=scalars)
    PRODUCTS.add(product.oriented, builder)


def _score_buffer(p: Attention, builder: Builder) -> Matrix:
    dtype = torch.promote_types(p.dtype, torch.float32)
    per_vector = VECTOR_BYTES // dtype.itemsize
    pitch = ceil_div(p.keys, per_vector) * per_vector
    scores = builder.matrix("scores", dtype, p.batch, p.queries, p.keys, pitch)
    return scores.block(0, 0, p.queries, p.keys)  # for strides of 0 along sizes of 1


def _probabilities(p: Attention, builder: Builder, probs: Matrix) -> None:
    assert p.k
    scores = _score_buffer(p, builder) if probs.dtype in HALF_TYPES else probs
    _multiply(p, builder, Structure.RESULT, p.q, p.k.transposed, scores, "scale")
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
    step = max(1, _SCORE_BYTES // (_ROWS * p.batch_count * p.seen_keys * p.dtype.itemsize)) * _ROWS
    for top in range(0, p.queries, step):
        block = _block(p, top, min(step, p.queries - top))
        assert block.v
        with builder:
            probs = _score_buffer(block, builder)
            _probabilities(block, builder, probs)
            _multiply(block, builder, Structure.OPERAND, probs, block.v, block.out, 1.0)


_KINDS = {KIND_FEATURES[Kind.PROBS], KIND_FEATURES[Kind.ATTENTION]}
KERNEL = Kernel[Attention](
    "products", dtype_features(*HALF_TYPES, torch.float32, torch.float64) | {KEY_MASK, *_KINDS}, _plan, _limit
)
