"""`few_rows`: up to eight rows against a row-major matrix, by custom_kernels/products/few_rows.cu."""

from ..._jit.spec import Card, Launch, Program
from ..._plan.builder import Builder
from ..._plan.kernel import (
    HALF_TYPES,
    MAX_BLOCKS,
    Kernel,
    ceil_div,
    config_struct,
    dtype_features,
    dtype_name,
)
from ..problem import Product, Structure, structure_features
from .arguments import product_values
from .parts import PARTED_CHECKS, PartedArguments, launch_in_parts

ROWS, _COLS, _VECTOR = 8, 64, 8
_SHARING_WARPS, _LONE_WARPS = 6, 16  # of a block that shares its SM, and of one that does not
_TURN = 32  # of k, which a warp reads at once
_LEAST_K, _K_OF_ONE_BLOCK, _K_OF_A_PART = 40, 1536, 192


def _lying(p: Product) -> Product:
    return p.transposed if p.n < p.m else p


def _blocks(p: Product) -> int:
    return p.batch_count * ceil_div(max(p.m, p.n), _COLS)


def _limit(p: Product, card: Card) -> str | None:
    if min(p.m, p.n) > ROWS:
        return f"it is for results of at most {ROWS} rows or columns"
    p = _lying(p)
    if p.n % _VECTOR or not p.b.vector_rows:
        return "the larger operand must be made of aligned 16-byte vectors that run along the result"
    if max(p.n, p.k) > MAX_BLOCKS - 2**20 or _blocks(p) > MAX_BLOCKS:
        return "it counts terms and blocks in 32 bits"
    return None


def _parts(p: Product, card: Card) -> int:
    """Of k, where the blocks would leave much of the card idle for longer than a second launch takes."""
    if p.k <= _K_OF_ONE_BLOCK:
        return 1
    return max(min(card.sm_count // _blocks(p), p.k // _K_OF_A_PART), 1)


def beats_tiles(p: Product, card: Card) -> bool:
    """Timed on an H100."""
    return p.k >= _LEAST_K and max(p.m, p.n) >= _COLS and KERNELS[0].refusal(p, card) is None


def _plan(p: Product, builder: Builder) -> None:
    p, card = _lying(p), builder.card
    parts = _parts(p, card)
    most = _LONE_WARPS if _blocks(p) * parts <= card.sm_count else _SHARING_WARPS
    warps = min(max(ceil_div(p.k, _TURN * parts), p.m // 2, 1), most)

    def launch_of(p: Product, parted: PartedArguments) -> Launch:
        config = config_struct(In=p.dtype, Out=p.d.dtype, kMostWarps=most)
        label = f"{dtype_name(p.dtype)} to {dtype_name(p.d.dtype)}, up to {most} warps"
        return Launch(
            Program("trimat_few_rows", label, config + '#include "products/few_rows.cu"\n' + PARTED_CHECKS),
            _blocks(p),
            32 * warps,
            parted,
            product_values(p),
            dependent_launch=True,
        )

    launch_in_parts(p, builder, parts, _TURN, launch_of)


_FEATURES = dtype_features(*HALF_TYPES) | structure_features(Structure.DENSE, with_c=True)
KERNELS = (Kernel[Product]("few_rows", _FEATURES, _plan, _limit),)
