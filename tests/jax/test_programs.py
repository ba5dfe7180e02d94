"""The benchmark's rows, and the NumPyro example."""

import runpy

import jax
import numpy as np
import pytest
import torch

import trimat_cutlass.jax as tj
from tests.jax.cases import requested
from tests.jax.conftest import on_cards
from tests.test_examples import EXAMPLES
from trimat_cutlass._bench import jax_jobs
from trimat_cutlass.jax import _solves


@pytest.mark.exhaustive
def test_a_row_is_checked_and_must_be_taken_over(xla_card, monkeypatch, request):
    def failures(name, *sizes):
        monkeypatch.setitem(jax_jobs.JOBS, name, jax_jobs.JOBS[name]._replace(sizes=sizes))
        return " ".join(jax_jobs.row(name, torch.device("cpu")).failures.values())

    monkeypatch.setattr(jax_jobs, "race", lambda functions, arrays: dict.fromkeys(functions, 1.0))
    assert failures("X1", 1, 4) == "no call was taken over"
    request.getfixturevalue("at_any_size")
    assert failures("X3", 7) == ""
    monkeypatch.setattr(_solves, "hermitian_part", lambda x: 2 * x)
    assert failures("X2", 2, 7).startswith("wrong result")


@pytest.mark.exhaustive
@on_cards
def test_the_numpyro_example(place, at_any_size, monkeypatch, capsys):
    """On the host it only checks the model's gradient. NUTS would take a minute there."""
    pytest.importorskip("numpyro")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(EXAMPLES / "numpyro_gaussian_process.py")
    options = "--device cuda --n 200" if place[0].platform == "gpu" else "--device cpu --n 7 --samples 0"
    with jax.enable_x64(False):
        assert example["main"](options.split()) == 0, capsys.readouterr().out
        with tj.accelerate():
            assert "_cholesky_gradient" in requested(example["gradient"], *map(np.ones, (2, 7, 7)))
