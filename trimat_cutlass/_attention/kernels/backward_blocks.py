"""`blocks`: the gradients of attention by five products, for a block of queries at a time.

It takes any dtype, head size and option. attention/backward_weights.cu stands between the products.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Launch, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, Kernel, Strides, ceil_div, dtype_features
from ..._plan.matrix import Matrix
from ..._plan.move import move
from ..._products.problem import Structure
from ..problem import KEY_MASK, KIND_FEATURES, OPTION_FEATURES, Attention, Backward, Kind
from .arguments import ATTENTION_CHECKS, AttentionArguments, attention_program, attention_values
from .documents import with_ranges
from .products import ROWS, buffer, multiply, pitch, rows_of_a_block

_FEWEST_THREADS, _MOST_THREADS = 128, 512  # of a block
_PER_THREAD, _PER_THREAD_OF_A_FULL_CARD = 4, 16  # elements of a row
_BUSY_THREADS = 1024  # of a multiprocessor
_ROWS_OF_A_WINDOW = 8 * ROWS  # with fewer, launches would cost more than the hidden keys
_BUFFERS = ("scores", "slopes", "probs", "score_gradients", "seeing_q", "seeing_grad")


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_BUFFERS, "grad_out", "grad_statistics")),
        ("forward", AttentionArguments),
        *((f"{name}_strides", Strides) for name in ("grad_out", "grad_statistics")),
        *((name, ctypes.c_int64) for name in ("pitch", "head_pitch", "value_pitch")),
        *((name, ctypes.c_int32) for name in ("top", "rows", "first_key")),
    )


_CHECKS = ATTENTION_CHECKS + layout_checks(_Arguments, "trimat::BackwardWeights")


class _Block(NamedTuple):
    top: int
    rows: int
    first_key: int
    keys: int

    def of_queries(self, x: Matrix) -> Matrix:
        return x.block(self.top, 0, self.rows, x.cols)

    def of_keys(self, x: Matrix) -> Matrix:
        return x.block(self.first_key, 0, self.keys, x.cols)


def _blocks(p: Attention) -> Iterator[_Block]:
    """They cover the entries on or below the diagonal that lie in the window."""
    step = rows_of_a_block(p, 16 if p.dtype == torch.float64 else 12 if p.dtype in HALF_TYPES else 8)
    if p.window is not None:
        step = min(step, max(p.window // ROWS * ROWS, _ROWS_OF_A_WINDOW))
    for top in range(max(0, -p.diagonal), p.queries, step):
        rows = min(step, p.queries - top)
        first = 0 if p.window is None else max(0, top + p.diagonal + 1 - p.window) // ROWS * ROWS
        if first < (end := min(p.keys, top + rows + p.diagonal)):
            yield _Block(top, rows, first, end - first)


def _weigh(g: Backward, block: _Block, buffers: list[Matrix], builder: Builder) -> None:
    p, card = g.forward, builder.card
    rows, longest = p.batch_count * block.rows, max(block.keys, p.head_size, p.value_size)
    is_full = rows * longest >= _PER_THREAD_OF_A_FULL_CARD * _BUSY_THREADS * card.multiprocessors
    runs = ceil_div(longest, _PER_THREAD_OF_A_FULL_CARD if is_full and longest > 128 else _PER_THREAD)
    forward = AttentionArguments.of(p)
    forward.row_threads = min(1 << (runs - 1).bit_length(), _MOST_THREADS)
    threads, incoming = max(forward.row_threads, _FEWEST_THREADS), (g.grad_out, g.grad_statistics)
    pitches = map(pitch, (block.keys, p.head_size, p.value_size))
    program = attention_program(
        replace(p, out=g.grad_out),  # the result's type does not matter
        "attention_backward_weights",
        "attention/backward_weights.cu",
        _CHECKS,
        kMostThreads=_MOST_THREADS,
    )
    launch = Launch(
        program,
        ceil_div(rows * forward.row_threads, threads),
        threads,
        _Arguments(*[None] * 8, forward, *map(Strides.of, incoming), *pitches, *block[:3]),
        (
            *(x.pointer(p.batch, writes=index >= 2) for index, x in enumerate(buffers)),
            *(x and x.pointer(p.batch) for x in incoming),
            *attention_values(p, writes=False),
        ),
        overlaps_previous=card.capability >= 90,
    )
    builder.launch(launch)


def _add_block(g: Backward, block: _Block, finite_k: Matrix, adds: bool, builder: Builder) -> None:
    p, wide = g.forward, torch.promote_types(g.forward.dtype, torch.float32)
    assert p.k and p.v
    diagonal = block.top + p.diagonal - block.first_key

    def new(dtype: torch.dtype, cols: int) -> Matrix:
        return buffer(builder, dtype, p.batch, block.rows, cols)

    stored = [new(wide, block.keys) for _ in range(2)]
    probs, gradients = stored if p.dtype == wide else [new(p.dtype, block.keys) for _ in range(2)]
    q, grad = new(p.dtype, p.head_size), new(p.dtype, p.value_size)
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
    g, blocks, key_batch = replace(whole, forward=p), list(_blocks(p)), (*p.batch[:-1], 1)
    # A key that holds NaN or Inf has made each of its weights NaN, or 0, which must count for nothing.
    finite_k = buffer(builder, p.dtype, key_batch, p.seen_keys, p.head_size)
    move(builder, p.k.block(0, 0, p.seen_keys, p.head_size), finite_k, key_batch, finite=True)
    if sum(block.rows for block in blocks) < p.queries:
        move(builder, None, g.grad_q, p.batch)
    adds = len(blocks) > 1
    if adds and p.dtype in HALF_TYPES:
        of_k, of_v = (buffer(builder, torch.float32, key_batch, p.keys, x.cols) for x in (g.grad_k, g.grad_v))
        g = replace(g, grad_k=of_k, grad_v=of_v)
    if [block.keys for block in blocks] != [p.keys]:
        for total in (g.grad_k, g.grad_v):
            move(builder, None, total, key_batch)
    for block in blocks:
        with builder:
            _add_block(g, block, finite_k, adds, builder)
    if g.grad_k is not whole.grad_k:
        move(builder, g.grad_k, whole.grad_k, key_batch)
        move(builder, g.grad_v, whole.grad_v, key_batch)


_TYPES = dtype_features(*HALF_TYPES, torch.float32, torch.float64)
KERNEL = Kernel[Backward](
    "blocks", _TYPES | {KEY_MASK, *OPTION_FEATURES, KIND_FEATURES[Kind.ATTENTION]}, _plan
)
