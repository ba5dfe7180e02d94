"""`sm90` and `sm80` for the gradients of attention. attention/backward_warp.cuh has the method."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, Pointer, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import (
    HALF_TYPES,
    LINE_BYTES,
    MAX_BLOCKS,
    Kernel,
    Strides,
    ceil_div,
    config_struct,
    dtype_features,
    dtype_name,
)
from ..._plan.matrix import Matrix
from ..._plan.tma import tensor_map
from ..problem import KEY_MASK, KIND_FEATURES, LONGEST_RUN, OPTION_FEATURES, Attention, Backward, Kind
from .arguments import ATTENTION_CHECKS, AttentionArguments, attention_values, has_whole_vectors, option_bits
from .documents import with_ranges
from .group_parts import add_parts, into_parts, part_count
from .operands import padded, piece_count, prepared
from .tensor_cores import hopper_limit, tensor_core_limit

_SM80_OWN_ROWS, _SM90_OWN_ROWS = 64, 128
_ROW_BYTES = 16  # half a RowPair
_ROWS_PER_BLOCK = 32  # of the kernel that fills them in
# Staging for the results of eight warps, the barriers, and room to align the tiles.
_SM90_EXTRA_BYTES = _SM90_OWN_ROWS * LINE_BYTES + 512 + 1024


class BackwardArguments(ctypes.Structure):
    """trimat::Backward of attention/backward.cuh."""

    _fields_ = (
        ("rows", ctypes.c_void_p),
        ("packed", ctypes.c_void_p * 4),
        *((name, ctypes.c_void_p) for name in Backward.OWN_POINTERS),
        ("forward", AttentionArguments),
        ("packed_strides", Strides * 4),
        *((f"{name}_strides", Strides) for name in Backward.OWN_POINTERS),
        *(
            (name, ctypes.c_int32)
            for name in ("padded_queries", "summed_heads", "vector_heads", "vector_values")
        ),
    )


_CHECKS = ATTENTION_CHECKS + layout_checks(BackwardArguments, "trimat::Backward")


class Pass(NamedTuple):
    """One launch of the main kernel."""

    gradients: str  # "q", or some of "kv"
    step_rows: int
    stages: int
    own_stages: int = 1
    own_in_registers: bool = False


def _width(p: Attention) -> int:
    return padded(max(p.head_size, p.value_size))


def _pair_bytes(p: Attention) -> int:
    """What a row of both operands of a tile takes in shared memory."""
    return 4 * piece_count(p) * _width(p)


def _is_narrow(p: Attention) -> bool:
    return _pair_bytes(p) <= 256


def _stage_bytes(p: Attention, gradients: str, step_rows: int) -> int:
    return step_rows * (_pair_bytes(p) + _ROW_BYTES * (gradients != "q"))


def _padded_queries(p: Attention) -> int:
    return ceil_div(p.queries, _SM90_OWN_ROWS) * _SM90_OWN_ROWS


def _gradient_groups(p: Attention) -> tuple[str, ...]:
    """Keys and values share a pass where both their sums fit in registers."""
    return ("q", "kv") if _width(p) <= (64 if p.dtype == torch.float32 else 128) else ("q", "k", "v")


def _own_bytes(p: Attention, gradients: str) -> int:
    """Of a stage of own rows on Hopper."""
    return _SM90_OWN_ROWS * (_pair_bytes(p) + _ROW_BYTES * (gradients == "q"))


def _sm90_passes(p: Attention, card: Card) -> Iterator[Pass]:
    is_narrow = _is_narrow(p)
    for gradients in _gradient_groups(p):
        in_registers = p.dtype in HALF_TYPES and gradients == "q" and _width(p) == 128 and not p.is_capped
        # A cap and dropout need the registers of a long step for themselves.
        is_long = is_narrow and not (p.is_capped or p.seeds)
        step_rows = 128 if is_long else 64 if _pair_bytes(p) <= 768 else 32
        own_stages = 2 if is_narrow else 1
        free = card.shared_bytes - _SM90_EXTRA_BYTES - own_stages * _own_bytes(p, gradients)
        stages = min(4, free // _stage_bytes(p, gradients, step_rows))
        yield Pass(gradients, step_rows, stages, own_stages, in_registers)


def _sm80_passes(p: Attention, card: Card) -> Iterator[Pass]:
    free = card.shared_bytes - _SM80_OWN_ROWS * _pair_bytes(p)
    for gradients in _gradient_groups(p):
        step_rows = 64 if p.dtype in HALF_TYPES and _width(p) * len(gradients) <= 128 else 32
        yield Pass(gradients, step_rows, min(2, free // _stage_bytes(p, gradients, step_rows)))


def _limit(p: Attention, stages: int, fewest_stages: int) -> str | None:
    if p.value_size == 0:
        return "the values are empty"
    if stages < fewest_stages:
        return f"{dtype_name(p.dtype)} heads of {_width(p)} do not fit in this card's shared memory"
    if p.batch_count * (_padded_queries(p) + p.keys) > MAX_BLOCKS * _ROWS_PER_BLOCK:
        return "it would take too many blocks"
    return None


def _sm90_limit(g: Backward, card: Card) -> str | None:
    p = g.forward
    return hopper_limit(p, card) or _limit(p, min(x.stages for x in _sm90_passes(p, card)), 2)


def _sm80_limit(g: Backward, card: Card) -> str | None:
    p = g.forward
    return tensor_core_limit(p, card) or _limit(p, min(x.stages for x in _sm80_passes(p, card)), 1)


def backward_program(name: str, **members: torch.dtype | int | bool) -> Program:
    label = ", ".join(
        dtype_name(value) if isinstance(value, torch.dtype) else f"{member[1:]}={value}"
        for member, value in members.items()
    )
    file = f"{name}_backward" if name.startswith("sm") else f"backward_{name}"
    text = f'{config_struct(**members)}#include "attention/{file}.cu"\n{_CHECKS}'
    return Program(f"trimat_attention_backward_{name}", label, text)


def _pass_program(
    p: Attention, parts: int, family: str, own_rows: int, each: Pass, **members: int | bool
) -> Program:
    return backward_program(
        family,
        In=p.dtype,
        Out=p.dtype if parts == 1 or each.gradients == "q" else torch.float32,
        **{f"kGrad{name.upper()}": name in each.gradients for name in "qkv"},
        kOptions=option_bits(replace(p, sinks=None, statistics=None)),  # the statistics stand for both
        kWidth=_width(p),
        kPieces=piece_count(p),
        kOwnRows=own_rows,
        kStepRows=each.step_rows,
        kStages=each.stages,
        **members,
    )


def backward_launch(
    g: Backward,
    program: Program,
    blocks: int,
    threads: int,
    gradients: str = "",
    rows: Pointer | None = None,
    packed: Sequence[Matrix | None] = (None,) * 4,
) -> Launch:
    p = g.forward
    forward = AttentionArguments.of(p)
    forward.vector_out = has_whole_vectors(g.grad_out) and has_whole_vectors(p.out) and p.out.cols % 8 == 0
    arguments = BackwardArguments(
        forward=forward,
        packed_strides=(*map(Strides.of, packed),),
        **{f"{name}_strides": Strides.of(getattr(g, name)) for name in g.OWN_POINTERS},
        padded_queries=_padded_queries(p),
        summed_heads=p.batch[-1] // g.parts,
        vector_heads=has_whole_vectors(g.grad_q if gradients == "q" else g.grad_k),
        vector_values=has_whole_vectors(g.grad_v),
    )
    incoming = [x and x.pointer(p.batch) for x in (*packed, g.grad_out, g.grad_statistics)]
    by_part = (*p.batch[:-1], g.parts)
    results = zip("qkv", (g.grad_q, g.grad_k, g.grad_v), (p.batch, by_part, by_part), strict=True)
    outgoing = [x.pointer(batch, writes=True) if name in gradients else None for name, x, batch in results]
    return Launch(
        program, blocks, threads, arguments, (rows, *incoming, *outgoing, *attention_values(p, writes=False))
    )


def _prepare(g: Backward, builder: Builder) -> tuple[Backward, Pointer, list[Matrix]]:
    """The problem as the main kernels take it, its RowPairs, and its packed q, k, v and grad_out.

    The packed keys and values end at the last that a query sees.
    """
    p = g.forward
    assert p.k and p.v
    count = p.batch_count * _padded_queries(p)
    rows = builder.buffer("rows", count * _ROW_BYTES)
    program = backward_program("rows", In=p.dtype, Out=p.out.dtype)
    launch = backward_launch(
        g, program, count // _ROWS_PER_BLOCK, 8 * _ROWS_PER_BLOCK, rows=rows._replace(writes=True)
    )
    builder.launch(launch._replace(dependent_launch=True), main=False)
    operands = p.q, p.k._replace(rows=p.seen_keys), p.v._replace(rows=p.seen_keys), g.grad_out
    packed = [prepared(x, p, builder, _width(p)) for x in operands]
    g = into_parts(g, part_count(p, builder.card.sm_count), builder)
    return replace(g, forward=with_ranges(p, builder)), rows, packed


def _own_tiles(g: Backward, each: Pass, own_rows: int) -> int:
    p = g.forward
    if each.gradients == "q":
        return p.batch_count * ceil_div(p.queries, own_rows)
    return p.batch_count // p.batch[-1] * g.parts * ceil_div(g.grad_k.rows, own_rows)


def _may_be_long(g: Backward, each: Pass) -> bool:
    """Whether the program carries its sums in runs. Only for narrow heads does that cost short ones time."""
    p = g.forward
    terms = p.seen_keys if each.gradients == "q" else p.queries * (p.batch[-1] // g.parts)
    return terms > LONGEST_RUN or not _is_narrow(p)


def _sm90(whole: Backward, builder: Builder) -> None:
    p, card = whole.forward, builder.card
    g, rows, packed = _prepare(whole, builder)
    q, k, v, grad_out = packed
    for each in _sm90_passes(p, card):
        program = _pass_program(
            p,
            g.parts,
            "sm90",
            _SM90_OWN_ROWS,
            each,
            kIsLong=_may_be_long(g, each),
            kOwnStages=each.own_stages,
            kOwnInRegisters=each.own_in_registers,
        )
        blocks = min(card.sm_count, _own_tiles(g, each, _SM90_OWN_ROWS))
        query_box, key_box = (_SM90_OWN_ROWS, each.step_rows)[:: 1 if each.gradients == "q" else -1]
        boxes = (q, query_box), (grad_out, query_box), (k, key_box), (v, key_box)
        launch = backward_launch(g, program, blocks, 384, each.gradients, rows, packed)._replace(
            shared_bytes=each.own_stages * _own_bytes(p, each.gradients)
            + each.stages * _stage_bytes(p, each.gradients, each.step_rows)
            + _SM90_EXTRA_BYTES,
            tensor_maps=tuple(tensor_map(x, p.batch, box) for x, box in boxes),
            dependent_launch=True,
        )
        builder.launch(launch)
    add_parts(g, whole, builder)


def _sm80(whole: Backward, builder: Builder) -> None:
    p = whole.forward
    g, rows, packed = _prepare(whole, builder)
    for each in _sm80_passes(p, builder.card):
        program = _pass_program(p, g.parts, "sm80", _SM80_OWN_ROWS, each, kIsLong=True)
        blocks = _own_tiles(g, each, _SM80_OWN_ROWS)
        shared_bytes = _SM80_OWN_ROWS * _pair_bytes(p) + each.stages * _stage_bytes(
            p, each.gradients, each.step_rows
        )
        launch = backward_launch(g, program, blocks, 2 * _SM80_OWN_ROWS, each.gradients, rows, packed)
        builder.launch(launch._replace(shared_bytes=shared_bytes))
    add_parts(g, whole, builder)


_FEATURES = dtype_features(*HALF_TYPES, torch.float32) | {
    KEY_MASK,
    *OPTION_FEATURES,
    KIND_FEATURES[Kind.ATTENTION],
}
KERNELS = (
    Kernel[Backward]("sm90", _FEATURES, _sm90, _sm90_limit),
    Kernel[Backward]("sm80", _FEATURES, _sm80, _sm80_limit),
)
