"""`lstsq`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._products.folding import fold_batch, total
from ..._torch.checks import broadcast, check_rank
from ..._torch.docstrings import documented
from ..._torch.entry import apply
from ..._torch.operation import Axes, Call, Expectation, Output, Shape
from ..._torch.registration import register
from ..._torch.several import apply_into
from ..base import Gradients
from ..exact import product
from ..failure import raise_if_failed
from ..triangular import trsm
from . import bounds
from .base import QrOperation
from .factors import qr
from .problem import Kind, least_singular_value


@documented
def lstsq(a: Tensor, b: Tensor, *, out: Tensor | None = None, kernel: str | None = None) -> Tensor:
    """The `x` with the least `norm(a @ x - b)`, or for a wide `a` the least solution. It synchronises.

    Args:
        a: `(..., M, N)` of full rank, float32 or float64.
        b: right-hand sides `(..., M, R)`. A 1-D `b` is a vector.
        out: it is untouched if this raises.
    Returns: `x`, column-major `(..., N, R)` with the broadcast batch, or `(..., N)` for a vector.
    Raises:
        torch.linalg.LinAlgError: a matrix's rank is deficient to working precision. The message gives its
            batch index.
    Example:
        >>> tc.lstsq(torch.ones(4, 1), torch.tensor([1.0, 2.0, 3.0, 4.0]))
        tensor([2.5000])
    """
    if out is not None:
        return apply_into(_LSTSQ, _LSTSQ.call((a, b), (), (), out, None, kernel), ("x",), _raise_for)[0]
    x, info = apply(_LSTSQ, (a, b), (), (), None, None, kernel)
    _raise_for(x, info)
    return x


def _raise_for(x: Tensor, info: Tensor) -> None:
    raise_if_failed(info, "lstsq")


def _has_deficient_rank(a: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """As kernels/rank.py finds it, and where the least singular value is only the factorization's error.

    LAPACK adds long columns up in a row, which leaves thousands of epsilons of a repeated constant column.
    """
    largest, n, limit = r.abs().amax(-2, keepdim=True).double(), r.shape[-1], least_singular_value(r.dtype)
    norms = (r / largest).norm(dim=-2, keepdim=True)
    scaled, start = r / largest / norms, torch.arange(2, n + 2, dtype=torch.float64, device=r.device)
    y = torch.linalg.solve_triangular(scaled.mT, start.sqrt().frac()[:, None] - 0.3, upper=False)
    z = torch.linalg.solve_triangular(scaled, y, upper=True)
    error = q.double() @ y - (a / largest) @ (z / norms.mT)
    of_y, of_z, of_error = (x.norm(dim=(-2, -1)) for x in (y, z, error))
    has_pivots = scaled.diagonal(dim1=-2, dim2=-1).abs().amin(-1) > limit
    return ~((has_pivots & (of_y > limit * of_z) & (of_y > 2 * of_error)) | r.isnan().any((-2, -1)))


class _PseudoInverse:
    """That of a matrix of full rank, by its QR factorization, or a wide one's by its transpose's."""

    def __init__(self, a: Tensor) -> None:
        self.is_tall, self.is_wide = a.shape[-2] > a.shape[-1], a.shape[-2] < a.shape[-1]
        self.q, self.r = qr(a.mT if self.is_wide else a)

    def times(self, x: Tensor, transposed: bool = False) -> Tensor:
        if transposed == self.is_wide:
            return trsm(self.r, product(self.q.mT, x), upper=True)
        return product(self.q, trsm(self.r.mT, x))

    def outside(self, x: Tensor) -> Tensor:
        """The part at right angles to the columns of a tall matrix, or to the rows of a wide one."""
        return x - product(self.q, product(self.q.mT, x))


class _Lstsq(QrOperation):
    """`info` has an entry for each system, so that a batch which shares `a` can become more columns."""

    name = "lstsq"
    schema = "Tensor a, Tensor b, str? kernel"
    kind = Kind.LSTSQ
    slots: tuple[str, ...] = ("a", "b", "x", "info")
    results = 2
    core_ranks: tuple[int, ...] = (2, 2, 2, 1)

    def shape(self, call: Call) -> Shape:
        a, b = call.tensors
        check_rank("a", a, 2)
        check_rank("b", b, 1)
        if b.shape[-2 if b.dim() > 1 else 0] != a.shape[-2]:
            raise ValueError(
                f"b has shape {tuple(b.shape)}; expected {a.shape[-2]} rows, for a of shape {tuple(a.shape)}"
            )
        return (*broadcast("a", a.shape[:-2], "b", b.shape[:-2]), a.shape[-1], *b.shape[1:][-1:])

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        if call.tensors[1].dim() == 1:
            return Output(shape, call.dtype), Output((*shape[:-1], 1), torch.int32)
        return Output(shape, call.dtype, column_major=True), Output((*shape[:-2], shape[-1]), torch.int32)

    def as_matrices(self, call: Call) -> Call:
        a, b = call.tensors
        return call if b.dim() > 1 else call._replace(tensors=(a, b.unsqueeze(-1)))

    def matrices(self, call: Call, *results: Tensor) -> tuple[Tensor, ...]:
        (a, b), (x, *rows) = call.tensors, results
        b, x = (b, x) if b.dim() > 1 else (b.unsqueeze(-1), x.unsqueeze(-1))
        return a, b, x, *(row.unsqueeze(-2) for row in rows)

    def takes_out(self, call: Call) -> bool:
        return call.out.stride(-1) == 1 if call.tensors[1].dim() == 1 else super().takes_out(call)

    def axes(self, call: Call) -> Sequence[Axes]:
        if call.tensors[1].dim() == 1:
            return (None, None), (None,), (None,), (None,)
        return (None, None), (None, "n"), (None, "n"), ("n",)

    def compute(self, call: Call, *results: Tensor) -> None:
        a, b, x, info, *_ = self.matrices(call, *results)
        if not a.numel():
            x.zero_(), info.zero_()
            return
        is_wide = a.shape[-2] < a.shape[-1]
        q, r = torch.linalg.qr(tall := a.mT if is_wide else a)
        solve = torch.linalg.solve_triangular
        # In float64, which neither TF32 nor its kind on the CPU can reach.
        if is_wide:
            x.copy_(q.double() @ solve(r.mT, b, upper=False).double())
        else:
            x.copy_(solve(r, (q.mT.double() @ b.double()).to(b.dtype), upper=True))
        info.copy_(_has_deficient_rank(tall, q, r)[..., None, None])

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return bounds.of_least_squares(*self.as_matrices(call).tensors)

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        is_vector = call.tensors[1].dim() == 1
        a, b, x, _ = self.matrices(call, *result)
        of_x, inverse = grad[0].reshape(x.shape), _PseudoInverse(a)
        of_a, of_b = None, inverse.times(of_x, transposed=True)
        if needed[0]:
            left, right = [-of_b], [x]
            if inverse.is_tall:
                left.append(inverse.outside(b))
                right.append(inverse.times(of_b))
            elif inverse.is_wide:
                left.append(inverse.times(x, transposed=True))
                right.append(inverse.outside(of_x))
            of_a = product(*fold_batch(a, torch.cat(left, -1), torch.cat(right, -1).mT)).reshape(a.shape)
        return of_a, (of_b.squeeze(-1) if is_vector else of_b) if needed[1] else None

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> tuple[Tensor, None]:
        (a, b), (of_a, of_b) = self.as_matrices(call).tensors, tangents
        inverse = _PseudoInverse(a)
        rhs: list[Tensor | bool] = [of_b is not None and of_b.reshape(b.shape)]
        free: Tensor | bool = False
        if of_a is not None:
            x = inverse.times(b)
            rhs.append(product(of_a, x, alpha=-1.0))
            if inverse.is_tall:
                rhs.append(inverse.times(product(of_a.mT, inverse.outside(b)), transposed=True))
            elif inverse.is_wide:
                free = inverse.outside(product(of_a.mT, inverse.times(x, transposed=True)))
        return total(inverse.times(total(*rhs)), free).reshape(self.shape(call)), None


class _LstsqWithResiduals(_Lstsq):
    """With the squared residuals of PyTorch's function. Only `accelerate` runs it, below autograd."""

    slots = (*_Lstsq.slots, "residuals")
    results = 3
    core_ranks = (*_Lstsq.core_ranks, 1)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        x, info = super().outputs(call, shape)
        return x, info, Output(info.shape, call.dtype)

    def compute(self, call: Call, *results: Tensor) -> None:
        super().compute(call, *results)
        a, b, x, _, residuals = self.matrices(call, *results)
        residuals.copy_((b - a.double() @ x.double()).square().sum(-2, keepdim=True))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        return [*super().expected(call, reference), bounds.of_residuals(*self.as_matrices(call).tensors)]


_LSTSQ, _LSTSQ_WITH_RESIDUALS = register(_Lstsq()), _LstsqWithResiduals()
