"""`sm90_symmetric`: symmetric 16-bit results, by custom_kernels/products/sm90_symmetric.cu."""

from typing import cast

from ..._jit.spec import Card, Launch, Value
from ..._plan.kernel import HALF_TYPES, LONGEST_RUN, dtype_traits
from ..._plan.structs import cuda_struct
from ..._plan.tma import tensor_map
from ..problem import SHIFT, Product, Structure, structure_traits
from . import sm90
from .arguments import EngineArguments
from .engine import Engine, Operands, operand_maps
from .reading import straddling
from .tiling import Tile, saved_jobs

_SIDE = 64  # as in the kernel
TILES = {
    "16-bit": (
        Tile(256, 256, 4, cluster_blocks=2),
        Tile(192, 192, 3),
        Tile(128, 128, 5, store_slots=4, packs_diagonal=True),
        Tile(64, 64, 12, packs_diagonal=True, is_lone=True),
        Tile(64, 64, 5, 2),
    )
}
SymmetricArguments = cuda_struct("products/sm90_symmetric.cu", "sm90::SymmetricArguments", EngineArguments)


def _limit(p: Product, card: Card) -> str | None:
    a, b = p.a, p.b.transposed
    if not (a.has_vector_lines and b.has_vector_lines and a.vector_rows == b.vector_rows):
        return "a and b.mT must be aligned, and have one layout"
    if p.d.dtype != p.dtype or not p.d.vector_rows or p.n % 8:
        return "the result must have the operands' dtype, and rows of whole aligned vectors"
    if p.c is not None and not (p.c == a and a.vector_rows):
        return "it adds no c but its own first operand, as a step of a plan"
    return f"sums of over {LONGEST_RUN} terms would drift" if p.k > LONGEST_RUN else sm90.limit(p, card)


def _launch(
    p: Product, tile: Tile, workers: int, arguments: EngineArguments, values: tuple[Value, ...]
) -> Launch:
    adds = p.c is not None
    tile = tile._replace(packs_diagonal=saved_jobs(p, tile) is not None)
    details = ", with an addend" * adds + ", packed" * tile.packs_diagonal
    compiled, threads, shared_bytes = sm90.pipeline(
        "symmetric", Operands.of(p), tile, details, SymmetricArguments, kAdds=adds
    )
    arguments.early_blocks = tile.stages if sm90.comes_from_memory(p) else 0
    alpha, _, beta, *_ = cast(tuple[float, ...], p.scalars)  # constants, where it adds
    own = SymmetricArguments(arguments, beta / alpha if adds else 0.0, p.shift)
    maps = (*operand_maps(p, tile.block_rows, tile.block_rows), tensor_map(p.d, p.batch, _SIDE))
    blocks = min(workers, arguments.schedule.jobs) * tile.cluster_blocks
    return Launch(compiled, blocks, threads, own, values, shared_bytes, maps, True, tile.cluster_blocks)


_TRAITS = (
    dtype_traits(*HALF_TYPES)
    | structure_traits(Structure.SYMMETRIC, Structure.MIRRORED, with_c=True)
    | {SHIFT}
)
KERNELS = Engine(
    "sm90_symmetric", TILES, _launch, straddling, _limit, traits=_TRAITS, persistent=True, splits_k=False
).kernels()
