"""`sm90` and `sm80` for the gradients of attention. attention/backward_warp.cuh has the method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, Pointer, Program
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, LONGEST_RUN, MAX_BLOCKS, Kernel, Strides, ceil_div, dtype_name
from ..._plan.matrix import Matrix
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..._plan.tma import tensor_map
from ..problem import Attention, Backward, Kind, served
from .arguments import AttentionArguments, attention_values, has_whole_vectors, option_bits
from .documents import with_ranges
from .group_parts import add_parts, into_parts, part_count
from .operands import padded, piece_count, prepared
from .tensor_cores import SM90_EXTRA_BYTES, hopper_limit, tensor_core_limit

_SM80_OWN_ROWS, _SM90_OWN_ROWS = 64, 128
_ROW_BYTES = 16  # half a RowPair
_ROWS_PER_BLOCK = 32  # of the kernel that fills them in
BackwardArguments = cuda_struct("attention/backward.cuh", "Backward", AttentionArguments)


class Pass(NamedTuple):
    """One launch of the main kernel."""

    gradients: str  # "q", or some of "kv"
    own_rows: int
    step_rows: int
    stages: int
    shared_bytes: int
    own_stages: int = 1
    own_in_registers: bool = False


def _width(p: Attention) -> int:
    return padded(max(p.head_size, p.value_size))


def _pair_bytes(p: Attention) -> int:
    """What a row of both operands of a tile takes in shared memory."""
    return 4 * piece_count(p) * _width(p)


def _is_narrow(p: Attention) -> bool:
    return _pair_bytes(p) <= 256


def _ring(p: Attention, card: Card, gradients: str, step_rows: int, most: int, taken: int) -> tuple[int, int]:
    """The stages that fit beside the shared memory that is `taken`, and the bytes of both."""
    stage_bytes = step_rows * (_pair_bytes(p) + _ROW_BYTES * (gradients != "q"))
    stages = min(most, (card.shared_bytes - taken) // stage_bytes)
    return stages, taken + stages * stage_bytes


def _padded_queries(p: Attention) -> int:
    return ceil_div(p.queries, _SM90_OWN_ROWS) * _SM90_OWN_ROWS


def _gradient_groups(p: Attention) -> tuple[str, ...]:
    """Keys and values share a pass where both their sums fit in registers."""
    return ("q", "kv") if _width(p) <= (64 if p.dtype == torch.float32 else 128) else ("q", "k", "v")


def _sm90_passes(p: Attention, card: Card) -> Iterator[Pass]:
    is_narrow = _is_narrow(p)
    for gradients in _gradient_groups(p):
        in_registers = p.dtype in HALF_TYPES and gradients == "q" and _width(p) == 128 and not p.is_capped
        # A cap and dropout need the registers of a long step for themselves.
        is_long = is_narrow and not (p.is_capped or p.seeds)
        step_rows = 128 if is_long else 64 if _pair_bytes(p) <= 768 else 32
        own_stages = 2 if is_narrow else 1
        own_bytes = own_stages * _SM90_OWN_ROWS * (_pair_bytes(p) + _ROW_BYTES * (gradients == "q"))
        ring = _ring(p, card, gradients, step_rows, 4, own_bytes + SM90_EXTRA_BYTES)
        yield Pass(gradients, _SM90_OWN_ROWS, step_rows, *ring, own_stages, in_registers)


def _sm80_passes(p: Attention, card: Card) -> Iterator[Pass]:
    for gradients in _gradient_groups(p):
        step_rows = 64 if p.dtype in HALF_TYPES and _width(p) * len(gradients) <= 128 else 32
        ring = _ring(p, card, gradients, step_rows, 2, _SM80_OWN_ROWS * _pair_bytes(p))
        yield Pass(gradients, _SM80_OWN_ROWS, step_rows, *ring)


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
    return tensor_core_limit(p) or _limit(p, min(x.stages for x in _sm80_passes(p, card)), 1)


def backward_program(name: str, **members: torch.dtype | int | bool) -> Program:
    label = ", ".join(
        dtype_name(value) if isinstance(value, torch.dtype) else f"{member[1:]}={value}"
        for member, value in members.items()
    )
    file = f"{name}_backward" if name.startswith("sm") else f"backward_{name}"
    return program(f"attention_backward_{name}", f"attention/{file}.cu", label, BackwardArguments, **members)


def _pass_program(g: Backward, family: str, each: Pass, **members: int | bool) -> Program:
    p = g.forward
    return backward_program(
        family,
        In=p.dtype,
        Out=p.dtype if g.parts == 1 or each.gradients == "q" else torch.float32,
        **{f"kGrad{name.upper()}": name in each.gradients for name in "qkv"},
        kOptions=option_bits(replace(p, sinks=None, statistics=None)),  # the statistics stand for both
        kWidth=_width(p),
        kPieces=piece_count(p),
        kOwnRows=each.own_rows,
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
    code = backward_program("rows", In=p.dtype, Out=p.out.dtype)
    blocks, threads = count // _ROWS_PER_BLOCK, 8 * _ROWS_PER_BLOCK
    builder.launch_helper(*backward_launch(g, code, blocks, threads, rows=rows._replace(writes=True)))
    operands = p.q, p.k._replace(rows=p.seen_keys), p.v._replace(rows=p.seen_keys), g.grad_out
    packed = prepared(operands, p, builder, _width(p))
    g = into_parts(g, part_count(p, builder.card.sm_count), builder)
    return replace(g, forward=with_ranges(p, builder)), rows, packed


def _own_tiles(g: Backward, each: Pass) -> int:
    p = g.forward
    if each.gradients == "q":
        return p.batch_count * ceil_div(p.queries, each.own_rows)
    return p.batch_count // p.batch[-1] * g.parts * ceil_div(g.grad_k.rows, each.own_rows)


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
        own = {"kOwnStages": each.own_stages, "kOwnInRegisters": each.own_in_registers}
        code = _pass_program(g, "sm90", each, kIsLong=_may_be_long(g, each), **own)
        blocks = min(card.sm_count, _own_tiles(g, each))
        query_box, key_box = (each.own_rows, each.step_rows)[:: 1 if each.gradients == "q" else -1]
        boxes = (q, query_box), (grad_out, query_box), (k, key_box), (v, key_box)
        maps = tuple(tensor_map(x, p.batch, box) for x, box in boxes)
        launch = backward_launch(g, code, blocks, 384, each.gradients, rows, packed)
        builder.launch(
            launch._replace(shared_bytes=each.shared_bytes, tensor_maps=maps, dependent_launch=True)
        )
    add_parts(g, whole, builder)


def _sm80(whole: Backward, builder: Builder) -> None:
    p = whole.forward
    g, rows, packed = _prepare(whole, builder)
    for each in _sm80_passes(p, builder.card):
        code = _pass_program(g, "sm80", each, kIsLong=True)
        launch = backward_launch(
            g, code, _own_tiles(g, each), 2 * each.own_rows, each.gradients, rows, packed
        )
        builder.launch(launch._replace(shared_bytes=each.shared_bytes, dependent_launch=True))
    add_parts(g, whole, builder)


_TRAITS = served(Kind.ATTENTION, float64=False)
KERNELS = (
    Kernel[Backward]("sm90", _TRAITS, _sm90, _sm90_limit),
    Kernel[Backward]("sm80", _TRAITS, _sm80, _sm80_limit),
)
