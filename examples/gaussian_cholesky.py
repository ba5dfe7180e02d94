"""Samples from a Gaussian given by its Cholesky factor, and trains that factor by variational inference."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import measure
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

import trimat_cutlass as tc

Product = Callable[[Tensor, Tensor], Tensor]
CORRELATION = 0.6  # between neighbouring coordinates of the target


def plain_trmm(a: Tensor, b: Tensor) -> Tensor:
    return a.tril() @ b


def gaussian(factor: Tensor) -> MultivariateNormal:
    return MultivariateNormal(factor.new_zeros(len(factor)).double(), scale_tril=factor.double().tril())


def gradient(trmm: Product, factor: Tensor, whitening: Tensor, noise: Tensor) -> Tensor:
    """Of KL(model, target), estimated from samples. `whitening` is the inverse of the target's factor."""
    factor = factor.detach().requires_grad_()
    samples = trmm(factor, noise)
    loss = trmm(whitening, samples).square().sum() / (2 * noise.size(1)) - factor.diagonal().log().sum()
    return torch.autograd.grad(loss, factor)[0]


def exact_gradient(factor: Tensor, target: MultivariateNormal, noise: Tensor) -> Tensor:
    factor = factor.double().requires_grad_()
    loss = -target.log_prob((factor.tril() @ noise.double()).mT).mean() - gaussian(factor).entropy()
    return torch.autograd.grad(loss, factor)[0]


def run(n: int, samples: int, steps: int, device: torch.device) -> bool:
    position = torch.arange(n, dtype=torch.float64, device=device)
    target = gaussian(torch.linalg.cholesky(CORRELATION ** (position[:, None] - position).abs()))
    identity = torch.eye(n, device=device)
    whitening = torch.linalg.solve_triangular(target.scale_tril, identity.double(), upper=False).float()

    factor = identity.clone()
    before = kl_divergence(gaussian(factor), target).item()
    for step in range(steps):
        rate = 0.2 / (1 + n / samples) * (1 - step / steps)  # Fewer samples make a noisier gradient.
        factor -= rate * gradient(tc.trmm, factor, whitening, torch.randn(n, samples, device=device))
    after = kl_divergence(gaussian(factor), target).item()
    print(f"n = {n}: {steps} steps took the KL divergence from {before:.1f} to {after:.1f}.")

    # A sample made from this noise has a known density, which MultivariateNormal must find again.
    noise = torch.randn(n, samples, device=device)
    model = gaussian(factor)
    distances = 2 * (model.log_prob(model.mean) - model.log_prob(tc.trmm(factor, noise).double().mT))
    error = measure.relative_error(distances, noise.double().square().sum(0))
    times = [measure.microseconds(partial(trmm, factor, noise), device) for trmm in (tc.trmm, plain_trmm)]
    sampled = measure.report("  sampling", error, 1e-5, *times)

    versions = [partial(gradient, trmm, factor, whitening, noise) for trmm in (tc.trmm, plain_trmm)]
    error = measure.relative_error(versions[0](), exact_gradient(factor, target, noise))
    times = [measure.microseconds(version, device) for version in versions]
    return measure.report("  loss and gradient", error, 1e-4, *times) and sampled and after < before


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    sizes = [500, 4096] if measure.HAS_GPU else [500]
    parser.add_argument("--n", type=measure.size, nargs="+", default=sizes, help="dimensions of the Gaussian")
    parser.add_argument("--samples", type=measure.size, default=1024, help="samples in each step")
    parser.add_argument("--steps", type=measure.size, default=50, help="training steps")
    args = parser.parse_args(argv)
    measure.start(args.device)
    passed = [run(n, args.samples, args.steps, args.device) for n in args.n]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
