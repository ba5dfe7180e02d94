"""Whole programs: with this library against without it, or under `accelerate()` against themselves."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..integrations.accelerate import accelerate
from ..integrations.accelerate._gate import build as build_gate
from . import programs
from .case import PRECISIONS, matmul_precision
from .programs import Step
from .report import Figure, Row
from .timing import FEWEST_ROUNDS, Timing, WallTimer, timer_for


class Job(NamedTuple):
    call: str
    program: Callable[..., Any]
    precision: str
    sizes: tuple[int, ...]
    needs: str | None = None  # a package
    is_compiled: bool = False
    gains: bool = True
    # The program's `side` for us, for the peer and for float64, if it has one. Else `accelerate()` is timed.
    sides: tuple[str, ...] = ()
    slack: float = 4  # Against float64, we may be this many times as far off as the peer.


_EXACT, _ELBO = "GPyTorch exact likelihood and gradient", "GPyTorch ELBO and gradient"
_NORMAL = "MultivariateNormal log_prob and gradient"
_muon = functools.partial(
    Job, "Muon step", programs.muon, sides=("trimat", "torch.optim", "exact"), slack=1.5
)
_model = functools.partial(Job, needs="transformers", slack=2)
_gpt2 = functools.partial(_model, "GPT-2 with its maps", programs.gpt2, sides=("trimat", "eager", "eager"))
_llama = functools.partial(_model, "Llama forward and backward", programs.llama, sides=("trimat", "sdpa"))
JOBS = {
    "M1": _muon("float32", (48, 768)),
    "M2": _muon("float32", (112, 2048)),
    "J1": Job(_EXACT, programs.exact_likelihood, "float32", (8192,), "gpytorch"),
    "J2": Job(_EXACT, programs.exact_likelihood, "float64", (8192,), "gpytorch"),
    "J3": Job(_ELBO, programs.variational_bound, "float32", (4096, 8192), "gpytorch"),
    "J4": Job(_NORMAL, programs.normal_log_prob, "float32", (4096, 1024)),
    "J5": Job(_EXACT, programs.exact_likelihood, "float32", (200,), "gpytorch", gains=False),
    "J6": Job("compiled a.tril() @ b", programs.masked_product, "bfloat16", (4096,), is_compiled=True),
    "J7": Job("kernel ridge regression", programs.kernel_ridge, "float32", (8192, 16)),
    "J8": Job("SOAP's refresh, qr(a @ basis)", programs.basis_refresh, "float32", (4096,)),
    "J9": _model("GPT-2 training step", programs.gpt2_training, "float32", (4, 1024, 12, 64), slack=4),
    "J10": Job("tanh(state @ w) and gradient", programs.recurrence, "float32", (200, 32, 64), gains=False),
    "J11": Job(
        f"{_EXACT}, by Cholesky against its defaults",
        programs.default_likelihood,
        "float32",
        (10000,),
        "gpytorch",
        sides=("accelerate", "defaults", "exact"),
        slack=0.01,  # The defaults give a stochastic estimate.
    ),
    "gpt2/float32": _gpt2("float32", (4, 1024, 12, 64)),
    "gpt2/bfloat16": _gpt2("bfloat16", (4, 1024, 12, 64)),
    "llama/4x2048": _llama("bfloat16", (4, 2048, 32, 64)),
    "llama/1x8192": _llama("bfloat16", (1, 8192, 32, 64)),
}
_BUDGET_MS = 1000
OURS, THEIRS = "accelerate", "plain"
HARMLESS_ERRORS = {"bfloat16": 0.0, "float32": 1e-5, "float64": 1e-10}
_TOLERANCE_WITHOUT_FLOAT64 = 2**-4  # between two passes in bfloat16, after all the layers


def group_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else name[0]


def row(name: str, device: torch.device) -> Row:
    job = JOBS[name]
    ours, theirs, *exact = job.sides or (OURS, THEIRS, THEIRS)
    dtype = PRECISIONS[job.precision]
    if ours == OURS:
        build_gate(wait=True)
    with matmul_precision(job.precision):
        reference = step_of(job, device, torch.float64, *exact)() if exact else None
        if job.sides:
            timings, taken = _race({x: step_of(job, device, dtype, x) for x in (ours, theirs)}, device)
        elif job.is_compiled:
            timings, taken = _race_compiled(step_of(job, device, dtype), device)
        else:
            timings, taken = _race(dict.fromkeys((ours, theirs), step_of(job, device, dtype)), device)
    return checked_row(name, job, timings, reference, taken)


def checked_row(
    name: str, job: Job, timings: dict[str, Timing], reference: tuple[Tensor, ...] | None, taken: bool
) -> Row:
    """`timings` has our side, and then the peer."""
    (ours, theirs), call = timings, f"{job.call} {job.precision} {'x'.join(map(str, job.sizes))}"
    result = Row(name, group_of(name), call, job.program.__name__, job.precision, job.sizes, ours)
    result.kernels[ours], result.peers[theirs] = timings[ours].microseconds, timings[theirs].microseconds
    errors = {side: error(x.results, reference or timings[theirs].results) for side, x in timings.items()}
    harmless = HARMLESS_ERRORS[job.precision] if reference else _TOLERANCE_WITHOUT_FLOAT64
    if not errors[ours] <= (allowed := max(job.slack * errors[theirs], harmless)):
        result.failures[ours] = f"wrong result: error {errors[ours]:.2e}, tolerance {allowed:.2e}"
    elif job.gains and ours == OURS and not taken:
        result.failures[ours] = "no call was taken over"
    else:
        result.errors = errors
    return result


def extra_memory(name: str, device: torch.device) -> Figure:
    """The peak of a step beyond what stays between steps."""
    job, peaks = JOBS[name], []
    for side in job.sides[:2]:
        step = step_of(job, device, PRECISIONS[job.precision], side)
        step()  # It makes the optimizer's state, and cuBLAS takes its workspace.
        torch.cuda.reset_peak_memory_stats(device)
        step()
        peaks.append((torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)) / 2**20)
    return Figure(f"extra memory of {name}", peaks[0], "MiB", f"with {job.sides[1]}, {peaks[1]:,.0f} MiB")


def step_of(job: Job, device: torch.device, dtype: torch.dtype, side: str | None = None) -> Any:
    """On the same numbers for every dtype and side."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, device=device).to(PRECISIONS[job.precision]).to(dtype)

    return job.program(draw, *job.sizes, side) if job.sides else job.program(draw, *job.sizes)


def _race(steps: dict[str, Step], device: torch.device) -> tuple[dict[str, Timing], bool]:
    """In turns, by the host's clock. The first step of a turn, after the switch is thrown, is not timed."""
    timer, results, taken, spent = WallTimer(device), {}, False, 0.0
    times: dict[str, list[float]] = {side: [] for side in steps}
    in_a_row = 2 if OURS in steps else 1  # as in a training loop; the others' steps are longer
    while min(map(len, times.values())) < FEWEST_ROUNDS or spent < _BUDGET_MS / 1000:
        for side, step in steps.items():
            with accelerate() if side == OURS else contextlib.nullcontext() as handle:
                step()
                timer.synchronize()
                start = time.perf_counter()
                for _ in range(in_a_row):
                    results[side] = step()
                timer.synchronize()
                spent += (seconds := time.perf_counter() - start)
            times[side].append(seconds * 1e6 / in_a_row)
            taken = bool(handle.report().taken) if handle else taken
    return {side: Timing(statistics.median(x), results[side]) for side, x in times.items()}, taken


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
        timings = timer.race({OURS: accelerated, THEIRS: compiled}, _BUDGET_MS / 3)
    return timings, bool(taken)


def error(results: tuple[Tensor, ...], reference: tuple[Tensor, ...]) -> float:
    pairs = zip(results, map(Tensor.double, reference), strict=True)
    return torch.stack([(want - got).norm() / want.norm() for got, want in pairs]).max().item()
