"""Shared by the tests of LU: the functions, their operands, and PyTorch's results in double precision."""

import torch

import trimat_cutlass as tc
from tests.support import solve_ops

FUNCTIONS = (tc.lu_factor_ex, tc.lu_solve, tc.solve, tc.inv, tc.slogdet)
ALL_FUNCTIONS = (*FUNCTIONS, tc.lu_factor, tc.solve_ex, tc.inv_ex)
KERNELS = ("blocked", "sm80", "small", "cutlass_sm80", "reference")


def name_of(value):
    return getattr(value, "__name__", None)


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def wide_type(dtype):
    return torch.promote_types(dtype, torch.float64)


def widened(x):
    return solve_ops.wide(x) if is_inexact(x) else x


def shuffled(*shape, dtype=torch.float64):
    """`(..., M, N)`, well conditioned, with pivots that no rounding changes. Most of them exchange."""
    *batch, rows, cols = shape
    a = torch.randn(shape, dtype=dtype) / (8 * max(rows, cols, 1) ** 0.5)
    diagonal = a.diagonal(dim1=-2, dim2=-1)
    diagonal += (1 + torch.rand(diagonal.shape)) * torch.randn(diagonal.shape, dtype=dtype).sgn()
    return a.gather(-2, torch.rand(*batch, rows, 1).argsort(-2).expand(shape))


def operands(op, n, columns=3, batches=((), ()), dtype=torch.float64, device="cpu", left=True):
    a = shuffled(*batches[0], n, n, dtype=wide_type(dtype))
    b = torch.randn(*batches[1], *((n, columns) if left else (columns, n)), dtype=a.dtype)
    tensors = [a, b] if op in (tc.solve, tc.solve_ex) else [a]
    if op is tc.lu_solve:
        tensors = [*torch.linalg.lu_factor(a), b]
    return [x.to(device, dtype if is_inexact(x) else x.dtype) for x in tensors]


def as_tuple(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def plain(op, *tensors, **options):
    """On the CPU, and differentiable."""
    return getattr(torch.linalg, op.__name__)(*(widened(x.cpu()) for x in tensors), **options)


def assert_close(actual, expected, case=""):
    """Of all results, for well-conditioned matrices. Integers must be equal."""
    for got, want in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert got.shape == want.shape, case
        if is_inexact(want):
            assert got.is_complex() == want.is_complex(), case
            solve_ops.assert_close(got, want, case)
        else:
            assert got.dtype == want.dtype and torch.equal(got.cpu(), want.cpu()), case


def poisoned(results, device):
    """An `out` for results like these."""
    outs = [torch.full(x.shape, -7, dtype=x.dtype, device=device) for x in as_tuple(results)]
    outs = [x.fill_(torch.nan) if is_inexact(x) else x for x in outs]
    return tuple(outs) if len(outs) > 1 else outs[0]


def kernels_for(op, *tensors, **options):
    """All that can be forced where the tensors are. CUTLASS's plans compile slowly, so only in float32."""
    left_out = ("torch",) if tensors[0].dtype == torch.float32 else ("torch", "cutlass_sm80")
    candidates = tc.explain(op, *tensors, **options).candidates
    return [name for name in candidates if name not in left_out] or ["torch"]
