"""The residuals and orthogonality of QR beside PyTorch's, up to each dtype's largest condition and beyond."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._solves.qr.bounds import product_less
from .._solves.qr.factors import qr
from .._solves.qr.least_squares import lstsq

SHAPE = (2048, 1024)
# Of the condition number. `lstsq` takes the first two. With the last, half of the singular values are zero.
_EXPONENTS = {torch.float32: (2, 5, 7, 10, math.inf), torch.float64: (2, 14, 16, 20, math.inf)}


def measure(device: torch.device, shape: tuple[int, int] = SHAPE) -> Iterator[tuple[str, float, float]]:
    """In epsilons. The singular values fall geometrically, and the singular vectors are random."""
    generator, n = torch.Generator(device).manual_seed(0), shape[1]
    normal = torch.randn(shape[0] + n, n, dtype=torch.float64, device=device, generator=generator)
    left, right = (torch.linalg.qr(x).Q for x in normal.split([shape[0], n]))
    steps = torch.linspace(0, 1, n, dtype=torch.float64, device=device)
    for dtype, exponents in _EXPONENTS.items():
        for exponent in exponents:
            values = steps < 0.5 if exponent == math.inf else 10 ** (-exponent * steps)
            a = ((left * values) @ right.mT).to(dtype)
            factors = qr(a), torch.linalg.qr(a)
            pairs = {
                "qr": [float(residual(a, *each)) for each in factors],
                "orthogonality": [float(skew(q)) for q, _ in factors],
            }
            if exponent in exponents[:2]:
                b = (a.double() @ normal[-n:, :16]).to(dtype)
                solutions = lstsq(a, b), torch.linalg.lstsq(a, b, driver="gels").solution
                pairs["lstsq"] = [float(residual(b, a, x)) for x in solutions]
            condition = "half the rank" if exponent == math.inf else f"condition 1e{exponent}"
            for name, pair in pairs.items():
                own, peer = (x / torch.finfo(dtype).eps for x in pair)
                yield f"{name} {str(dtype).removeprefix('torch.')}, {condition}", own, peer


def residual(whole: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """For each matrix, that of the worst column of `left @ right = whole`, against that column's norm."""
    whole = whole.double()
    scales = whole.abs().amax(-2, keepdim=True).clamp_min(torch.finfo(torch.float64).tiny)
    norms = (whole / scales).norm(dim=-2, keepdim=True).clamp_min(1)
    return product_less(left, right / scales / norms, whole / scales / norms).norm(dim=-2).amax(-1)


def skew(q: Tensor) -> Tensor:
    """For each matrix, the largest entry of `q.mT @ q - I`."""
    identity = torch.eye(q.shape[-1], dtype=torch.float64, device=q.device)
    return product_less(q.mT, q, identity).abs().amax((-2, -1))
