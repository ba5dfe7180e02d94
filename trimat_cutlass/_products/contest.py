"""The choice of a kernel for small, thin and unaligned products, by their estimated times."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .._jit.spec import Card
from .._plan.kernel import Kernel
from .kernels import cutlass, direct, dots, scores, sm80, sm90, small, strided, vector
from .kernels.costs import Table, costs_of
from .kernels.effort import Effort, own_terms, shared_terms
from .kernels.engine import precision
from .problem import Product, Structure

_LARGE_SIDE = 128
_LARGE_SCORES = 2**22  # results
_FEW_COLUMNS = 4
_SMALL_RESULT, _SMALL_OPERAND = 32 * 32, 2**20  # elements
_LONG_K, _VERY_LONG_K = 256, 2**14
_REREAD_SUMS = ((8, 4096), (16, 1024))  # the result's shorter side, and k
_MANY_ROWS, _SHORT_ROW = 2**18, 32
_ENGINE_MICROSECONDS = 2.0  # no estimate of an engine is less


class Entrant(NamedTuple):
    name: str  # of its row of prices
    reason: str
    enter: Callable[[Product, Card], tuple[Kernel[Product], Effort] | None]  # None if it cannot serve
    least_chain: float = 0


_ON_ORDINARY_CORES = (
    Entrant("direct", "a short sum needs no tiles", direct.enter),
    Entrant("dots", "a small result would leave most of a tile empty", dots.enter),
    Entrant("vector", "a few columns are bound by reading the matrix once", vector.enter),
)
_WITHOUT_PIPELINE = (
    *(
        Entrant(
            kernel.name,
            "small or thin matrices are not worth a pipeline",
            functools.partial(small.enter, tile),
        )
        for tile, kernel in zip(small.TILES, small.KERNELS[1:], strict=True)
    ),
    Entrant(
        "sm80_small", "many small matrices move fastest as whole stretches of memory", small.enter_compact
    ),
)
_SCORES = Entrant("sm90_scores", "a large result of a short sum is bound by its stores", scores.enter)
_CUTLASS = Entrant("cutlass", "CUTLASS's complex plan reaches the tensor cores", cutlass.enter)
SM90 = Entrant("sm90", "wgmma and TMA are Hopper's fastest path", sm90.ENGINE.enter, _ENGINE_MICROSECONDS)
SM80 = Entrant(
    "sm80",
    "mma.sync and cp.async reach the tensor cores of every card since Ampere",
    sm80.ENGINE.enter,
    _ENGINE_MICROSECONDS,
)
_STRIDED = Entrant(
    "sm80_strided",
    "it needs no copy of the operands, and has the smallest tiles",
    strided.ENGINE.enter,
    _ENGINE_MICROSECONDS,
)


def is_open(p: Product) -> bool:
    """Whether any kernel could beat the large tiles."""
    if min(p.m, p.n) < _LARGE_SIDE:
        return True
    if not (p.dtype.is_complex or all(x.has_vector_lines for x in (p.a, p.b, p.d))):
        return True
    has_large_scores = p.structure is Structure.RESULT and p.batch_count * p.m * p.n >= _LARGE_SCORES
    return p.k < _LARGE_SIDE and not has_large_scores


def _thrashes_direct(p: Product) -> bool:
    """Each lane of `direct` would walk a row of its own, which L1 does not keep between its loads."""
    matrix = p.a if p.n == 1 else p.b.transposed
    is_gemv = min(p.m, p.n) == 1 and p.structure in (Structure.DENSE, Structure.RESULT)
    is_large = p.batch_count * p.m * p.n >= _MANY_ROWS
    return is_gemv and is_large and p.k > _SHORT_ROW and matrix.vector_rows


def entrants(p: Product, card: Card) -> Iterator[Entrant]:
    """Those that are accurate enough, the quickest to estimate first."""
    # Each patch of `dots` reads its own rows and columns, and on long ones L2 bounds that.
    side = min(p.m, p.n)
    rereads = not p.dtype.is_complex and any(side > least and p.k >= k for least, k in _REREAD_SUMS)
    losers = {"dots": rereads, "direct": _thrashes_direct(p)}
    yield from (x for x in _ON_ORDINARY_CORES if not losers.get(x.name))
    is_long_float32 = p.dtype in (torch.float32, torch.complex64) and not p.tf32 and p.k >= _LONG_K
    if not is_long_float32:  # these add it up in one chain
        yield from _WITHOUT_PIPELINE
    elif not (p.sums or p.triangular_b):
        # PyTorch adds these up as a tree, which the larger tiles do not come near.
        width = vector.width(p)
        if width == 1 or (width <= _FEW_COLUMNS and p.batch_count * p.m * p.k <= _SMALL_OPERAND):
            return
        if p.m * p.n <= _SMALL_RESULT and p.k < _VERY_LONG_K:
            yield _STRIDED
            return
    if p.dtype.is_complex:
        yield _CUTLASS
        return
    on_hopper = card.capability == 90
    if on_hopper:
        yield _SCORES
        yield SM90
    if not on_hopper or p.dtype.itemsize == 8:
        yield SM80
    yield _STRIDED


def table_name(precision: str) -> str:
    return f"kernels {precision}"


def prices(p: Product, card: Card) -> Table:
    return costs_of(card)[table_name(precision(p))]


def winner(p: Product, card: Card) -> tuple[Entrant, Kernel[Product]] | None:
    """Every new shape pays for this, so an entrant that cannot win is not estimated."""
    rows, shared, least, best = prices(p, card).rows, shared_terms(p), math.inf, None
    for entrant in entrants(p, card):
        if row := rows.get(entrant.name):
            time = row.of_shared(shared)
            if time + row.chain * entrant.least_chain < least and (entry := entrant.enter(p, card)):
                time += row.of_own(own_terms(entry[1], card, shared))
                if time < least:
                    least, best = time, (entrant, entry[0])
    return best
