"""Every way in which two batch dimensions can broadcast, around matrices of one row or column.

These are the calls whose batch is folded into rows or columns.
"""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import NAN, assert_same, integers, plain
from trimat_cutlass._products import problem
from trimat_cutlass._torch import call_cache

BATCHES = [(1, 1), (2, 1), (1, 3), (2, 3)]


def test_a_batch_that_only_c_has(target):
    x = torch.tensor([1.0, 2.0], device=target).view(2, 1, 1, 1) * torch.ones(4, device=target)
    for kernel in tc.explain(tc.gemm, x, x.new_ones(4, 1), x.new_zeros(2, 3, 1, 1)).candidates:
        if not kernel.startswith("cutlass"):  # seconds to compile, and fed by the same description
            result = tc.gemm(x, x.new_ones(4, 1), x.new_zeros(2, 3, 1, 1), kernel=kernel)
            assert result.flatten().tolist() == [4, 4, 4, 8, 8, 8], kernel


@pytest.mark.parametrize("op", [tc.gemm, tc.trmm, tc.causal_scores])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 2), (2, 1)])
def test_expanded_operands_and_their_gradients(target, op, m, n):
    options = {"scale": 1.0, "fill": 0.0} if op is tc.causal_scores else {}
    for first, second in itertools.product(BATCHES, repeat=2):
        shapes = (*first, m, 4), (*second, *((n, 4) if options else (4, n)))
        leaves = [integers(*shape, device=target).requires_grad_() for shape in shapes]
        inputs = leaves[0].expand(2, 3, -1, -1), leaves[1]
        actual, expected, grad = op(*inputs, **options), plain(op)(*inputs, **options), integers(2, 3, m, n)
        assert_same(actual, expected, shapes)
        with torch.no_grad():
            assert_same(op(*inputs, **options, out=torch.full_like(actual, NAN)), expected, shapes)
        gradients = (torch.autograd.grad(x, leaves, grad.to(target)) for x in (actual, expected))
        for x, y in zip(*gradients, strict=True):
            assert_same(x, y, shapes)


@pytest.mark.parametrize("place", ["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_verify_finds_a_fault_of_planning(request, monkeypatch, place):
    if place == "host_card":
        request.getfixturevalue(place)
    a, b = (integers(3, 4, 4, device="cuda" if place == "cuda" else "cpu") for _ in range(2))
    fit_batch = problem.fit_batch

    def with_one_a_for_all(sizes, matrices):
        return fit_batch(sizes, [matrices[0]._replace(batch_strides=(0,)), *matrices[1:]])

    call_cache.clear()
    monkeypatch.setattr(problem, "fit_batch", with_one_a_for_all)
    report = tc.verify(tc.trmm, a, b)
    call_cache.clear()
    assert not report.passed


def test_a_narrow_batch_is_folded_into_one_product(target):
    large = torch.empty(1024, 1024, device="meta"), torch.empty(1000, 1024, 4, device="meta")
    assert tc.explain(tc.trmm, *large, arch="sm_90").kernel == "folded"
    a, b = (integers(*shape, dtype=torch.float32, device=target) for shape in ((40, 40), (2, 5, 40, 3)))
    out = torch.full_like(b, NAN)
    tc.trmm(a, b, out=out, kernel="folded" if call_cache.card_of(target) else None)
    assert_same(out, a.cpu().tril() @ b.cpu())
