"""Four ranks that share one card over gloo, and one rank over NCCL.

All but Cholesky is left to --exhaustive, since each operation compiles many programs.
"""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

import trimat_cutlass as tc
from tests.distributed.support import (
    PLAIN,
    R,
    S,
    assert_close,
    check,
    every_solve,
    hidden,
    mesh_of,
    random,
    spread,
    widest,
)
from tests.distributed.test_bounds import NAMES, factors_smooth_kernels, peaks

ORDER, WIDTH = 701, 300


def factors(mesh):
    a = hidden(ORDER, ORDER, dtype=torch.float32)
    sharded = spread(mesh, a, S(0))
    assert_close(tc.cholesky(sharded), PLAIN[tc.cholesky](widest(a)))
    if dist.get_backend(mesh.get_group()) == "nccl":
        torch.cuda.set_sync_debug_mode("error")
        tc.cholesky_ex(sharded)
        torch.cuda.set_sync_debug_mode("default")
    a[555, 555] = -1
    assert tc.cholesky_ex(spread(mesh, a, S(0))).info.to_local() == 556


def every_operation(mesh, dtype=torch.float32, dims=(0,)):
    a, b = hidden(ORDER, ORDER, dtype=dtype), random(ORDER, WIDTH, dtype=dtype)
    for dim in map(S, dims):
        check(mesh, tc.cholesky, [a], [dim])
        check(mesh, tc.cholesky_solve, [b[:, :1], a], [R, dim])
        check(mesh, tc.cholesky_inverse, [a], [dim])
        check(mesh, tc.trsm, [a, b], [dim, S(0)])
        check(mesh, tc.trmm, [a, b], [dim, dim])
        check(mesh, tc.herk, [b], [dim])


def forces_a_kernel(mesh):
    check(mesh, tc.cholesky, [hidden(ORDER, ORDER, dtype=torch.float32)], [S(0)], kernel="sm80")


def ignores_tf32(mesh):
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    with torch.autocast("cuda"):
        every_solve(mesh, ORDER, WIDTH)
    torch.backends.cuda.matmul.fp32_precision = before


def over_gloo(function, *arguments):
    torch.cuda.set_device(0)
    function(mesh_of(4, "cuda"), *arguments)


def over_nccl(*functions):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    group = dist.new_group([0], backend="nccl")
    if dist.get_rank() == 0:
        mesh = DeviceMesh.from_group(group, "cuda")
        for function in functions:
            function(mesh)
        dist.destroy_process_group(group)


@pytest.fixture
def on_card(on_ranks):
    yield on_ranks
    on_ranks.close()  # They would keep their memory on the card.


@pytest.mark.gpu
def test_a_factorization(on_card):
    on_card(over_nccl, factors)  # first, so that one rank compiles what four would
    on_card(over_gloo, factors)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_values_jitter_and_memory(on_card):
    on_card(over_nccl, every_operation, forces_a_kernel)
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.complex64):
        on_card(over_gloo, every_operation, dtype, (0, 1))
    on_card(over_gloo, ignores_tf32)
    on_card(factors_smooth_kernels, "cuda", 1500)
    for name in NAMES:
        on_card(peaks, name, (0, 0), "cuda", 4, 4096)
