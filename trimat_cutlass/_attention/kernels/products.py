"""`products`: stored scores, their softmax and a triangular product, for a block of queries at a time.

It brings float64 and wide float32 heads to the tensor cores, through the products' own dispatch.
"""

from dataclasses import replace

import torch

from ..._jit.spec import Card, Value
from ..._plan.builder import Builder
from ..._plan.kernel import Kernel, ceil_div, dtype_features
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._products.dispatch import PRODUCTS
from ..._products.problem import Product, Structure
from ..problem import KEY_MASK, KIND_FEATURES, Attention, Kind
from .plain import softmax_launch

_SCORE_BYTES = 2**28  # of a block, unless that leaves it fewer than _ROWS
_ROWS = 128


def _limit(p: Attention, card: Card) -> str | None:
    if p.out.dtype != p.dtype:
        return "its result has the dtype of the operands"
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


def _probabilities(p: Attention, builder: Builder, probs: Matrix) -> None:
    assert p.k
    _multiply(p, builder, Structure.RESULT, p.q, p.k.transposed, probs, "scale")
    in_place = replace(p, kind=Kind.SOFTMAX, q=probs, k=None, v=None, out=probs)
    builder.launch(softmax_launch(in_place, (1.0, "scale", 0.0, 1.0)))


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
    size = p.dtype.itemsize
    step = max(1, _SCORE_BYTES // (_ROWS * p.batch_count * p.seen_keys * size)) * _ROWS
    for top in range(0, p.queries, step):
        block = _block(p, top, min(step, p.queries - top))
        assert block.v
        pitch = ceil_div(block.keys * size, VECTOR_BYTES) * VECTOR_BYTES // size
        with builder:
            probs = builder.matrix("probabilities", p.dtype, p.batch, block.queries, block.keys, pitch)
            probs = probs.block(0, 0, probs.rows, probs.cols)  # for strides of 0 along sizes of 1
            _probabilities(block, builder, probs)
            _multiply(block, builder, Structure.OPERAND, probs, block.v, block.out, 1.0)


_KINDS = {KIND_FEATURES[Kind.PROBS], KIND_FEATURES[Kind.ATTENTION]}
KERNEL = Kernel[Attention](
    "products", dtype_features(torch.float32, torch.float64) | {KEY_MASK, *_KINDS}, _plan, _limit
)
