"""`reference`: the naive kernel of custom_kernels/solves/qr/reference.cu."""

from collections.abc import Mapping

from ...._jit.spec import Launch, Pointer
from ...._plan.builder import Builder
from ...._plan.kernel import MAX_BLOCKS, dtype_name
from ...._plan.program import program
from ...._plan.raw_layout import RawLayout, RawTensor
from ...._plan.structs import cuda_struct
from ..problem import Kind, QrProblem, least_singular_value

_THREADS = 128
_FILE = "solves/qr/reference.cu"
_Arguments = cuda_struct(_FILE, "RawQr", RawLayout)


def plan(p: QrProblem, builder: Builder) -> None:
    inputs = ("a", "tau") if p.kind is Kind.HOUSEHOLDER_PRODUCT else ("a", "b")
    builder.repeats = ()  # it walks the whole batch by itself
    at = {slot: x.pointer(slot not in inputs) for slot, x in p.raw.items() if 0 not in x.shape}
    launch(builder, p.kind, p.raw, at)


def launch(builder: Builder, kind: Kind, raw: Mapping[str, RawTensor], at: Mapping[str, Pointer]) -> None:
    a, result = raw["a"], raw.get("q") or raw["x"]
    (rows, cols), count = a.shape[-2:], a.batch_count
    reflected = (max(rows, cols) if kind is Kind.LSTSQ else rows * ("q" in raw)) * result.shape[-1]
    entries = rows * cols + 2 * min(rows, cols) + reflected  # a copy of a, two vectors, and what Q acts on
    wide = builder.buffer("wide", 8 * count * entries)._replace(writes=True)
    label = f"{dtype_name(a.dtype)} to {dtype_name(result.dtype)}"
    code = program("solve_qr_reference", _FILE, label, _Arguments, In=a.dtype, Out=result.dtype)
    layouts = [RawLayout.of(raw.get(slot)) for slot in QrProblem.POINTERS]
    numbers = least_singular_value(a.dtype), entries, list(Kind).index(kind)
    arguments = _Arguments(*[None] * 7, *layouts, *numbers)
    values = (*map(at.get, QrProblem.POINTERS), wide)
    builder.launch(Launch(code, min(count, MAX_BLOCKS), _THREADS, arguments, values))
