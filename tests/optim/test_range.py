"""Gradients and coefficients beyond the range of float16, in which the iteration runs."""

import pytest
import torch

from tests.support.muon_cases import HARD, QUINTIC, error, exact_iteration, update_of
from trimat_cutlass.optim import Muon, orthogonalize
from trimat_cutlass.optim._schedule import Schedule

STACKED = {"matrices": "stacked"}
# Coefficients in use: with a safety factor, each maps the last one's range close to the end of its own.
POLAR_EXPRESS = [
    (8.1566, -22.4833, 15.8788),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]
SCHEDULES = {
    "none": [],
    "default": [QUINTIC] * 5,
    "steep": POLAR_EXPRESS,
    "polished": [QUINTIC] * 8 + [(2.0, -1.5, 0.5)] * 2,
    "twelve": [QUINTIC] * 11 + [(1.5, -0.5, 0.0)],
}


def both(grad, steps, **options):
    """Through the optimizer, which has fused kernels, and through the function."""
    group = STACKED if grad.dim() > 2 else None
    yield update_of(Muon, grad, group, ns_steps=len(steps), ns_coefficients=steps, **options)
    yield orthogonalize(grad, steps=len(steps), coefficients=steps, **options)


def assert_each_within(found, exact, bound):
    errors = (found.double() - exact).norm(dim=(-2, -1)) / exact.norm(dim=(-2, -1))
    assert (errors <= bound).all(), errors


def test_a_singular_value_may_grow_to_125(target):
    grad = torch.zeros(8, 8, device=target)
    grad[2, 3] = 1
    for found in both(grad, [(5, 0, 0)] * 3):
        assert torch.equal(found, 125 * grad)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
@pytest.mark.parametrize(
    "steps",
    [
        [(5.0, 0.0, 0.0)] * 20,
        [(3.0, 1.0, 0.5)] * 2,
        [(300.0, -300.0, 0.0), (0.01, 0.0, 0.0)],
        [(1.0, 1e5, -1e5)],
        [(1e-3, 0.0, 0.0)] * 5,
        [(0.0, 1.0, 0.0)] * 2,
        [(-2.0, 0.0, 0.0)] * 2,
        [(2.0, 0.0, 0.0), (1.0, 3.0, -0.75)],
    ],
    ids=["linear", "growing", "returning", "steep", "shrinking", "cubes", "largest value", "peak inside"],
)
def test_any_coefficients(steps, shape, target):
    grads = torch.stack([HARD[kind](*shape) for kind in ("gaussian", "power law")]).bfloat16().float()
    for found in both(grads.to(target), steps):
        assert_each_within(found.cpu(), exact_iteration(grads, steps), 2**-8)


def test_many_steps_raise_a_value_that_float16_would_lose(target):
    grad = torch.diag(torch.tensor([1, 2.0**-45], device=target))
    for found in both(grad, [(2.0, -1.5, 0.5)] * 50):
        torch.testing.assert_close(found, torch.eye(2, device=target), rtol=0, atol=2**-9)


@pytest.mark.parametrize("name", SCHEDULES)
def test_coefficients_in_use_stay_in_float16(name):
    assert Schedule.of(len(SCHEDULES[name]), SCHEDULES[name]).in_float16


@pytest.mark.parametrize("name", SCHEDULES)
def test_gradients_of_every_size(name, target):
    """Powers of two, closely spaced where the norm over eps passes from linear steps to curved ones."""
    sizes = 2.0 ** torch.tensor([-120, -100, -80, -70, *range(-60, -20, 2), 0, 50, 62, 70, 100, 125])
    grads = sizes.view(-1, 1, 1) * torch.randn(16, 48).bfloat16()
    exact = exact_iteration(grads, SCHEDULES[name])
    for found in both(grads.to(target), SCHEDULES[name]):
        assert_each_within(found.cpu(), exact, 0.02 if name in ("steep", "twelve") else 2**-7)


@pytest.mark.parametrize("size", [1e-16, 1e-25])
@pytest.mark.parametrize("kind", ["gaussian", "one row"])
def test_tiny_gradients_are_as_accurate_as_in_pytorch(size, kind, target):
    grad = size * HARD[kind](48, 192).to(target)
    exact = exact_iteration(grad)
    for found in both(grad, SCHEDULES["default"]):
        assert error(found, exact) <= error(update_of(torch.optim.Muon, grad), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [5, 6, 10])
def test_so_they_are_in_a_large_matrix(steps):
    grad = 1e-22 * torch.randn(4096, 8192, device="cuda")
    exact = QUINTIC[0] ** steps / 1e-7 * grad.double()
    for found in both(grad, [QUINTIC] * steps):
        assert error(found, exact) <= error(update_of(torch.optim.Muon, grad, ns_steps=steps), exact)


@pytest.mark.parametrize("steps", [SCHEDULES["default"], [(5.0, 0.0, 0.0)] * 2], ids=["float16", "float32"])
def test_without_eps_only_zero_is_not_normalised(steps, target):
    grads = torch.tensor([0, 2.0**-100]).view(2, 1, 1) * torch.randn(8, 24).bfloat16()
    for found in both(grads.to(target), steps, eps=0):
        assert found[0].eq(0).all()
        assert_each_within(found[1].cpu(), exact_iteration(grads[1], steps, eps=0), 2**-7)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_float64_keeps_its_range_in_orthogonalize(size, device):
    x = torch.randn(8, 24, dtype=torch.float64, device=device)
    assert_each_within(orthogonalize(size * x, eps=0), exact_iteration(x), 2**-7)


@pytest.mark.exhaustive
def test_it_compiles_whole_and_again_for_other_coefficients():
    torch.compiler.reset()
    grads = torch.tensor([1e-18, 1]).view(2, 1, 1) * torch.randn(8, 24)
    compiled = torch.compile(orthogonalize, backend="eager", fullgraph=True)
    for steps in ([(5.0, 0.0, 0.0)] * 3, SCHEDULES["polished"]):
        found = compiled(grads, steps=len(steps), coefficients=steps)
        assert_each_within(found, exact_iteration(grads, steps), 2**-7)
