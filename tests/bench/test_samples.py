"""Every operation's sample, in every form, agrees with its reference and with PyTorch."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.bench.support import CPU, H100
from tests.support.exhaustive import some
from trimat_cutlass._bench.case import PRECISIONS, Case
from trimat_cutlass._bench.families import RECIPES
from trimat_cutlass._bench.reference import TOLERANCES, errors
from trimat_cutlass._bench.runner import Runner
from trimat_cutlass._bench.timing import WallTimer
from trimat_cutlass._products import samples
from trimat_cutlass._torch.registration import OPERATIONS
from trimat_cutlass._torch.sample import ROLES, Variant, launches

every_operation = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def small_cases(recipe):
    """Every set of flags, with the precisions and the layouts taken in turn."""
    precisions = itertools.cycle(name for name, dtype in PRECISIONS.items() if dtype in recipe.dtypes)
    layouts = [((), ()), (ROLES, ()), (("a",), ("b", "out")), (("b",), ("a",))]
    for count, batch, layout in itertools.product(range(len(recipe.flags) + 1), (1, 2), layouts):
        for flags in itertools.combinations(recipe.flags, count):
            shape = (batch, 11, 5, 8)[: len(recipe.typical_sizes)]
            peers = ("eager", *recipe.strongest_peers)
            yield Case("", recipe.name, next(precisions), shape, Variant(flags, *layout), peers=peers)


def test_every_operation_has_a_sample():
    sampled = {next(small_cases(recipe)).sample().function.__name__ for recipe in RECIPES.values()}
    assert {OPERATIONS[x] for x in sampled} == {OPERATIONS[x] for x in tc.__all__ if x in OPERATIONS}


@every_operation
def test_the_call_its_peers_and_its_reference_agree(recipe, monkeypatch):
    monkeypatch.setattr(samples, "SLICE_ELEMENTS", 100)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for case in some(small_cases(recipe)):
        row = Runner(WallTimer(CPU), budget_ms=0.001).run(case)
        assert not row.failures and "eager" in row.errors, (case.call, row.failures)
        assert all(map(launches, case.sample().explain(H100, None))), case.call


@every_operation
def test_a_slightly_wrong_result_does_not_agree(recipe):
    for case in itertools.islice(small_cases(recipe), 0, None, 3):
        call, references, observe = case.sample(CPU).contender(None)
        results, tolerance = call(), TOLERANCES[case.precision]
        results = observe(*results) if isinstance(results, tuple) else observe(results)
        for result, reference in zip(results, references, strict=True):
            if reference.untouched:
                result.fill_(torch.nan)
                call()
            right, wrong = errors(reference, [result, result * (1 + 8 * tolerance)])
            assert right <= tolerance < wrong, case.call


def test_pytorchs_own_gradients_agree_where_a_tiny_head_cancels():
    sample = Case("", "causal_attention_backward", "bfloat16", (968, 13, 21, 2)).sample(CPU)
    for result, reference in zip(sample.eager.call(), sample.references, strict=True):
        assert errors(reference, [result])[0] <= TOLERANCES["bfloat16"]


@pytest.mark.parametrize("device", [CPU, torch.device("meta")])
def test_tensors_are_laid_out_as_the_variant_says(device):
    variant = Variant(("add",), column_major=("a", "out"), unaligned=("b", "out"))
    sample = RECIPES["gemm"].sample((2, 3, 4, 5), torch.float32, variant, device)
    layouts = [(x.shape, x.stride(), x.storage_offset()) for x in (*sample.args, sample.options(None)["out"])]
    result = ((2, 3, 4), (16, 1, 4), 1)
    assert layouts == [((2, 3, 5), (15, 1, 3), 0), ((2, 5, 4), (25, 5, 1), 1), result, result]


def test_a_long_float16_sum_stays_finite():
    row = Runner(WallTimer(CPU), budget_ms=0.001).run(Case("", "syrk", "float16", (1, 2, 70_000)))
    assert not row.failures
