"""Split-K: where blocks would leave the card idle, each takes a stretch of k and stores a partial sum.

A second launch adds them up in a fixed order. An engine splits single tiles, and others the whole result.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._jit.spec import Card, Launch, Pointer
from ..._plan.builder import Builder
from ..._plan.kernel import ceil_div
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..problem import Product, Structure
from .arguments import (
    EngineArguments,
    ProductArguments,
    Schedule,
    engine_arguments,
    product_program,
    product_values,
)

OF_TILES = "split-K of tiles"  # a row of coefficients
_THREADS = 256
_FEW_SPLITS = 4
_FRAGMENT = 4  # elements of a tile that a thread adds up
SplitArguments: Any = cuda_struct("products/split_k.cuh", "SplitProduct", ProductArguments)
_ReduceArguments = cuda_struct("products/split_k_reduce.cu", "ReduceArguments", EngineArguments)


def compensates(card: Card, dtype: torch.dtype) -> bool:
    """Whether compensated float32 takes the place of float64 totals. See arch/compensated.cuh."""
    return card.rates.slow_float64 and dtype not in (torch.float64, torch.complex128)


def reach(p: Product) -> int:
    """How far along k any row reads."""
    return max(min(p.k, p.m + p.band[1]), 0) if p.structure is Structure.OPERAND else p.k


def cut(p: Product, wanted: int, multiple: int) -> tuple[int, int]:
    """How many splits there are, at most `wanted`, and their length, which is a `multiple`."""
    length = max(ceil_div(reach(p), max(wanted, 1) * multiple), 1) * multiple
    splits = ceil_div(reach(p), length)
    return (splits, length) if splits > 1 else (1, p.k)


def launch(
    p: Product, builder: Builder, splits: int, length: int, of: Callable[[Product, SplitArguments], Launch]
) -> None:
    """Splits the whole result. `of` gives the launch of one split."""
    if splits == 1:
        builder.launch(of(p, SplitArguments(ProductArguments.of(p), 0, 1, p.k)))
        return
    count, dtype = p.batch_count * p.m * p.n, torch.promote_types(p.dtype, torch.float32)
    # One buffer, seen as a batch with one more dimension in front.
    every = builder.matrix("partial sums", dtype, (splits, *p.batch), p.m, p.n, p.n)
    step = replace(
        p,
        structure=min(p.structure, Structure.RESULT),
        c=None,
        d=every._replace(batch_strides=every.batch_strides[1:], row_stride=p.n * (p.m > 1)),
        fills=False,
        hermitian=False,
        scalars=(1.0, 0.0, 0.0, 0.0, 0.0),
    )
    one = of(step, SplitArguments(ProductArguments.of(step), count, splits, length))
    sums = every.pointer((splits, *p.batch))
    values = (*one.values[:3], sums._replace(writes=True), *one.values[4:])
    builder.launch(one._replace(blocks=one.blocks * splits, values=values))
    reduce(p, builder, sums, Schedule(splits=splits), count)


def reduce(
    p: Product,
    builder: Builder,
    sums: Pointer,
    schedule: Schedule,
    count: int,
    tile: tuple[int, int] = (0, 0),
) -> None:
    """Adds up `count` elements: of an engine's tiles, or else of the whole result."""
    config = {
        "kTileM": tile[0],
        "kTileN": tile[1],
        "kCompensated": compensates(builder.card, p.dtype),
        "kTriangularB": p.triangular_b and any(tile),
        "kFewSplits": any(tile) and schedule.splits <= _FEW_SPLITS,
    }
    log_sharers = _log_sharers(schedule.splits, any(tile))
    builder.launch_helper(
        product_program("split_k_reduce", p, _ReduceArguments, ", {}x{}".format(*tile) * any(tile), config),
        ceil_div(count << log_sharers, _THREADS * (_FRAGMENT if any(tile) else 1)),
        _THREADS,
        _ReduceArguments(engine_arguments(p, schedule), log_sharers),
        (sums, *product_values(p)),
    )


def _log_sharers(splits: int, of_tiles: bool) -> int:
    """Of the threads that add up one item. A warp must have the lanes of one fragment."""
    return 3 * (splits >= 32) if of_tiles else min(max(splits.bit_length() - 3, 0), 5)


def splits_of(launches: Sequence[Features]) -> int:
    """A candidate's splits are added up by its last launch, or within its first."""
    return max(launches[0].splits, launches[-1].splits)


def features(p: Product, card: Card, splits: int, count: int = 0) -> tuple[Features, ...]:
    """Of the second launch, if there is one. `count` is the elements of an engine's split tiles."""
    if splits == 1:
        return ()
    everything, log_sharers = p.batch_count * p.m * p.n, _log_sharers(splits, count > 0)
    row, count = (OF_TILES, count) if count else ("split-K", everything)
    blocks = ceil_div(count << log_sharers, _THREADS * card.sm_count)
    read, share = count * splits * max(p.dtype.itemsize, 4) / 1e6, min(count / everything, 1)
    traffic = p.traffic._replace(read=read, written=p.traffic.written * share, uncached=0)
    return (
        Features(
            row, traffic, splits >> log_sharers, blocks, blocks * (splits >> log_sharers), splits=splits
        ),
    )
