"""What a first run waits for, and what its report says."""

import sys

import pytest
import torch
from torch import linalg

import trimat_cutlass as tc
from tests.support.switch import positive, switch_on
from trimat_cutlass._jit import pool, toolchain
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._torch import call_cache
from trimat_cutlass.integrations.accelerate import Report, _report


def gaussian(n):
    a = torch.eye(n, requires_grad=True)
    lower = linalg.cholesky_ex(a).L.contiguous()
    (
        linalg.solve_triangular(lower, torch.ones(1, n).mT, upper=False).square().sum() + lower.trace()
    ).backward()


def gptq(n):
    linalg.cholesky_ex(torch.cholesky_inverse(linalg.cholesky_ex(torch.eye(n)).L), upper=True)


def ridge(n):
    a = torch.eye(n, requires_grad=True)
    linalg.solve_ex(a, torch.ones(n, n)).result.square().sum().backward()


def inverse(n):
    linalg.inv_ex(torch.eye(n, requires_grad=True)).inverse.square().sum().backward()


def volume(n):
    for _ in range(2):
        linalg.slogdet(torch.eye(n, requires_grad=True)).logabsdet.backward()


def factors(n):
    lu, pivots, _ = linalg.lu_factor_ex(torch.eye(n))
    for _ in range(2):
        linalg.lu_solve(lu, pivots, torch.ones(n, 1))


def linear(n):
    x, weight = (torch.ones(n, n, requires_grad=True) for _ in range(2))
    torch.nn.functional.linear(x, weight).square().sum().backward()


def attention(n):
    q, k, v = (torch.ones(4, heads, n, 64, requires_grad=True) for heads in (8, 2, 2))
    for _ in range(3):
        torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        ).sum().backward()


@pytest.mark.parametrize("program", [gaussian, gptq, ridge, inverse, volume, factors, linear, attention])
def test_only_the_first_call_of_a_program_waits_for_the_compiler(program, monkeypatch):
    compiled, waits = set(), []

    def load(plan, call, lowering):
        if missing := {launch.program for launch in plan.launches} - compiled:
            waits.append(missing)
            compiled.update(missing, pool.LIKELY_NEXT.get()())
        return lambda *values: None

    switch_on(torch.device("cpu"), monkeypatch)
    monkeypatch.setattr(call_cache, "card_of", lambda device: Card.typical(90))
    monkeypatch.setattr(call_cache, "load", load)
    with tc.accelerate() as handle:
        program(1024)
    assert len(waits) == 1 and sum(handle.report().taken.values()) >= 3, waits[1:]


@pytest.mark.parametrize("name", [*_report.UNCOVERED_NAMES.values()])
def test_heavy_calls_that_are_not_covered_are_named_and_unchanged(name, device, monkeypatch):
    switch_on(device, monkeypatch)
    function = getattr(linalg, name.removeprefix("linalg."))
    operands = [[positive(n, device=device)] * (2 if name == "linalg.lstsq" else 1) for n in (128, 8)]
    want = [function(*x) for x in operands]
    with tc.accelerate(matmul=False) as handle:
        torch.testing.assert_close([function(*x) for x in operands], want)
    assert handle.report().uncovered[name] == 1 and f"{name} (1)" in str(handle.report())
    assert name not in handle.report().passed


def test_the_report_says_what_to_do_next(switched, monkeypatch):
    monkeypatch.delitem(sys.modules, "gpytorch", raising=False)
    with tc.accelerate() as handle:
        monkeypatch.setattr(pool.POOL, "stalled_seconds", pool.POOL.stalled_seconds + 2.5)
    assert handle.report().compile_seconds == pytest.approx(2.5, abs=0.002)
    assert "Compiling took 2.5 s" in str(handle.report())
    passed = {"mm": {_report.THIN: 9}}
    assert "no faster with the switch" in str(Report({}, passed))
    assert len(str(Report({"mm": 1}, passed)).splitlines()) == 2
    monkeypatch.setitem(sys.modules, "gpytorch", sys)
    assert "max_cholesky_size" in str(Report({}, passed))
    assert "max_cholesky_size" not in str(Report({"linalg_cholesky_ex": 1}, passed))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("capabilities", "has_nvrtc", "answer"),
    [((), True, False), ((75,), True, False), ((75, 90), True, True), ((90,), False, False)],
)
def test_is_available(capabilities, has_nvrtc, answer, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(Card, "of_device", lambda index: Card.typical(capabilities[index]))
    if not has_nvrtc:
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
        monkeypatch.setattr(toolchain, "nvrtc_version", toolchain.nvrtc_version.__wrapped__)
    assert tc.is_available() is answer
