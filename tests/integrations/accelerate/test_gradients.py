"""The switch's own gradient formulas, in programs whose right values are known."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.support.switch import compiled_autograd, positive
from trimat_cutlass.integrations.accelerate import _gradients, _report
from trimat_cutlass.integrations.accelerate._originals import RESULT, Original


def identity(device, times, order=64):
    return times * torch.eye(order, dtype=torch.float64, device=device)


@pytest.mark.parametrize("plain_pass", ["forward", "backward", "counted forward", None])
def test_checkpointing_reruns_what_the_other_side_recorded(plain_pass, switched):
    b, factor = (identity(switched, 1) + 1).requires_grad_(), identity(switched, 2).requires_grad_()
    counter = FlopCounterMode(display=False) if plain_pass == "counted forward" else contextlib.nullcontext()
    with tc.accelerate(solves=plain_pass != "forward"), counter:
        total = checkpoint(lambda *x: torch.cholesky_solve(*x).sum(), b, factor, use_reentrant=False)
    with tc.accelerate(solves=plain_pass != "backward") as handle:
        total.backward()
    torch.testing.assert_close(b.grad, torch.full_like(b, 0.25))
    assert ("cholesky_solve gradient" in handle.report().taken) == (plain_pass != "backward")


def solves(a, b):
    factor = torch.linalg.cholesky(a)
    solved = torch.linalg.solve_triangular(factor, b, upper=False)
    return torch.cholesky_solve(solved, factor), torch.cholesky_inverse(factor)


@pytest.mark.parametrize("b_requires_grad", [False, True])
def test_hooks_are_handed_what_pytorchs_nodes_save(b_requires_grad, switched):
    a, b = positive(5, device=switched).requires_grad_(), torch.randn(5, 2, device=switched)

    def saved():
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(seen.append, lambda x: x):
            solves(a, b.requires_grad_(b_requires_grad))
        return seen

    want = saved()
    with tc.accelerate() as handle:
        torch.testing.assert_close(saved(), want, check_stride=True)
    assert sum("gradient" in name for name in handle.report().taken) == 4


@pytest.mark.parametrize("saved", [(1, None, RESULT), (0, RESULT)])
def test_pytorchs_node_stays_if_ours_cannot_work_from_what_it_saves(saved, switched, monkeypatch):
    monkeypatch.setattr(_gradients, "original", lambda *args: Original(saved, False))
    monkeypatch.setattr(_gradients, "_saving", _gradients._saving.__wrapped__)
    factor = identity(switched, 2).requires_grad_()
    with tc.accelerate() as handle:
        assert torch.cholesky_solve(factor, factor).grad_fn.name() == "CholeskySolveBackward0"
    assert handle.report().passed == {"cholesky_solve gradient": {_report.SAVED: 1}}


def test_pytorchs_nodes_may_first_be_looked_at_within_a_backward_pass(switched):
    a, b = positive(5, device=switched).requires_grad_(), torch.randn(5, 2, device=switched)

    def total():
        return sum(x.sum() for x in checkpoint(solves, a, b, use_reentrant=False))

    want, again = torch.autograd.grad(total(), a), total()
    _gradients._saving.cache_clear()
    with tc.accelerate():
        torch.testing.assert_close(torch.autograd.grad(again, a), want)
    assert _gradients._saving.cache_info().currsize == 4


@pytest.mark.parametrize(("columns", "first"), [(1, -0.75), (40, -30)])
@pytest.mark.parametrize("upper", [False, True])
def test_a_factor_that_only_part_of_the_batch_shares(upper, columns, first, switched):
    factor = identity(switched, 2).repeat(2, 1, 1, 1).requires_grad_()
    with tc.accelerate() as handle:
        torch.cholesky_solve(factor.new_ones(2, 3, 64, columns), factor, upper).sum().backward()
    assert factor.grad[:, 0, 0, 0].tolist() == pytest.approx([first] * 2)
    assert "cholesky_solve gradient" in handle.report().taken


@pytest.mark.exhaustive("cpu")
def test_compiled_autograd_follows_an_eager_call(switched):
    torch.compiler.reset()
    a = identity(switched, 4).requires_grad_()
    with tc.accelerate() as handle:
        trace = torch.linalg.cholesky(a).diagonal().sum()
        with compiled_autograd("aot_eager"):
            trace.backward()
    torch.testing.assert_close(a.grad, identity(switched, 0.25))
    assert "linalg_cholesky_ex gradient" in handle.report().taken


@pytest.mark.parametrize(
    "solve",
    [lambda a, b: torch.linalg.solve_triangular(a, b, upper=False), lambda a, b: torch.cholesky_solve(b, a)],
    ids=["solve_triangular", "cholesky_solve"],
)
def test_the_triangles_gradient_is_computed_only_if_it_is_wanted(solve, switched, monkeypatch):
    a = identity(switched, 1, order=256).requires_grad_()
    b = a.new_ones(256, 1, requires_grad=True)
    for name in ("product", "product_like"):
        monkeypatch.setattr(_gradients, name, lambda *args, **kwargs: 1 / 0)
    with tc.accelerate():
        total = solve(a, b).sum()
        assert torch.autograd.grad(total, b, retain_graph=True)[0].tolist() == [[1]] * 256
        with pytest.raises(ZeroDivisionError):
            torch.autograd.grad(total, (a, b))


OUTLIVING = """
import sys, threading, pytest, torch
import trimat_cutlass as tc
from tests.support.switch import switch_on

device = torch.device(sys.argv[1])
switch_on(device, pytest.MonkeyPatch())

def train():
    threading.main_thread().join()
    with tc.accelerate() as handle:
        factor = (2 * torch.eye(64, device=device)).requires_grad_()
        solved = torch.cholesky_solve(factor.new_ones(64, 1), factor)
        (solved.sum() + torch.cholesky_inverse(factor).trace()).backward()
    print(factor.grad[0, 0].item(), sum("gradient" in name for name in handle.report().taken))

threading.Thread(target=train).start()
"""


@pytest.mark.exhaustive("cpu")
def test_a_thread_may_outlive_the_main_one(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(tmp_path))  # so that it also compiles
    command = [sys.executable, "-c", OUTLIVING, device.type]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert [*map(float, done.stdout.split())] == pytest.approx([-0.5, 2]), done.stderr
