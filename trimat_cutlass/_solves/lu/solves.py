"""`lu_solve`, `solve` and `solve_ex`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._products.folding import total
from ..._torch.call_cache import run
from ..._torch.checks import broadcast, check_rank
from ..._torch.docstrings import documented
from ..._torch.entry import apply, is_distributed
from ..._torch.operation import Axes, Call, Expectation, Output, Shape
from ..._torch.registration import OPERATIONS, register
from ..._torch.several import apply_into
from ..base import Gradients, check_square, in_double
from ..exact import WHOLE, product, product_like
from ..failure import raise_if_failed
from . import bounds
from .base import LUOperation, factor_outputs
from .derivatives import gradient_of_factors, is_differentiated, moved_product
from .factors import _LU_FACTOR, exact_factors, lu_factor_ex
from .pivots import are_valid
from .problem import Form, Kind


class _Solution(NamedTuple):
    result: Tensor
    info: Tensor


@documented
def lu_solve(
    LU: Tensor,
    pivots: Tensor,
    b: Tensor,
    *,
    left: bool = True,
    adjoint: bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Solves `a @ x = b`, given `LU, pivots = lu_factor(a)`. With `adjoint=True`, `a.mH` takes `a`'s place.

    Args:
        LU, pivots: `(..., N, N)`, real or complex, and int32 `(..., N)`. A zero on the diagonal gives Inf or
            NaN, and a pivot outside 1 to `N` gives NaN.
        b: right-hand sides `(..., N, R)`, or `(..., R, N)` with `left=False`, which solves `x @ a = b`.
    Returns: `x`, shaped like `b` with the broadcast batch.
    Example:
        >>> LU, pivots = tc.lu_factor(torch.tensor([[0.0, 2.0], [1.0, 0.0]]))
        >>> tc.lu_solve(LU, pivots, torch.tensor([[4.0], [3.0]])).tolist()
        [[3.0], [2.0]]
    """
    return apply(_LU_SOLVE, (LU, pivots, b), (left, adjoint), (), out, None, kernel)


@documented
def solve_ex(
    a: Tensor,
    b: Tensor,
    *,
    left: bool = True,
    out: tuple[Tensor, Tensor] | None = None,
    kernel: str | None = None,
) -> _Solution:
    """`solve` without the synchronisation: it reports a singular matrix, and does not raise.

    Args:
        a, b: `(..., N, N)`, and right-hand sides as in `solve`, also with `left=False`.
        out: a pair `(result, info)` to fill.
    Returns: `(result, info)`. `info` is that of `lu_factor_ex(a)`. Where it is not 0, there is no solution.
    Example:
        >>> tc.solve_ex(torch.ones(2, 2), torch.ones(2)).info
        tensor(2, dtype=torch.int32)
    """
    tensors = a, _unmistakable(a, b)
    if out is None:
        results = apply(_SOLVE, tensors, (left,), (), None, None, kernel)
    else:
        results = apply_into(_SOLVE, _SOLVE.call(tensors, (left,), (), out, None, kernel), _Solution._fields)
    return _Solution(results[0], results[1])


@documented
def solve(
    a: Tensor, b: Tensor, *, left: bool = True, out: Tensor | None = None, kernel: str | None = None
) -> Tensor:
    """Solves `a @ x = b` by LU with partial pivoting, or `x @ a = b` with `left=False`. It synchronises.

    Args:
        a: `(..., N, N)`, float32, float64, complex64 or complex128.
        b: right-hand sides `(..., N, R)`, or `(..., R, N)` with `left=False`. As in PyTorch, it holds vectors
            if its shape is `(N,)` or `a.shape[:-1]`, and then `left` must be true.
        out: it may overlap an input, and is untouched if this raises.
    Returns: `x`, shaped like `b` with the broadcast batch.
    Raises:
        torch.linalg.LinAlgError: a pivot is zero. The message gives the matrix's batch index.
    Example:
        >>> tc.solve(torch.tensor([[0.0, 2.0], [1.0, 0.0]]), torch.tensor([4.0, 3.0]))
        tensor([3., 2.])
    """
    tensors = a, _unmistakable(a, b)
    if out is not None:
        return apply_into(_SOLVE, _SOLVE.call(tensors, (left,), (), out, None, kernel), ["x"], _raise_for)[0]
    results = apply(_SOLVE, tensors, (left,), (), None, None, kernel)
    _raise_for(*results)
    return results[0]


def _raise_for(x: Tensor, info: Tensor, *factors: Tensor) -> None:
    raise_if_failed(info, "solve")


def is_vector(a: Tensor, b: Tensor) -> bool:
    return b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])


def _unmistakable(a: Tensor, b: Tensor) -> Tensor:
    """The shards of a matrix `b` could have the shape of vectors."""
    is_at_risk = is_distributed(b) and is_distributed(a) and b.dim() == a.dim() - 1 > 1
    return b[None] if is_at_risk and not is_vector(a, b) else b


def _solution_shape(name: str, a: Tensor, batch: Sequence[int], b: Tensor, left: bool) -> Shape:
    check_rank("b", b, 2)
    if b.shape[-2 if left else -1] != a.shape[-1]:
        raise ValueError(
            f"b has shape {tuple(b.shape)}; expected {a.shape[-1]} {'rows' if left else 'columns'}, "
            f"to match {name} of shape {tuple(a.shape)}"
        )
    return (*broadcast(name, batch, "b", b.shape[:-2]), *b.shape[-2:])


def _columns(x: Tensor, left: bool) -> Tensor:
    """With a column for each system, and back again."""
    return x if left else x.mH


def _free_axes(left: bool) -> Axes:
    return (None, "n") if left else ("n", None)


class _LuSolve(LUOperation):
    name = "lu_solve"
    schema = "Tensor LU, Tensor pivots, Tensor b, bool left, bool adjoint, str? kernel"
    slots = ("lu", "pivots", "b", "x")
    core_ranks = (2, 1, 2, 2)

    def shape(self, call: Call) -> Shape:
        lu, pivots, b = call.tensors
        if pivots.dtype != torch.int32:
            raise TypeError(f"pivots has dtype {pivots.dtype}; expected torch.int32, as from lu_factor")
        if b.dtype != lu.dtype:
            raise TypeError(f"b has dtype {b.dtype}; expected {lu.dtype}, like LU")
        check_square("LU", lu)
        if pivots.dim() < 1 or pivots.shape[-1] != lu.shape[-1]:
            raise ValueError(
                f"pivots has shape {tuple(pivots.shape)}; expected {tuple(lu.shape[:-1])}, "
                "one for each row of LU"
            )
        batch = broadcast("LU", lu.shape[:-2], "pivots", pivots.shape[:-1])
        return _solution_shape("LU", lu, batch, b, call.flags.left)

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        return [Output(shape, call.dtype, column_major=call.flags.left)]

    def axes(self, call: Call) -> Sequence[Axes]:
        return (None, None), (None,), _free_axes(call.flags.left), _free_axes(call.flags.left)

    def form(self, call: Call, *results: Tensor) -> Form:
        return Form(Kind.SOLUTION, self.by_slot(*call.tensors, *results), *call.flags)

    def compute(self, call: Call, *results: Tensor) -> None:
        (lu, pivots, b), (x,), (left, adjoint) = call.tensors, results, call.flags
        batch, n = torch.broadcast_shapes(lu.shape[:-2], pivots.shape[:-1]), lu.shape[-1]
        factors = lu.expand(*batch, n, n), pivots.clamp(1, n).expand(*batch, n)
        found = torch.linalg.lu_solve(*factors, b.expand_as(x), left=left, adjoint=adjoint)
        x.copy_(found.where(are_valid(pivots, n), torch.nan))

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        (lu, pivots, b), (left, adjoint) = (x.clone() for x in call.tensors), call.flags
        matrix, size = (_columns(f(lu, pivots), left != adjoint) for f in (bounds.multiplied, bounds.terms))

        def exact() -> Tensor:
            return _columns(reference(call._replace(tensors=(in_double(lu), pivots, in_double(b)))), left)

        def residual(x: Tensor) -> Tensor:
            given, solved, is_singular = (
                _columns(b, left),
                _columns(x, left),
                bounds.has_zero_pivot(lu, pivots),
            )
            return bounds.system_residual(matrix, size, given, solved, is_singular, exact)

        like = _columns(b.expand(self.shape(call)), left)
        return [bounds.of_systems(like, lu.shape[-1], lu.dtype, residual)]

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return True, True, False

    def gradients(self, call: Call, result: Tensor, grad: Tensor, needed: Sequence[bool]) -> Gradients:
        (lu, pivots, _), (left, adjoint), of_factors = call.tensors, call.flags, None
        solved = lu_solve(lu, pivots, grad, left=left, adjoint=not adjoint)
        if needed[0]:
            pair = _columns(solved, left), _columns(result, left)
            of_factors = gradient_of_factors(lu, pivots, *(pair if left != adjoint else pair[::-1]))
        return of_factors, None, solved if needed[2] else None

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> Tensor:
        (lu, pivots, b), (left, adjoint), (of_factors, _, db) = call.tensors, call.flags, tangents
        moved: Tensor | bool = False
        if of_factors is not None:
            x = _columns(lu_solve(lu, pivots, b, left=left, adjoint=adjoint), left)
            moved = -_columns(moved_product(lu, pivots, of_factors, x, left == adjoint), left)
        return lu_solve(lu, pivots, total(moved, db is not None and db), left=left, adjoint=adjoint)


class _Solve(LUOperation):
    """The gradient uses its factors again."""

    name = "solve_ex"
    schema = "Tensor a, Tensor b, bool left, str? kernel"
    slots = ("a", "b", "x", "info", "lu", "pivots")
    results = 4
    constant_results = (2,)
    operands = 2
    core_ranks = (2, 2, 2, 0, 2, 1)

    def shape(self, call: Call) -> Shape:
        a, b = call.tensors
        check_square("a", a)
        check_rank("b", b, 1)
        if not is_vector(a, b):
            return _solution_shape("a", a, a.shape[:-2], b, call.flags.left)
        if not call.flags.left:
            raise ValueError(
                f"b has shape {tuple(b.shape)}, which stands for vectors; expected matrices with left=False, "
                "such as b.unsqueeze(-2)"
            )
        if b.shape[-1] != a.shape[-1]:
            raise ValueError(
                f"b has {b.shape[-1]} entries; expected {a.shape[-1]}, for a of shape {tuple(a.shape)}"
            )
        return tuple(a.shape[:-1])

    def outputs(self, call: Call, shape: Shape) -> Sequence[Output]:
        a, b = call.tensors
        lu, pivots, info = factor_outputs(a.shape, call.dtype)
        return Output(shape, call.dtype, call.flags.left and not is_vector(a, b)), info, lu, pivots

    def as_matrices(self, call: Call) -> Call:
        a, b = call.tensors
        if not is_vector(a, b):
            return call
        return call._replace(tensors=(a, b[..., None]), out=None if call.out is None else call.out[..., None])

    def axes(self, call: Call) -> Sequence[Axes]:
        free = (None,) if is_vector(*call.tensors) else _free_axes(call.flags.left)
        return (None, None), free, free, (), (None, None), (None,)

    def form(self, call: Call, *results: Tensor) -> Form:
        tensors, _, _, x, *_ = self.as_matrices(call._replace(out=results[0]))
        return Form(Kind.SOLUTION, self.by_slot(*tensors, x, *results[1:]), call.flags.left)

    def compute(self, call: Call, *results: Tensor) -> None:
        """With no right-hand side this runs for a GPU too, whose own kernel then factors."""
        (a, b), flags, _, x, *_ = self.as_matrices(call._replace(out=results[0]))
        lu, pivots, info = run(_LU_FACTOR, _LU_FACTOR.call((a,), (), (), kernel=call.kernel))
        if x.numel():
            x.copy_(torch.linalg.lu_solve(lu, pivots, b.expand_as(x), left=flags.left))
        for result, found in zip(results[1:], (info, lu, pivots), strict=True):
            result.copy_(found)

    def expected(self, call: Call, reference: Callable[[Call], Any]) -> list[Expectation]:
        left, dtype, matrices = call.flags.left, call.dtype, self.as_matrices(call._replace(out=None))
        a, b = (in_double(x.clone()) for x in matrices.tensors)
        shape = _solution_shape("a", a, a.shape[:-2], b, left)

        def exact() -> Tensor:
            wide = call._replace(tensors=(a, b.reshape(call.tensors[1].shape)))
            return _columns(reference(wide)[0].reshape(shape), left)

        def residual(x: Tensor, info: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
            operands = (_columns(each, left) for each in (a, bounds.terms(lu, pivots), b, x.reshape(shape)))
            matrix, size, given, solved = operands
            return bounds.system_residual(matrix, size, given, solved, info[..., None, None] > 0, exact)

        return [
            bounds.of_systems(_columns(b.expand(shape), left), a.shape[-1], dtype, residual),
            *bounds.observing(bounds.of_factors(call.tensors[0], exact_factors), 2, 3, 1),
        ]

    def saves(self, needed: Sequence[bool]) -> Sequence[bool]:
        return True, False

    def gradients(self, call: Call, result: Any, grad: Any, needed: Sequence[bool]) -> Gradients:
        a, left, (x, _, lu, pivots), grad = call.tensors[0], call.flags.left, result, grad[0]
        if has_vectors := x.dim() < a.dim():
            x, grad = x[..., None], grad[..., None]
        if is_differentiated():
            solved = solve_ex(a.mH, grad, left=left).result
        else:
            solved = lu_solve(lu, pivots, grad, left=left, adjoint=True)
        u, v = (solved, x.mH) if left else (x.mH, solved)
        of_a = product_like(a, u, v, WHOLE, -1.0) if needed[0] else None
        return of_a, None if not needed[1] else solved[..., 0] if has_vectors else solved

    def tangent(self, call: Call, tangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        (a, b), left, (da, db) = self.as_matrices(call).tensors, call.flags.left, tangents
        lu, pivots, _ = lu_factor_ex(a)
        moved: Tensor | bool = False
        if da is not None:
            x = lu_solve(lu, pivots, b, left=left)
            moved = product(da, x, alpha=-1.0) if left else product(x, da, alpha=-1.0)
        found = lu_solve(lu, pivots, total(moved, db is not None and db.reshape(b.shape)), left=left)
        return found.reshape(self.shape(call)), None, None, None


_LU_SOLVE = register(_LuSolve())
_SOLVE = OPERATIONS["solve"] = register(_Solve())
