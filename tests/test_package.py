"""The package, installed outside the checkout, runs and holds its kernels."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
# The exhaustive extra brings the build backend; without it, pip fetches one.
PIP_OPTIONS = ["--no-deps", *(["--no-build-isolation"] if importlib.util.find_spec("hatchling") else [])]
USE = """
import torch, trimat_cutlass as tc
print(tc.__file__)
print(tc.trmm(torch.ones(3, 3), torch.ones(3)).tolist())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(action, *arguments):
    run(sys.executable, "-m", "pip", action, *PIP_OPTIONS, *arguments)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wheel(project):
    pip("wheel", "--wheel-dir", project / "dist", project)
    (built,) = (project / "dist").glob("*-py3-none-any.whl")
    return built


def git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run("git", *identity, *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_runs_and_holds_the_kernels(requirement, tmp_path):
    project, site, elsewhere = (tmp_path / name for name in ("project", "site", "elsewhere"))
    for name in ("trimat_cutlass", "custom_kernels"):
        shutil.copytree(CHECKOUT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, project)
    kernels = files(project / "custom_kernels")
    pip("install", "--target", site, requirement(project))
    shutil.rmtree(project)

    assert files(site / "trimat_cutlass" / "custom_kernels") == kernels
    assert not (site / "custom_kernels").exists()
    assert (site / "trimat_cutlass" / "py.typed").exists()

    elsewhere.mkdir()
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    outside = {"cwd": elsewhere, "env": {**os.environ, "PYTHONPATH": path}}
    location, result = run(sys.executable, "-c", USE, **outside).splitlines()
    assert Path(location).is_relative_to(site)
    assert result == "[1.0, 2.0, 3.0]"
    version = run(site / "bin" / "trimat", "--version", **outside).strip()
    assert (site / f"trimat_cutlass-{version}.dist-info").exists()
    emit = ["emit", "trmm", "--dtype", "float64", "--kernel", "cutlass_sm80", "--arch", "sm_80", "--ptx"]
    assert "mma.sync.aligned.m8n8k4" in run(site / "bin" / "trimat", *emit, **outside)
    assert not list(elsewhere.iterdir())
