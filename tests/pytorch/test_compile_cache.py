"""torch.compile's caches outlive an upgrade, and must not serve the old gradient formulas after it."""

import pytest
import torch

import trimat_cutlass as tc
from tests.support.switch import switch_on, take_small_calls
from trimat_cutlass._torch.registration import OPERATIONS


def direct(a, b):
    return tc.trmm(a, b)


def rewritten(a, b):
    return a.tril() @ b


@pytest.mark.exhaustive("cpu")
@pytest.mark.parametrize("function", [direct, rewritten])
def test_a_new_version_brings_its_own_formulas(function, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    switch_on(device, monkeypatch)
    take_small_calls(monkeypatch)

    def in_a_new_process():
        torch.compiler.reset()
        a, b = torch.ones(2, 2, device=device, requires_grad=True), torch.ones(2, 2, device=device)
        with torch.compiler.config.patch(cache_key_tag="theirs"), tc.accelerate(matmul=function is rewritten):
            result = torch.compile(function, fullgraph=True)(a, b)
            assert torch.compiler.config.cache_key_tag.startswith("theirs")
            return torch.autograd.grad(result, a, torch.ones_like(result))[0].tolist()

    right, trmm = [[2, 0], [2, 2]], OPERATIONS["trmm"]
    with monkeypatch.context() as old:
        old.setattr(
            type(trmm), "gradients", lambda self, call, result, grad, needed: (tc.gemm(grad, grad), None)
        )
        assert in_a_new_process() == [[2, 2], [2, 2]]
    assert in_a_new_process() != right  # so the cache does serve it
    monkeypatch.setattr(tc, "__version__", f"{tc.__version__}.post1")
    assert in_a_new_process() == right
