"""The whole iteration as one plan, with the symmetric products of custom_kernels/optim/sm90_symmetric.cu."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._jit.spec import Card, Launch, Plan, Program, layout_checks
from .._plan.builder import Builder
from .._plan.kernel import LINE_BYTES, ceil_div, config_struct
from .._plan.matrix import Matrix
from .._plan.tma import tensor_map
from .._products.dispatch import PRODUCTS
from .._products.kernels.arguments import product_values
from .._products.kernels.engine import LAYOUT_CHECKS, EngineArguments, engine_arguments, operand_maps
from .._products.kernels.estimate import Estimate, Pace, Speed, comes_from_memory
from .._products.kernels.schedule import arrange
from .._products.kernels.tiling import tile_count
from .._products.problem import Product, Structure
from ._newton_schulz import LONGEST_SUM
from ._polynomials import GRAM, GRAM_ALPHA, SCALE, SQUARES, Step, runs

_BLOCK = 1024, 2048
_SIDE = 64  # as in the kernel
_STAGING_BYTES, _BARRIER_BYTES = 2 * _SIDE * LINE_BYTES, 512
# With fewer tiles than this share of the card, the general kernels do better by splitting the long sum.
_LEAST_FILL = 0.75
# The kernel scales its addend with the product. This much of a product vanishes in the rounding.
_LEAST_ALPHA = 2.0**-60


class Tile(NamedTuple):
    side: int
    stages: int
    registers: tuple[int, int]  # of a producer's thread, and of a consumer's
    block_microseconds: float  # for 64 of k, on a full H100
    store_microseconds: float
    cluster_blocks: int = 1
    blocks_per_sm: int = 1

    @property
    def block_rows(self) -> int:
        return self.side // self.cluster_blocks

    def workers(self, card: Card) -> int:
        return max(card.sm_count // self.cluster_blocks, 1) * self.blocks_per_sm

    def microseconds(self, p: Product, card: Card) -> float:
        waves = ceil_div(tile_count(p, self.side, self.side), self.workers(card))
        return waves * (ceil_div(p.k, _SIDE) * self.block_microseconds + self.store_microseconds)


TILES = (
    Tile(256, 4, (56, 224), 0.72, 2.8, cluster_blocks=2),
    Tile(192, 3, (40, 152), 0.85, 2.6),
    Tile(128, 6, (56, 224), 0.46, 2.0),
    Tile(64, 5, (56, 200), 0.42, 1.5, blocks_per_sm=2),
)


class Symmetric(ctypes.Structure):
    _fields_ = (("engine", EngineArguments), *((name, ctypes.c_float) for name in ("addend", "diagonal")))


@functools.lru_cache(maxsize=1024)
def executable(load: Callable[[Plan], Any], card: Card, shape: Sequence[int], steps: Sequence[Step]) -> Any:
    """With the index of the stack that ends up with the result."""
    return load(plan(card, shape, steps)), len([*runs(steps, *shape[1:])]) % 2


def plan(card: Card, shape: Sequence[int], steps: Sequence[Step]) -> Plan:
    """It goes to and fro between the stacks `x` and `spare`, whose sides are multiples of 8."""
    count, rows, cols = shape
    builder, batch, short = Builder(card, ("x", "spare"), ()), (1, 1, count), min(rows, cols)
    strides = (0, 0, rows * cols * (count > 1))
    x, spare = (Matrix(slot, torch.float16, rows, cols, cols, 1, strides, True) for slot in ("x", "spare"))
    squares = [builder.matrix("square", torch.float16, batch, short, short, short) for _ in range(SQUARES)]

    def product(structure: Structure, a: Matrix, b: Matrix, d: Matrix, alpha: float = 1 / SCALE) -> Product:
        return Product(structure, a, b, None, d, batch, scalars=(alpha, 0.0, 0.0, 0.0, 0.0))

    for run in runs(steps, rows, cols):
        wide = x.transposed if rows > cols else x
        gram = product(Structure.SYMMETRIC, wide, wide.transposed, squares[GRAM], GRAM_ALPHA)
        tile = _best_tile(gram, card)
        if gram.k > LONGEST_SUM or tile_count(gram, tile.side, tile.side) < _LEAST_FILL * tile.workers(card):
            PRODUCTS.add(gram, builder)
        else:
            builder.launch(launch(gram, card, tile))
        for target, left, right, alpha, beta, diagonal in run:
            alpha = max(alpha, beta * _LEAST_ALPHA, key=abs)
            p = product(Structure.MIRRORED, squares[left], squares[right].transposed, squares[target], alpha)
            builder.launch(launch(p, card, _best_tile(p, card), beta and beta / alpha, diagonal))
        factor = squares[run[-1].target]
        factors = (x, factor) if rows > cols else (factor, x)
        PRODUCTS.add(_in_blocks(product(Structure.DENSE, *factors, spare)), builder)
        x, spare = spare, x
    return builder.finish()


def _in_blocks(p: Product) -> Product:
    """The same dense product as a larger batch, whose order finishes with each operand while L2 has it.

    The engine takes a band of rows of all matrices before the next band, and so reads `b` once for each.
    """
    rows, cols = (
        block if size % block == 0 else size for size, block in zip((p.m, p.n), _BLOCK, strict=True)
    )
    batch = (p.batch[2], p.n // cols, p.m // rows)

    def cut(x: Matrix, down: bool, across: bool) -> Matrix:
        steps = (
            x.batch_strides[2],
            cols * (across and cols < p.n),
            rows * x.row_stride * (down and rows < p.m),
        )
        return x.block(0, 0, rows if down else x.rows, cols if across else x.cols).with_batch_strides(steps)

    return replace(p, a=cut(p.a, True, False), b=cut(p.b, False, True), d=cut(p.d, True, True), batch=batch)


def _best_tile(p: Product, card: Card) -> Tile:
    return min(TILES, key=lambda tile: tile.microseconds(p, card))


def launch(p: Product, card: Card, tile: Tile, addend: float = 0.0, diagonal: float = 0.0) -> Launch:
    workers = tile.workers(card)
    pace = Pace(tile.side, tile.side, tile.stages, Speed(0, 0, 0, 0), workers, workers, persistent=True)
    schedule = arrange(p, pace, Estimate(0)).schedule
    engine = engine_arguments(p, schedule)
    engine.early_blocks = tile.stages if comes_from_memory(p) else 0
    maps = (*operand_maps(p, tile.block_rows, tile.block_rows), tensor_map(p.d, p.batch, _SIDE))
    program, threads, shared_bytes = _program(tile, p.a.vector_rows, addend != 0)
    blocks = min(workers, schedule.jobs) * tile.cluster_blocks
    arguments, values = Symmetric(engine, addend, diagonal), (None, *product_values(p))
    return Launch(program, blocks, threads, arguments, values, shared_bytes, maps, True, tile.cluster_blocks)


@functools.cache
def _program(tile: Tile, k_major: bool, adds: bool) -> tuple[Program, int, int]:
    """With its threads and its shared memory."""
    consumers = tile.block_rows // _SIDE
    threads, stage_bytes = 128 * (1 + consumers), (tile.block_rows + tile.side) * LINE_BYTES
    shared_bytes = tile.stages * stage_bytes + consumers * _STAGING_BYTES + _BARRIER_BYTES
    config = config_struct(
        **dict.fromkeys(("In", "Out"), torch.float16),
        **dict.fromkeys(("kAKMajor", "kBKMajor"), k_major),
        **dict.fromkeys(("k3xTF32", "kTriangularB", "kSums", "kTrimsA"), False),
        **dict.fromkeys(("kTileM", "kTileN"), tile.side),
        kAdds=adds,
        kCluster=tile.cluster_blocks,
        kConsumers=consumers,
        kStages=tile.stages,
        kMostTrimmedBlocks=0,
        kStagingBytes=_STAGING_BYTES,
        kSharedBytes=shared_bytes,
        kThreads=threads,
        kBlocksPerSM=tile.blocks_per_sm,
        kProducerRegisters=tile.registers[0],
        kConsumerRegisters=tile.registers[1],
    )
    checks = LAYOUT_CHECKS + layout_checks(Symmetric, "trimat::optim::Symmetric")
    text = f'{config}#include "optim/sm90_symmetric.cu"\n{checks}'
    label = f"{tile.side}x{tile.side} {'kk' if k_major else 'mm'}{', with an addend' * adds}"
    return Program("trimat_muon_sm90_symmetric", label, text), threads, shared_bytes
