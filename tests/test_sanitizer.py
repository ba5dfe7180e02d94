"""compute-sanitizer finds no stray access and no race in any family of kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import sanitizer_cases

SANITIZER = shutil.which("compute-sanitizer")


@pytest.mark.gpu
@pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("families", sanitizer_cases.PROCESSES, ids="+".join)
def test_families_are_clean(families, exhaustive):
    """The second tool finds the kernels compiled."""
    if "sm90" in families[0] and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    script = Path(sanitizer_cases.__file__)
    path = os.pathsep.join([str(script.parents[2]), os.environ.get("PYTHONPATH", "")])
    # Without PyTorch's pool every tensor is an allocation of its own, with bounds that can be checked.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    options = ["--error-exitcode", "1", "--print-limit", "5", "--kernel-name", "kns=trimat"]
    words = [*options, sys.executable, script, *families, *["--exhaustive"] * exhaustive]
    # cuda-python looks up driver functions that older drivers lack, which would count as errors.
    for tool in (["memcheck", "--report-api-errors", "no"], ["racecheck"]):
        command = [SANITIZER, "--tool", *tool, *words]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout[:3000] + result.stderr[-1500:]
        assert "SUMMARY: 0 " in result.stdout
