"""`few_rows`: up to eight rows against a row-major matrix, by custom_kernels/products/few_rows.cu."""

from ..._jit.spec import Card, Launch
from ..._plan.builder import Builder
from ..._plan.kernel import HALF_TYPES, MAX_BLOCKS, ceil_div, dtype_traits
from ..cost_model import Features
from ..problem import Product, Structure, structure_traits
from . import split_k
from .arguments import product_program, product_values
from .modeled import single_kernel
from .split_k import SplitArguments

ROWS, _COLS, _VECTOR = 8, 64, 8
_SHARING_WARPS, _LONE_WARPS = 6, 16  # of a block that shares its SM, and of one that does not
_TURN = 32  # of k, which a warp reads at once
_K_OF_ONE_BLOCK, _K_OF_A_SPLIT = 1536, 192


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


def _layout(p: Product, card: Card) -> tuple[int, int, int]:
    """The splits of k, and the warps that a block may have and has."""
    # Split where the blocks would leave much of the card idle for longer than a second launch takes.
    splits = max(min(card.sm_count // _blocks(p), p.k // _K_OF_A_SPLIT), 1) if p.k > _K_OF_ONE_BLOCK else 1
    most = _LONE_WARPS if _blocks(p) * splits <= card.sm_count else _SHARING_WARPS
    return splits, most, min(max(ceil_div(p.k, _TURN * splits), p.m // 2, 1), most)


def _plan(p: Product, builder: Builder) -> None:
    p = _lying(p)
    splits, most, warps = _layout(p, builder.card)

    def launch_of(p: Product, split: SplitArguments) -> Launch:
        compiled = product_program(
            "few_rows", p, SplitArguments, f", up to {most} warps", {"kMostWarps": most}
        )
        return Launch(compiled, _blocks(p), 32 * warps, split, product_values(p), dependent_launch=True)

    split_k.launch(p, builder, *split_k.cut(p, splits, _TURN), launch_of)


def _features(p: Product, card: Card) -> tuple[Features, ...]:
    splits, _, warps = _layout(lying := _lying(p), card)
    splits, length = split_k.cut(p, splits, _TURN)
    blocks, turns = ceil_div(_blocks(p) * splits, card.sm_count), ceil_div(length, _TURN * warps)
    main = Features(
        "few_rows", p.traffic, turns, blocks * lying.m, blocks * turns * warps, lying.a.col_stride > 1
    )
    return main, *split_k.features(p, card, splits)


_TRAITS = dtype_traits(*HALF_TYPES) | structure_traits(Structure.DENSE, with_c=True)
KERNELS = (single_kernel("few_rows", _TRAITS, _plan, _limit, _features),)
