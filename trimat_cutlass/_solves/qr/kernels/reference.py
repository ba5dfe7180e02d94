"""`reference`: the naive kernel of custom_kernels/solves/qr/reference.cu."""

from ...._jit.spec import Launch
from ...._plan.builder import Builder
from ...._plan.kernel import MAX_BLOCKS, dtype_name
from ...._plan.program import program
from ...._plan.raw_layout import RawLayout
from ...._plan.structs import cuda_struct
from ..problem import Kind, QrProblem, least_singular_value

_THREADS = 128
_SLOTS = ("a", "b", "x", "q", "tau", "info")
_FILE = "solves/qr/reference.cu"
_Arguments = cuda_struct(_FILE, "RawQr", RawLayout)


def plan(p: QrProblem, builder: Builder) -> None:
    a, result = p.raw["a"], p.raw.get("q") or p.raw["x"]
    (rows, cols), count = a.shape[-2:], a.batch_count
    reflected = (max(rows, cols) if p.kind is Kind.LSTSQ else rows * bool(p.q)) * result.shape[-1]
    entries = rows * cols + 2 * min(rows, cols) + reflected  # a copy of a, two vectors, and what Q acts on
    wide = builder.buffer("wide", 8 * count * entries)._replace(writes=True)
    code = program("solve_qr_reference", _FILE, dtype_name(a.dtype), _Arguments, T=a.dtype)
    layouts = [RawLayout.of(p.raw.get(slot)) for slot in _SLOTS]
    numbers = least_singular_value(a.dtype), entries, list(Kind).index(p.kind)
    arguments = _Arguments(*[None] * 7, *layouts, *numbers)
    inputs = ("a", "tau") if p.kind is Kind.HOUSEHOLDER_PRODUCT else ("a", "b")
    at = {slot: x.pointer(slot not in inputs) for slot, x in p.raw.items() if 0 not in x.shape}
    builder.repeats = ()  # it walks the whole batch by itself
    builder.launch(Launch(code, min(count, MAX_BLOCKS), _THREADS, arguments, (*map(at.get, _SLOTS), wide)))
