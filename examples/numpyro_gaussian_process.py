"""Samples a Gaussian process's hyperparameters with NumPyro. The model knows nothing of the switch.

It needs `pip install numpyro`, and JAX with CUDA for any speed-up.
"""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import measure
import numpy as np
import numpyro
import torch
from numpyro import distributions, infer

import trimat_cutlass.jax as tj

NOISE = 0.3


def model(x: jax.Array, y: jax.Array) -> None:
    length, noise = (numpyro.sample(name, distributions.LogNormal(-1, 1)) for name in ("length", "noise"))
    covariance = jnp.exp(-(((x[:, None] - x) / length) ** 2)) + (noise**2 + 1e-3) * jnp.eye(len(x))
    numpyro.sample("y", distributions.MultivariateNormal(0, covariance), obs=y)


@jax.jit
@jax.grad
def gradient(logarithms: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """What NUTS computes at each of its steps."""
    return infer.util.potential_energy(model, (x, y), {}, {"length": logarithms[0], "noise": logarithms[1]})


def run(n: int, samples: int) -> bool:
    x = np.linspace(0, 20, n)
    operands = np.log([1.0, 0.5]), x, np.sin(x) + NOISE * np.random.default_rng(0).standard_normal(n)
    with jax.enable_x64(True):
        exact = torch.tensor(gradient(*operands).tolist())
    arrays = [jnp.asarray(operand) for operand in operands]

    def microseconds() -> float:
        return measure.microseconds(lambda: gradient(*arrays).block_until_ready(), torch.device("cpu"))

    theirs = microseconds()
    with tj.accelerate():
        error = measure.relative_error(torch.tensor(gradient(*arrays).tolist()), exact)
        passed = measure.report(f"gradient, n = {n}", error, 1e-2, microseconds(), theirs, "JAX")
        if samples:
            sampler = infer.MCMC(
                infer.NUTS(model), num_warmup=samples, num_samples=samples, progress_bar=False
            )
            sampler.run(jax.random.key(0), *arrays[1:])
            noise = sampler.get_samples()["noise"]
            print(f"NUTS finds a noise of {noise.mean():.3f} ± {noise.std():.3f}; the data has {NOISE}.")
            passed &= bool(abs(noise.mean() - NOISE) < 5 * noise.std())
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    has_gpu = jax.default_backend() == "gpu"
    parser.set_defaults(device="cuda" if has_gpu else "cpu")
    parser.add_argument("--n", type=measure.size, default=4096 if has_gpu else 200, help="data points")
    parser.add_argument("--samples", type=int, default=100, help="of NUTS, after as many to warm up")
    args = parser.parse_args(argv)
    device = jax.devices(args.device.type)[args.device.index or 0]
    print(f"Running on {device.device_kind}.", "" if device.platform == "gpu" else "Expect no speed-up.")
    with jax.default_device(device):
        return 0 if run(args.n, args.samples) else 1


if __name__ == "__main__":
    sys.exit(main())
