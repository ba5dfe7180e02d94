"""Turns the description of a GEMM, TRMM or rank-k plan into CUDA text, with CUTLASS's Python API."""

import functools
import math
from typing import Any, NamedTuple

import torch

from ..._jit.spec import Program
from ..._plan.kernel import HALF_TYPES, dtype_name
from ..._plan.program import program
from .split_k import SplitArguments

_ELEMENTS = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "cf32",
    torch.complex128: "cf64",
}


class TileDescription(NamedTuple):
    block: tuple[int, int, int]
    warps: tuple[int, int, int]
    instruction: tuple[int, int, int]
    stages: int
    blocks_per_sm: int = 0  # that its registers must allow; 0 leaves that to the compiler


class Triangle(NamedTuple):
    upper: bool
    unit: bool
    and_b: bool = False  # whether b is a triangle too, whose zeros are in memory


class Instance(NamedTuple):
    """All that is compiled in. A plan with a triangle is a TRMM. The others' results are row-major."""

    arch: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    tf32: bool
    tile: TileDescription
    triangle: Triangle | None
    column_major: tuple[bool, ...]  # of a, b and d
    alignment: int  # elements in one load
    conjugates: bool = False  # one of the operands
    rank_k: bool = False  # for a triangular result, where b is laid out as the transpose of a

    @property
    def threads(self) -> int:
        return 32 * math.prod(self.tile.warps)

    @property
    def shared_bytes(self) -> int:
        rows, cols, depth = self.tile.block
        return self.tile.stages * (rows + cols) * depth * self.dtype.itemsize


@functools.cache
def emit(plan: Instance) -> Program:
    name, instance = (_emit_trmm if plan.triangle else _emit_rank_k if plan.rank_k else _emit_gemm)(plan)
    types = f"{'TF32' if plan.tf32 else dtype_name(plan.dtype)} to {dtype_name(plan.out_dtype)}"
    layouts = "/".join("column" if flag else "row" for flag in plan.column_major)
    extras = "conjugating, " * plan.conjugates + "triangular b, " * bool(
        plan.triangle and plan.triangle.and_b
    )
    own = program(
        "cutlass",
        "cutlass/plan.cu",
        f"{types}, {layouts}-major, {extras}{name}",
        SplitArguments,
        In=plan.dtype,
        Out=plan.out_dtype,
        kTriangular=plan.triangle is not None,
        kUpper=plan.triangle is not None and plan.triangle.upper,
        kTriangularB=plan.triangle is not None and plan.triangle.and_b,
        kRankK=plan.rank_k,
        kConjugates=plan.conjugates,
        kColumnMajorResult=plan.column_major[2],
        k3xTF32=plan.dtype.to_real() == torch.float32 and not plan.tf32,
        kBlocksPerSM=plan.tile.blocks_per_sm,
        kThreads=plan.threads,
        kSharedBytes=plan.shared_bytes,
    )
    return own._replace(text=f'#include "cutlass/prelude.cuh"\n{instance}{own.text}', needs_cutlass=True)


def _emit_trmm(plan: Instance) -> tuple[str, str]:
    from cutlass_library import library, trmm_operation

    triangle = plan.triangle
    assert triangle
    a, b, d = (_tensor(plan.dtype, flag, plan.alignment) for flag in plan.column_major)
    fill = library.FillMode.Upper if triangle.upper else library.FillMode.Lower
    diagonal = library.DiagType.Unit if triangle.unit else library.DiagType.NonUnit
    # Every product has its triangle on the left by now; a column-major result gives CUTLASS's right side.
    a = library.TriangularTensorDescription(a.element, a.layout, library.SideMode.Left, fill, diagonal)
    a.complex_transform = _transform(plan.conjugates)
    operation = trmm_operation.TrmmOperation(
        library.TrmmKind.Universal, plan.arch, _tile_description(plan), a, b, d, d.element
    )
    name, instance = operation.procedural_name(), trmm_operation.EmitTrmmUniversalInstance().emit(operation)
    return (
        name,
        f"#include <cutlass/gemm/device/trmm.h>\n{instance}using Plan = Operation_{name}::TrmmKernel;\n",
    )


def _emit_rank_k(plan: Instance) -> tuple[str, str]:
    from cutlass_library import library, rank_k_operation

    a, d = (_tensor(plan.dtype, plan.column_major[index], plan.alignment) for index in (0, 2))
    # These are the two Hermitian forms that CUTLASS has.
    a.complex_transform = _transform(plan.conjugates and not plan.column_major[0])
    d = library.SymmetricTensorDescription(d.element, d.layout, library.FillMode.Lower)
    mode = library.BlasMode.hermitian if plan.conjugates else library.BlasMode.symmetric
    operation = rank_k_operation.RankKOperation(
        library.RankKKind.Universal, plan.arch, _tile_description(plan), a, d, d.element, blas_mode=mode
    )
    name, instance = (
        operation.procedural_name(),
        rank_k_operation.EmitRankKUniversalInstance().emit(operation),
    )
    header = "#include <cutlass/gemm/device/rank_k.h>"
    return name, f"{header}\n{instance}using Plan = Operation_{name}::RankKkernel;\n"


def _emit_gemm(plan: Instance) -> tuple[str, str]:
    from cutlass_library import gemm_operation, library

    # The emitter swaps and transposes its operands. Describing d.mT = b.mT @ a.mT undoes that.
    a, b = (_tensor(plan.dtype, not flag, plan.alignment) for flag in plan.column_major[:2])
    a.complex_transform = _transform(plan.conjugates)
    d = _tensor(plan.out_dtype, True, plan.alignment)
    scalar = _element(torch.promote_types(plan.dtype, torch.float32))
    operation = gemm_operation.GemmOperation(
        library.GemmKind.Universal, plan.arch, _tile_description(plan), b, a, d, scalar
    )
    name, instance = operation.procedural_name(), gemm_operation.EmitGemmUniversalInstance().emit(operation)
    return name, f"#include <cutlass/gemm/kernel/default_gemm_universal.h>\n{instance}using Plan = {name};\n"


def _element(dtype: torch.dtype) -> Any:
    from cutlass_library import library

    return library.DataType[_ELEMENTS[dtype]]


def _transform(conjugates: bool) -> Any:
    from cutlass_library import library

    return library.ComplexTransform.conj if conjugates else library.ComplexTransform.none


def _tensor(dtype: torch.dtype, column_major: bool, alignment: int) -> Any:
    from cutlass_library import library

    layout = library.LayoutType.ColumnMajor if column_major else library.LayoutType.RowMajor
    return library.TensorDescription(_element(dtype), layout, alignment)


def _tile_description(plan: Instance) -> Any:
    from cutlass_library import library

    real = plan.dtype.to_real()
    operation = "multiply_add_complex" if plan.dtype.is_complex else "multiply_add"
    if real == torch.float32 and not plan.tf32:
        operation += "_fast_f32"  # three TF32 products
    factor = library.DataType.tf32 if plan.tf32 else _element(real)
    instruction = library.MathInstruction(
        list(plan.tile.instruction),
        factor,
        factor,
        _element(torch.float32 if real in HALF_TYPES else real),
        library.OpcodeClass.TensorOp,
        library.MathOperation[operation],
    )
    block, warps = list(plan.tile.block), list(plan.tile.warps)
    return library.TileDescription(block, plan.tile.stages, warps, instruction, plan.arch, plan.arch)
