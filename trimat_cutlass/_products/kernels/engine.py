"""What the two tensor-core engines share: their arguments, and the launches around the main one."""

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from ..._jit.spec import Card, Launch, Program, TensorMap, Value, layout_checks
from ..._plan.builder import Builder
from ..._plan.kernel import LINE_BYTES, Kernel, ceil_div, config_struct, dtype_name
from ..._plan.matrix import Matrix
from ..._plan.tma import tensor_map
from ..problem import STRUCTURE_FEATURES, SUMMED_BATCH, TRIANGULAR_B, Product, Structure
from .arguments import PRODUCT_LAYOUT_CHECKS, ProductArguments, product_values
from .costs import Table, costs_of
from .effort import Effort, runs_along_k
from .estimate import Estimate, Pace, Speed, fastest
from .features import GENERAL_EPILOGUE, REAL_TYPES
from .parts import compensates
from .reading import Copies, Reading, copies, with_readable_operands
from .schedule import Arrangement, Schedule, arrange
from .tiling import is_long_sum, tile_count

# The engines count in 32 bits, and add a tile or a wave to these.
_INDEX_LIMIT = 2**31 - 2**20
_MANY_SPLITS = 32
_SHORT_SUM = 384  # a longer float32 sum scatters more than it leans, also in PyTorch


class _Output(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("line_stride", "along_stride")),
        *((name, ctypes.c_int32) for name in ("transposed", "vectors")),
    )


class EngineArguments(ctypes.Structure):
    _fields_ = (
        ("partials", ctypes.c_void_p),
        ("product", ProductArguments),
        ("output", _Output),
        ("schedule", Schedule),
        *((name, ctypes.c_int32) for name in ("streams_a", "early_blocks", "unbiased")),
    )


LAYOUT_CHECKS = (
    PRODUCT_LAYOUT_CHECKS
    + layout_checks(_Output, "trimat::Output")
    + layout_checks(Schedule, "trimat::Schedule")
    + layout_checks(EngineArguments, "trimat::EngineArguments")
)


class Shape(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def cols(self) -> int: ...


class Tile(Shape, Hashable, Protocol):
    """One configuration of an engine."""

    @property
    def stages(self) -> int: ...

    def pace(self, card: Card, speed: Speed, straddling: tuple[float, float]) -> Pace:
        """`straddling` has the shares of the lines of a and of b that lie in two cache lines."""

    def covers(self, p: Product) -> bool: ...


T = TypeVar("T", bound=Tile)


def precision(p: Product) -> str:
    """The key of an engine's table of tiles."""
    if p.dtype.itemsize == 2:
        return "16-bit"
    return "tf32" if p.tf32 and not p.dtype.is_complex else dtype_name(p.dtype)


def is_k_major(operand: Matrix) -> bool:
    """For a packed `a`, or `b` transposed: whether its lines run along k."""
    return operand.vector_rows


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
        return cls(
            p.dtype,
            p.d.dtype,
            p.tf32,
            p.triangular_b,
            p.sums,
            is_long_sum(p),
            is_k_major(p.a),
            is_k_major(p.b.transposed),
        )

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

    def label(self, tile: Shape) -> str:
        types = f"{'tf32' if self.tf32 else dtype_name(self.dtype)} to {dtype_name(self.result_dtype)}"
        layouts = "mk"[self.a_k_major] + "mk"[self.b_k_major]
        return (
            f"{tile.rows}x{tile.cols} {types} {layouts}"
            + extras(self.triangular_b, self.sums)
            + ", long" * self.long_sum
        )


def extras(triangular_b: bool, sums: bool = False) -> str:
    """For a program's label."""
    return ", triangular b" * triangular_b + ", summed" * sums


def output_lines(p: Product) -> tuple[Matrix, bool]:
    """`d` with the lines that are stored as its rows, and whether that is `d` transposed."""
    if p.structure in (Structure.DENSE, Structure.OPERAND) and not p.d.vector_rows:
        columns = p.d.transposed
        if columns.vector_rows or (columns.row_major and not p.d.row_major):
            return columns, True
    return p.d, False


class Engine(Generic[T]):
    """The kernel `name`, which picks its tile, and one kernel `name_RxC` for each tile shape."""

    def __init__(
        self,
        name: str,
        tiles: dict[str, tuple[T, ...]],
        main_launch: Callable[[Product, Card, T, Arrangement, EngineArguments, tuple[Value, ...]], Launch],
        limit: Callable[[Product, Card], str | None] = lambda p, card: None,
        reading: Callable[[Product], Reading | None] = lambda p: Reading(),  # None if it reads any layout
        straddling: Callable[[Product], tuple[float, float]] = lambda p: (0, 0),
    ) -> None:
        self.name, self.tiles, self.straddling = name, tiles, straddling
        self._main_launch, self._own_limit, self._reading = main_launch, limit, reading
        shapes = sorted({(tile.rows, tile.cols) for group in tiles.values() for tile in group}, reverse=True)
        self.kernels = tuple(
            Kernel[Product](
                self._name(shape),
                REAL_TYPES | GENERAL_EPILOGUE | {TRIANGULAR_B, SUMMED_BATCH},
                functools.partial(self._plan, shape),
                functools.partial(self._limit, shape),
            )
            for shape in (None, *shapes)
        )

    def best_kernel(self, p: Product, card: Card) -> tuple[Kernel[Product], float]:
        """The kernel of the best tile, and its estimated microseconds."""
        tile, pace, estimate = self._fastest(None, p, card)
        return self.fixed_kernel(p, tile, pace, estimate), estimate.microseconds

    def enter(self, p: Product, card: Card) -> tuple[Kernel[Product], Effort] | None:
        """Its effort is its estimate, with what that leaves out: layouts, slow stores and copies."""
        if self.kernels[0].refusal(p, card):
            return None
        tile, pace, estimate = self._fastest(None, p, card)
        reading, whole_card = self._reading(p), estimate.microseconds * card.sm_count
        has_slow_stores = not p.mirrors and (p.c is not None or not p.d.has_vector_lines)
        effort = Effort(
            chain=estimate.microseconds,
            jobs=tile_count(p, pace.rows, pace.cols) if has_slow_stores else 0,
            steps=whole_card * runs_along_k(p.a),
            scattered=whole_card * runs_along_k(p.b.transposed),
            adds_parts=estimate.splits > 1,
            copies=copies(p, reading) if reading else Copies(),
            stores_slowly=not p.d.row_major,
        )
        return self.fixed_kernel(p, tile, pace, estimate), effort

    def fixed_kernel(self, p: Product, tile: T, pace: Pace, estimate: Estimate) -> Kernel[Product]:
        """For this product alone: it does not estimate again."""
        plan = functools.partial(self._plan_tile, tile, pace, estimate)
        return Kernel(self._name((tile.rows, tile.cols)), p.features, plan)

    def table(self, p: Product, card: Card) -> Table:
        return costs_of(card)[f"{self.name} {precision(p)}"]

    def _name(self, shape: tuple[int, int] | None) -> str:
        return "{}_{}x{}".format(self.name, *shape) if shape else self.name

    def _options(self, shape: tuple[int, int] | None, p: Product) -> list[T]:
        return [
            t for t in self.tiles[precision(p)] if (not shape or shape == (t.rows, t.cols)) and t.covers(p)
        ]

    def _limit(self, shape: tuple[int, int] | None, p: Product, card: Card) -> str | None:
        if shape and not self._options(shape, p):
            return f"it has no such tile for {STRUCTURE_FEATURES[p.structure]} in {precision(p)}"
        return self._own_limit(p, card) or size_refusal(p)

    def _fastest(self, shape: tuple[int, int] | None, p: Product, card: Card) -> tuple[T, Pace, Estimate]:
        """The pace is that of the tile as it lies on the result."""
        tiles, reading = self._options(shape, p), self._reading(p)
        turned = bool(reading and reading.turned)
        paces = _paces(tuple(tiles), self.table(p, card), card, self.straddling(p), turned)
        index, estimate = fastest(p, paces)
        return tiles[index], paces[index], estimate

    def _plan(self, shape: tuple[int, int] | None, p: Product, builder: Builder) -> None:
        self._plan_tile(*self._fastest(shape, p, builder.card), p, builder)

    def _plan_tile(self, tile: T, pace: Pace, estimate: Estimate, p: Product, builder: Builder) -> None:
        card, reading = builder.card, self._reading(p)
        if reading:
            p = with_readable_operands(p, builder, reading)
        if not (reading and reading.turned):
            arrangement = arrange(p, pace, estimate)
        elif p.structure is Structure.OPERAND:  # Schedule::job keeps the order of the triangle's rows
            arrangement, p = arrange(p, pace, estimate)._replace(streams_a=False), p.transposed
        else:
            p = p.transposed
            arrangement = arrange(p, pace.turned, estimate)
        arguments = engine_arguments(p, arrangement.schedule, arrangement.streams_a)
        values = product_values(p)
        if not arrangement.split_tiles:
            builder.launch(self._main_launch(p, card, tile, arrangement, arguments, (None, *values)))
            return
        count = arrangement.split_tiles * arrangement.schedule.splits * tile.rows * tile.cols
        partials = builder.buffer("partials", count * max(p.dtype.itemsize, 4))
        written = partials._replace(writes=True)
        builder.launch(self._main_launch(p, card, tile, arrangement, arguments, (written, *values)))
        builder.launch(_add_partials(p, card, tile, arrangement, arguments, (partials, *values)), main=False)


def row_name(tile: Tile) -> str:
    """In a table of costs."""
    return f"{tile.rows}x{tile.cols}, {tile.stages} stages"


@functools.lru_cache(maxsize=1024)
def _paces(
    tiles: tuple[Tile, ...], table: Table, card: Card, straddling: tuple[float, float], turned: bool
) -> list[Pace]:
    if turned:
        return [pace.turned for pace in _paces(tiles, table, card, (straddling[1], straddling[0]), False)]
    return [tile.pace(card, table.rows[row_name(tile)], straddling) for tile in tiles]


def size_refusal(p: Product) -> str | None:
    results = ceil_div(p.m, 16) * ceil_div(p.n, 16)
    copies = (ceil_div(p.m, 64) + ceil_div(p.n, 64)) * ceil_div(p.k, 64) * p.summed
    if (
        p.m + p.n + p.summed * (p.k + 64) > _INDEX_LIMIT
        or p.batch_count * max(results, copies) > _INDEX_LIMIT
    ):
        return "it counts rows and tiles in 32 bits"
    return None


def engine_arguments(p: Product, schedule: Schedule, streams_a: bool = False) -> EngineArguments:
    lines, transposed = output_lines(p)
    output = _Output(lines.row_stride, lines.col_stride, transposed, lines.vector_rows)
    unbiased = p.may_cancel and p.k <= _SHORT_SUM
    return EngineArguments(None, ProductArguments.of(p), output, schedule, streams_a, 0, unbiased)


def _add_partials(
    p: Product,
    card: Card,
    tile: Tile,
    arrangement: Arrangement,
    arguments: EngineArguments,
    values: tuple[Value, ...],
) -> Launch:
    shares = arrangement.schedule.splits >= _MANY_SPLITS
    config = config_struct(
        In=p.dtype,
        Out=p.d.dtype,
        kTileM=tile.rows,
        kTileN=tile.cols,
        kSharesPieces=shares,
        kCompensated=compensates(card, p.dtype),
        kTriangularB=p.triangular_b,
    )
    program = Program(
        "trimat_add_partials",
        f"{tile.rows}x{tile.cols} {dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}"
        f"{', many parts' * shares}{', triangular b' * p.triangular_b}",
        config + '#include "products/add_partials.cu"\n' + LAYOUT_CHECKS,
    )
    blocks = ceil_div(arrangement.split_tiles * tile.rows * tile.cols, 16 * 8 * (1 if shares else 8))
    return Launch(program, blocks, 256, arguments, values, dependent_launch=True)


def operand_maps(p: Product, rows: int, cols: int) -> tuple[TensorMap, TensorMap]:
    """For `rows` of a and `cols` of b at a time: the boxes of OperandTile::for_each_box."""
    a, b = (
        tensor_map(operand, p.batch, count, to_tf32=p.tf32)
        if operand.vector_rows
        else tensor_map(operand.transposed, p.batch, LINE_BYTES // p.dtype.itemsize, to_tf32=p.tf32)
        for operand, count in ((p.a, rows), (p.b.transposed, cols))
    )
    return a, b
