"""Residuals on ill-conditioned matrices are at most four times LAPACK's, or 16 epsilons."""

import pytest
import scipy.linalg
import torch

import trimat_cutlass as tc
from tests.support import solve_ops
from tests.support.solve_ops import (
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    kernel_matrix,
    rbf_matrix,
    trsm,
    trtri,
    well_conditioned,
)
from trimat_cutlass._bench import residuals
from trimat_cutlass._solves.kernels import strips

JITTERS = {torch.float32: 1e-4, torch.float64: 1e-10}
both_types = pytest.mark.parametrize("dtype", JITTERS, ids=str)


def order_for(card):
    return 1024 if card.type == "cuda" else 320


def matrices(n, dtype):
    """Positive definite ones: a kernel matrix, one with graded rows, and one with scaled rows."""
    kernel = rbf_matrix(n, JITTERS[dtype], torch.float64)
    graded, scaled = torch.logspace(8, -8, n).double(), 10 ** (12 * torch.rand(n).double() - 6)
    yield kernel.to(dtype)
    yield (graded[:, None] * well_conditioned(n) * graded).to(dtype)
    yield (scaled[:, None] * kernel * scaled).to(dtype)


def wide(x):
    return solve_ops.wide(torch.as_tensor(x).cpu())


def column_residuals(a, x, b):
    a, x = wide(a), wide(x)
    return (a @ x - wide(b)).abs().amax(0) / (a.abs() @ x.abs()).amax(0)


def factor_residual(factor, a):
    return (wide(factor) @ wide(factor).mH - wide(a)).abs().max() / a.abs().max()


def assert_as_stable(ours, lapack, dtype):
    allowed = (4 * lapack).clamp_min(16 * torch.finfo(dtype).eps)
    assert (ours <= allowed).all(), f"{(ours / allowed).max():.2f} times what is allowed"


@pytest.mark.sampled
@both_types
@pytest.mark.parametrize(
    "kernel", ["sm80", "strips", "resident", "blocked", "vector", "batched", "cutlass_sm80"]
)
def test_a_factor_solves_for_its_matrix_s_own_columns(card, early_recursion, kernel, dtype):
    n = {"strips": strips.MOST_ORDER[dtype], "resident": 112}.get(kernel, order_for(card))
    for a in matrices(n, dtype):
        lower, b = torch.linalg.cholesky(a), a[:, :: n // (4 if kernel == "vector" else 32)].contiguous()
        for factor, upper in ((lower, False), (lower.mT, True)):
            x = trsm(factor.to(card), b.to(card), upper=upper, kernel=kernel)
            theirs = scipy.linalg.solve_triangular(factor.numpy(), b.numpy(), lower=not upper)
            assert_as_stable(column_residuals(factor, x, b), column_residuals(factor, theirs, b), dtype)


@pytest.mark.parametrize("n", [320, 1024])
def test_inverted_blocks_would_not_pass(n):
    dtype = torch.float64
    a = rbf_matrix(n, JITTERS[dtype], dtype)
    lower, x = torch.linalg.cholesky(a), a[:, ::32].clone()
    for top in range(0, n, 64):
        rows = slice(top, top + 64)
        x[rows] = lower[rows, rows].inverse() @ (x[rows] - lower[rows, :top] @ x[:top])
    theirs = scipy.linalg.solve_triangular(lower.numpy(), a[:, ::32].numpy(), lower=True)
    with pytest.raises(AssertionError, match="times what is allowed"):
        assert_as_stable(*(column_residuals(lower, each, a[:, ::32]) for each in (x, theirs)), dtype)


@pytest.mark.sampled
@both_types
@pytest.mark.parametrize("kernel", ["sm80", "blocked"])
def test_each_column_of_an_inverse_is_stable(card, early_recursion, kernel, dtype):
    n = order_for(card)
    for a in matrices(n, dtype):
        lower, identity = torch.linalg.cholesky(a), torch.eye(n, dtype=dtype)
        theirs = scipy.linalg.solve_triangular(lower.numpy(), identity.numpy(), lower=True)
        results = trtri(lower.to(card), kernel=kernel), theirs
        assert_as_stable(*(column_residuals(lower, x, identity) for x in results), dtype)


@pytest.mark.sampled
@both_types
@pytest.mark.parametrize("kernel", ["small", "resident", "sm80", "blocked", "cutlass_sm80"])
def test_a_factorization_is_stable(card, early_recursion, kernel, dtype):
    for a in matrices({"small": 16, "resident": 144}.get(kernel, order_for(card)), dtype):
        results = cholesky(a.to(card), kernel=kernel), scipy.linalg.cholesky(a.numpy(), lower=True)
        assert_as_stable(*(factor_residual(x, a) for x in results), dtype)


@pytest.mark.sampled
@both_types
@pytest.mark.parametrize("kernel", ["sm80", "blocked"])
def test_twice_the_jitter_that_pytorch_needs_is_enough(card, early_recursion, kernel, dtype):
    for length in (0.03, 0.3, 3):
        jitter, n = torch.finfo(dtype).eps, order_for(card)
        while torch.linalg.cholesky_ex(rbf_matrix(n, jitter, dtype, length).to(card)).info:
            jitter *= 1.25
        assert cholesky_ex(rbf_matrix(n, 2 * jitter, dtype, length).to(card), kernel=kernel)[1] == 0


SMOOTH = [(kind, length) for kind in ("random", "even", "sorted", "matern", "rational") for length in (1, 10)]
SMOOTH.insert(0, ("sorted", 0.3))


def with_twice_the_least_jitter(a, succeeds, dtype=torch.float32):
    identity, jitter = torch.eye(len(a), dtype=a.dtype, device=a.device), torch.finfo(dtype).eps
    while not succeeds((a + jitter * identity).to(dtype)):
        jitter *= 1.25
    return (a + 2 * jitter * identity).to(dtype)


def succeeds_by_fma(a):
    """A right-looking factorization that rounds once for each term, as PyTorch's does at best."""
    a = a.clone()
    for k in range(len(a)):
        if not a[k, k] > 0:
            return False
        column = (a[k + 1 :, k] / a[k, k].sqrt()).double()
        a[k + 1 :, k + 1 :] = a[k + 1 :, k + 1 :] - column[:, None] * column
    return True


@pytest.mark.parametrize(
    ("kernel", "n"), [("small", 16), ("resident", 100), ("sm80", 64), ("sm80", 150), ("blocked", 200)]
)
def test_smooth_kernels_need_at_most_twice_the_jitter_of_plain_arithmetic(card, early_recursion, kernel, n):
    a = [
        with_twice_the_least_jitter(kernel_matrix(kind, n, length), succeeds_by_fma)
        for kind, length in SMOOTH
    ]
    assert cholesky_ex(torch.stack(a).to(card), kernel=kernel).info.tolist() == [0] * len(a)


@pytest.mark.gpu
@both_types
@pytest.mark.parametrize(
    ("n", "batch"),
    [
        (33, 1),
        (64, 1),
        (64, 2),
        (64, 1000),
        (65, 1),
        (100, 1000),
        (160, 1000),
        (128, 1),
        (500, 2),
        (1000, 1),
        (1000, 100),
        (2048, 20),
        (3000, 1),
        (7800, 1),
    ],
)
def test_smooth_kernels_need_at_most_twice_pytorch_s_jitter(n, batch, dtype):
    def succeeds(x):  # PyTorch has one algorithm for a matrix, and one for any batch
        return not torch.linalg.cholesky_ex(x.expand(min(batch, 2), n, n)).info.any()

    for kind, length in SMOOTH[: 3 if n > 1000 else None]:
        a = with_twice_the_least_jitter(kernel_matrix(kind, n, length).cuda(), succeeds, dtype)
        assert not cholesky_ex(a.expand(batch, n, n)).info.any(), (kind, length)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [8192, pytest.param(16384, marks=pytest.mark.exhaustive)])
def test_a_large_float64_factor_needs_at_most_twice_the_jitter_of_pytorch_s_upper_one(n):
    """That needs the least, and sorted points make the longest sums of large terms."""
    points = torch.rand(n, 2, dtype=torch.float64, device="cuda")
    points = points[points[:, 0].argsort()]
    a = sum((x[:, None] - x).square_() for x in points.mT).mul_(-0.5 / 0.3**2).exp_()
    a = with_twice_the_least_jitter(a, lambda x: not torch.linalg.cholesky_ex(x, upper=True).info, a.dtype)
    assert cholesky_ex(a, upper=True).info == 0


@both_types
def test_verify_passes_where_only_the_residual_is_small(target, dtype):
    for a in matrices(100, dtype):
        a = a.to(target)
        lower = torch.linalg.cholesky(a)
        calls = (
            (cholesky, a),
            (trsm, lower, a),
            (trtri, lower),
            (cholesky_solve, a, lower),
            (cholesky_inverse, lower),
        )
        for call in calls:
            assert tc.verify(*call), call[0].__name__


def test_the_benchmark_s_table_is_within_its_limits(card):
    figures = list(residuals.measure(card, order_for(card) // 2))
    assert len(figures) == 24 and all(0 < own <= max(4 * peer, 16) for _, own, peer in figures), figures


@both_types
def test_many_small_terms_do_not_each_round_at_the_size_of_the_diagonal(card, dtype):
    n = 4096 if card.type == "cuda" else 768
    a = well_conditioned(n).fill_diagonal_(1.125).to(dtype)
    results = cholesky(a.to(card)), scipy.linalg.cholesky(a.numpy(), lower=True)

    def of_diagonal(factor):  # in more bits than float64, whose own sum would err as much
        return (a.diagonal().numpy() - (wide(factor).numpy().astype("longdouble") ** 2).sum(1)) / 1.125

    ours, lapack = (torch.tensor(float(abs(of_diagonal(x)).max())) for x in results)
    assert_as_stable(ours, lapack, dtype)
