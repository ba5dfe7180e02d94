"""The gradients of `causal_attention`. They are an op of their own, so torch.compile sees one call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._plan.family import Family
from .._products.heads import head_count, in_groups
from .._torch.call_cache import tf32_allowed
from .._torch.entry import apply
from .._torch.operation import Call, Expectation, Lowering, Output, Shape
from .._torch.registration import OPERATIONS, register
from .base import WeighingOperation
from .blocks import gradients_by_blocks
from .form import Form, Weighing, by_token_shape, log_sum_exp, log_sum_gradient
from .gradient_bounds import expected_gradients, infinity_as_nan
from .problem import describe_backward

_RESULTS = ("grad_q", "grad_k", "grad_v")


def _causal_attention_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    statistics: Tensor,
    *,
    key_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    segment_ids: Tensor | None = None,
    seeds: Tensor | None = None,
    grad_statistics: Tensor | None = None,
    diagonal: int | None = None,
    window: int | None = None,
    by_token: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    kernel: str | None = None,
) -> tuple[Tensor, ...]:
    """The function by which `explain` and `verify` know `_Gradients`."""
    tensors = grad, q, k, v, key_mask, sinks, segment_ids, seeds, result, statistics, grad_statistics
    return apply(
        _GRADIENTS, tensors, (diagonal, window, by_token), (scale, softcap, dropout_p), None, None, kernel
    )


def attention_gradients(
    call: Call, results: Sequence[Tensor], grads: Sequence[Any], of_sinks: bool
) -> list[Tensor | None]:
    """For each tensor of a forward call that has saved these results: `out`, by head, and its statistics."""
    operands, sinks = call.tensors[:3], call.tensors[4]
    (out, statistics), (grad, grad_statistics) = results, grads
    grad = torch.zeros_like(out) if grad is None else grad
    inputs = call.tensors
    if operands[0].dtype == torch.float16 and out.dtype == torch.float32:  # whose gradient has more range
        inputs = tuple(x.float() if x is not None and x.is_floating_point() else x for x in inputs)
    tensors = [grad.to(inputs[0].dtype), *inputs, out, statistics, grad_statistics]
    if out.dim() == 2:  # all that is per query gets a dimension of heads
        tensors[0], *tensors[7:] = (x if x is None else x[None] for x in (tensors[0], *tensors[7:]))
    # Kernels add up grouped heads. What else broadcasts is added up afterwards.
    for index, x in enumerate(inputs[:3], 1):
        if x.dim() < 3 or x.shape[:-3] != out.shape[:-3]:
            tensors[index] = x.expand(*out.shape[:-3], head_count(x), *x.shape[-2:])
    found = apply(_GRADIENTS, tuple(tensors), call.flags, call.scalars, None, None, None)
    found = [x.transpose(-2, -3) for x in found] if call.flags.by_token else found
    found = [
        x if x.shape == y.shape else x.sum_to_size(y.shape) for x, y in zip(found, operands, strict=True)
    ]
    if not of_sinks:
        return [*found, None, None, None, None]
    # A sink is a score whose value is zero.
    slopes = -(grad.to(statistics.dtype) * out).sum(-1)
    if grad_statistics is not None:
        slopes = slopes + log_sum_gradient(statistics, grad_statistics)[..., 0]
    log_sums = log_sum_exp(statistics, Weighing.of(operands[0].shape[-1], operands[0].dtype, *call.scalars))
    by_row = torch.where(statistics[..., 1] == 0, 0, (sinks[..., None] - log_sums).exp() * slopes)
    return [*found, None, by_row.sum(-1).sum_to_size(sinks.shape).to(sinks.dtype), None, None]


class _Gradients(WeighingOperation):
    """From the results of the forward pass. Of `q`, `k` and `v`, only the heads may broadcast."""

    name = "_causal_attention_gradients"
    schema = (
        "Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? sinks, Tensor? segment_ids, "
        "Tensor? seeds, Tensor result, Tensor statistics, Tensor? grad_statistics, SymInt? diagonal, "
        "SymInt? window, bool by_token, Scalar? scale, Scalar? softcap, Scalar dropout_p, str? kernel"
    )
    results = 3
    operands = 4
    autocasts = False
    sums_broadcasts = True
    core_ranks = (3, 3, 3, 3, 1, 1, 1, 2, 3, 3, 3, 3, 3, 3)

    def shape(self, call: Call) -> Shape:
        grad, *operands = call.tensors[:4]
        forward = OPERATIONS["causal_attention"]
        shape = forward.shape(forward.call(call.tensors[1:8], call.flags[:2], call.scalars))
        if tuple(grad.shape) != shape:
            raise ValueError(f"grad has shape {tuple(grad.shape)}; expected the result's, {shape}")
        if any(x.dim() < 3 or x.shape[:-3] != grad.shape[:-3] for x in operands):
            raise ValueError(f"q, k or v broadcasts; expected the batch {tuple(grad.shape[:-3])}, and heads")
        wide = torch.promote_types(grad.dtype, torch.float32)
        for (name, _), x, cols in zip(
            self.tensors[8:], call.tensors[8:], (grad.shape[-1], 2, 2), strict=True
        ):
            dtypes = (grad.dtype, wide) if name == "result" else (wide,)
            if x is not None and (x.shape != (*grad.shape[:-1], cols) or x.dtype not in dtypes):
                raise ValueError(
                    f"{name} is {x.dtype} of shape {tuple(x.shape)}; expected the forward pass's"
                )
        return self.outputs(call, ())[0].shape

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return [Output(by_token_shape(x.shape, call.flags.by_token), x.dtype) for x in call.tensors[1:4]]

    def views(self, call: Call, results: Sequence[Tensor]) -> tuple[Form, dict[str, Tensor]]:
        """The form, whose `out` is the incoming gradient, and all tensors by slot, in groups of heads."""
        given = self.given(call)
        form = Form.of(given, given["grad"], always_grouped=True)
        results = [x.transpose(-2, -3) for x in results] if call.flags.by_token else results
        more = {
            "out": given["result"],
            "statistics": given["statistics"],
            "grad_statistics": given["grad_statistics"],
        }
        more |= zip(_RESULTS, results, strict=False)
        grouped = {slot: in_groups(x, given["k"]) for slot, x in more.items() if x is not None}
        return form, form.tensors | grouped | {"grad_out": form.out}

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        form, views = self.views(call, results)
        problem = describe_backward(
            views, form.diagonal, form.window, form.is_capped, tf32_allowed(form.q.dtype)
        )
        return self.lowering(call, problem, views, _RESULTS)

    def family(self) -> Family[Any]:
        from .dispatch import BACKWARD

        return BACKWARD

    def compute(self, call: Call, *results: Tensor) -> None:
        form, views = self.views(call, results)
        gradients_by_blocks(form, self.weighing(call), views)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        def observe(slot: str, *results: Tensor) -> Tensor:
            gradient = self.views(call, results)[1][slot]
            return gradient if slot == "grad_v" else infinity_as_nan(gradient)

        form, views = self.views(call, ())
        claims = zip(_RESULTS, expected_gradients(form, self.weighing(call), views), strict=True)
        return [claim._replace(observe=functools.partial(observe, slot)) for slot, claim in claims]

    def gradients(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError(
            "trimat_cutlass.causal_attention has gradients of first order only. For higher orders use "
            "causal_probs(q, k) @ v, which holds the attention matrix in memory."
        )

    def tangent(self, *arguments: Any) -> NoReturn:
        self.gradients()


_GRADIENTS = register(_Gradients())
