"""`reference` and `tiled`: the two kernels that serve every product."""

import ctypes

from ..._jit.spec import Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div, config_struct, dtype_name
from ..._plan.raw_layout import RAW_LAYOUT_CHECKS, RawLayout, raw_layout_limit
from ..problem import SUMMED_BATCH, TRIANGULAR_B, Product, Structure
from .arguments import PRODUCT_LAYOUT_CHECKS, ProductArguments, product_values
from .features import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES
from .parts import compensates

_THREADS = 256
_TILE = 16
_FLAGS = ("left", "upper", "unit", "fills", "triangular_a", "triangular_d", "mirrors", "c_has_result_type")


class _ReferenceArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in Product.POINTERS),
        *((name, ctypes.c_double) for name in Product.SCALARS),
        *((f"{name}_layout", RawLayout) for name in Product.POINTERS),
        ("diagonal", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in (*_FLAGS, "triangular_b", "b_upper", "summed")),
    )


_REFERENCE_CHECKS = RAW_LAYOUT_CHECKS + layout_checks(_ReferenceArguments, "trimat::RawProduct")


def _program(p: Product, name: str, checks: str, **members: bool) -> Program:
    text = config_struct(In=p.dtype, Out=p.d.dtype, **members) + f'#include "products/{name}.cu"\n' + checks
    two_triangles = members.get("kTriangularB", False)
    label = f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}{', two triangles' * two_triangles}"
    return Program(f"trimat_{name}", label, text)


def _reference(p: Product, builder: Builder) -> None:
    assert p.raw
    structure, a, b, c, d, left, upper, diagonal, unit, fills, b_upper = p.raw
    arguments = _ReferenceArguments(
        **{f"{name}_layout": RawLayout.of(x) for name, x in zip("abcd", (a, b, c, d), strict=True)},
        diagonal=diagonal,
        left=left,
        upper=upper,
        unit=unit,
        fills=fills and structure is Structure.RESULT,
        triangular_a=structure is Structure.OPERAND,
        triangular_d=structure >= Structure.RESULT,
        mirrors=structure >= Structure.SYMMETRIC,
        triangular_b=b_upper is not None,
        b_upper=bool(b_upper),
        summed=a.batch_count // d.batch_count,
        c_has_result_type=c is not None and c.dtype == d.dtype,
    )
    values = (a.pointer(), b.pointer(), c and c.pointer(), d.pointer(writes=True), *p.scalars)
    blocks = min(ceil_div(d.batch_count * d.shape[-2] * d.shape[-1], _THREADS), MAX_BLOCKS)
    builder.repeats = ()  # it walks the whole batch by itself
    builder.launch(Launch(_program(p, "reference", _REFERENCE_CHECKS), blocks, _THREADS, arguments, values))


def _tiled(p: Product, builder: Builder) -> None:
    blocks = min(p.batch_count * ceil_div(p.m, _TILE) * ceil_div(p.n, _TILE), MAX_BLOCKS)
    program = _program(
        p,
        "tiled",
        PRODUCT_LAYOUT_CHECKS,
        kTriangularB=p.triangular_b,
        kCompensated=compensates(builder.card, p.dtype),
    )
    builder.launch(Launch(program, blocks, _THREADS, ProductArguments.of(p), product_values(p)))


_FEATURES = REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B}
KERNELS = (
    Kernel[Product]("tiled", _FEATURES, _tiled),
    Kernel[Product](
        "reference",
        _FEATURES | {SUMMED_BATCH},
        _reference,
        lambda p, card: raw_layout_limit(p.raw and p.raw.d),
    ),
)
