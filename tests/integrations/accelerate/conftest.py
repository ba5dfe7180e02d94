import os

import pytest

from tests.support.switch import switch_on, take_small_calls
from trimat_cutlass._torch import call_cache
from trimat_cutlass.integrations.accelerate import _switch


@pytest.fixture(autouse=True)
def _no_handle_is_left():
    yield
    left = list(_switch._wishes)
    for handle in left:
        handle.remove()
    call_cache.clear()
    assert not left


@pytest.fixture
def switched(device, monkeypatch):
    """A device on which `accelerate` takes over calls of any size."""
    switch_on(device, monkeypatch)
    take_small_calls(monkeypatch)
    return device


@pytest.fixture(autouse=True)
def _no_gate_unless_asked_for(monkeypatch):
    """Whether the kernel cache holds one must not change what is tested."""
    monkeypatch.setenv("TRIMAT_NATIVE_GATE", os.environ.get("TRIMAT_NATIVE_GATE", "0"))
