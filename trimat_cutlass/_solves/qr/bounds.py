"""What `verify` expects of the QR family: small residuals and orthogonality, which hold at any rank.

All is in float64, on columns that are scaled to norm 1.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._torch.operation import Expectation
from ..bounds import all_finite, allowance_for, small
from .problem import least_singular_value

Observe = Callable[..., Tensor]


def _norms(x: Tensor) -> Tensor:
    """Of the columns, whose squares may overflow."""
    if not x.shape[-2]:
        return x.sum(-2, keepdim=True)
    largest = x.abs().amax(-2, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    return (x / largest).norm(dim=-2, keepdim=True) * largest


def product_less(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """`x @ y - z` in float64, with no drift if the rows of `x` and the columns of `y` have norms near 1.

    A plain product of like entries errs more than a factorization. That of their first 25 bits is exact.
    """
    x, y = x.double(), y.double()
    high_x, high_y = ((each * 2**25).round_() / 2**25 for each in (x, y))
    return (high_x @ high_y - z) + (high_x @ (y - high_y) + (x - high_x) @ y)


class _Columns:
    """A copy of `a`, which the call may overwrite. Nothing is asked of a matrix that may overflow."""

    def __init__(self, a: Tensor) -> None:
        self.a, limits, wide = a.clone(), torch.finfo(a.dtype), a.double()
        self.allowance = allowance_for(max(a.shape[-2:]), a.dtype, a.dtype)
        self.has_nan = a.isnan().any((-2, -1), keepdim=True)
        self.is_sound = all_finite((4 * _norms(wide)).to(a.dtype))
        # Below the smallest normal number, rounding errors no longer shrink.
        self.norms = _norms(wide).where(self.is_sound, 1).clamp_min(limits.tiny * math.sqrt(a.shape[-2] or 1))
        self.scaled = (wide / self.norms).where(self.is_sound, 0)

    def claim(self, shape: tuple[int, int], bound: float, observe: Observe) -> list[Expectation]:
        like = self.scaled.new_empty(*self.scaled.shape[:-2], *shape)
        return [small(like, bound, lambda *x: observe(*x).where(self.is_sound, 0))] * bool(like.numel())

    def rounding(
        self, shape: tuple[int, int], observe: Observe, peer: Callable[[Tensor], Sequence[Tensor]]
    ) -> list[Expectation]:
        """Where entries are equal, roundings add up with the size and not with its root, in any library.

        Up to there, four times the error of `peer`, the same function in PyTorch, passes too.
        """
        most = self.allowance + 4 * max(self.a.shape[-2:]) * torch.finfo(self.a.dtype).eps

        def share(*results: Tensor) -> Tensor:
            errors = observe(*results).where(self.is_sound, 0)
            if (errors.abs() <= self.allowance).all():
                return errors / self.allowance
            theirs = observe(*peer(self.a)).abs().nan_to_num(most).amax((-2, -1), keepdim=True)
            return errors / (4 * theirs).clamp(self.allowance, most)

        return self.claim(shape, 1, share)

    def keep_nan(self, of_result: Callable[..., Tensor]) -> Expectation:
        def is_lost(*results: Tensor) -> Tensor:
            return (self.has_nan & ~of_result(*results).isnan().any((-2, -1), keepdim=True)).double()

        return small(self.has_nan, 0, is_lost)


def _of_product_of(
    columns: _Columns,
    k: int,
    factors: Callable[..., tuple[Tensor, Tensor]],
    peer: Callable[[Tensor], Sequence[Tensor]],
) -> list[Expectation]:
    def residual(*results: Tensor) -> Tensor:
        q, r = factors(*results)
        return product_less(q, r / columns.norms, columns.scaled).norm(dim=-2, keepdim=True)

    def skew(*results: Tensor) -> Tensor:
        q = factors(*results)[0]
        return product_less(q.mT, q, torch.eye(k, device=q.device))

    n = columns.scaled.shape[-1]
    return [*columns.rounding((1, n), residual, peer), *columns.rounding((k, k), skew, peer)]


def of_factors(a: Tensor, k: int) -> list[Expectation]:
    columns, mode = _Columns(a), "complete" if k == a.shape[-2] else "reduced"
    return [
        *_of_product_of(columns, k, lambda q, r: (q, r), lambda x: torch.linalg.qr(x, mode)),
        *columns.claim((k, a.shape[-1]), 0, lambda q, r: r.tril(-1)),
        columns.keep_nan(lambda q, r: r),
    ]


def of_triangle(a: Tensor) -> list[Expectation]:
    """R has the Gram matrix of `a`. A wide matrix's could be huge, so only its first rows are compared."""
    columns, k, n = _Columns(a), min(a.shape[-2:]), a.shape[-1]

    def gram(x: Tensor) -> Tensor:
        return torch.cat(
            (product_less(x[..., :k].mT, x, x.new_zeros(())), x.square().sum(-2, keepdim=True)), -2
        )

    def change(r: Tensor) -> Tensor:
        return (gram(r / columns.norms) - gram(columns.scaled)) / 2

    return [
        *columns.rounding((k + 1, n), change, lambda x: torch.linalg.qr(x, "r")[1:]),
        *columns.claim((k, n), 0, lambda r: r.tril(-1)),
        columns.keep_nan(lambda r: r),
    ]


def product_in_pytorch(a: Tensor, tau: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], tau.shape[:-1])
    return torch.linalg.householder_product(a.expand(*batch, -1, -1), tau.expand(*batch, -1))


def of_reflectors(a: Tensor) -> list[Expectation]:
    columns, k = _Columns(a), min(a.shape[-2:])

    def factors(x: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
        return product_in_pytorch(x[..., :k].double(), tau.double()), x[..., :k, :].triu()

    def beyond_range(x: Tensor, tau: Tensor) -> Tensor:
        """With LAPACK's signs, tau is 0 or from 1 to 2."""
        return (tau - tau.clamp(1, 2)).where(tau != 0, 0).unsqueeze(-2)

    return [
        *_of_product_of(columns, k, factors, torch.geqrf),
        *columns.claim((1, k), columns.allowance, beyond_range),
        columns.keep_nan(lambda x, tau: x),
    ]


def of_product(a: Tensor, tau: Tensor) -> list[Expectation]:
    """Errors grow by the norms of the reflectors, which are 1 unless tau is made up."""
    exact = product_in_pytorch(a.double(), tau.double())
    squares = 1 + a[..., : tau.shape[-1]].double().tril(-1).square().sum(-2)
    growth = (1 - tau * squares).abs().clamp_min(1).prod(-1)[..., None, None]
    is_sound = (4 * growth).to(a.dtype).isfinite()
    bound = (allowance_for(a.shape[-2], a.dtype, a.dtype) * growth).where(is_sound, 0).expand_as(exact)
    return [Expectation(exact.where(is_sound, 0), bound, lambda q: q.where(is_sound, 0))]


def of_least_squares(a: Tensor, b: Tensor) -> list[Expectation]:
    """The solution is that of a nearby problem, and `info` is right unless the rank is a close call.

    Along each singular vector, a tall system's residual is what such a change of `a` and `b` can explain.
    """
    is_wide, b = a.shape[-2] < a.shape[-1], b.to(torch.float64, copy=True)
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1], b.shape[-1])
    if not a.numel():
        return [small(b.new_empty(shape), 0, lambda x, info: x.reshape(shape))]
    columns, tiny = _Columns(a.mT if is_wide else a), torch.finfo(a.dtype).tiny
    q, r = torch.linalg.qr(columns.scaled)
    turn, values, back = torch.linalg.svd(r)
    basis, values, scales = q @ turn, values.unsqueeze(-1), columns.norms.mT
    largest, least = values[..., :1, :], values[..., -1:, :]
    exact = basis @ (back @ (b / scales) / values) if is_wide else back.mT @ (basis.mT @ b / values) / scales
    is_asked = columns.is_sound & (4 * _norms(exact)).to(a.dtype).isfinite()
    is_asked &= (4 * _norms(b)).to(a.dtype).isfinite()

    def of_tall(x: Tensor) -> Tensor:
        residual = b - columns.scaled @ (x * scales)
        size = _norms(b).clamp_min(tiny) + largest * _norms(x.abs().clamp_min(tiny) * scales)
        return basis.mT @ residual / (size + _norms(residual) / values)

    def of_wide(x: Tensor) -> Tensor:
        inside, size = basis.mT @ x, _norms(x.abs().clamp_min(tiny)) + _norms(tiny / scales / values)
        residual = (b / scales - columns.scaled.mT @ x) / size
        return torch.cat((residual, _norms(x - basis @ inside) / (size + _norms(inside / values))), -2)

    def backward_error(x: Tensor, info: Tensor, *_: Tensor) -> Tensor:
        errors = (of_wide if is_wide else of_tall)(x.reshape(shape).double())
        return errors.abs().amax(-2, keepdim=True).where(is_asked & (info.unsqueeze(-2) == 0), 0)

    def misjudged(x: Tensor, info: Tensor, *_: Tensor) -> Tensor:
        doubt = columns.allowance + 4 * max(a.shape[-2:]) * torch.finfo(torch.float64).eps  # of `least` too
        limit, found = least_singular_value(a.dtype), info.unsqueeze(-2) != 0
        return (torch.where(found, least > limit + doubt, least < limit / 4) & columns.is_sound).double()

    def lost_nan(x: Tensor, info: Tensor, *_: Tensor) -> Tensor:
        is_due = (columns.has_nan | b.isnan().any(-2, keepdim=True)) & (info.unsqueeze(-2) == 0)
        return (is_due & ~x.reshape(shape).isnan().any(-2, keepdim=True)).double()

    return [
        small(is_asked, columns.allowance, backward_error),
        *(small(is_asked, 0, x) for x in (misjudged, lost_nan)),
    ]


def of_residuals(a: Tensor, b: Tensor) -> Expectation:
    """The root of each is the norm of `b - a @ x`, within the roundings of that product and of the sum."""
    limits, allowance = torch.finfo(a.dtype), allowance_for(max(a.shape[-2:]), a.dtype, a.dtype)
    a, b = a.double(), b.double()

    def error(x: Tensor, info: Tensor, residuals: Tensor) -> Tensor:
        x = x.double() if x.dim() > info.dim() else x.double().unsqueeze(-1)
        exact, size = (_norms(each)[..., 0, :] for each in (b - a @ x, b.abs() + a.abs() @ x.abs()))
        underflow = math.sqrt(a.shape[-2] * limits.tiny) / limits.eps
        return ((residuals.sqrt() - exact) / (size + underflow)).where(size < math.sqrt(limits.max) / 2, 0)

    return small(
        b.new_empty(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-1]), allowance, error
    )
