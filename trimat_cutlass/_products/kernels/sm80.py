"""`sm80`: the mma.sync and cp.async engine of custom_kernels/products/sm80_engine.cu.

As `sm80_words` it reads unaligned operands where they lie, by copies of 4 or 8 bytes.
"""

import functools
import math

from ..._jit.spec import Card, Launch, Value
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.matrix import VECTOR_BYTES, Matrix
from ..._plan.program import program
from ..problem import Product
from .arguments import EngineArguments
from .engine import Engine, Operands
from .reading import Reading, straddling, word_bytes
from .tiling import Tile

# Every tile fits the 99 KB of shared memory of sm_86, sm_89 and sm_120.
_PLAIN_TILES = (Tile(128, 128, 3, 2, warp=(64, 64)), Tile(64, 64, 3, 4, warp=(32, 32)))
TILES = {
    "16-bit": _PLAIN_TILES,
    "tf32": _PLAIN_TILES,
    "float32": (Tile(64, 64, 3, 2, warp=(32, 32)),),
    "float64": (
        Tile(128, 128, 3, 1, warp=(64, 32)),
        Tile(64, 128, 4, 2, warp=(32, 64)),
        Tile(64, 64, 4, 3, warp=(32, 32)),
        Tile(32, 32, 6, 4, warp=(16, 16)),
    ),
}
_THIN = 32  # rows or columns, beyond which the other engines would load zeros
# Words pass through L1, so the loads in flight need the memory that a third stage would take.
WORD_TILES = {
    "16-bit": (Tile(128, 128, 2, 2, warp=(64, 64)), Tile(64, 64, 2, 4, warp=(32, 32))),
    "tf32": (
        Tile(128, 128, 2, 2, warp=(64, 64)),
        Tile(64, 64, 2, 4, warp=(32, 32)),
        *(Tile(*shape, 2, 3, warp=(32, 32)) for shape in ((128, 32), (32, 128))),
    ),
    "float32": tuple(Tile(*shape, 2, 2, warp=(32, 32)) for shape in ((64, 64), (128, 32), (32, 128))),
    "float64": tuple(Tile(*shape, 2, 3, warp=(32, 32)) for shape in ((64, 64), (128, 32))),
}


def _is_k_major(operand: Matrix) -> bool:
    """For `a`, or `b` transposed."""
    by_rows, by_columns = word_bytes(operand), word_bytes(operand.transposed)
    return bool(by_rows and (not by_columns or operand.cols >= operand.rows))


def _narrowness(p: Product) -> tuple[float, float]:
    """How many more copies than of whole vectors a step of a, and of b, takes."""

    def of(operand: Matrix) -> float:
        width = word_bytes(operand if _is_k_major(operand) else operand.transposed)
        return (VECTOR_BYTES / (width or VECTOR_BYTES) - 1) / 3

    return of(p.a), of(p.b.transposed)


def _words_limit(p: Product, card: Card) -> str | None:
    if any(_narrowness(p)) or min(p.m, p.n) <= _THIN:
        return None
    return f"it is for operands that are aligned to only 4 or 8 bytes, or at most {_THIN} wide"


def _launch(
    p: Product,
    tile: Tile,
    workers: int,
    arguments: EngineArguments,
    values: tuple[Value, ...],
    by_words: bool = False,
) -> Launch:
    operands, threads = Operands.of(p), 32 * tile.rows * tile.cols // math.prod(tile.warp_shape)
    if by_words:
        operands = operands._replace(a_k_major=_is_k_major(p.a), b_k_major=_is_k_major(p.b.transposed))
    stage_bytes = (tile.rows + tile.cols) * LINE_BYTES
    compiled = program(
        "sm80",
        "products/sm80_engine.cu",
        operands.label(tile.rows, tile.cols) + ", by words" * by_words,
        EngineArguments,
        **operands.config(),
        kByWords=by_words,
        kTileM=tile.rows,
        kTileN=tile.cols,
        kWarpM=tile.warp_shape[0],
        kWarpN=tile.warp_shape[1],
        kStages=tile.stages,
        kStageBytes=stage_bytes,
        kThreads=threads,
        kBlocksPerSM=tile.blocks_per_sm,
    )
    # A short k leaves stages unused, and more blocks fit without them.
    stages = min(tile.stages, p.summed * ceil_div(p.k * p.dtype.itemsize, LINE_BYTES))
    blocks = max(arguments.schedule.jobs, workers if p.fills else 1)
    shared_bytes = max(stages * stage_bytes, by_words * (stage_bytes + 1024))  # see TurnedSlab
    return Launch(compiled, blocks, threads, arguments, values, shared_bytes, dependent_launch=True)


_BY_WORDS = Engine(
    "sm80_words",
    WORD_TILES,
    functools.partial(_launch, by_words=True),
    _narrowness,
    _words_limit,
    lambda p: Reading(by_words=True),
)
KERNELS = (*Engine("sm80", TILES, _launch, straddling).kernels(), *_BY_WORDS.kernels())
