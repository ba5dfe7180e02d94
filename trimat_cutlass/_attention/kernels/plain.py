"""`softmax`, `tiled` and `reference`: the softmax and attention kernels that run on CUDA cores."""

import torch

from ..._jit.spec import Card, Launch, Value
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..._plan.raw_layout import RawLayout, raw_layout_limit
from ..._plan.structs import cuda_struct
from ..problem import ENDLESS_WINDOW, RESULTS, Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .by_rows import by_rows
from .documents import with_ranges

_TILE = 64
_FILLING_WORDS = 8 * 1024  # of scores, for each SM
_SHORT_ROW_LANES = (1, 4)  # a whole warp for each would be mostly idle
_ReferenceArguments = cuda_struct("attention/reference.cu", "RawAttention", RawLayout)


def _softmax_threads(p: Attention, span: int, contiguous: bool, card: Card) -> tuple[int, int, int]:
    """The scores of a thread, the most threads of a block, and how many such blocks must fit on an SM."""
    rows, words = p.batch_count * p.queries, max(p.dtype.itemsize // 4, 1)
    # A call that cannot fill the card is over soonest with little for each thread.
    if rows * span * words <= _FILLING_WORDS * card.sm_count or rows <= card.sm_count:
        return 8 // words if span * words**2 <= _FILLING_WORDS else 16, 1024 // words, 1
    # Loads in flight need many threads: as many blocks as fit without spills.
    return 32 // words, 256, 3 if contiguous and words == 1 else 2


def plan_softmax(p: Attention, builder: Builder, scalars: tuple[Value, ...] = Attention.SCALARS) -> None:
    """`p.out` may be `p.q`."""
    # The kernel reads from the vector boundary before a row's start.
    span = p.keys + (0 if p.q.vector_rows else VECTOR_BYTES // p.dtype.itemsize - 1)
    contiguous = all(x.row_major for x in (p.q, p.key_mask, p.out) if x)
    per_thread, most_threads, occupancy = _softmax_threads(p, span, contiguous, builder.card)
    lanes = next((n for n in _SHORT_ROW_LANES if span <= n * per_thread), 32)
    row_threads = min(lanes << (ceil_div(span, lanes * per_thread) - 1).bit_length(), most_threads)
    threads = max(row_threads, 128)
    program = attention_program(
        p,
        "softmax",
        AttentionArguments,
        "softmax",
        kPerThread=per_thread,
        kRowLanes=lanes,
        kContiguous=contiguous,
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
