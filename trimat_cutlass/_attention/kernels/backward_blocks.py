"""`blocks`: the gradients of attention by five products, for a block of queries at a time.

It takes any dtype, head size and option. attention/backward_weights.cu stands between the products.
"""

from dataclasses import replace

import torch

from ..._jit.spec import Launch
from ..._plan.builder import Builder
from ..._plan.kernel import Kernel, Strides
from ..._plan.matrix import Matrix
from ..._plan.move import Change, move
from ..._plan.structs import cuda_struct
from ..._products.problem import Structure
from ..problem import Backward, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .documents import with_ranges
from .repair import repair_grad_v
from .stored import MOST_THREADS, Block, BlockArguments, blocks, buffer, grid, multiply, pitch

_Arguments = cuda_struct(
    "attention/backward_weights.cu", "BackwardWeights", AttentionArguments, BlockArguments
)


def _weigh(g: Backward, block: Block, buffers: list[Matrix], builder: Builder) -> None:
    p, incoming = g.forward, (g.grad_out, g.grad_statistics)
    forward, longest = AttentionArguments.of(p), max(block.keys, p.head_size, p.value_size)
    run, forward.row_threads, count, threads = grid(p.batch_count * block.rows, longest, builder.card)
    pitches = map(pitch, (p.head_size, p.value_size))
    typed = replace(p, out=g.grad_out)  # the result's type does not matter
    program = attention_program(typed, "backward_weights", _Arguments, kRun=run, kMostThreads=MOST_THREADS)
    strides = map(Strides.of, incoming)
    arguments = _Arguments(*[None] * 8, forward, block.arguments(buffers[0]), *strides, *pitches)
    own = [x.pointer(p.batch, writes=index >= 2) for index, x in enumerate(buffers)]
    values = *own, *(x and x.pointer(p.batch) for x in incoming), *attention_values(p, writes=False)
    builder.launch(Launch(program, count, threads, arguments, values, dependent_launch=True))


def _add_block(g: Backward, block: Block, finite_k: Matrix, adds: bool, builder: Builder) -> None:
    p, wide = g.forward, torch.promote_types(g.forward.dtype, torch.float32)
    assert p.k and p.v
    diagonal = block.diagonal(p)

    def new(dtype: torch.dtype, cols: int) -> Matrix:
        return buffer(builder, dtype, p.batch, block.rows, cols)

    stored = [new(wide, block.keys) for _ in range(2)]
    probs, gradients = stored if finite_k.dtype == wide else [new(p.dtype, block.keys) for _ in range(2)]
    q, grad = new(finite_k.dtype, p.head_size), new(finite_k.dtype, p.value_size)
    for left, right, result in zip((p.q, g.grad_out), (p.k, p.v), stored, strict=True):
        factors = block.of_queries(left), block.of_keys(right).transposed
        multiply(p, builder, Structure.RESULT, factors, result, diagonal)
    _weigh(g, block, [*stored, probs, gradients, q, grad], builder)
    factors = gradients, block.of_keys(finite_k)
    multiply(p, builder, Structure.OPERAND, factors, block.of_queries(g.grad_q), diagonal)
    for factors, total in (((gradients, q), g.grad_k), ((probs, grad), g.grad_v)):
        total = block.of_keys(total)
        multiply(p, builder, Structure.OPERAND, factors, total, diagonal, per_key=True, adds=adds)


def _plan(whole: Backward, builder: Builder) -> None:
    p = with_ranges(whole.forward, builder)
    assert p.k
    g, key_batch = replace(whole, forward=p), (*p.batch[:-1], 1)
    every = list(blocks(p, 16 if p.dtype == torch.float64 else 12 if p.dtype == torch.bfloat16 else 8))
    # Small weights would underflow float16, so the last three products take it as float32.
    widens = p.dtype == torch.float16
    # A key that holds NaN or Inf has made each of its weights NaN, or 0, which must count for nothing.
    finite_k = buffer(builder, torch.float32 if widens else p.dtype, key_batch, p.seen_keys, p.head_size)
    move(builder, p.k.block(0, 0, p.seen_keys, p.head_size), finite_k, key_batch, change=Change.FINITE)
    if widens:
        g = replace(g, grad_q=buffer(builder, torch.float32, p.batch, p.queries, p.head_size))
    if sum(block.rows for block in every) < p.queries:
        move(builder, None, g.grad_q, p.batch)
    adds = len(every) > 1
    if widens or (adds and p.dtype == torch.bfloat16):
        of_k, of_v = (buffer(builder, torch.float32, key_batch, p.keys, x.cols) for x in (g.grad_k, g.grad_v))
        g = replace(g, grad_k=of_k, grad_v=of_v)
    if [block.keys for block in every] != [p.keys]:
        for total in (g.grad_k, g.grad_v):
            move(builder, None, total, key_batch)
    for block in every:
        with builder:
            _add_block(g, block, finite_k, adds, builder)
    if widens:
        move(builder, g.grad_q, whole.grad_q, p.batch)
    if g.grad_k is not whole.grad_k:
        move(builder, g.grad_k, whole.grad_k, key_batch)
        move(builder, g.grad_v, whole.grad_v, key_batch)
    if p.keys and p.value_size and (p.window is not None or p.documents or p.key_mask):
        repair_grad_v(replace(whole, forward=p), builder)


KERNEL = Kernel[Backward]("blocks", served(Kind.ATTENTION), _plan)
