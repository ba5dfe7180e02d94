"""`small`: triangles that fit in registers or shared memory, by custom_kernels/solves/small_*.cu."""

import math

import torch

from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.matrix import Matrix
from ..problem import Factorization, Substitution
from .launches import launch, solve_program

ORDERS = (4, 8, 16, 32, 48)
MOST_FACTORED = 16
THREADS = 128
GRADIENT_ORDERS = (8, 16, 32, 64)
_GRADIENT_CHUNK = 16


def _order(n: int, orders: tuple[int, ...] = ORDERS) -> int:
    return next(order for order in orders if n <= order)


def most_order(dtype: torch.dtype) -> int:
    """Of a substitution."""
    return 16 if dtype.is_complex else ORDERS[-1]


def most_gradient_order(dtype: torch.dtype) -> int:
    return GRADIENT_ORDERS[-2 if dtype == torch.complex128 else -1]


def substitute(step: Substitution, builder: Builder) -> None:
    order = _order(step.a.rows)
    code = solve_program(step, "small_substitute", f"up to {order}", kOrder=order)
    launch(builder, step, code, ceil_div(step.systems, THREADS), THREADS)


def factor(step: Factorization, builder: Builder) -> None:
    order = _order(step.a.rows)
    code = solve_program(step, "small_factor", f"up to {order}", kOrder=order)
    launch(builder, step, code, ceil_div(math.prod(step.batch) * order, THREADS), THREADS)


def gradient(factor: Matrix, grad: Matrix, x: Matrix, batch: tuple[int, ...], builder: Builder) -> None:
    """Of a factorization. The three have one dtype, which may have 16 bits."""
    order, threads = _order(x.rows, GRADIENT_ORDERS), GRADIENT_ORDERS[-1]
    chunk = min(order, _GRADIENT_CHUNK // (1 + x.dtype.is_complex))
    matrices = threads // order  # of a block
    size = (order * (order + chunk) // 2 + order * (order + 2)) * max(x.dtype.itemsize, 4)  # of `Shared`
    step, config = Substitution(factor, grad, x, batch), {"kChunk": chunk, "kMatrixBytes": size}
    code = solve_program(step, "small_gradient", f"up to {order}", kOrder=order, **config)
    launch(builder, step, code, ceil_div(math.prod(batch), matrices), threads, matrices * size)
