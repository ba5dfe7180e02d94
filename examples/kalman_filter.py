"""Tracks many targets at once with a square-root Kalman filter, and plots some of the tracks.

The filter keeps a triangle `U` with `U.mT @ U` for each covariance, which rounding cannot make indefinite.
A step is one QR factorization of a small matrix for each target. The plot needs matplotlib.
"""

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

SECONDS = 1.0  # between two measurements
ACCELERATION = 0.5  # m/s², the standard deviation of a target's random manoeuvres
START = (100.0, 100.0, 6.0, 6.0)  # the same of its first position and velocity
SENSOR = (3.0, 12.0)  # m, the range of the same of a measured coordinate
TOLERANCE = 1e-4
PLOTTED = 6


class Solver(NamedTuple):
    triangle_of: Callable[[Tensor], Tensor]
    solve_lower: Callable[[Tensor, Tensor], Tensor]


OURS = Solver(lambda a: tc.qr(a, mode="r").R, tc.trsm)
PYTORCH = Solver(
    lambda a: torch.linalg.qr(a, mode="r").R, partial(torch.linalg.solve_triangular, upper=False)
)


def model(like: Tensor) -> tuple[Tensor, Tensor]:
    """For a state that is a row (x, y, vx, vy): it becomes `state @ move + normal numbers @ push`."""
    plane = torch.eye(2, dtype=like.dtype, device=like.device)
    move, push = [[1, 0], [SECONDS, 1]], [[ACCELERATION * SECONDS**2 / 2, ACCELERATION * SECONDS]]
    return torch.kron(like.new_tensor(move), plane), torch.kron(like.new_tensor(push), plane)


def simulate(steps: int, tracks: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The true positions, the measured ones and their standard deviations, each (steps, tracks, 2)."""
    state = torch.randn(tracks, 4, device=device) * torch.tensor(START, device=device)
    (move, push), positions = model(state), []
    for _ in range(steps):
        state = state @ move + torch.randn(tracks, 2, device=device) @ push
        positions.append(state[:, :2])
    truth = torch.stack(positions)
    deviations = torch.empty_like(truth).uniform_(*SENSOR)
    return truth, truth + deviations * torch.randn_like(truth), deviations


def track(solver: Solver, measured: Tensor, deviations: Tensor) -> Tensor:
    """The estimated positions and their standard deviations, as (2, steps, tracks, 2).

    With P the predicted covariance, H the sensor's view and N its noise, `array.mT @ array` below is
    `[[H P H.mT + N, H P], [P H.mT, P]]`. Its R therefore holds the roots of the innovation's covariance and
    of the updated one on the diagonal, and the gain, but for a triangular solve, between them.
    """
    tracks, (move, push) = measured.shape[1], model(measured)
    state, root = measured.new_zeros(tracks, 4), measured.new_tensor(START).diag().expand(tracks, 4, 4)
    array, history = measured.new_zeros(tracks, 8, 6), []
    array[:, 6:] = torch.cat((push[:, :2], push), -1)
    move_and_view = torch.cat((move[:, :2], move), -1)
    for position, deviation in zip(measured, deviations, strict=True):
        state = state @ move
        array[:, :2, :2].diagonal(dim1=1, dim2=2).copy_(deviation)
        array[:, 2:6] = root @ move_and_view
        r = solver.triangle_of(array)
        whitened = solver.solve_lower(r[:, :2, :2].mT, (position - state[:, :2])[..., None])
        state, root = state + (whitened * r[:, :2, 2:]).sum(1), r[:, 2:, 2:]
        history.append(torch.stack((state[:, :2], root[..., :2].norm(dim=1))))
    return torch.stack(history, 1)


def plot(truth: Tensor, measured: Tensor, estimated: Tensor, path: Path) -> None:
    figure = Figure(figsize=(7, 6), layout="constrained")
    panel, title = figure.subplots(), f"{min(PLOTTED, truth.shape[1])} of {truth.shape[1]:,} tracks"
    for positions, label, style in (
        (measured, "measurements", {"linestyle": "", "marker": ".", "color": "0.65", "markersize": 3}),
        (truth, "the true track", {"linestyle": "--", "color": "black", "linewidth": 1}),
        (estimated, "the filter's estimate", {"color": "#0072B2"}),
    ):
        x, y = positions[:, :PLOTTED].cpu().unbind(-1)
        panel.plot(x, y, **style)[0].set_label(label)
    panel.set(xlabel="x (m)", ylabel="y (m)", title=title)
    panel.set_aspect("equal", adjustable="datalim")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
    print(f"The tracks are in {path}.")


def root_mean_square(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--tracks", type=measure.size, default=1024, help="targets")
    parser.add_argument("--steps", type=measure.size, default=50, help="measurements of each")
    parser.add_argument("--plot", type=Path, default="kalman_filter.png", help="where the picture goes")
    args = parser.parse_args(argv)
    measure.start(args.device)

    truth, *data = simulate(args.steps, args.tracks, args.device)
    estimated, deviations = found = track(OURS, *data)
    sensor, filtered = (root_mean_square(x - truth) for x in (data[0], estimated))
    print(
        f"The sensor is off by {sensor:.2f} m, and the filter by {filtered:.2f} m, "
        f"where it expects {root_mean_square(deviations):.2f} m."
    )
    plot(truth, data[0], estimated, args.plot)

    error = measure.relative_error(found, track(PYTORCH, *(x.double() for x in data)))
    calls = [partial(track, solver, *(x[:5] for x in data)) for solver in (OURS, PYTORCH)]
    times = [measure.microseconds(call, args.device) / len(truth[:5]) for call in calls]
    return 0 if measure.report("a step of all filters", error, TOLERANCE, *times) else 1


if __name__ == "__main__":
    sys.exit(main())
