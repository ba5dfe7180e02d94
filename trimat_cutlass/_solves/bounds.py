"""What `verify` expects of a solve. Its residual stays small where its error does not, so that is checked."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._torch.operation import Expectation
from .base import in_double, mirrored, triangle
from .problem import Form, Kind


def allowance_for(n: int, operands: torch.dtype, result: torch.dtype) -> float:
    """Relative to the size of the terms: for `n` of them in the working type, and the result's rounding."""
    working = torch.finfo(torch.promote_types(operands, torch.float32)).eps
    return (16 + math.sqrt(n)) * working + (torch.finfo(result).eps if result.itemsize == 2 else 0)


def floored_size(x: Tensor) -> Tensor:
    """In float64. Below the smallest normal number, rounding errors no longer shrink."""
    return in_double(x).abs().clamp_min_(torch.finfo(x.dtype).tiny)


def all_finite(x: Tensor) -> Tensor:
    return x.isfinite().all((-2, -1), keepdim=True)


def _factors(form: Form) -> list[Tensor]:
    """Those that multiply x from the left, first to last. They are copies: the call may overwrite a."""
    a = triangle(in_double(form.a), form.upper)
    if form.unit:
        a.diagonal(dim1=-2, dim2=-1).fill_(1)
    if form.kind is Kind.TRIANGLE:
        return [a if form.left else a.mT]
    return [a, a.mH] if form.upper else [a.mH, a]


def small(like: Tensor, allowance: float, observe: Callable[..., Tensor]) -> Expectation:
    zero = torch.zeros_like(like, dtype=torch.float64)
    return Expectation(zero, zero + allowance, observe=observe)


def _from_first(marked: Tensor, form: Form) -> Tensor:
    """The entries of each system that are marked, or that see one which is."""
    if form.kind is not Kind.TRIANGLE:
        return marked.any(-2, keepdim=True).expand_as(marked)
    return marked.flip(-2).cumsum(-2).flip(-2) > 0 if form.upper == form.left else marked.cumsum(-2) > 0


def of_systems(form: Form, dtype: torch.dtype, alpha: complex = 1.0) -> list[Expectation]:
    """Each residual, against the largest term of its system, as far as that is finite. From there on, Inf
    and NaN are the reference's. `form.x` is its result.
    """

    def columns(x: Tensor) -> Tensor:
        x = x.reshape(form.x.shape)
        return x if form.left else x.mT

    factors, exact = _factors(form), columns(form.x)
    n = exact.shape[-2]
    rhs = torch.eye(n, device=exact.device) if form.b is None else alpha * in_double(form.b)
    rhs = rhs if form.left else rhs.mT
    is_beyond = ~exact.to(dtype).isfinite()
    has_no_residual = _from_first(is_beyond, form)
    # An infinite diagonal makes its entry zero, and takes it out of the system.
    is_zero = factors[0].diagonal(dim1=-2, dim2=-1).isinf()[..., None]
    factors = [x.nan_to_num(0, 0, 0).masked_fill(is_zero | is_zero.mT, 0) for x in factors]

    def residual(result: Tensor) -> Tensor:
        x = columns(result).masked_fill(has_no_residual, 0)
        value, size = in_double(x), floored_size(x)
        for factor in factors:
            value, size = factor @ value, factor.abs() @ size
        ratio = (value - rhs) / size.masked_fill(has_no_residual, 0).amax(-2, keepdim=True)
        return torch.where(is_zero, (x != 0).double(), ratio).masked_fill(has_no_residual, 0)

    # An overflow that float64 does not have may turn a later Inf into NaN.
    is_compared = ~exact.isfinite() & ~_from_first(is_beyond & exact.isfinite(), form)
    if form.b is None:
        # A kernel need not multiply by the zeros of an inverse, and only one column has none.
        is_compared &= torch.arange(n, device=exact.device) == (n - 1 if form.upper else 0)
    special = exact.where(is_compared, 0)
    return [
        small(exact, len(factors) * allowance_for(n, form.a.dtype, dtype), residual),
        Expectation(
            special, torch.zeros_like(special.real), observe=lambda x: columns(x).where(is_compared, 0)
        ),
    ]


def of_zeros(like: Tensor, upper: bool) -> Expectation:
    """The other triangle of a triangular result."""
    return small(like, 0, lambda x, *_: triangle(x, not upper, True))


def _of_symmetry(like: Tensor) -> Expectation:
    return small(like, 0, lambda x: (x - x.mH).masked_fill((x == x.mH) | (x.isnan() & x.mT.isnan()), 0))


def of_symmetric_inverse(form: Form, dtype: torch.dtype) -> list[Expectation]:
    """Mirrored columns solve no systems of their own, so this bounds the error: that of `w.mH @ w`, where
    each column of `w`, the factor's inverse, has a small residual.
    """
    lower, exact = _factors(form)[1], form.x
    identity = torch.eye(exact.shape[-1], dtype=exact.dtype, device=exact.device)
    w = torch.linalg.solve_triangular(lower, identity, upper=False).abs()
    half = exact.abs() @ (lower.abs() @ w)
    allowance = allowance_for(exact.shape[-1], form.a.dtype, dtype)
    bound = allowance * (half + half.mT + w.mT @ w + torch.finfo(dtype).tiny)
    excused = ~(all_finite(exact.to(dtype)) & all_finite(lower))
    return [
        Expectation(
            exact.masked_fill(excused, 0),
            bound.masked_fill(excused, 0),
            observe=lambda x: x.masked_fill(excused, 0),
        ),
        _of_symmetry(exact),
    ]


def of_gradient(factor: Tensor, grad: Tensor, exact: Tensor, dtype: torch.dtype) -> list[Expectation]:
    """The residual of `tril(2 * x @ L) = tril(grad)`, under `L.mH` and against its largest term."""
    lower, rhs = in_double(factor).tril(), in_double(grad).tril()
    excused = ~(all_finite(exact.to(dtype)) & all_finite(lower))

    def residual(x: Tensor) -> Tensor:
        size = lower.abs().mT @ (2 * floored_size(x) @ lower.abs() + rhs.abs())
        ratio = mirrored(lower.mH @ (2 * in_double(x) @ lower - rhs)) / size.amax((-2, -1), keepdim=True)
        return ratio.masked_fill(excused & ratio.isnan(), 0)

    allowance = 2 * allowance_for(exact.shape[-1], factor.dtype, dtype)
    return [small(exact, allowance, residual), _of_symmetry(exact)]


def of_factor(
    a: Tensor, upper: bool, dtype: torch.dtype, info_of: Callable[[Tensor], Tensor]
) -> list[Expectation]:
    """`info_of` runs the reference in double precision."""
    n, whole = a.shape[-1], mirrored(in_double(a), upper)
    diagonal = whole.diagonal(dim1=-2, dim2=-1).real

    def residual(factor: Tensor, info: Tensor) -> Tensor:
        lower = in_double(factor.mH if upper else factor)
        # |L| @ |L|.mT is at most this, whatever L is, so a factor that is far too large cannot excuse itself.
        roots = diagonal.sqrt()[..., None] + torch.finfo(dtype).tiny
        error = (lower @ lower.mH - whole) / roots / roots.mT
        # An infinite pivot leaves its own row and column no residual.
        return error.where((info[..., None, None] == 0) & ~(roots.isinf() | roots.mT.isinf()), 0)

    def misplaced(factor: Tensor, info: Tensor) -> Tensor:
        """How far `info` lies from the failures of the matrices that rounding cannot tell from `a`."""
        if not info.any():  # the residual shows whether that is true
            return info.double()
        shift = torch.diag_embed(
            n * allowance_for(n, a.dtype, torch.float64) * diagonal.abs().nan_to_num(0, 0)
        )
        found = info, info_of(whole - shift), info_of(whole + shift)
        own, first, last = (x.double().where(x > 0, n + 1) for x in found)
        return own - own.clamp(first, last)

    def stray(factor: Tensor, info: Tensor) -> Tensor:
        """The other triangle, and the imaginary part of the diagonal."""
        others = triangle(factor, not upper, True)
        if factor.is_complex():
            others += torch.diag_embed(factor.diagonal(dim1=-2, dim2=-1).imag)
        return others.where(info[..., None, None] == 0, 0)

    return [
        small(whole, allowance_for(n, a.dtype, dtype), residual),
        small(whole, 0, stray),
        small(diagonal[..., 0], 0, misplaced),
    ]
