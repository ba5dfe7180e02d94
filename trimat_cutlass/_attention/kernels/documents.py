"""Turns segment ids into the range of positions of each one's document."""

import ctypes
import math
from dataclasses import replace

import torch

from ..._jit.spec import Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div, config_struct
from ..._plan.matrix import BATCH_RANK
from ..problem import Attention

_THREADS = 128


class DocumentsArguments(ctypes.Structure):
    _fields_ = (
        ("ids", ctypes.c_void_p),
        ("ranges", ctypes.c_void_p),
        ("strides", Strides),
        ("batch", ctypes.c_uint32 * BATCH_RANK),
        ("length", ctypes.c_int32),
    )


_CHECKS = layout_checks(DocumentsArguments, "trimat::Documents")


def with_ranges(p: Attention, builder: Builder) -> Attention:
    """The problem with `documents` as the kernels read them: a pair of int32 for each position."""
    if (ids := p.documents) is None:
        return p
    sizes = ids.own_sizes(p.batch)
    ranges = builder.matrix("documents", torch.int64, sizes, 1, ids.cols, ids.cols)
    text = config_struct(kBytes=ids.dtype.itemsize) + '#include "attention/documents.cu"\n' + _CHECKS
    launch = Launch(
        Program("trimat_attention_documents", f"{ids.dtype.itemsize}-byte ids", text),
        math.prod(sizes) * ceil_div(ids.cols, _THREADS),
        _THREADS,
        DocumentsArguments(0, 0, Strides.of(ids), sizes, ids.cols),
        (ids.pointer(sizes), ranges.pointer(sizes, writes=True)),
        dependent_launch=True,
    )
    builder.launch(launch, main=False)
    return replace(p, documents=ranges)
