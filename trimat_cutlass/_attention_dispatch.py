"""Picks the kernel for softmax and attention: a pure function of the problem and the card."""

from ._attention_problem import Attention
from ._jit.spec import Card
from ._kernels import attention_plain
from ._plan import Choice, choose, serving

KERNELS = {kernel.name: kernel for kernel in (*attention_plain.KERNELS,)}


def choose_attention(problem: Attention, card: Card, forced: str | None = None) -> Choice:
    return choose(KERNELS, _default, problem, card, forced)


def attention_candidates(problem: Attention, card: Card) -> tuple[str, ...]:
    return serving(KERNELS, problem, card)


def _default(p: Attention, card: Card) -> tuple[str, str]:
    return "reference", "it takes any shape and stride"
