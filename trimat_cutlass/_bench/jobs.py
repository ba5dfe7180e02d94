"""Whole programs under `accelerate()`, against themselves without it."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..integrations.accelerate import accelerate
from . import programs
from .case import PRECISIONS, matmul_precision
from .programs import Step
from .report import Row
from .timing import FEWEST_ROUNDS, Timing, WallTimer, timer_for


class Job(NamedTuple):
    call: str
    program: Callable[..., Step]
    precision: str
    sizes: tuple[int, ...]
    target: float
    needs: str | None = None  # a package
    is_compiled: bool = False
    gains: bool = True


_EXACT, _ELBO = "GPyTorch exact likelihood and gradient", "GPyTorch ELBO and gradient"
JOBS = {
    "J1": Job(_EXACT, programs.exact_likelihood, "float32", (8192,), 2.5, "gpytorch"),
    "J2": Job(_EXACT, programs.exact_likelihood, "float64", (8192,), 1.6, "gpytorch"),
    "J3": Job(_ELBO, programs.variational_bound, "float32", (4096, 8192), 1.8, "gpytorch"),
    "J4": Job(
        "MultivariateNormal log_prob and gradient", programs.normal_log_prob, "float32", (4096, 1024), 2.5
    ),
    "J5": Job(_EXACT, programs.exact_likelihood, "float32", (200,), 0.95, "gpytorch", gains=False),
    "J6": Job("compiled a.tril() @ b", programs.masked_product, "bfloat16", (4096,), 1.8, is_compiled=True),
}
_BUDGET_MS = 1000
_STEPS = 2  # in a row, as in a training loop
_OURS, _THEIRS = "accelerate", "plain"
# Against float64, we may be this many times as far off as the plain program, or within the floor.
_SLACK = 4
_FLOORS = {"bfloat16": 0.0, "float32": 1e-5, "float64": 1e-10}


def row(name: str, device: torch.device) -> Row:
    job = JOBS[name]
    call = f"{job.call} {job.precision} {'x'.join(map(str, job.sizes))}"
    result = Row(name, "J", call, job.program.__name__, job.precision, job.sizes, _OURS, job.target)
    with matmul_precision(job.precision):
        reference = step_of(job, device, torch.float64)()
        race = _race_compiled if job.is_compiled else _race
        timings, taken = race(step_of(job, device, PRECISIONS[job.precision]), device)
    result.kernels[_OURS], result.peers[_THEIRS] = timings[_OURS].microseconds, timings[_THEIRS].microseconds
    ours, theirs = (_error(timings[side].results, reference) for side in (_OURS, _THEIRS))
    if not ours <= max(_SLACK * theirs, _FLOORS[job.precision]):
        result.failures[_OURS] = f"wrong result: error {ours:.2e}, where the plain program has {theirs:.2e}"
    elif job.gains and not taken:
        result.failures[_OURS] = "no call was taken over"
    else:
        result.errors = {_OURS: ours, _THEIRS: theirs}
    return result


def step_of(job: Job, device: torch.device, dtype: torch.dtype) -> Step:
    """On the same numbers for every dtype."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, device=device).to(PRECISIONS[job.precision]).to(dtype)

    return job.program(draw, *job.sizes)


def _race(step: Step, device: torch.device) -> tuple[dict[str, Timing], bool]:
    """In turns, by the host's clock. The first step after the switch is thrown is not timed."""
    timer, results = WallTimer(device), {}
    times: dict[str, list[float]] = {_OURS: [], _THEIRS: []}

    def turn(side: str) -> None:
        step()
        timer.synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS):
            results[side] = step()
        timer.synchronize()
        times[side].append((time.perf_counter() - start) * 1e6 / _STEPS)

    while len(times[_OURS]) < FEWEST_ROUNDS or _STEPS * sum(map(sum, times.values())) < _BUDGET_MS * 1000:
        with accelerate() as handle:
            turn(_OURS)
        turn(_THEIRS)
    timings = {side: Timing(statistics.median(x), results[side]) for side, x in times.items()}
    return timings, bool(handle.report().taken)


def _race_compiled(step: Step, device: torch.device) -> tuple[dict[str, Timing], bool]:
    """By graph replays, which need the switch only to be compiled and captured."""
    timer, compiled, taken = timer_for(device), torch.compile(step, fullgraph=True), set[str]()

    def accelerated() -> tuple[Tensor, ...]:
        with accelerate() as handle:
            results = compiled()
        taken.update(handle.report().taken)
        return results

    with timer.active():
        timer.synchronize()  # the operands were made on another stream
        accelerated()
        compiled()
        timings = timer.race({_OURS: accelerated, _THEIRS: compiled}, _BUDGET_MS / 3)
    return timings, bool(taken)


def _error(results: tuple[Tensor, ...], reference: tuple[Tensor, ...]) -> float:
    errors = [(want - got).norm() / want.norm() for got, want in zip(results, reference, strict=True)]
    return torch.stack(errors).max().item()
