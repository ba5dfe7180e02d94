"""Whole programs give the same results under the switch."""

import json

import pytest
import torch

import trimat_cutlass as tc
from tests.bench.support import command
from tests.support.switch import needs_linear_operator
from trimat_cutlass._bench import jobs
from trimat_cutlass._cli import bench
from trimat_cutlass.integrations.accelerate import _gradients

pytestmark = [needs_linear_operator, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def small_jobs(switched, monkeypatch):
    smaller = {
        name: job._replace(sizes=(24, 40, 8)[: len(job.sizes)])
        for name, job in jobs.JOBS.items()
        if not job.sides and job.needs != "transformers"
    }
    monkeypatch.setattr(jobs, "JOBS", smaller)
    monkeypatch.setattr(jobs, "_BUDGET_MS", 1)
    monkeypatch.setattr(bench, "_gpu", lambda: torch.empty(0, device=switched).device)


@pytest.mark.exhaustive("cpu")
def test_the_benchmarks_jobs_are_measured_and_checked(small_jobs, monkeypatch, capsys):
    assert bench.run(command("J", "--json")) == 0, capsys.readouterr().err
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["name"] for row in rows] == [*jobs.JOBS] and all(row["ratio"] > 0 for row in rows)
    monkeypatch.setattr(_gradients, "_cholesky_gradient", lambda factor, grad: grad)
    assert bench.run(command("j4")) == 1
    assert "FAILED J4, accelerate: wrong result" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_botorch(switched):
    from botorch.acquisition import qLogNoisyExpectedImprovement
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    x, candidates = (torch.rand(*shape, 3, dtype=torch.float64, device=switched) for shape in ((20,), (6, 2)))

    def run():
        torch.manual_seed(0)
        model = SingleTaskGP(x, x.sum(-1, keepdim=True).sin())
        fit = ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets)
        of_fit = torch.autograd.grad(fit, list(model.parameters()))
        points = candidates.clone().requires_grad_()
        gain = qLogNoisyExpectedImprovement(model, x, prune_baseline=False)(points)
        return fit, *of_fit, gain, *torch.autograd.grad(gain.sum(), points)

    want = run()
    with tc.accelerate() as handle:
        torch.testing.assert_close(run(), want, rtol=1e-6, atol=1e-8)
    assert {"linalg_cholesky_ex gradient", "linalg_solve_triangular gradient"} <= set(handle.report().taken)
