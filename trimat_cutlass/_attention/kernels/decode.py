"""`decode`: attention of few queries, with the keys split across the card."""

import ctypes

from ..._jit.spec import Card, Launch, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, MAX_BLOCKS, Kernel, ceil_div, dtype_features
from ..problem import KEY_MASK, KIND_FEATURES, OPTION_FEATURES, Attention, Kind
from .arguments import ATTENTION_CHECKS, AttentionArguments, attention_program, attention_values
from .operands import padded, prepare_operands
from .tensor_cores import tensor_core_limit

QUERY_TILE = 16
_KEY_TILE = 64
_THREADS = 128
_RING_BYTES = (
    96 * 1024
)  # enough loads in flight for a block to keep its multiprocessor's share of memory busy
_RESERVED_BYTES = 1024  # of shared memory, for each block
_MERGE_SLICES = 8


class DecodeArguments(ctypes.Structure):
    """trimat::Decode of attention/decode.cuh."""

    _fields_ = (("parts", ctypes.c_void_p), ("attention", AttentionArguments), ("splits", ctypes.c_int32))


_CHECKS = ATTENTION_CHECKS + layout_checks(DecodeArguments, "trimat::Decode")


def job_count(p: Attention) -> int:
    return p.batch_count * ceil_div(p.queries, QUERY_TILE)


def _shared_bytes(p: Attention, stages: int) -> int:
    head, value = padded(p.head_size), padded(p.value_size)
    return 2 * (QUERY_TILE * head + stages * _KEY_TILE * (head + value))


def _limit(p: Attention, card: Card) -> str | None:
    if refusal := tensor_core_limit(p, card):
        return refusal
    if _shared_bytes(p, 2) > card.shared_bytes:
        return "two tiles of these keys and values do not fit in this card's shared memory"
    return f"it takes at most {MAX_BLOCKS} tiles of queries" if job_count(p) > MAX_BLOCKS else None


def _split_count(jobs: int, card: Card, shared_bytes: int) -> int:
    """A block for each multiprocessor. Where whole splits would leave many idle, two, if they fit."""
    fills = card.multiprocessors % jobs <= card.multiprocessors // 8
    per_multiprocessor = 1 if fills or 2 * shared_bytes + _RESERVED_BYTES > card.shared_bytes else 2
    return max(1, per_multiprocessor * card.multiprocessors // jobs)


def _plan(p: Attention, builder: Builder) -> None:
    """Nothing here depends on the number of keys, so the plan of a cache stretches as that grows."""
    card, value = builder.card, padded(p.value_size)
    most_stages = max(2, _RING_BYTES // (_shared_bytes(p, 1) - _shared_bytes(p, 0)))
    stages = max(n for n in range(2, most_stages + 1) if _shared_bytes(p, n) <= card.shared_bytes)
    shared_bytes = _shared_bytes(p, stages)
    splits = _split_count(job_count(p), card, shared_bytes)
    rows = p.batch_count * p.queries
    parts = builder.buffer("parts", rows * splits * (4 * value + 16)) if splits > 1 else None
    prepared = prepare_operands(p, builder)
    arguments = DecodeArguments(attention=AttentionArguments.of(prepared), splits=splits)
    sizes = {"kValue": value, "kKeyTile": _KEY_TILE}
    main = Launch(
        attention_program(
            p,
            "attention_decode",
            "attention/sm80_decode.cu",
            _CHECKS,
            kHead=padded(p.head_size),
            **sizes,
            kStages=stages,
        ),
        job_count(p) * splits,
        _THREADS,
        arguments,
        (parts and parts._replace(writes=True), *attention_values(prepared)),
        shared_bytes,
        overlaps_previous=card.capability >= 90,
        blocks_per_length=0,
    )
    builder.launch(main)
    if parts:
        program = attention_program(
            p, "attention_decode_merge", "attention/decode_merge.cu", _CHECKS, **sizes, kSlices=_MERGE_SLICES
        )
        values = (parts, *main.values[1:])
        merge = main._replace(
            program=program, blocks=rows, threads=_MERGE_SLICES * value // 4, values=values, shared_bytes=0
        )
        builder.launch(merge, main=False)


KERNEL = Kernel[Attention](
    "decode",
    dtype_features(*HALF_TYPES) | {KEY_MASK, *OPTION_FEATURES, KIND_FEATURES[Kind.ATTENTION]},
    _plan,
    _limit,
)
