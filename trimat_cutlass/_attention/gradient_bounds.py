"""The exact gradients of attention in plain float64 PyTorch, and how far a kernel's may be from them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .._torch.call_cache import tf32_allowed
from .._torch.operation import Expectation
from .blocks import score_derivative
from .bounds import probability_error
from .form import Form, Weighing, finite, log_sum_gradient


def expected_gradients(form: Form, weighing: Weighing, tensors: Mapping[str, Tensor]) -> list[Expectation]:
    """Of q, k and v, where `form.out` is the incoming gradient. The forward pass's result is not trusted."""
    dtype, scale = form.q.dtype, abs(weighing.scale * weighing.inner_scale)
    narrow, unit = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    # Both passes compute the probabilities. Then come the slopes, their rounding, and the longest sum.
    terms = form.v.shape[-1] + max(form.key_count, math.prod(form.q.shape[-3:-1]))
    relative = (
        2 * probability_error(form, weighing) + terms * unit + 2 * narrow.eps + 2**-8 * tf32_allowed(dtype)
    )
    underflow = narrow.tiny * narrow.eps if dtype == torch.float16 else narrow.tiny
    q, k, v, grad = (finite(x).double() for x in (form.q, form.k, form.v, form.out))
    exact, bounds = ([torch.zeros_like(x) for x in (q, k, v)] for _ in range(2))
    of_log_sum = torch.zeros_like(relative)
    if "grad_statistics" in tensors:
        of_log_sum = log_sum_gradient(tensors["statistics"], tensors["grad_statistics"]).double()
    spoilt = k.new_zeros(*k.shape[:-2], 1, 1, dtype=torch.bool)

    for block in form.blocks():
        rows, keys, visible = (
            (..., block.rows, slice(None)),
            (..., block.keys, slice(None)),
            form.visible(block),
        )
        scores = form.scores(q[rows] @ k[keys].mT, weighing)
        probs = form.softmax(scores, block)[0]
        kept = form.dropped(probs, block, weighing)
        slopes, sizes = kept * (grad[rows] @ v[keys].mT), kept * (grad[rows].abs() @ v[keys].abs().mT)
        slopes += probs * (of_log_sum[rows] - slopes.sum(-1, keepdim=True))
        slopes *= score_derivative(form, scores, weighing)
        sizes = scale * (sizes + probs * (of_log_sum[rows].abs() + sizes.sum(-1, keepdim=True)))
        slope_errors, kept_errors = (relative[rows] * x + underflow * visible.double() for x in (sizes, kept))
        products = (
            (rows, slopes, slope_errors, k[keys]),
            (keys, slopes.mT, slope_errors.mT, q[rows]),
            (keys, kept.mT, kept_errors.mT, grad[rows]),
        )
        for total, bound, (part, weights, errors, operand) in zip(exact, bounds, products, strict=True):
            total[part] += (weights @ operand).sum_to_size(total[part].shape)
            bound[part] += (errors @ operand.abs()).sum_to_size(total[part].shape)
        bad_queries = _not_finite(form.q[rows]) | _not_finite(form.out[rows])
        bad_keys = _not_finite(form.k[keys]) | _not_finite(form.v[keys])
        spoilt |= (visible & (bad_queries | bad_keys.mT)).any((-3, -2, -1), keepdim=True)

    for x, bound in zip(exact, bounds, strict=True):
        bound += narrow.eps / 2 * (x.abs() + bound) + underflow * bound.sign()
        # NaN or Inf that counts excuses all the gradients of its key head.
        bound.masked_fill_(spoilt, torch.finfo(torch.float64).max)
    return [Expectation(x, bound, spoilt) for x, bound in zip(exact, bounds, strict=True)]


def _not_finite(x: Tensor) -> Tensor:
    return ~x.isfinite().all(-1, keepdim=True)
