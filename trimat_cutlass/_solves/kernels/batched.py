"""`batched`: a warp, or part of one, for each of many triangles, by custom_kernels/solves/batched.cu."""

import math

import torch

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div, dtype_name
from ..problem import Kind, Solve, Substitution
from .launches import launch, solve_program

MOST_ORDER = 1024
_SIDES = (8, 16, 32)  # of a square, and the lanes of a triangle
_BLOCK_BYTES = 2**15  # of shared memory, unless one warp needs more
FULL_CARD = 8  # triangles for each SM. Fewer are bound by their critical paths.


def side_for(n: int, dtype: torch.dtype) -> int:
    sides = _SIDES[:-1] if dtype == torch.complex128 else _SIDES  # a lane has a line of it in registers
    return next((side for side in sides if n <= side), sides[-1])


def _columns(step: Substitution, card: Card) -> int:
    """Those that a triangle's lanes solve together. More share its reads, but lengthen the critical path."""
    is_full = math.prod(step.batch) >= FULL_CARD * card.sm_count
    cols, itemsize = step.x.cols, step.a.dtype.itemsize
    return 1 if cols == 1 else 8 if cols > 4 and is_full and itemsize < 8 else 4 if itemsize < 16 else 2


def plan(p: Solve, builder: Builder) -> None:
    """It converts 16 bits by itself, and solves with a factor and its adjoint in one launch."""
    twice = p.kind is Kind.FACTORED
    step = Substitution(p.a, p.b, p.x, p.batch, p.upper, p.unit, 1.0 if twice else "alpha", p.alpha_imag)
    substitute(step, builder, twice)


def substitute(step: Substitution, builder: Builder, twice: bool = False) -> None:
    n, x, columns = step.a.rows, step.x, _columns(step, builder.card)
    side = side_for(n, x.dtype)
    warp_bytes = 32 // side * (side * (side + 1) + n * columns) * max(step.a.dtype.itemsize, 4)
    warps = min(max(_BLOCK_BYTES // warp_bytes, 1), 4)
    detail = f"to {dtype_name(x.dtype)}, {side} lanes by {columns}{', long' * (n > side)}"
    config = {"kSide": side, "kColumns": columns, "kLong": n > side}
    code = solve_program(step, "batched", detail, Out=x.dtype, **config)
    blocks = ceil_div(math.prod(step.batch) * ceil_div(x.cols, columns) * side, 32 * warps)
    launch(builder, step, code, blocks, 32 * warps, warps * warp_bytes, twice=twice)
