"""Each SciPy call in docs/blas.md gives what its counterpart here does."""

import pytest
import torch
from scipy import linalg
from scipy.linalg import blas, lapack

import trimat_cutlass as tc
from tests.support.solve_ops import assert_close, well_conditioned


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (lambda a, b: blas.dtrsm(2.0, a, b, lower=1), lambda a, b: tc.trsm(a, b, alpha=2.0)),
        (lambda a, b: blas.dtrsm(1.0, a, b, lower=1, trans_a=1), lambda a, b: tc.trsm(a.mT, b, upper=True)),
        (
            lambda a, b: blas.dtrsm(1.0, a, b, side=1, diag=1),
            lambda a, b: tc.trsm(a, b, upper=True, left=False, unitriangular=True),
        ),
        (lambda a, b: blas.dtrsv(a, b[0], lower=1), lambda a, b: tc.trsm(a, b[0])),
        (lambda a, b: linalg.solve_triangular(a, b, lower=True), tc.trsm),
        (lambda a, b: lapack.dtrtri(a, lower=1)[0], lambda a, b: tc.trtri(a) + a.triu(1)),
        (lambda a, b: lapack.dpotrf(a, lower=1)[0], lambda a, b: tc.cholesky_ex(a).L),
        (lambda a, b: lapack.dpotrf(a - 1, lower=1)[1], lambda a, b: tc.cholesky_ex(a - 1).info.double()),
        (lambda a, b: linalg.cholesky(a, lower=True), lambda a, b: tc.cholesky(a)),
        (lambda a, b: linalg.cho_solve((a, True), b), lambda a, b: tc.cholesky_solve(b, a)),
        (
            lambda a, b: linalg.solve(a, b, lower=True, assume_a="pos"),
            lambda a, b: tc.cholesky_solve(b, tc.cholesky(a)),
        ),
        (lambda a, b: lapack.dpotri(a, lower=1)[0], lambda a, b: tc.cholesky_inverse(a).tril() + a.triu(1)),
    ],
)
def test_a_call_agrees_with_scipy(theirs, ours):
    a, b = torch.randn(2, 6, 6, dtype=torch.float64)
    a = well_conditioned(6).tril() + a.triu(1)  # the wrong triangle would show
    assert_close(ours(a, b), torch.as_tensor(theirs(a.numpy(), b.numpy())))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            lambda a, b: blas.ztrsm(2j, a, b, lower=1, trans_a=2),
            lambda a, b: tc.trsm(a.mH, b, upper=True, alpha=2j),
        ),
        (lambda a, b: lapack.ztrtri(a, lower=1)[0], lambda a, b: tc.trtri(a) + a.triu(1)),
        (lambda a, b: lapack.zpotrf(a)[0], lambda a, b: tc.cholesky(a, upper=True)),
        (lambda a, b: lapack.zpotrs(a, b)[0], lambda a, b: tc.cholesky_solve(b, a, upper=True)),
        (lambda a, b: lapack.zpotri(a, lower=1)[0], lambda a, b: tc.cholesky_inverse(a).tril() + a.triu(1)),
    ],
)
def test_a_complex_call_agrees_with_scipy(theirs, ours):
    a, b = well_conditioned(6, dtype=torch.complex128), torch.randn(6, 6, dtype=torch.complex128)
    assert_close(ours(a, b), torch.as_tensor(theirs(a.numpy(), b.numpy())))
