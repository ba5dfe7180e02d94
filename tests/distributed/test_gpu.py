"""Four ranks that share one card over gloo, and one rank over NCCL. As one test, they start once."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

import trimat_cutlass as tc
from tests.distributed.support import R, S, check, every_solve, hidden, mesh_of, random, spread
from tests.distributed.test_bounds import NAMES, factors_smooth_kernels, peaks


def every_operation(mesh, dtype, dims):
    n = 701
    a, b = hidden(n, n, dtype=dtype), random(n, 300, dtype=dtype)
    for dim in map(S, dims):
        check(mesh, tc.cholesky, [a], [dim])
        check(mesh, tc.cholesky_solve, [b[:, :1], a], [R, dim])
        check(mesh, tc.cholesky_inverse, [a], [dim])
        check(mesh, tc.trsm, [a, b], [dim, S(0)])
        check(mesh, tc.trmm, [a, b], [dim, dim])
        check(mesh, tc.herk, [b], [dim])
    a[555, 555] = -1
    assert tc.cholesky_ex(spread(mesh, a, S(0))).info.to_local() == 556


def over_gloo(dtype, dims):
    torch.cuda.set_device(0)
    every_operation(mesh_of(4, "cuda"), dtype, dims)


def ignoring_tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    with torch.autocast("cuda"):
        every_solve(mesh_of(4, "cuda"), 701, 300)
    torch.backends.cuda.matmul.fp32_precision = before


def over_nccl():
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    group = dist.new_group([0], backend="nccl")
    if dist.get_rank() == 0:
        mesh = DeviceMesh.from_group(group, "cuda")
        every_operation(mesh, torch.float32, (0,))
        check(mesh, tc.cholesky, [hidden(701, 701, dtype=torch.float32)], [S(0)], kernel="sm80")
        a = spread(mesh, hidden(701, 701, dtype=torch.float32), S(0))
        tc.cholesky_inverse(tc.cholesky_ex(a).L)
        torch.cuda.set_sync_debug_mode("error")
        tc.cholesky_inverse(tc.cholesky_ex(a).L)
        torch.cuda.set_sync_debug_mode("default")
        dist.destroy_process_group(group)


@pytest.mark.gpu
def test_values_jitter_and_memory(on_ranks, exhaustive):
    on_ranks(over_nccl)  # first, so that one rank compiles what four would
    on_ranks(over_gloo, torch.float32, (0,))
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.complex64) if exhaustive else ():
        on_ranks(over_gloo, dtype, (1,) if dtype is torch.float32 else (0, 1))
    on_ranks(ignoring_tf32)
    on_ranks(factors_smooth_kernels, "cuda", 1500)
    for name in NAMES if exhaustive else NAMES[:1]:
        on_ranks(peaks, name, (0, 0), "cuda", 4, 4096)
    on_ranks.close()  # They would keep their memory on the card.
