"""Muon's Newton-Schulz orthogonalisation in bfloat16. Two of its three products are symmetric."""

import sys
from collections.abc import Sequence
from functools import partial

import measure
import torch

import trimat_cutlass as tc

# Each step maps a singular value s to A s + B s^3 + C s^5. The coefficients are Keller Jordan's.
A, B, C = 3.4445, -4.7750, 2.0315
STEPS = 5


def newton_schulz(x: torch.Tensor) -> torch.Tensor:
    for _ in range(STEPS):
        gram = tc.syrk(x)
        polynomial = tc.syrk(gram, gram, alpha=C, beta=B)  # gram is symmetric, so this squares it
        x = tc.gemm(polynomial, x, x, beta=A)
    return x


def plain_newton_schulz(x: torch.Tensor) -> torch.Tensor:
    for _ in range(STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, alpha=C, beta=B)
        x = torch.baddbmm(x, polynomial, x, beta=A)
    return x


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    shapes = [(1, 1536, 7168), (16, 768, 3072)] if measure.HAS_GPU else [(1, 96, 448), (4, 48, 192)]
    parser.add_argument(
        "--shape", type=measure.size, nargs=3, action="append", help="batch, rows and columns"
    )
    args = parser.parse_args(argv)
    measure.start(args.device)

    passed = []
    for shape in args.shape or shapes:
        gradient = torch.randn(shape, device=args.device)
        x = (gradient / gradient.norm(dim=(-2, -1), keepdim=True)).bfloat16()
        exact = plain_newton_schulz(x.double())
        versions = (newton_schulz, plain_newton_schulz)
        error, plain_error = (measure.relative_error(version(x), exact) for version in versions)
        times = [measure.microseconds(partial(version, x), args.device) for version in versions]
        # The iteration amplifies rounding, so the yardstick is PyTorch's own error in bfloat16.
        passed.append(measure.report(" x ".join(map(str, shape)), error, 2 * plain_error, *times))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
