"""The fit finds the costs of a made-up card, well enough to choose for shapes that it never saw."""

import itertools
import statistics

import pytest

from tests.tune.made_up import MadeUpCard
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.validator import validate
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.kernels.costs import is_cutlass, shipped_costs
from trimat_cutlass._products.kernels.estimate import Speed
from trimat_cutlass._tune.fit import FEWEST_SHAPES, fields_by_table, improve
from trimat_cutlass._tune.prices import lineups_by_table
from trimat_cutlass._tune.shapes import DTYPES, MATRIX_BYTES, REAL_DTYPES, odd_shapes, shapes
from trimat_cutlass._tune.trials import plan_trials

HOPPER = Card.typical(90)


def outcome_of(made_up, table, count=80):
    fields = fields_by_table(made_up.timings(table.split()[1], count))[table]
    return improve(shipped_costs()[table], fields)


@pytest.mark.parametrize(
    ("capability", "table", "scale"),
    [(90, "sm90 16-bit", 1), (90, "sm90 float64", 1), (80, "sm80 tf32", 2), (89, "sm80 float64", 8)],
)
def test_the_fit_chooses_as_the_true_costs_would(capability, table, scale):
    made_up = MadeUpCard(Card.typical(capability), scale, spread=2)
    outcome = outcome_of(made_up, table)
    made_up.noise = 0
    fresh = fields_by_table(made_up.timings(table.split()[1], 80, seed=1))[table]
    before, after = (
        statistics.geometric_mean(field.slowdown(x.rows) for field in fresh)
        for x in (shipped_costs()[table], outcome.table)
    )
    assert outcome.table.tuned and not outcome.table.has_cutlass
    assert before > 1.02 and after < 1.005
    assert statistics.geometric_mean(outcome.fitted) < 1.01
    errors = [f.estimate(x, outcome.table.rows) / f.best for f in fresh for x in f.timings if wins(f, x)]
    assert 0.95 < statistics.median(errors) < 1.05


def wins(field, timing):
    return timing.microseconds == field.best and not is_cutlass(timing.row)


def test_costs_that_choose_perfectly_are_kept():
    outcome = outcome_of(MadeUpCard(HOPPER, noise=0), "sm90 tf32", 40)
    assert outcome.table is shipped_costs()["sm90 tf32"]
    assert max(outcome.before) == 1 and len(outcome.fitted) == len(outcome.before)


def test_too_few_shapes_change_nothing():
    outcome = outcome_of(MadeUpCard(HOPPER, spread=3), "sm90 tf32", FEWEST_SHAPES - 1)
    assert outcome.table is shipped_costs()["sm90 tf32"] and not outcome.fitted


def test_a_cutlass_plan_that_wins_gets_its_costs():
    made_up = MadeUpCard(Card.typical(86), scale=3, cutlass=Speed(3, 1.2, 1.2, 3))
    speeds = outcome_of(made_up, "sm80 float32").table.rows
    for operation in ("trmm", "gemm"):
        assert speeds[f"cutlass_sm80 {operation} 64x64"].block == pytest.approx(1.2, rel=0.1)


@pytest.mark.parametrize("card", [Card.typical(sm) for sm in (86, 90)], ids=lambda card: card.arch)
@pytest.mark.parametrize("precision", REAL_DTYPES)
def test_the_trials_fit_the_pool_and_cover_every_tile_and_todays_choice(card, precision):
    def launched(work):
        return [launch._replace(arguments=bytes(launch.arguments)) for launch in work.launches]

    seen, structures = set(), set()
    for shape in itertools.islice(shapes(precision, 0), 48):
        works = plan_trials(shape, card, shipped_costs())
        extents = {slot: count * DTYPES[precision].itemsize for slot, count in shape.elements.items()}
        assert max(extents.values()) <= MATRIX_BYTES
        for work in works.values():
            validate(work, card, extents, ["d"])
            assert not any(launch.program.entry == "trimat_pack" for launch in work.launches)
        if works:
            assert launched(PRODUCTS.choose(shape.product(), card, "sm80").plan) in map(
                launched, works.values()
            )
        seen.update(works)
        structures.add(shape.structure)
    for engine in ("sm80", "sm90") if card == HOPPER else ("sm80",):
        table = f"{engine} {precision}"
        rows = {row for row in shipped_costs()[table].rows if not is_cutlass(row)}
        assert rows <= {trial.row for trial in seen if trial.table == table}
    assert len({trial.splits for trial in seen}) > 5 and any(is_cutlass(trial.row) for trial in seen)
    assert len(structures) >= 4


@pytest.mark.parametrize(("capability", "precision"), [(90, "16-bit"), (86, "float64"), (90, "complex64")])
def test_fitted_prices_choose_as_the_true_ones_would(capability, precision):
    made_up, name = MadeUpCard(Card.typical(capability), spread=3), f"kernels {precision}"
    timed, fresh = (
        lineups_by_table(made_up.timings(precision, count, seed, odd_shapes))[name]
        for seed, count in enumerate((500, 200))
    )
    before, after = (
        statistics.geometric_mean(lineup.slowdown(table.rows) for lineup in fresh)
        for table in (shipped_costs()[name], improve(shipped_costs()[name], timed).table)
    )
    assert before > 1.03 and after < 1.01


@pytest.mark.parametrize("precision", DTYPES)
def test_the_odd_shapes_fit_the_pool_and_time_every_kernel_that_has_prices(precision):
    seen = set()
    for shape in itertools.islice(odd_shapes(precision, 0), 256):
        extents = {slot: count * DTYPES[precision].itemsize for slot, count in shape.elements.items()}
        assert max(extents.values()) <= MATRIX_BYTES
        for trial, work in plan_trials(shape, HOPPER, shipped_costs()).items():
            validate(work, HOPPER, extents, ["d"])
            seen.add(trial.row)
    assert seen == set(shipped_costs()[f"kernels {precision}"].rows)
