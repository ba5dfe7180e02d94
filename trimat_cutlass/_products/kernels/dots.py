"""`dots`: small results of longer sums on ordinary cores, by custom_kernels/products/dots.cu."""

import ctypes
import math
from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, MAX_BLOCKS, Kernel, ceil_div, config_struct, dtype_name
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..problem import Product, Structure, structure_features
from .arguments import product_values
from .effort import Effort, in_whole_waves, work_share
from .features import COMPLEX_TYPES, REAL_TYPES
from .parts import PARTED_CHECKS, PartedArguments, launch_in_parts
from .vector import upright

_THREADS = 128
_SIDE = 4  # of a patch
_MAX_WIDTH = 128
_LONGEST_CHAIN = 256  # terms that a thread adds up one after the other
_LONG_TURNS = 6  # which take longer than a second launch
_PARTS_PER_TURN = 128  # that are added up in the time of one
_BUSY_THREADS = 768  # of an SM
_MAX_PARTIALS = 2**26


class _Arguments(ctypes.Structure):
    _fields_ = (("parted", PartedArguments), ("log_lanes", ctypes.c_int32))


_CHECKS = PARTED_CHECKS + layout_checks(_Arguments, "trimat::DotsArguments")


class Layout(NamedTuple):
    rows: int  # of a patch
    cols: int
    width: int  # elements of one load
    in_flight: int  # loads from each row and column
    patches: int
    lanes: int  # of a patch
    parts: int

    @property
    def turn(self) -> int:
        """The terms that a patch takes at once."""
        return self.lanes * self.width * self.in_flight


def layout(p: Product, card: Card) -> Layout:
    rows, cols = (_SIDE if size > 1 else 1 for size in (p.m, p.n))
    width = VECTOR_BYTES // p.dtype.itemsize
    if p.k % width or not (p.a.vector_rows and p.b.transposed.vector_rows):
        width = 1
    in_flight = min(8, max(256 // ((rows + cols) * max(width * p.dtype.itemsize, 4)), 1))
    patches, busy = (
        p.batch_count * ceil_div(p.m, rows) * ceil_div(p.n, cols),
        _BUSY_THREADS * card.sm_count,
    )
    # More lanes read longer runs, but adding up their sums takes as long as a turn.
    least_terms = width if 2 * patches < busy // 32 else in_flight * width * (1 if patches < busy else 2)
    lanes = min(1 << (max(p.k // least_terms, 1).bit_length() - 1), 32)
    turns = ceil_div(p.k, lanes * width * in_flight)
    parts = max(ceil_div(p.k, lanes * _LONGEST_CHAIN), 1)
    if turns >= _LONG_TURNS:
        parts = max(parts, min(busy // (patches * lanes), turns, math.isqrt(turns * _PARTS_PER_TURN)))
    return Layout(rows, cols, width, in_flight, patches, lanes, parts)


def _limit(p: Product, card: Card) -> str | None:
    if min(p.m, p.n) > _MAX_WIDTH:
        return f"it is for results of at most {_MAX_WIDTH} rows or columns"
    shape = layout(p, card)
    if p.m + p.n + p.k > MAX_BLOCKS - 2**20 or shape.patches * shape.parts > MAX_BLOCKS - 2**20:
        return "it counts patches in 32 bits"
    if shape.parts > 1 and shape.parts * p.batch_count * p.m * p.n > _MAX_PARTIALS:
        return "its partial sums would take too much memory"
    return None


def _plan(p: Product, builder: Builder) -> None:
    # Neighbouring patches share their rows, so the larger operand is read from memory only once.
    p, card = upright(p), builder.card
    shape = layout(p, card)

    def launch_of(p: Product, parted: PartedArguments) -> Launch:
        config = config_struct(
            In=p.dtype,
            Out=p.d.dtype,
            kThreads=_THREADS,
            kRows=shape.rows,
            kCols=shape.cols,
            kWidth=shape.width,
            kInFlight=shape.in_flight,
        )
        label = f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)} by {shape.rows}x{shape.cols}x{shape.width}"
        return Launch(
            Program("trimat_dots", label, config + '#include "products/dots.cu"\n' + _CHECKS),
            ceil_div(shape.patches * shape.lanes, _THREADS),
            _THREADS,
            _Arguments(parted, shape.lanes.bit_length() - 1),
            product_values(p),
            dependent_launch=True,
        )

    launch_in_parts(p, builder, shape.parts, shape.turn, launch_of)


_WITH_DENSE_OPERANDS = structure_features(*(set(Structure) - {Structure.OPERAND}), with_c=True)
KERNELS = (Kernel[Product]("dots", REAL_TYPES | COMPLEX_TYPES | _WITH_DENSE_OPERANDS, _plan, _limit),)


def enter(p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    if KERNELS[0].refusal(p, card):
        return None
    rows, cols, width, in_flight, patches, lanes, parts = shape = layout(p, card)
    warps, turns = in_whole_waves(patches * lanes * parts / 32, card), ceil_div(p.k, shape.turn * parts)
    loads = warps * turns * in_flight * work_share(p, _SIDE)

    def cache_lines(operand: Matrix) -> float:
        run = lanes * width * max(operand.col_stride, 1) * p.dtype.itemsize
        return 32 / lanes * min(max(run / LINE_BYTES, 1), lanes)

    jobs = warps * (rows * cols + 4) * (lanes.bit_length() + 2)
    scattered = loads * (rows * cache_lines(p.a) + cols * cache_lines(p.b.transposed))
    return KERNELS[0], Effort(
        turns + parts / _PARTS_PER_TURN, jobs, loads * width * (rows + 1) * (cols + 1), scattered, parts > 1
    )
