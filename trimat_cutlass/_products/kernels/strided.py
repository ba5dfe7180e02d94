"""`sm80_strided`: the engine of custom_kernels/products/sm80_strided.cu, which copies no operand."""

from typing import NamedTuple

from ..._jit.spec import Card, Launch, Program, Value
from ..._plan.kernel import config_struct, dtype_name
from ..problem import Product
from .engine import LAYOUT_CHECKS, Engine, EngineArguments, extras, precision
from .estimate import Pace, Speed
from .schedule import Arrangement

_CHUNK_LINES = 64


class Tile(NamedTuple):
    rows: int
    cols: int
    blocks_per_sm: int  # as far as registers go

    @property
    def stages(self) -> int:
        """The blocks of k that are held or on their way."""
        return 2 * _CHUNK_LINES // self.rows

    def covers(self, p: Product) -> bool:
        return True

    def pace(self, card: Card, speed: Speed, straddling: tuple[float, float]) -> Pace:
        workers = card.sm_count * self.blocks_per_sm
        return Pace(self.rows, self.cols, self.stages, speed, card.sm_count, workers, persistent=False)


_TILES: tuple[Tile, ...] = (
    Tile(64, 64, 2),
    Tile(32, 32, 3),
    Tile(16, 16, 3),
)
TILES = dict.fromkeys(("16-bit", "tf32", "float32", "float64"), _TILES)


def _launch(
    p: Product,
    card: Card,
    tile: Tile,
    arrangement: Arrangement,
    arguments: EngineArguments,
    values: tuple[Value, ...],
) -> Launch:
    config = config_struct(
        In=p.dtype,
        Out=p.d.dtype,
        k3xTF32=precision(p) == "float32",
        kTriangularB=p.triangular_b,
        kSums=p.sums,
        kSide=tile.rows,
        # The mask of b needs registers, most of all in the smallest tile.
        kBlocksPerSM=tile.blocks_per_sm - p.triangular_b * (1 + (tile.rows == 16)),
    )
    label = f"{tile.rows}x{tile.cols} {'tf32' if p.tf32 else dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}"
    text = config + '#include "products/sm80_strided.cu"\n' + LAYOUT_CHECKS
    return Launch(
        Program("trimat_sm80_strided", label + extras(p.triangular_b, p.sums), text),
        max(arrangement.schedule.jobs, arrangement.workers if p.fills else 1),
        256,
        arguments,
        values,
        dependent_launch=True,
    )


ENGINE = Engine("sm80_strided", TILES, _launch, reading=lambda p: None)
KERNELS = ENGINE.kernels
