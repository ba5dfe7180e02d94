"""`products`: stored scores, their softmax and a triangular product, for a block of queries at a time.

Through the products' own dispatch, it brings float64 and wide float32 heads to the tensor cores, and fills
the card with the probabilities of few queries.
"""

from dataclasses import replace

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, Kernel, Strides, dtype_name
from ..._plan.matrix import Matrix
from ..._plan.move import move
from ..._plan.structs import cuda_struct
from ..._products.problem import Structure
from ..problem import OPTION_TRAITS, Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .by_rows import by_rows
from .documents import with_ranges
from .repair import repair_results
from .softmax import plan_softmax
from .stored import MOST_THREADS, Block, BlockArguments, blocks, buffer, first_key, grid, multiply

_Arguments = cuda_struct("attention/weights.cu", "Weights", AttentionArguments, BlockArguments)


def _limit(p: Attention, card: Card) -> str | None:
    if p.dtype in HALF_TYPES and p.v:
        return "it takes no 16-bit values"
    if p.out.dtype not in (p.dtype, torch.promote_types(p.dtype, torch.float32)):
        return f"it does not compute {dtype_name(p.out.dtype)} from {dtype_name(p.dtype)}"
    if p.head_size == 0 or p.seen_keys == 0:
        return "there are no scores to compute"
    # The last product would multiply values by zero for such a query, and they may be NaN.
    if p.v and _may_leave_a_query_blind(p):
        return "with values, it takes no diagonal or window that may leave a query without keys"
    return None


def _may_leave_a_query_blind(p: Attention) -> bool:
    if p.diagonal < 0 or p.window == 0 or first_key(p, p.queries - 1) >= p.keys:
        return True
    return bool(p.documents) and first_key(p, 0) > 0


def _weigh_with_options(
    p: Attention, block: Block, scores: Matrix, weights: Matrix, builder: Builder
) -> None:
    attention = AttentionArguments.of(p)
    run, attention.row_threads, count, threads = grid(p.batch_count * block.rows, block.keys, builder.card)
    program = attention_program(p, "weights", _Arguments, kRun=run, kMostThreads=MOST_THREADS)
    arguments = _Arguments(None, None, attention, block.arguments(scores), Strides.of(weights))
    values = scores.pointer(p.batch), weights.pointer(p.batch, writes=True), *attention_values(p)
    builder.launch(Launch(program, count, threads, arguments, values, dependent_launch=True))


def _weights(p: Attention, block: Block, weights: Matrix, builder: Builder) -> None:
    assert p.k
    scores, diagonal = weights, block.diagonal(p)
    if weights.dtype in HALF_TYPES:
        scores = buffer(builder, torch.float32, p.batch, block.rows, block.keys)
    factors = block.of_queries(p.q), block.of_keys(p.k).transposed
    has_options = not p.traits.isdisjoint(OPTION_TRAITS)
    multiply(p, builder, Structure.RESULT, factors, scores, diagonal, 1.0 if has_options else "scale")
    if has_options:
        _weigh_with_options(p, block, scores, weights, builder)
        return
    statistics = p.statistics and block.of_queries(p.statistics)
    step = replace(p, kind=Kind.SOFTMAX, k=None, v=None)
    step = replace(step, q=scores, statistics=statistics, out=weights, diagonal=diagonal)
    plan_softmax(step, builder, (1.0, "scale", 0.0, 1.0))


def _along_rows(column: Matrix, cols: int) -> Matrix:
    return column._replace(cols=cols, col_stride=0)


def _without_masked_values(p: Attention, builder: Builder) -> Attention:
    """Their weights are 0, but they may be NaN. The statistics will tell which queries saw nothing."""
    assert p.v and p.key_mask
    batch, first = tuple(map(max, p.v.own_sizes(p.batch), p.key_mask.own_sizes(p.batch))), first_key(p, 0)
    seen = Block(0, p.queries, first, p.seen_keys - first)
    values = buffer(builder, p.dtype, batch, p.seen_keys, p.value_size)
    gate = seen.of_keys(_along_rows(p.key_mask.transposed, p.value_size))
    move(builder, seen.of_keys(p.v), seen.of_keys(values), batch, gate=gate)
    return replace(p, v=values, statistics=p.statistics or buffer(builder, p.dtype, p.batch, p.queries, 2))


def _plan(p: Attention, builder: Builder) -> None:
    p = with_ranges(p, builder)
    if p.v is None:
        _weights(p, Block(0, p.queries, 0, p.keys), p.out, builder)
        return
    if p.key_mask:
        p = _without_masked_values(p, builder)
    assert p.v
    for block in blocks(p, p.dtype.itemsize):
        with builder:
            weights = buffer(builder, p.dtype, p.batch, block.rows, block.keys)
            _weights(p, block, weights, builder)
            factors = weights, block.of_keys(p.v)
            multiply(p, builder, Structure.OPERAND, factors, block.of_queries(p.out), block.diagonal(p))
    if p.key_mask and p.statistics:
        sums = _along_rows(p.statistics.block(0, 1, p.queries, 1), p.value_size)
        move(builder, p.out, p.out, p.batch, gate=sums)
    if p.window is not None or p.documents:
        repair_results(p, builder)


KERNEL = Kernel[Attention]("products", served(Kind.PROBS, Kind.ATTENTION), by_rows(_plan), _limit)
