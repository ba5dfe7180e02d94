"""Fits a Gaussian process to noisy points by its marginal likelihood, and plots its prediction.

The plot needs matplotlib.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import measure
import torch
from matplotlib.figure import Figure
from torch import Tensor

import trimat_cutlass as tc

NOISE = 0.2  # of the data
START = (0.3, 1.0, 0.5)  # the kernel's length and height, and the noise
TOLERANCE = 2e-3  # float32 loses digits to the kernel matrix's condition number, in any library


class Solver(NamedTuple):
    cholesky: Callable[[Tensor], Tensor]
    cholesky_solve: Callable[[Tensor, Tensor], Tensor]
    trsm: Callable[[Tensor, Tensor], Tensor]


OURS = Solver(tc.cholesky, tc.cholesky_solve, tc.trsm)
PYTORCH = Solver(
    torch.linalg.cholesky, torch.cholesky_solve, partial(torch.linalg.solve_triangular, upper=False)
)


def truth(x: Tensor) -> Tensor:
    return torch.sin(6 * x) + 0.5 * torch.cos(15 * x)


def covariance(logs: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    length, height, _ = logs.exp()
    return height**2 * torch.exp(-0.5 * ((rows[:, None] - columns) / length) ** 2)


def condition(solver: Solver, logs: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the observations' covariance, and the weight of each observation."""
    factor = solver.cholesky(covariance(logs, x, x) + torch.diag((2 * logs[2]).exp().expand_as(x)))
    return factor, solver.cholesky_solve(y[:, None], factor)[:, 0]


def loss_and_gradient(solver: Solver, logs: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The negative log marginal likelihood, for each point."""
    logs = logs.detach().requires_grad_()
    factor, weights = condition(solver, logs, x, y)
    loss = (0.5 * y * weights + factor.diagonal().log()).mean() + 0.5 * math.log(2 * math.pi)
    return loss.detach(), torch.autograd.grad(loss, logs)[0]


def predict(solver: Solver, logs: Tensor, x: Tensor, y: Tensor, grid: Tensor) -> Tensor:
    """The mean and the standard deviation of the function on the grid, as two rows."""
    (factor, weights), between = condition(solver, logs, x, y), covariance(logs, x, grid)
    variance = (2 * logs[1]).exp() - solver.trsm(factor, between).square().sum(0)
    return torch.stack([weights @ between, variance.clamp_min(0).sqrt()])


def fit(logs: Tensor, x: Tensor, y: Tensor, steps: int) -> Tensor:
    logs = logs.clone()
    adam = torch.optim.Adam([logs], lr=0.1, betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    for _ in range(steps):
        logs.grad = loss_and_gradient(OURS, logs, x, y)[1]
        adam.step()
        schedule.step()
    return logs


def plot(x: Tensor, y: Tensor, grid: Tensor, prediction: Tensor, path: Path) -> None:
    x, y, grid, (mean, deviation) = x.cpu(), y.cpu(), grid.cpu(), prediction.cpu()
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    panel = figure.subplots()
    panel.plot(x, y, ".", color="0.65", markersize=2, label="observations", zorder=0)
    panel.plot(grid, truth(grid), "--", color="black", linewidth=1, label="the true function")
    panel.plot(grid, mean, color="#0072B2", label="predicted mean")
    band = mean - 2 * deviation, mean + 2 * deviation
    panel.fill_between(grid, *band, color="#0072B2", alpha=0.2, linewidth=0, label="± 2 standard deviations")
    panel.set(xlabel="x", ylabel="y", title=f"A Gaussian process on {len(x):,} points")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)
    print(f"The prediction is in {path}.")


def compare(name: str, task: Callable[..., Tensor], *tensors: Tensor) -> bool:
    exact = task(PYTORCH, *(x.double() for x in tensors))
    calls = [partial(task, solver, *tensors) for solver in (OURS, PYTORCH)]
    times = [measure.microseconds(call, exact.device) for call in calls]
    return measure.report(name, measure.relative_error(calls[0](), exact), TOLERANCE, *times)


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--n", type=measure.size, default=4096 if measure.HAS_GPU else 500, help="points")
    parser.add_argument("--steps", type=measure.size, default=50, help="training steps")
    parser.add_argument("--plot", type=Path, default="gaussian_process.png", help="where the picture goes")
    args = parser.parse_args(argv)
    measure.start(args.device)

    x = 1.5 * torch.rand(args.n, device=args.device) - 1
    x += 0.5 * (x > -0.1)  # a gap, where the prediction is less sure
    y = truth(x) + NOISE * torch.randn_like(x)
    grid, start = torch.linspace(-1.2, 1.2, 512, device=args.device), x.new_tensor(START).log()

    logs = fit(start, x, y, args.steps)
    before, after = (loss_and_gradient(OURS, each, x, y)[0].item() for each in (start, logs))
    length, height, noise = logs.exp().tolist()
    print(f"n = {args.n}: {args.steps} steps took the loss from {before:.3f} to {after:.3f}.")
    print(f"Length {length:.3f}, height {height:.3f}; the noise is {noise:.3f} (truly {NOISE}).")
    plot(x, y, grid, predict(OURS, logs, x, y, grid), args.plot)

    # At the start, since the gradient of a finished fit is nearly zero.
    trained = compare("a training step", lambda *given: loss_and_gradient(*given)[1], start, x, y)
    return 0 if compare("the prediction", predict, logs, x, y, grid) and trained and after < before else 1


if __name__ == "__main__":
    sys.exit(main())
