"""Factorizations and inverses whose `out` is their input."""

import pytest
import torch

import trimat_cutlass as tc
from tests.support.switch import factor, positive
from trimat_cutlass._solves import cholesky
from trimat_cutlass._torch import call_cache

TOLERANCES = {torch.bfloat16: 2**-7, torch.float32: 1e-5, torch.float64: 1e-13}


@pytest.fixture
def no_temporary(monkeypatch):
    call_cache.clear()
    monkeypatch.setattr(call_cache, "_indirectly", lambda *args: pytest.fail("it went through a temporary"))
    yield
    call_cache.clear()


def check_factor(a, upper, kernel=None):
    want, info = torch.linalg.cholesky(a.double(), upper=upper), a.new_ones(a.shape[:-2], dtype=torch.int32)
    unread = torch.ones_like(a, dtype=torch.bool).triu(1)
    version = a.masked_fill_(unread.mT if upper else unread, torch.nan)._version
    assert tc.cholesky_ex(a, upper=upper, out=(a, info), kernel=kernel).L is a
    torch.testing.assert_close(a.double(), want, rtol=0, atol=2 * TOLERANCES[a.dtype])
    assert not info.any() and a._version > version


@pytest.mark.parametrize(("order", "upper"), [(5, False), (130, False), (130, True)])
def test_cholesky(order, upper, target, no_temporary):
    check_factor(positive(2, order, device=target), upper)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("order", "kernel"), [(300, "reference"), (1000, None), (9001, None)])
def test_cholesky_on_every_path(order, kernel, dtype, no_temporary):
    check_factor(positive(order, device="cuda").to(dtype), order == 1000, kernel)


def test_cholesky_inverse(target, no_temporary):
    lower = factor(5000 if target.type == "cuda" else 70, device=target)
    want = torch.cholesky_inverse(lower.double())
    torch.testing.assert_close(tc.cholesky_inverse(lower, out=lower).double(), want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("is_large", [False, True])
def test_cholesky_that_raises_loses_nothing(is_large, target, monkeypatch):
    monkeypatch.setattr(cholesky, "_MOST_TEMPORARY_BYTES", 0 if is_large else 2**20)
    a = torch.tensor([[4.0, 9], [2, -1]], device=target)
    for out in (torch.full_like(a, 7), a):
        before = out.clone()
        with pytest.raises(torch.linalg.LinAlgError):
            tc.cholesky(a, out=out)
        assert torch.equal(out, before)
    a[1, 1] = 10
    assert tc.cholesky(a, out=a) is a and a.tolist() == [[2, 0], [1, 3]]


@pytest.mark.gpu
def test_a_large_cholesky_in_place_takes_little_of_the_card():
    a = positive(8192, device="cuda")
    want = tc.cholesky(a)
    torch.cuda.reset_peak_memory_stats()
    assert tc.cholesky(a, out=a) is a
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < a.nbytes / 4
    assert torch.equal(a, want)


def test_an_out_that_overlaps_in_another_way_gets_the_factor_too(target):
    a = positive(6, device=target)
    want = torch.linalg.cholesky(a.double()).float()
    torch.testing.assert_close(tc.cholesky_ex(a, out=(a.mT, a.new_ones((), dtype=torch.int32))).L, want)
