"""Splits attention by sequences and heads, where copies of all operands would take too much memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._plan.matrix import Matrix, batch_halves
from .problem import Attention, Backward


def split(p: Attention) -> list[Attention]:
    return [_part(p, *half) for half in _halves(p.batch, p.batch)]


def split_backward(g: Backward) -> list[Backward]:
    """The query heads of a group stay together, since the gradients of their keys and values are sums."""
    return [
        replace(g, forward=_part(g.forward, batch, part), **_parts(g, g.OWN_POINTERS, part))
        for batch, part in _halves(g.forward.batch, g.forward.batch[:-1])
    ]


def _halves(batch: tuple[int, ...], free: tuple[int, ...]) -> list[Any]:
    return next((batch_halves(batch, axis) for axis, size in enumerate(free) if size > 1), [])


def _part(p: Attention, batch: tuple[int, ...], part: Callable[[Matrix], Matrix]) -> Attention:
    return replace(p, batch=batch, raw=None, **_parts(p, p.POINTERS, part))


def _parts(problem: object, slots: tuple[str, ...], part: Callable[[Matrix], Matrix]) -> dict[str, Any]:
    return {slot: part(x) for slot in slots if (x := getattr(problem, slot))}
