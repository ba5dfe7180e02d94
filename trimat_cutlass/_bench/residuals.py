"""The residuals of solves beside PyTorch's, for condition numbers up to each dtype's limit."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._solves.cholesky import cholesky_ex
from .._solves.triangular import trsm, trtri
from . import lu_residuals, qr_residuals
from .report import Figure

ORDER = 2048
_EXPONENTS = {torch.float32: (2, 4, 5, 6), torch.float64: (2, 6, 10, 14)}  # of the condition number


def figures(device: torch.device) -> Iterator[Figure]:
    families = measure(device), lu_residuals.measure(device), qr_residuals.measure(device)
    for title, own, peer in itertools.chain(*families):
        yield Figure(title, own, "epsilons", f"PyTorch {peer:.2f}")


def measure(device: torch.device, n: int = ORDER) -> Iterator[tuple[str, float, float]]:
    """On RBF kernel matrices and their own columns, since random ones would hide an unstable method."""
    points = torch.linspace(0, 1, n, dtype=torch.float64, device=device)
    kernel = torch.exp(-50 * (points[:, None] - points).square())
    largest = torch.linalg.eigvalsh(kernel)[-1]
    for dtype, exponents in _EXPONENTS.items():
        identity = torch.eye(n, dtype=dtype, device=device)
        for exponent in exponents:
            a = (kernel + largest / 10**exponent * identity.double()).to(dtype)
            lower = torch.linalg.cholesky(a)
            pairs = {"cholesky": [_of_factor(a, x) for x in (cholesky_ex(a)[0], lower)]}
            for name, b, ours in (("trsm", a, trsm(lower, a)), ("trtri", identity, trtri(lower))):
                theirs = torch.linalg.solve_triangular(lower, b, upper=False)
                pairs[name] = [lu_residuals.of_columns(lower, x, b) for x in (ours, theirs)]
            for name, pair in pairs.items():
                own, peer = (x / torch.finfo(dtype).eps for x in pair)
                yield f"{name} {str(dtype).removeprefix('torch.')}, condition 1e{exponent}", own, peer


def _of_factor(a: Tensor, factor: Tensor) -> float:
    return float((factor.double() @ factor.double().mT - a).abs().max() / a.abs().max())
