"""The Newton-Schulz iteration against the same polynomials of the singular values."""

import pytest
import torch

from tests.support.muon_cases import HARD, QUINTIC, error, exact_by_products, exact_iteration, update_of
from trimat_cutlass.optim import Muon, _newton_schulz, orthogonalize

CUBIC = (1.5, -0.5, 0.0)


def assert_near(found, exact):
    """For well-conditioned matrices: every entry within 2% of the largest."""
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=0.02 * exact.abs().max().item())


def check_error(kind, shape, device, reference):
    # The iteration is chaotic, so that either side is lucky on some matrix. Hence the sum over a few.
    with device:
        grads = torch.stack([HARD[kind](*shape) for _ in range(4)])
    exact = reference(grads)
    theirs = torch.stack([update_of(torch.optim.Muon, grad) for grad in grads])
    for ours in (update_of(Muon, grads, {"matrices": "stacked"}), orthogonalize(grads)):
        assert error(ours, exact) <= 1.5 * error(theirs, exact)


@pytest.mark.sampled("kind", "target")
@pytest.mark.parametrize("shape", [(48, 192), (100, 35), (64, 64)])
@pytest.mark.parametrize("kind", HARD)
def test_the_error_is_within_one_and_a_half_of_pytorchs(kind, shape, target):
    check_error(kind, shape, target, exact_iteration)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(768, 3072), (8192, 2048), (1023, 1025)])
@pytest.mark.parametrize("kind", HARD)
def test_so_it_is_at_the_sizes_of_real_models(kind, shape):
    check_error(kind, shape, torch.device("cuda"), exact_by_products)


@pytest.mark.parametrize("size", [1e-5, 1, 1e6])
def test_the_size_is_divided_out_before_float16(size, target):
    x = size * torch.eye(2, device=target)
    for found in (orthogonalize(x), update_of(Muon, x)):
        torch.testing.assert_close(found, 1.108 * torch.eye(2, device=target), rtol=0.01, atol=0)


def test_a_norm_below_eps_is_not_raised_to_one(target):
    x = 1e-6 * torch.randn(8, 24, device=target)
    assert_near(orthogonalize(x, eps=0.1), exact_iteration(x, eps=0.1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(2, 3, 9, 40), (40, 9), (2, 1, 7), (7, 1), (1, 1)])
def test_any_batch_dtype_and_strides(shape, dtype, target):
    x = torch.randn(shape[::-1], device=target).to(dtype).permute(*reversed(range(len(shape))))
    before = x.clone()
    found = orthogonalize(x.requires_grad_())
    assert (found.dtype, found.requires_grad) == (dtype, False) and torch.equal(x, before)
    assert_near(found, exact_iteration(before))


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [QUINTIC],
        [QUINTIC, CUBIC],
        [(8.0, -22.0, 15.0), (4.0, -2.9, 0.52), CUBIC, QUINTIC, (1.875, -1.25, 0.375)],
        [CUBIC] * 12,
    ],
)
def test_coefficients_for_each_step(steps, target):
    x = torch.randn(2, 16, 64, device=target)
    assert_near(orthogonalize(x, steps=len(steps), coefficients=steps), exact_iteration(x, steps))


def test_matrices_do_not_see_each_other(target, monkeypatch):
    monkeypatch.setattr(_newton_schulz, "WORKSPACE_BYTES", 4000)
    x = torch.randn(7, 8, 24, device=target) * torch.logspace(-4, 8, 7, device=target).view(7, 1, 1)
    x[1], exact = 0, exact_iteration(x)
    x[4, 0, 0] = torch.nan
    found = orthogonalize(x)
    assert found[1].eq(0).all() and found[4].isnan().all()
    assert_near(found[[0, 2, 3, 5, 6]], exact[[0, 2, 3, 5, 6]])


def test_autocast_changes_nothing(device):
    x = torch.randn(9, 20, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        found = orthogonalize(x)
    assert torch.equal(found, orthogonalize(x))


def test_it_compiles_whole(device, exhaustive):
    torch.compiler.reset()  # Dynamo keeps one history of shapes for all decorated functions
    compiled = torch.compile(orthogonalize, backend="aot_eager", fullgraph=True)
    shapes = (2, 8, 24), (3, 9, 40), (4, 50, 7)  # from the second on, the sizes are symbolic
    for shape in shapes[: None if exhaustive else 1]:
        x = torch.randn(shape, device=device)
        assert_near(compiled(x), exact_iteration(x))


@pytest.mark.parametrize("shape", [(0, 3, 4), (0, 4), (2, 4, 0)])
def test_empty(shape):
    assert orthogonalize(torch.ones(shape)).shape == shape


@pytest.mark.parametrize(
    ("x", "options", "kind", "words"),
    [
        ([[1.0]], {}, TypeError, "type list"),
        (torch.ones(2, 2, dtype=torch.int32), {}, TypeError, "int32"),
        (torch.ones(2, 2, dtype=torch.complex64), {}, TypeError, "complex64"),
        (torch.ones(2), {}, ValueError, "2 or more dimensions"),
        (torch.ones(2, 2), {"steps": -1}, ValueError, "steps is -1"),
        (torch.ones(2, 2), {"coefficients": (1, 2)}, ValueError, "three numbers"),
        (torch.ones(2, 2), {"coefficients": [CUBIC] * 3}, ValueError, "3 triples .* expected 5"),
    ],
)
def test_bad_input(x, options, kind, words):
    with pytest.raises(kind, match=words):
        orthogonalize(x, **options)
