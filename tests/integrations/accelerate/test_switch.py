"""The handle, threads, and what the switch must leave alone."""

import concurrent.futures
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.support.switch import factor, positive, switch_on, take_small_calls
from trimat_cutlass._torch import call_cache
from trimat_cutlass.integrations.accelerate import _report, _switch


def program(device):
    x = torch.ones(3, 3, device=device)
    torch.linalg.cholesky_ex(x @ (x + 1))


def registrations():
    names = ("mm", "addmm.out", "linalg_cholesky_ex", "cholesky_solve", "linalg_solve_triangular")
    return [torch._C._dispatch_dump(f"aten::{name}") for name in names]


def test_removing_leaves_pytorch_as_it_was(switched):
    before = registrations()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        handle = tc.accelerate()
    assert all(x != y for x, y in zip(before, registrations(), strict=True))
    program(switched)
    handle.remove()
    handle.remove()
    assert registrations() == before
    with tc.accelerate():
        program(switched)
    assert handle.report().taken == {"mm": 1, "linalg_cholesky_ex": 1}


def test_an_exception_ends_the_block(switched):
    before = registrations()
    with pytest.raises(ZeroDivisionError), tc.accelerate():
        raise ZeroDivisionError
    assert registrations() == before


def test_handles_nest_and_end_in_any_order(switched):
    with tc.accelerate(solves=False, matmul=False) as watcher:
        program(switched)
        assert str(watcher.report()) == "No calls were taken over or passed on."
        first = tc.accelerate(solves=False)
        program(switched)
        with tc.accelerate() as inner:
            program(switched)
        program(switched)
        second = tc.accelerate(matmul=False)
        first.remove()
        program(switched)
        second.remove()
        program(switched)
    assert inner.report().taken == {"mm": 1, "linalg_cholesky_ex": 1}
    assert first.report().taken == {"mm": 3, "linalg_cholesky_ex": 1}
    assert second.report().taken == {"linalg_cholesky_ex": 1}


def test_options_must_be_bools():
    with pytest.raises(TypeError, match="matmul has type str; expected a bool"):
        tc.accelerate(matmul="no")


def test_every_thread_is_served_and_counted(switched):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        pool.submit(program, switched).result()  # a thread from before the switch
        with tc.accelerate() as handle:
            list(pool.map(program, [switched] * 200))
    assert handle.report().taken == {"mm": 200, "linalg_cholesky_ex": 200}


def test_the_switch_may_be_thrown_while_other_threads_compute(switched):
    a, done = positive(4, device=switched), threading.Event()
    want = torch.linalg.cholesky(a @ a)

    def compute():
        while not done.is_set():
            torch.testing.assert_close(torch.linalg.cholesky(a @ a), want)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(compute) for _ in range(3)]
        try:
            for _ in range(40):
                with tc.accelerate():
                    done.wait(0.002)
        finally:
            done.set()
    assert [worker.result() for worker in workers] == [None] * 3


def test_without_a_gpu_it_does_nothing_and_says_so_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    _report.warn_of_no_gpu.cache_clear()
    before = registrations()
    with (
        pytest.warns(RuntimeWarning, match="does nothing here") as said,
        tc.accelerate(),
        tc.accelerate() as h,
    ):
        assert registrations() == before
    assert [warning.filename for warning in said] == [__file__]
    assert h.report().taken == h.report().passed == {}


@pytest.mark.gpu
def test_it_does_not_start_cuda():
    code = "import torch, trimat_cutlass as tc; tc.accelerate(); assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", code], check=True)


def test_references_and_the_torch_kernel_stay_with_pytorch(switched):
    a, b = positive(6, device=switched), torch.randn(6, 4, device=switched)
    with tc.accelerate() as handle:
        tc.gemm(a, b, kernel="torch")
        tc.cholesky(a, kernel="torch")
        assert tc.verify(tc.trsm, a, b) and tc.verify(tc.cholesky_ex, a) and tc.verify(tc.gemm, a, b)
        if switched.type == "cuda":
            tc.gemm(a, b, kernel="panels")
        with _switch.suspended():
            program(switched)
        assert handle.report().taken == handle.report().passed == {}
        program(switched)
    assert handle.report().taken


def test_trimat_verify_checks_what_is_taken_over(host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    a = torch.randn(5, 5)
    with tc.accelerate():
        assert torch.linalg.solve_triangular(a, a, upper=False).stride() == (1, 5)
        launch = host_card.driver.on_launch
        host_card.driver.on_launch = lambda seen: "reference" in seen.program.entry and launch(seen)
        with pytest.raises(RuntimeError, match="TRIMAT_VERIFY: gemm does not match"):
            torch.mm(a, a, out=torch.zeros(5, 5))


def test_a_kernel_that_cannot_be_loaded_leaves_the_call_to_pytorch(switched, monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("NVRTC is missing\nand more")

    monkeypatch.setattr(call_cache, "make_runner", broken)
    a = torch.ones(2, 2, device=switched)
    with tc.accelerate() as handle, pytest.warns(RuntimeWarning, match="leaves gemm to PyTorch") as said:
        assert (a @ a @ a).tolist() == [[4, 4], [4, 4]]
    with tc.accelerate(), pytest.warns(RuntimeWarning, match="leaves .* to PyTorch"):
        one = torch.ones(1, 1, device=switched, requires_grad=True)
        assert torch.autograd.grad(torch.linalg.cholesky(one), one)[0].item() == 0.5
    assert len(said) == 1 and handle.report().passed == {
        "mm": {"no kernel could be loaded: NVRTC is missing": 2}
    }


def loss(a, b):
    lower = torch.linalg.cholesky(a)
    solved = torch.linalg.solve_triangular(lower, b, upper=False) + torch.cholesky_solve(b, lower)
    return (torch.cholesky_inverse(lower) @ solved).square().sum()


def gradient(function, a, b):
    a = a.clone().requires_grad_()
    return torch.autograd.grad(function(a, b), a)[0]


def counted(a, b):
    with FlopCounterMode(display=False) as mode:
        return gradient(loss, a, b) + mode.get_total_flops() * 1e-3


def with_default_device(a, b):
    with a.device:
        return gradient(loss, a, b)


def under_autocast(a, b):
    @torch.autocast(a.device.type, torch.bfloat16)
    def forward(a, b):
        return torch.cholesky_solve(b, torch.linalg.cholesky(a)).square().sum()

    return gradient(forward, a, b)


class Subclass(torch.Tensor):
    pass


WAYS = {
    "grad": torch.func.grad(loss),
    "vmap": lambda a, b: torch.vmap(torch.func.grad(loss), (None, 0))(a, torch.stack((b, b + 1))),
    "jvp": lambda a, b: torch.func.jvp(loss, (a, b), (a, b))[1],
    "hessian": lambda a, b: torch.autograd.functional.hessian(lambda a: loss(a, b), a, vectorize=True),
    "checkpoint": lambda a, b: gradient(lambda *x: checkpoint(loss, *x, use_reentrant=False), a, b),
    "inference": torch.inference_mode()(loss),
    "flop counter": counted,
    "default device": with_default_device,
    "autocast": under_autocast,
    "subclass": lambda a, b: loss(a.as_subclass(Subclass), b).as_subclass(torch.Tensor) + loss(a, b),
    "negated": lambda a, b: torch.linalg.solve_triangular(a._neg_view(), b, upper=True) + a @ b,
    "lu": lambda a, b: torch.linalg.solve(a, b) + a @ b,
    "make_fx": lambda a, b: torch.fx.experimental.proxy_tensor.make_fx(lambda *x: gradient(loss, *x))(a, b)(
        a, b
    ),
}
if hasattr(torch.jit, "trace"):
    WAYS["traced"] = lambda a, b: torch.jit.trace(loss, (a, b))(a, b)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_modes_and_transforms_see_what_they_saw(way, switched):
    a, b = positive(6, device=switched), torch.randn(6, 2, device=switched)
    want = WAYS[way](a, b)
    with tc.accelerate() as handle:
        torch.testing.assert_close(WAYS[way](a, b), want, rtol=1e-4, atol=1e-4)
    assert handle.report().taken


def test_results_are_no_views_and_changes_to_saved_ones_are_noticed(switched):
    a = positive(4, device=switched).requires_grad_()
    with tc.accelerate():
        lower, info = torch.linalg.cholesky_ex(a)
        assert lower._base is None and not info.requires_grad
        lower.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            lower.sum().backward()
        out = torch.empty(4, 4, device=switched)
        torch.mm(a.detach(), a.detach(), out=out)
        assert out._version == 1


def test_a_backward_pass_may_follow_the_removal(switched):
    a, b = positive(6, device=switched).requires_grad_(), torch.randn(6, 2, device=switched)
    with tc.accelerate():
        value = loss(a, b)
    torch.testing.assert_close(torch.autograd.grad(value, a)[0], gradient(loss, a.detach(), b))


@pytest.mark.gpu
def test_cuda_graphs_capture_it_and_outlive_it():
    a, b = positive(1536, device="cuda").requires_grad_(), torch.randn(1536, 1536, device="cuda")

    def step():
        lower = torch.linalg.cholesky_ex(a)[0]
        return torch.autograd.grad((b @ torch.linalg.solve_triangular(lower, b, upper=False)).sum(), a)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with tc.accelerate() as handle:
            step()
            with torch.cuda.graph(graph, stream=stream):
                captured = step()
        a.data.copy_(
            factor(1536, device="cuda") @ factor(1536, device="cuda").mT + 9 * torch.eye(1536).cuda()
        )
        graph.replay()
        want = step()
        assert (captured - want).norm() < 1e-4 * want.norm()
    assert handle.report().taken["linalg_cholesky_ex gradient"] == 2
