"""Split-K over a GQA group: with few KV heads, blocks share out the query heads, and their sums are added."""

from dataclasses import replace

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div, dtype_name
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import Attention, Backward

_FILE, _THREADS, _ROWS_PER_BLOCK = "attention/backward_parts.cu", 256, 8
_KEYS_PER_SM = 200  # a long tile of 128 and a short one would be an even share
GroupPartsArguments = cuda_struct(_FILE, "GroupParts")


def part_count(p: Attention, sm_count: int) -> int:
    """The fewest that fill the card. They divide the group."""
    group = p.batch[-1]
    wanted = ceil_div(_KEYS_PER_SM * sm_count, p.batch_count // group * max(p.keys, 128))
    return next(
        (n for n in range(wanted, min(group, 8 * wanted)) if group % n == 0),
        group if group <= 8 * wanted else 1,
    )


def into_parts(g: Backward, parts: int, builder: Builder) -> Backward:
    """The problem with float32 buffers for the gradients of `k` and `v`, one for each part."""
    if parts == 1:
        return g
    batch = (*g.forward.batch[:-1], parts)
    of_k, of_v = (
        builder.matrix("parts", torch.float32, batch, x.rows, x.cols, x.cols) for x in (g.grad_k, g.grad_v)
    )
    return replace(g, grad_k=of_k, grad_v=of_v, parts=parts)


def add_parts(parted: Backward, whole: Backward, builder: Builder) -> None:
    if parted.parts == 1:
        return
    p, totals = whole.forward, (whole.grad_k, whole.grad_v)
    batch = (*p.batch[:-1], parted.parts)
    code = program("attention_backward_parts", _FILE, dtype_name(p.dtype), GroupPartsArguments, In=p.dtype)
    strides, cols = tuple(map(Strides.of, totals)), tuple(x.cols for x in totals)
    arguments = GroupPartsArguments(strides=strides, batch=batch, keys=p.keys, cols=cols)
    values = [x.pointer(batch) for x in (parted.grad_k, parted.grad_v)]
    values += [x.pointer(batch, writes=True) for x in totals]
    blocks = 2 * ceil_div(batch[0] * batch[1] * p.keys, _ROWS_PER_BLOCK)
    builder.launch_helper(code, blocks, _THREADS, arguments, tuple(values))
