"""Causal float32 attention. Each function has the arguments of PyTorch's, and gives its results or a reason.

`forward` and `backward` replace PyTorch's memory-efficient kernels, under its own choice of backend and its
own autograd node. Either can follow the other's counterpart, since the log-sum-exp keeps PyTorch's format.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from ..._attention.backward import _causal_attention_gradients, _Gradients
from ..._attention.ops import _Saving
from ..._plan.family import Family
from ..._torch import compat
from ..._torch.operation import Call, Lowering
from . import _report as why
from . import _speed
from ._plans import Rules, by_rows, serve
from ._prefetch import Guess

_LSE_MULTIPLE = 32
_SCALES = 2.0**-30, 2.0**30  # within which a log-sum-exp can be divided by the scale
_NO_OPTIONS = (None,) * 4


class _Forward(_Saving):
    """PyTorch's fused kernels ignore TF32, and make no copies of their operands."""

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        lowering = super().lower(call, *results)
        return lowering._replace(problem=replace(lowering.problem, tf32=False))

    def family(self) -> Family[Any]:
        from ..._attention.pieces import split

        return replace(super().family(), split=split)


class _Backward(_Gradients):
    def lower(self, call: Call, *results: Tensor) -> Lowering:
        problem, views, scalars = super().lower(call, *results)
        return Lowering(replace(problem, forward=replace(problem.forward, tf32=False)), views, scalars)

    def family(self) -> Family[Any]:
        from ..._attention.pieces import split_backward

        return replace(super().family(), split=split_backward)


FORWARD, BACKWARD = _Forward(), _Backward()


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    compute_lse: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    results = _refusal(q, k, v, bias, dropout_p, is_causal, scale) or _attend(q, k, v, scale, by_token=True)
    if isinstance(results, str):
        return results
    (out, statistics), padding = results, -q.shape[2] % _LSE_MULTIPLE
    if compute_lse:  # A model's forward pass may wait for the host, so this takes few calls.
        largest, total = statistics.unbind(-1)
        lse = total.log().add_(largest, alpha=_scale(q, scale))
        lse = torch.constant_pad_nd(lse, (0, padding), math.inf) if padding else lse
    else:
        lse = q.new_empty(*q.shape[:2], 0)
    place = q.device if q.is_cuda and torch.cuda.is_current_stream_capturing() else "cpu"
    return out.transpose(1, 2), lse, *(torch.empty((), dtype=torch.int64, device=place) for _ in range(2))


def backward(
    grad: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    if reason := _refusal(q, k, v, bias, dropout_p, is_causal, scale):
        return reason
    if max(q.shape[-1], v.shape[-1]) > _speed.NARROW_HEAD:
        return why.WIDE
    if grad is None or lse.shape[:-1] != q.shape[:2] or lse.shape[-1] < q.shape[2]:
        return why.ARGUMENTS
    statistics = lse.new_ones(*q.shape[:3], 2)
    torch.div(lse[..., : q.shape[2]], _scale(q, scale), out=statistics[..., 0])
    tensors = grad, q, k, v, *_NO_OPTIONS, out, statistics, None
    grads = serve(BACKWARD, _RULES, tensors, (0, None, True), (scale, None, 0.0), None)
    return grads if isinstance(grads, str) else (*(x.transpose(1, 2) for x in grads), None)


def grouped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention` itself, where grouped heads send PyTorch to its math backend."""
    if not (enable_gqa and q.dim() == k.dim() == 4 and q.shape[1] != k.shape[1]):
        return why.UNCOUNTED
    if reason := _refusal(q, k, v, mask, dropout_p, is_causal, scale):
        return why.UNCOUNTED if q.dtype is not torch.float32 else reason
    is_chosen = not (cuda.math_sdp_enabled() and cuda.mem_efficient_sdp_enabled())  # by the program
    if is_chosen or cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, True)):
        return why.UNCOUNTED
    records = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    # A checkpoint's rerun may be without the switch, and would then save other tensors.
    if records and compat.saved_tensors_hooks(True):
        return why.HOOKED
    results = _attend(q, k, v, scale, by_token=False)
    if isinstance(results, str) or not records:
        return results if isinstance(results, str) else results[0]
    # The math backend saves only copies, so the program may change its tensors before the backward pass.
    return _Grouped.apply((*results, scale), q.clone(), k.clone(), v.clone())


class _Grouped(compat.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, step: tuple[Any, ...], *operands: Tensor) -> Tensor:
        out, statistics, ctx.scale = step
        ctx.save_for_backward(*operands, out.clone(), statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, out, statistics = ctx.saved_tensors
        if not (torch.is_grad_enabled() or compat.has_tangents()):
            grads = _causal_attention_gradients(grad, q, k, v, out, statistics, diagonal=0, scale=ctx.scale)
            return None, *grads
        # Our kernels have no second derivatives, and the math backend does.
        with torch.autocast(q.device.type, enabled=False):
            heads, scale = (k.shape[1], -1), _scale(q, ctx.scale)
            q, grad, k, v = q.unflatten(1, heads), grad.unflatten(1, heads), k[:, :, None], v[:, :, None]
            hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
            probs = (scale * q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1)
            weighted = probs * (grad @ v.mT)
            of_scores = scale * (weighted - probs * weighted.sum(-1, keepdim=True))
            return None, (of_scores @ k).flatten(1, 2), (of_scores.mT @ q).sum(2), (probs.mT @ grad).sum(2)


def _refusal(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, is_causal: bool, scale: float | None
) -> str | None:
    if q.numel() < _speed.LEAST_QUERY_ENTRIES:
        return why.SMALL
    if q.dtype is not torch.float32 or mask is not None or dropout_p or not is_causal:
        return why.ATTENTION
    fits = q.dim() == k.dim() == v.dim() == 4 and q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3]
    if not (fits and _SCALES[0] < _scale(q, scale) < _SCALES[1]):
        return why.ARGUMENTS
    return _speed.of_attention(q, v)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, by_token: bool) -> Any:
    return serve(FORWARD, _RULES, (q, k, v, *_NO_OPTIONS), (0, None, by_token), (scale, None, 0.0), None)


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _followers(op: Any, tensors: list[Any], flags: Any, out: Tensor, trains: bool) -> Iterator[Guess]:
    if op is FORWARD and trains and not (flags.by_token and out.shape[-1] > _speed.NARROW_HEAD):
        out = out.transpose(1, 2) if flags.by_token else out
        statistics = torch.empty(*out.shape[:3], 2, dtype=out.dtype, device="meta")
        yield BACKWARD, (out, *tensors, out, statistics, None), flags, (None, None, 0.0), False


_RULES = Rules(lambda call: None, by_rows, _followers)
