"""The gradients of attention from probabilities that are computed again, a block of rows at a time.

It is the `torch` kernel, which serves the CPU.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._products.ops import gemmt, trmm
from .._torch.compat import softmax_gradient
from .._torch.entry import apply
from .._torch.registration import OPERATIONS
from .form import Block, Form, Weighing, finite, log_sum_gradient


def gradients_by_blocks(form: Form, weighing: Weighing, tensors: Mapping[str, Tensor]) -> None:
    dtype, wide = form.q.dtype, torch.promote_types(form.q.dtype, torch.float32)
    queries, keys, values = finite(form.q), finite(form.k), form.without_masked(form.v)
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=wide) for x in (form.q, form.k, form.v))

    def add(total: Tensor, triangle: Tensor, dense: Tensor, **options: Any) -> None:
        total += trmm(triangle, dense, out_dtype=wide, **options).sum_to_size(total.shape)

    for block in form.blocks():
        (rows, seen, edge), (probs, of_scores) = block, _probabilities(form, block, weighing, wide)
        grad_out = form.out[..., rows, :].contiguous()
        weights = form.dropped(probs, block, weighing).to(dtype)
        add(grad_v[..., seen, :], weights.mT, grad_out, upper=True, diagonal=-edge)
        slopes = gemmt(grad_out, values[..., seen, :].mT, diagonal=edge, out_dtype=wide)
        slopes = softmax_gradient(form.dropped(slopes, block, weighing), probs, -1, wide)
        if "grad_statistics" in tensors:
            slopes.addcmul_(
                probs, log_sum_gradient(tensors["statistics"], tensors["grad_statistics"])[..., rows, :]
            )
        slopes = slopes.mul_(of_scores).to(dtype)  # in this order, or float16 would overflow too early
        add(grad_q[..., rows, :], slopes, keys[..., seen, :], diagonal=edge)
        add(grad_k[..., seen, :], slopes.mT, queries[..., rows, :], upper=True, diagonal=-edge)
    for slot, total in (("grad_q", grad_q), ("grad_k", grad_k), ("grad_v", grad_v)):
        tensors[slot].copy_(total)


def score_derivative(form: Form, scores: Tensor, weighing: Weighing) -> Tensor | float:
    """With respect to the products of queries and keys."""
    scale = weighing.scale * weighing.inner_scale
    return scale * (1 - finite(scores / weighing.scale).square()) if form.is_capped else scale


def _probabilities(
    form: Form, block: Block, weighing: Weighing, wide: torch.dtype
) -> tuple[Tensor, Tensor | float]:
    """And the derivative of their scores."""
    q, k = form.q[..., block.rows, :], form.k[..., block.keys, :]
    if form.is_capped or any(x is not None for x in (form.window, form.documents, form.sinks)):
        scores = form.scores(gemmt(q, k.mT, diagonal=block.diagonal, out_dtype=wide), weighing)
        return form.softmax(scores, block)[0], score_derivative(form, scores, weighing)
    tensors = q, k, None if form.key_mask is None else form.key_mask[..., 0, 0, block.keys], None, None
    options = (block.diagonal, None), (weighing.scale, None)
    return apply(OPERATIONS["causal_probs"], tensors, *options, None, wide, None), weighing.scale
