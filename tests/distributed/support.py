"""What the ranks share: meshes, the plain definitions, and the comparison of results and gradients."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import trimat_cutlass as tc
from trimat_cutlass._distributed import exchange, layout

R, S = Replicate(), Shard


@functools.cache
def mesh_of(size, device="cpu"):
    """The last ranks of the four, so that a rank's number in the mesh is not its number in the world."""
    if device == "cuda":  # A mesh of all ranks would ask for NCCL, which refuses two ranks on one card.
        return DeviceMesh.from_group(dist.group.WORLD, device)
    return DeviceMesh(device, list(range(4 - size, 4)))


def meshes(sizes, device="cpu"):
    """Those that this rank is in. Every rank must help to make each."""
    for mesh in [mesh_of(size, device) for size in sizes]:
        if mesh.get_coordinate() is not None:
            yield mesh


@contextlib.contextmanager
def small_blocks(most=3):
    """So that a small matrix takes many steps, and a move several passes."""

    def forget():
        for cached in (layout._shards, layout.contiguous, layout.cyclic):
            cached.cache_clear()

    forget()
    with mock.patch.object(layout, "MOST_BLOCK", most), mock.patch.object(exchange, "LEAST_PASS", 200):
        yield
    forget()


def spread(mesh, x, *placements):
    return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)


def _triangle(a, upper=False, unitriangular=False, diagonal=0):
    a = a.triu(diagonal) if upper else a.tril(diagonal)
    return torch.where(torch.eye(*a.shape[-2:], dtype=torch.bool), 1, a) if unitriangular else a


def _mirrored(x, conjugates=True):
    strict, diagonal = x.tril(-1), x.diagonal(dim1=-2, dim2=-1)
    return (
        strict
        + (strict.mH if conjugates else strict.mT)
        + (diagonal.real if conjugates else diagonal).diag_embed()
    )


def _cholesky(a, upper=False):
    whole = (a + a.mH) / 2
    with torch.no_grad():  # The gradient is Hermitian, though one triangle is read.
        whole.copy_(_mirrored(a.mT).mT if upper else _mirrored(a))
    return torch.linalg.cholesky(whole, upper=upper)


def _trmm(a, b, left=True, alpha=1.0, **part):
    return alpha * (_triangle(a, **part) @ b if left else b @ _triangle(a, **part))


def _trsm(a, b, left=True, alpha=1.0, **part):
    inverse = _triangle(a, **part).inverse()
    return alpha * (inverse @ b if left else b @ inverse)


def _inverse(factor, upper=False):
    lower = factor.triu().mH if upper else factor.tril()
    return (lower @ lower.mH).inverse()


def _square(conjugates, a, c=None, alpha=1.0, beta=1.0):
    found = alpha * a @ (a.mH if conjugates else a.mT)
    if c is None:
        return found
    c = c.expand(*c.shape[:-2], *found.shape[-2:])
    return found + (beta * _mirrored(c, conjugates) if beta else torch.where(torch.tensor(False), c, 0))


PLAIN = {
    tc.cholesky: _cholesky,
    tc.trsm: _trsm,
    tc.cholesky_solve: lambda b, factor, upper=False: _inverse(factor, upper) @ b,
    tc.cholesky_inverse: _inverse,
    tc.trmm: _trmm,
    tc.syrk: functools.partial(_square, False),
    tc.herk: functools.partial(_square, True),
}


def widest(x):
    return x.detach().cpu().to(torch.promote_types(x.dtype, torch.float64))


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.promote_types(dtype, torch.float64)).to(dtype)


def hidden(*shape, dtype=torch.float64, upper=False, unitriangular=False, diagonal=0):
    """A well-conditioned triangle, also of a positive definite matrix, with NaN where it does not count."""
    x = random(*shape, dtype=dtype) / (8 * max(shape[-1], 1) ** 0.5)
    x.diagonal(dim1=-2, dim2=-1).add_(1.5)
    edge = (1 if upper else -1) if unitriangular else diagonal
    return x.where(_triangle(torch.ones(shape[-2:], dtype=torch.bool), upper, diagonal=edge), torch.nan)


def assert_close(found, exact, case="", roundings=1):
    """Within 32 roundings of the largest entry in the working dtype, and so many in a 16-bit one."""
    eps = 32 * torch.finfo(torch.promote_types(found.dtype, torch.float32)).eps
    eps += roundings * torch.finfo(found.dtype).eps * (found.itemsize == 2)
    most = eps * float(exact.detach().abs().max()) if exact.numel() else 0
    if any(x.is_partial() for x in found.placements):
        found = found.redistribute(placements=[R] * found.device_mesh.ndim)
    own = widest(spread(found.device_mesh, exact, *found.placements).to_local())
    assert found.shape == exact.shape, case
    torch.testing.assert_close(
        widest(found.to_local()), own, rtol=0, atol=most, msg=lambda text: f"{case}\n{text}"
    )


@contextlib.contextmanager
def poisoned():
    """`torch.empty` then gives NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def check(mesh, op, inputs, placements, **options):
    """Compares the result and the gradients with the plain definition's in 64 bits, and gives the result."""
    case = op.__name__, mesh.shape, [(*x.shape, x.dtype) for x in inputs], placements, options
    lists = [each if isinstance(each, tuple) else (each,) for each in placements]
    sharded = [spread(mesh, x, *each).requires_grad_() for x, each in zip(inputs, lists, strict=True)]
    whole = [widest(x).requires_grad_() for x in inputs]
    exact = PLAIN[op](*whole, **{k: v for k, v in options.items() if k not in ("kernel", "out_dtype")})
    with poisoned():
        result = op(*sharded, **options)
        grad = random(*exact.shape, dtype=result.dtype)
        gradients = torch.autograd.grad(result, sharded, spread(mesh, grad, *result.placements))
    assert_close(result, exact, case)
    for found, expected in zip(gradients, torch.autograd.grad(exact, whole, widest(grad)), strict=True):
        assert_close(found, expected, ("gradient", *case), roundings=4)
    return result


def every_solve(mesh, n, width):
    a, b = hidden(n, n, dtype=torch.float32), random(n, width, dtype=torch.float32)
    for op, inputs in (
        (tc.cholesky, [a]),
        (tc.cholesky_inverse, [a]),
        (tc.trsm, [a, b]),
        (tc.cholesky_solve, [b, a]),
    ):
        check(mesh, op, inputs, [S(0)] * len(inputs))
