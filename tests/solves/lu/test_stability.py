"""Against SciPy's LAPACK: the same pivots where they are clear, and at most four times its residuals."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.linalg import lapack

import trimat_cutlass as tc
from tests.support.lu_ops import assert_close, kernels_for, shuffled, widened
from tests.support.solve_ops import rbf_matrix
from trimat_cutlass._bench import lu_residuals

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
GPU_ORDERS = (30, 60, 200, 1024)


def orders(card):
    return GPU_ORDERS if card.type == "cuda" else (30, 70)


def getrf(a):
    """With PyTorch's pivots, which count from 1."""
    lu, pivots, info = lapack.get_lapack_funcs("getrf", dtype=a.numpy().dtype)(a.numpy())
    return torch.from_numpy(lu), torch.from_numpy(pivots + 1).int(), info


def factor_residuals(a, lu, pivots):
    """That of the whole matrix, and of the worst row against its own size."""
    rows, lu, k = widened(a).numpy().copy(), widened(lu.cpu()).numpy(), min(a.shape)
    for step, row in enumerate(pivots.tolist()):
        rows[[step, row - 1]] = rows[[row - 1, step]]
    lower, upper = np.tril(lu[:, :k], -1) + np.eye(len(lu), k), np.triu(lu[:k])
    error, size = abs(lower @ upper - rows), abs(lower) @ abs(upper)
    return np.array([error.max() / abs(rows).max(), (error.max(1) / size.max(1).clip(1e-300)).max()])


def worst_column(a, x, b):
    a, x = widened(a), widened(torch.as_tensor(x).cpu())
    return float(((a @ x - b).abs().amax(0) / (a.abs() @ x.abs()).amax(0)).max())


def assert_as_stable(ours, theirs, dtype, case):
    ratio = np.max(ours / np.maximum(4 * theirs, 16 * torch.finfo(dtype).eps))
    assert ratio <= 1, f"{case}: {ratio:.2f} times what is allowed"


def with_singular_values(values):
    left, right = torch.linalg.qr(torch.randn(2, len(values), len(values), dtype=F64)).Q
    return (left * values) @ right


def normal(*shape):
    return torch.randn(shape, dtype=F64)


KINDS = {
    "normal": lambda n, digits: normal(n, n),
    "graded rows": lambda n, digits: normal(n, n) * torch.logspace(-8, 8, n)[torch.randperm(n), None],
    "graded columns": lambda n, digits: normal(n, n) * torch.logspace(8, -8, n),
    "ill-conditioned": lambda n, digits: with_singular_values(torch.logspace(0, -digits, n, dtype=F64)),
    "kernel": lambda n, digits: rbf_matrix(n, n * 10.0**-digits, F64),
    "banded": lambda n, digits: normal(n, n).tril(3).triu(-2),
    "signs": lambda n, digits: normal(n, n).sgn(),
    "positive": lambda n, digits: torch.rand(n, n, dtype=F64),
    "huge": lambda n, digits: normal(n, n) * 1e20,
    "tiny": lambda n, digits: normal(n, n) * 1e-30,
}


def of_kind(kind, n, dtype):
    """A complex one has its rows and columns turned, which keeps the singular values."""
    a = KINDS[kind](n, 6 if dtype in (F32, C64) else 14)
    if dtype.is_complex:
        turns = torch.randn(2, n, dtype=C128).sgn()
        a = torch.complex(a, normal(n, n)) if kind == "normal" else turns[0, :, None] * a * turns[1]
    return a.to(dtype)


@pytest.mark.sampled(at_most=3)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *itertools.product(KINDS, (F32, F64)),
        pytest.param("normal", C64, marks=pytest.mark.exhaustive),
        pytest.param("tiny", C64, marks=pytest.mark.exhaustive),
        pytest.param("ill-conditioned", C128, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_factors_solutions_and_inverses(card, kind, dtype):
    for n in orders(card)[: 3 if dtype.is_complex else None]:
        a = of_kind(kind, n, dtype)
        b, identity = torch.cat([a[:, :: n // 3], a @ normal(n, 2).to(dtype)], 1), torch.eye(n, dtype=dtype)
        lu, pivots, _ = getrf(a)
        theirs = [scipy.linalg.lu_solve((lu.numpy(), pivots.numpy() - 1), x.numpy()) for x in (b, identity)]
        allowed = [*factor_residuals(a, lu, pivots), *map(worst_column, (a, a), theirs, (b, identity))]
        given = a.to(card)
        for kernel in kernels_for(tc.inv, given)[: -1 if n > 100 else None]:  # the reference is slow
            ours = tc.solve(given, b.to(card), kernel=kernel), tc.inv(given, kernel=kernel)
            found = factor_residuals(a, *tc.lu_factor(given, kernel=kernel))
            found = [*found, *map(worst_column, (a, a), ours, (b, identity))]
            assert_as_stable(np.array(found), np.array(allowed), dtype, (n, kernel, found, allowed))
        for op, *others in ((tc.lu_factor,), (tc.solve, b.to(card)), (tc.inv,), (tc.slogdet,)):
            assert (report := tc.verify(op, given, *others)), (op.__name__, n, report)


@pytest.mark.parametrize("shape", [(31, 6), (6, 31), (90, 35), (35, 90)])
def test_rectangular_and_singular_matrices_are_factored_to_their_end(card, shape):
    rows, cols = (size * (7 if card.type == "cuda" and max(shape) > 32 else 1) for size in shape)
    low_rank, gaps = normal(rows, 3) @ normal(3, cols), normal(rows, cols)
    gaps[:, 2::3] = 0
    for a, wanted in ((normal(rows, cols), 0), (low_rank, None), (gaps, 3), (gaps * 0, 1)):
        a = a.float()
        for kernel in kernels_for(tc.lu_factor, a.to(card)):
            lu, pivots, info = tc.lu_factor_ex(a.to(card), kernel=kernel)
            assert wanted in (None, info) and lu.tril(-1).abs().max() <= 1 + 2**-22, kernel
            if a.any():
                assert_as_stable(
                    factor_residuals(a, lu, pivots), factor_residuals(a, *getrf(a)[:2]), F32, kernel
                )
            else:
                assert not lu.any() and torch.equal(pivots.cpu(), getrf(a)[1]), kernel


@pytest.mark.parametrize(("n", "dtype"), [(24, F32), (60, F64), (60, F32)], ids=str)
def test_ties_go_to_the_first_row_however_the_entries_grow(card, n, dtype):
    a = torch.eye(n, dtype=dtype) - torch.ones(n, n).tril(-1)
    a[:, -1] = 1
    for kernel in kernels_for(tc.lu_factor, a.to(card)):
        lu, pivots = tc.lu_factor(a.to(card), kernel=kernel)
        assert pivots.tolist() == [*range(1, n + 1)], kernel
        # A blocked sum of more powers of two than the dtype has bits may round.
        assert lu[-1, -1].item() == pytest.approx(
            2.0 ** (n - 1), rel=0 if n <= 24 else 4 * torch.finfo(dtype).eps
        )


def test_the_first_of_two_distant_ties_is_the_pivot(card):
    """Each column has its largest magnitude twice, and no step changes another column."""
    for half in (*orders(card)[:3], 8):
        rows = torch.randperm(2 * half)
        a = torch.cat([torch.eye(half), -torch.eye(half)])[rows] * (1 + torch.rand(half))
        for kernel in kernels_for(tc.lu_factor, a.to(card)):
            assert_close(tc.lu_factor(a.to(card), kernel=kernel), getrf(a)[:2], (half, kernel))


def test_the_benchmark_shows_residuals_within_the_promise(device, exhaustive, monkeypatch):
    if device.type == "cuda" and not exhaustive:  # where the complex types compile many programs
        for dtype in (C64, C128):
            monkeypatch.delitem(lu_residuals._EXPONENT, dtype)
    for title, own, peer in lu_residuals.measure(device, 1024 if device.type == "cuda" else 40):
        assert 0 <= own <= max(4 * peer, 16), title


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda a, b: lapack.dgetrf(a)[0], lambda a, b: tc.lu_factor_ex(a).LU),
        (lambda a, b: scipy.linalg.lu_factor(a)[1] + 1, lambda a, b: tc.lu_factor(a).pivots),
        (
            lambda a, b: scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, trans=1),
            lambda a, b: tc.lu_solve(*tc.lu_factor(a), b, adjoint=True),
        ),
        (lambda a, b: lapack.dgesv(a, b)[2], lambda a, b: tc.solve_ex(a, b).result),
        (scipy.linalg.solve, tc.solve),
        (lambda a, b: scipy.linalg.inv(a), lambda a, b: tc.inv(a)),
        (lambda a, b: scipy.linalg.det(a), lambda a, b: tc.slogdet(a).sign * tc.slogdet(a).logabsdet.exp()),
    ],
)
def test_a_call_in_the_table_of_lapacks_names(theirs, ours):
    a, b = shuffled(6, 6), normal(6, 2)
    assert_close(ours(a, b), torch.as_tensor(theirs(a.numpy(), b.numpy())))
