"""The promises on residuals, jitter, memory and balance, at the block sizes that users get."""

import contextlib
import itertools
import statistics
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trimat_cutlass as tc
from tests.distributed.support import PLAIN, S, meshes, spread
from tests.solves.test_stability import (
    assert_as_stable,
    column_residuals,
    factor_residual,
    matrices,
    with_twice_the_least_jitter,
)
from tests.support.exhaustive import only_exhaustive
from tests.support.solve_ops import kernel_matrix
from trimat_cutlass._bench import scaling
from trimat_cutlass._torch import call_cache

NAMES = [op.__name__ for op in PLAIN if op is not tc.herk]


def residuals(size, dtype):
    n = 139
    for mesh in meshes([size]):
        for index, a in enumerate(matrices(n, dtype)):
            dim, lower, b = S((index + size) % 2), torch.linalg.cholesky(a), a[:, ::5].contiguous()
            factor, x, y = (spread(mesh, *each) for each in ((lower, dim), (b, S(0)), (b[:, :3], S(0))))
            found = tc.cholesky(spread(mesh, a, dim)).full_tensor()
            assert_as_stable(factor_residual(found, a), factor_residual(lower, a), dtype)
            whole = lower.double() @ lower.double().mT
            for matrix, given, ours, theirs in (
                (lower, b, tc.trsm(factor, x), torch.linalg.solve_triangular(lower, b, upper=False)),
                (whole, b[:, :3], tc.cholesky_solve(y, factor), torch.cholesky_solve(b[:, :3], lower)),
            ):
                assert_as_stable(
                    *(column_residuals(matrix, each, given) for each in (ours.full_tensor(), theirs)), dtype
                )


@pytest.mark.sampled("size")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_residuals_are_at_most_four_times_pytorch_s(on_ranks, size, dtype):
    on_ranks(residuals, size, dtype)


def factors_smooth_kernels(device, n):
    def succeeds(a):
        return not torch.linalg.cholesky_ex(a).info

    for mesh in meshes([4 if device == "cuda" else 2], device):
        for kind, length in (("random", 1), ("sorted", 10), ("even", 0.3)):
            a = with_twice_the_least_jitter(kernel_matrix(kind, n, length).to(device), succeeds)
            assert tc.cholesky_ex(spread(mesh, a, S(0))).info.to_local() == 0


def test_twice_the_jitter_that_pytorch_needs_is_enough(on_ranks):
    on_ranks(factors_smooth_kernels, "cpu", 300)


class CpuPeak(TorchDispatchMode):
    """Of the tensors that ops make, inside the library's own ops too."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "trimat_cutlass":
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if not func.is_view and not func._schema.is_mutable and func.namespace == "aten":
            self.alive = {x: size for x, size in self.alive.items() if not x.expired()}
            for x in tree_leaves(result):
                if type(x) is torch.Tensor and x.is_cpu:
                    self.alive[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
            self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


@contextlib.contextmanager
def peak_of(device):
    """Gives a function that tells the most bytes that were added so far."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield lambda: torch.cuda.max_memory_allocated() - before
    else:
        with CpuPeak() as peak:
            yield lambda: peak.bytes


@contextlib.contextmanager
def workspace():
    """Gives a function that tells the largest of any plan so far, which the bound leaves out."""
    sizes, load = [0], call_cache.load

    def noting(plan, *arguments):
        sizes.append(plan.workspace_bytes)
        return load(plan, *arguments)

    call_cache.clear()
    with mock.patch.object(call_cache, "load", noting):
        yield lambda: max(sizes)


def peaks(name, dims, device, size, n):
    op, panel = getattr(tc, name), 1 / 8
    count = 1 if op in (tc.cholesky, tc.cholesky_inverse) else 2
    for mesh in meshes([size], device):
        inputs = [spread(mesh, torch.eye(n) + 0.5 / n, S(dim)).requires_grad_() for dim in dims[:count]]
        shard = inputs[0].to_local().nbytes
        with peak_of(device) as added, workspace() as largest:
            result = op(*inputs)
            assert added() >= shard
            forward = count + (added() - largest()) / shard
            result.backward(DTensor.from_local(torch.ones_like(result.to_local()), mesh, result.placements))
            backward = count + (added() - largest()) / shard
        assert forward <= 3 + 6 * panel and backward <= 6 + 12 * panel, (name, forward, backward)


@pytest.mark.parametrize(
    ("name", "dims"),
    [(NAMES[0], (0,)), *map(only_exhaustive, NAMES[1:], itertools.cycle([(0, 1), (1, 0)]))],
    ids=str,
)
def test_a_rank_needs_three_shards_and_six_panels_or_twice_that_backwards(on_ranks, name, dims):
    on_ranks(peaks, name, dims, "cpu", 2, 512)


def traces(n, size):
    return [scaling.trace(n, rank, size, torch.float32) for rank in range(size)]


@pytest.mark.parametrize(("n", "size"), [(999, 4), only_exhaustive(262144, 8)])
def test_the_ranks_share_the_operations_of_one_factorization(n, size):
    found = traces(n, size)
    assert sum(x.operations for x in found) == pytest.approx(n**3 / 3, rel=2 / n)
    for counts in ([x.operations for x in found], [x.sent for x in found], [x.received for x in found]):
        assert max(counts) < 1.15 * statistics.fmean(counts)


def test_panels_travel_under_the_trailing_update():
    found = traces(999, 4)[0]
    started = {index: (done, size) for done, _, index, size in found.events if size}
    hidden_bytes = sum(
        started[index][1]
        for done, _, index, size in found.events
        if size is None and done > started[index][0]
    )
    assert hidden_bytes > 0.5 * sum(size for _, size in started.values())
