"""What `accelerate()` costs: a first step with an empty kernel cache, and peak memory beside PyTorch's."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, linalg

from .._jit.pool import cores
from ..integrations.accelerate import accelerate
from . import jax_jobs, jobs, programs
from .report import Figure
from .timing import WallTimer

FIRST_STEPS = {
    "K1": jobs.JOBS["J1"],
    "K2": jobs.Job("GPTQ's factor of an inverse", programs.factor_of_inverse, "float32", (4096,)),
}
# The order of a positive definite, column-major float32 matrix, and a call on that and on a copy of it.
MEMORY_CASES: dict[str, tuple[int, Callable[[Tensor, Tensor], Any]]] = {
    "cholesky in place": (32768, lambda a, b: linalg.cholesky(a, out=a)),
    "solve_triangular in place": (16383, lambda a, b: linalg.solve_triangular(a, b, upper=False, out=b)),
    "cholesky_inverse in place": (16384, lambda a, b: torch.cholesky_inverse(a, out=a)),
    "inv": (16383, lambda a, b: linalg.inv(a)),
    "solve": (8191, linalg.solve),
    "an unaligned product": (8191, torch.mm),
}


def all_jobs() -> dict[str, jobs.Job]:
    return jobs.JOBS | FIRST_STEPS | jax_jobs.JOBS


def first_step(name: str, device: torch.device) -> Figure:
    job, spawn = FIRST_STEPS[name], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        seconds, compiling = process.submit(_first_step, job, device, folder).result()
    detail = f"{job.call} {job.sizes[0]}; {compiling:.1f} s of it compiling, on {cores()} cores"
    return Figure(f"{name}: first step, cold cache", seconds, "s", detail)


def _first_step(job: jobs.Job, device: torch.device, cache_folder: str) -> tuple[float, float]:
    os.environ["TRIMAT_CACHE_DIR"] = cache_folder
    step, timer = jobs.step_of(job, device, torch.float32), WallTimer(device)
    timer.synchronize()
    start = time.perf_counter()
    with accelerate() as handle:
        results = step()
    timer.synchronize()
    seconds, reference = time.perf_counter() - start, jobs.step_of(job, device, torch.float64)()
    ours, theirs = (jobs.error(x, reference) for x in (results, step()))
    if not ours <= max(job.slack * theirs, jobs.HARMLESS_ERRORS[job.precision]):
        raise RuntimeError(f"wrong result: error {ours:.2e}, where the plain program has {theirs:.2e}")
    return seconds, handle.report().compile_seconds


def peak_memory(device: torch.device) -> Iterator[Figure]:
    """Beyond the operands."""
    for name, (order, call) in MEMORY_CASES.items():
        peaks = []
        for switch in (accelerate, contextlib.nullcontext):
            a = torch.ones(order, order, device=device).fill_diagonal_(order).mT
            b = a.clone()
            torch.cuda.reset_peak_memory_stats(device)
            before = torch.cuda.memory_allocated(device)
            with switch() as handle:
                call(a, b)
            if handle and not handle.report().taken:
                raise RuntimeError(f"{name} was not taken over")
            peaks.append((torch.cuda.max_memory_allocated(device) - before) / 2**20)
            del a, b
        yield Figure(f"peak memory of {name}, order {order}", peaks[0], "MiB", f"PyTorch {peaks[1]:,.0f} MiB")
