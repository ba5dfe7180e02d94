"""The native gate passes small calls on without Python, and changes nothing else."""

import concurrent.futures
import functools
import sys
import time
from pathlib import Path

import pytest
import torch

import trimat_cutlass as tc
from tests.support.switch import positive, switch_on
from trimat_cutlass.integrations.accelerate import _gate, _plans, _registry, _report, _speed


@pytest.fixture
def gated(device, monkeypatch):
    switch_on(device, monkeypatch)
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "1")
    monkeypatch.setattr(_speed, "LEAST_PRODUCT", 128**3)
    monkeypatch.setattr(_speed, "LEAST_SYMMETRIC", dict.fromkeys(_speed.LEAST_SYMMETRIC, (128**3, 1, 1)))
    _gate.build(wait=True)
    assert _gate.library(), "the tests need g++"
    return device


def python_kernels_entered(function):
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return entered.count("kernel")


def small_calls(device):
    x, a = torch.ones(2, 8, 8, device=device, requires_grad=True), positive(8, device=device).requires_grad_()
    wide = torch.ones(128, 256, device=device)
    with torch.autograd.set_multithreading_enabled(False):
        (x @ x + torch.addmm(a, a, a) + torch.linalg.cholesky(a) + torch.linalg.inv(a)).sum().backward()
    torch.mm(wide[:2], wide.mT.clone(), out=wide.new_empty(2, 128))
    torch.nn.functional.scaled_dot_product_attention(
        x[None], x[None], x[None], is_causal=True
    ).sum().backward()
    wide.double() @ wide.double().mT


def large_calls(device):
    x = torch.arange(128.0**2, device=device).sin().view(128, 128)
    square = x.double()
    results = [x @ (x + 1), x[None] @ x[None].clone(), torch.addmm(x[0], x, x), square @ square.mT]
    lower = torch.linalg.cholesky(results[-1] + torch.eye(128, device=device))
    return *results, torch.cholesky_solve(square[:, :1], lower), torch.linalg.eigvalsh(results[-1])


def test_small_calls_enter_no_python_and_large_ones_are_taken_over_all_the_same(gated, monkeypatch):
    def run():
        with tc.accelerate() as handle:
            return python_kernels_entered(lambda: small_calls(gated)), large_calls(gated), handle.report()

    entered, results, report = run()
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "0")
    entered_without, results_without, report_without = run()
    assert entered == 0 < entered_without
    assert all(map(torch.equal, results, results_without))
    assert report.taken == {"mm": 2, "bmm": 1, "addmm": 1, "linalg_cholesky_ex": 1, "cholesky_solve": 1}
    assert (report.taken, report.uncovered) == (report_without.taken, {"linalg.eigh": 1})
    assert report.passed["mm"] == report_without.passed["mm"] and _report.DENSE in report.passed["mm"]


def test_the_gate_has_pythons_bounds_for_lu_by_order(gated, monkeypatch):
    monkeypatch.setitem(_speed.LEAST_LU_STEP, "linalg_lu_factor_ex", (8000, 9000, 20000))
    shapes = [(7, 32, 32), (8, 32, 32), (8, 33, 33), (4, 33, 65), (160, 100), (161, 100), (10, 33, 65)]

    def run():
        with tc.accelerate() as handle:
            calls = [functools.partial(torch.linalg.lu_factor_ex, x) for x in operands]
            return [bool(python_kernels_entered(call)) for call in calls], handle.report()

    operands = [torch.randn(shape, device=gated) for shape in shapes]
    entered, report = run()
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "0")
    assert entered == [False, True, False, False, False, True, True]
    assert (report.taken, report.passed) == (run()[1].taken, {"linalg_lu_factor_ex": {_report.SMALL: 4}})


@pytest.mark.parametrize("has_gate", "01")
def test_lu_solve_of_a_small_order_is_taken_over_for_many_columns(has_gate, gated, monkeypatch):
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", has_gate)
    for n, columns, is_taken in ((64, 63, False), (64, 64, True), (65, 2, False), (65, 3, True)):
        factors = torch.linalg.lu_factor(positive(n, device=gated))
        with tc.accelerate() as handle:
            torch.linalg.lu_solve(*factors, torch.ones(n, columns, device=gated))
        assert ("linalg_lu_solve" in handle.report().taken) == is_taken, (n, columns)


def test_exceptions_keep_their_type(gated, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    x = torch.ones(128, 128, device=gated)
    with tc.accelerate():
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(_plans, "signature", interrupted)
            x @ x
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x[:2, :3] @ x[:2, :3]
        for singular in (x, x[:2, :2]):
            with pytest.raises(torch.linalg.LinAlgError):
                torch.linalg.inv(singular)


def test_a_gate_that_is_built_late_waits_until_no_other_thread_may_call(gated, monkeypatch):
    before, x = torch._C._dispatch_dump("aten::mm"), torch.ones(2, 2, device=gated)
    monkeypatch.setattr(_registry, "_CALLS_WORTH_A_GATE", 3)
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", "0")
    with tc.accelerate() as handle:
        monkeypatch.setenv("TRIMAT_NATIVE_GATE", "1")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(int)
            assert python_kernels_entered(lambda: [x @ x for _ in range(6)]) == 6
        monkeypatch.setattr(_registry.threading, "enumerate", lambda: [_registry.threading.main_thread()])
        assert python_kernels_entered(lambda: [x @ x for _ in range(6)]) == 3
        large_calls(gated)
    assert handle.report().passed["mm"] == {_report.SMALL: 12} and handle.report().taken["mm"] == 2
    assert torch._C._dispatch_dump("aten::mm") == before


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_many_small_calls_start_the_build_and_a_damaged_file_is_replaced(gated, monkeypatch, tmp_path):
    built, compiler = Path(_gate.library()._name), tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\nfor last; do :; done\nhead -c -64 "{built}" >"$last"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_gate, "_loaded", [])
    _gate._path().parent.mkdir(parents=True)
    _gate._path().write_bytes(built.read_bytes()[:5000])
    x = torch.ones(2, 2)
    for name, ends_with_gate in (("no-such-compiler", False), (str(compiler), True)):
        monkeypatch.setenv("CXX", name)
        _gate.start_build.cache_clear()
        with tc.accelerate():
            assert sum(x @ x for _ in range(1009))[0, 0] == 2018
        deadline = time.monotonic() + 30 * ends_with_gate
        while not _gate.library() and time.monotonic() < deadline:
            time.sleep(0.02)
        assert bool(_gate.library()) == ends_with_gate
