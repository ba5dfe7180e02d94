"""examples/tiled_from_ptx.py."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trimat_cutlass._products.kernels.arguments import ProductArguments
from trimat_cutlass._products.problem import Structure, describe_product

CHECKOUT = Path(__file__).parent.parent
EXAMPLE = CHECKOUT / "examples" / "tiled_from_ptx.py"


def output(**environment):
    path = os.pathsep.join([str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run([sys.executable, EXAMPLE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.exhaustive
def test_without_a_gpu_it_emits_the_ptx_and_says_that_it_did_not_run():
    text = output(CUDA_VISIBLE_DEVICES="")
    assert ".entry trimat_tiled" in text and "not loaded or run" in text and "Passed." not in text


@pytest.mark.gpu
def test_the_ptx_runs_and_equals_the_reference():
    assert output().endswith("Passed.\n")


def test_it_packs_the_arguments_as_the_library_does():
    a, b, d = torch.empty(5, 5), torch.empty(5, 3), torch.empty(5, 3)
    expected = ProductArguments.of(describe_product(Structure.OPERAND, a, b, None, d))
    expected.a, expected.b, expected.d, expected.alpha = a.data_ptr(), b.data_ptr(), d.data_ptr(), 1.0
    assert bytes(runpy.run_path(EXAMPLE)["lower_trmm"](a, b, d)) == bytes(expected)
