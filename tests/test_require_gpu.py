"""`--require-gpu` fails where a GPU test would be skipped."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
CONFTEST = """
import tests.conftest
from tests.conftest import *

tests.conftest.has_gpu = lambda: {}
"""
SKIPS = """
import pytest

@pytest.mark.gpu
def test_runs(): ...

@pytest.mark.gpu
def test_skips_itself(): pytest.skip("needs Hopper")

@pytest.mark.gpu
@pytest.mark.skipif(True, reason="needs a tool")
def test_is_marked(): ...

def test_on_the_cpu(): pytest.skip("needs g++")
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("has_gpu", "options", "status", "message"),
    [
        (False, [], 0, "5 skipped"),
        (False, ["--require-gpu"], 4, "--require-gpu needs an NVIDIA GPU"),
        (True, ["--require-gpu"], 1, "1 failed, 1 passed, 1 skipped, 2 errors"),
    ],
)
def test_what_is_skipped_and_what_fails(has_gpu, options, status, message, tmp_path):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nmarkers = gpu\npythonpath = '{CHECKOUT}'\n")
    (tmp_path / "conftest.py").write_text(CONFTEST.format(has_gpu))
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and message in done.stdout + done.stderr, done.stdout + done.stderr
