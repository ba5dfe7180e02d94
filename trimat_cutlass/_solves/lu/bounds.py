"""What `verify` expects of LU: small residuals against `|L| @ |U|`, and the marks of partial pivoting.

The residuals are enough for finite results. The reference is asked only whether others had to be so.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch.operation import Expectation
from ..base import in_double
from ..bounds import all_finite, allowance_for, floored_size, small
from .pivots import are_valid, exchanged

# What comes this near to the largest number may overflow in another order of summing.
_HEADROOM = 16


def _triangles(lu: Tensor) -> tuple[Tensor, Tensor]:
    rows, cols = lu.shape[-2:]
    k = min(rows, cols)
    return lu[..., :k].tril(-1) + torch.eye(rows, k, device=lu.device), lu[..., :k, :].triu()


def multiplied(lu: Tensor, pivots: Tensor) -> Tensor:
    """`P @ L @ U`, in double precision."""
    return exchanged(torch.matmul(*_triangles(in_double(lu))), pivots, undo=True)


def terms(lu: Tensor, pivots: Tensor) -> Tensor:
    """`P @ |L| @ |U|`, in float64, which bounds the rounding errors of factoring and of solving."""
    size = multiplied(floored_size(lu), pivots)
    return size + min(lu.shape[-2:]) ** 0.5 * torch.finfo(lu.dtype).tiny


def _overflows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return ~(x * _HEADROOM).to(dtype.to_real()).isfinite()


def _magnitude(x: Tensor) -> Tensor:
    """By which LAPACK chooses pivots."""
    return x.real.abs() + x.imag.abs() if x.is_complex() else x.abs()


def _directions(lu: Tensor) -> Tensor:
    """The signs of the pivots. `sgn` fails for complex numbers at either end of their range."""
    diagonal = in_double(lu.diagonal(dim1=-2, dim2=-1))
    if not lu.is_complex():
        return diagonal.sgn()
    return torch.polar((diagonal != 0).double(), diagonal.angle())


def of_factors(a: Tensor, exact: Callable[[Tensor], tuple[Tensor, ...]]) -> list[Expectation]:
    """They observe `(LU, pivots)`, and `info` if it follows. `exact` factors in double precision."""
    dtype, (rows, cols), a = a.dtype, a.shape[-2:], in_double(a.clone())
    steps, is_finite = torch.arange(1, min(rows, cols) + 1, device=a.device), all_finite(a)

    def residual(lu: Tensor, pivots: Tensor, *_: Tensor) -> Tensor:
        error = (multiplied(lu, pivots) - a).abs() / terms(lu, pivots)
        if (overflowed := is_finite & ~all_finite(lu)).any():
            had_to = _overflows(terms(*exact(a)[:2]), dtype).any((-2, -1), keepdim=True)
            error = error.masked_fill(overflowed & had_to, 0)
        return error.where(is_finite, all_finite(lu).double())  # NaN and Inf must not get lost

    def excess(lu: Tensor, *_: Tensor) -> Tensor:
        """Of each entry's magnitude over its pivot's, when that was chosen."""
        below, directions = in_double(lu[..., : len(steps)]).tril(-1), _directions(lu)[..., None, :]
        directions = directions.where(directions != 0, 1)
        return (
            (_magnitude(below * directions) / _magnitude(directions) - 1)
            .clamp_min(0)
            .where(all_finite(lu), 0)
        )

    def misplaced(lu: Tensor, pivots: Tensor, info: Tensor | None = None) -> Tensor:
        """The pivots that are out of range, and how far `info` is from the first zero on the diagonal."""
        count = ((pivots < steps) | (pivots > rows)).sum(-1)
        zeros = steps.where(lu.diagonal(dim1=-2, dim2=-1) == 0, len(steps) + 1).amin(-1) % (len(steps) + 1)
        return count.double() if info is None else (count + (info - zeros).abs()).double()

    return [
        small(a, allowance_for(len(steps), dtype, dtype), residual),
        small(a[..., : len(steps)], (8 if dtype.is_complex else 4) * torch.finfo(dtype).eps, excess),
        small(a[..., 0, 0], 0, misplaced),
    ]


def system_residual(
    matrix: Tensor, size: Tensor, b: Tensor, x: Tensor, is_singular: Tensor, exact: Callable[[], Tensor]
) -> Tensor:
    """That of `matrix @ x = b`, against the largest term of each system. `size` bounds the matrix's terms."""

    def in_column(marked: Tensor) -> Tensor:
        return marked.any(-2, keepdim=True)

    error = (matrix @ in_double(x) - b).abs() / (size @ floored_size(x)).amax(-2, keepdim=True)
    has_none, is_lost = is_singular | ~all_finite(size) | in_column(~b.isfinite()), in_column(~x.isfinite())
    if (is_lost & ~has_none).any():
        found = exact().abs()
        has_none = has_none | (is_lost & in_column(_overflows(torch.maximum(found, size @ found), x.dtype)))
    has_nan = in_column(b.isnan()) | matrix.isnan().any((-2, -1), keepdim=True)
    return error.where(~has_none, (has_nan & ~is_lost).double())


def of_systems(like: Tensor, order: int, dtype: torch.dtype, residual: Callable[..., Tensor]) -> Expectation:
    """The factorization and each triangle add their errors."""
    return small(like, 3 * allowance_for(order, dtype, dtype), residual)


def has_zero_pivot(lu: Tensor, pivots: Tensor) -> Tensor:
    """As `(..., 1, 1)`. Pivots that are not valid leave no solution either."""
    return (lu.diagonal(dim1=-2, dim2=-1) == 0).any(-1)[..., None, None] | ~are_valid(pivots, lu.shape[-1])


def of_inverse(a: Tensor, exact: Callable[[Tensor], Tensor]) -> list[Expectation]:
    """They observe `(inverse, info)`. The call keeps its factors to itself, so PyTorch's give the sizes."""
    dtype, n, a = a.dtype, a.shape[-1], in_double(a.clone())
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    size, identity = terms(lu.to(dtype), pivots), torch.eye(n, dtype=a.dtype, device=a.device)

    def residual(x: Tensor, info: Tensor) -> Tensor:
        return system_residual(a, size, identity, x, info[..., None, None] > 0, lambda: exact(a))

    def false_alarms(x: Tensor, info: Tensor) -> Tensor:
        """A matrix is called singular, though no rounding errors of its factorization could make it so."""
        if not info.any():  # the residual shows whether that is true
            return info.double()
        condition = (exact(a).abs() @ size).sum(-1).amax(-1)
        is_far = condition * allowance_for(n, dtype, dtype) < 1
        return (((info > 0) & is_far) | (info < 0) | (info > n)).double()

    return [of_systems(a, n, dtype, residual), small(a[..., 0, 0], 0, false_alarms)]


def of_determinant(like: Tensor) -> list[Expectation]:
    """They observe `(sign, logabsdet, LU, pivots)`: the first two must be those of the factors."""

    def wrong_sign(sign: Tensor, logarithm: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
        exchanges = (pivots != torch.arange(1, lu.shape[-1] + 1, device=lu.device)).sum(-1)
        exact = (1 - exchanges % 2 * 2) * _directions(lu).prod(-1)
        # A complex number that is not finite has no direction.
        return (sign - exact).where(all_finite(lu)[..., 0, 0] | (not lu.is_complex()), 0)

    def error(sign: Tensor, logarithm: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
        diagonal = in_double(lu.diagonal(dim1=-2, dim2=-1))
        parts = diagonal.log().real if lu.is_complex() else diagonal.abs().log()
        total = parts.sum(-1)
        agrees = (logarithm == total) | (logarithm.isnan() & total.isnan())
        # The modulus of a complex pivot is rounded, which shows where its logarithm is near zero.
        size = (parts.abs() + lu.is_complex()).sum(-1)
        return ((logarithm - total) / size).masked_fill(agrees, 0)

    allowance, batch = allowance_for(like.shape[-1], like.dtype, like.dtype), like.new_empty(like.shape[:-2])
    return [small(batch, allowance * like.is_complex(), wrong_sign), small(batch, allowance, error)]


def observing(claims: list[Expectation], *places: int) -> list[Expectation]:
    """The same claims, about the results at these places."""

    def moved(claim: Expectation) -> Expectation:
        return claim._replace(observe=lambda *results: claim.observe(*(results[place] for place in places)))

    return list(map(moved, claims))
