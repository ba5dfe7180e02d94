"""`trimat run`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from trimat_cutlass._cli import _parser, main

CHECKOUT = Path(__file__).parents[2]


def trimat_run(folder, *words, **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(CHECKOUT), *sys.path[1:]])}
    command = [sys.executable, "-m", "trimat_cutlass", "run", *words]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **options)


def test_a_script_keeps_its_arguments_streams_and_status(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").write_text("WORD = 'found'")
    (tmp_path / "code" / "script.py").write_text(
        "import atexit, sys, neighbour\n"
        "atexit.register(print, 'its last words', file=sys.stderr)\n"
        "print(__name__, sys.argv, neighbour.WORD, input())\n"
        "sys.exit(7)\n"
    )
    words = ["code/script.py", "--no", "-m", "--", "--help"]
    done = trimat_run(tmp_path, *words, input="typed")
    assert (done.returncode, done.stdout) == (7, f"__main__ {words} found typed\n")
    assert done.stderr.endswith("its last words\n\ntrimat run:\nNo calls were taken over or passed on.\n")


@pytest.mark.exhaustive
def test_a_modules_exception_is_shown_as_python_shows_it(tmp_path):
    (tmp_path / "program.py").write_text("import sys\nraise ValueError(sys.argv[1:])")
    done = trimat_run(tmp_path, "-m", "program", "--version")
    assert (done.returncode, done.stdout) == (1, "")
    shown = done.stderr.partition("Traceback (most recent call last):\n")[2]
    assert shown.startswith(f'  File "{tmp_path / "program.py"}", line 2')
    assert "ValueError: ['--version']\n\ntrimat run:" in shown


@pytest.mark.gpu
def test_the_report_lists_what_became_of_the_calls(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "for n in (2, 1024):\n"
        "    a = 2 * torch.eye(n, device='cuda')\n"
        "    print(torch.linalg.cholesky(a @ a).sum().item())\n"
    )
    done = trimat_run(tmp_path, "--no-matmul", "script.py")
    assert (done.returncode, done.stdout) == (0, "4.0\n2048.0\n"), done.stderr
    assert done.stderr.splitlines()[-2].split()[:5] == ["linalg_cholesky_ex", "1", "1", "too", "small"]
    assert "\nmm " not in done.stderr and done.stderr.splitlines()[-1].startswith("Inf in an operand")


def test_options_before_the_program_are_ours():
    args = _parser().parse_args(["run", "--no-solves", "script.py", "--no-matmul"])
    assert (args.no_solves, args.no_matmul, args.program) == (True, False, ["script.py", "--no-matmul"])


@pytest.mark.parametrize(("words", "message"), [([], "no program is given"), (["no.py"], "there is no file")])
def test_a_missing_program_is_refused(words, message, capsys):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
