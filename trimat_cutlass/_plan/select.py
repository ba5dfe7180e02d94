"""The one way to choose a kernel: score the candidates that a family lets through, and take the least."""

import math
from collections.abc import Iterable

from .._jit.spec import Card
from .kernel import Candidate, Kernel, P


def select(listed: Iterable[tuple[Kernel[P], str]], problem: P, card: Card) -> tuple[Candidate, str]:
    """The best candidate of the listed kernels, and the reason that its kernel was listed with.

    A kernel with no cost model is scored by its place: it wins if nothing before it could serve.
    """
    best, least = None, math.inf

    def to_beat() -> float:
        return least

    for kernel, reason in listed:
        if not problem.traits <= kernel.traits or kernel.limit(problem, card):  # `refusal`, without its words
            continue
        if kernel.candidates is None:
            return best or (Candidate(kernel.name, kernel.plan), reason)
        for candidate in kernel.candidates(problem, card, to_beat):
            if candidate.score < least:
                best, least = (candidate, reason), candidate.score
    assert best, "a list ends with a kernel that serves every problem"
    return best
