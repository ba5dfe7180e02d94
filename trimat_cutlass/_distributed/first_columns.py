"""Takes a factor's first columns from a rank's rows, by custom_kernels/distributed/first_columns.cu.

They hold nearly all of a smooth kernel matrix. An ordinary product would round its sum at their size, and the
factorization would need several times the jitter.
"""

from typing import Any

import torch
from torch import Tensor

from .._jit.spec import Launch, Program
from .._plan.builder import Builder
from .._plan.family import Family
from .._plan.kernel import LINE_BYTES, Kernel, ceil_div, dtype_name, dtype_traits
from .._plan.matrix import VECTOR_BYTES
from .._plan.program import program
from .._products.kernels import plain
from .._products.kernels.arguments import ProductArguments, product_values
from .._products.ops import _Gemmt
from .._products.problem import CONJUGATION, Product, Structure, structure_traits
from .._solves.kernels.trailing_update import depth_for
from .._torch.entry import apply
from .._torch.operation import Call
from .._torch.registration import register

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_ROWS, _THREADS = 64, 256


def _columns(dtype: torch.dtype) -> int:
    return 128 if dtype.itemsize == 4 else 32


def program_for(dtype: torch.dtype) -> Program:
    config = {"kDepth": depth_for(dtype), "kRows": _ROWS, "kCols": _columns(dtype)}
    file = "distributed/first_columns.cu"
    return program("first_columns", file, dtype_name(dtype), ProductArguments, T=dtype, **config)


def _plan(p: Product, builder: Builder) -> None:
    cols = _columns(p.dtype)
    blocks = p.batch_count * ceil_div(p.m, _ROWS) * ceil_div(p.n, cols)
    shared_bytes = LINE_BYTES * (_ROWS + cols) + 2 * depth_for(p.dtype) * VECTOR_BYTES
    arguments = ProductArguments.of(p)
    builder.launch(Launch(program_for(p.dtype), blocks, _THREADS, arguments, product_values(p), shared_bytes))


_TYPES = dtype_traits(*DTYPES) | {CONJUGATION}
_KERNEL = Kernel[Product](
    "first_columns", _TYPES | structure_traits(Structure.DENSE, Structure.RESULT, with_c=True), _plan
)
_FAMILY = Family(
    {x.name: x for x in (_KERNEL, *plain.KERNELS)}, lambda p, card: [(_KERNEL.name, "it rounds the least")]
)


class _FirstColumns(_Gemmt):
    name = "_first_columns"

    def family(self) -> Family[Any]:
        return _FAMILY

    def compute(self, call: Call, *results: Tensor) -> None:
        (a, b, c), (rest,) = call.tensors, results
        found = c.clone()
        for term in range(a.shape[-1]):
            found.addcmul_(a[..., term, None], b[..., term, None, :], value=-1)
        rest.copy_(torch.where(self.form(call, rest).triangle(rest), found, rest))


_FIRST_COLUMNS = register(_FirstColumns())


def subtract_in_order(a: Tensor, b: Tensor, c: Tensor, diagonal: int, kernel: str | None = None) -> None:
    """`c -= a @ b` within `tril(diagonal)`, for at most `depth_for(dtype)` terms."""
    apply(_FIRST_COLUMNS, (a, b, c), (False, diagonal, False), (-1.0, None, 1.0), c, None, kernel)
