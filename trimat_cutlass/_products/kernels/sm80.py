"""`sm80`: the mma.sync and cp.async engine of custom_kernels/products/sm80_engine.cu."""

import math

from ..._jit.spec import Launch, Value
from ..._plan.kernel import LINE_BYTES, ceil_div
from ..._plan.program import program
from ..problem import Product
from .arguments import EngineArguments
from .engine import Engine, Operands
from .reading import straddling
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


def _launch(
    p: Product, tile: Tile, workers: int, arguments: EngineArguments, values: tuple[Value, ...]
) -> Launch:
    operands, threads = Operands.of(p), 32 * tile.rows * tile.cols // math.prod(tile.warp_shape)
    stage_bytes = (tile.rows + tile.cols) * LINE_BYTES
    compiled = program(
        "sm80",
        "products/sm80_engine.cu",
        operands.label(tile.rows, tile.cols),
        EngineArguments,
        **operands.config(),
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
    return Launch(compiled, blocks, threads, arguments, values, stages * stage_bytes, dependent_launch=True)


KERNELS = Engine("sm80", TILES, _launch, straddling).kernels()
