"""Importing PyTorch's test suite freezes its global flags, so those tests get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("opinfo_cases.py")


@pytest.mark.exhaustive
def test_pytorchs_own_samples_and_gradient_checks(device):
    selection = ["-m", "gpu", "--require-gpu"] if device.type == "cuda" else ["-m", "not gpu"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--quiet",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *selection,
        CASES,
    ]
    done = subprocess.run(command, cwd=CASES.parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
