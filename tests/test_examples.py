"""The examples that compare with plain PyTorch, at small sizes."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import trimat_cutlass as tc

EXAMPLES = Path(__file__).parent.parent / "examples"
SMALL = {
    "quick_start": ("--n 128", "syrk"),
    "trimat_steps": ("--shape 2 136 2 64", "trimat_forward"),
    "muon": ("--shape 1 64 192 --shape 3 32 128", "gemm"),
    "gaussian_cholesky": ("--n 64 --samples 128 --steps 10", "trmm"),
    "gaussian_process": ("--n 100 --steps 10", "trsm"),
    "kalman_filter": ("--tracks 8 --steps 12", "trsm"),
    "linear_attention": ("--heads 2 --chunks 3 --chunk-length 64", "trmm"),
}


@pytest.fixture(autouse=True)
def _pictures_go_elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run(name, device, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(EXAMPLES / f"{name}.py")["main"]
    return main([*SMALL[name][0].split(), "--device", str(device)])


@pytest.mark.parametrize("name", SMALL)
def test_it_passes_and_prints_its_error_and_speed_up(name, device, monkeypatch, capsys):
    status = run(name, device, monkeypatch)
    text = capsys.readouterr().out
    assert status == 0 and " error " in text and "speed-up " in text, text


def test_linear_attention_has_the_gradients_of_its_definition(device, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    attention = runpy.run_path(EXAMPLES / "linear_attention.py")["linear_attention"]
    qkv = torch.randn(3, 2, 3, 16, 8, dtype=torch.float64, device=device, requires_grad=True)
    q, k, v = qkv.flatten(2, 3)
    expected = (q @ k.mT).tril() @ v
    gradient = partial(torch.autograd.grad, inputs=qkv, grad_outputs=torch.randn_like(expected))
    torch.testing.assert_close(gradient(attention(*qkv).flatten(1, 2)), gradient(expected))


def test_the_gaussian_process_finds_the_noise_and_plots(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(SMALL, "gaussian_process", ("--n 300", "trsm"))
    assert run("gaussian_process", "cpu", monkeypatch) == 0
    noise = re.search(r"the noise is ([\d.]+) ", capsys.readouterr().out)[1]
    assert float(noise) == pytest.approx(0.2, rel=0.15)
    assert (tmp_path / "gaussian_process.png").read_bytes().startswith(b"\x89PNG")


def test_the_kalman_filter_beats_its_sensor_and_plots(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(SMALL, "kalman_filter", ("--tracks 64 --steps 40", "trsm"))
    assert run("kalman_filter", "cpu", monkeypatch) == 0
    found = re.search(r"off by ([\d.]+) m, .* by ([\d.]+) m, .* expects ([\d.]+) m", capsys.readouterr().out)
    sensor, filtered, expected = map(float, found.groups())
    assert filtered < 0.75 * sensor and filtered == pytest.approx(expected, rel=0.1)
    assert (tmp_path / "kalman_filter.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive("cpu")
def test_both_muons_train_alike_and_a_wrong_one_fails(device, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    example, plot = runpy.run_path(EXAMPLES / "muon_training.py"), tmp_path / "losses.png"
    words = ["--width", "32", "--layers", "1", "--steps", "30", "--plot", str(plot), "--device", str(device)]
    assert example["main"](words) == 0 and plot.read_bytes().startswith(b"\x89PNG")
    example["OPTIMIZERS"]["trimat_cutlass.optim.Muon"] = partial(tc.optim.Muon, ns_steps=0)
    assert example["main"](words) == 1


@pytest.mark.parametrize("name", SMALL)
def test_it_fails_on_a_wrong_result(name, monkeypatch, capsys):
    op = SMALL[name][1]
    right, explain, verify = getattr(tc, op), tc.explain, tc.verify

    def wrong(*args, **options):
        return right(*args, **options).mul_(0.9)

    def unwrapped(function):
        return lambda op, *args, **options: function(right if op is wrong else op, *args, **options)

    monkeypatch.setattr(tc, op, wrong)
    monkeypatch.setattr(tc, "explain", unwrapped(explain))
    monkeypatch.setattr(tc, "verify", unwrapped(verify))
    assert run(name, "cpu", monkeypatch) == 1
    assert "FAILED" in capsys.readouterr().out
