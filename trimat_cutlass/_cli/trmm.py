"""`trimat trmm`: CUTLASS's classic TRMM instance against the reference kernel."""

import argparse
import math
import re

import torch

import trimat_cutlass as tc

from . import options

_CLASSIC = (
    "float64, column-major, left, lower, non-unit, Sm80 TensorOp, "
    "64x64x16 block, 32x32x16 warp, 8x8x4 instruction, 5 stages"
)
_SHOWN_MISMATCHES = 10


def register(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "trmm",
        help="run CUTLASS's classic TRMM instance against the reference kernel",
        description=f"Computes alpha * tril(A) @ B with the classic instance ({_CLASSIC}) and with the "
        "reference kernel. The entries are small integers, so the two must be equal.",
    )
    parser.add_argument("M", nargs="?", type=options.positive, default=128, help="A is M x M (default: 128)")
    parser.add_argument("N", nargs="?", type=options.positive, default=128, help="B is M x N (default: 128)")
    parser.add_argument("alpha", nargs="?", type=_finite, default=1.0, help="(default: 1)")
    parser.set_defaults(run=_run)


def with_numbers_marked(words: list[str]) -> list[str]:
    """argparse would take an alpha such as -1e3 for an option, unless "--" stands before it."""
    if words[:1] == ["trmm"] and "--" not in words and re.match(r"(?i)-(\.?\d|inf|nan)", words[-1]):
        return [*words[:-1], "--", words[-1]]
    return words


def _finite(text: str) -> float:
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")


def _run(arguments: argparse.Namespace) -> int:
    m, n, alpha = arguments.M, arguments.N, arguments.alpha
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(0)
    a, b = (
        torch.randint(-4, 5, (cols, m), dtype=torch.float64, device=device, generator=generator).mT
        for cols in (m, n)
    )
    result = torch.full_like(b, math.nan)
    print(f"TRMM with M = {m}, N = {n}, alpha = {alpha:g}")
    if device == "cuda":
        print(f"On {torch.cuda.get_device_name()}: {_CLASSIC}", flush=True)
        tc.trmm(a, b, alpha=alpha, out=result, kernel="cutlass_sm80")
        expected = tc.trmm(a, b, alpha=alpha, kernel="reference")
    else:
        print("There is no GPU here, so the CUTLASS instance did not run.")
        print("This runs trmm on CPU tensors with plain PyTorch, against a product of the masked matrix.")
        tc.trmm(a, b, alpha=alpha, out=result)
        expected = alpha * (a.tril() @ b)
    return _report(result.cpu(), expected.cpu())


def _report(result: torch.Tensor, expected: torch.Tensor) -> int:
    wrong = (result != expected).nonzero()
    if not len(wrong):
        print("Passed.")
        return 0
    print(f"Failed: {len(wrong)} of {result.numel()} elements differ from the reference.")
    for row, col in wrong[:_SHOWN_MISMATCHES].tolist():
        print(f"  [{row}, {col}] is {result[row, col].item()!r}, expected {expected[row, col].item()!r}")
    return 1
