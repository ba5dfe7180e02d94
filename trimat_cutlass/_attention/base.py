"""What softmax, probabilities and attention share: their lowering, `torch` kernel and expectation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.family import Family
from .._torch.call_cache import tf32_allowed
from .._torch.operation import Axes, Call, Expectation, KernelOperation, Lowering
from .bounds import error_bound
from .form import Form, Weighing, caps, seen_product
from .problem import Kind, describe_attention

_SLOTS = {"scores": "q", "segment_ids": "documents", "grad": "grad_out", "result": "out"}
_BY_HEAD = ("heads", None, None)
_AXES = {"key_mask": (None,), "segment_ids": (None,), "sinks": ("heads",), "seeds": ("heads", None)}


class WeighingOperation(KernelOperation):
    """Either pass. Its scalars are `scale`, `softcap` and `dropout_p`, or the first of them."""

    def given(self, call: Call) -> dict[str, Any]:
        """The arguments by name."""
        names = [name for name, _ in self.tensors + self.flags + self.scalars]
        return dict(zip(names, (*call.tensors, *call.flags, *call.scalars), strict=True))

    def weighing(self, call: Call) -> Weighing:
        q = self.given(call).get("q")
        return Weighing() if q is None else Weighing.of(q.shape[-1], q.dtype, *call.scalars)

    def variant(self, scalars: tuple[Any, ...]) -> object:
        if len(scalars) < 2:
            return None
        softcap, dropout_p = scalars[1], scalars[2] if len(scalars) > 2 else 0
        cap = softcap is None or (
            0 < softcap < math.inf,
            caps(softcap, torch.float32),
            caps(softcap, torch.float64),
        )
        return cap, dropout_p == 0, 0 <= dropout_p <= 1

    def lowering(
        self, call: Call, problem: Any, views: dict[str, Tensor], results: Sequence[str]
    ) -> Lowering:
        """`views` are by slot, and `results` are the slots of the results."""
        slots = [*(_SLOTS.get(name, name) for name, _ in self.tensors), *results]
        sources = [(slots.index(slot), views[slot]) if slot in views else None for slot in problem.POINTERS]
        if not call.scalars:
            return Lowering(problem, sources, Weighing)
        # Warm calls ask again and again.
        weighing = functools.partial(Weighing.of, views["q"].shape[-1], views["q"].dtype)
        return Lowering(problem, sources, functools.lru_cache(4)(weighing))


class AttentionOperation(WeighingOperation):
    """A forward pass. A second result holds the statistics of the rows."""

    kind: Kind
    stay_wide = ("sinks",)

    def form(self, call: Call, result: Tensor) -> Form:
        return Form.of(self.given(call), result)

    def axes(self, call: Call) -> Sequence[Axes]:
        return (*(_AXES.get(name, _BY_HEAD) for name, _ in self.tensors), *[_BY_HEAD] * self.results)

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        form = self.form(call, results[0])
        views = form.tensors | (
            {"statistics": results[1].view(*form.out.shape[:-1], 2)} if results[1:] else {}
        )
        problem = describe_attention(
            self.kind, views, form.diagonal, form.window, form.is_capped, tf32_allowed(form.q.dtype)
        )
        return self.lowering(call, problem, views, ("out", "statistics"))

    def family(self) -> Family[Any]:
        from .dispatch import ATTENTION

        return ATTENTION

    def compute(self, call: Call, *results: Tensor) -> None:
        form, weighing = self.form(call, results[0]), self.weighing(call)
        dtype = torch.promote_types(form.out.dtype, torch.float32)
        k = None if form.k is None else form.k.to(dtype)
        v = None if form.v is None else form.without_masked(form.v).to(dtype)
        value = form.out.new_zeros(form.out.shape)
        statistics = results[1].view(*form.out.shape[:-1], 2) if results[1:] else None
        if statistics is not None:  # for the rows that lie in no block
            nothing = torch.full_like(statistics[..., :1], -math.inf)
            statistics.copy_(_statistics(form.with_sinks(nothing, form.whole.rows), weighing.scale))
        for block in form.blocks():
            q = form.q[..., block.rows, :].to(dtype)
            scores = q[..., block.keys] if k is None else form.scores(q @ k[..., block.keys, :].mT, weighing)
            weights, masked = form.softmax(scores, block)
            if statistics is not None:
                statistics[..., block.rows, :] = _statistics(masked, weighing.scale)
            if v is None:
                value[..., block.rows, block.keys] = weights
            else:
                sums = seen_product(
                    form.dropped(weights, block, weighing), form.visible(block), v[..., block.keys, :]
                )
                value[..., block.rows, :] = sums.masked_fill_(masked.isneginf().all(-1, keepdim=True), 0)
        form.out.copy_(value)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        exact = reference(call)
        form, magnitude = self.form(call, exact), None
        if form.v is not None:
            q, k, v, *others = call.tensors
            magnitude = self.form(call, reference(call._replace(tensors=(q, k, v.abs(), *others)))).out
        bound = error_bound(form, self.weighing(call), call.dtype, magnitude)
        return [Expectation(exact, self.like_result(call, bound, exact))]

    def like_result(self, call: Call, x: Tensor, result: Tensor) -> Tensor:
        """From the layout of the form's `out` back to that of the result."""
        laid_out = x.new_empty(result.shape)
        self.form(call, laid_out).out.copy_(x)
        return laid_out


def _statistics(scores: Tensor, scale: float) -> Tensor:
    """See attention/attention.cuh."""
    top = scores.amax(-1, keepdim=True)
    top = top.masked_fill(top.isneginf() | (scale == 0), 0)
    return torch.cat([top / (scale or 1), (scores - top).exp_().sum(-1, keepdim=True)], -1)
