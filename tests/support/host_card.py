"""A Hopper card that is the CPU: calls take the whole CUDA path, down to the fake driver."""

import functools

import pytest
import torch

from tests.support.fake_driver import FakeDriver
from tests.support.host_kernels import run_on_host
from tests.support.host_threads import run_threads
from trimat_cutlass._jit.launch import Executable
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._torch import call_cache
from trimat_cutlass._torch.bypass import BYPASS
from trimat_cutlass._torch.explanation import validate_for


def _bmm(a, b, out_dtype=None):
    """PyTorch has `out_dtype` only on CUDA."""
    if (a.dtype, out_dtype) == (torch.float16, torch.float32):
        assert not torch.backends.cuda.matmul.allow_fp16_accumulation, "PyTorch refuses this"
    return a.to(out_dtype or a.dtype).bmm(b.to(out_dtype or a.dtype))


class HostCard:
    """`launched` gets the problem of each call, and `planned` the work of each plan."""

    def __init__(self, monkeypatch):
        self.card, self.launched, self.planned = Card.typical(90), [], []
        self.resident_blocks = 4
        self.driver = FakeDriver(monkeypatch, self._run)
        monkeypatch.setattr(call_cache, "card_of", lambda device: self.card if device.type == "cpu" else None)
        monkeypatch.setattr(call_cache, "load", self._load)
        monkeypatch.setattr(torch, "bmm", _bmm)
        monkeypatch.setattr(
            call_cache, "loader", lambda _: functools.partial(Executable, device=self.driver.device())
        )

    def _run(self, seen):
        with BYPASS, torch.profiler.record_function("stand-in"):
            if seen.program.entry.startswith("trimat_solve"):  # these need no stand-in
                run_threads(seen, self.resident_blocks)
            else:
                run_on_host(seen, self.driver.workspace)

    def skip_kernels(self):
        self.driver.on_launch = lambda seen: None

    def _load(self, work, call, lowering):
        validate_for(work, self.card, call, lowering)
        self.planned.append(work)
        return _Recording(
            work, self.driver.device(), functools.partial(self.launched.append, lowering.problem)
        )


class _Recording(Executable):
    def __init__(self, work, device, record):
        super().__init__(work, device)
        self.record = record

    def __call__(self, *values):
        self.record()
        super().__call__(*values)


def execute(work, tensors, *scalars):
    """Runs work on tensors, by slot: on the GPU, or within `host_card` on the CPU."""
    given = [tensors.get(slot) for slot in work.pointers]
    executable = call_cache.loader(given[-1].device)(work)
    executable(*(0 if x is None else x.data_ptr() for x in given), *scalars)


@pytest.fixture
def host_card(monkeypatch):
    call_cache.clear()
    yield HostCard(monkeypatch)
    call_cache.clear()


@pytest.fixture(params=["cpu", "host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The device of each way to run: the `torch` kernel, the CUDA path on the host, and the GPU."""
    if request.param == "host_card":
        request.getfixturevalue("host_card")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(autouse=True)
def _every_plan_is_validated(monkeypatch):
    load = call_cache.load

    def validated(work, call, lowering):
        validate_for(work, call_cache.card_of(call.tensors[0].device), call, lowering)
        return load(work, call, lowering)

    monkeypatch.setattr(call_cache, "load", validated)
