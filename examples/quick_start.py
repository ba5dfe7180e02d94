"""A triangular product, a symmetric product and causal scores, each beside the PyTorch that it replaces."""

import sys
from collections.abc import Sequence
from functools import partial

import measure
import torch

import trimat_cutlass as tc


def main(argv: Sequence[str] | None = None) -> int:
    parser = measure.parser(__doc__)
    parser.add_argument(
        "--n", type=measure.size, default=4096 if measure.HAS_GPU else 512, help="matrix size"
    )
    args = parser.parse_args(argv)
    n, device = args.n, args.device
    measure.start(device)

    a, b = torch.randn(2, n, n, device=device)
    q, k = torch.randn(2, 4, n, 64, device=device)  # 4 heads of size 64

    # Which kernel would run, and why? Does it agree with the naive reference kernel on every element?
    plan, check = tc.explain(tc.trmm, a, b), tc.verify(tc.trmm, a, b)
    print(f"trmm runs on {plan.kernel!r}: {plan.reason}.")
    print(f"Its largest error is {check.max_error:.3f} of the bound.")

    passed = [check.passed]
    for name, ours, plain, operands in (
        ("trmm", tc.trmm, lambda a, b: a.tril() @ b, (a, b)),
        ("syrk", tc.syrk, lambda a: a @ a.mT, (a,)),
        (
            "causal_scores",
            lambda q, k: tc.causal_scores(q, k, fill=0.0),
            lambda q, k: (q / 8 @ k.mT).tril(),
            (q, k),
        ),
    ):
        error = measure.relative_error(ours(*operands), plain(*(x.double() for x in operands)))
        times = [measure.microseconds(partial(function, *operands), device) for function in (ours, plain)]
        passed.append(measure.report(name, error, 1e-5, *times))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
