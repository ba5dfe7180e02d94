"""`sm90_fp16x3`: float32 from three FP16 products, or from 3xTF32 where a guard on the device refuses that.

docs/internals/products.md has the method.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, Pointer, Value
from ..._plan.builder import Builder
from ..._plan.kernel import Candidate, Kernel, Strides, ceil_div, dtype_traits
from ..._plan.matrix import Matrix
from ..._plan.program import program
from ..._plan.select import select
from ..._plan.structs import cuda_struct
from ..cost_model import Features
from ..pieces import fitting
from ..problem import Product, Structure, Traffic
from ..profiles import profile_of
from . import sm90, split_k
from .arguments import EngineArguments, engine_arguments, product_values
from .engine import Operands, grids_of, size_refusal
from .reading import Reading, copy_features, straddling, with_readable_operands
from .schedule import arrange
from .tiling import Grid, Tile
from .traits import GENERAL_EPILOGUE
from .waves import ways

NAME = "sm90_fp16x3"
TILE = Tile(128, 128, 6)
_VERDICT_BYTES = 128  # kVerdictBytes of schedule.cuh
# As in custom_kernels/products/fp16x3/.
_ROWS, _SUMMARY_LINES, _MEASURE_THREADS, _GUARD_SIDE, _SPLIT_THREADS = 32, 34, 512, 256, 256
_SPLIT_BLOCKS = 6  # for each SM. More would take long to find that they have nothing to do.
_MEASURE, _SPLIT = "fp16x3 measure", "fp16x3 split"  # rows of coefficients
_MOST_LOSS = 0.09  # of a call's time, on data that the guard refuses
_LEAST_K = 512  # 3xTF32 takes care that shorter sums of squares are unbiased

_Factor = cuda_struct("products/fp16x3/factor.cuh", "fp16x3::Factor")
_PassArguments = cuda_struct("products/fp16x3/factor.cuh", "fp16x3::PassArguments", _Factor)
Fp16x3Arguments = cuda_struct("products/sm90_fp16x3.cu", "sm90::Fp16x3Arguments", EngineArguments)


class _Buffers(NamedTuple):
    """Of one factor."""

    summaries: Matrix  # whose first line has the units
    pieces: Matrix  # two FP16 pieces in the place of each float32


def _padded(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def _grids(card: Card) -> list[Grid]:
    """Its own and the fallback's."""
    tiles = {NAME: TILE, "sm90": sm90.TILES["float32"][0]}
    return [grids_of(name, (tile,), card, False, True, True)[0] for name, tile in tiles.items()]


def _factors(p: Product) -> list[Matrix]:
    """a and b.mT, or only a where they are the same."""
    is_square = p.structure is Structure.SYMMETRIC or (p.triangular_result and p.a == p.b.transposed)
    return [p.a] if is_square else [p.a, p.b.transposed]


def _buffers(p: Product, builder: Builder, factor: Matrix) -> _Buffers:
    sizes, rows, k = factor.own_sizes(p.batch), _padded(factor.rows, TILE.cols), _padded(p.k, _ROWS)
    return _Buffers(
        builder.matrix("summaries", p.dtype, sizes, _SUMMARY_LINES, rows, rows),
        builder.matrix("pieces", p.dtype, sizes, factor.rows, k, k),
    )


def _split(p: Product, builder: Builder, refused: Pointer) -> tuple[_Buffers, _Buffers]:
    """Adds the three passes, which leave the pieces of a and of b.mT unless they set `refused`."""
    factors = _factors(p)
    buffers = [_buffers(p, builder, x) for x in factors]
    pair, (a, b) = (factors[0], factors[-1]), (buffers[0], buffers[-1])
    band = p.band if p.triangular_result else (-p.m, p.n)
    arguments = _PassArguments(batch=p.batch, k=p.k, result_band=band)
    for index, x in enumerate(pair):
        is_triangle, rows = index == 0 and p.structure is Structure.OPERAND, _padded(x.rows, TILE.cols)
        arguments.factors[index] = _Factor(
            Strides.of(x),
            x.own_sizes(p.batch),
            p.count(x) * rows // _ROWS * (index < len(factors)),
            x.rows,
            rows,
            p.band if is_triangle else (-x.rows, p.k),
            is_triangle and p.unit,
        )
    strips = sum(x.strips for x in arguments.factors)
    squares = p.batch_count * ceil_div(p.m, _GUARD_SIDE) * ceil_div(p.n, _GUARD_SIDE)
    arguments.slices = min(
        ceil_div(_SPLIT_BLOCKS * builder.card.sm_count, strips), ceil_div(p.k, _SPLIT_THREADS)
    )
    passes = {
        "measure": (strips, _MEASURE_THREADS),
        "guard": (squares, _GUARD_SIDE),
        "split": (strips * arguments.slices, _SPLIT_THREADS),
    }
    for name, sizes in passes.items():
        values = (
            *(x.pointer(p.batch) for x in pair),
            refused._replace(writes=name != "split"),
            *(x.summaries.pointer(p.batch, writes=name == "measure") for x in (a, b)),
            *(x.pieces.pointer(p.batch, writes=True) if name == "split" else None for x in (a, b)),
        )
        code = program(f"fp16x3_{name}", f"products/fp16x3/{name}.cu", "float32", _PassArguments)
        builder.launch_helper(code, *sizes, arguments, values)
    return a, b


def _product_launch(
    p: Product, workers: int, engine: EngineArguments, values: tuple[Value, ...], a: _Buffers, b: _Buffers
) -> Launch:
    pieces = replace(p, a=a.pieces, b=b.pieces.transposed)
    code, threads, shared_bytes = sm90.pipeline("fp16x3", Operands.of(pieces), TILE, "", Fp16x3Arguments)
    arguments = Fp16x3Arguments(
        engine=engine, unit_strides=(Strides.of(a.summaries), Strides.of(b.summaries))
    )
    values = a.summaries.pointer(p.batch), b.summaries.pointer(p.batch), *values
    blocks = workers if p.fills else max(min(workers, engine.schedule.jobs), 1)
    return Launch(
        code, blocks, threads, arguments, values, shared_bytes, sm90.tensor_maps(pieces, TILE), True
    )


class _Way(NamedTuple):
    """A product with its split-K, which is the same whichever kernel multiplies."""

    p: Product
    splits: int
    split_tiles: int
    accepted: float  # the time where the guard accepts
    refused: float
    launches: tuple[Features, ...]  # of the former

    @property
    def sums_bytes(self) -> int:
        return self.split_tiles * self.splits * TILE.rows * TILE.cols * self.p.dtype.itemsize

    def plan(self, builder: Builder) -> None:
        p = with_readable_operands(self.p, builder, Reading())
        words = builder.buffer("verdict and partial sums", _VERDICT_BYTES + self.sums_bytes)
        factors = _split(p, builder, words._replace(size=_VERDICT_BYTES))
        sums = words._replace(offset=_VERDICT_BYTES, size=self.sums_bytes)
        own, fallback = _grids(builder.card)
        schedule, workers, streams_a = arrange(p, own, self.splits, self.split_tiles)
        values = sums._replace(writes=True), *product_values(p)
        builder.launch(
            _product_launch(p, workers, engine_arguments(p, schedule, streams_a), values, *factors)
        )
        schedule, workers, streams_a = arrange(p, fallback, self.splits, self.split_tiles)
        arguments = engine_arguments(p, schedule, streams_a)
        arguments.is_fallback = True
        builder.launch(sm90.main_launch(p, fallback.tile, workers, arguments, values))
        if self.split_tiles:
            split_k.reduce(p, builder, sums, schedule, self.split_tiles * TILE.rows * TILE.cols, TILE[:2])


def _best_way(p: Product, card: Card, room: float) -> _Way:
    """Of those whose partial sums fit in `room` bytes."""
    size = sum(map(p.stored_bytes, _factors(p)))
    squares = p.batch_count * ceil_div(p.m, TILE.rows) * ceil_div(p.n, TILE.cols) / card.sm_count
    # The first row also stands for the guard, and for the launches that find nothing to do.
    own_launch = Features(_MEASURE, Traffic.of(size, 0), p.k / _MEASURE_THREADS, squares, 0)
    measuring = *copy_features(p, card, Reading()), own_launch
    splitting = Features(_SPLIT, Traffic.of(size, size), 0, 0, 0)
    own, fallback = _grids(card)
    pairs = zip(
        ways(p, card, [own], (0, 0), (*measuring, splitting), lambda: math.inf),
        ways(p, card, [fallback], straddling(p), measuring, lambda: math.inf),
        strict=True,
    )
    found = [
        _Way(p, launches[-1].splits, split_tiles, accepted, refused, launches)
        for (_, split_tiles, accepted, launches), (_, _, refused, _) in pairs
    ]
    return min((x for x in found if x.sums_bytes <= room), key=lambda x: x.accepted + x.refused)


def _limit(p: Product, card: Card) -> str | None:
    if p.tf32:
        return "plain TF32 is allowed, and faster"
    return sm90.limit(p, card) or size_refusal(p)


def _workspace_bytes(p: Product) -> int:
    """At most, with the aligned copies that the fallback needs."""
    columns = _padded(p.k, _ROWS) + _SUMMARY_LINES + 1
    copies = [x for x in (p.a, p.b.transposed) if not x.has_vector_lines]
    return sum(p.count(x) * _padded(x.rows, TILE.cols) * columns * 4 for x in (*_factors(p), *copies))


def _plan_ways(chosen: Sequence[_Way], p: Product, builder: Builder) -> None:
    for way in chosen:
        with builder:
            way.plan(builder)


def _plan_whole(p: Product, builder: Builder) -> None:
    _best_way(p, builder.card, math.inf).plan(builder)


def _candidates(p: Product, card: Card, to_beat: Callable[[], float]) -> Iterator[Candidate]:
    """None where data that the guard refuses would lose too much against the plain engine."""
    most_loss = _MOST_LOSS / p.share_of_call
    least_loss = profile_of(card).tables[p.precision][_MEASURE].launch
    if not p.spare_bytes or p.k < _LEAST_K or least_loss > most_loss * to_beat():
        return
    pieces = fitting(p, _workspace_bytes, p.spare_bytes)
    chosen = [_best_way(x, card, p.spare_bytes - _workspace_bytes(x)) for x in pieces]
    plain, _ = select([(sm90.KERNELS[0], "")], p, card)
    if chosen and sum(x.refused for x in chosen) <= (1 + most_loss) * plain.score:
        time, launches = sum(x.accepted for x in chosen), tuple(y for x in chosen for y in x.launches)
        yield Candidate(NAME, functools.partial(_plan_ways, chosen), time, launches)


KERNELS = (Kernel(NAME, dtype_traits(torch.float32) | GENERAL_EPILOGUE, _plan_whole, _limit, _candidates),)
