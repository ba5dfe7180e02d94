"""The heuristic that picks a product's kernel: a pure function of the problem and the card."""

from collections.abc import Collection, Iterator

import torch

from .._jit.spec import Card
from .._plan.family import Family
from .kernels import (
    as_real,
    cutlass,
    direct,
    dots,
    few_rows,
    folded,
    fp16x3,
    outer,
    panels,
    plain,
    scores,
    short_k,
    simt,
    skinny,
    sm80,
    sm80_dots,
    sm90,
    small,
    strided,
    symmetric,
    trimat_steps,
    vector,
)
from .kernels.tiling import is_long_sum
from .pieces import split
from .problem import Product
from .profiles import profile_of

_MODULES = (
    sm90,
    fp16x3,
    scores,
    short_k,
    symmetric,
    sm80,
    small,
    skinny,
    strided,
    vector,
    few_rows,
    dots,
    sm80_dots,
    direct,
    outer,
    simt,
)
KERNELS = {
    x.name: x
    for module in (*_MODULES, panels, cutlass, as_real, folded, trimat_steps, plain)
    for x in module.KERNELS
}

# The quickest to score come first, so that the engines can skip the tiles that cannot win.
MODELED = {
    "direct": "a short sum needs no tiles",
    "outer": "a large result of a few terms is bound by its stores",
    "few_rows": "a few rows are bound by reading the other operand once",
    "dots": "a small result would leave most of a tile empty",
    "vector": "a few columns are bound by reading the matrix once",
    "sm80_dots": "a small or thin result of a long sum is bound by reading the operands once",
    "sm80_small": "small or thin matrices are not worth a pipeline",
    "sm80_skinny": "a tall and skinny matrix times a small one is bound by moving its rows",
    "sm90_scores": "a large result of a short sum is bound by its stores",
    "sm90_short_k": "a large result of a very short sum needs its stores to overlap its products",
    "sm90": "TMA feeds Hopper's tensor cores with the least work on the side",
    "sm90_fp16x3": "three FP16 products take half the time of three TF32 products",
    "sm90_symmetric": "it multiplies only up to the diagonal of a symmetric result",
    "sm80": "mma.sync and cp.async reach the tensor cores of every card since Ampere",
    "simt": "this card's CUDA cores beat 3xTF32",
    "sm80_strided": "it needs no copy of the operands, and has the smallest tiles",
    "sm80_words": "it reads unaligned or thin operands where they lie, and nothing beyond them",
    "cutlass_sm90": "CUTLASS's plan reaches Hopper's float64 tensor cores",
    "cutlass_sm80": "CUTLASS's plan reaches the tensor cores",
    "as_real": "the real kernels are the faster, even with a copy of the operands",
    "folded": "a batch of narrow matrices fills the tiles only side by side",
}
_CUTLASS = ("cutlass_sm90", "cutlass_sm80")
_BY_PROFILE = ", by this card's profile from `trimat tune`"

_LONG_K, _FEW_RUNS_K, _VERY_LONG_K = 256, 1024, 2**14
_FEW_COLUMNS = 4
_SMALL_RESULT, _SMALL_OPERAND = 32 * 32, 2**20  # elements
_PANELS_SIDE, _PANELS_MULTIPLICATIONS = 2048, 2**36  # below these, their copies and launches cost too much
_WORTH_COMPILING_BYTES = 2**34  # multiplications times the element's bytes: about 100 µs on an H100


def _heuristic(p: Product, card: Card) -> Iterator[tuple[str, str]]:
    is_large = min(p.m, p.n, p.k) >= _PANELS_SIDE and _multiplications(p) >= _PANELS_MULTIPLICATIONS
    if card.rates.slow_mma_sync and p.dtype.itemsize == 2 and is_large:  # never timed, so it is not scored
        yield "panels", "this card's peak needs tcgen05, so PyTorch multiplies panels of rows"
    how = "; it has the least estimated time" + _BY_PROFILE * (p.precision in profile_of(card).tuned)
    yield from ((name, reason + how) for name, reason in MODELED.items())
    yield "tiled", "no faster kernel can serve this call"


def _multiplications(p: Product) -> int:
    return p.batch_count * p.m * p.n * p.k


def _less_accurate(p: Product, card: Card) -> Collection[str]:
    """Than PyTorch, which adds up a long float32 sum with a small result as a tree."""
    if p.dtype not in (torch.float32, torch.complex64) or p.tf32 or p.summed * p.k < _LONG_K:
        return ()
    width, is_plain = vector.width(p), not (p.sums or p.triangular_b)
    if is_plain and (width == 1 or (width <= _FEW_COLUMNS and p.batch_count * p.m * p.k <= _SMALL_OPERAND)):
        return MODELED.keys() - {"dots", "vector"}
    if is_plain and p.m * p.n <= _SMALL_RESULT and p.k < _VERY_LONG_K:
        # CUTLASS's complex plans add up short runs, one after the other.
        plans = _CUTLASS * (p.dtype.is_complex and p.k <= _FEW_RUNS_K)
        return MODELED.keys() - {"dots", "vector", "sm80_dots", "sm80_strided", *plans}
    return ("sm80_small",)  # it adds up all of k in one run


def _drifting(p: Product, card: Card) -> Collection[str]:
    """CUTLASS's real plans let the tensor cores, which truncate, add up all of k."""
    if p.dtype == torch.float64 and is_long_sum(p):
        return *_CUTLASS, "sm80_small", "sm80_dots", "sm80_strided"  # these too have one level in float64
    return _CUTLASS if not p.dtype.is_complex and (p.precision == "float32" or is_long_sum(p)) else ()


def _not_worth_compiling(p: Product, card: Card) -> Collection[str]:
    """Each layout of a CUTLASS plan takes seconds. Complex products have nothing else as fast."""
    is_short = _multiplications(p) * p.dtype.itemsize < _WORTH_COMPILING_BYTES
    return _CUTLASS if is_short and not (p.dtype.is_complex and p.k) else ()


def _slow_rank_k(p: Product, card: Card) -> Collection[str]:
    """The model has no timings of CUTLASS's float64 rank-k plans. They are a third slower than `sm90`."""
    return _CUTLASS if p.triangular_result and not p.dtype.is_complex else ()


def _one_column(p: Product, card: Card) -> Collection[str]:
    """Tiles gain nothing on a complex matrix times a vector, and the model underrates their time there."""
    is_plain = p.dtype.is_complex and not (p.sums or p.triangular_b)
    return (
        MODELED.keys() - {"direct", "outer", "dots", "sm80_dots", "vector"}
        if is_plain and vector.width(p) == 1
        else ()
    )


def _few_whole_tiles(p: Product, card: Card) -> Collection[str]:
    """There `sm90_short_k` loses about as often as it wins, and the model cannot tell when."""
    return () if short_k.has_many_whole_tiles(p, card) else ("sm90_short_k",)


def _for_other_cards(p: Product, card: Card) -> Collection[str]:
    """`simt` was never timed on its cards, so published rates give it priority there."""
    if card.rates.slow_tf32 and p.precision == "float32" and not p.sums:
        return "sm90", "sm90_fp16x3", "sm90_scores", "sm90_short_k", "sm80", "sm80_words"
    if card.capability != 90 or p.dtype == torch.complex64:
        return ("simt",)
    return "simt", "cutlass_sm80", *["sm80"] * (p.dtype.itemsize < 8)  # Hopper's own are ahead


_FILTERS = (
    _less_accurate,
    _drifting,
    _not_worth_compiling,
    _slow_rank_k,
    _one_column,
    _few_whole_tiles,
    _for_other_cards,
)
PRODUCTS = Family(KERNELS, _heuristic, _FILTERS, split)
