"""Programs that know nothing of this library. Each gives a step, which returns its results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], tuple[Tensor, ...]]
Draw = Callable[..., Tensor]  # from sizes to normal numbers, with the job's dtype and device

_DIMENSIONS = 8


def _data(draw: Draw, points: int) -> tuple[Tensor, Tensor]:
    x = draw(points, _DIMENSIONS) / 2
    return x, x.sum(-1).sin() + draw(points) / 8


def _gaussian_process(base: Any, arguments: Callable[[Any], tuple[Any, ...]]) -> Any:
    import gpytorch

    class Model(base):
        def __init__(self) -> None:
            super().__init__(*arguments(self))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x: Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    return Model()


def _training_step(objective: Any, x: Tensor, y: Tensor) -> Step:
    import gpytorch

    parameters = list(objective.to(x).train().parameters())

    def step() -> tuple[Tensor, ...]:
        with gpytorch.settings.fast_computations(False, False, False):
            loss = -objective(objective.model(x), y)
            return loss.detach(), *torch.autograd.grad(loss, parameters)

    return step


def exact_likelihood(draw: Draw, points: int) -> Step:
    import gpytorch

    x, y = _data(draw, points)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    model = _gaussian_process(gpytorch.models.ExactGP, lambda model: (x, y, likelihood))
    return _training_step(gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model), x, y)


def variational_bound(draw: Draw, inducing: int, points: int) -> Step:
    import gpytorch

    x, y = _data(draw, points)
    # As if partly trained: at its start, the covariance of the inducing values has no gradient to speak of.
    values = gpytorch.variational.CholeskyVariationalDistribution(inducing).to(x)
    with torch.no_grad():
        values.variational_mean.add_(draw(inducing) / 8)
        values.chol_variational_covar.mul_(0.5).add_(draw(inducing, inducing).tril() / inducing)

    def strategy(model: Any) -> tuple[Any]:
        # float32's default jitter, also for the reference
        return (gpytorch.variational.VariationalStrategy(model, x[:inducing], values, jitter_val=1e-4),)

    model = _gaussian_process(gpytorch.models.ApproximateGP, strategy)
    model.variational_strategy.variational_params_initialized.fill_(1)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    return _training_step(gpytorch.mlls.VariationalELBO(likelihood, model, points), x, y)


def normal_log_prob(draw: Draw, n: int, samples: int) -> Step:
    x, values = draw(n, n).requires_grad_(), draw(samples, n)
    mean, identity = x.new_zeros(n), torch.eye(n, dtype=x.dtype, device=x.device)

    def step() -> tuple[Tensor, ...]:
        log_prob = torch.distributions.MultivariateNormal(mean, x @ x.mT / n + identity).log_prob(values)
        return log_prob.detach(), *torch.autograd.grad(log_prob.sum(), x)

    return step


def masked_product(draw: Draw, n: int) -> Step:
    a, b = draw(n, n), draw(n, n)
    return lambda: (a.tril() @ b,)
