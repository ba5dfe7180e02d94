"""`trimat demo`: the main operations, each verified and timed against plain PyTorch."""

import argparse
import sys
from dataclasses import replace
from typing import Any

import torch

import trimat_cutlass as tc

from .._bench.case import Case, matmul_precision
from .._bench.groups import ROWS
from .._bench.runner import Runner, describe
from .._bench.tables import microseconds, speed_up, table
from .._bench.timing import timer_for

_GPU_CASES = [ROWS[name] for name in ("T2", "T9", "G5", "S4", "S1")]
# The naive references of one matrix of order 4096 would take longer than all the rest.
_GPU_CASES += [replace(ROWS["V1"], shape=(1, 2048, 2048)), ROWS["C7"]]
_CPU_CASES = [
    replace(ROWS["T9"], shape=(1, 512, 512)),
    replace(ROWS["G6"], shape=(1, 512, 512, 512)),
    replace(ROWS["S1"], shape=(1, 256, 12, 64)),
    replace(ROWS["V1"], shape=(1, 256, 256)),
    replace(ROWS["C1"], shape=(1, 256)),
]
_HEADER = ("Call", "Kernel", "Error", "µs", "PyTorch µs", "Speed-up", "Dense µs", "Over dense")
_LEGEND = """\
Error: the largest error of any element against the naive reference, as a share of its bound; up to 1 passes.
For a solve or a factorization it is the residual, and the times include the host's.
PyTorch: what one would write, like a.tril() @ b or torch.linalg.cholesky_ex.
Dense: torch.matmul with no mask."""


def register(subparsers: Any) -> None:
    summary = "run products, causal scores, a solve and a Cholesky: each one's kernel, error and speed-up"
    subparsers.add_parser("demo", help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if torch.cuda.is_available():
        device, cases = torch.device("cuda", torch.cuda.current_device()), _GPU_CASES
        print(f"Running on {torch.cuda.get_device_name(device)}.", flush=True)
    else:
        device, cases = torch.device("cpu"), _CPU_CASES
        print(
            "No NVIDIA GPU was found, so this runs at smaller sizes on CPU tensors, in plain PyTorch.\n"
            "None of the CUDA kernels runs, and no speed-up is to be expected.",
            flush=True,
        )
    runner = Runner(timer_for(device), budget_ms=100)
    lines, failures = [], []
    with runner.timer.active():
        runner.compile([*cases, *(replace(case, kernel="reference") for case in cases)])
        for case in cases:
            try:
                lines.append(_line(runner, replace(case, peers=("eager", "matmul"))))
            except Exception as error:
                failures.append(f"FAILED {case.call}: {describe(error)}")
    print(f"\n{table(_HEADER, lines)}\n\n{_LEGEND}\n", flush=True)
    print("\n".join(failures) or "Passed.", file=sys.stderr if failures else sys.stdout)
    return int(bool(failures))


def _line(runner: Runner, case: Case) -> tuple[str, ...]:
    with matmul_precision(case.precision):
        sample = case.sample(runner.timer.device)
        check = tc.verify(sample.function, *sample.args, **sample.options(None))
    if not check.passed:
        raise RuntimeError(f"kernel {check.kernel} errs by {check.max_error:.3g} times its bound")
    row = runner.run(case)
    if row.failures:
        raise RuntimeError(row.failures)
    ours = row.kernels[row.kernel]
    peers = (row.peers["eager"], row.peers.get("matmul"))
    comparisons = [cell for peer in peers for cell in (microseconds(peer), speed_up(peer and peer / ours))]
    return case.call, row.kernel, f"{check.max_error:.3f}", microseconds(ours), *comparisons
