"""Shared by the tests of the public products: plain definitions and cases."""

import math

import pytest
import torch

import trimat_cutlass as tc

NAN, INF = math.nan, math.inf


@pytest.fixture
def matmul():
    """PyTorch's matmul settings, whose precision is put back afterwards."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


def _triangle(x, upper, diagonal):
    return x.triu(diagonal) if upper else x.tril(diagonal)


def trmm(a, b, upper=False, left=True, unitriangular=False, diagonal=0, alpha=1.0):
    a = _triangle(a, upper, diagonal)
    if unitriangular:
        a = torch.where(torch.eye(*a.shape[-2:], dtype=torch.bool, device=a.device), 1, a)
    return alpha * (a @ b if left else b @ a)


def gemm(a, b, c=None, alpha=1.0, beta=1.0):
    return alpha * (a @ b) + (0 if c is None else beta * c)


def trtrmm(a, b, a_upper=False, b_upper=False, alpha=1.0):
    return alpha * (_triangle(a, a_upper, 0) @ _triangle(b, b_upper, 0))


def gemmt(a, b, c=None, upper=False, diagonal=0, alpha=1.0, beta=1.0, fill=0.0, mirror=False):
    full = gemm(a, b, c, alpha, beta)
    inside = _triangle(torch.ones_like(full, dtype=torch.bool), upper, diagonal)
    return torch.where(inside, full, full.mT if mirror else fill)


def syrk(a, c=None, alpha=1.0, beta=1.0):
    full = gemm(a, a.mT, c, alpha, beta)
    return full.tril() + full.tril(-1).mT


def herk(a, c=None, alpha=1.0, beta=1.0):
    full = gemm(a, a.mH, c, alpha, beta)
    return full.tril(-1) + full.tril(-1).mH + torch.diag_embed(full.diagonal(dim1=-2, dim2=-1).real)


def causal_scores(q, k, scale=None, diagonal=None, fill=-INF):
    if q.dim() > 2 and k.dim() > 2:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    diagonal = k.shape[-2] - q.shape[-2] if diagonal is None else diagonal
    return gemmt(q, k.mT, diagonal=diagonal, alpha=q.shape[-1] ** -0.5 if scale is None else scale, fill=fill)


def trimat_forward(qkv, scale=None, fill=-INF):
    q, k, _ = qkv.permute(2, 0, 3, 1, 4)
    return causal_scores(q, k, scale, 0, fill)


def plain(op):
    """The definition of a public function in plain PyTorch."""
    return globals()[op.__name__]


def wide(x):
    return x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64))


def integers(*shape, dtype=torch.float64, device="cpu"):
    """Small integers, whose sums of products are exact in every accumulator and in any order."""
    values = torch.randint(-3, 4, shape).double()
    if dtype.is_complex:
        values = torch.complex(values, torch.randint(-3, 4, shape).double())
    return values.to(device, dtype)


def assert_same(actual, expected, case=""):
    """Equal in every element once `expected` is rounded; NaN fails."""
    expected = torch.as_tensor(expected).detach().to("cpu", actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=0, atol=0, msg=lambda m: f"{case}\n{m}")


def _case(op, *shapes, **options):
    label = "-".join([op.__name__, *("x".join(map(str, shape)) for shape in shapes), *options])
    return pytest.param(op, shapes, options, id=label)


# Every scalar is a power of two, so that results on `integers` are exact.
CASES = [
    _case(tc.trmm, (4, 4), (4, 3), alpha=0.5),
    _case(tc.trmm, (3, 5), (2, 5, 2), upper=True, diagonal=1),
    _case(tc.trmm, (2, 1, 4, 3), (3, 2, 4), left=False, unitriangular=True),
    _case(tc.trmm, (2, 3, 3), (3,), upper=True, unitriangular=True),
    _case(tc.trmm, (2, 3, 4), (3,), left=False, diagonal=-1),
    _case(tc.gemm, (3, 4), (4, 2), alpha=-2),
    _case(tc.gemm, (2, 1, 3, 4), (3, 4, 2), (2,), alpha=0.5, beta=2.0),
    _case(tc.gemm, (3, 4), (4, 2), (2, 3, 1)),
    _case(tc.gemmt, (2, 3, 2), (2, 6), diagonal=1, alpha=2.0, fill=1.0),
    _case(tc.gemmt, (5, 2), (2, 2, 4), upper=True, diagonal=2),
    _case(tc.syrk, (2, 3, 4), (3, 3), alpha=0.5, beta=-1.0),
    _case(tc.syrk, (3, 2), (2, 1, 3)),
    _case(tc.causal_scores, (2, 4, 3, 4), (1, 2, 5, 4), fill=0.0),
    _case(tc.causal_scores, (5, 2), (3, 2), scale=2.0, fill=-1.0),
    _case(tc.trimat_forward, (2, 3, 3, 2, 4), fill=0.0),
    _case(tc.trtrmm, (2, 1, 3, 3), (2, 3, 3), alpha=0.5),
    _case(tc.trtrmm, (4, 4), (4, 4), a_upper=True),
    _case(tc.trtrmm, (2, 3, 3), (3, 3), b_upper=True),
    _case(tc.trtrmm, (3, 3), (3, 3), a_upper=True, b_upper=True),
    _case(tc.gemmt, (3, 2), (2, 4), (2, 1, 4), diagonal=1, beta=2.0, fill=1.0),
    _case(tc.gemmt, (2, 3, 2), (2, 3), (3, 3), upper=True, beta=-0.5, mirror=True),
    _case(tc.gemmt, (3, 2), (2, 3), mirror=True),
    _case(tc.herk, (2, 3, 4), (3, 3), alpha=0.5, beta=-1.0),
]
# One case of each operation, for tests that are slow.
ONE_EACH = [CASES[index] for index in (1, 6, 8, 10, 12, 14, 15, 20, 22)]


def make(shapes, dtype=torch.float64, device="cpu", requires_grad=False):
    return [integers(*shape, dtype=dtype, device=device).requires_grad_(requires_grad) for shape in shapes]
