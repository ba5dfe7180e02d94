"""Compiles the kernels, and times them on one shape after another until the time is up."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Protocol

from .._jit import cache
from .._jit.spec import Card, Plan, Program
from .._products.kernels.costs import Costs
from .progress import Bar
from .shapes import REAL_DTYPES, Shape, odd_shapes, shapes
from .timings import Race
from .trials import plan_trials

# The programs of this many shapes are compiled. A later trial that needs a rarer one is left out.
_SCOUTED_SHAPES: dict[object, int] = {shapes: 64, odd_shapes: 256}


class Timer(Protocol):
    def load(self, program: Program) -> None: ...

    def microseconds(self, shape: Shape, works: Sequence[Plan]) -> list[float]: ...


def measure(
    timer: Timer, card: Card, costs: Costs, precisions: Sequence[str], seconds: float, seed: int, jobs: int
) -> Iterator[Race]:
    """Each precision gets the same share of the time for its tiles, and as much for its kernels."""
    loaded = _load(timer, _programs(card, costs, precisions, seed), card, jobs)
    streams = [draw(precision, seed) for draw, precision in _draws(precisions)]
    spent, count, bar = dict.fromkeys(streams, 0.0), 0, Bar("Timing")
    while sum(spent.values()) < seconds:
        stream, start = min(spent, key=spent.__getitem__), time.monotonic()
        shape = next(stream)
        works = {
            trial: work
            for trial, work in plan_trials(shape, card, costs).items()
            if all(launch.program in loaded for launch in work.launches)
        }
        if works:
            try:
                times = timer.microseconds(shape, list(works.values()))
            except RuntimeError as error:
                raise RuntimeError(f"timing {shape} failed: {error}") from error
            count += len(times)
            yield Race(shape, dict(zip(works, times, strict=True)))
        spent[stream] += time.monotonic() - start
        bar.show(sum(spent.values()) / seconds, f"{count} timings")


def _draws(precisions: Sequence[str]) -> Sequence[tuple[Callable[[str, int], Iterator[Shape]], str]]:
    return [(shapes, x) for x in precisions if x in REAL_DTYPES] + [(odd_shapes, x) for x in precisions]


def _programs(card: Card, costs: Costs, precisions: Sequence[str], seed: int) -> set[Program]:
    return {
        launch.program
        for draw, precision in _draws(precisions)
        for shape in itertools.islice(draw(precision, seed), _SCOUTED_SHAPES[draw])
        for work in plan_trials(shape, card, costs).values()
        for launch in work.launches
    }


def _load(timer: Timer, programs: set[Program], card: Card, jobs: int) -> set[Program]:
    bar, pool = Bar("Compiling"), ThreadPoolExecutor(jobs)
    bar.show(0, f"{len(programs)} programs, {jobs} at a time")
    try:
        slowest_first = sorted(programs, key=lambda program: not program.needs_cutlass)
        running: dict[Future[bytes], Program] = {
            pool.submit(cache.cubin, program, card.arch): program for program in slowest_first
        }
        for done, future in enumerate(as_completed(running), 1):
            future.result()
            timer.load(running[future])
            bar.show(done / len(programs), f"{done} of {len(programs)} programs")
    finally:
        pool.shutdown(cancel_futures=True)
    return programs
