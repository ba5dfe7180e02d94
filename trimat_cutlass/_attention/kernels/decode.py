"""`decode`: attention of few queries by split-KV, as in Flash-Decoding: the KV cache is shared out to SMs."""

import math
from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, MAX_BLOCKS, RESERVED_SHARED_BYTES, Kernel, ceil_div
from ..._plan.matrix import Matrix
from ..._plan.structs import cuda_struct
from ..problem import LONG_KV_CACHE, SHORT_KV_CACHE, TINY_KV_CACHE, Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .documents import with_ranges
from .operands import padded, prepare_operands
from .tensor_cores import WIDEST_SM80_HEAD, size_limit, tensor_core_limit, value_blocks

QUERY_TILE = 16
_KEY_TILE = 64
# Enough loads in flight for a block to keep its SM's share of memory busy.
_RING_BYTES = 96 * 1024
# A key mask or a narrow head leaves a block waiting on itself, so several share an SM.
_SHARING_BLOCKS, _SHARING_RING_BYTES, _NARROW_HEAD = 3, 64 * 1024, 32
_MERGE_SLICES = 8
# On CUDA cores, which keep up with float32 and float64.
_PLAIN_QUERY_TILE, _PLAIN_WARPS, _WIDEST_PLAIN_HEAD = 4, 8, 256
_LOAD_WORDS, _WORDS_OF_TWO_BLOCKS = 32, 48
DecodeArguments = cuda_struct("attention/decode.cuh", "Decode", AttentionArguments)


class _Main(NamedTuple):
    """The launch that reads the keys."""

    program: Program
    threads: int
    shared_bytes: int
    splits: int


def _plain_query_tile(p: Attention) -> int:
    return 1 if p.queries == 1 else _PLAIN_QUERY_TILE


def _query_tile(p: Attention) -> int:
    return QUERY_TILE if p.dtype in HALF_TYPES else _plain_query_tile(p)


def job_count(p: Attention) -> int:
    return p.batch_count * ceil_div(p.queries, _query_tile(p))


def _is_crowded(p: Attention, card: Card) -> bool:
    """Many short caches fill the card with a warp each, where most warps of a block would have no key."""
    return p.keys <= SHORT_KV_CACHE and job_count(p) >= _PLAIN_WARPS * card.sm_count


def _wastes_tensor_cores(p: Attention, card: Card) -> bool:
    """Their tiles would be mostly padding, for a head that is narrow, or needs a copy or several passes.

    The backward kernels reproduce the tensor cores' statistics bit for bit, so those stay there.
    """
    if p.keys > TINY_KV_CACHE or p.queries > 1 or p.statistics or not _is_crowded(p, card):
        return False
    widest = max(p.head_size, p.value_size)
    return math.gcd(p.head_size, p.value_size) % 8 > 0 or not _NARROW_HEAD < widest <= _WIDEST_PLAIN_HEAD


def _part_bytes(p: Attention) -> int:
    return max(p.dtype.itemsize, 4) * padded(p.value_size) + 16


def _shared_bytes(p: Attention, stages: int) -> int:
    head, value = padded(p.head_size), padded(p.value_size)
    return 2 * (QUERY_TILE * head + stages * _KEY_TILE * (head + value))


def _limit(p: Attention, card: Card) -> str | None:
    if p.dtype not in HALF_TYPES:
        if refusal := size_limit(p, _WIDEST_PLAIN_HEAD):
            return refusal
        if p.out.dtype != p.dtype:
            return "its result has the dtype of the operands"
    elif refusal := tensor_core_limit(p, WIDEST_SM80_HEAD):
        return refusal
    elif _shared_bytes(next(value_blocks(p)), 2) > card.shared_bytes:
        return "two tiles of these keys and values do not fit in this card's shared memory"
    return f"it takes at most {MAX_BLOCKS} tiles of queries" if job_count(p) > MAX_BLOCKS else None


def _program(p: Attention, file: str, **members: int | bool) -> Program:
    sizes = {"kValue": padded(p.value_size), "kKeyTile": _KEY_TILE, "kQueryTile": _query_tile(p)}
    entry = f"attention_{file.removeprefix('sm80_')}"
    return attention_program(p, file, DecodeArguments, entry, **sizes | members)


def _splits(p: Attention, card: Card, occupancy: int) -> int:
    return max(1, occupancy * card.sm_count // job_count(p)) if p.keys > SHORT_KV_CACHE else 1


def _on_tensor_cores(p: Attention, card: Card) -> _Main:
    jobs = job_count(p)
    is_long, shares = p.keys > LONG_KV_CACHE, p.key_mask or max(p.head_size, p.value_size) <= _NARROW_HEAD
    ring_bytes = _SHARING_RING_BYTES if shares else _RING_BYTES
    if p.keys <= SHORT_KV_CACHE:  # two stages hold it all, and leave room for other blocks
        ring_bytes = 0
    most_stages = max(2, ring_bytes // (_shared_bytes(p, 1) - _shared_bytes(p, 0)))
    stages = max(n for n in range(2, most_stages + 1) if _shared_bytes(p, n) <= card.shared_bytes)
    shared_bytes = _shared_bytes(p, stages)
    # A block for each SM. Where whole splits would leave many idle, two, if they fit.
    fills = card.sm_count % jobs <= card.sm_count // 8
    fitting = (card.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)
    occupancy = min(_SHARING_BLOCKS if shares else 1 if fills else 2, fitting)
    program = _program(p, "sm80_decode", kHead=padded(p.head_size), kStages=stages, kIsLong=is_long)
    return _Main(program, 128, shared_bytes, _splits(p, card, occupancy))


def _is_by_columns(x: Matrix | None) -> bool:
    return bool(x and x.row_stride == 1 and x.cols > 1)


def _on_cuda_cores(p: Attention, card: Card) -> _Main:
    head, rows = padded(p.head_size), _plain_query_tile(p)
    # A lane's registers for one key and its value, and as many for each query and its sums.
    words = (head + padded(p.value_size)) * max(p.dtype.itemsize, 4) // 128
    most = 1 << max(_LOAD_WORDS // words, 1).bit_length() - 1
    at_once = min(_KEY_TILE // _PLAIN_WARPS // (1 + (rows > 1)), most)
    occupancy = 2 if (rows + at_once) * words <= _WORDS_OF_TWO_BLOCKS else 1
    warps = 1 if _is_crowded(p, card) else _PLAIN_WARPS
    members = {
        "kHead": head,
        "kKeysAtOnce": at_once,
        "kKeysByColumns": at_once > 1 and _is_by_columns(p.k),
        "kValuesByColumns": at_once > 1 and _is_by_columns(p.v),
        "kWarps": warps,
        "kBlocksPerSM": occupancy * _PLAIN_WARPS // warps,
    }
    program = _program(p, "plain_decode", kQueryTile=rows, **members)
    return _Main(program, 32 * warps, warps * rows * _part_bytes(p), _splits(p, card, occupancy))


def _plan(p: Attention, builder: Builder) -> None:
    """It asks only whether a KV cache is tiny, short or long, so a plan can be patched as the cache grows."""
    if p.dtype not in HALF_TYPES or _wastes_tensor_cores(p, builder.card):
        _launch(with_ranges(p, builder), _on_cuda_cores(p, builder.card), builder)
        return
    for own, prepared in zip(value_blocks(p), value_blocks(prepare_operands(p, builder)), strict=True):
        with builder:
            _launch(prepared, _on_tensor_cores(own, builder.card), builder)


def _launch(p: Attention, main: _Main, builder: Builder) -> None:
    rows = p.batch_count * p.queries
    parts = builder.buffer("parts", rows * main.splits * _part_bytes(p)) if main.splits > 1 else None
    launch = Launch(
        main.program,
        job_count(p) * main.splits,
        main.threads,
        DecodeArguments(attention=AttentionArguments.of(p), splits=main.splits),
        (parts and parts._replace(writes=True), *attention_values(p)),
        main.shared_bytes,
        dependent_launch=True,
        blocks_per_length=0,
    )
    builder.launch(launch)
    if parts:
        merge = _program(p, "decode_merge", kSlices=_MERGE_SLICES)
        threads, values = _MERGE_SLICES * padded(p.value_size) // 4, (parts, *launch.values[1:])
        builder.launch_helper(merge, rows, threads, launch.arguments, values, blocks_per_length=0)


KERNEL = Kernel[Attention]("decode", served(Kind.ATTENTION), _plan, _limit)
