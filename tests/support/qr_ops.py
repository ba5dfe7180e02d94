"""Shared by the tests of QR: the functions, their definitions by SciPy, and hard matrices."""

import numpy
import scipy.linalg
import torch

import trimat_cutlass as tc
from trimat_cutlass import geqrf, householder_product, lstsq, qr

__all__ = ["geqrf", "householder_product", "lstsq", "qr"]

F32, F64 = torch.float32, torch.float64
LAYOUTS = {
    "rows": lambda x: x.contiguous(),
    "columns": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack((x, x + torch.nan), -1)[..., 0],
    "unaligned": lambda x: torch.nn.functional.pad(x.mT, (1, 0), value=torch.nan)[..., 1:].mT,
}


def kernels(op, *args, **options):
    """Every name that can be forced. The reference is too slow for a large matrix, and CUTLASS to compile."""
    names = tc.explain(op, *args, **options).candidates
    left_out = {"torch", *["reference"] * (args[0].shape[-2:].numel() > 2**15)}
    left_out |= {"cutlass_sm80"} if args[0].is_cuda else set()
    return [name for name in names if name not in left_out] or names


def as_tuple(x):
    return tuple(x) if isinstance(x, tuple) else (x,)


def _each_matrix(function, *tensors):
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in tensors))
    arrays = [x.detach().cpu().double().expand(*batch, -1, -1).numpy() for x in tensors]
    found = [as_tuple(function(*(x[index] for x in arrays))) for index in numpy.ndindex(*batch)]
    stacks = [torch.from_numpy(numpy.stack(each)) for each in zip(*found, strict=True)]
    return tuple(x.view(*batch, *x.shape[1:]) for x in stacks)


def scipy_qr(a, mode="reduced"):
    q, r = _each_matrix(lambda x: scipy.linalg.qr(x, mode="full" if mode == "complete" else "economic"), a)
    return q.new_empty(0) if mode == "r" else q, r


def scipy_geqrf(a):
    return _each_matrix(lambda x: scipy.linalg.qr(x, mode="raw")[0], a)


def scipy_lstsq(a, b):
    """By the singular value decomposition."""
    return _each_matrix(lambda x, y: scipy.linalg.lstsq(x, y)[0], a, b)[0]


def plain_product(a, tau):
    """By the definition, one reflector at a time."""
    m, n = a.shape[-2:]
    q = identity = torch.eye(m, n, dtype=a.dtype, device=a.device)
    for j in reversed(range(tau.shape[-1])):
        v = a.tril(-1)[..., j : j + 1] + identity[:, j : j + 1]
        q = q - tau[..., j, None, None] * v * (v * q).sum(-2, keepdim=True)
    return q.expand(*torch.broadcast_shapes(a.shape[:-2], tau.shape[:-1]), m, n)


def well_conditioned(*shape):
    """Its pivots have either sign, and are so far from zero that rounding flips no reflector."""
    x = torch.randn(shape, dtype=F64) / (4 * max(*shape[-2:], 1) ** 0.5)
    diagonal = x.diagonal(dim1=-2, dim2=-1)
    diagonal += 1.5 * torch.randn_like(diagonal).sign()
    return x


def operands(op, m, n, columns=2, batches=((), ())):
    """In float64. `columns=None` makes `b` a vector."""
    if op is householder_product:
        x, tau = torch.geqrf(well_conditioned(*batches[0], max(m, n), min(m, n)))
        return [x, tau * torch.ones(*batches[1], 1, dtype=F64)]
    a = well_conditioned(*batches[0], m, n)
    return [a, torch.randn((*batches[1], m, columns) if columns else (m,), dtype=F64)] if op is lstsq else [a]


def with_singular_values(m, n, values):
    left, right = (torch.linalg.qr(torch.randn(size, min(m, n), dtype=F64)).Q for size in (m, n))
    return (left * values) @ right.mT


def hard_matrices(m, n, dtype):
    """By name, in float64. Their conditions reach the largest of `dtype`, and go beyond."""
    eps, k = torch.finfo(dtype).eps, min(m, n)
    rows, cols, steps = (torch.linspace(0, 1, size, dtype=F64) for size in (m, n, k))
    rows, normal, ones = rows[:, None], torch.randn(m, n, dtype=F64), torch.ones(m, n, dtype=F64)
    return {
        "normal": normal,
        "positive": torch.rand(m, n, dtype=F64),
        "banded": normal.tril(2).triu(-2),
        "upper triangle": normal.triu(),
        "lower triangle": normal.tril(),
        "nearly upper": normal.triu() + eps * normal.tril(-1),
        "reversed identity": torch.eye(m, n, dtype=F64).flip(0),
        "graded columns": normal * eps ** (4 * cols - 2),
        "graded rows": normal * eps ** (2 * rows),
        "growing rows": normal * eps ** (2 - 2 * rows),
        "the Gram matrix's limit": with_singular_values(m, n, eps ** (steps / 2)),
        "the largest condition": with_singular_values(m, n, eps**steps),
        "beyond it": with_singular_values(m, n, eps ** (2 * steps)),
        "clustered": with_singular_values(m, n, torch.where(steps < 0.5, 1, 8 * eps)),
        "one small value": with_singular_values(m, n, torch.where(steps < 1, 1, eps)),
        "nearly collinear": normal[:, :1] + 8 * eps * normal,
        "repeated columns": normal[:, torch.arange(n) // 2],
        "zero columns": normal * (torch.arange(n) % 3 > 0),
        "half the rank": with_singular_values(m, n, steps < 0.5),
        "ones": ones,
        "zeros": 0 * ones,
        "Vandermonde": rows ** torch.arange(n),
        "Hilbert": 1 / (1 + torch.arange(m, dtype=F64)[:, None] + torch.arange(n)),
    }
