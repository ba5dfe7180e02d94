"""Residuals and orthogonality are at most four times PyTorch's or 16 epsilons, at any rank and scale."""

from fractions import Fraction

import pytest
import torch

import trimat_cutlass as tc
from tests.support.exhaustive import only_exhaustive
from tests.support.qr_ops import (
    F32,
    F64,
    geqrf,
    hard_matrices,
    householder_product,
    kernels,
    lstsq,
    qr,
    scipy_lstsq,
    with_singular_values,
)
from trimat_cutlass._bench import qr_residuals
from trimat_cutlass._bench.qr_residuals import residual, skew

every_dtype = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
# On the emulator, and on a GPU.
SHAPES = [
    ((12, 7), [(32, 16), (8, 8)]),
    ((6, 11), [(40, 90), (130, 700)]),
    only_exhaustive((34, 34), [(64, 64), (400, 400)]),
    only_exhaustive((70, 20), [(700, 100), (9000, 72)]),
]


def assert_as_stable(ours, theirs, names, dtype, case):
    eps = torch.finfo(dtype).eps
    pairs = zip(names, (ours / eps).tolist(), (theirs.nan_to_num(0, 0) / eps).tolist(), strict=True)
    assert not [(name, x, y) for name, x, y in pairs if not x <= max(4 * y, 16)], case


def mixed_batch(shape, device, dtype):
    matrices = hard_matrices(*shape, dtype)
    return [*matrices], torch.stack([*matrices.values()]).to(device, dtype)


def assert_stable_factors(a, names, factors, case):
    (q, r), theirs = factors, torch.linalg.qr(a)
    assert not r.tril(-1).any(), case
    most = max(a.shape[-2:]) * torch.finfo(a.dtype).eps  # PyTorch's Q of some constant matrices has no digit
    assert_as_stable(
        residual(a, q, r), residual(a, *theirs).clamp_max(most), names, a.dtype, ("residual", case)
    )
    assert_as_stable(skew(q), skew(theirs.Q).clamp_max(most), names, a.dtype, ("orthogonality", case))


@every_dtype
@pytest.mark.parametrize(("small", "large"), SHAPES, ids=str)
def test_hard_matrices_in_one_batch(card, small, large, dtype):
    for shape in large if card.type == "cuda" else [small]:
        (names, a), k = mixed_batch(shape, card, dtype), min(shape)
        for kernel in kernels(qr, a):
            assert_stable_factors(a, names, qr(a, kernel=kernel), (kernel, shape))
        for kernel in kernels(geqrf, a):
            x, tau = geqrf(a, kernel=kernel)
            for form in (householder_product, torch.linalg.householder_product):
                assert_stable_factors(
                    a, names, (form(x[..., :k], tau), x[..., :k, :].triu()), (kernel, shape)
                )


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("shape", [(1100, 1100), (40_000, 130)], ids=str)
def test_hard_matrices_one_at_a_time(shape, dtype):
    """Dispatch treats one large matrix in ways of its own."""
    names, a = mixed_batch(shape, "cuda", dtype)
    factors = [torch.stack(each) for each in zip(*map(qr, a), strict=True)]
    assert_stable_factors(a, names, factors, shape)


@every_dtype
@pytest.mark.parametrize("end", ["huge", "tiny"])
def test_hard_matrices_at_the_ends_of_the_range(card, end, dtype):
    limits = torch.finfo(dtype)
    names, a = mixed_batch((200, 100) if card.type == "cuda" else (9, 5), card, dtype)
    a = a / a.norm(dim=-2, keepdim=True).clamp_min(limits.tiny)
    a, theirs = a * (limits.max / 16 if end == "huge" else limits.tiny / limits.eps), torch.linalg.qr(a)
    for kernel in kernels(qr, a):
        assert_as_stable(skew(qr(a, kernel=kernel).Q), skew(theirs.Q), names, dtype, kernel)
        assert tc.verify(qr, a, kernel=kernel), kernel


@every_dtype
def test_verify_passes_hard_matrices(target, dtype):
    for shape in [(90, 50), (50, 90)] if target.type == "cuda" else [(9, 5), (4, 7)]:
        a = mixed_batch(shape, target, dtype)[1]
        b = torch.randn(shape[0], 2, dtype=dtype, device=target)
        for op, *args in ((qr, a), (qr, a, "complete"), (qr, a, "r"), (geqrf, a), (lstsq, a, b)):
            assert (report := tc.verify(op, *args)), (op.__name__, shape, report)


@every_dtype
@pytest.mark.parametrize("is_wide", [False, True])
def test_least_squares_does_not_square_the_condition(target, is_wide, dtype):
    """The normal equations of this system have no correct digit."""
    m, n = (1500, 200) if target.type == "cuda" else (20, 9)
    eps, steps = torch.finfo(dtype).eps, torch.linspace(0, 1, n, dtype=F64)
    condition = eps**-0.7
    a = with_singular_values(m, n, condition**-steps).to(dtype)
    a = a.mT if is_wide else a
    b = (a.double() @ torch.randn(a.shape[1], 3, dtype=F64)).to(dtype)
    exact, (a, b) = scipy_lstsq(a, b), (x.to(target) for x in (a, b))
    theirs = residual(b, a, torch.linalg.lstsq(a, b, driver="gels").solution)
    for kernel in kernels(lstsq, a, b):
        x = lstsq(a, b, kernel=kernel)
        assert (x.cpu() - exact).norm() <= 4 * condition * eps * exact.norm(), kernel
        assert_as_stable(residual(b, a, x)[None], theirs[None], ["lstsq"], dtype, kernel)
        assert tc.verify(lstsq, a, torch.randn_like(b), kernel=kernel), kernel


def test_the_measure_of_orthogonality_has_no_drift_of_its_own():
    column = torch.full((3000, 1), 3000**-0.5, dtype=F64)
    exact = abs(3000 * Fraction(column[0].item()) ** 2 - 1)
    assert skew(column).item() == pytest.approx(float(exact), rel=1e-3, abs=0)


def test_the_benchmarks_figures(target):
    figures = list(qr_residuals.measure(target, (512, 256) if target.type == "cuda" else (12, 6)))
    assert len(figures) == 24
    assert not [figure for figure in figures if not 0 < figure[1] <= max(4 * figure[2], 16)]
