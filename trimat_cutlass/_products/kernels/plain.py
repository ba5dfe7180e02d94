"""`reference` and `tiled`: the two kernels that serve every product."""

from ..._jit.spec import Launch
from ..._plan.builder import Builder
from ..._plan.kernel import MAX_BLOCKS, Kernel, ceil_div
from ..._plan.raw_layout import RawLayout, raw_layout_limit
from ..._plan.structs import cuda_struct
from ..problem import SUMMED_BATCH, TRIANGULAR_B, Product, Structure
from .arguments import ProductArguments, product_program, product_values
from .split_k import compensates
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

_THREADS = 256
_TILE = 16
_ReferenceArguments = cuda_struct("products/reference.cu", "RawProduct", RawLayout)


def _reference(p: Product, builder: Builder) -> None:
    assert p.raw
    structure, a, b, c, d, left, upper, diagonal, unit, fills, b_upper, hermitian = p.raw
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
        conj_a=a.conj,
        conj_b=b.conj,
        conj_c=c is not None and c.conj,
        hermitian=hermitian,
    )
    values = (a.pointer(), b.pointer(), c and c.pointer(), d.pointer(writes=True), *p.scalars)
    blocks = min(ceil_div(d.batch_count * d.shape[-2] * d.shape[-1], _THREADS), MAX_BLOCKS)
    builder.repeats = ()  # it walks the whole batch by itself
    builder.launch(
        Launch(product_program("reference", p, _ReferenceArguments), blocks, _THREADS, arguments, values)
    )


def _tiled(p: Product, builder: Builder) -> None:
    blocks = min(p.batch_count * ceil_div(p.m, _TILE) * ceil_div(p.n, _TILE), MAX_BLOCKS)
    config = {"kTriangularB": p.triangular_b, "kCompensated": compensates(builder.card, p.dtype)}
    program = product_program("tiled", p, ProductArguments, "", config)
    builder.launch(Launch(program, blocks, _THREADS, ProductArguments.of(p), product_values(p)))


_TRAITS = REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B}
KERNELS = (
    Kernel[Product]("tiled", _TRAITS, _tiled),
    Kernel[Product](
        "reference",
        _TRAITS | {SUMMED_BATCH},
        _reference,
        lambda p, card: raw_layout_limit(p.raw and p.raw.d),
    ),
)
