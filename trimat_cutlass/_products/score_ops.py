"""`causal_scores` and `trimat_forward`: a gemmt of queries and keys."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.docstrings import documented
from .._torch.entry import apply
from .._torch.operation import RESULT_OPTIONS, Axes, Call, Shape
from .._torch.registration import register
from .base import ProductOperation
from .form import Form
from .heads import default_scale, in_groups, is_grouped, scores_shape
from .ops import Gradients, bilinear_tangent, gemmt_gradients
from .problem import Structure


@documented
def causal_scores(
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None = None,
    diagonal: int | None = None,
    fill: float | None = -math.inf,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`scale * q @ k.mT` where the query sees the key, and `fill` elsewhere.

    Args:
        q, k: `(..., H, Tq, D)` and `(..., Hk, Tk, D)`, where `Hk` divides `H`; or plain matrices.
    Returns: `(..., H, Tq, Tk)`.
    Example:
        >>> tc.causal_scores(torch.ones(2, 4), torch.ones(2, 4)).tolist()
        [[2.0, -inf], [2.0, 2.0]]
    """
    return apply(_CAUSAL_SCORES, (q, k), (diagonal,), (scale, fill), out, out_dtype, kernel)


@documented
def trimat_forward(
    qkv: Tensor,
    *,
    scale: float | None = None,
    fill: float | None = -math.inf,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """`causal_scores` of packed queries and keys, which are read in place.

    Args:
        qkv: `(B, T, 3, NH, HS)`: queries, keys and values, with `NH` heads of size `D = HS`.
    Returns: `(B, NH, T, T)`.
    Example:
        >>> tc.trimat_forward(torch.ones(1, 2, 3, 1, 4)).tolist()
        [[[[2.0, -inf], [2.0, 2.0]]]]
    """
    return apply(_TRIMAT_FORWARD, (qkv,), (), (scale, fill), out, out_dtype, kernel)


class _Scores(ProductOperation):
    def coefficients(self, call: Call) -> Callable[..., tuple[Any, Any, Any]]:
        default = default_scale(call.tensors[0].shape[-1])
        return lambda scale, fill: (default if scale is None else scale, 0.0, fill)

    def gradients_of_form(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        form = self.form(call, grad)
        scale = self.coefficients(call)(*call.scalars)[0]
        return gemmt_gradients(form.a, form.b, form.d, False, form.diagonal, scale, needed)


class _CausalScores(_Scores):
    name = "causal_scores"
    schema = f"Tensor q, Tensor k, SymInt? diagonal, Scalar? scale, Scalar? fill, {RESULT_OPTIONS}"
    core_ranks = (3, 3, 3)

    def shape(self, call: Call) -> Shape:
        return scores_shape(*call.tensors)

    def form(self, call: Call, result: Tensor) -> Form:
        (q, k), (diagonal,) = call.tensors, call.flags
        if diagonal is None:
            diagonal = k.shape[-2] - q.shape[-2]
        if is_grouped(q, k):
            q, k, result = in_groups(q, k), k.unsqueeze(-3), in_groups(result, k)
        return Form(Structure.RESULT, q, k.mT, None, result, diagonal=diagonal)

    def axes(self, call: Call) -> Sequence[Axes]:
        return (("heads", None, None),) * 3

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return needed[1], needed[0]

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (q, k), (grad_q, grad_k) = call.tensors, self.gradients_of_form(call, grad, needed)
        return (
            None if grad_q is None else grad_q.reshape(q.shape),
            None if grad_k is None else grad_k.mT.reshape(k.shape),
        )

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        return bilinear_tangent(self, call._replace(scalars=call.scalars._replace(fill=0.0)), tangents)


class _TrimatForward(_Scores):
    name = "trimat_forward"
    schema = f"Tensor qkv, Scalar? scale, Scalar? fill, {RESULT_OPTIONS}"
    operands = 1
    core_ranks = (4, 3)
    sources = (0, 0)

    def shape(self, call: Call) -> Shape:
        qkv = call.tensors[0]
        if qkv.dim() < 5 or qkv.shape[-3] != 3:
            raise ValueError(f"qkv has shape {tuple(qkv.shape)}; expected (B, T, 3, NH, HS)")
        return (*qkv.shape[:-4], qkv.shape[-2], qkv.shape[-4], qkv.shape[-4])

    def form(self, call: Call, result: Tensor) -> Form:
        q, k = _queries_and_keys(call.tensors[0])
        return Form(Structure.RESULT, q, k.mT, None, result)

    def axes(self, call: Call) -> Sequence[Axes]:
        return (None, None, "heads", None), ("heads", None, None)

    def own_gradients(self, call: Call, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        grad_q, grad_k = self.gradients_of_form(call, grad, (True, True))
        assert grad_q is not None and grad_k is not None
        parts = grad_q, grad_k.mT, torch.zeros_like(grad_q)
        return (torch.stack([part.transpose(-3, -2) for part in parts], -3),)

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        assert tangents[0] is not None
        scores = _CAUSAL_SCORES.call(_queries_and_keys(call.tensors[0]), (0,), *call[2:])
        return _CAUSAL_SCORES.tangent(scores, _queries_and_keys(tangents[0]))


def _queries_and_keys(qkv: Tensor) -> tuple[Tensor, Tensor]:
    return qkv.select(-3, 0).transpose(-3, -2), qkv.select(-3, 1).transpose(-3, -2)


_CAUSAL_SCORES, _TRIMAT_FORWARD = register(_CausalScores()), register(_TrimatForward())
