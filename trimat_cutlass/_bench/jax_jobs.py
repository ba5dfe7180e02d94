"""Jitted JAX functions, traced under `trimat_cutlass.jax.accelerate()` and without it."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import jobs
from .report import Row
from .timing import FEWEST_ROUNDS, Timing

_BUDGET_SECONDS, _LOOP_SECONDS = 0.4, 0.01


class Program(NamedTuple):
    function: Callable[..., Any]  # for JAX
    operands: tuple[Tensor, ...]
    exact: Tensor  # by PyTorch, in float64


def _covariance(draw: Callable[..., Tensor], *shape: int) -> Tensor:
    x = draw(*shape).double()
    square = x @ x.mT / shape[-1] + torch.eye(shape[-1], device=x.device)
    return ((square + square.mT) / 2).float()


def cholesky(draw: Callable[..., Tensor], batch: int, n: int) -> Program:
    import jax.numpy as jnp

    a = _covariance(draw, batch, n, n).squeeze(0)
    return Program(jnp.linalg.cholesky, (a,), torch.linalg.cholesky(a.double()))


def normal_gradient(draw: Callable[..., Tensor], n: int) -> Program:
    import jax
    from jax.scipy.stats import multivariate_normal

    x, mean, covariance = draw(n), draw(n), _covariance(draw, n, n)
    precision = torch.linalg.inv(covariance.double())
    weights = precision @ (x.double() - mean)
    exact = (weights.outer(weights) - precision) / 2
    return Program(jax.grad(multivariate_normal.logpdf, 2), (x, mean, covariance), exact)


JOBS = {
    "X1": jobs.Job("jnp.linalg.cholesky", cholesky, "float32", (1, 4096), "jax"),
    "X2": jobs.Job("jnp.linalg.cholesky", cholesky, "float32", (64, 512), "jax"),
    "X3": jobs.Job("gradient of multivariate_normal.logpdf", normal_gradient, "float32", (4096,), "jax"),
}


def row(name: str, device: torch.device) -> Row:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other rows need the card too.
    import jax

    from ..jax import accelerate
    from ..jax._handler import TARGET

    job = JOBS[name]
    function, operands, exact = jobs.step_of(job, device, torch.float32)
    arrays = jax.device_put([x.cpu().numpy() for x in operands], jax.devices(device.type)[device.index or 0])
    compiled = {}
    for side, switch in ((jobs.OURS, accelerate), (jobs.THEIRS, contextlib.nullcontext)):
        with switch(), jax.default_matmul_precision("highest"):
            compiled[side] = jax.jit(function).lower(*arrays).compile()
    timings = {
        side: Timing(microseconds, (torch.from_numpy(np.array(compiled[side](*arrays))).to(device),))
        for side, microseconds in race(compiled, arrays).items()
    }
    return jobs.checked_row(name, job, timings, (exact,), f'"{TARGET}"' in str(compiled[jobs.OURS].as_text()))


def race(functions: Mapping[str, Any], arrays: Any, budget: float = _BUDGET_SECONDS) -> dict[str, float]:
    """The median microseconds of a call in a warm loop, host time included. The sides take turns."""

    def seconds(function: Any, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = function(*arrays)
        result.block_until_ready()
        return (time.perf_counter() - start) / count

    for function in functions.values():
        seconds(function, 2)
    count = max(int(min(_LOOP_SECONDS, budget / 10) / max(seconds(x, 2) for x in functions.values())), 3)
    rounds: list[list[float]] = []
    while len(rounds) < FEWEST_ROUNDS or count * sum(map(sum, rounds)) < budget:
        rounds.append([seconds(function, count) for function in functions.values()])
    return {side: 1e6 * statistics.median(x) for side, *x in zip(functions, *rounds, strict=True)}
