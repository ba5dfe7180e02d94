"""Private names of PyTorch: they are in one module, and the package works without them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import trimat_cutlass as tc

PACKAGE = Path(tc.__file__).parent

WITHOUT_PRIVATE_NAMES = """
import pkgutil, torch
def gone(name):
    if "_AutoDispatchBelow" not in name:
        raise AttributeError(name)
    return resolve(name)
resolve, pkgutil.resolve_name = pkgutil.resolve_name, gone
import trimat_cutlass as tc
pkgutil.resolve_name = resolve
a = torch.ones(2, 2, requires_grad=True)
tc.trmm(a, a).sum().backward()
assert a.grad.tolist() == [[4, 2], [3, 3]], a.grad
out = torch.empty(2, 2)
assert tc.trmm(a.detach(), a.detach(), out=out).tolist() == [[1, 1], [2, 2]] and out._version > 0
scores = torch.zeros(2, 2, requires_grad=True)
tc.causal_softmax(scores)[1, 0].backward()
assert scores.grad.tolist() == [[0, 0], [0.25, -0.25]], scores.grad
"""


def test_only_compat_touches_private_names():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import (.*, )?_[a-zA-Z]")
    files = {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))}
    assert files == {"compat.py"}


@pytest.mark.exhaustive
def test_products_and_gradients_work_by_the_public_ways_round():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
