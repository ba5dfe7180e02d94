"""`resident`: a block keeps a whole triangle in shared memory, by custom_kernels/solves/resident_*.cu."""

import functools
import math

import torch

from ..._jit.spec import Card
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import VECTOR_BYTES
from ..problem import Factorization, Substitution
from .launches import launch, solve_program

_STEP = 8  # columns
_WARP, _MOST_WARPS = 32, 8


def _row_bytes(n: int, dtype: torch.dtype) -> int:
    return ceil_div(n, _STEP) * _STEP * dtype.itemsize + VECTOR_BYTES


def _triangle_bytes(n: int, dtype: torch.dtype) -> int:
    """Of a `PackedTriangle`."""
    steps = ceil_div(n, _STEP)
    return _STEP * steps * (_STEP * (steps + 1) // 2 * dtype.itemsize + VECTOR_BYTES)


def factor_bytes(n: int, dtype: torch.dtype) -> int:
    return _STEP * dtype.to_real().itemsize + _triangle_bytes(n, dtype)


def substitution_bytes(n: int, systems: int, dtype: torch.dtype) -> int:
    divisors = 2 * ceil_div(n, _STEP) * _STEP * dtype.itemsize
    return divisors + _triangle_bytes(n, dtype) + ceil_div(systems, _STEP) * _STEP * _row_bytes(n, dtype)


@functools.cache
def most_order(dtype: torch.dtype, card: Card, factors: bool) -> int:
    def fits(n: int) -> bool:
        return (
            factor_bytes(n, dtype) if factors else substitution_bytes(n, _WARP, dtype)
        ) <= card.shared_bytes

    return max(filter(fits, range(_STEP, _WARP * _MOST_WARPS + 1, _STEP)))


def _factor_warps(step: Factorization, card: Card) -> int:
    """One warp never waits for another. More are for an SM that has few matrices, or room for few."""
    n, matrices = step.a.rows, ceil_div(math.prod(step.batch), card.sm_count)
    room = card.shared_bytes // factor_bytes(n, step.x.dtype)
    return min(max(ceil_div(8, matrices), ceil_div(12, room)), ceil_div(n, _WARP), _MOST_WARPS)


def _substitution_warps(step: Substitution, card: Card) -> int:
    n, dtype, needed = step.a.rows, step.x.dtype, ceil_div(step.x.cols, _WARP)
    room = (card.shared_bytes - substitution_bytes(n, 0, dtype)) // (_WARP * _row_bytes(n, dtype))
    share = ceil_div(math.prod(step.batch) * needed, card.sm_count)
    return ceil_div(needed, ceil_div(needed, min(room, share, _MOST_WARPS)))


def factor(step: Factorization, builder: Builder) -> None:
    dtype, threads = step.x.dtype, _WARP * _factor_warps(step, builder.card)
    code = solve_program(step, "resident_factor")
    launch(builder, step, code, math.prod(step.batch), threads, factor_bytes(step.a.rows, dtype))


def substitute(step: Substitution, builder: Builder) -> None:
    x, threads = step.x, _WARP * _substitution_warps(step, builder.card)
    code = solve_program(step, "resident_substitute")
    blocks = math.prod(step.batch) * ceil_div(x.cols, threads)
    launch(builder, step, code, blocks, threads, substitution_bytes(x.rows, min(x.cols, threads), x.dtype))
