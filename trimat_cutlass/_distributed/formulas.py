"""Each operation and its gradients, as schedules on sharded matrices.

A result is made in its own memory, with its lines dealt out, and they are sent home in place at the end.
"""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._products.folding import conjugate
from .._torch.operation import Call
from .exchange import mirror, move
from .layout import LOWER, WHOLE, Triangle, block_size, cuts
from .matrix import COLUMNS, ROWS, Axis, Sharded
from .products import is_thin, multiply
from .solves import factor, factor_gradient, invert_from_factor, substitute
from .steps import Steps

Gradients = Sequence[Sharded | None]


def working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _like(x: Sharded, batch: Sequence[int] | None = None) -> Sharded:
    """Room for a gradient, which is split even if `x` is not."""
    return x.new(x.batch if batch is None else batch, x.shape, x.dim or ROWS, working(x.local.dtype))


def _turned(turn: bool, *matrices: Sharded) -> list[Sharded]:
    return [x.mT if turn else x for x in matrices]


def _for_systems(x: Sharded, a: Sharded) -> Sharded:
    """The layout in which to work on right-hand sides. Columns are independent, and so already balanced."""
    return x.dealt() if x.dim == ROWS and not is_thin(x.shape[1], a) else x


def _for_triangle(x: Sharded, terms: int) -> Sharded:
    """The layout in which to add up a triangle."""
    return x if is_thin(terms, x) else x.dealt()


def _home(work: Sharded, result: Sharded, part: Triangle | None = None) -> None:
    """Outside `part`, the result gets zeros."""
    if work is not result:
        move(work, result, part)
    if part:
        result.clear(part.rest)


def _by_rows(result: Sharded) -> Sharded:
    """For a Hermitian result that is split by columns, this is its conjugate."""
    return result.mT if result.dim == COLUMNS else result


def _product(
    steps: Steps, a: Sharded, b: Sharded, result: Sharded, alpha: Any, of_a: Triangle | None
) -> None:
    work = _for_systems(result, a) if of_a else result
    work.local.zero_()
    multiply(steps, a, b, work, alpha, of_a)
    _home(work, result)


def _triangle_product(
    steps: Steps, a: Sharded, b: Sharded, result: Sharded, alpha: Any, part: Triangle
) -> None:
    work = _for_triangle(result, a.shape[1])
    work.local.zero_()
    multiply(steps, a, b, work, alpha, of_c=part)
    _home(work, result, part)


def _solved(
    steps: Steps, b: Sharded, result: Sharded, alpha: Any, *systems: tuple[Sharded, Triangle]
) -> None:
    work = _for_systems(result, systems[0][0])
    move(b, work)
    if alpha != 1:
        work.local.mul_(alpha)
    for a, part in systems:
        substitute(steps, a, work, part)
    _home(work, result)


def _free_part(part: Triangle) -> Triangle:
    """The entries that a result depends on."""
    return Triangle(part.upper, 1 if part.upper else -1) if part.unit else part


def _symmetrized(grad: Sharded, dim: int, conjugates: bool) -> Sharded:
    both = grad.new(grad.batch, grad.shape, dim, working(grad.local.dtype))
    move(grad, both)
    move(grad.mH if conjugates else grad.mT, both, add=True)
    return both


class Formula(abc.ABC):
    """The tensors of its calls are `Sharded`. Results and gradients are in the working dtype."""

    solves = True
    takes_vectors = False  # as its second tensor
    # Indices of its tensors:
    matrix = 0  # the triangle, or what is squared
    addend: int | None = None  # one that broadcasts to the result
    laid_out_like: tuple[int, ...] = (0,)  # the result is sharded like the first of these that is cut

    @abc.abstractmethod
    def forward(self, steps: Steps, call: Call, result: Sharded) -> Tensor | None:
        """Fills the result, and gives `info` if it has one."""

    @abc.abstractmethod
    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        """A gradient may have more of a batch than its tensor. All batches have the same rank."""


class _Cholesky(Formula):
    def forward(self, steps: Steps, call: Call, result: Sharded) -> Tensor:
        a, lower = _turned(call.flags.upper, call.tensors[0], result)
        work = (lower if lower.dim == ROWS else lower.new(a.batch, a.shape, ROWS, lower.local.dtype)).dealt()
        move(a, work, LOWER)
        work.make_diagonal_real()
        info = factor(steps, work)
        _home(work, lower, LOWER)
        return info

    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        of_a = _like(result)
        lower, grad, turned = _turned(call.flags.upper, result, grad, of_a)
        rows = _by_rows(turned)
        work = rows.dealt()
        move(grad, work, LOWER)
        factor_gradient(steps, lower, work)
        _home(work, rows)
        if rows is not turned:
            of_a.local.conj_physical_()
        return (of_a,)


class _Trsm(Formula):
    takes_vectors = True
    laid_out_like = (1,)

    def _as_left(self, call: Call, *others: Sharded) -> tuple[Any, ...]:
        flags = call.flags
        part = Triangle(flags.upper, getattr(flags, "diagonal", 0), flags.unitriangular)
        return part if flags.left else part.mT, *_turned(not flags.left, *others)

    def forward(self, steps: Steps, call: Call, result: Sharded) -> None:
        part, a, b, x = self._as_left(call, *call.tensors, result)
        _solved(steps, b, x, call.scalars.alpha, (a, part))

    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        of_a, of_b = _like(call.tensors[0]) if needed[0] else None, _like(result)
        part, a, x, grad, solved = self._as_left(call, call.tensors[0], result, grad, of_b)
        _solved(steps, grad, solved, 1.0, (a.mH, part.mT))
        if of_a:
            _triangle_product(steps, solved, x.mH, self._as_left(call, of_a)[1], -1.0, _free_part(part))
        if needed[1] and call.scalars.alpha != 1:
            of_b.local.mul_(conjugate(call.scalars.alpha))
        return of_a, of_b


class _Trmm(_Trsm):
    solves = False

    def forward(self, steps: Steps, call: Call, result: Sharded) -> None:
        part, a, b, x = self._as_left(call, *call.tensors, result)
        _product(steps, a, b, x, call.scalars.alpha, part)

    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        (a, b), alpha = call.tensors, conjugate(call.scalars.alpha)
        of_a, of_b = _like(a) if needed[0] else None, _like(b, grad.batch) if needed[1] else None
        part, a, b, grad = self._as_left(call, a, b, grad)
        if of_a:
            _triangle_product(steps, grad, b.mH, self._as_left(call, of_a)[1], alpha, _free_part(part))
        if of_b:
            _product(steps, a.mH, grad, self._as_left(call, of_b)[1], alpha, part.mT)
        return of_a, of_b


def _lower_factor(call: Call, x: Sharded) -> Sharded:
    return x.mH if call.flags.upper else x


class _CholeskySolve(Formula):
    matrix = 1

    def forward(self, steps: Steps, call: Call, result: Sharded) -> None:
        lower = _lower_factor(call, call.tensors[1])
        _solved(steps, call.tensors[0], result, 1.0, (lower, LOWER), (lower.mH, LOWER.mT))

    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        given, of_b = call.tensors[1], _like(result)
        lower = _lower_factor(call, given)
        if not needed[1]:
            self.forward(steps, call._replace(tensors=(grad, given)), of_b)
            return of_b, None
        of_factor, (n, width), dtype = _like(given), result.shape, of_b.local.dtype
        part = LOWER.mT if call.flags.upper else LOWER
        total = _for_triangle(of_factor, width)
        total.local.zero_()

        def subtract(x: Sharded, y: Sharded) -> None:
            x, y = (y, x) if call.flags.upper else (x, y)
            multiply(steps, x, y.mH, total, -1.0, of_c=part)

        def room(cols: range) -> Sharded:
            x = _for_systems(result.new(result.batch, (n, len(cols)), ROWS, dtype), lower)
            return replace(x, cols=Axis(cols, WHOLE))

        # -tril(x @ (inv(L) @ grad).mH + of_b @ (L.mH @ x).mH), by columns whose shard is as small as a panel
        for cols in cuts(range(width), result.ranks.size * block_size(max(n, width), result.ranks.size)):
            x, solved, image = result[range(n), cols], room(cols), room(cols)
            move(grad[range(n), cols], solved)
            substitute(steps, lower, solved, LOWER)
            subtract(x, solved)
            substitute(steps, lower.mH, solved, LOWER.mT)
            image.local.zero_()
            multiply(steps, lower.mH, x, image, 1.0, LOWER.mT)
            subtract(solved, image)
            move(solved, of_b[range(n), cols])
        _home(total, of_factor, part)
        return of_b, of_factor


class _CholeskyInverse(Formula):
    def forward(self, steps: Steps, call: Call, result: Sharded) -> None:
        lower, rows = _lower_factor(call, call.tensors[0]), _by_rows(result)
        work = rows.dealt()
        if lower.dim == COLUMNS:
            given, lower = lower, lower.new(lower.batch, lower.shape, ROWS, lower.local.dtype).dealt()
            move(given, lower, LOWER)
        invert_from_factor(steps, lower if rows is result else lower.conj(), work)
        move(work, rows, LOWER)
        mirror(rows, conjugates=True)

    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        given, of_factor = call.tensors[0], _like(call.tensors[0])
        # The inverse times the factor is the inverse of its adjoint.
        solved = _symmetrized(grad, COLUMNS, conjugates=True)
        substitute(steps, _lower_factor(call, given), solved, LOWER)
        if call.flags.upper:
            _triangle_product(steps, solved, result, of_factor, -1.0, LOWER.mT)
        else:
            _triangle_product(steps, result, solved.mH, of_factor, -1.0, LOWER)
        return (of_factor,)


class _Syrk(Formula):
    solves = False
    addend = 1
    laid_out_like = (1, 0)

    def __init__(self, conjugates: bool) -> None:
        self.conjugates = conjugates

    def forward(self, steps: Steps, call: Call, result: Sharded) -> None:
        (a, c), (alpha, beta) = call.tensors, call.scalars
        work = _for_triangle(result, a.shape[1])
        if c is None or beta == 0:
            work.local.zero_()
        else:
            move(c, work, LOWER)
            if self.conjugates:
                work.make_diagonal_real()
            if beta != 1:
                work.local.mul_(beta)
        multiply(steps, a, a.mH if self.conjugates else a.mT, work, alpha, of_c=LOWER)
        if work is not result:
            move(work, result, LOWER)
        mirror(result, self.conjugates)

    def backward(
        self, steps: Steps, call: Call, result: Any, grad: Sharded, needed: Sequence[bool]
    ) -> Gradients:
        (a, _), (alpha, beta) = call.tensors, map(conjugate, call.scalars)
        both, of_a = _symmetrized(grad, grad.dim, self.conjugates), None
        if needed[0]:
            of_a = _like(a, grad.batch)
            _product(steps, both, a if self.conjugates else a.conj(), of_a, alpha, None)
        if not needed[1]:
            return of_a, None
        both.clear(LOWER.rest)
        for diagonal in both.diagonals():
            diagonal.mul_(0.5)
        return of_a, both.holding(both.local.mul_(beta) if beta else both.local.zero_())


FORMULAS: dict[str, Formula] = {
    "cholesky_ex": _Cholesky(),
    "trsm": _Trsm(),
    "cholesky_solve": _CholeskySolve(),
    "cholesky_inverse": _CholeskyInverse(),
    "trmm": _Trmm(),
    "syrk": _Syrk(conjugates=False),
    "herk": _Syrk(conjugates=True),
}
