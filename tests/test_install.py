"""Installing keeps the user's PyTorch.

pip and uv really run, offline, on empty wheels that declare what the published ones do.
"""

import importlib.metadata
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive

CHECKOUT = Path(__file__).parent.parent
# The long lists matter: an installer changes course once enough releases of a package have conflicted.
BINDINGS = (
    "12.8.0 12.9.0 12.9.4 12.9.5 12.9.6 12.9.7 12.9.10 12.9.11 13.0.0 13.0.1 13.0.2 13.0.3 "
    "13.1.0 13.1.1 13.2.0 13.3.0 13.3.1 13.4.1 13.4.4 13.5.0 13.5.1"
)
TOOLKITS = (
    "12.6.3 12.8.1 12.9.1 13.0.0 13.0.1 13.0.2 13.0.3 13.1.0 13.1.1 13.2.0 13.2.1 13.2.2 "
    "13.3.0 13.3.1 13.4.2 13.4.3 13.5.0 13.5.1"
)
TOOLKIT_PARTS = ("nvrtc", "cudart", "cccl")
# Each PyTorch with the toolkit that it pins. Those with a "+" come from PyTorch's own index.
PUBLISHED_TORCH = {"2.11.0": "13.0.2", "2.13.0": "13.0.3", "2.16.0": "13.2.2"}
OTHER_TORCH = {"2.11.0+cu126": "12.6.3", "2.11.0+cu128": "12.8.1", "2.13.0+cu129": "12.9.1", "2.11.0+cpu": ""}


def write_wheel(folder, name, version, requires=(), extras=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [*(f"Provides-Extra: {x}" for x in extras), *(f"Requires-Dist: {x}" for x in requires)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


def write_torch(folder, version, toolkit):
    bindings = "cuda-bindings>=12.9.4,<13" if toolkit.startswith("12") else "cuda-bindings>=13.0.3,<14"
    requires = [f"cuda-toolkit[cudart,nvrtc]=={toolkit}", bindings] if toolkit else []
    write_wheel(folder, "torch", version, requires)


def run(*command):
    environment = {
        name: x for name, x in os.environ.items() if not name.startswith(("PIP_", "UV_", "PYTHONP"))
    }
    environment["PIP_CONFIG_FILE"] = os.devnull
    command = [sys.executable, "-m", *command]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for version in BINDINGS.split():
        write_wheel(folder, "cuda-bindings", version, ["cuda-pathfinder~=1.1"])
        write_wheel(folder, "cuda-python", version, [f"cuda-bindings~={version}"])
    for version in TOOLKITS.split():
        parts = [f"{part}=={version}; extra == '{part}'" for part in TOOLKIT_PARTS]
        write_wheel(folder, "cuda-toolkit", version, parts, TOOLKIT_PARTS)
        for part in TOOLKIT_PARTS:
            write_wheel(folder, part, version)
    for version, toolkit in PUBLISHED_TORCH.items():
        write_torch(folder, version, toolkit)
    write_wheel(folder, "cuda-pathfinder", "1.10.2")
    write_wheel(folder, "scipy", "1.13.0")
    write_wheel(folder, "tqdm", "4.66.0")
    write_wheel(folder, "nvidia-cutlass", "4.2.0.0", ["cuda-python>=11.8.0"])
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("project")
    run("hatchling", "build", "--target", "wheel", "--directory", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(index, tmp_path):
    """Installs into one fresh environment, and returns the versions that it then holds."""
    pytest.importorskip("uv")
    venv.create(tmp_path / "venv", symlinks=True)
    python = ["--python", tmp_path / "venv" / "bin" / "python"]
    commands = {
        "pip": ["pip", *python, "install", "--no-compile"],
        "uv": ["uv", "pip", "install", "--no-config", "--no-cache", *python],
    }

    def call(installer, *requirements):
        run(*commands[installer], "--no-index", "--find-links", index, *requirements)
        site = next((tmp_path / "venv" / "lib").glob("*/site-packages"))
        return {found.name: found.version for found in importlib.metadata.distributions(path=[str(site)])}

    return call


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(
    ("torch", "beside"),
    [
        ("2.11.0+cu126", "cuda-bindings==12.9.4"),
        ("2.11.0+cu128", "cuda-bindings==12.9.4"),
        ("2.13.0+cu129", "cuda-bindings==12.9.11"),
        ("2.11.0+cpu", "cuda-pathfinder"),
        ("2.11.0", "cuda-python==13.0.3"),
        ("2.16.0", "cuda-toolkit[cccl]"),
    ],
)
def test_pytorch_and_its_toolkit_stay(torch, beside, installer, project, install, tmp_path):
    write_torch(tmp_path, torch, (PUBLISHED_TORCH | OTHER_TORCH)[torch])
    before = install("uv", "--find-links", tmp_path, f"torch=={torch}", beside)
    after = install(installer, project)
    assert after["torch"] == torch
    assert {name for name in before if after[name] != before[name]} <= {"cuda-bindings"}
    assert after["nvrtc"] == after["cudart"] == after["cccl"]
    assert after["cuda-bindings"].split(".")[0] == after["nvrtc"].split(".")[0]


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_empty_environment_gets_the_newest_pytorch(installer, project, install):
    assert install(installer, project)["torch"] == max(PUBLISHED_TORCH)
