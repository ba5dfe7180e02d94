"""`sm80`: the mma.sync and cp.async engine of custom_kernels/products/sm80_engine.cu."""

from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program, Value
from ..._plan.kernel import LINE_BYTES, ceil_div, config_struct
from ..problem import Product
from .engine import LAYOUT_CHECKS, Engine, EngineArguments, Operands
from .estimate import Pace, Speed
from .schedule import Arrangement
from .tiling import can_tile


class Tile(NamedTuple):
    """Every tile fits the 99 KB of shared memory of sm_86, sm_89 and sm_120."""

    rows: int
    cols: int
    warp_rows: int
    warp_cols: int
    stages: int
    blocks_per_sm: int  # as far as registers go

    def covers(self, p: Product) -> bool:
        return can_tile(p, self.rows, self.cols)

    def pace(self, card: Card, speed: Speed, straddling: tuple[float, float]) -> Pace:
        fitting = card.shared_bytes // (self.stages * (self.rows + self.cols) * LINE_BYTES)
        workers = card.sm_count * min(fitting, self.blocks_per_sm)
        return Pace(self.rows, self.cols, self.stages, speed, card.sm_count, workers, persistent=False)


_PLAIN_TILES = (
    Tile(128, 128, 64, 64, 3, 2),
    Tile(64, 64, 32, 32, 3, 4),
)
TILES = {
    "16-bit": _PLAIN_TILES,
    "tf32": _PLAIN_TILES,
    "float32": (Tile(64, 64, 32, 32, 3, 2),),
    "float64": (
        Tile(128, 128, 64, 32, 3, 1),
        Tile(64, 128, 32, 64, 4, 2),
        Tile(64, 64, 32, 32, 4, 3),
        Tile(32, 32, 16, 16, 6, 4),
    ),
}


def _launch(
    p: Product,
    card: Card,
    tile: Tile,
    arrangement: Arrangement,
    arguments: EngineArguments,
    values: tuple[Value, ...],
) -> Launch:
    threads = 32 * (tile.rows // tile.warp_rows) * (tile.cols // tile.warp_cols)
    stage_bytes = (tile.rows + tile.cols) * LINE_BYTES
    config = config_struct(
        **Operands.of(p).config(),
        kTileM=tile.rows,
        kTileN=tile.cols,
        kWarpM=tile.warp_rows,
        kWarpN=tile.warp_cols,
        kStages=tile.stages,
        kStageBytes=stage_bytes,
        kThreads=threads,
        kBlocksPerSM=tile.blocks_per_sm,
    )
    # A short k leaves stages unused, and more blocks fit without them.
    stages = min(tile.stages, p.summed * ceil_div(p.k * p.dtype.itemsize, LINE_BYTES))
    return Launch(
        Program(
            "trimat_sm80",
            Operands.of(p).label(tile),
            config + '#include "products/sm80_engine.cu"\n' + LAYOUT_CHECKS,
        ),
        max(arrangement.schedule.jobs, arrangement.workers if p.fills else 1),
        threads,
        arguments,
        values,
        stages * stage_bytes,
        dependent_launch=True,
    )


ENGINE = Engine("sm80", TILES, _launch)
KERNELS = ENGINE.kernels
