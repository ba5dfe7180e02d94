"""What the launches that factor share: their programs and arguments."""

from typing import Any

from ...._jit.spec import Launch, Pointer, Program
from ...._plan.kernel import Strides, dtype_name
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ..problem import Elimination

_Arguments = cuda_struct("solves/lu/elimination.cuh", "Elimination")


def elimination_program(step: Elimination, name: str, detail: str = "", **members: Any) -> Program:
    label = f"{dtype_name(step.lu.dtype)} {detail}".strip()
    return program(f"solve_lu_{name}", f"solves/lu/{name}.cu", label, _Arguments, T=step.lu.dtype, **members)


def elimination_launch(
    step: Elimination,
    code: Program,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    signals: Pointer | None = None,
    handoff: Pointer | None = None,
    **numbers: int,
) -> Launch:
    a, lu, pivots, info, batch = step
    strides = map(Strides.of, (a, lu, pivots, info))
    arguments = _Arguments(*[None] * 6, *strides, batch, lu.rows, lu.cols, conj=a.conj, **numbers)
    results = (x.pointer(batch, writes=True) for x in (lu, pivots, info))
    values = a.pointer(batch), *results, signals, handoff
    return Launch(code, blocks, threads, arguments, values, shared_bytes, dependent_launch=True)
