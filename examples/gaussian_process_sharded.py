"""Fits an exact Gaussian process whose kernel matrix is sharded by rows, so that no rank holds all of it.

Start it with: torchrun --standalone --nproc-per-node GPUS examples/gaussian_process_sharded.py
"""

import math
import os
import sys
from collections.abc import Sequence

import measure
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from tqdm import trange

import trimat_cutlass as tc

NOISE = 0.2  # of the data
START = (1.0, 1.0, 0.5)  # the kernel's length and height, and the noise


def truth(x: Tensor) -> Tensor:
    return torch.sin(3 * x[:, 0]) * torch.cos(2 * x[:, 1])


def covariance(logs: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    length, height, _ = logs.exp()
    squares = (rows[:, :1] - columns[:, 0]).square_().add_((rows[:, 1:] - columns[:, 1]).square_())
    return height**2 * (squares * (-0.5 / length**2)).exp_()


def summed(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


class Model:
    """Every rank has all the points, which are few bytes, and makes only its own rows of each matrix."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.mesh = x, DeviceMesh.from_group(dist.group.WORLD, x.device.type)
        most = math.ceil(len(x) / self.mesh.size())  # DTensor cuts as torch.chunk does
        self.own = slice(most * dist.get_rank(), most * (dist.get_rank() + 1))
        self.y = self.sharded(y[self.own, None])

    def sharded(self, rows: Tensor) -> DTensor:
        shape = torch.Size((len(self.x), rows.shape[1]))
        return DTensor.from_local(rows, self.mesh, [Shard(0)], shape=shape, stride=(shape[1], 1))

    def factor(self, logs: Tensor) -> DTensor:
        rows = covariance(logs, self.x[self.own], self.x)
        rows.diagonal(self.own.start).add_((2 * logs[2]).exp())
        return tc.cholesky(self.sharded(rows))

    def loss(self, logs: Tensor) -> Tensor:
        """This rank's share of the negative log marginal likelihood, for each point."""
        factor = self.factor(logs)
        white, diagonal = tc.trsm(factor, self.y).to_local(), factor.to_local().diagonal(self.own.start)
        return (0.5 * white[:, 0] ** 2 + diagonal.log() + 0.5 * math.log(2 * math.pi)).sum() / len(self.x)

    def predict(self, logs: Tensor, points: Tensor) -> Tensor:
        weights = tc.cholesky_solve(self.y, self.factor(logs)).to_local()
        return summed(covariance(logs, points, self.x[self.own]) @ weights[:, 0])


def fit(n: int, steps: int, device: torch.device) -> bool:
    """Says whether it has found the noise and the function."""
    torch.manual_seed(0)  # All ranks must draw the same data.
    x, unseen = (2 * torch.rand(count, 2).to(device) - 1 for count in (n, 1000))
    model, speaks = Model(x, truth(x) + NOISE * torch.randn(n).to(device)), dist.get_rank() == 0

    logs = x.new_tensor(START).log().requires_grad_()
    adam = torch.optim.Adam([logs], lr=0.2, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    for _ in (progress := trange(steps, desc="fitting", unit="step", disable=not speaks)):
        loss = model.loss(logs)
        # Every rank takes part in the backward pass, and gets the gradient through its own rows.
        logs.grad = summed(torch.autograd.grad(loss, logs)[0])
        adam.step()
        schedule.step()
        progress.set_postfix(loss=f"{summed(loss.detach()).item():.3f}")

    length, height, noise = logs.exp().tolist()
    error = (model.predict(logs.detach(), unseen) - truth(unseen)).square().mean().sqrt().item()
    if speaks:
        print(f"{n:,} points on {dist.get_world_size()} rank(s), over {dist.get_backend()}.")
        print(f"Length {length:.3f}, height {height:.3f}; the noise is {noise:.3f} (truly {NOISE}).")
        print(f"At unseen points, the prediction is off by {error:.3f}.")
    return abs(noise / NOISE - 1) < 0.25 and error < NOISE


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--points", type=measure.size, default=16384 if measure.HAS_GPU else 500, help="data")
    parser.add_argument("--steps", type=measure.size, default=20, help="training steps")
    args = parser.parse_args(argv)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node GPUS")

    device, backend = args.device, "gloo"
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count():  # NCCL needs a GPU for each rank
            backend = "nccl"
    dist.init_process_group(backend)
    has_fitted = fit(args.points, args.steps, device)
    dist.destroy_process_group()
    return 0 if has_fitted else 1


if __name__ == "__main__":
    sys.exit(main())
