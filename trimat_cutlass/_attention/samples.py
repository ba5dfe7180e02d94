"""Sample calls of softmax and attention, with their exact results and their peers in PyTorch."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .._plan.kernel import LONGEST_RUN
from .._products import samples as products
from .._torch.sample import (
    ROLES,
    Contender,
    Flag,
    Maker,
    Peers,
    Recipe,
    Reference,
    Sample,
    Sizes,
    Slices,
    Variant,
    with_backward,
)
from .backward import _causal_attention_gradients
from .ops import _causal_attention_saving, causal_attention, causal_probs, causal_softmax
from .problem import LONG_KV_CACHE

_GROUP = 4
_WINDOWS = 8  # in a sequence
_DOCUMENTS = (3000, 100, 1500, 700, 2500, 392)  # their shares of a sequence


def _masking(
    make: Maker, scores: Reference, device: torch.device
) -> tuple[dict[str, Any], Callable[[], Tensor | None], Reference]:
    """The call's keywords, the mask that PyTorch needs for them, and the exact softmax of these scores."""
    batch, _, queries, keys = scores.shape
    key_mask = torch.ones(batch, keys, dtype=torch.bool, device=device) if make.has("key_mask") else None
    if key_mask is not None:
        key_mask[:, 1::3] = False  # Every query still sees the first key.

    keywords: dict[str, Any] = {} if key_mask is None else {"key_mask": key_mask}
    if make.has("window"):
        keywords["window"] = math.ceil(keys / _WINDOWS)
    if make.has("documents"):
        ends = torch.tensor([*itertools.accumulate(_DOCUMENTS)], device=device) * keys // sum(_DOCUMENTS)
        keywords["segment_ids"] = (torch.arange(keys, device=device)[:, None] >= ends).sum(-1)

    @cache
    def hidden() -> Tensor | None:
        if not keywords:
            return products.later_keys(queries, keys, device)
        positions = torch.arange(keys, device=device)
        every = torch.arange(batch, device=device)[:, None, None, None]
        return ~_sees(keywords, every, positions[keys - queries :, None], positions)

    def slices() -> Slices:
        for rows, value, _ in scores.slices():
            mask = hidden() if keywords else None
            seen = value if mask is None else value.masked_fill(mask[..., rows, :], -math.inf)
            yield rows, seen.softmax(-1), value.new_zeros(())

    return keywords, hidden, Reference(scores.shape, slices)


def _sees(keywords: dict[str, Any], batch: Tensor, position: Tensor, key: Tensor) -> Tensor:
    sees = key <= position
    if "key_mask" in keywords:
        sees = sees & keywords["key_mask"][batch, key]
    if "window" in keywords:
        sees = sees & (key > position - keywords["window"])
    if "segment_ids" in keywords:
        sees = sees & (keywords["segment_ids"][position] == keywords["segment_ids"][key])
    return sees


def _softmax(make: Maker, batch: int, length: int, heads: int) -> Sample:
    queries = 1 if make.has("one_query") else length
    scores = make("a", batch, heads, queries, length)

    def slices() -> Slices:
        for rows in products.row_slices(scores.shape, length):
            yield rows, scores[..., rows, :].double(), scores.new_zeros(())

    def eager() -> Tensor:
        return (scores if (mask := hidden()) is None else scores.masked_fill(mask, -math.inf)).softmax(-1)

    causal = products.exact_triangle(Reference(scores.shape, slices), -math.inf)
    keywords, hidden, exact = _masking(make, causal, scores.device)
    counts = 0, batch * heads * (products.visible_scores(queries, length) + queries * length)
    return Sample(make, causal_softmax, (scores,), keywords, (exact,), counts, Contender(eager, (exact,)))


def _masked_probs(q: Tensor, k: Tensor, hidden: Tensor | None) -> Tensor:
    return products.masked_scores(q, k, hidden).softmax(-1)


def _probs(make: Maker, *sizes: int) -> Sample:
    q, k = products.queries_and_keys(make, *sizes)
    scores = products.scores_sample(make, q, k)
    keywords, hidden, exact = _masking(make, scores.references[0], q.device)

    def compiled() -> Peers:
        function = torch.compile(_masked_probs, dynamic=False, fullgraph=True)
        return {"torch.compile": Contender(lambda: function(q, k, hidden()), (exact,))}

    eager = Contender(lambda: _masked_probs(q, k, hidden()), (exact,))
    return Sample(
        make, causal_probs, (q, k), keywords, (exact,), scores.counts, eager, {"torch.compile": compiled}
    )


class _Attention:
    """The operands of a sample, and what its forward and backward forms share."""

    def __init__(self, make: Maker, batch: int, length: int, heads: int, size: int) -> None:
        self.group = math.gcd(heads, _GROUP) if make.has("grouped") else 1
        queries, per_key = 1 if make.has("one_query") else length, (batch, heads // self.group, length, size)
        q, k = make("a", batch, heads, queries, size), make("b", *per_key)
        self.args = q, k, make("b", *per_key)
        self.scale, shape = size**-0.5, (batch, heads, queries, length)

        def scores() -> Slices:
            keys = k.double().mT
            for rows in products.row_slices(shape, length):
                yield rows, self.times(q[..., rows, :].double() * self.scale, keys), q.new_zeros(())

        causal = products.exact_triangle(Reference(shape, scores), -math.inf)
        self.keywords, hidden, self.probs = _masking(make, causal, q.device)
        is_strided_row = any(x.shape[-2] == 1 and x.stride(-2) == 1 for x in self.args)
        self.is_unaligned = is_strided_row or bool({"a", "b"} & set(make.variant.unaligned))
        self.is_causal = not (make.has("one_query") or self.keywords)
        self.attn_mask = cache(lambda: ~mask if self.keywords and (mask := hidden()) is not None else None)
        self.result = Reference(q.shape, self._result_slices)
        visible = products.visible_scores(queries, length)
        if make.has("documents"):
            visible = sum(products.visible_scores(*[x * length // sum(_DOCUMENTS)] * 2) for x in _DOCUMENTS)
        elif window := self.keywords.get("window"):
            visible -= products.visible_scores(*[length - window] * 2)
        self.counts = 2 * batch * heads * visible * size, 2 * (q.numel() + k.numel())

    def by_key_head(self, x: Tensor) -> Tensor:
        """With the rows of a group's heads one below the other."""
        return x.reshape(len(x), x.shape[1] // self.group, -1, x.shape[-1])

    def times(self, per_query: Tensor, per_key_head: Tensor) -> Tensor:
        return (self.by_key_head(per_query) @ per_key_head).view(*per_query.shape[:-1], -1)

    def _result_slices(self) -> Slices:
        values = self.args[2].double()
        squares = values.square()
        for rows, weights, _ in self.probs.slices():
            yield rows, self.times(weights, values), self.times(weights.square(), squares).sqrt_()

    def exact_gradients(self, gradient: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The values and the spreads of those of q, k and v."""
        q, k, v, grad = (x.double() for x in (*self.args, gradient))
        of_q, of_k, of_v = (x.new_zeros(2, *x.shape) for x in (q, k, v))
        for rows, probs, _ in self.probs.slices():
            terms = grad[..., rows, :] * self.times(probs, v)
            slopes = (self.times(grad[..., rows, :], v.mT) - terms.sum(-1, keepdim=True)).mul_(probs)
            # Rounding the result, and the weights in it, moves the mean that the slopes are measured from.
            moved = terms.square().addcmul_(
                grad[..., rows, :].square(), self.times(probs.square(), v.square())
            )
            slope_squares = slopes.square().addcmul_(probs.square(), moved.sum(-1, keepdim=True))
            for power, weights in enumerate((slopes, slope_squares), 1):
                of_q[power - 1, ..., rows, :] = self.times(weights, (self.scale * k) ** power)
                of_k[power - 1] += (
                    self.by_key_head(weights).mT @ self.by_key_head(self.scale * q[..., rows, :]) ** power
                )
                of_v[power - 1] += (
                    self.by_key_head(probs**power).mT @ self.by_key_head(grad[..., rows, :]) ** power
                )
        return [(value, squares.sqrt_()) for value, squares in (of_q, of_k, of_v)]

    def sdpa(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.is_unaligned:  # on which its fused kernels fail
            q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
        return scaled_dot_product_attention(
            q, k, v, self.attn_mask(), is_causal=self.is_causal, enable_gqa=self.group > 1
        )

    def flex(self) -> Callable[..., Any]:
        """Compiled, and with its block mask ready."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        (batch, _, length, _), device = self.args[1].shape, self.args[1].device
        mask = create_block_mask(
            lambda b, _, i, j: _sees(self.keywords, b, i, j), batch, None, length, length, device
        )
        return partial(
            torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=self.group > 1
        )

    def backends(self, eager: Contender) -> Peers:
        support = torch.backends.cuda
        params = support.SDPAParams(*self.args, self.attn_mask(), 0.0, self.is_causal, self.group > 1)
        fused = {
            "sdpa cudnn": (SDPBackend.CUDNN_ATTENTION, support.can_use_cudnn_attention),
            "sdpa flash": (SDPBackend.FLASH_ATTENTION, support.can_use_flash_attention),
            "sdpa efficient": (SDPBackend.EFFICIENT_ATTENTION, support.can_use_efficient_attention),
        }
        usable = {name: backend for name, (backend, can_use) in fused.items() if can_use(params)}
        return {
            name: eager._replace(call=sdpa_kernel(backend)(eager.call))
            for name, backend in (usable or {"sdpa math": SDPBackend.MATH}).items()
        }


def _attention(make: Maker, *sizes: int) -> Sample:
    call = _Attention(make, *sizes)
    eager = Contender(lambda: call.sdpa(*call.args), (call.result,))
    peers = {"sdpa": partial(call.backends, eager)}
    return Sample(
        make, causal_attention, call.args, call.keywords, eager.references, call.counts, eager, peers
    )


def _attention_backward(make: Maker, *sizes: int) -> Sample:
    call = _Attention(make, *sizes)
    q, (terms, elements) = call.args[0], call.counts
    gradient = make("out", *q.shape, dtype=q.dtype)
    exact_gradients = cache(partial(call.exact_gradients, gradient))

    def slices(index: int) -> Slices:
        yield slice(None), *exact_gradients()[index]

    exact = (call.result, *(Reference(x.shape, partial(slices, i)) for i, x in enumerate(call.args)))
    # cuDNN faults on an unaligned gradient.
    aligned = gradient.clone if "out" in make.variant.unaligned else lambda: gradient
    eager = Contender(lambda: with_backward(call.sdpa, call.args, aligned()), exact)
    statistics = q.new_empty(*q.shape[:-1], 2, dtype=torch.promote_types(q.dtype, torch.float32))
    calls: list[partial[Any]] = [
        partial(_causal_attention_saving, *call.args, **call.keywords),
        partial(_causal_attention_gradients, gradient, *call.args, gradient, statistics, **call.keywords),
    ]

    def flex() -> Peers:
        if not q.is_cuda:  # where it has no backward pass
            return call.backends(eager)
        return {"flex": Contender(partial(with_backward, call.flex(), call.args, gradient), exact)}

    peers: dict[str, Callable[[], Peers]] = {"sdpa": partial(call.backends, eager), "flex": flex}
    counts = 7 * terms // 2, 3 * elements
    return Sample(
        make, causal_attention, call.args, call.keywords, exact, counts, eager, peers, gradient, calls
    )


def _spread(head_sizes: Sequence[Sizes]) -> Iterator[tuple[Sizes, Variant]]:
    calls: list[tuple[Sizes, tuple[str, ...]]] = [
        ((1, keys, 32), ("one_query",)) for keys in (4096, 2 * LONG_KV_CACHE)
    ]
    calls += [(sizes, ()) for sizes in ((1, 64, 12), (8, 1024, 12), (1, 4096, 32), (1, 32768, 2))]
    for (sizes, flags), head_size, masked, unaligned in itertools.product(
        calls, head_sizes, ((), ("key_mask",)), ((), ("out",), ROLES)
    ):
        yield sizes + head_size, Variant(flags + masked, (), unaligned)


def _trained_heads() -> Iterator[tuple[Sizes, Variant]]:
    yield from (((8, 1024, 12, size), Variant()) for size in (64, 128, 192, 256))
    yield (1, 2 * LONGEST_RUN, 12, 64), Variant()


_GROUPED = {"grouped": Flag("grouped heads", f"with {_GROUP} query heads for each key head, if H allows")}
_LOCAL = {
    "window": Flag("window", f"with a window of T / {_WINDOWS}"),
    "documents": Flag("documents", f"with {len(_DOCUMENTS)} documents of uneven lengths in each sequence"),
}
_FLAGS = {"key_mask": Flag("key mask", "with a key mask"), **products.ONE_QUERY}
_GPT2 = products.GPT2_SIZES
_LARGEST = (2**10, 2**17, 2**7, 2**9)
_NO_HEADS = partial(_spread, [()])
_HEADS = partial(_spread, [(size,) for size in (16, 32, 64, 80, 96, 128, 192, 256)])

RECIPES = (
    Recipe("causal_softmax", _softmax, "B,T,H", _GPT2[:3], _FLAGS, ("eager",), _LARGEST[:3], _NO_HEADS),
    Recipe("causal_probs", _probs, "B,T,H,D", _GPT2, _FLAGS, ("torch.compile", "eager"), _LARGEST, _HEADS),
    Recipe("causal_attention", _attention, "B,T,H,D", _GPT2, _FLAGS | _GROUPED, ("sdpa",), _LARGEST, _HEADS),
    Recipe(
        "causal_attention_backward",
        _attention_backward,
        "B,T,H,D",
        _GPT2,
        _GROUPED | _LOCAL,
        ("sdpa",),
        _LARGEST,
        _trained_heads,
    ),
)
