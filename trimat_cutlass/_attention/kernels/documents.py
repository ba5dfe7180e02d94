"""Turns segment ids into the range of positions of each one's document (variable-length attention)."""

import math
from dataclasses import replace

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import Attention

_FILE, _THREADS = "attention/documents.cu", 128
DocumentsArguments = cuda_struct(_FILE, "Documents")


def with_ranges(p: Attention, builder: Builder) -> Attention:
    """The problem with `documents` as the kernels read them: a pair of int32 for each position."""
    if (ids := p.documents) is None:
        return p
    sizes = ids.own_sizes(p.batch)
    ranges = builder.matrix("documents", torch.int64, sizes, 1, ids.cols, ids.cols)
    size, blocks = ids.dtype.itemsize, math.prod(sizes) * ceil_div(ids.cols, _THREADS)
    code = program("attention_documents", _FILE, f"{size}-byte ids", DocumentsArguments, kBytes=size)
    arguments = DocumentsArguments(0, 0, Strides.of(ids), sizes, ids.cols)
    values = ids.pointer(sizes), ranges.pointer(sizes, writes=True)
    builder.launch_helper(code, blocks, _THREADS, arguments, values)
    return replace(p, documents=ranges)
