"""The arguments that all softmax and attention kernels share."""

from typing import Any

from ..._jit.spec import Program, Value
from ..._plan.kernel import Strides, dtype_name
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import ENDLESS_WINDOW, Attention

_Attention: Any = cuda_struct("attention/attention.cuh", "Attention")


def has_whole_vectors(matrix: Matrix) -> bool:
    return matrix.vector_rows and matrix.cols * matrix.dtype.itemsize % VECTOR_BYTES == 0


class AttentionArguments(_Attention):
    @classmethod
    def of(cls, p: Attention) -> "AttentionArguments":
        return cls(
            **{f"{name}_strides": Strides.of(getattr(p, name)) for name in Attention.POINTERS},
            batch=p.batch,
            queries=p.queries,
            keys=p.keys,
            head_size=p.head_size,
            value_size=p.value_size,
            diagonal=p.diagonal,
            window=ENDLESS_WINDOW if p.window is None else p.window,
            one_position=p.one_position,
            narrow_sinks=p.sinks is not None and p.sinks.dtype.itemsize == 2,
            vector_out=has_whole_vectors(p.out),
        )


def attention_values(p: Attention, writes: bool = True) -> tuple[Value, ...]:
    """What fills the head of AttentionArguments."""
    inputs = [x and x.pointer(p.batch) for x in (p.q, p.k, p.v, p.key_mask, p.documents, p.sinks, p.seeds)]
    results = [x and x.pointer(p.batch, writes) for x in (p.statistics, p.out)]
    return (*inputs, *results, *Attention.SCALARS)


def option_bits(p: Attention) -> int:
    """Of trimat::Option."""
    options = (p.window is not None or p.documents, p.is_capped, p.sinks, p.seeds, p.statistics)
    return sum(1 << bit for bit, option in enumerate(options) if option)


def attention_program(
    p: Attention, file: str, arguments: Any, entry: str = "", /, **members: int | bool
) -> Program:
    """Unless it is given, the kernel's name follows from its file's."""
    members = {"kOptions": option_bits(p), **members}
    label = f"{p.kind.name.lower()}, {dtype_name(p.dtype)} to {dtype_name(p.out.dtype)}"
    label += "".join(f", {name[1:]}={value}" for name, value in members.items())
    config: dict[str, Any] = {"In": p.dtype, "Out": p.out.dtype, "kKind": int(p.kind), **members}
    return program(entry or f"attention_{file}", f"attention/{file}.cu", label, arguments, **config)
