"""`reference`: the naive kernels of custom_kernels/solves/reference.cu."""

import ctypes

from ..._jit.spec import Launch, Pointer, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, ceil_div, config_struct, dtype_name
from ..._plan.raw_layout import RAW_LAYOUT_CHECKS, RawLayout
from ..problem import Kind, Solve

_THREADS = 128


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*Solve.POINTERS, "wide")),
        ("alpha", ctypes.c_double),
        *((f"{name}_layout", RawLayout) for name in "abx"),
        *((name, ctypes.c_int32) for name in ("left", "upper", "unit", "with_factor")),
    )


_CHECKS = RAW_LAYOUT_CHECKS + layout_checks(_Arguments, "trimat::RawSolve")


def plan(p: Solve, builder: Builder) -> None:
    a, b, x, upper, left = p.raw
    count, (rows, cols) = x.batch_count, x.shape[-2:]
    text = config_struct(In=a.dtype, Out=x.dtype) + '#include "solves/reference.cu"\n' + _CHECKS
    program = Program("trimat_solve_reference", f"{dtype_name(a.dtype)} to {dtype_name(x.dtype)}", text)
    layouts = map(RawLayout.of, (a, b, x))
    arguments = _Arguments(*[None] * 5, 0, *layouts, left, upper, p.unit, p.kind is Kind.FACTORED)
    info = Pointer("info", 0, 4 * count, writes=True) if p.info else None
    wide = builder.buffer("wide", 8 * count * rows * cols)._replace(writes=True)
    values = (a.pointer(), b and b.pointer(), x.pointer(writes=True), info, wide, "alpha")
    blocks = count if info else ceil_div(count * (cols if left else rows), _THREADS)
    builder.repeats = ()  # it walks the whole batch by itself
    builder.launch(Launch(program, min(blocks, MAX_BLOCKS), _THREADS, arguments, values))
