"""`trimat sharded` and the example."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trimat_cutlass._bench import scaling
from trimat_cutlass._bench.sharded import measure
from trimat_cutlass._cli import main

CHECKOUT = Path(__file__).parents[2]
EXAMPLE = CHECKOUT / "examples" / "gaussian_process_sharded.py"


def test_a_prediction_gives_the_counts_and_the_efficiency(capsys):
    assert main(["sharded", "256", "--predict", "1", "2", "--gbps", "7"]) == 0
    text = capsys.readouterr().out
    assert "on 2 rank(s)" in text and "7 GB/s" in text
    assert float(re.search(r"computes (\S+) to", text)[1]) * 1e12 == pytest.approx(256**3 / 3, rel=0.01)
    assert main(["sharded", "256"]) == 2 and "torchrun" in capsys.readouterr().err


def test_a_predicted_rank_waits_only_for_what_its_work_does_not_hide():
    traces = [scaling.Trace(rank, 2) for rank in range(2)]
    for trace, before, beside in zip(traces, (1, 3), (9, 2), strict=True):
        trace.operations += before
        wait = trace.broadcast(torch.empty(4, dtype=torch.uint8), 0)
        trace.operations += beside
        wait()
        trace.operations += 1
    # The broadcast runs from 3 to 7, or to 43.
    assert scaling.predicted_seconds(traces, 1, 1) == pytest.approx(11)
    assert scaling.predicted_seconds(traces, 1, 1, overlaps=False) == pytest.approx(17, abs=1e-3)
    assert scaling.predicted_seconds(traces, 1, 0.1) == pytest.approx(44, abs=1e-3)


def measures():
    assert 0 < measure(99, torch.float32, torch.device("cpu"), 1).residual < 16


def test_a_measurement_has_a_small_residual(on_ranks):
    on_ranks(measures)


def fits():
    sys.path.append(str(EXAMPLE.parent))
    assert runpy.run_path(EXAMPLE)["fit"](121, 8, torch.device("cpu"))


def test_the_example_finds_the_noise(on_ranks):
    on_ranks(fits)


@pytest.mark.exhaustive
def test_the_example_shows_its_progress_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *where]
    command = [*torchrun, EXAMPLE, "--points", "121", "--steps", "8", "--device", "cpu"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"8/8 .*loss=", done.stderr), done.stderr
