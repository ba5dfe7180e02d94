"""`trimat doctor` on broken installations."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

import trimat_cutlass as tc
from trimat_cutlass._cli import doctor, main
from trimat_cutlass._jit import toolchain
from trimat_cutlass._jit.spec import Card

CHECKOUT = Path(__file__).parents[2]
# PyTorch may import cuda.bindings itself, so the package breaks only after that.
WITH_A_BROKEN_PACKAGE = """
import builtins, runpy, sys, torch
_, package, error, *sys.argv[1:] = sys.argv

class Broken:
    def find_spec(name, path, target=None):
        if name == package:
            raise getattr(builtins, error)(f"{name} is broken")

for name in [name for name in sys.modules if name.startswith(package)]:
    del sys.modules[name]
sys.meta_path.insert(0, Broken)
runpy.run_module("trimat_cutlass", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(tmp_path))


def with_broken(package, error, line):
    command = [sys.executable, "-c", WITH_A_BROKEN_PACKAGE, package, error, *line.split()]
    environment = {**os.environ, "TRIMAT_TRACEBACK": "0"}
    return subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("package", "error", "fault"),
    [
        ("cuda", "ImportError", r"cuda-bindings .*pip install 'cuda-bindings==\d\d\.\*'"),
        ("cutlass_library", "AttributeError", "CUTLASS +AttributeError: cutlass_library is broken"),
    ],
)
def test_a_broken_package_is_a_fault_and_the_other_checks_go_on(package, error, fault):
    done = with_broken(package, error, "doctor")
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert re.search(rf"^FAULT +{fault}", done.stdout, re.MULTILINE), done.stdout
    assert re.search(r"^ok +cache .*\nFound \d+ fault", done.stdout, re.MULTILINE)


@pytest.mark.exhaustive
def test_nothing_needs_cuda_core():
    line = "emit trimat_forward --arch sm_80 --kernel tri_naive --dtype float32 --ptx"
    done = with_broken("cuda.core", "ImportError", line)
    assert done.returncode == 0 and ".entry trimat_" in done.stdout, done.stderr


@pytest.fixture
def doctor_on_a_gpu(monkeypatch, capsys):
    def call(driver_version, sums):
        monkeypatch.setattr(doctor, "_test_compile", lambda: "left to test_cli.py")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "A card")
        monkeypatch.setattr(Card, "of_device", lambda index: Card.typical(90))
        monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (0, driver_version))
        monkeypatch.setattr(torch, "ones", lambda *shape, device: torch.empty(shape))
        monkeypatch.setattr(tc, "trmm", lambda *args, **options: SimpleNamespace(tolist=lambda: sums))
        return main(["doctor"]), capsys.readouterr().out

    return call


def test_a_driver_must_be_of_nvrtcs_major_version(doctor_on_a_gpu):
    major = toolchain.nvrtc_version()[0]
    assert doctor_on_a_gpu(major * 1000, [1, 2, 3])[0] == 0
    status, out = doctor_on_a_gpu((major - 1) * 1000 + 80, [1, 2, 3])
    assert status == 1 and re.search(
        rf"^FAULT +GPU .*CUDA {major - 1}\.8.*Update the driver", out, re.MULTILINE
    )


def test_a_wrong_result_is_a_fault(doctor_on_a_gpu):
    status, out = doctor_on_a_gpu(99000, [1, 2, float("nan")])
    assert status == 1 and re.search(r"^FAULT +test run .*nan", out, re.MULTILINE)
