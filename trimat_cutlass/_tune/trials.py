"""The candidates that are timed against each other."""

import math
import random

from .._jit.spec import Card, Plan
from .._plan.builder import Builder
from .._plan.kernel import Candidate
from .._products.dispatch import KERNELS, MODELED, PRODUCTS
from .._products.kernels.split_k import splits_of
from .._products.problem import Product

_LONGEST_MICROSECONDS = 1500  # a longer call says no more, and takes the time of many short ones
_NEAR, _FAR = 1.6, 5.0  # times the least estimate
_MOST_NEAR, _MOST_FAR = 12, 3


def candidates(p: Product, card: Card) -> dict[str, tuple[str, Candidate]]:
    """All that the cost model scores, each with its kernel, by their row and their splits of k."""
    found = {}
    for kernel in map(KERNELS.__getitem__, MODELED):
        if kernel.candidates and kernel.refusal(p, card) is None:
            # One without features is made of other products, and takes its score from theirs.
            for x in (x for x in kernel.candidates(p, card, lambda: math.inf) if x.features):
                splits = splits_of(x.features)
                found[x.features[0].row + f" / {splits}" * (splits > 1)] = kernel.name, x
    return found


def plan_trials(p: Product, card: Card) -> dict[str, Plan]:
    """The default, a draw of those that are estimated to come near it, and a few others."""
    filtered = PRODUCTS.filtered(p, card)
    allowed = {key: x for key, (name, x) in candidates(p, card).items() if name not in filtered}
    keys = sorted(allowed, key=lambda key: allowed[key].score)
    if not keys or (least := allowed[keys[0]].score) > _LONGEST_MICROSECONDS:
        return {}
    near = [key for key in keys[1:] if allowed[key].score <= _NEAR * least + 1]
    far = [key for key in keys[1 + len(near) :] if allowed[key].score <= _FAR * least + 10]
    rng = random.Random(repr(p))
    drawn = (rng.sample(some, min(len(some), most)) for some, most in ((near, _MOST_NEAR), (far, _MOST_FAR)))
    return {key: plan_of(allowed[key], p, card) for some in (keys[:1], *drawn) for key in some}


def plan_of(candidate: Candidate, p: Product, card: Card) -> Plan:
    builder = Builder(card, p.POINTERS, p.SCALARS)
    candidate.plan(p, builder)
    return builder.finish()
