"""What the launches of substitutions and factorizations share: arguments, programs and signals."""

from typing import Any

import torch

from ..._jit.spec import Launch, Pointer, Program, Value
from ..._plan.builder import Builder
from ..._plan.kernel import Strides, ceil_div, dtype_name
from ..._plan.matrix import BATCH_RANK, VECTOR_BYTES, Matrix
from ..._plan.move import is_column_major, move
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import Factorization, Substitution

DATAFLOW_SHARED_BYTES = 16
_CLEARED_ROW = 256  # words
_HANDOFF_ALIGNMENT = 512  # `vector` is 5% slower with only that of a cache line
_SubstitutionArguments = cuda_struct("solves/system.cuh", "Substitution")
_FactorizationArguments = cuda_struct("solves/system.cuh", "Factorization")


def solve_program(step: Substitution | Factorization, name: str, detail: str = "", **members: Any) -> Program:
    arguments = _SubstitutionArguments if isinstance(step, Substitution) else _FactorizationArguments
    label = f"{dtype_name(step.a.dtype)} {detail}".strip()
    return program(f"solve_{name}", f"solves/{name}.cu", label, arguments, T=step.a.dtype, **members)


def launch(
    builder: Builder,
    step: Substitution | Factorization,
    code: Program,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    signal_bytes: int = 0,
    handoff_bytes: int = 0,
    spare_bytes: int = 0,
    twice: bool = False,
) -> None:
    """Blocks that wait for each other get `signal_bytes` and `handoff_bytes` of zeros.

    The handoff goes on for `spare_bytes`, which the kernel clears by itself.
    """
    values: tuple[Value, ...]
    batch, a, x = step.batch, step.a, step.x
    with builder:
        start = ceil_div(signal_bytes, _HANDOFF_ALIGNMENT) * _HANDOFF_ALIGNMENT
        words = zeros(builder, start + handoff_bytes, spare_bytes) if signal_bytes else None
        signals = words and words._replace(size=signal_bytes)
        handoff = (
            words._replace(offset=start, size=handoff_bytes + spare_bytes)
            if words and handoff_bytes
            else None
        )
        if isinstance(step, Substitution):
            strides = map(Strides.of, (a, step.b, x))
            sizes = x.rows, x.cols, step.upper, step.unit, _has_vectors(a), _has_vectors(x), twice
            conjugates = a.conj, bool(step.b and step.b.conj != a.conj), x.conj != a.conj
            arguments = _SubstitutionArguments(*[None] * 5, 0, 0, *strides, batch, *sizes, *conjugates)
            b = step.b and step.b.pointer(batch)
            values = a.pointer(batch), b, x.pointer(batch, writes=True), signals, handoff
            values += (step.alpha, step.alpha_imag)
        else:
            strides = map(Strides.of, (a, x, step.info))
            numbers = x.rows, step.before, _has_vectors(x), a.conj != x.conj
            arguments = _FactorizationArguments(*[None] * 5, *strides, batch, *numbers)
            results = (each.pointer(batch, writes=True) for each in (x, step.info))
            values = a.pointer(batch), *results, signals, handoff
        builder.launch(Launch(code, blocks, threads, arguments, values, shared_bytes, dependent_launch=True))


def _has_vectors(x: Matrix) -> bool:
    """Whether its lines are made of whole, aligned vectors, from either end."""
    lines = x.transposed if is_column_major(x) else x
    return lines.vector_rows and lines.cols * x.dtype.itemsize % VECTOR_BYTES == 0


def zeros(builder: Builder, size: int, spare_bytes: int = 0) -> Pointer:
    one = (1,) * BATCH_RANK
    cleared, rows = (ceil_div(each, 4 * _CLEARED_ROW) for each in (size, size + spare_bytes))
    words = builder.matrix("signals", torch.float32, one, rows, _CLEARED_ROW, _CLEARED_ROW)
    move(builder, None, words.block(0, 0, cleared, _CLEARED_ROW), one)
    return words.pointer(one, writes=True)
