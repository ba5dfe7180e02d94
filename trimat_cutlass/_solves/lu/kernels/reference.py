"""`reference`: the naive kernels of custom_kernels/solves/lu/reference.cu."""

import enum
import math
from collections.abc import Mapping

import torch

from ...._jit.spec import Launch, Pointer
from ...._plan.builder import Builder
from ...._plan.kernel import MAX_BLOCKS, ceil_div, dtype_name
from ...._plan.program import program
from ...._plan.raw_layout import RawLayout, RawTensor
from ...._plan.structs import cuda_struct
from ..problem import Kind, LUProblem

_THREADS = 256
_SLOTS = ("a", "lu", "pivots", "b", "x")  # that have layouts. The others are contiguous.
_Arguments = cuda_struct("solves/lu/reference.cu", "RawLU", RawLayout)


class _Stage(enum.IntEnum):
    """The values are those of reference.cu."""

    FACTORS = 0
    SYSTEMS = 1
    DETERMINANTS = 2


def plan(p: LUProblem, builder: Builder) -> None:
    own, expanded, left, adjoint = dict(p.raw.own), dict(p.raw.expanded), p.raw.left, p.raw.adjoint
    builder.repeats = ()  # it walks the whole batch by itself
    if "a" in own:
        *batch, rows, cols = own["a"].shape
        if p.kind is Kind.INVERSE:
            own["lu"] = expanded["lu"] = _buffer(builder, p.dtype, *batch, rows, cols)
            own["pivots"] = expanded["pivots"] = _buffer(builder, torch.int32, *batch, 1, cols)
        own["info"] = own.get("info") or _buffer(builder, torch.int32, *batch, 1, 1)
        written = {slot: own[slot].pointer(writes=True) for slot in ("lu", "pivots", "info")}
        _launch(builder, _Stage.FACTORS, own, {"a": own["a"].pointer(), **written})
    if p.kind is not Kind.FACTORS:
        used: list[str] = [slot for slot in ("lu", "pivots", "b", "x", "sign") if slot in expanded]
        pointers = {slot: expanded[slot].pointer(writes=slot in ("x", "sign")) for slot in used}
        stage = _Stage.DETERMINANTS if p.kind is Kind.DETERMINANT else _Stage.SYSTEMS
        _launch(builder, stage, expanded, pointers, left, adjoint)


def _buffer(builder: Builder, dtype: torch.dtype, *shape: int) -> RawTensor:
    slot = builder.buffer("factors", math.prod(shape) * dtype.itemsize).slot
    return RawTensor.of(slot, torch.empty(shape, dtype=dtype, device="meta"))


def _launch(
    builder: Builder,
    stage: _Stage,
    tensors: Mapping[str, RawTensor],
    pointers: Mapping[str, Pointer],
    left: bool = True,
    adjoint: bool = False,
) -> None:
    result, dtype = tensors["lu" if stage is _Stage.FACTORS else "x"], tensors["lu"].dtype
    count, (rows, cols) = result.batch_count, result.shape[-2:]
    code = program("solve_lu_reference", "solves/lu/reference.cu", dtype_name(dtype), _Arguments, T=dtype)
    layouts = (RawLayout.of(tensors.get(slot)) for slot in _SLOTS)
    conjugates = (slot in tensors and tensors[slot].conj for slot in ("a", "lu", "b"))
    arguments = _Arguments(*[None] * 8, *layouts, stage, left, adjoint, *conjugates)
    blocks = count if stage is _Stage.FACTORS else ceil_div(count * (cols if left else rows), _THREADS)
    wide_bytes = torch.promote_types(dtype, torch.float64).itemsize
    with builder:
        wide = builder.buffer("wide", wide_bytes * count * rows * cols)._replace(writes=True)
        values = (*map(pointers.get, LUProblem.POINTERS), wide)
        builder.launch(Launch(code, min(blocks, MAX_BLOCKS), _THREADS, arguments, values, 4 * _THREADS))
