"""Shared by the tests of LU: the functions, their operands, and their definitions by PyTorch in float64."""

import torch

import trimat_cutlass as tc
from tests.support import solve_ops

FUNCTIONS = (tc.lu_factor_ex, tc.lu_solve, tc.solve, tc.inv, tc.slogdet)
ALL_FUNCTIONS = (*FUNCTIONS, tc.lu_factor, tc.solve_ex, tc.inv_ex)
KERNELS = ("blocked", "sm80", "small", "cutlass_sm80", "reference")


def name_of(value):
    return getattr(value, "__name__", None)


def shuffled(*shape):
    """`(..., M, N)`, well conditioned, with pivots that no rounding changes. Most of them exchange."""
    *batch, rows, cols = shape
    a = torch.randn(shape, dtype=torch.float64) / (8 * max(rows, cols, 1) ** 0.5)
    diagonal = a.diagonal(dim1=-2, dim2=-1)
    diagonal += (1 + torch.rand(diagonal.shape)) * torch.randn(diagonal.shape).sgn()
    return a.gather(-2, torch.rand(*batch, rows, 1).argsort(-2).expand(shape))


def operands(op, n, columns=3, batches=((), ()), dtype=torch.float64, device="cpu", left=True):
    a = shuffled(*batches[0], n, n)
    b = torch.randn(*batches[1], *((n, columns) if left else (columns, n)), dtype=torch.float64)
    tensors = [a, b] if op in (tc.solve, tc.solve_ex) else [a]
    if op is tc.lu_solve:
        tensors = [*torch.linalg.lu_factor(a), b]
    return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in tensors]


def as_tuple(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def plain(op, *tensors, **options):
    """On the CPU, and differentiable."""
    wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]
    return getattr(torch.linalg, op.__name__)(*wide, **options)


def assert_close(actual, expected, case=""):
    """Of all results, for well-conditioned matrices. Integers must be equal."""
    for got, want in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert got.shape == want.shape, case
        if want.is_floating_point():
            solve_ops.assert_close(got, want, case)
        else:
            assert got.dtype == want.dtype and torch.equal(got.cpu(), want.cpu()), case


def poisoned(results, device):
    """An `out` for results like these."""
    outs = [torch.full(x.shape, -7, dtype=x.dtype, device=device) for x in as_tuple(results)]
    outs = [x.fill_(torch.nan) if x.is_floating_point() else x for x in outs]
    return tuple(outs) if len(outs) > 1 else outs[0]


def kernels_for(op, *tensors, **options):
    """All that can be forced where the tensors are. CUTLASS's plans compile slowly, so only in float32."""
    left_out = ("torch", "cutlass_sm80") if tensors[0].dtype == torch.float64 else ("torch",)
    candidates = tc.explain(op, *tensors, **options).candidates
    return [name for name in candidates if name not in left_out] or ["torch"]
