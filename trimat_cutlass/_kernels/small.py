"""`sm80_small`: tensor cores straight from global memory, for small matrices."""

from .._jit.spec import Card, Launch, Program, Work
from .._problem import Product
from .base import Kernel, ceil_div, config_struct, dtype_name, product_slots
from .engine import LAYOUT_CHECKS, engine_arguments, precision, size_refusal
from .schedule import Schedule

_TILE = 16
_WARPS = 4
# It shares no operand between warps, and adds float32 up in one chain.
_MAX_K = 512


def _refusal(p: Product, card: Card) -> str | None:
    if p.dtype.is_complex:
        return "it has no form for complex numbers"
    if p.k > _MAX_K:
        return f"it is for sums of at most {_MAX_K} terms"
    return size_refusal(p)


def _work(p: Product, card: Card) -> Work:
    rows, cols = ceil_div(p.m, _TILE), ceil_div(p.n, _TILE)
    schedule = Schedule(jobs=p.batch_count * rows * cols, rows=rows, cols=cols)
    config = config_struct(In=p.dtype, Out=p.d.dtype, kSplit=precision(p) == "float32", kThreads=32 * _WARPS)
    label = f"{'tf32' if p.tf32 else dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}"
    launch = Launch(
        Program("trimat_sm80_small", label, config + '#include "sm80/small.cu"\n' + LAYOUT_CHECKS),
        ceil_div(schedule.jobs, _WARPS),
        32 * _WARPS,
        engine_arguments(p, schedule),
        ("null", *product_slots(p)),
        overlaps_previous=card.capability >= 90,
    )
    return Work((launch,))


KERNELS = (Kernel[Product]("sm80_small", _refusal, _work),)
