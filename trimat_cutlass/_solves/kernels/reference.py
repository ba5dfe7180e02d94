"""`reference`: the naive kernels of custom_kernels/solves/reference.cu."""

from ..._jit.spec import Launch, Pointer
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, ceil_div, dtype_name
from ..._plan.program import program
from ..._plan.raw_layout import RawLayout
from ..._plan.structs import cuda_struct
from ..problem import Kind, Solve

_THREADS = 128
_Arguments = cuda_struct("solves/reference.cu", "RawSolve", RawLayout)


def plan(p: Solve, builder: Builder) -> None:
    a, b, x, upper, left = p.raw
    count, (rows, cols) = x.batch_count, x.shape[-2:]
    label = f"{dtype_name(a.dtype)} to {dtype_name(x.dtype)}"
    code = program("solve_reference", "solves/reference.cu", label, _Arguments, In=a.dtype, Out=x.dtype)
    layouts = map(RawLayout.of, (a, b, x))
    flags = left, upper, p.unit, p.kind is Kind.FACTORED, a.conj, bool(b and b.conj)
    arguments = _Arguments(*[None] * 5, 0, 0, *layouts, *flags)
    info = Pointer("info", 0, 4 * count, writes=True) if p.info else None
    wide = builder.buffer("wide", 8 * (1 + x.dtype.is_complex) * count * rows * cols)._replace(writes=True)
    values = (a.pointer(), b and b.pointer(), x.pointer(writes=True), info, wide, *p.SCALARS)
    blocks = count if info else ceil_div(count * (cols if left else rows), _THREADS)
    builder.repeats = ()  # it walks the whole batch by itself
    builder.launch(Launch(code, min(blocks, MAX_BLOCKS), _THREADS, arguments, values))
