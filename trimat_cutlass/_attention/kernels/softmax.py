"""`softmax`: the causal softmax of stored scores, by attention/softmax.cu and softmax_short.cu."""

from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program, Value
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..problem import Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .by_rows import by_rows

_FILLING_WORDS = 8 * 1024  # of scores, for each SM
_THREADS = 128  # of a block, unless a row needs more
# The lanes that share a short row, by its most keys. Fewer would read parts of sectors, and more would idle.
_SHORT_LANES = {4: 1, 8: 2, 32: 4, 64: 8, 256: 16, 512: 32}
_SHORT_PER_THREAD = 16


class _Layout(NamedTuple):
    program: Program
    row_threads: int


def _is_contiguous(p: Attention) -> bool:
    return all(x.row_major for x in (p.q, p.key_mask, p.out) if x)


def _are_aligned_alike(x: Matrix, y: Matrix) -> bool:
    steps = [(each.dtype, each.row_stride, each.batch_strides) for each in (x, y)]
    return (x.vector_rows and y.vector_rows) or (x.aligned and y.aligned and steps[0] == steps[1])


def _short(p: Attention, lanes: int, per_thread: int) -> _Layout:
    held_bytes = per_thread * max(p.dtype.itemsize, 4)
    program = attention_program(
        p,
        "softmax_short",
        AttentionArguments,
        "softmax_short",
        kRowLanes=lanes,
        kPerThread=per_thread,
        kIsContiguous=_is_contiguous(p),
        kThreads=_THREADS,
        kBlocksPerSM={64: 8, 128: 6, 192: 4}[held_bytes],
    )
    return _Layout(program, lanes)


def _span(p: Attention) -> int:
    """The kernel reads from the vector boundary before a row's start."""
    return p.keys + (0 if p.q.vector_rows else VECTOR_BYTES // p.dtype.itemsize - 1)


def _long(p: Attention, per_thread: int, most_threads: int, blocks_per_sm: int) -> _Layout:
    in_vectors = _is_contiguous(p)
    runs = ceil_div(_span(p) if in_vectors else p.keys, per_thread)
    program = attention_program(
        p,
        "softmax",
        AttentionArguments,
        "softmax",
        kPerThread=per_thread,
        kInVectors=in_vectors,
        kTurnsStores=in_vectors and p.dtype.itemsize < 8 and not _are_aligned_alike(p.q, p.out),
        kMostThreads=most_threads,
        kBlocksPerSM=blocks_per_sm,
    )
    return _Layout(program, min(1 << (runs - 1).bit_length(), most_threads))


def _layout(p: Attention, card: Card) -> _Layout:
    rows, words = p.batch_count * p.queries, max(p.dtype.itemsize // 4, 1)
    if lanes := next((lanes for most, lanes in _SHORT_LANES.items() if p.keys <= most), 0):
        return _short(p, lanes, _SHORT_PER_THREAD)
    most_per_thread = 32 if words == 1 else 24  # that do not spill
    if p.keys <= 32 * most_per_thread and rows > 4 * card.sm_count:
        return _short(p, 32, most_per_thread)
    if not _is_contiguous(p):
        return _long(p, 8, 1024 // words, 1)
    span = _span(p)
    if rows * span * words <= _FILLING_WORDS * card.sm_count or rows <= card.sm_count:
        return _long(p, 8 // words if span * words**2 <= _FILLING_WORDS else 16, 1024 // words, 1)
    # Loads in flight need many threads: as many blocks as fit without spills.
    return _long(p, 32, 256, 3) if words == 1 else _long(p, 8, 256, 3)


def plan_softmax(p: Attention, builder: Builder, scalars: tuple[Value, ...] = Attention.SCALARS) -> None:
    """`p.out` may be `p.q`."""
    program, row_threads = _layout(p, builder.card)
    threads = max(row_threads, _THREADS)
    blocks = ceil_div(p.batch_count * p.queries * row_threads, threads)
    arguments, values = AttentionArguments.of(p), attention_values(p)[: -len(scalars)] + scalars
    arguments.row_threads = row_threads
    builder.launch(
        Launch(program, min(blocks, MAX_BLOCKS), threads, arguments, values, dependent_launch=True)
    )


KERNEL = Kernel[Attention]("softmax", served(Kind.SOFTMAX), by_rows(plan_softmax))
