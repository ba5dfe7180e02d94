"""The four float32 steps of causal scores, timed side by side with the tensor-core kernel."""

import math
import sys
from collections.abc import Sequence
from functools import partial

import measure
import torch

import trimat_cutlass as tc

STEPS = ("tri_naive", "tri_registers", "tri_vectorized", "tri_shared")


def masked_scores(qkv: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    q, k, _ = qkv.permute(2, 0, 3, 1, 4)
    return (q @ k.mT * q.size(-1) ** -0.5).masked_fill(hidden, -math.inf)


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    shape = (8, 1024, 12, 64) if measure.HAS_GPU else (1, 256, 12, 64)
    parser.add_argument("--shape", type=measure.size, nargs=4, default=shape, help="B T NH HS")
    args = parser.parse_args(argv)
    (batch, length, heads, head_size), device = args.shape, args.device
    measure.start(device)

    qkv = torch.randn(batch, length, 3, heads, head_size, device=device)
    hidden = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
    exact = masked_scores(qkv.double(), hidden).tril()
    plain = measure.microseconds(partial(masked_scores, qkv, hidden), device)
    if device.type != "cuda":
        print("The four steps are CUDA kernels, so they are left out.")

    passed = []
    for kernel in (*STEPS, None) if device.type == "cuda" else (None,):
        # With fill=None only the visible triangle is written, so the rest must stay NaN.
        out = torch.full((batch, heads, length, length), math.nan, device=device)
        call = partial(tc.trimat_forward, qkv, fill=None, out=out, kernel=kernel)
        call()
        error = measure.relative_error(out.tril(), exact) if (out.isnan() == hidden).all() else math.nan
        name = kernel or f"default ({tc.explain(tc.trimat_forward, qkv, fill=None, out=out).kernel})"
        passed.append(measure.report(name, error, 1e-5, measure.microseconds(call, device), plain))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
