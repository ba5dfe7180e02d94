"""`softmax`, `tiled` and `reference`: the softmax and attention kernels that run on CUDA cores."""

from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, Value
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.raw_layout import RawLayout, raw_layout_limit
from ..._plan.structs import cuda_struct
from ..problem import ENDLESS_WINDOW, RESULTS, Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values, has_whole_vectors
from .by_rows import by_rows
from .documents import with_ranges

_TILE = 64
_FILLING_WORDS = 8 * 1024  # of scores, for each SM
_FEW_SCORES = 1024  # for each SM
_SHORT_ROW = 128
_SHORT_ROW_LANES = (1, 4)  # a whole warp for each would be mostly idle
_ReferenceArguments = cuda_struct("attention/reference.cu", "RawAttention", RawLayout)


class _Rows(NamedTuple):
    """How softmax.cu reads a row."""

    per_thread: int
    most_threads: int  # of a block
    blocks_per_sm: int  # of such blocks
    span: int
    vector_lanes: int = 0  # the lanes whose vectors are neighbours, or 0 for single elements


def _softmax_rows(p: Attention, card: Card) -> _Rows:
    rows, words = p.batch_count * p.queries, max(p.dtype.itemsize // 4, 1)
    is_contiguous = all(x.row_major for x in (p.q, p.key_mask, p.out) if x)
    # A call that cannot fill the card is over soonest with little for each thread.
    if rows * p.keys <= _FEW_SCORES * card.sm_count and p.keys <= 2 * 32:
        return _Rows(2, 128, 1, p.keys)
    is_ragged = not (is_contiguous and has_whole_vectors(p.q) and has_whole_vectors(p.out))
    if p.keys <= _SHORT_ROW * words and (words > 1 or is_ragged):
        return _Rows(8, 128, 8 // words, p.keys)
    if not is_contiguous:
        return _Rows(8, 1024 // words, 1, p.keys)
    # The kernel reads from the vector boundary before a row's start.
    span = p.keys + (0 if p.q.vector_rows else VECTOR_BYTES // p.dtype.itemsize - 1)
    if rows * span * words <= _FILLING_WORDS * card.sm_count or rows <= card.sm_count:
        found = _Rows(8 // words if span * words**2 <= _FILLING_WORDS else 16, 1024 // words, 1, span)
    else:  # Loads in flight need many threads: as many blocks as fit without spills.
        found = _Rows(32, 256, 3, span) if words == 1 else _Rows(8, 512, 2, span)
    return found._replace(
        vector_lanes=next((n for n in _SHORT_ROW_LANES if span <= n * found.per_thread), 32)
    )


def plan_softmax(p: Attention, builder: Builder, scalars: tuple[Value, ...] = Attention.SCALARS) -> None:
    """`p.out` may be `p.q`."""
    per_thread, most_threads, occupancy, span, lanes = _softmax_rows(p, builder.card)
    least = max(lanes, 1)
    row_threads = min(least << (ceil_div(span, least * per_thread) - 1).bit_length(), most_threads)
    threads = max(row_threads, 128)
    program = attention_program(
        p,
        "softmax",
        AttentionArguments,
        "softmax",
        kPerThread=per_thread,
        kRowLanes=lanes,
        kInVectors=lanes > 0,
        kMostThreads=most_threads,
        kBlocksPerSM=occupancy,
    )
    blocks = ceil_div(p.batch_count * p.queries * row_threads, threads)
    arguments, values = AttentionArguments.of(p), attention_values(p)[: -len(scalars)] + scalars
    arguments.row_threads = row_threads
    builder.launch(
        Launch(program, min(blocks, MAX_BLOCKS), threads, arguments, values, dependent_launch=True)
    )


def _tiled(p: Attention, builder: Builder) -> None:
    # Each tile of values computes the scores again, so they are wide where registers allow.
    value_tile = 2 * _TILE if p.value_size > _TILE and p.dtype != torch.float64 else _TILE
    program = attention_program(p, "tiled", AttentionArguments, kValueTile=value_tile)
    across = max(1, ceil_div(p.value_size, value_tile))
    p, blocks = with_ranges(p, builder), min(p.batch_count * ceil_div(p.queries, _TILE) * across, MAX_BLOCKS)
    launch = Launch(program, blocks, 256, AttentionArguments.of(p), attention_values(p), blocks_per_length=0)
    builder.launch(launch)


def _reference(p: Attention, builder: Builder) -> None:
    assert p.raw
    tensors, out = p.raw.tensors, p.raw.tensors["out"]
    layouts = {f"{slot}_layout": RawLayout.of(x) for slot, x in tensors.items()}
    pointers = [tensors[slot].pointer(slot in RESULTS) if slot in tensors else None for slot in p.POINTERS]
    builder.repeats = ()  # it walks the whole batch by itself
    arguments = _ReferenceArguments(**layouts, diagonal=p.raw.diagonal, is_capped=p.is_capped)
    arguments.window = ENDLESS_WINDOW if p.raw.window is None else p.raw.window
    arguments.id_bytes = tensors["documents"].dtype.itemsize if "documents" in tensors else 0
    arguments.narrow_sinks = "sinks" in tensors and tensors["sinks"].dtype.itemsize == 2
    program = attention_program(p, "reference", _ReferenceArguments)
    blocks = min(out.batch_count * out.shape[-2], MAX_BLOCKS)
    builder.launch(Launch(program, blocks, 128, arguments, (*pointers, *p.SCALARS)))


def _reference_limit(p: Attention, card: Card) -> str | None:
    return raw_layout_limit(p.raw and p.raw.tensors["out"])


KERNELS = (
    Kernel[Attention]("softmax", served(Kind.SOFTMAX), by_rows(plan_softmax)),
    Kernel[Attention]("tiled", served(Kind.PROBS, Kind.ATTENTION), _tiled),
    Kernel[Attention]("reference", served(*Kind), _reference, _reference_limit),
)
