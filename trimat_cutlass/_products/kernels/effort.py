"""What a kernel has to do for a product, in counts to which `trimat tune` fits a price each."""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from ..._jit.spec import Card
from ..._plan.matrix import Matrix
from ..problem import Product, Structure
from .estimate import L2_BYTES
from .reading import Copies, stored_bytes

_MEGABYTE = 1e6


class Effort(NamedTuple):
    """Each kernel has its own units. Counts of the whole call are divided by the SMs later."""

    chain: float  # the steps of the longest job; for an engine, its estimated microseconds
    jobs: float = 0
    steps: float = 0
    scattered: float = 0  # steps whose loads touch many cache lines
    adds_parts: bool = False
    copies: Copies = Copies()
    stores_slowly: bool = False


class Prices(NamedTuple):
    """In microseconds, for each of `own_terms` and then of `shared_terms`."""

    chain: float
    uncached_chain: float
    jobs: float
    steps: float
    scattered: float
    adding: float
    copying: float
    copied: float
    copied_tiles: float
    slowly_written: float
    launch: float
    read: float
    written: float
    ragged: float
    mirrored: float
    added: float
    uncached: float

    def of_own(self, terms: Sequence[float]) -> float:
        return sum(map(mul, self, terms))

    def of_shared(self, terms: Sequence[float]) -> float:
        return sum(map(mul, self[-len(terms) :], terms))


def own_terms(effort: Effort, card: Card, shared: Sequence[float]) -> tuple[float, ...]:
    chain, jobs, steps, scattered, adds_parts, (size, tiles), stores_slowly = effort
    units, (_, read, written, *_) = card.sm_count, shared
    chains = chain, chain * min(read * _MEGABYTE / L2_BYTES, 1)
    copying = size > 0, size / _MEGABYTE, tiles / units
    return (
        *chains,
        jobs / units,
        steps / units,
        scattered / units,
        adds_parts,
        *copying,
        written * stores_slowly,
    )


def shared_terms(p: Product) -> tuple[float, ...]:
    """What is the same for every kernel: one launch, and megabytes."""
    read = stored_bytes(p, p.a) + (p.structure is not Structure.SYMMETRIC) * stored_bytes(p, p.b)
    written = p.batch_count * p.m * p.n * p.d.dtype.itemsize / (1 if p.writes_all else 2)
    ragged, added = written * (not p.d.has_vector_lines), written * (p.c is not None)
    uncached = max(read + written + added - L2_BYTES, 0)
    return 1, *[x / _MEGABYTE for x in (read, written, ragged, written * p.mirrors, added, uncached)]


def in_whole_waves(warps: float, card: Card) -> float:
    """As if every SM had as many blocks of four warps as the busiest one."""
    return (math.ceil(warps / 4 / card.sm_count) * 4 if warps > 4 else math.ceil(warps)) * card.sm_count


def work_share(p: Product, side: int) -> float:
    """Of a dense product's steps, those that tiles of this side take."""
    if p.structure is Structure.DENSE:
        return 1
    return min(0.5 + 0.5 * side / p.m, 1) ** (1 + p.triangular_b)


def runs_along_k(operand: Matrix) -> bool:
    """For `a`, or `b` transposed."""
    return operand.rows == 1 or operand.col_stride <= operand.row_stride
