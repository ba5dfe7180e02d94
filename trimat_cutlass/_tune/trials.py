"""The ways to run one product that are timed against each other."""

import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._jit.spec import Card, Plan
from .._plan.builder import Builder
from .._plan.kernel import Kernel
from .._products import contest
from .._products.kernels import cutlass, sm80, sm90, strided
from .._products.kernels.costs import Costs, is_cutlass
from .._products.kernels.effort import own_terms, shared_terms
from .._products.kernels.engine import Engine, precision, row_name
from .._products.kernels.estimate import Demand, Estimate, Pace, Speed
from .._products.problem import Product
from .shapes import Shape

_ENGINES: tuple[Engine[Any], ...] = (sm90.ENGINE, sm80.ENGINE, strided.ENGINE)  # in dispatch's order
_LONGEST_MICROSECONDS = 1200  # a longer call says no more, and takes the time of many short ones
_OTHER_SPLITS = 2
# A tile or a split that is expected to take this many times the best is not worth a long timing.
_HOPELESS_TILE, _HOPELESS_SPLIT, _SHORT_MICROSECONDS = 3, 1.5, 150
_HOPELESS_KERNEL_MICROSECONDS = 20


class Entrant(NamedTuple):
    """A row of a table of costs, on one product."""

    table: str
    row: str
    pace: Callable[[Speed], Pace]
    kernel: Callable[[Pace, Estimate], Kernel[Product]]


class Trial(NamedTuple):
    table: str
    row: str
    splits: int


def entrants(p: Product, card: Card) -> Iterator[Entrant]:
    """CUTLASS's plan joins the table of the card's first engine, which is the one that it must beat."""
    engines = [engine for engine in _ENGINES if engine.kernels[0].refusal(p, card) is None]
    for engine in engines:
        for tile in engine.tiles[precision(p)]:
            if tile.covers(p):
                pace = functools.partial(_pace, tile, card, engine.straddling(p))
                kernel = functools.partial(engine.fixed_kernel, p, tile)
                yield Entrant(f"{engine.name} {precision(p)}", row_name(tile), pace, kernel)
    if rival := cutlass.rival(p, card):
        table = f"{engines[0].name} {precision(p)}"
        yield Entrant(table, rival.row, functools.partial(rival.pace, card), lambda *_: rival.kernel)


@functools.lru_cache(maxsize=1024)  # the fit asks for each many times
def _pace(tile: Any, card: Card, straddling: tuple[float, float], speed: Speed) -> Pace:
    return tile.pace(card, speed, straddling)


def plan_trials(shape: Shape, card: Card, costs: Costs) -> dict[Trial, Plan]:
    """Each tile unsplit, as `costs` would split it, and in a few other ways. Nothing, if the call is long.

    For an odd shape, each kernel of the contest.
    """
    p, rng = shape.product(), random.Random(repr(shape))
    if shape.layouts:
        return _plan_kernels(p, card, costs)
    demand, kernels, options = Demand(p), {}, []
    for entrant in entrants(p, card):
        if not is_cutlass(entrant.row):
            pace = entrant.pace(costs[entrant.table].rows[entrant.row])
            options.append((entrant, pace, demand.every_split(pace)))
    least: dict[str, float] = {}
    for entrant, _, estimates in options:
        least[entrant.table] = min(least.get(entrant.table, math.inf), min(estimates).microseconds)
    if min(least.values()) > _LONGEST_MICROSECONDS:
        return {}
    for entrant, pace, estimates in options:
        best = min(estimates)
        # The strided engine only has to be known where it comes near the others.
        to_match = (
            min(least.values()) if entrant.table.startswith(strided.ENGINE.name) else least[entrant.table]
        )
        longest = max(_HOPELESS_TILE * to_match, _SHORT_MICROSECONDS)
        others = [
            x for x in estimates[1:] if best < x and x.microseconds < _HOPELESS_SPLIT * best.microseconds
        ]
        for estimate in (estimates[0], best, *rng.sample(others, min(len(others), _OTHER_SPLITS))):
            if estimate.microseconds <= longest:
                kernels[Trial(entrant.table, entrant.row, estimate.splits)] = entrant.kernel(pace, estimate)
    if rival := cutlass.rival(p, card):
        kernels[Trial(options[0][0].table, rival.row, 1)] = rival.kernel
    return {trial: _work(kernel, p, card) for trial, kernel in kernels.items()}


def entries(p: Product, card: Card) -> dict[str, tuple[Kernel[Product], tuple[float, ...]]]:
    """Each kernel of the contest that can serve the product, with its terms."""
    entrants = list(contest.entrants(p, card))
    if not p.dtype.is_complex:  # The H100's prices also serve the cards that have no other engine.
        entrants.append(contest.SM80)
    shared, found = shared_terms(p), {x.name: x.enter(p, card) for x in entrants}
    return {name: (x[0], (*own_terms(x[1], card, shared), *shared)) for name, x in found.items() if x}


def _plan_kernels(p: Product, card: Card, costs: Costs) -> dict[Trial, Plan]:
    table, found = contest.table_name(precision(p)), entries(p, card)
    rows = costs[table].rows
    times = {name: rows[name].of_own(terms) for name, (_, terms) in found.items() if name in rows}
    longest = _HOPELESS_TILE * min(times.values()) + _HOPELESS_KERNEL_MICROSECONDS
    return {Trial(table, name, 1): _work(found[name][0], p, card) for name in times if times[name] <= longest}


def _work(kernel: Kernel[Product], p: Product, card: Card) -> Plan:
    builder = Builder(card, p.POINTERS, p.SCALARS)
    kernel.plan(p, builder)
    return builder.finish()
