"""`direct`: short sums on ordinary cores, by custom_kernels/products/direct.cu."""

import ctypes
from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Kernel, ceil_div, config_struct, dtype_name
from ..._plan.matrix import Matrix
from ..problem import TRIANGULAR_B, Product, Structure
from .arguments import PRODUCT_LAYOUT_CHECKS, ProductArguments, product_values
from .effort import Effort, in_whole_waves
from .features import COMPLEX_TYPES, GENERAL_EPILOGUE, REAL_TYPES

MAX_K = 64  # it adds float32 up in one chain
_THREADS = 128
_RESULTS = 4  # of a thread along one side
_WARP_LINES = 4 * 32  # from here on, a warp can take four runs of neighbours
_SLOW_STORE_STEPS = 8  # of k, which take as long as a result with c or a mirror image
_MAX_THREADS = 2**31 - 2**20


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("product", ProductArguments),
        *((name, ctypes.c_uint32) for name in ("slow_threads", "fast_threads", "turned")),
    )


_CHECKS = PRODUCT_LAYOUT_CHECKS + layout_checks(_Arguments, "trimat::DirectArguments")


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
    if p.k > MAX_K:
        return f"it is for sums of at most {MAX_K} terms"
    if p.batch_count * p.m * p.n > _MAX_THREADS or p.m + p.n > _MAX_THREADS:
        return "it counts results in 32 bits"
    return None


def _plan(p: Product, builder: Builder) -> None:
    turned, slow, fast, slow_threads, fast_threads = layout(p, builder.card)
    config = config_struct(In=p.dtype, Out=p.d.dtype, kTriangularB=p.triangular_b, kSlow=slow, kFast=fast)
    label = f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)} by {slow}x{fast}"
    label += ", triangular b" * p.triangular_b
    launch = Launch(
        Program("trimat_direct", label, config + '#include "products/direct.cu"\n' + _CHECKS),
        ceil_div(p.batch_count * slow_threads * fast_threads, _THREADS),
        _THREADS,
        _Arguments(ProductArguments.of(p), slow_threads, fast_threads, turned),
        product_values(p),
        dependent_launch=True,
    )
    builder.launch(launch)


_FEATURES = REAL_TYPES | COMPLEX_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B}
KERNELS = (Kernel[Product]("direct", _FEATURES, _plan, _limit),)


def enter(p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
    if KERNELS[0].refusal(p, card):
        return None
    turned, slow, fast, slow_threads, fast_threads = layout(p, card)
    warps = in_whole_waves(p.batch_count * slow_threads * fast_threads / 32, card)
    of_fast, of_slow = (p.a, p.b.transposed) if turned else (p.b.transposed, p.a)
    lanes = min(fast_threads, 32)
    scattered = fast * _cache_lines(of_fast, lanes) * (32 / lanes if slow_threads == 1 else 1)
    scattered += slow * _cache_lines(of_slow, 32 / lanes)
    has_slow_stores = p.c is not None or p.structure is Structure.MIRRORED
    steps = (slow + 1) * (fast + 1) + (slow + fast) * (p.structure is Structure.OPERAND)
    effort = Effort(
        chain=p.k + _SLOW_STORE_STEPS * slow * fast * has_slow_stores,
        jobs=warps * (slow * fast + 4),
        steps=warps * p.k * steps,
        scattered=warps * p.k * scattered,
        stores_slowly=p.structure is Structure.MIRRORED,
    )
    return KERNELS[0], effort


def _cache_lines(operand: Matrix, rows: float) -> float:
    """Those that one load touches, from this many rows. They may be rows of several matrices."""
    pitch = (operand.row_stride or max(operand.batch_strides)) * operand.dtype.itemsize
    return max(rows * min(pitch / LINE_BYTES, 1), 1)
