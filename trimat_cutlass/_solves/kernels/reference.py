"""`reference`: the naive kernels of custom_kernels/solves/reference.cu."""

import ctypes

from ..._jit.spec import Launch, Pointer
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, ceil_div, dtype_name
from ..._plan.program import program
from ..._plan.raw_layout import RawLayout
from ..problem import Kind, Solve

_THREADS = 128


class _Arguments(ctypes.Structure):
    CUDA_NAME = "RawSolve"
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*Solve.POINTERS, "wide")),
        ("alpha", ctypes.c_double),
        *((f"{name}_layout", RawLayout) for name in "abx"),
        *((name, ctypes.c_int32) for name in ("left", "upper", "unit", "with_factor")),
    )


def plan(p: Solve, builder: Builder) -> None:
    a, b, x, upper, left = p.raw
    count, (rows, cols) = x.batch_count, x.shape[-2:]
    label = f"{dtype_name(a.dtype)} to {dtype_name(x.dtype)}"
    code = program("solve_reference", "solves/reference.cu", label, _Arguments, In=a.dtype, Out=x.dtype)
    layouts = map(RawLayout.of, (a, b, x))
    arguments = _Arguments(*[None] * 5, 0, *layouts, left, upper, p.unit, p.kind is Kind.FACTORED)
    info = Pointer("info", 0, 4 * count, writes=True) if p.info else None
    wide = builder.buffer("wide", 8 * count * rows * cols)._replace(writes=True)
    values = (a.pointer(), b and b.pointer(), x.pointer(writes=True), info, wide, "alpha")
    blocks = count if info else ceil_div(count * (cols if left else rows), _THREADS)
    builder.repeats = ()  # it walks the whole batch by itself
    builder.launch(Launch(code, min(blocks, MAX_BLOCKS), _THREADS, arguments, values))
