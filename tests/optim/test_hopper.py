"""Hopper's plan for the whole iteration."""

import pytest
import torch

from tests.support.exhaustive import only_exhaustive
from tests.support.muon_cases import QUINTIC, exact_iteration, take_muon_steps
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.validator import validate
from trimat_cutlass._products.kernels.symmetric import SymmetricArguments
from trimat_cutlass.optim import _hopper, _newton_schulz, orthogonalize
from trimat_cutlass.optim._schedule import Stage


@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (1, 768, 50304), (12, 768, 768), (16, 8192, 2048), (5000, 72, 16)]
)
def test_the_plan_is_valid(shape):
    card, size = Card.typical(90), 2 * shape[0] * shape[1] * shape[2]
    work = _hopper.plan(card, shape, [QUINTIC] * 5)
    validate(work, card, dict.fromkeys(work.pointers, size), work.pointers)
    assert work.workspace_bytes + 2 * size < 2e9


def test_every_small_shape_has_a_plan():
    for side in range(8, 840, 56):
        for shape in (1, side, side), (3, side, 1032), (2, 520, side):
            assert _hopper.plan(Card.typical(90), shape, [QUINTIC] * 2).launches


def test_the_sanitizers_steps_have_plans_on_each_tile(host_card):
    programs = []
    host_card.driver.on_launch = lambda seen: programs.append(seen.program)
    take_muon_steps(torch.float32, "cpu")
    labels = {x.label.split()[0] for x in programs if "symmetric" in x.entry}
    assert labels == {"256x256", "192x192", "128x128", "64x64"}


@pytest.mark.parametrize(
    "shape", [(64, 1024, 8192), only_exhaustive((64, 1024, 8256)), (1, 8256, 8256), (1, 16384, 8256)]
)
def test_the_kernel_gets_no_sum_that_would_drift(shape, host_card):
    host_card.driver.on_launch = lambda seen: lengths.extend(
        [seen.parameter(0, SymmetricArguments).engine.product.k] if "symmetric" in seen.program.entry else []
    )
    lengths, x = [], torch.empty(shape, dtype=torch.float16)
    _newton_schulz.iterate_scaled(x, None, [Stage(((0.0, 1.0, 1.0),), 1.0)])
    assert max(lengths, default=0) <= 8192 and (8192 in lengths) == (8192 in shape)


@pytest.mark.gpu
def test_a_long_gram_matrix_does_not_drift():
    """Its terms are all positive. At rank one, the step triples x."""
    # With fewer matrices, the sum would be split anyway, to fill the card.
    x = torch.rand(1, 2**18, dtype=torch.float16, device="cuda").expand(208, 8, -1)
    kept, found = (
        orthogonalize(x, steps=1, coefficients=step)[0].double().mean() for step in ((1, 0, 0), (1, 2, 0))
    )
    assert abs(found / kept / 3 - 1) < 2**-11


@pytest.mark.parametrize("shape", [(3, 24, 80), (3, 80, 24), (300, 16, 16), (1, 32, 96)])
@pytest.mark.parametrize("step", [QUINTIC, (1.5, -0.5, 0.0), (1.0, 0.0, 0.0), (1.0, 0.0, -0.25)])
def test_the_plan_takes_any_coefficients(shape, step, hopper, monkeypatch):
    monkeypatch.delattr(_newton_schulz, "_by_calls")
    monkeypatch.delattr(_newton_schulz, "_in_float32")
    monkeypatch.setattr(_hopper, "_BLOCK", (8, 16))
    x = torch.randn(shape, device=hopper)
    exact = exact_iteration(x, [step] * 4)
    found = orthogonalize(x, steps=4, coefficients=step).double()
    torch.testing.assert_close(found, exact, rtol=0, atol=0.02 * exact.abs().max().item())
