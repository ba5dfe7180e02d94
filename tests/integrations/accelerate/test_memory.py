"""The switch fits in PyTorch's memory plus 256 MB."""

import ctypes

import pytest
import torch
from torch import linalg

import trimat_cutlass as tc
from tests.support.switch import factor, positive, switch_on, take_small_calls
from trimat_cutlass._bench import switch
from trimat_cutlass.integrations.accelerate import _plans, _report


@pytest.fixture
def on_host(host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    return host_card


def written_addresses(host_card):
    """The list gets that of each launch's factor."""
    addresses, run = [], host_card.driver.on_launch

    def on_launch(seen):
        addresses.append(seen.parameter(0, ctypes.c_uint64 * 2)[1])
        run(seen)

    host_card.driver.on_launch = on_launch
    return addresses


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_works_in_place(upper, on_host):
    a = positive(2, 40)
    want, addresses = linalg.cholesky(a.double(), upper=upper).float(), written_addresses(on_host)
    with tc.accelerate():
        assert linalg.cholesky(a, upper=upper, out=a) is a
    torch.testing.assert_close(a, want)
    assert addresses == [a.data_ptr()]


def test_without_memory_for_a_workspace_pytorch_serves_the_call(on_host, monkeypatch):
    def no_memory(size):
        raise torch.OutOfMemoryError

    lower = factor(40)
    want = torch.cholesky_inverse(lower)
    monkeypatch.setattr(on_host.driver, "_allocate", no_memory)
    with tc.accelerate() as handle:
        assert torch.equal(torch.cholesky_inverse(lower), want)
        assert torch.equal(torch.cholesky_inverse(lower, out=torch.empty(0)), want)
    assert [*handle.report().passed["cholesky_inverse"]] == [_report.MEMORY] and not handle.report().taken


def test_a_plan_that_needs_too_much_is_left_to_pytorch(on_host, monkeypatch):
    monkeypatch.setattr(_plans, "MOST_WORKSPACE_BYTES", 100)
    with tc.accelerate() as handle:
        linalg.cholesky(positive(130).double())
    assert handle.report().passed["linalg_cholesky_ex"] == {_report.MEMORY: 1}


@pytest.mark.gpu
def test_large_calls_take_little_more_than_pytorchs(monkeypatch):
    cases = {name: (min(order, 16383), call) for name, (order, call) in switch.MEMORY_CASES.items()}
    monkeypatch.setattr(switch, "MEMORY_CASES", cases)
    for figure in switch.peak_memory(torch.device("cuda")):
        pytorchs = float(figure.detail.split()[1].replace(",", ""))
        assert figure.value <= pytorchs + 256e6 / 2**20, figure
