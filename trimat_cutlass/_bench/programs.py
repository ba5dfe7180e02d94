"""The programs of `jobs`. Each gives a step, which returns its results.

Those without a `side` know nothing of this library.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..optim import Muon

Step = Callable[[], tuple[Tensor, ...]]
Draw = Callable[..., Tensor]  # from sizes to normal numbers, with the job's dtype and device

_DIMENSIONS = 8
# The weights of a layer of GPT-2 and of Llama 3.2 1B, by the model's width.
LAYERS = {
    768: [(2304, 768), (768, 768), (3072, 768), (768, 3072)],
    2048: [*[(2048, 2048), (512, 2048), (8192, 2048)] * 2, (2048, 8192)],
}
LLAMA = {"vocab_size": 128256, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}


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


def _training_step(objective: Any, x: Tensor, y: Tensor, settings: Callable[[], Any] | None = None) -> Step:
    import gpytorch

    parameters = list(objective.to(x).train().parameters())

    def step() -> tuple[Tensor, ...]:
        with settings() if settings else gpytorch.settings.fast_computations(False, False, False):
            loss = -objective(objective.model(x), y)
            return loss.detach(), *torch.autograd.grad(loss, parameters)

    return step


def exact_likelihood(draw: Draw, points: int, settings: Callable[[], Any] | None = None) -> Step:
    import gpytorch

    x, y = _data(draw, points)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    model = _gaussian_process(gpytorch.models.ExactGP, lambda model: (x, y, likelihood))
    return _training_step(gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model), x, y, settings)


def default_likelihood(draw: Draw, points: int, side: str) -> Step:
    """By default GPyTorch uses conjugate gradients above 800 points."""
    from gpytorch.settings import max_cholesky_size

    size = max_cholesky_size.value() if side == "defaults" else points
    return exact_likelihood(draw, points, lambda: max_cholesky_size(size))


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


def factor_of_inverse(draw: Draw, n: int) -> Step:
    x, factor = draw(n, n), torch.linalg.cholesky
    hessian = x + x.mT + 4 * n**0.5 * torch.eye(n, dtype=x.dtype, device=x.device)
    return lambda: (factor(torch.cholesky_inverse(factor(hessian)), upper=True),)


def recurrence(draw: Draw, steps: int, batch: int, n: int) -> Step:
    # Nearly the identity, so that the state neither dies out nor turns chaotic.
    first, w = draw(batch, n, n), draw(batch, n, n) / n**2
    w.diagonal(dim1=-2, dim2=-1).add_(1)
    w.requires_grad_()

    def step() -> tuple[Tensor, ...]:
        state = first
        for _ in range(steps):
            state = torch.tanh(state @ w)
        return state.detach(), *torch.autograd.grad(state.sum(), w)

    return step


def kernel_ridge(draw: Draw, points: int, dimensions: int) -> Step:
    """An RBF kernel matrix, and its weights by the general solver, as most programs have it."""
    x = draw(points, dimensions)
    y = x.sum(-1, keepdim=True).sin() + draw(points, 1) / 8

    def step() -> tuple[Tensor, ...]:
        kernel = torch.exp(torch.cdist(x, x).square() / (-2 * dimensions))
        kernel.diagonal().add_(0.1)
        return (torch.linalg.solve(kernel, y),)

    return step


def basis_refresh(draw: Draw, order: int) -> Step:
    """A step of orthogonal iteration on the statistics of the gradients. Rounding may flip a sign."""
    gradients = draw(order, 2 * order)
    a = gradients @ gradients.mT / order
    basis = torch.linalg.qr(draw(order, order).double()).Q.to(a.dtype).contiguous()
    return lambda: (torch.linalg.qr(a @ basis).Q.abs(),)


def masked_product(draw: Draw, n: int) -> Step:
    a, b = draw(n, n), draw(n, n)
    return lambda: (a.tril() @ b,)


def muon(draw: Draw, count: int, width: int, side: str) -> Step:
    grads = [draw(*shape) for shape in LAYERS[width] * (count // len(LAYERS[width]))]
    if side == "exact":
        return lambda: tuple(_muon_update(grad).float() for grad in grads)
    params = [torch.zeros_like(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    # With full decay, every step leaves just its own update.
    optimizer = (Muon if side == "trimat" else torch.optim.Muon)(params, lr=1, weight_decay=1)
    return lambda: optimizer.step() or tuple(params)


def _muon_update(grad: Tensor) -> Tensor:
    if grad.shape[0] > grad.shape[1]:
        return (grad.shape[0] / grad.shape[1]) ** 0.5 * _muon_update(grad.mT).mT
    x = grad / grad.norm()
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return -x


def _transformer(draw: Draw, maker: Any, config: Any, attention: str, *shape: int) -> tuple[Any, Tensor]:
    """And its tokens. bfloat16 holds its random weights exactly, so every precision has the same ones."""
    from ..integrations.transformers import register

    register()
    torch.manual_seed(0)
    with (like := draw(1)).device:
        model = maker.from_config(config, attn_implementation=attention, dtype=torch.bfloat16)
        return model.to(like.dtype), torch.randint(config.vocab_size, shape)


def gpt2(draw: Draw, batch: int, length: int, heads: int, size: int, side: str) -> Step:
    from transformers import AutoModel, GPT2Config

    config = GPT2Config(n_head=heads, n_embd=heads * size)
    model, tokens = _transformer(draw, AutoModel, config, side, batch, length)
    model.eval().requires_grad_(False)

    def step() -> tuple[Tensor, ...]:
        output = model(tokens, output_attentions=True, use_cache=False)
        return output.last_hidden_state, *output.attentions

    return step


def gpt2_training(draw: Draw, batch: int, length: int, heads: int, size: int) -> Step:
    from transformers import AutoModelForCausalLM, GPT2Config

    config = GPT2Config(n_head=heads, n_embd=heads * size, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model, tokens = _transformer(draw, AutoModelForCausalLM, config, "sdpa", batch, length)
    # All of a step's work, but every step starts from the same weights.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0)

    def step() -> tuple[Tensor, ...]:
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        return loss.detach(), *(x.grad for x in model.transformer.h[0].attn.parameters())

    return step


def llama(draw: Draw, batch: int, length: int, heads: int, size: int, side: str) -> Step:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes: dict[str, Any] = LLAMA | {"hidden_size": heads * size, "num_attention_heads": heads}
    config = LlamaConfig(**sizes, max_position_embeddings=length, tie_word_embeddings=True)
    model, tokens = _transformer(draw, AutoModelForCausalLM, config, side, batch, length)
    first = model.model.layers[0].self_attn

    def step() -> tuple[Tensor, ...]:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        gradients = tuple(x.weight.grad for x in (first.q_proj, first.k_proj, first.v_proj))
        model.zero_grad()
        return gradients

    return step
