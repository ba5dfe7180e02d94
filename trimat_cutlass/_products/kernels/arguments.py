"""The arguments that all product kernels share."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

from ..._jit.spec import Program, Value
from ..._plan.kernel import dtype_name
from ..._plan.matrix import BATCH_RANK, Matrix
from ..._plan.program import program
from ..._plan.structs import cuda_struct
from ..problem import Product, Structure

_SHORT_SUM = 384  # a longer float32 sum scatters more than it leans, also in PyTorch


_Product: Any = cuda_struct("products/product.cuh", "Product")
# The fields after the values, in a fifth of the time that ctypes takes to set them.
_pack = struct.Struct(f"{_Product.a_strides.offset}x20q3I13i").pack


class ProductArguments(_Product):
    @classmethod
    def of(cls, p: Product) -> "ProductArguments":
        a, b, c, d = p.a, p.b, p.c, p.d
        packed = _pack(
            *(a.row_stride, a.col_stride, *a.batch_strides, b.row_stride, b.col_stride, *b.batch_strides),
            *((c.row_stride, c.col_stride, *c.batch_strides) if c else (0,) * (2 + BATCH_RANK)),
            *(d.row_stride, d.col_stride, *d.batch_strides),
            *(*p.result_batch, p.m, p.n, p.k, p.structure, *p.band),
            *(p.unit, p.fills, c is not None and c.dtype == d.dtype),
            *(p.b_band if p.triangular_b else (0, 0)),
            p.summed,
            p.conjugates,
        )
        return cls.from_buffer_copy(packed)


_Output = cuda_struct("products/schedule.cuh", "Output")
Schedule: Any = cuda_struct("products/schedule.cuh", "Schedule")
EngineArguments: Any = cuda_struct(
    "products/schedule.cuh", "EngineArguments", ProductArguments, _Output, Schedule
)


def product_values(p: Product) -> tuple[Value, ...]:
    """What fills the head of ProductArguments."""
    c = p.c and p.c.pointer(p.batch)
    return (p.a.pointer(p.batch), p.b.pointer(p.batch), c, p.d.pointer(p.batch, writes=True), *p.scalars)


def engine_arguments(p: Product, schedule: Schedule, streams_a: bool = False) -> EngineArguments:
    lines, transposed = output_lines(p)
    output = _Output(lines.row_stride, lines.col_stride, transposed, lines.vector_rows)
    unbiased = p.may_cancel and p.k <= _SHORT_SUM
    return EngineArguments(None, ProductArguments.of(p), output, schedule, streams_a, 0, unbiased)


def output_lines(p: Product) -> tuple[Matrix, bool]:
    """`d` with the lines that are stored as its rows, and whether that is `d` transposed."""
    if p.structure in (Structure.DENSE, Structure.OPERAND) and not p.d.vector_rows:
        columns = p.d.transposed
        if columns.vector_rows or (columns.row_major and not p.d.row_major):
            return columns, True
    return p.d, False


def product_program(
    name: str,
    p: Product,
    arguments: type[ctypes.Structure],
    details: str = "",
    config: Mapping[str, int] = {},
) -> Program:
    """The kernel in products/`name`.cu, for the types of `p`. `details` tells people what `config` sets."""
    operands = "tf32" if p.tf32 and "k3xTF32" in config else dtype_name(p.dtype)
    label = f"{operands} to {dtype_name(p.d.dtype)}{details}" + ", triangular b" * config.get(
        "kTriangularB", 0
    )
    return program(name, f"products/{name}.cu", label, arguments, In=p.dtype, Out=p.d.dtype, **config)
