"""The exact gradients of attention in plain float64 PyTorch, and how far a kernel's may be from them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .._torch.call_cache import tf32_allowed
from .._torch.operation import Expectation
from .blocks import score_derivative
from .bounds import FLOAT16_UNDERFLOW, longest_run, probability_error
from .form import Form, Weighing, finite, log_sum_gradient, seen_product


def expected_gradients(form: Form, weighing: Weighing, tensors: Mapping[str, Tensor]) -> list[Expectation]:
    """Of q, k and v, where `form.out` is the incoming gradient. The forward pass's result is not trusted."""
    dtype, scale = form.q.dtype, abs(weighing.scale * weighing.inner_scale)
    narrow, unit = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    # Both passes compute the probabilities. Then come the slopes, their rounding, and the longest sum.
    terms = form.v.shape[-1] + longest_run(max(form.key_count, math.prod(form.q.shape[-3:-1])))
    relative = (
        2 * probability_error(form, weighing) + terms * unit + 2 * narrow.eps + 2**-8 * tf32_allowed(dtype)
    )
    q, k, v, grad = (x.double() for x in (form.q, form.k, form.v, form.out))
    exact, bounds, reaches = ([torch.zeros_like(x) for x in (q, k, v)] for _ in range(3))
    largest = [*(x.new_zeros(*x.shape[:-1], 1) for x in (q, k)), v.new_full((), weighing.kept_factor)]
    of_log_sum = torch.zeros_like(relative)
    if "grad_statistics" in tensors:
        of_log_sum = log_sum_gradient(tensors["statistics"], tensors["grad_statistics"]).double()

    for block in form.blocks():
        rows, keys = (..., block.rows, slice(None)), (..., block.keys, slice(None))
        scores = form.scores(q[rows] @ k[keys].mT, weighing)
        probs, masked = form.softmax(scores, block)
        counts = form.visible(block) & ~masked.isneginf().all(-1, keepdim=True)
        kept = form.dropped(probs, block, weighing)
        slopes = torch.where(counts, kept * (grad[rows] @ v[keys].mT), 0)
        sizes = torch.where(counts, kept * (grad[rows].abs() @ v[keys].abs().mT), 0)
        slopes += probs * (of_log_sum[rows] - slopes.sum(-1, keepdim=True))
        slopes = torch.where(counts, slopes * score_derivative(form, scores, weighing), 0)
        sizes = scale * (sizes + probs * (of_log_sum[rows].abs() + sizes.sum(-1, keepdim=True)))
        sizes = torch.where(counts, finite(sizes), 0)
        seen, errors = counts.double(), relative[rows] * sizes
        of_q, of_k, of_grad = finite(q[rows]), finite(k[keys]), finite(grad[rows])
        grad_v = seen_product(kept.mT, counts.mT, grad[rows])
        sums = (
            (rows, slopes @ of_k, errors, seen, of_k.abs()),
            (keys, slopes.mT @ of_q, errors.mT, seen.mT, of_q.abs()),
            (keys, grad_v, (relative[rows] * finite(kept)).mT, seen.mT, of_grad.abs()),
        )
        for total, bound, reach, (part, value, error, terms_seen, operand) in zip(
            exact, bounds, reaches, sums, strict=True
        ):
            shape = total[part].shape
            total[part] += value.sum_to_size(shape)
            bound[part] += (error @ operand).sum_to_size(shape)
            reach[part] += (terms_seen @ operand).expand_as(value).sum_to_size(shape)
        largest[0][rows] = sizes.amax(-1, keepdim=True)
        largest[1][keys] = largest[1][keys].maximum(sizes.amax((-3, -2), keepdim=True).mT)

    for x, bound, reach, top in zip(exact, bounds, reaches, largest, strict=True):
        # In float16, a weight underflows only beside the largest of its sum.
        bound += reach * (8 * FLOAT16_UNDERFLOW * top if dtype == torch.float16 else narrow.tiny)
        underflow = narrow.tiny * (narrow.eps if dtype == torch.float16 else 1)
        bound += narrow.eps / 2 * (x.abs() + bound) + underflow * bound.sign()
    exact[:2] = map(infinity_as_nan, exact[:2])
    return [Expectation(x, bound) for x, bound in zip(exact, bounds, strict=True)]


def infinity_as_nan(gradient: Tensor) -> Tensor:
    """A score's gradient subtracts two sums. Whether Inf in them gives Inf or NaN depends on their order."""
    return gradient.masked_fill(gradient.isinf(), math.nan)
