"""The last launch of a plan by products whose mask is more than a triangle. See attention/repair.cu."""

from dataclasses import replace

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..problem import Attention, Backward
from .arguments import AttentionArguments, attention_program, attention_values, option_bits
from .backward import backward_launch, backward_program

_WARPS, _BLOCKS_PER_SM = 4, 64
_ELEMENTS_OF_A_WARP = 256


def _blocks(p: Attention, matrices: int, rows: int, builder: Builder) -> int:
    warps = matrices * max(min(ceil_div(rows * p.value_size, _ELEMENTS_OF_A_WARP), rows), 1)
    return min(ceil_div(warps, _WARPS), _BLOCKS_PER_SM * builder.card.sm_count)


def repair_results(p: Attention, builder: Builder) -> None:
    code = attention_program(p, "repair", AttentionArguments, kThreads=32 * _WARPS)
    blocks = _blocks(p, p.batch_count, p.queries, builder)
    builder.launch_helper(code, blocks, 32 * _WARPS, AttentionArguments.of(p), attention_values(p))


def repair_grad_v(g: Backward, builder: Builder) -> None:
    p = g.forward
    options = option_bits(replace(p, sinks=None, statistics=None))
    program = backward_program("repair", In=p.dtype, kOptions=options, kThreads=32 * _WARPS)
    blocks = _blocks(p, p.batch_count // p.batch[-1], p.keys, builder)
    builder.launch_helper(*backward_launch(g, program, blocks, 32 * _WARPS, "v"))
