"""Brings q, k and v into the form that the tensor-core kernels read: aligned rows of a 16-bit type."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div, dtype_name
from ..._plan.matrix import Matrix
from ..._plan.move import is_column_major
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import Attention
from .documents import with_ranges

PANEL = 64  # 16-bit columns in a line of shared memory
_VECTOR = 8  # 16-bit elements, which a thread writes
_FILE, _THREADS = "attention/prepare.cu", 256
_Operand = cuda_struct(_FILE, "PreparedOperand")
PrepareArguments = cuda_struct(_FILE, "Preparation", _Operand)


def piece_count(p: Attention) -> int:
    """How many 16-bit pieces stand for an entry. Two carry 16 bits, where TF32 has 11."""
    if p.dtype != torch.float32:
        return 1
    return 2 if p.tf32 else 3


def padded(size: int) -> int:
    return max(1, ceil_div(size, PANEL)) * PANEL


def prepare_operands(p: Attention, builder: Builder, *, with_queries: bool = True) -> Attention:
    """The problem with its operands replaced by copies where they need one.

    `v` ends at the last key that a query sees.
    """
    operands = {"q": with_queries and p.q, "k": p.k, "v": p.v and p.v._replace(rows=p.seen_keys)}
    wanted = {slot: x for slot, x in operands.items() if x}
    copies: dict[str, Any] = dict(zip(wanted, prepared([*wanted.values()], p, builder), strict=True))
    return replace(with_ranges(p, builder), **copies)


def prepared(operands: Sequence[Matrix], p: Attention, builder: Builder, width: int = 0) -> list[Matrix]:
    """Up to four, by one launch. `width` is that of each piece of float32, by default the least."""
    pieces, usable = piece_count(p), list(operands)
    copied = [index for index, x in enumerate(operands) if pieces > 1 or not x.vector_rows]
    if not copied:
        return usable
    parts, sources, targets, threads, growth = [], [], [], 0, 0
    # With the widest first, no row of pieces lies in two warps.
    for index in sorted(copied, key=lambda index: -operands[index].cols):
        x, sizes = operands[index], operands[index].own_sizes(p.batch)
        own_width, lanes = _layout(x, width)
        dtype = torch.bfloat16 if pieces > 1 else x.dtype
        copy = builder.matrix("prepared", dtype, sizes, x.rows, pieces * own_width, pieces * own_width)
        usable[index] = copy if pieces > 1 else copy._replace(cols=x.cols)
        per_row = math.prod(sizes) * own_width // _VECTOR
        span = threads, (threads := threads + per_row * x.rows)
        growth += per_row * (x.slot in ("k", "v"))
        parts.append(_Operand(Strides.of(x), *span, sizes, x.rows, x.cols, own_width, x.vector_rows, lanes))
        sources.append(x.pointer(sizes))
        targets.append(copy.pointer(sizes, writes=True))
    label, unused = f"{dtype_name(p.dtype)}, {pieces} pieces", [None] * (4 - len(parts))
    builder.launch_helper(
        program("attention_prepare", _FILE, label, PrepareArguments, In=p.dtype, kPieces=pieces),
        ceil_div(threads, _THREADS),
        _THREADS,
        PrepareArguments(operands=tuple(parts)),
        (*sources, *unused, *targets, *unused),
        # Whether a 16-bit cache needs its copy may depend on its length.
        blocks_per_length=growth / _THREADS if pieces > 1 else None,
    )
    return usable


def _layout(x: Matrix, width: int) -> tuple[int, int]:
    """The width of a copy's pieces, and how many neighbouring threads share a row."""
    if x.dtype == torch.float32:
        width = width or padded(x.cols)
        return width, width // _VECTOR
    # Down the columns, a warp both reads and writes whole sectors if two lanes share a row.
    by_columns = x.cols > _VECTOR and is_column_major(x)
    multiple = PANEL if x.cols > 2 * PANEL else _VECTOR * (1 + by_columns)
    width = ceil_div(x.cols, multiple) * multiple
    return width, 2 if by_columns else width // _VECTOR
