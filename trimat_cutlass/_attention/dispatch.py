"""The heuristic that picks a kernel for softmax and attention, from the problem and the card alone."""

from collections.abc import Iterator

import torch

from .._jit.spec import Card
from .._plan.family import Family
from .._plan.kernel import HALF_TYPES, ceil_div
from .kernels import backward, backward_blocks, decode, operands, plain, products, softmax, tensor_cores
from .problem import Attention, Backward, Kind

KERNELS = {
    kernel.name: kernel
    for kernel in (*tensor_cores.KERNELS, decode.KERNEL, products.KERNEL, softmax.KERNEL, *plain.KERNELS)
}
BACKWARD_KERNELS = {kernel.name: kernel for kernel in (*backward.KERNELS, backward_blocks.KERNEL)}

_MOST_SPLIT_QUERIES = 128
_SHORT_KEYS = 64
_TINY_HEAD, _WIDE_HEAD = 8, 256
_SMALL_AREAS = {2: 512, 4: 1024, 8: 1024}  # of a head's keys, by the bytes of an element
_PADDING = "most of a fused kernel's tiles would be padding"
# One block of a fused kernel would add up a query's gradient alone.
_FEW_QUERIES, _MOST_KEYS_OF_FEW_QUERIES = 256, 2**18


def _heuristic(p: Attention, card: Card) -> Iterator[tuple[str, str]]:
    if p.kind is Kind.SOFTMAX:
        yield "softmax", "it reads only the visible scores"
    if reason := _for_products(p, card):
        yield "products", reason
    if _is_decoding(p, card):
        yield "decode", "few queries fill the card only by split-KV"
    for name, instruction in (("sm90", "wgmma"), ("sm80", "mma.sync"))[_is_short(p) :]:
        if p.dtype == torch.float32:
            yield (
                name,
                f"float32 runs on this card's tensor cores, by {instruction}, as sums of bfloat16 pieces",
            )
        else:
            yield name, f"16-bit operands run on this card's tensor cores, by {instruction}"
    for name in ("products", "tiled"):
        yield name, f"sm80 cannot serve this call: {KERNELS['sm80'].refusal(p, card)}"


def _for_products(p: Attention, card: Card) -> str | None:
    """Why storing the scores beats a fused kernel, if it does. Timed on an H200."""
    if p.kind is Kind.ATTENTION:
        tiny = _TINY_HEAD * (1 + (p.dtype == torch.float64 and _has_many_heads(p, card)))
        is_tiny = p.one_position and p.has_kv_cache and max(p.head_size, p.value_size) <= tiny
        return _PADDING if is_tiny or _is_mostly_padding(p, card) else None
    is_half = p.dtype in HALF_TYPES
    most_keys = _SHORT_KEYS * (4 if not is_half else 2 if p.head_size > operands.PANEL else 1)
    if p.keys <= most_keys or (p.queries <= decode.QUERY_TILE and p.has_kv_cache):
        return _PADDING
    tiles = p.batch_count * ceil_div(p.queries, tensor_cores.SM90_QUERY_TILE)
    if tiles * (1 + is_half) <= card.sm_count:
        return "a fused kernel would have too few tiles of queries to fill the card"
    return None


def _has_many_heads(p: Attention, card: Card) -> bool:
    return p.batch_count >= 2 * card.sm_count


def _is_mostly_padding(p: Attention, card: Card) -> bool:
    area = p.keys * min(p.head_size, operands.PANEL)
    return _is_short(p) and _has_many_heads(p, card) and area <= _SMALL_AREAS[p.dtype.itemsize]


def _is_short(p: Attention) -> bool:
    """Hopper's kernels would take one at a time on each SM, in tiles that are mostly padding."""
    return p.keys <= p.queries <= tensor_cores.SM80_QUERY_TILE and not p.has_kv_cache


def _is_decoding(p: Attention, card: Card) -> bool:
    """It must not depend on the length of a KV cache, since all lengths share a plan."""
    most_queries = _MOST_SPLIT_QUERIES if p.dtype in HALF_TYPES else 0
    leaves_card_idle = p.queries <= most_queries and decode.job_count(p) <= card.sm_count
    if p.dtype in HALF_TYPES and max(p.head_size, p.value_size) > _WIDE_HEAD and not p.has_kv_cache:
        return decode.job_count(p) <= card.sm_count  # `sm80` would have a quarter as many blocks
    is_first_token = p.one_position and not _has_many_heads(p, card)
    return (p.has_kv_cache or is_first_token) and (p.queries <= decode.QUERY_TILE or leaves_card_idle)


def _backward_heuristic(g: Backward, card: Card) -> Iterator[tuple[str, str]]:
    p, blocks = g.forward, backward_blocks.KERNEL.name
    if p.queries <= _FEW_QUERIES and p.seen_keys > _MOST_KEYS_OF_FEW_QUERIES:
        yield blocks, "its products split the long sums of so few queries"
    if _is_mostly_padding(p, card):
        yield blocks, _PADDING
    for kernel in backward.KERNELS[_is_short(p) :]:
        yield kernel.name, "it is fused, and runs on this card's tensor cores"
    yield blocks, f"no fused kernel can serve this call: {kernel.refusal(g, card)}"


ATTENTION = Family(KERNELS, _heuristic)
BACKWARD = Family(BACKWARD_KERNELS, _backward_heuristic)
