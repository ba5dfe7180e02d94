"""`direct`: short sums on CUDA cores, by custom_kernels/products/direct.cu."""

from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.matrix import Matrix
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import SUMMED_BATCH, TRIANGULAR_B, Product, Structure, Traffic
from .arguments import ProductArguments, product_program, product_values
from .modeled import single_kernel
from .reading import runs_along_k
from .traits import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

_MAX_K, _MAX_DOUBLE_K = 64, 128  # it adds them up in one chain
_THREADS = 128
_RESULTS = 4  # of a thread along one side
_WARP_LINES = 4 * 32  # from here on, a warp can take four runs of neighbours
_MAX_THREADS = 2**31 - 2**20
_Arguments = cuda_struct("products/direct.cu", "DirectArguments", ProductArguments)


class Layout(NamedTuple):
    turned: bool
    slow: int  # results of a thread
    fast: int
    slow_threads: int
    fast_threads: int


def layout(p: Product, card: Card) -> Layout:
    turned = p.n == 1 or (p.m > 1 and p.d.row_stride < p.d.col_stride)
    slow_size, fast_size = (p.n, p.m) if turned else (p.m, p.n)
    slow = fast = 1
    # A small call is over soonest with a thread for each result.
    if p.batch_count * p.m * p.n > 1024 * card.sm_count:
        slow = _RESULTS if slow_size > 1 else 1
        fast = _RESULTS if fast_size >= _WARP_LINES else 1
    return Layout(turned, slow, fast, ceil_div(slow_size, slow), ceil_div(fast_size, fast))


def _limit(p: Product, card: Card) -> str | None:
    most = _MAX_DOUBLE_K if p.dtype.to_real() == torch.float64 else _MAX_K
    if p.summed * p.k > most:
        return f"it is for sums of at most {most} terms"
    if p.batch_count * p.m * p.n > _MAX_THREADS or p.m + p.n > _MAX_THREADS:
        return "it counts results in 32 bits"
    return None


def _plan(p: Product, builder: Builder) -> None:
    turned, slow, fast, slow_threads, fast_threads = layout(p, builder.card)
    config = {"kTriangularB": p.triangular_b, "kSums": p.sums, "kSlow": slow, "kFast": fast}
    launch = Launch(
        product_program("direct", p, _Arguments, f" by {slow}x{fast}" + ", summed" * p.sums, config),
        ceil_div(p.batch_count * slow_threads * fast_threads, _THREADS),
        _THREADS,
        _Arguments(ProductArguments.of(p), slow_threads, fast_threads, turned),
        product_values(p),
        dependent_launch=True,
    )
    builder.launch(launch)


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    turned, slow, fast, slow_threads, fast_threads = layout(p, card)
    blocks = ceil_div(p.batch_count * slow_threads * fast_threads, _THREADS * card.sm_count)
    of_fast, of_slow = (p.a, p.b.transposed) if turned else (p.b.transposed, p.a)
    lanes, loads = (
        min(fast_threads, 32),
        (slow + 1) * (fast + 1) + (slow + fast) * (p.structure is Structure.OPERAND),
    )
    scattered = (
        fast * _cache_lines(of_fast, lanes) * (32 / lanes if slow_threads == 1 else 1) / loads,
        slow * _cache_lines(of_slow, 32 / lanes) / loads,
    )
    terms, is_masked = p.summed * p.k, p.structure is Structure.OPERAND
    main = Features(
        "direct",
        stored_whole(p),
        terms,
        blocks * (slow * fast + 4),
        blocks * terms * loads,
        *scattered,
        masked=p.structure is not Structure.DENSE,
        results=slow * fast / 4,
        neighbors=slow * fast * is_masked,  # the masks lengthen each step, as a neighbour would
        loaded=p.batch_count * slow_threads * (p.m if turned else p.n) * terms * p.dtype.itemsize / 1e6,
        reread=p.traffic.read
        * p.traffic.uncached
        * runs_along_k(of_fast)
        * min(p.k * p.dtype.itemsize / LINE_BYTES, 4),
    )
    return (main,)


def stored_whole(p: Product) -> Traffic:
    """For kernels that compute both halves of a symmetric result, and store along its lines."""
    mirrors = p.structure is Structure.MIRRORED or (p.mirrors and p.c is not None)
    return p.traffic._replace(mirrored=mirrors, transposed=mirrors and p.m > 32)  # then by single elements


def _cache_lines(operand: Matrix, rows: float) -> float:
    """Those that one load touches, from this many rows. They may be rows of several matrices."""
    pitch = (operand.row_stride or max(operand.batch_strides)) * operand.dtype.itemsize
    return max(rows * min(pitch / LINE_BYTES, 1), 1)


_TRAITS = REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B, SUMMED_BATCH}
KERNELS = (single_kernel("direct", _TRAITS, _plan, _limit, _features),)
