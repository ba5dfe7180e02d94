import pytest
import torch

from trimat_cutlass._solves import dispatch
from trimat_cutlass._torch import call_cache


@pytest.fixture(params=["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    """The device of each way to run the kernels themselves."""
    if request.param == "host_card":
        request.getfixturevalue("host_card")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def early_recursion(monkeypatch):
    """`blocked` halves small problems as it does large ones."""
    for name in ("_ENGINE_COLUMNS", "_WORTH_AN_ENGINE", "_LEAST_RECURSIVE", "_LEAST_BLOCKED_FACTOR"):
        monkeypatch.setattr(dispatch, name, 0)
    monkeypatch.setattr(dispatch, "STRIP_ORDER", 128)
    monkeypatch.setattr(dispatch, "_WORTH_RECURSING", dict.fromkeys(dispatch._WORTH_RECURSING, 0))
    call_cache.clear()
    yield
    call_cache.clear()
