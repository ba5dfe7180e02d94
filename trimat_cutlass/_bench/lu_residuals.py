"""The residuals of LU, and of solving and inverting by it, beside PyTorch's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._solves.base import in_double
from .._solves.lu.bounds import multiplied
from .._solves.lu.factors import lu_factor_ex
from .._solves.lu.inverse import inv_ex
from .._solves.lu.solves import solve_ex

ORDER = 2048
# Of the largest condition number.
_EXPONENT = {torch.float32: 6, torch.float64: 14, torch.complex64: 6, torch.complex128: 14}


def _matrices(device: torch.device, n: int, dtype: torch.dtype) -> dict[str, Tensor]:
    generator, exponent = torch.Generator(device).manual_seed(0), _EXPONENT[dtype]
    wide = torch.promote_types(dtype, torch.float64)
    normal = torch.randn(3, n, n, dtype=wide, device=device, generator=generator)
    left, right = (torch.linalg.qr(x).Q for x in normal[1:])
    steps = torch.linspace(0, 1, n, dtype=torch.float64, device=device)
    kernel = torch.exp(-50 * (steps[:, None] - steps).square())
    kernel.diagonal().add_(kernel.sum(-1).max() / 10**exponent)
    if dtype.is_complex:
        phases = normal[0, 0].sgn()
        kernel = phases[:, None] * kernel * phases.conj()
    return {
        "normal entries": normal[0],
        "rows graded over 1e16": normal[0] * 10 ** (16 * steps[:, None] - 8),
        f"condition 1e{exponent}": (left * 10 ** (-exponent * steps)) @ right.mT,
        f"kernel matrix of condition 1e{exponent}": kernel,
    }


def measure(device: torch.device, n: int = ORDER) -> Iterator[tuple[str, float, float]]:
    """In epsilons. The right-hand sides are the matrix's own columns, which would show an unstable method."""
    for dtype in _EXPONENT:
        for kind, wide in _matrices(device, n, dtype).items():
            a, identity = wide.to(dtype), torch.eye(n, device=device)
            b = a[:, :: -(-n // 16)]
            pairs = {
                "lu_factor": [of_factors(a, *f(a)[:2]) for f in (lu_factor_ex, torch.linalg.lu_factor_ex)],
                "solve": [of_columns(a, f(a, b)[0], b) for f in (solve_ex, torch.linalg.solve_ex)],
                "inv": [of_columns(a, f(a)[0], identity) for f in (inv_ex, torch.linalg.inv_ex)],
            }
            for name, pair in pairs.items():
                own, peer = (x / torch.finfo(dtype).eps for x in pair)
                yield f"{name} {str(dtype).removeprefix('torch.')}, {kind}", own, peer


def of_factors(a: Tensor, lu: Tensor, pivots: Tensor) -> float:
    return float((multiplied(lu, pivots) - a).abs().max() / a.abs().max())


def of_columns(a: Tensor, x: Tensor, b: Tensor) -> float:
    """That of the worst column."""
    a, x = in_double(a), in_double(x)
    return float(((a @ x - b).abs().amax(0) / (a.abs() @ x.abs()).amax(0)).max())
