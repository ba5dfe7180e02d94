"""The project imports and compiles with whichever dependencies are installed. CI runs this with several."""

import importlib
import pkgutil
import re

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._cli import main

OPERATIONS = ["trmm", "syrk", "causal_scores", "causal_softmax", "causal_probs", "causal_attention"]


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(tc.__path__, "trimat_cutlass.")]
    # These need an extra, and have their own tests.
    names.remove("trimat_cutlass.integrations.transformers")
    names.remove("trimat_cutlass.jax")
    assert [importlib.import_module(name).__name__ for name in names] == names


def test_a_call_has_the_right_value_and_gradient(device):
    a = torch.ones(3, 3, device=device, requires_grad=True)
    result = tc.trmm(a, torch.arange(3.0, device=device))
    result.sum().backward()
    assert result.tolist() == [0, 1, 3]
    assert a.grad.tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 2]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "call",
    [
        *OPERATIONS,
        "cholesky_ex --dtype float32",
        "trsm --dtype float64 --shape 1,512,64",
        "trmm --dtype float32",
        "trmm --dtype float64",
        "trmm --dtype float64 --kernel cutlass_sm80",
    ],
)
def test_a_call_compiles(call, arch, capsys):
    status = main(["emit", *call.split(), "--arch", arch, "--ptx"])
    out, err = capsys.readouterr()
    assert status == 0, err
    assert re.search(rf"(?s)\.target {arch}.*\.entry trimat_", out)
