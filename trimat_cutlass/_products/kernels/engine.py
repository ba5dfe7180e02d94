"""What the tiled tensor-core kernels share: their candidates, and the launches around the main one."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._jit.spec import Card, Launch, TensorMap, Value
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Candidate, Kernel, ceil_div, dtype_name
from ..._plan.tma import tensor_map
from ..problem import STRUCTURE_TRAITS, SUMMED_BATCH, TRIANGULAR_B, Product, Structure
from . import split_k
from .arguments import EngineArguments, engine_arguments, product_values
from .modeled import modeled_kernel
from .reading import Reading, copy_features, with_readable_operands
from .schedule import arrange
from .tiling import Grid, Tile, can_tile, is_long_sum
from .traits import GENERAL_EPILOGUE, REAL_TYPES
from .waves import ways

# The engines count in 32 bits, and add a tile or a wave to these.
_INDEX_LIMIT = 2**31 - 2**20

Shape = tuple[int, int]


class Operands(NamedTuple):
    """All that a program knows of the types and the layouts."""

    dtype: torch.dtype
    result_dtype: torch.dtype
    tf32: bool
    triangular_b: bool
    sums: bool
    long_sum: bool
    a_k_major: bool
    b_k_major: bool

    @classmethod
    def of(cls, p: Product) -> "Operands":
        layouts = p.a.vector_rows, p.b.transposed.vector_rows
        return cls(p.dtype, p.d.dtype, p.tf32, p.triangular_b, p.sums, is_long_sum(p), *layouts)

    @property
    def is_3xtf32(self) -> bool:
        return self.dtype == torch.float32 and not self.tf32

    def config(self) -> dict[str, torch.dtype | bool]:
        return {
            "In": self.dtype,
            "Out": self.result_dtype,
            "k3xTF32": self.is_3xtf32,
            "kTriangularB": self.triangular_b,
            "kSums": self.sums,
            "kLongSum": self.long_sum,
            "kAKMajor": self.a_k_major,
            "kBKMajor": self.b_k_major,
        }

    def label(self, rows: int, cols: int) -> str:
        types = f"{'tf32' if self.tf32 else dtype_name(self.dtype)} to {dtype_name(self.result_dtype)}"
        layouts = "mk"[self.a_k_major] + "mk"[self.b_k_major]
        extras = ", triangular b" * self.triangular_b + ", summed" * self.sums + ", long" * self.long_sum
        return f"{rows}x{cols} {types} {layouts}{extras}"


@dataclass
class Engine:
    """The kernel `name`, which picks its tile, and one kernel `name_RxC` for each tile shape."""

    name: str
    tiles: Mapping[str, tuple[Tile, ...]]  # by precision
    # Takes the tiles in progress at once, and the values that head the arguments.
    main_launch: Callable[[Product, Tile, int, EngineArguments, tuple[Value, ...]], Launch]
    scattering: Callable[[Product], tuple[float, float]]  # see Features
    limit: Callable[[Product, Card], str | None] = lambda p, card: None
    reading: Callable[[Product], Reading | None] = lambda p: Reading()  # None if it reads any layout
    traits: frozenset[str] = REAL_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B, SUMMED_BATCH}
    persistent: bool = False
    splits_k: bool = True

    def kernels(self) -> tuple[Kernel[Product], ...]:
        shapes = sorted({tile[:2] for group in self.tiles.values() for tile in group}, reverse=True)
        return tuple(
            modeled_kernel(
                "{}_{}x{}".format(self.name, *shape) if shape else self.name,
                self.traits,
                functools.partial(self._candidates, shape),
                functools.partial(self._limit, shape),
            )
            for shape in (None, *shapes)
        )

    def _limit(self, shape: Shape | None, p: Product, card: Card) -> str | None:
        if shape and not (shape in [x[:2] for x in self.tiles[p.precision]] and can_tile(p, *shape)):
            return f"it has no such tile for {STRUCTURE_TRAITS[p.structure]} in {p.precision}"
        return self.limit(p, card) or size_refusal(p)

    def _candidates(
        self, shape: Shape | None, p: Product, card: Card, to_beat: Callable[[], float]
    ) -> Iterator[Candidate]:
        reading = self.reading(p)
        turned = bool(reading and reading.turned)
        grids = grids_of(self.name, self.tiles[p.precision], card, turned, self.persistent, self.splits_k)
        if is_long_sum(p):
            grids = [x for x in grids if x.tile.long_sums]
        if shape or p.triangular_result:
            grids = [x for x in grids if shape in (None, x.tile[:2]) and can_tile(p, x.rows, x.cols)]
        copying = copy_features(p, card, reading) if reading else ()
        for grid, split_tiles, time, launches in ways(p, card, grids, self.scattering(p), copying, to_beat):
            plan = functools.partial(self._plan, grid, split_k.splits_of(launches), split_tiles)
            yield Candidate(grid.name, plan, time, launches)

    def _plan(self, grid: Grid, splits: int, split_tiles: int, p: Product, builder: Builder) -> None:
        if reading := self.reading(p):
            p = with_readable_operands(p, builder, reading)
        if not (reading and reading.turned):
            schedule, workers, streams_a = arrange(p, grid, splits, split_tiles)
        elif p.structure is Structure.OPERAND:  # Schedule::job keeps the order of the triangle's rows
            (schedule, workers, _), streams_a, p = arrange(p, grid, splits, split_tiles), False, p.transposed
        else:
            p = p.transposed
            schedule, workers, streams_a = arrange(p, grid.turned, splits, split_tiles)
        tile = grid.tile
        count = 0 if tile.splits_in_cluster else split_tiles * grid.rows * grid.cols
        sums = builder.buffer("partial sums", count * splits * max(p.dtype.itemsize, 4)) if count else None
        values = (sums and sums._replace(writes=True), *product_values(p))
        arguments = engine_arguments(p, schedule, streams_a)
        arguments.runs_beside = builder.next_runs_beside
        builder.launch(self.main_launch(p, tile, workers, arguments, values))
        if sums:
            split_k.reduce(p, builder, sums, schedule, count, tile[:2])


@functools.lru_cache(maxsize=1024)
def grids_of(engine: str, tiles: tuple[Tile, ...], card: Card, turned: bool, *flags: bool) -> list[Grid]:
    grids = []
    for tile in tiles:
        name, units = f"{engine}_{tile.rows}x{tile.cols}", max(card.sm_count // tile.cluster_blocks, 1)
        fitting = card.shared_bytes // (tile.stages * (tile.block_rows + tile.cols) * LINE_BYTES)
        workers = units * min(fitting, tile.blocks_per_sm)
        row = f"{name}, {tile.stages} stages" + ", split in a cluster" * tile.splits_in_cluster
        grids.append(Grid(name, row, tile, *tile[:2], units, workers, *flags))
    return [x.turned for x in grids] if turned else grids


def size_refusal(p: Product) -> str | None:
    results = ceil_div(p.m, 16) * ceil_div(p.n, 16)
    copies = (ceil_div(p.m, 64) + ceil_div(p.n, 64)) * ceil_div(p.k, 64) * p.summed
    if (
        p.m + p.n + p.summed * (p.k + 64) > _INDEX_LIMIT
        or p.batch_count * max(results, copies) > _INDEX_LIMIT
    ):
        return "it counts rows and tiles in 32 bits"
    return None


def operand_maps(p: Product, rows: int, cols: int) -> tuple[TensorMap, TensorMap]:
    """For `rows` of a and `cols` of b at a time: the boxes of OperandTile::for_each_box."""
    a, b = (
        tensor_map(operand, p.batch, count, to_tf32=p.tf32)
        if operand.vector_rows
        else tensor_map(operand.transposed, p.batch, LINE_BYTES // p.dtype.itemsize, to_tf32=p.tf32)
        for operand, count in ((p.a, rows), (p.b.transposed, cols))
    )
    return a, b
