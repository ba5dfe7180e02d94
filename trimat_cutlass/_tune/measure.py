"""Compiles the kernels, and times them on one product after another until the time is up."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from tqdm import tqdm
from tqdm.contrib.concurrent import thread_map

from .._jit import cache
from .._jit.spec import Card, Plan, Program
from .._products.problem import Product
from .shapes import products
from .timings import Timed
from .trials import plan_trials

# The programs of so many products of each precision are compiled. Trials that need rarer ones are left out.
_SCOUTED = 160


class Timer(Protocol):
    def microseconds(self, p: Product, plans: Sequence[Plan]) -> list[float]: ...


def measure(
    timer: Timer, card: Card, precisions: Sequence[str], seconds: float, seed: int, jobs: int
) -> Iterator[Timed]:
    """Each precision gets the same share of the time."""
    scouted = (p for x in precisions for p in itertools.islice(products(x, seed), _SCOUTED))
    programs = {x.program for p in scouted for plan in plan_trials(p, card).values() for x in plan.launches}
    _compile(programs, card, jobs)
    spent = dict.fromkeys((products(x, seed) for x in precisions), 0.0)
    with tqdm(total=seconds, desc="Timing", bar_format="{l_bar}{bar}| {elapsed}") as bar:
        while (total := sum(spent.values())) < seconds:
            bar.update(total - bar.n)
            stream, start = min(spent, key=spent.__getitem__), time.monotonic()
            trials = plan_trials(p := next(stream), card).items()
            if plans := {
                key: plan for key, plan in trials if all(x.program in programs for x in plan.launches)
            }:
                yield Timed(p, dict(zip(plans, timer.microseconds(p, [*plans.values()]), strict=True)))
            spent[stream] += time.monotonic() - start


def _compile(programs: set[Program], card: Card, jobs: int) -> None:
    slowest_first = sorted(programs, key=lambda program: not program.needs_cutlass)
    thread_map(lambda x: cache.cubin(x, card.arch), slowest_first, max_workers=jobs, desc="Compiling")
