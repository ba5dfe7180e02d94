"""The gradient of a factorization: its plans, by formula, halves and columns, and its own derivatives."""

import functools
import random

import pytest
import torch

import trimat_cutlass as tc
from tests.solves.test_kernels import BATCHES, laid_out
from tests.solves.test_stability import JITTERS, matrices
from tests.support.product_ops import INF, NAN, assert_same
from tests.support.solve_ops import assert_close, hidden, rbf_matrix, well_conditioned
from trimat_cutlass._solves.cholesky_gradient import _cholesky_gradient
from trimat_cutlass._solves.kernels import gradient, small
from trimat_cutlass._torch import call_cache
from trimat_cutlass._torch.sample import launches

F32, F64 = torch.float32, torch.float64


@pytest.fixture(params=["formula", "halves", "columns"])
def method(request, monkeypatch, early_recursion):
    if request.param == "columns":
        monkeypatch.setattr(gradient, "STRIP_ORDER", 32)
        monkeypatch.setattr(gradient, "_MOST_COLUMNS", 3)
    if request.param != "formula":
        monkeypatch.setattr(gradient, "RECURSIVE_BYTES", 0)
        monkeypatch.setattr(small, "most_gradient_order", lambda dtype: 16)


def pytorchs(a, grad, upper=False):
    a = a.detach().requires_grad_()
    return torch.autograd.grad(torch.linalg.cholesky(a, upper=upper), a, grad)[0]


def exact(factor, grad):
    factor, grad = torch.broadcast_tensors(factor.cpu().double().tril(), grad.cpu().double())
    return pytorchs(factor @ factor.mT, grad)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [F32, F64, torch.bfloat16], ids=str)
def test_it_is_pytorchs_and_symmetric_and_reads_only_triangles(card, method, dtype):
    rng = random.Random(str(dtype))
    for n in (1, 2, 8, 9, 16, 17, 32, 33, 64, 70, 141):
        batches = rng.choice(BATCHES if n < 100 else BATCHES[:3])
        factor = torch.linalg.cholesky(well_conditioned(*batches[0], n)).to(dtype)
        grad = torch.randn(*batches[1], n, n).to(dtype)
        layouts = rng.choices(("rows", "columns", "padded", "spaced"), k=2)
        given = [laid_out(hidden(x), kind, card)[0] for x, kind in zip((factor, grad), layouts, strict=True)]
        result = _cholesky_gradient(*given)
        assert_close(result, exact(factor, grad), (n, batches, layouts))
        assert_same(result, result.mT)


@pytest.mark.parametrize("upper", [False, True])
def test_the_backward_pass_is_one_call_also_from_an_expanded_gradient(host_card, upper):
    a = well_conditioned(2, 20).requires_grad_()
    tc.cholesky(a, upper=upper).sum().backward()
    assert_close(a.grad, pytorchs(a, torch.ones_like(a), upper))
    assert len(host_card.launched) == 2


def test_halves_end_in_block_columns_whose_solves_take_one_launch_each(monkeypatch):
    orders, a = [], torch.empty(8400, 8400, device="meta")
    formula = gradient._by_formula
    monkeypatch.setattr(gradient, "_by_formula", lambda *x: (orders.append(x[1].rows), formula(*x)))
    tc.explain(_cholesky_gradient, a, a, arch="sm_90")
    assert orders == [656, 576]
    plan = launches(tc.explain(_cholesky_gradient, *[a[:4096, :4096]] * 2, arch="sm_90"))
    assert [x.program.entry for x in plan if "solve" in x.program.entry] == ["trimat_solve_strips"] * 16


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("dtype", JITTERS, ids=str)
def test_a_kernel_s_hyperparameter_gets_as_accurate_a_gradient_as_from_pytorch(card, method, dtype):
    """Its terms cancel, and so must their errors. For a scale it is known: the factor goes by its root."""
    n, errors = 200, {tc.cholesky: 0, torch.linalg.cholesky: 0}
    a = rbf_matrix(n, JITTERS[dtype], dtype).to(card)
    for weights in torch.randn(8, n, n, dtype=dtype).tril().to(card):
        for factorize in errors:
            factor = factorize(leaf := a.clone().requires_grad_())
            (found,) = torch.autograd.grad(factor, leaf, weights)
            errors[factorize] += abs((found.double() * a).sum() - (factor.double() * weights).sum() / 2)
    assert errors[tc.cholesky] <= 4 * errors[torch.linalg.cholesky]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", JITTERS, ids=str)
def test_verify_passes_on_ill_conditioned_factors(target, method, dtype):
    for a in matrices(100, dtype):
        factor = torch.linalg.cholesky(a)
        smooth = torch.cholesky_solve(a[:, 50:51] + 1e-3, factor)
        for grad in (
            torch.randn_like(a),
            factor.diagonal().reciprocal().diag(),
            smooth @ (smooth.mT @ factor),
        ):
            assert tc.verify(_cholesky_gradient, factor.to(target), grad.to(target))


@pytest.mark.parametrize("dtype", [torch.float16, F32, F64], ids=str)
def test_verify_tells_right_from_wrong(monkeypatch, dtype):
    tensors, run = (well_conditioned(20).to(dtype), torch.randn(20, 20).to(dtype)), call_cache.run
    assert tc.verify(_cholesky_gradient, *tensors)

    def spoiled(fault, operation, call):
        result = run(operation, call)
        result[-1, -1] += fault * result.abs().max()
        return result

    for fault in (NAN, INF, torch.finfo(dtype).eps * (32 if dtype.itemsize == 2 else 1024)):
        monkeypatch.setattr(call_cache, "run", functools.partial(spoiled, fault))
        assert not tc.verify(_cholesky_gradient, *tensors), fault


def test_it_has_derivatives_of_two_orders_in_both_modes_and_batches():
    tensors = well_conditioned(2, 1, 3).requires_grad_(), torch.randn(2, 3, 3, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(
        _cholesky_gradient, tensors, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(_cholesky_gradient, tensors, check_fwd_over_rev=True, fast_mode=True)
    torch.library.opcheck(torch.ops.trimat_cutlass._cholesky_gradient.default, (*tensors, None, None))


@pytest.mark.gpu
@pytest.mark.parametrize("jitter", [1e-2, 1.0])
def test_a_large_one_is_as_accurate_as_pytorch_s(jitter):
    """On Hopper, its largest products are by 3xFP16."""
    n = 8192
    points = torch.randn(n, 8, device="cuda", dtype=F64) / 2
    a = (torch.cdist(points, points).square_().div_(-2).exp_() + jitter * torch.eye(n, device="cuda")).float()
    grad = torch.randn_like(a).tril_()
    expected, leaf = pytorchs(a.double(), grad.double()), a.clone().requires_grad_()
    found = torch.autograd.grad(tc.cholesky(leaf), leaf, grad)[0], pytorchs(a, grad)
    ours, theirs = ((x - expected).norm() for x in found)
    assert ours <= 4 * theirs
