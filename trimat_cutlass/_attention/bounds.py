"""How far attention may be from the exact result. docs/verify.md states the bound, and its terms."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._plan.kernel import LONGEST_RUN
from .._torch.call_cache import tf32_allowed
from .._torch.checks import HALF_TYPES
from .form import Form, Weighing, finite

FLOAT16_UNDERFLOW = 2**-39  # its smallest number, in weights whose largest is near its top


def longest_run(terms: int) -> int:
    """How many roundings of one sum may lean one way: those within a run, and those that add up the runs."""
    return min(terms, LONGEST_RUN) + terms // LONGEST_RUN


def _unit(dtype: torch.dtype) -> float:
    # Against float64 inputs the reference errs as much as the kernel does.
    return torch.finfo(dtype).eps if dtype == torch.float64 else 2**-24


def probability_error(form: Form, weighing: Weighing) -> Tensor:
    """The relative error of the probabilities. Without keys, `form.out` holds the exact ones."""
    dtype, unit = form.q.dtype, _unit(form.q.dtype)
    if form.k is None:  # the exponent's rounding error grows with the distance from the row's maximum
        tiny = torch.finfo(torch.promote_types(dtype, torch.float32)).tiny
        relative = -4 * unit * form.out.clamp(min=tiny).log()
    else:
        size = form.q.shape[-1]
        per_score = (20 + 2 * math.sqrt(size) + size / 2) * unit + 2**-9 * tf32_allowed(dtype)
        if form.is_capped:  # the relative error of tanh
            per_score += 2**-10 if dtype in HALF_TYPES else 8 * unit
        largest = abs(weighing.scale * weighing.inner_scale) * _norms(form.q)
        largest = largest * _over_seen(form, _norms(form.k), _cummax)
        relative = (2 * per_score * largest).nan_to_num_().clamp_(max=64).expm1_()
        if form.sinks is not None:
            relative = relative + 16 * unit * finite(form.sinks).abs().double()
    return relative + (64 + 4 * math.sqrt(form.key_count)) * unit


def log_sum_error(form: Form, weighing: Weighing, exact: Tensor) -> Tensor:
    """The bound of each row's log-sum-exp."""
    exact = exact.view(*form.out.shape[:-1], 1)
    return probability_error(form, weighing) + 8 * _unit(form.q.dtype) * (finite(exact).abs() + 16)


def error_bound(form: Form, weighing: Weighing, result_type: torch.dtype, magnitude: Tensor | None) -> Tensor:
    """`form.out` is the exact result, and `magnitude` that for the absolute values of `v`."""
    dtype, keys = form.q.dtype, form.key_count
    accumulator, result = torch.finfo(torch.promote_types(dtype, torch.float32)), torch.finfo(result_type)
    unit, tf32, relative = _unit(dtype), 2**-9 * tf32_allowed(dtype), probability_error(form, weighing)

    if magnitude is None:
        bound = relative * form.out + accumulator.tiny
        counts = form.visible(form.whole)
    else:
        weights = torch.finfo(dtype)  # tensor cores take the weights in the operands' type
        relative += weights.eps if dtype in HALF_TYPES else tf32
        underflow = FLOAT16_UNDERFLOW if dtype == torch.float16 else accumulator.tiny
        bound = relative * magnitude + longest_run(keys) * unit / 2 * form.out.abs()
        # Sums and pieces underflow.
        bound += weighing.kept_factor * accumulator.tiny * (keys * accumulator.eps + 2**-7)
        bound += (
            underflow * weighing.kept_factor * _over_seen(form, finite(form.v).double().abs(), torch.cumsum)
        )
        counts = magnitude != 0
    bound += result.eps / 2 * (form.out.abs() + bound) + result.tiny * result.eps
    return bound.masked_fill_(~counts, 0)


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(finite(x), dim=-1, keepdim=True, dtype=torch.float64)


def _cummax(x: Tensor, dim: int) -> Tensor:
    return x.cummax(dim).values


def _over_seen(form: Form, per_key: Tensor, scan: Callable[[Tensor, int], Tensor]) -> Tensor:
    """For each query, the sum or maximum of the rows of `per_key` up to its diagonal that any query sees."""
    scanned = scan(torch.nn.functional.pad(form.without_masked(per_key), (0, 0, 1, 0)), -2)
    seen = torch.arange(form.q.shape[-2], device=per_key.device) + (form.diagonal + 1)
    return scanned.index_select(-2, seen.clamp_(0, form.key_count))
