"""`causal_softmax`, `causal_probs` and `causal_attention`."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._products.heads import head_count, scores_shape
from .._products.ops import Gradients, gemmt, gemmt_gradients
from .._torch.autograd import refuse_gradients
from .._torch.checks import HALF_TYPES, broadcast, check, check_rank
from .._torch.compat import softmax_gradient
from .._torch.docstrings import documented
from .._torch.entry import apply, prepare
from .._torch.operation import RESULT_OPTIONS, Axes, Call, Expectation, Output, Shape
from .._torch.registration import register
from .backward import attention_gradients
from .base import AttentionOperation
from .blocks import score_derivative
from .bounds import log_sum_error
from .checks import with_options
from .form import Form, Weighing, by_token_shape, finite, log_sum_exp
from .problem import LONG_KV_CACHE, SHORT_KV_CACHE, TINY_KV_CACHE, Kind

# A call with more queries takes far longer than its planning, and tensor cores take no more keys.
_DECODING_QUERIES, _MAX_GROWN_KEYS = 128, 2**29
_OPTIONS = "SymInt? window=None, Scalar? softcap=None, Tensor? sinks=None, Tensor? segment_ids=None"


@documented
def causal_softmax(
    scores: Tensor,
    *,
    diagonal: int | None = None,
    key_mask: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The softmax of each row over its visible entries. Autocast treats it as `torch.softmax`.

    Args:
        scores: `(..., H, Tq, Tk)`, or a plain matrix.
    Returns: the same shape, with zeros in hidden entries and in rows that see nothing, or only `-inf`.
    Example:
        >>> tc.causal_softmax(torch.zeros(2, 2)).tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    if out is None and out_dtype is None:
        out_dtype = _softmax_dtype(scores)
    return apply(_CAUSAL_SOFTMAX, (scores, key_mask), (diagonal,), (), out, out_dtype, kernel)


def _softmax_dtype(scores: Any) -> torch.dtype | None:
    """Under CUDA's autocast, 16-bit scores give float32, as they do in `torch.softmax`."""
    widens = torch.is_autocast_enabled("cuda") and isinstance(scores, Tensor) and scores.is_cuda
    return torch.float32 if widens and scores.dtype in HALF_TYPES else None


@documented
def causal_probs(
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None = None,
    diagonal: int | None = None,
    key_mask: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    segment_ids: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The attention matrix: `causal_softmax` of `scale * q @ k.mT`, in one call.

    Args:
        q, k: `(..., H, Tq, D)` and `(..., Hk, Tk, D)`, where `Hk` divides `H`; or plain matrices.
    Returns: `(..., H, Tq, Tk)`.
    Example:
        >>> tc.causal_probs(torch.ones(1, 4), torch.ones(3, 4), window=2)
        tensor([[0.0000, 0.5000, 0.5000]])
    """
    tensors = q, k, key_mask, sinks, segment_ids
    return apply(_CAUSAL_PROBS, tensors, (diagonal, window), (scale, softcap), out, out_dtype, kernel)


@documented
def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    diagonal: int | None = None,
    key_mask: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    segment_ids: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Any:
    """`causal_probs(q, k) @ v`, in memory linear in the length, in the backward pass too.

    Args:
        q, k, v: `(..., H, Tq, D)`, `(..., Hk, Tk, D)` and `(..., Hk, Tk, Dv)`, where `Hk` divides `H`.
        dropout_p: the probability of dropping a weight. It follows PyTorch's generator.
    Returns: `(..., H, Tq, Dv)`; with `return_lse=True`, that and each row's log-sum-exp, `(..., H, Tq)`.
    Raises:
        NotImplementedError: forward mode, or a second derivative.
    Example:
        >>> tc.causal_attention(torch.ones(2, 4), torch.ones(2, 4), torch.tensor([[2.0], [4.0]])).tolist()
        [[2.0], [3.0]]
    """
    tensors = q, k, v, key_mask, sinks, segment_ids, None
    flags, scalars = (diagonal, window), (scale, softcap, dropout_p)
    if dropout_p != 0:
        tensors = _with_seeds(tensors, flags)
    if return_lse is not False:
        return _with_lse(_CAUSAL_ATTENTION.call(tensors, flags, scalars, out, out_dtype, kernel), return_lse)
    if out is None and _wants_gradients(q, k, v, sinks):
        return apply(_SAVING, tensors, (diagonal, window, False), scalars, None, out_dtype, kernel)[0]
    return apply(_CAUSAL_ATTENTION, tensors, flags, scalars, out, out_dtype, kernel)


def attention_by_token(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """`causal_attention` as a contiguous `(..., Tq, H, Dv)`, which the next layer saves without a copy."""
    if _wants_gradients(q, k, v, options.get("sinks")):
        return _causal_attention_saving(q, k, v, by_token=True, **options)[0]
    return causal_attention(q, k, v, **options).transpose(-2, -3).contiguous()


def _causal_attention_saving(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    diagonal: int | None = None,
    key_mask: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    segment_ids: Tensor | None = None,
    dropout_p: float = 0.0,
    by_token: bool = False,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The function by which `explain` and `verify` know `_Saving`."""
    tensors = q, k, v, key_mask, sinks, segment_ids, None
    if dropout_p != 0:
        tensors = _with_seeds(tensors, (diagonal, window))
    return apply(
        _SAVING, tensors, (diagonal, window, by_token), (scale, softcap, dropout_p), None, out_dtype, kernel
    )


def _wants_gradients(*tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if getattr(x, "requires_grad", False):
                return True
    return False


def _with_seeds(tensors: tuple[Any, ...], flags: tuple[Any, ...]) -> Any:
    """PyTorch draws them, so that dropout follows its generator in graphs, checkpoints and compiled code."""
    call = prepare(_CAUSAL_ATTENTION, _CAUSAL_ATTENTION.call(tensors, flags, (None, None, 0.0)))
    shape = check(_CAUSAL_ATTENTION, call)
    rows = call.tensors[0].new_empty(shape[:-1], dtype=torch.int32)
    return *tensors[:-1], torch.randint_like(rows, -(2**31), 2**31 - 1)


def _with_lse(given: Call, return_lse: Any) -> tuple[Tensor, Tensor]:
    if return_lse is not True:
        raise TypeError(f"return_lse has type {type(return_lse).__name__}; expected a bool")
    out, out_dtype = given.out, given.out_dtype
    if out is not None:
        call = prepare(_CAUSAL_ATTENTION, given)
        check(_CAUSAL_ATTENTION, call)
        refuse_gradients(_CAUSAL_ATTENTION, (*call.tensors, call.out))
        out, out_dtype = call.out, call.dtype
    # As in PyTorch, out= turns autocast off.
    with contextlib.nullcontext() if out is None else torch.autocast(out.device.type, enabled=False):
        result, statistics = apply(
            _SAVING, given.tensors, (*given.flags, False), given.scalars, None, out_dtype, given.kernel
        )
    weighing = Weighing.of(given.tensors[0].shape[-1], result.dtype, *given.scalars)
    return result if out is None else out.copy_(result), log_sum_exp(statistics, weighing)


def _score_gradient(probs: Tensor | None, grad: Tensor, widens: bool = False) -> Tensor:
    assert probs is not None
    # A loss such as the entropy has an infinite gradient at the zeros, on which nothing depends. Nor may NaN
    # in the rest of their row reach them.
    zeros = probs == 0
    grad = torch.where(zeros, 0, grad)
    if widens:
        terms = grad.float().mul_(probs)
        return terms.addcmul(probs, terms.sum(-1, keepdim=True), value=-1).masked_fill_(zeros, 0)
    return softmax_gradient(grad, probs, -1, probs.dtype).masked_fill_(zeros, 0)


class _CausalSoftmax(AttentionOperation):
    name = "causal_softmax"
    schema = f"Tensor scores, Tensor? key_mask, SymInt? diagonal, {RESULT_OPTIONS}"
    kind = Kind.SOFTMAX
    operands = 1
    core_ranks = (3, 1, 3)
    saves_result = True
    autocasts = False

    def named_call(self, arguments: dict[str, Any], out: Any = None) -> Call:
        if "out" in arguments and out is None and arguments["out_dtype"] is None:  # a function's arguments
            arguments = arguments | {"out_dtype": _softmax_dtype(arguments["scores"])}
        return super().named_call(arguments, out)

    def shape(self, call: Call) -> Shape:
        scores = call.tensors[0]
        check_rank("scores", scores, 2)
        return with_options(tuple(scores.shape), scores.shape[-1], scores.dtype, self.given(call))

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return False, False

    def gradients(self, call: Call, result: Tensor | None, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        scores = call.tensors[0]
        return _score_gradient(result, grad).sum_to_size(scores.shape).to(scores.dtype), None


class _CausalProbs(AttentionOperation):
    name = "causal_probs"
    schema = (
        f"Tensor q, Tensor k, Tensor? key_mask, SymInt? diagonal, Scalar? scale, {RESULT_OPTIONS}, {_OPTIONS}"
    )
    kind = Kind.PROBS
    core_ranks = (3, 3, 1, 1, 1, 3)
    saves_result = True

    def shape(self, call: Call) -> Shape:
        q, k = call.tensors[:2]
        return with_options(scores_shape(q, k), k.shape[-2], q.dtype, self.given(call))

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return *[needed[0] or needed[1]] * 2, False, False, False

    def gradients(self, call: Call, result: Tensor | None, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        # The gradients of the scores would underflow float16 before they are scaled and added up.
        widens = call.tensors[0].dtype == torch.float16
        of_scores, sinks = _score_gradient(result, grad, widens), call.tensors[3]
        form, weighing = self.form(call, of_scores), self.weighing(call)
        grad_q = grad_k = grad_sinks = None
        if needed[0] or needed[1]:
            q, k, slopes, scale = finite(form.q), finite(form.k), form.out, weighing.scale
            q, k = (q.float(), k.float()) if widens else (q, k)
            if form.is_capped:
                products = gemmt(q, k.mT, diagonal=form.diagonal, out_dtype=_wide(q.dtype))
                scores = weighing.scale * (weighing.inner_scale * products).tanh()
                slopes, scale = (slopes * score_derivative(form, scores, weighing)).to(slopes.dtype), 1.0
            grad_q, grad_k = gemmt_gradients(q, k.mT, slopes, False, form.diagonal, scale, needed[:2])
        if needed[3]:  # raising a sink is lowering all the other scores
            grad_sinks = -of_scores.sum((-2, -1), dtype=_wide(sinks.dtype))
            grad_sinks = grad_sinks.reshape(grad_sinks.shape or 1).sum_to_size(sinks.shape).to(sinks.dtype)
        grad_q = None if grad_q is None else grad_q.reshape(call.tensors[0].shape)
        grad_k = None if grad_k is None else grad_k.mT.reshape(call.tensors[1].shape)
        return grad_q, grad_k, None, grad_sinks, None


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _CausalAttention(AttentionOperation):
    name = "causal_attention"
    schema = (
        f"Tensor q, Tensor k, Tensor v, Tensor? key_mask, SymInt? diagonal, Scalar? scale, {RESULT_OPTIONS}, "
        f"{_OPTIONS}, Scalar dropout_p=0.0, Tensor? seeds=None"
    )
    kind = Kind.ATTENTION
    operands = 3
    core_ranks: tuple[int, ...] = (3, 3, 3, 1, 1, 1, 2, 3)

    def named_call(self, arguments: dict[str, Any], out: Any = None) -> Call:
        if "seeds" in arguments:
            return super().named_call(arguments, out)
        call = super().named_call(arguments | {"seeds": None}, out)  # these are a function's arguments
        if call.scalars.dropout_p:
            call = call._replace(tensors=_with_seeds(call.tensors, call.flags[:2]))
        return call

    def shape(self, call: Call) -> Shape:
        q, k, v = call.tensors[:3]
        *leading, queries, keys = scores_shape(q, k)
        check_rank("v", v, 2)
        if v.shape[-2] != keys:
            raise ValueError(f"v has shape {tuple(v.shape)}; expected {keys} rows, one for each key")
        if head_count(v) != head_count(k):
            raise ValueError(f"v has {head_count(v)} heads; expected {head_count(k)}, like k")
        if leading or v.dim() > 2:
            leading = [*broadcast("q and k", leading[:-1], "v", v.shape[:-3]), head_count(q)]
        return with_options((*leading, queries, v.shape[-1]), keys, q.dtype, self.given(call))

    def gradients(self, call: Call, result: Tensor | None, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        saving = _SAVING.call(call.tensors, (*call.flags, False), call.scalars, None, call.out_dtype)
        return _SAVING.gradients(saving, (None, None), (grad, None), needed)

    def growth(self, tensors: Sequence[Any], flags: Sequence[Any]) -> tuple[int, Hashable] | None:
        (q, k, v, key_mask, sinks, _, seeds), diagonal = tensors, flags[0]
        q_shape, k_shape, v_shape = q.shape, (*k.shape,), (*v.shape,)
        if len(q_shape) < 2 or len(k_shape) < 2 or len(v_shape) < 2 or (diagonal or 0) < 0:
            return None
        keys = k_shape[-2]
        if q_shape[-2] > _DECODING_QUERIES or not q_shape[-2] < keys == v_shape[-2] < _MAX_GROWN_KEYS:
            return None
        # A KV cache is either made anew by concatenation, or is the start of a longer buffer.
        rest = [q_shape, q.stride(), diagonal if diagonal is None else diagonal - keys, flags[1:]]
        rest += keys > TINY_KV_CACHE, keys > SHORT_KV_CACHE, keys > LONG_KV_CACHE
        rest += k_shape[:-2], k_shape[-1], k.is_contiguous() or k.stride()
        rest += v_shape[:-2], v_shape[-1], v.is_contiguous() or v.stride()
        if key_mask is not None:
            mask_shape = (*key_mask.shape,)
            rest += mask_shape[:-1], mask_shape[-1:] == (keys,), key_mask.is_contiguous() or key_mask.stride()
        for x in (sinks, seeds):
            if x is not None:
                rest += x.shape, x.stride()
        return keys, tuple(rest)


class _Saving(_CausalAttention):
    """`causal_attention`, and the statistics of its rows, from which the backward pass starts."""

    name = "_causal_attention_saving"
    schema = f"{_CausalAttention.schema}, bool by_token=False"
    results = 2
    core_ranks = (*_CausalAttention.core_ranks, 3)
    saves_result = spares_result = True

    def shape(self, call: Call) -> Shape:
        return by_token_shape(super().shape(call), call.flags.by_token)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        rows = by_token_shape(shape, call.flags.by_token)[:-1]
        return Output(shape, call.dtype), Output((*rows, 2), _wide(call.dtype))

    def form(self, call: Call, result: Tensor) -> Form:
        return super().form(call, _by_head(call, result))

    def axes(self, call: Call) -> Sequence[Axes]:
        *inputs, by_head, of_statistics = super().axes(call)
        return (*inputs, (None, "heads", None) if call.flags.by_token else by_head, of_statistics)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        (exact, statistics), weighing = reference(call), self.weighing(call)
        (claim,) = super().expected(call, lambda x: exact if x is call else reference(x)[0])
        log_sums, form = log_sum_exp(statistics, weighing), self.form(call, exact)
        bound = log_sum_error(form, weighing, log_sums).reshape(log_sums.shape)
        return [claim, Expectation(log_sums, bound, observe=lambda _, x: log_sum_exp(x, weighing))]

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        if result[0] is None:
            with torch.no_grad(), torch.autocast(call.tensors[0].device.type, enabled=False):
                result = apply(self, *call)
        result, grad = ((x if x is None else _by_head(call, x), y) for x, y in (result, grad))
        return tuple(attention_gradients(call, result, grad, needed[4]))


def _by_head(call: Call, x: Tensor) -> Tensor:
    return x.transpose(-2, -3) if call.flags.by_token else x


_CAUSAL_SOFTMAX = register(_CausalSoftmax())
_CAUSAL_PROBS = register(_CausalProbs())
_CAUSAL_ATTENTION = register(_CausalAttention())
_SAVING = register(_Saving())
