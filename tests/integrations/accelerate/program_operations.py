"""The operations of random programs. To add one, give it a row in OPERATIONS."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import linalg
from torch.nn.attention import SDPBackend, sdpa_kernel


def _identity(x):
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def _positive(x, options):
    return (x + x.mH).tanh() / x.shape[-1] + 2 * _identity(x)


def _factor(x, options):
    lower = x.tanh().tril() / x.shape[-1] + 2 * _identity(x)
    return lower.mH if options.upper else lower


def _triangle(x, options):
    """The other triangle is not zero, since it must not count."""
    return x.tanh() / x.shape[-1] + 2 * _identity(x)


def _general(x, options):
    """Its pivots are clear, and are not on the diagonal."""
    rows, cols = x.shape[-2:]
    return (x.tanh() / max(rows, cols) + 2 * torch.eye(rows, cols, dtype=x.dtype)).roll(2, -2)


def _dense(x, options):
    return x.tanh() / math.sqrt(max(x.shape[-2:]))


def _full_rank(x, options):
    """No pivot is so near zero that rounding could flip its reflector."""
    return _dense(x, options) / 4 + (2 - 4 * options.flag) * torch.eye(*x.shape[-2:], dtype=x.dtype)


class Operand(NamedTuple):
    sides: str  # a letter for the rows and one for the columns. A letter is one size within a program
    make: Callable = _dense  # a well-conditioned operand, from any matrices
    rank: int | None = None  # without one, it gets any batch that broadcasts

    def __repr__(self):
        return f"{self.make.__name__[1:]} {self.sides}"


class Options(NamedTuple):
    upper: bool
    flag: bool  # for whatever else the operation has
    diagonal: int
    alpha: float
    beta: float


class Operation(NamedTuple):
    operands: tuple[Operand, ...]
    call: Callable  # of the options and the operands


POSITIVE, FACTOR, TRIANGLE = (Operand("nn", make) for make in (_positive, _factor, _triangle))
GENERAL, RECTANGLE = Operand("nn", _general), Operand("nk", _general)
SQUARE, COLUMNS, ROWS = Operand("nn"), Operand("nk"), Operand("kn")
FULL_RANK = Operand("nk", _full_rank)


def of_rank(rank, *sides):
    return tuple(Operand(each, rank=rank) for each in sides)


def scalars(o):
    return {"alpha": o.alpha, "beta": o.beta}


def with_out(operation):
    """Its `out=` form, into empty tensors or into strided ones that fit."""

    def call(o, *operands):
        operands = [x.detach() for x in operands]
        results = operation.call(o, *operands)
        outs = [
            x.new_zeros(*x.shape, 2)[..., 0] if o.diagonal else x.new_empty(0)
            for x in (results if isinstance(results, tuple) else [results])
        ]
        return operation.call(o, *operands, out=tuple(outs) if outs[1:] else outs[0])

    return Operation(operation.operands, call)


def attention(o, *operands):
    """With the backends that float32 has on a GPU. The fused one needs aligned heads."""
    q, k, v = (torch.cat((x, -x, x, x), -1) for x in operands)
    heads, scale = 2 if o.flag else 4, None if o.upper else abs(o.alpha)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k[:, :heads], v[:, :heads], is_causal=o.diagonal <= 0, scale=scale, enable_gqa=o.flag
        )


def lu_solve(o, factors, b, **out):
    n = factors.shape[-1]
    pivots = torch.arange(n, device=b.device).add(3).clamp(max=n).int().expand(factors.shape[:-1])
    b = b if o.flag else b.mT
    return linalg.lu_solve(factors, pivots.contiguous(), b, left=o.flag, adjoint=o.upper, **out)


def solve(o, a, b, **out):
    """Some of the right-hand sides are vectors."""
    b = b.mT if not o.flag else b[..., 0] if o.beta == 0 else b
    return linalg.solve_ex(a, b, left=o.flag, check_errors=o.upper, **out)


def qr(o, a, out=None):
    """R comes first, since Q may be empty."""
    q, r = linalg.qr(a, ("reduced", "complete", "r")[o.diagonal], **({"out": out[::-1]} if out else {}))
    return r, q


def householder_product(o, a, **out):
    tall = a if a.shape[-2] >= a.shape[-1] else a.mT
    return linalg.householder_product(tall, tall[..., 0, o.upper :] / 2, **out)


def lstsq(o, a, b):
    """PyTorch takes no fewer batch dimensions for b than for a."""
    b = b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), -1, -1)
    a = a[(None,) * (b.dim() - a.dim())]
    return tuple(linalg.lstsq(a, b[..., 0] if o.upper and a.shape[:-2] == b.shape[:-2] else b, driver="gels"))


MM, BMM = of_rank(2, "nk", "kn"), of_rank(3, "nk", "kn")
ADDMM, BADDBMM = of_rank(2, "nn", "nk", "kn"), (*of_rank(2, "1n"), *BMM)

# An overridden kernel goes by its name in aten.
OPERATIONS = {
    "mm": Operation(MM, lambda o, a, b, **out: torch.mm(a, a.mT if o.flag else b, **out)),
    "bmm": Operation(BMM, lambda o, a, b, **out: torch.bmm(a, a.mT if o.flag else b, **out)),
    "addmm": Operation(ADDMM, lambda o, *x, **out: torch.addmm(*x, **scalars(o), **out)),
    "baddbmm": Operation(BADDBMM, lambda o, *x, **out: torch.baddbmm(*x, **scalars(o), **out)),
    "addmm_": Operation(ADDMM, lambda o, c, a, b: c.clone().addmm_(a, b, **scalars(o))),
    "baddbmm_": Operation(
        of_rank(3, "nn", "nk", "kn"), lambda o, c, *x: c.clone().baddbmm_(*x, **scalars(o))
    ),
    "linalg_cholesky_ex": Operation(
        (POSITIVE,), lambda o, a, **out: linalg.cholesky_ex(a, upper=o.upper, check_errors=o.flag, **out)
    ),
    "linalg_solve_triangular": Operation(
        (TRIANGLE, COLUMNS),
        lambda o, a, b, **out: linalg.solve_triangular(
            a, b if o.flag else b.mT, upper=o.upper, left=o.flag, unitriangular=o.diagonal > 0, **out
        ),
    ),
    "cholesky_solve": Operation(
        (COLUMNS, FACTOR), lambda o, *x, **out: torch.cholesky_solve(*x, o.upper, **out)
    ),
    "cholesky_inverse": Operation((FACTOR,), lambda o, a, **out: torch.cholesky_inverse(a, o.upper, **out)),
    "cholesky": Operation((POSITIVE,), lambda o, a: torch.cholesky(a, o.upper)),
    "triangular_solve": Operation(
        (COLUMNS, TRIANGLE), lambda o, *x: torch.triangular_solve(*x, o.upper, o.flag, o.diagonal > 0)
    ),
    "linalg_lu_factor_ex": Operation(
        (RECTANGLE,), lambda o, a, **out: linalg.lu_factor_ex(a, check_errors=o.flag, **out)
    ),
    "linalg_lu_solve": Operation((TRIANGLE, COLUMNS), lu_solve),
    "_linalg_solve_ex": Operation((GENERAL, COLUMNS), solve),
    "linalg_inv_ex": Operation((GENERAL,), lambda o, a, **out: linalg.inv_ex(a, check_errors=o.flag, **out)),
    "_linalg_det": Operation((GENERAL,), lambda o, a, **out: linalg.det(a, **out)),
    "_linalg_slogdet": Operation((GENERAL,), lambda o, a, **out: linalg.slogdet(a, **out)),
    "linalg.lu": Operation((RECTANGLE,), lambda o, a, **out: linalg.lu(a, **out)),
    "linalg_qr": Operation((FULL_RANK,), qr),
    "geqrf": Operation((FULL_RANK,), lambda o, a, **out: torch.geqrf(a, **out)),
    "linalg_householder_product": Operation((COLUMNS,), householder_product),
    "linalg_lstsq": Operation((FULL_RANK, SQUARE), lstsq),
    "linalg.cholesky": Operation((POSITIVE,), lambda o, a: linalg.cholesky(a, upper=o.upper)),
    "causal attention": Operation(of_rank(4, "nk", "kk", "kn"), attention),
    "triangle @ dense": Operation((SQUARE, COLUMNS), lambda o, a, b: a.tril(o.diagonal) @ b),
    "dense @ triangle": Operation((ROWS, SQUARE), lambda o, b, a: b @ a.triu(o.diagonal).mT),
    "triangle of a product": Operation((COLUMNS, ROWS), lambda o, a, b: (a @ b).tril(o.diagonal)),
}
_OVERLOADS = {"linalg_cholesky_ex": "L", "linalg_inv_ex": "inverse", "geqrf": "a"}
OUT_FORMS = {
    f"{name}.{_OVERLOADS.get(name, 'out')}": with_out(operation)
    for name, operation in OPERATIONS.items()
    if "out" in operation.call.__code__.co_varnames
}
# PyTorch has begun to drop its deprecated functions.
OPERATIONS = {
    name: x for name, x in OPERATIONS.items() if not name.isidentifier() or hasattr(torch.ops.aten, name)
}
OPERATIONS |= OUT_FORMS
