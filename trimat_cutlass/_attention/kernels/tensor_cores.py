"""`sm90` and `sm80`: fused probabilities and attention, by an online softmax as in FlashAttention."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, Program, Value
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, Kernel, Strides, ceil_div, dtype_name
from ..._plan.structs import cuda_struct
from ..._plan.tma import LINE_BYTES, tensor_map
from ..problem import Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .by_rows import by_rows
from .operands import PANEL, padded, piece_count, prepare_operands

_WIDEST_VALUES = 256  # whose sums fit in registers
WIDEST_SM80_HEAD = 576
_MAX_LENGTH = 2**29  # the kernels add up positions in 32 bits
SM80_QUERY_TILE, _SHORT_QUERY_TILE = 64, 32
SM90_QUERY_TILE = 128
# Staging for the results of eight warps, the barriers, and room to align the tiles.
SM90_EXTRA_BYTES = SM90_QUERY_TILE * LINE_BYTES + 512 + 1024
PackedArguments = cuda_struct("attention/attention.cuh", "PackedAttention", AttentionArguments)


class HopperTiling(NamedTuple):
    key_tile: int
    stages: int  # of keys, and as many of values
    query_stages: int  # 0 keeps float32 queries in registers


def tensor_core_limit(p: Attention, widest: int = _WIDEST_VALUES) -> str | None:
    if p.out.dtype not in (p.dtype, torch.float32):
        return f"it does not compute {dtype_name(p.out.dtype)} from {dtype_name(p.dtype)}"
    return size_limit(p, 128 if p.dtype == torch.float32 else widest)


def size_limit(p: Attention, largest: int) -> str | None:
    if p.head_size == 0 or max(p.head_size, p.value_size) > largest:
        return f"it takes {dtype_name(p.dtype)} head sizes from 1 to {largest}"
    if p.seen_keys == 0:
        return "no query sees any key"
    if max(p.queries, p.keys) > _MAX_LENGTH:
        return f"it takes at most {_MAX_LENGTH} queries or keys"
    return None


def hopper_limit(p: Attention, card: Card) -> str | None:
    return tensor_core_limit(p) if card.capability == 90 else f"it needs sm_90, not {card.arch}"


def _value_width(p: Attention) -> int:
    """The next width that one wgmma covers."""
    return 1 << (padded(p.value_size) - 1).bit_length()


def _row_bytes(p: Attention) -> tuple[int, int]:
    """What a query or key, and a value, take in shared memory."""
    per_column = 2 * piece_count(p)
    return per_column * padded(p.head_size), per_column * _value_width(p) if p.v else 0


def _program(p: Attention, family: str, **members: int | bool) -> Program:
    kind = p.kind.name.lower()
    sizes = {"kHead": padded(p.head_size), "kValue": _value_width(p), "kPieces": piece_count(p)}
    return attention_program(p, f"{family}_{kind}", PackedArguments, f"{kind}_{family}", **sizes, **members)


def _arguments(p: Attention, prepared: Attention) -> tuple[ctypes.Structure, tuple[Value, ...]]:
    """And what fills their head. The call's own operands stay, for the results that are computed again."""
    p, packed = replace(p, documents=prepared.documents), (prepared.q, prepared.k, prepared.v)
    arguments = PackedArguments(
        attention=AttentionArguments.of(p), packed_strides=(*map(Strides.of, packed),)
    )
    return arguments, (*(x and x.pointer(p.batch) for x in packed), *attention_values(p))


def value_blocks(p: Attention) -> Iterator[Attention]:
    """Values that are too wide take several launches, each of which computes the scores."""
    if p.v is None or p.value_size <= _WIDEST_VALUES:
        yield p
        return
    for left in range(0, p.value_size, _WIDEST_VALUES):
        cols = min(_WIDEST_VALUES, p.value_size - left)
        yield replace(p, v=p.v.block(0, left, p.v.rows, cols), out=p.out.block(0, left, p.queries, cols))


def _sm80_tiling(p: Attention) -> tuple[int, int, int]:
    """The rows of a tile of queries and of keys, and the bytes of shared memory."""
    key_bytes, value_bytes = _row_bytes(p)
    both_buffers = key_bytes + (value_bytes or key_bytes)
    # One size for all cards, within the registers and, for heads up to 256, the 99 KB of the smallest.
    # 16-bit probabilities need a whole line.
    key_tile = 64 if p.dtype in HALF_TYPES and (both_buffers <= 768 or p.kind is Kind.PROBS) else 32
    query_tile = _SHORT_QUERY_TILE if p.queries <= _SHORT_QUERY_TILE else SM80_QUERY_TILE
    return query_tile, key_tile, query_tile * key_bytes + key_tile * both_buffers


def _sm80_limit(p: Attention, card: Card) -> str | None:
    if refusal := tensor_core_limit(p, WIDEST_SM80_HEAD):
        return refusal
    fits = _sm80_tiling(next(value_blocks(p)))[2] <= card.shared_bytes
    return None if fits else f"heads of {p.head_size} do not fit in this card's shared memory"


def _sm80(whole: Attention, builder: Builder) -> None:
    operands = prepare_operands(whole, builder)
    # Pieces of float32 are wider than their values, which one launch takes.
    blocks = value_blocks(operands) if whole.value_size > _WIDEST_VALUES else [operands]
    for p, prepared in zip(value_blocks(whole), blocks, strict=True):
        query_tile, key_tile, shared_bytes = _sm80_tiling(p)
        main = Launch(
            _program(p, "sm80", kQueryTile=query_tile, kKeyTile=key_tile),
            p.batch_count * ceil_div(p.queries, query_tile),
            2 * query_tile,
            *_arguments(p, prepared),
            shared_bytes,
            dependent_launch=True,
            blocks_per_length=0,
        )
        builder.launch(main)


def _hopper_tiling(p: Attention, card: Card) -> HopperTiling:
    key_bytes, value_bytes = _row_bytes(p)
    widest = max(padded(p.head_size), _value_width(p))
    query_stages = 1
    if p.dtype == torch.float32:
        # The widest tile whose scores, and pieces of weights, fit in registers beside the rest.
        key_tile = (128 if p.kind is Kind.PROBS else 64) * PANEL // widest
        if p.q.row_major and (p.kind is Kind.PROBS or widest == PANEL):
            query_stages = 0
    else:
        key_tile, query_stages = (128, 2) if widest <= 128 else (64, 1)
    free = card.shared_bytes - SM90_EXTRA_BYTES - query_stages * SM90_QUERY_TILE * key_bytes
    stages = min(4, free // (key_tile * (key_bytes + value_bytes)))
    return HopperTiling(key_tile, stages, query_stages)


def _sm90(p: Attention, builder: Builder) -> None:
    card = builder.card
    tiling = _hopper_tiling(p, card)
    prepared = prepare_operands(p, builder, with_queries=tiling.query_stages > 0)
    maps = [tensor_map(x, p.batch, tiling.key_tile) for x in (prepared.k, prepared.v) if x]
    # Queries that go to registers leave their parameter unused.
    q_map = tensor_map(prepared.q, p.batch, SM90_QUERY_TILE) if tiling.query_stages else maps[0]
    key_bytes, value_bytes = _row_bytes(p)
    main = Launch(
        _program(
            p,
            "sm90",
            kQueryTile=SM90_QUERY_TILE,
            kKeyTile=tiling.key_tile,
            kStages=tiling.stages,
            kQueryStages=tiling.query_stages,
            kPingPong=p.kind is Kind.ATTENTION,
        ),
        min(card.sm_count, p.batch_count * ceil_div(p.queries, SM90_QUERY_TILE)),
        384,
        *_arguments(p, prepared),
        tiling.query_stages * SM90_QUERY_TILE * key_bytes
        + tiling.stages * tiling.key_tile * (key_bytes + value_bytes)
        + SM90_EXTRA_BYTES,
        (q_map, *maps),
        dependent_launch=True,
        blocks_per_length=0,
    )
    builder.launch(main)


_TRAITS = served(Kind.PROBS, Kind.ATTENTION, float64=False)
KERNELS = (
    Kernel[Attention]("sm90", _TRAITS, by_rows(_sm90), hopper_limit),
    Kernel[Attention]("sm80", _TRAITS, by_rows(_sm80), _sm80_limit),
)
