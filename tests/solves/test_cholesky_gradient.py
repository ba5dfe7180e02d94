"""The gradient of a large factorization, which is taken by halves."""

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._solves import cholesky_gradient


@pytest.fixture(autouse=True)
def formulas(monkeypatch):
    """Small matrices are halved too. It gives the orders that are left to the closed formula."""
    orders, formula = [], cholesky_gradient._by_formula

    def recorded(factor, grad):
        orders.append(factor.shape[-1])
        return formula(factor, grad)

    monkeypatch.setattr(cholesky_gradient, "WORTH_HALVING", 0)
    monkeypatch.setattr(cholesky_gradient, "HALVED_STEP", 2)
    monkeypatch.setattr(cholesky_gradient, "_by_formula", recorded)
    return orders


def positive(*shape, device=None):
    x = torch.randn(*shape, shape[-1], dtype=torch.float64, device=device)
    return x @ x.mT + torch.eye(shape[-1], device=device)


@pytest.mark.parametrize("upper", [False, True])
def test_it_is_pytorchs_and_symmetric_and_reads_one_triangle(upper, device, formulas):
    a = positive(2, 11, device=device).requires_grad_()
    grad, nan = torch.randn_like(a), torch.full_like(a, torch.nan)
    (want,) = torch.autograd.grad(torch.linalg.cholesky(a, upper=upper), a, grad)
    grad += nan.tril(-1) if upper else nan.triu(1)
    (got,) = torch.autograd.grad(tc.cholesky(a, upper=upper), a, grad)
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-12)
    assert torch.equal(got, got.mT) and formulas == [3, 2, 2, 2, 2]


def test_it_has_derivatives_and_batches(formulas):
    def factor(a):
        return tc.cholesky(a + a.mT)

    a = positive(5).requires_grad_()
    assert torch.autograd.gradcheck(factor, a, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(factor, a, check_batched_grad=True, fast_mode=True)
    assert set(formulas) == {2, 3}


def test_transforms_and_the_compiler_get_the_formula(formulas):
    def loss(a):
        return tc.cholesky_ex(a)[0].square().log1p().sum()

    a = positive(6).requires_grad_()
    (compiled,) = torch.autograd.grad(torch.compile(loss, backend="aot_eager", fullgraph=True)(a), a)
    transformed = torch.func.grad(loss)(a.detach())
    assert set(formulas) == {6}
    (want,) = torch.autograd.grad(loss(a), a)
    torch.testing.assert_close((compiled, transformed), (want, want))
