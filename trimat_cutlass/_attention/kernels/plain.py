"""`tiled` and `reference`: the attention kernels that run on CUDA cores."""

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div
from ..._plan.raw_layout import RawLayout, raw_layout_limit
from ..._plan.structs import cuda_struct
from ..problem import ENDLESS_WINDOW, RESULTS, Attention, Kind, served
from .arguments import AttentionArguments, attention_program, attention_values
from .documents import with_ranges

_TILE = 64
_ReferenceArguments = cuda_struct("attention/reference.cu", "RawAttention", RawLayout)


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
    Kernel[Attention]("tiled", served(Kind.PROBS, Kind.ATTENTION), _tiled),
    Kernel[Attention]("reference", served(*Kind), _reference, _reference_limit),
)
