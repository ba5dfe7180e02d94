"""`folded`: one matrix times a batch of narrow ones, as a single product.

Where the strides allow that, `describe_product` has done it. Here copies lay the batch side by side.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import Candidate, Kernel, ceil_div
from ..._plan.matrix import BATCH_RANK, VECTOR_BYTES, Matrix, merge_batch
from ..._plan.move import move
from ..problem import Product, Structure, structure_traits
from .modeled import copy_microseconds, products
from .traits import REAL_TYPES

NAME = "folded"
_WIDEST = 64  # a wider matrix fills a tile by itself
_LEAST_MICROSECONDS = 5  # of a copy and a product
_COPY_FACTOR = 1.3  # narrow matrices move slower than the model's copies
_UNBATCHED = (0,) * BATCH_RANK


def _with_shared_a(p: Product) -> Product:
    return p.transposed if p.structure is Structure.DENSE and p.count(p.a) > 1 else p


def _limit(p: Product, card: Card) -> str | None:
    p = _with_shared_a(p)
    if p.batch_count == 1 or p.count(p.a) > 1 or p.n > _WIDEST or not p.k:
        return f"it is for one matrix times a batch of others, with up to {_WIDEST} columns each"
    return "the batch has too many columns" if p.batch_count * p.n >= 2**31 else None


def _side_by_side(x: Matrix, p: Product, builder: Builder) -> tuple[Matrix, Matrix | None]:
    """The batch as one matrix. Unless it lies so already, that is a buffer, which also comes as a batch."""
    (_, *others), (merged,) = merge_batch(p.batch, [x])
    if not others and x.col_stride and merged.batch_strides[0] == x.cols * x.col_stride:
        return x._replace(cols=p.batch_count * x.cols, batch_strides=_UNBATCHED), None
    per_vector = VECTOR_BYTES // x.dtype.itemsize
    buffer = builder.matrix(NAME, x.dtype, p.batch, x.cols, x.rows, ceil_div(x.rows, per_vector) * per_vector)
    whole = buffer._replace(rows=p.batch_count * x.cols, batch_strides=_UNBATCHED)
    return whole.transposed, buffer.transposed


def _fold(p: Product, builder: Builder) -> tuple[Product, list[Matrix | None]]:
    """The single product, and the copies of b and of the result."""
    (b, of_b), (d, of_d) = (_side_by_side(x, p, builder) for x in (p.b, p.d))
    spare_bytes = max(p.spare_bytes - sum(x.pointer(p.batch).size for x in (of_b, of_d) if x), 0)
    single = replace(p, b=b, d=d, batch=(1,) * BATCH_RANK, raw=None, spare_bytes=spare_bytes)
    return single.oriented, [of_b, of_d]


def _plan(p: Product, builder: Builder) -> None:
    p = _with_shared_a(p)
    single, (of_b, of_d) = _fold(p, builder)
    if of_b:
        move(builder, p.b, of_b, p.batch)
    products().add(single, builder)
    if of_d:
        move(builder, of_d, p.d, p.batch)


def _candidates(p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    if not p.spare_bytes or to_beat() < _LEAST_MICROSECONDS:
        return
    single, copies = _fold(_with_shared_a(p), Builder(card, (), ()))
    sizes = [x.pointer(p.batch).size for x in copies if x]
    copying = _COPY_FACTOR * sum(copy_microseconds(p, card, size, size) for size in sizes)
    if copying < to_beat() and sum(sizes) <= p.spare_bytes:
        time = products().pick(single, card)[0].score or math.inf  # `tiled` has no score
        yield Candidate(NAME, _plan, copying + time)


_TRAITS = REAL_TYPES | structure_traits(Structure.DENSE, Structure.OPERAND)
KERNELS = (Kernel(NAME, _TRAITS, _plan, _limit, _candidates),)
