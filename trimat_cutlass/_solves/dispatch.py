"""The heuristic that picks the kernel for a solve: a pure function of the problem and the card.

The thresholds were timed on an H100, and those of complex types on an H200.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from .._jit.spec import Card
from .._plan.builder import Builder
from .._plan.family import Family
from .._plan.kernel import HALF_TYPES, MAX_BLOCKS, Kernel, ceil_div, dtype_traits
from .._plan.raw_layout import raw_layout_limit
from .kernels import batched, reference, resident, sm80, small, strips, vector, widening
from .kernels.pieces import STRIP_ORDER
from .kernels.recursive import Method
from .problem import FACTORIZATION, SUBSTITUTION, Factorization, Solve, Substitution

_F32, _F64, _C64, _C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
_SMALL_AREA = 512  # of x
_MANY_MATRICES = 32  # for each SM
_VECTOR_HANDOFF_BYTES = 2**25
_ENGINE_COLUMNS = 128
# Multiply-adds. From here on, an engine saves more on the product between two halves than its launch costs.
_WORTH_AN_ENGINE = 2**30
# Recursion lengthens a triangular result's critical path, by launches that are worth this many entries.
_LAUNCH_ENTRIES = 512
# n**3 over the batch, for each entry of the critical path. Up to here, one launch's other tiles hide it.
_WORTH_RECURSING = {Factorization: 2**25, Substitution: 2**23}
_LEAST_RECURSIVE = 512
# A recursive factorization begins with a pass over its triangle. That pays from this order on, and from so
# many times the work that halves are worth.
_LEAST_BLOCKED_FACTOR, _BLOCKED_FACTOR_MARGINS = 2048, {_F32: 1.65, _F64: 1.125, _C64: 1.0, _C128: 1.125}
# Systems. With fewer, the products between strips take longer than the strips save.
_WORTH_STRIPS = {_F32: 1024, _F64: 256, _C64: 256, _C128: 2048}
# Up to each order, the matrices for each SM from which `resident` factors them sooner than tiles do.
_RESIDENT_MATRICES: dict[torch.dtype, dict[int, float]] = {
    **{
        dtype: {32: 2, 64: 3, 72: 0.45, 104: 0.9, 112: 4, 128: 16, 136: 1.5, 160: 6} for dtype in (_F32, _F64)
    },
    _C64: {64: 1.5, 104: 0.5, 160: 4},
    _C128: {64: 1.5, 72: 0.5, 96: 1},
}
# The orders at which it solves sooner, from so many right-hand sides on.
_RAGGED_ORDERS = {
    _F32: (range(49), range(65, 105)),
    _F64: (range(49), range(65, 81)),
    _C64: (range(137),),
    _C128: (range(53), range(65, 73)),
}
_RESIDENT_COLUMNS = 12
_COMPLEX_RESIDENT_COLUMNS = (17, 5)  # at the orders that `small` takes, and beyond


def _longest_strip(step: Substitution | Factorization) -> int:
    return min(STRIP_ORDER, strips.MOST_ORDER[step.x.dtype])


def _suits_strips(step: Substitution | Factorization, card: Card) -> bool:
    """They have the shorter critical path. Tiles have more throughput, unless they are mostly empty."""
    if isinstance(step, Factorization) or not sm80.TILE < step.a.rows <= _longest_strip(step):
        return False
    is_thin = step.x.cols <= strips.SLAB and step.a.rows > 2 * sm80.TILE
    return is_thin or strips.run_at_once(step, card)


def _suits_registers(step: Substitution, card: Card) -> bool:
    """The longest order has a long critical path, which only very many matrices hide."""
    n, cols = step.a.rows, step.x.cols
    hides_latency = math.prod(step.batch) >= _MANY_MATRICES * card.sm_count
    most = min(small.most_order(step.x.dtype), small.ORDERS[-1 if hides_latency else -2])
    return n <= most and 1 < cols <= _SMALL_AREA // n


def _is_tiny(step: Substitution | Factorization) -> bool:
    if not step.x.dtype.is_complex:
        return step.a.rows <= small.MOST_FACTORED
    return step.a.rows <= (12 if isinstance(step, Factorization) else 8)


def _suits_resident(step: Substitution | Factorization, card: Card) -> bool:
    """Its time follows the order, and not the number of tiles. But tiles have the shorter critical path."""
    n, matrices = step.a.rows, math.prod(step.batch) / card.sm_count
    if n > resident.most_order(step.x.dtype, card, isinstance(step, Factorization)):
        return False
    if isinstance(step, Factorization):
        bounds = _RESIDENT_MATRICES[step.x.dtype].items()
        return matrices >= next((least for order, least in bounds if n <= order), math.inf)
    fills_card = matrices * ceil_div(step.x.cols, sm80.TILE) >= 1
    is_ragged = any(n in orders for orders in _RAGGED_ORDERS[step.x.dtype])
    if step.x.dtype.is_complex:
        is_wide = step.x.cols >= _COMPLEX_RESIDENT_COLUMNS[n > small.most_order(step.x.dtype)]
        return is_wide and (n <= 32 or (is_ragged and fills_card))
    return step.x.cols >= _RESIDENT_COLUMNS and (_suits_registers(step, card) or (is_ragged and fills_card))


def _strips_beat_vectors(step: Substitution, card: Card) -> bool:
    """From its second block on, `vector` needs another launch, which takes longer than a short strip."""
    is_short = vector.BLOCK_ORDER < step.a.rows <= 2 * vector.BLOCK_ORDER
    return step.x.cols > sm80.TILE or (is_short and strips.run_at_once(step, card))


def _substitute(step: Substitution, builder: Builder) -> None:
    (strips if _suits_strips(step, builder.card) else sm80).substitute(step, builder)


def _recurses(step: Substitution | Factorization, card: Card) -> bool:
    n, matrices = step.a.rows, math.prod(step.batch)
    if _suits_strips(step, card):
        return False
    if isinstance(step, Substitution) and step.b:
        has_many_systems = step.systems >= _WORTH_STRIPS[step.x.dtype] and step.x.cols >= sm80.TILE
        if n > _longest_strip(step) and has_many_systems and strips.run_at_once(step, card):
            return True
        return step.x.cols >= _ENGINE_COLUMNS and step.systems * (n // 2) ** 2 >= _WORTH_AN_ENGINE
    least_work = _WORTH_RECURSING[type(step)] * (n + _LAUNCH_ENTRIES)
    if isinstance(step, Factorization) and step.before == 0:
        margin = _BLOCKED_FACTOR_MARGINS[step.x.dtype]
        return n >= _LEAST_BLOCKED_FACTOR and matrices * n**3 > margin * least_work
    return n >= _LEAST_RECURSIVE and matrices * n**3 > least_work


def _small_limit(p: Solve, card: Card) -> str | None:
    most = small.MOST_FACTORED if p.info else small.most_order(p.working_dtype)
    return f"it is for orders up to {most}" if p.a.rows > most else None


def _strips_limit(p: Solve, card: Card) -> str | None:
    most = strips.MOST_ORDER[p.working_dtype]
    return f"it is for orders up to {most}" if p.a.rows > most else None


def _resident_limit(p: Solve, card: Card) -> str | None:
    most = resident.most_order(p.working_dtype, card, factors=bool(p.info))
    return f"it is for orders up to {most} on this card" if p.a.rows > most else None


def _vector_refusal(shape: vector.Layout) -> str | None:
    if shape.blocks > MAX_BLOCKS:
        return "it counts systems in 32 bits"
    if shape.handoff_bytes > _VECTOR_HANDOFF_BYTES:
        return "so many long systems would need too much workspace"
    return None


def _vector_limit(p: Solve, card: Card) -> str | None:
    return _vector_refusal(vector.layout(p.x, p.batch, p.working_dtype, card))


def _vector_beats_tiles(step: Substitution, card: Card) -> bool:
    """It has the shorter critical path, but reads the triangle again for every few columns."""
    sizes = step.x, step.batch, step.x.dtype, card
    shape = vector.layout(*sizes)
    return shape.microseconds < sm80.thin_microseconds(*sizes) and not _vector_refusal(shape)


def _batched_limit(p: Solve | Substitution, card: Card) -> str | None:
    if not p.b:
        return "it is for a few right-hand sides, which an inverse does not have"
    if p.a.rows > batched.MOST_ORDER:
        return f"it is for orders up to {batched.MOST_ORDER}"
    return "it counts systems in 32 bits" if math.prod(p.batch) * p.x.cols > MAX_BLOCKS else None


def _suits_batched(p: Solve | Substitution, card: Card) -> bool:
    """Only many matrices hide one warp's long critical path. 16 bits also save their float32 copies."""
    n, cols, itemsize = p.a.rows, p.x.cols, p.a.dtype.itemsize
    matrices, is_complex = math.prod(p.batch) / card.sm_count, p.a.dtype.is_complex
    if itemsize == 2:
        return cols <= 32 and (n <= sm80.TILE or matrices >= 0.5)
    if n <= 32:
        if matrices < batched.FULL_CARD:
            return n > 4 and cols <= 16
        return n >= 8 and cols <= (4 if is_complex or n > 0.75 * batched.side_for(n, p.a.dtype) else 1)
    if is_complex:
        return n <= 256 and cols <= (12 if n > sm80.TILE else 8) and matrices >= max(1, n / 128)
    most_columns = 16 if sm80.TILE < n <= 160 and itemsize == 4 else 8
    return n <= 256 and cols <= most_columns and matrices >= max(2, n / sm80.TILE)


def _cutlass_limit(p: Solve, card: Card) -> str | None:
    if all(x.has_contiguous_lines for x in (p.a, p.x) if x.dtype == p.working_dtype):
        return None
    return "every matrix must have contiguous rows or contiguous columns"


TYPES = dtype_traits(*HALF_TYPES, _F32, _F64, _C64, _C128)


_METHODS = {
    "blocked": Method(_substitute, sm80.factor, _recurses),
    "sm80": Method(sm80.substitute, sm80.factor),
    "strips": Method(strips.substitute, None),
    "vector": Method(vector.substitute, None),
    "small": Method(small.substitute, small.factor),
    "resident": Method(resident.substitute, resident.factor),
    "cutlass_sm80": Method(sm80.substitute, sm80.factor, lambda step, card: True, "cutlass_sm80"),
}


def _kernel(name: str, limit: Callable[[Solve, Card], str | None] = lambda p, card: None) -> Kernel[Solve]:
    method = _METHODS[name]
    traits = TYPES | {SUBSTITUTION, *[FACTORIZATION] * bool(method.factor)}
    return Kernel(name, traits, functools.partial(widening.plan, method), limit)


KERNELS = {
    kernel.name: kernel
    for kernel in (
        _kernel("blocked"),
        _kernel("sm80"),
        _kernel("strips", _strips_limit),
        _kernel("vector", _vector_limit),
        _kernel("small", _small_limit),
        _kernel("resident", _resident_limit),
        Kernel("batched", TYPES | {SUBSTITUTION}, batched.plan, _batched_limit),
        _kernel("cutlass_sm80", _cutlass_limit),
        Kernel[Solve](
            "reference",
            TYPES | {SUBSTITUTION, FACTORIZATION},
            reference.plan,
            lambda p, card: raw_layout_limit(p.raw.x),
        ),
    )
}


def _best(step: Substitution | Factorization, card: Card) -> tuple[str, str]:
    """A kernel's name, and the reason."""
    if _is_tiny(step):
        return "small", "triangles this small fit in registers"
    if _suits_resident(step, card):
        return "resident", "a triangle in shared memory costs only its own size, and waits for no other block"
    if isinstance(step, Substitution):
        if _suits_registers(step, card):
            return "small", "a few short systems would leave most of a tile empty"
        is_for_strips = _suits_strips(step, card)
        may_be_vectors = step.b and not (is_for_strips and _strips_beat_vectors(step, card))
        if may_be_vectors and _vector_beats_tiles(step, card):
            return "vector", "so few right-hand sides are bound by the critical path of their entries"
        if is_for_strips:
            return "strips", "a block that solves its systems whole waits for no other"
    elif step.x.dtype.to_real() == _F64 and math.prod(step.batch) > 1:
        return (
            "sm80",
            "the float64 engines sum in one level, and would need more jitter than PyTorch's batches",
        )
    if _recurses(step, card):
        return "blocked", "most of the work is in large products, which the engines do best"
    return "sm80", "one launch of tiles that wait for each other has the shortest critical path"


def _heuristic(p: Solve, card: Card) -> Iterator[tuple[str, str]]:
    if _suits_batched(p, card):
        yield "batched", "a warp for each triangle and its few right-hand sides waits for no other"
    x = p.x._replace(dtype=p.working_dtype)
    step = Factorization(p.a, x, p.info, p.batch) if p.info else Substitution(p.a, p.b, x, p.batch)
    yield _best(step, card)


def _substitute_by_best(step: Substitution, builder: Builder) -> None:
    _METHODS[_best(step, builder.card)[0]].substitute(step, builder)


def _substitute_by_default(step: Substitution, builder: Builder) -> None:
    is_batched = _suits_batched(step, builder.card) and not _batched_limit(step, builder.card)
    (batched.substitute if is_batched else _substitute_by_best)(step, builder)


BY_BEST_STEPS = Method(_substitute_by_best, None, _recurses)
BY_DEFAULT = Method(_substitute_by_default, None, _recurses)  # as `trsm` would, so also by `batched`
BY_CUTLASS = _METHODS["cutlass_sm80"]
SOLVES = Family(KERNELS, _heuristic)
