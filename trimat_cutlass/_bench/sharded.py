"""Times a sharded Cholesky on the ranks of a process group, with its residual and each rank's peak memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from .._solves.cholesky import cholesky_ex

_COLUMNS = 256  # of the residual, at random
_STRIP = 1024  # rows that are widened to float64 at a time


class Measured(NamedTuple):
    seconds: float
    residual: float  # in epsilons
    shard_bytes: int
    peaks: list[int]  # each rank's bytes, with its shard of the matrix; none on the CPU
    # With one rank: the same call on a plain tensor, and PyTorch's residual.
    plain_seconds: float | None = None
    peer_residual: float | None = None


def _kernel_rows(n: int, rows: range, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of an RBF kernel matrix on random points, with noise."""
    points = torch.rand(n, generator=torch.Generator().manual_seed(0), dtype=dtype).to(device)
    x = (points[rows.start : rows.stop, None] - points).square_().mul_(-50).exp_()
    x.diagonal(rows.start).add_(0.1)
    return x


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    def now() -> float:
        dist.all_reduce(token := torch.zeros(1, device=device))
        token.item()
        return time.perf_counter()

    start = now()
    call()
    return now() - start


def _residual(a: Tensor, factor: Tensor, rows: range) -> float:
    """The largest entry of `a - factor @ factor.mT` in some columns, from each rank's rows of both."""
    columns = torch.randperm(a.shape[1], generator=torch.Generator().manual_seed(1))[:_COLUMNS].to(a.device)
    is_own = (rows.start <= columns) & (columns < rows.stop)
    lines = a.new_zeros(len(columns), a.shape[1])
    lines[is_own] = factor[columns[is_own] - rows.start]
    dist.all_reduce(lines)
    worst = a.new_zeros(1, dtype=torch.float64)
    for x, y in zip(a.split(_STRIP), factor.split(_STRIP), strict=True) if rows else ():
        error = (y.double() @ lines.double().mT - x[:, columns]).abs().max()
        worst = torch.maximum(worst, error.nan_to_num(torch.inf))
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item() / torch.finfo(a.dtype).eps  # the entries of `a` are about 1 at most


def measure(n: int, dtype: torch.dtype, device: torch.device, repeats: int) -> Measured:
    """Every rank must call it."""
    ranks, most = dist.get_world_size(), -(-n // dist.get_world_size())
    rows = range(n)[most * dist.get_rank() :][:most]
    world: Any = dist.group.WORLD
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    shard, mesh = _kernel_rows(n, rows, dtype, device), DeviceMesh.from_group(world, device.type)
    a = DTensor.from_local(shard, mesh, [Shard(0)], shape=torch.Size((n, n)), stride=(n, 1))

    peaks = torch.zeros(ranks * (device.type == "cuda"), dtype=torch.int64, device=device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    factor: Any = cholesky_ex(a).L
    if device.type == "cuda":
        peaks[dist.get_rank()] = torch.cuda.max_memory_allocated(device) - before
        dist.all_reduce(peaks)
    residual = _residual(shard, factor.to_local(), rows)
    del factor

    arguments = [a, shard] if ranks == 1 else [a]
    peer_residual = None
    if ranks == 1:
        cholesky_ex(shard)
        peer_residual = _residual(shard, torch.linalg.cholesky_ex(shard).L, rows)
    times = [[_seconds(lambda x=x: cholesky_ex(x), device) for x in arguments] for _ in range(repeats)]  # type: ignore[misc]
    seconds, *plain = map(statistics.median, zip(*times, strict=True))
    plain_seconds = plain[0] if plain else None
    return Measured(
        seconds, residual, most * n * dtype.itemsize, peaks.tolist(), plain_seconds, peer_residual
    )
