"""Shared by the tests of the solves: the functions, their plain definitions, and matrices."""

import math

import torch

from trimat_cutlass import cholesky, cholesky_ex, cholesky_inverse, cholesky_solve, trsm, trtri

__all__ = ["cholesky", "cholesky_ex", "cholesky_inverse", "cholesky_solve", "trsm", "trtri"]


def triangle(a, upper=False, unitriangular=False):
    a = a.triu() if upper else a.tril()
    return torch.where(torch.eye(a.shape[-1], dtype=torch.bool, device=a.device) & unitriangular, 1, a)


def hidden(a, upper=False, unitriangular=False):
    """With NaN wherever a solve must not read."""
    ones = torch.ones(a.shape[-2:], dtype=torch.bool, device=a.device)
    edge = int(unitriangular)
    return a.where(ones.triu(edge) if upper else ones.tril(-edge), math.nan)


def _squared(factor, upper):
    factor = triangle(factor, upper)
    return factor.mH @ factor if upper else factor @ factor.mH


def _trsm(a, b, upper=False, left=True, unitriangular=False, alpha=1.0):
    inverse = triangle(a, upper, unitriangular).inverse()
    return alpha * (inverse @ b if left else b @ inverse)


def _cholesky(a, upper=False):
    below = (a.mH if upper else a).tril(-1)
    diagonal = torch.diag_embed(a.diagonal(dim1=-2, dim2=-1).real)
    return torch.linalg.cholesky(below + below.mH + diagonal, upper=upper)


PLAIN = {
    trsm: _trsm,
    trtri: lambda a, upper=False, **unit: triangle(triangle(a, upper, **unit).inverse(), upper),
    cholesky: _cholesky,
    cholesky_solve: lambda b, factor, upper=False: _squared(factor, upper).inverse() @ b,
    cholesky_inverse: lambda factor, upper=False: _squared(factor, upper).inverse(),
}


def wide(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def well_conditioned(*shape, dtype=torch.float64):
    """Hermitian and positive definite. Either triangle is well conditioned too, also with a unit diagonal."""
    x = _normal((*shape, shape[-1]), dtype) / (8 * max(shape[-1], 1) ** 0.5)
    return (x + x.mH + torch.diag_embed(1 + torch.rand(shape, dtype=torch.float64))).to(dtype)


def _normal(shape, dtype):
    return torch.randn(shape, dtype=torch.promote_types(dtype, torch.float64))


def operands(op, n, columns=3, batches=((), ()), dtype=torch.float64, left=True):
    """The tensors of a call, and which of them is the triangle. `columns=None` makes `b` a vector."""
    a = well_conditioned(*batches[0], n, dtype=dtype)
    if dtype.is_complex and op in (trsm, trtri):
        a.diagonal(dim1=-2, dim2=-1).mul_(_normal((n,), dtype).sgn())
    if op not in (trsm, cholesky_solve):
        return [a], 0
    shape = (n,) if columns is None else (*batches[1], *((n, columns) if left else (columns, n)))
    b = _normal(shape, dtype).to(dtype)
    return ([a, b], 0) if op is trsm else ([b, a], 1)


def rbf_matrix(n, jitter, dtype, length=0.1):
    points = torch.linspace(0, 1, n, dtype=torch.float64)
    kernel = torch.exp(-0.5 * ((points[:, None] - points) / length) ** 2)
    return (kernel + jitter * torch.eye(n, dtype=torch.float64)).to(dtype)


def kernel_matrix(kind, n, length):
    """In float64, with no jitter. The points are evenly spaced on a line, or random in the unit square."""
    points = torch.rand(n, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    if kind == "even":
        points = torch.linspace(0, 1, n, dtype=torch.float64)[:, None]
    elif kind == "sorted":
        points = points[points[:, 0].argsort()]
    squares = sum((x[:, None] - x).square() for x in points.mT.contiguous()) / length**2
    if kind == "matern":
        return (1 + (5 * squares).sqrt() + 5 * squares / 3) * (-(5 * squares).sqrt()).exp()
    return 1 / (1 + squares) if kind == "rational" else (-squares / 2).exp()


def assert_close(actual, expected, case=""):
    """For well-conditioned problems: within 32 roundings of the largest entry, and the result's own one."""
    working = torch.finfo(torch.promote_types(actual.dtype, torch.float32)).eps
    rounding = torch.finfo(actual.dtype).eps / 2 * (actual.itemsize == 2)
    expected = wide(expected.detach().resolve_conj().cpu())
    torch.testing.assert_close(
        wide(actual.detach().resolve_conj().cpu()),
        expected,
        rtol=rounding,
        atol=32 * working * float(expected.abs().max()) if expected.numel() else 0,
        msg=lambda message: f"{case}\n{message}",
    )
