"""The fit finds the coefficients of a made-up card, and the shipped ones suit the timings that are kept."""

import itertools
import math
import statistics
from pathlib import Path

import pytest

from tests.tune.made_up import MadeUpCard
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.validator import validate
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.profiles import shipped_profile
from trimat_cutlass._tune import fit
from trimat_cutlass._tune.shapes import DTYPES, MATRIX_BYTES, products
from trimat_cutlass._tune.timings import read_timings
from trimat_cutlass._tune.trials import candidates, plan_of, plan_trials

HOPPER = Card.typical(90)
KEPT = Path(__file__).parents[2] / "tuning"


def mean_slowdown(samples, table):
    return statistics.geometric_mean(sample.slowdown(table) for sample in samples)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize(("capability", "precision"), [(90, "float32"), (80, "16-bit"), (89, "float64")])
def test_the_fit_chooses_nearly_as_the_true_coefficients_would(capability, precision, monkeypatch):
    monkeypatch.setattr(fit, "_ITERATIONS", 80)
    made_up, shipped = MadeUpCard(Card.typical(capability)), shipped_profile().tables[precision]
    fitted = fit.fit(shipped, made_up.samples(precision, 250))
    made_up.noise = 0
    unseen = made_up.samples(precision, 120, seed=1)
    assert mean_slowdown(unseen, shipped) > 1.03 and mean_slowdown(unseen, fitted) < 1.012
    assert fitted.keys() == shipped.keys()


def test_kept_rows_stay_while_the_others_move(monkeypatch):
    monkeypatch.setattr(fit, "_ITERATIONS", 3)
    shipped = shipped_profile().tables["float32"]
    fitted = fit.fit(shipped, MadeUpCard(HOPPER).samples("float32", 30), kept={"sm80_small_16x16"})
    assert fitted["sm80_small_16x16"] == shipped["sm80_small_16x16"] and fitted["direct"] != shipped["direct"]


@pytest.mark.parametrize("name", ["h200", "h200_random"])
def test_the_shipped_coefficients_choose_well_on_the_kept_timings(exhaustive, name):
    """It fails when a kernel's features change and the coefficients are not fitted again."""
    card, _, timed = read_timings(KEPT / f"{name}.jsonl.xz")
    slowdowns = [
        sample.slowdown(shipped_profile().tables[x.product.precision])
        for x in timed[:: 3 if exhaustive else 15]
        if (sample := fit.Sample.of(x, card))
    ]
    assert len(slowdowns) > 900 and statistics.geometric_mean(slowdowns) < 1.025
    assert sum(x > 1.25 for x in slowdowns) < 0.02 * len(slowdowns)


@pytest.mark.parametrize("precision", DTYPES)
def test_every_row_is_shipped_and_pruning_loses_no_winner(precision):
    rows, excesses = set(), []
    for p in itertools.islice(products(precision, 0), 320):
        found, filtered = candidates(p, HOPPER).values(), PRODUCTS.filtered(p, HOPPER)
        rows.update(launch.row for _, x in found for launch in x.features)
        least = min((x.score for name, x in found if name not in filtered), default=math.inf)
        excesses.append(PRODUCTS.pick(p, HOPPER)[0].score / least)
    assert rows == set(shipped_profile().tables[precision])
    assert max(excesses) < 1.02


@pytest.mark.sampled(at_most=3)
@pytest.mark.parametrize("card", [Card.typical(sm) for sm in (86, 90)], ids=lambda card: card.arch)
@pytest.mark.parametrize("precision", DTYPES)
def test_the_trials_are_valid_and_begin_with_the_default(card, precision):
    def launched(plan):
        return [launch._replace(arguments=bytes(launch.arguments)) for launch in plan.launches]

    keys = set()
    for p in itertools.islice(products(precision, 0), 40):
        extents = {x.slot: x.pointer(p.batch).size for x in (p.a, p.b, p.c, p.d) if x}
        assert max(extents.values()) <= MATRIX_BYTES
        keys.update(plans := plan_trials(p, card))
        for plan in plans.values():
            validate(plan, card, extents, ["d"])
        if plans and (default := PRODUCTS.pick(p, card)[0]).features:
            assert launched(plan_of(default, p, card)) == launched(next(iter(plans.values())))
    assert len({key.partition(" / ")[2] for key in keys}) > 3
