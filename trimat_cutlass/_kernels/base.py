"""What every kernel family offers, and the arguments that all product kernels share."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from .._jit.spec import Card, Work, layout_checks
from .._layout import BATCH_RANK, Matrix
from .._problem import Product

P = TypeVar("P")

MAX_BLOCKS = 2**31 - 1
LINE_BYTES = 128  # of a tile in shared memory, and of the cache
HALF_TYPES = (torch.float16, torch.bfloat16)
CUDA_TYPES = {
    torch.float16: "trimat::Half",
    torch.bfloat16: "trimat::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "trimat::Complex<float>",
    torch.complex128: "trimat::Complex<double>",
}


@dataclass(frozen=True)
class Kernel(Generic[P]):
    name: str
    refusal: Callable[[P, Card], str | None]  # why it cannot serve the problem, or None if it can
    work: Callable[[P, Card], Work]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def config_struct(**members: torch.dtype | int | bool) -> str:
    """The CUDA text of `struct Config`, which holds all that a kernel file needs at compile time."""
    lines = [
        f"  using {name} = {CUDA_TYPES[value]};\n"
        if isinstance(value, torch.dtype)
        else f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};\n"
        for name, value in members.items()
    ]
    return '#include "common/numeric.cuh"\nstruct Config {\n' + "".join(lines) + "};\n"


class Strides(ctypes.Structure):
    _fields_ = (("row", ctypes.c_int64), ("col", ctypes.c_int64), ("batch", ctypes.c_int64 * BATCH_RANK))

    @classmethod
    def of(cls, matrix: Matrix | None) -> "Strides":
        return cls(matrix.row_stride, matrix.col_stride, matrix.batch_strides) if matrix else cls()


class ProductArguments(ctypes.Structure):
    """trimat::Product of common/product.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in Product.POINTERS),
        *((name, ctypes.c_double) for name in Product.SCALARS),
        *((f"{name}_strides", Strides) for name in Product.POINTERS),
        ("batch", ctypes.c_uint32 * BATCH_RANK),
        *((name, ctypes.c_int32) for name in ("m", "n", "k", "structure", "low", "high")),
        *((name, ctypes.c_int32) for name in ("unit", "fills", "c_has_result_type")),
    )

    @classmethod
    def of(cls, p: Product) -> "ProductArguments":
        low, high = p.band
        return cls(
            a_strides=Strides.of(p.a),
            b_strides=Strides.of(p.b),
            c_strides=Strides.of(p.c),
            d_strides=Strides.of(p.d),
            batch=p.batch,
            m=p.m,
            n=p.n,
            k=p.k,
            structure=p.structure,
            low=low,
            high=high,
            unit=p.unit,
            fills=p.fills,
            c_has_result_type=p.c is not None and p.c.dtype == p.d.dtype,
        )


PRODUCT_LAYOUT_CHECKS = layout_checks(ProductArguments, "trimat::Product")


def product_slots(p: Product) -> tuple[str, ...]:
    """The slots that fill the head of ProductArguments."""
    return (p.a.slot, p.b.slot, p.c.slot if p.c else "null", p.d.slot, *Product.SCALARS)
