"""The reflectors of a panel as one, I - V @ T @ V.mT, which the product kernels apply.

Sums down a column have two levels. In a matrix of like entries their errors all lean one way, and each
reflector of a panel passes them on.
"""

import math

from ...._plan.builder import Builder
from ...._plan.kernel import Strides, ceil_div, dtype_name
from ...._plan.matrix import Matrix
from ...._plan.program import program
from ...._plan.structs import cuda_struct
from ...._products.problem import Structure
from ...kernels.recursive import Planner
from ...problem import Substitution
from .buffers import columns
from .panel import Reflectors, pitch_for

_THREADS = 256
_RUN = 8
_UNPACK, _TRIANGLE = "solves/qr/unpack.cu", "solves/qr/triangle.cu"
_UnpackArguments, _TriangleArguments = cuda_struct(_UNPACK, "QrUnpack"), cuda_struct(_TRIANGLE, "QrTriangle")


def unpack(
    builder: Builder,
    batch: tuple[int, ...],
    packed: Matrix,
    tau: Matrix,
    identity: Matrix | None = None,
    top: int = 0,
) -> Reflectors:
    """Also sets `identity` to ones on the diagonal that starts in row `top`, and zeros elsewhere."""
    dtype, rows, count = packed.dtype, packed.rows, tau.rows
    pitch, matrices = pitch_for(rows, dtype), math.prod(batch)
    memory = builder.buffer("reflectors", matrices * count * pitch * dtype.itemsize)
    shape = (identity.rows, identity.cols) if identity else (0, 0)
    runs, cols = ceil_div(top + pitch, 32 * _RUN), max(count, shape[1])
    strides = map(Strides.of, (packed, tau, identity))
    arguments = _UnpackArguments(*[None] * 4, *strides, batch, rows, count, pitch, top, *shape, runs, cols)
    written = memory._replace(writes=True), identity and identity.pointer(batch, writes=True)
    code = program("solve_qr_unpack", _UNPACK, dtype_name(dtype), _UnpackArguments, T=dtype, kRun=_RUN)
    blocks = ceil_div(32 * matrices * cols * runs, _THREADS)
    values = packed.pointer(batch), tau.pointer(batch), *written
    builder.launch_helper(code, blocks, _THREADS, arguments, values)
    return Reflectors(memory, dtype, rows, count)


def make_triangle(planner: Planner, v: Matrix, tau: Matrix, t: Matrix) -> None:
    builder, batch, count = planner.builder, planner.batch, tau.rows
    with builder:
        gram = columns(builder, v.dtype, batch, count, count)
        upper = not planner.method.product_kernel  # CUTLASS's plans have no triangular result
        structure = Structure.RESULT if upper else Structure.DENSE
        planner.multiply(structure, v.transposed, v, None, gram, 1.0, upper=upper, two_levels=True)
        arguments = _TriangleArguments(None, None, None, *map(Strides.of, (gram, tau, t)), batch, count)
        values = gram.pointer(batch, writes=True), tau.pointer(batch), t.pointer(batch, writes=True)
        code = program("solve_qr_triangle", _TRIANGLE, dtype_name(v.dtype), _TriangleArguments, T=v.dtype)
        blocks = ceil_div(math.prod(batch) * count**2, _THREADS)
        builder.launch_helper(code, blocks, _THREADS, arguments, values)
        planner.substitute(Substitution(gram, t, t, batch, upper=True, unit=True))


def apply(
    planner: Planner, v: Matrix, t: Matrix, c: Matrix, transposed: bool, is_identity: bool = False
) -> None:
    """In place. `is_identity` says that `c` has the identity's first columns, which saves a product."""
    builder = planner.builder
    with builder:
        weights = columns(builder, v.dtype, planner.batch, v.cols, c.cols)
        if is_identity:
            products = v.block(0, 0, c.cols, v.cols).transposed
        else:
            products = columns(builder, v.dtype, planner.batch, v.cols, c.cols)
            planner.multiply(Structure.DENSE, v.transposed, c, None, products, 1.0, two_levels=True)
        factors = t.transposed if transposed else t, products
        structure, upper = (Structure.OPERAND, not transposed) if t.rows > 1 else (Structure.DENSE, False)
        planner.multiply(structure, *factors, None, weights, 1.0, upper=upper, two_levels=True)
        planner.multiply(Structure.DENSE, v, weights, c, c, -1.0, 1.0)
