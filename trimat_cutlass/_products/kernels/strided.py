"""`sm80_strided`: the engine of custom_kernels/products/sm80_strided.cu, which copies no operand."""

from ..._jit.spec import Launch, Value
from ..problem import Product
from .arguments import EngineArguments, product_program
from .engine import Engine
from .reading import scattering
from .tiling import Tile

# A stage is a step of k that is held in registers, or on its way.
_TILES = (Tile(64, 64, 2, 2), Tile(32, 32, 4, 3), Tile(16, 16, 8, 3))
TILES = dict.fromkeys(("16-bit", "tf32", "float32", "float64"), _TILES)


def _launch(
    p: Product, tile: Tile, workers: int, arguments: EngineArguments, values: tuple[Value, ...]
) -> Launch:
    config = {
        "k3xTF32": p.precision == "float32",
        "kTriangularB": p.triangular_b,
        "kSums": p.sums,
        "kSide": tile.rows,
        # The mask of b needs registers, most of all in the smallest tile.
        "kBlocksPerSM": tile.blocks_per_sm - p.triangular_b * (1 + (tile.rows == 16)),
    }
    details = f", {tile.rows}x{tile.cols}" + ", summed" * p.sums
    compiled = product_program("sm80_strided", p, EngineArguments, details, config)
    blocks = max(arguments.schedule.jobs, workers if p.fills else 1)
    return Launch(compiled, blocks, 256, arguments, values, dependent_launch=True)


KERNELS = Engine("sm80_strided", TILES, _launch, scattering, reading=lambda p: None).kernels()
