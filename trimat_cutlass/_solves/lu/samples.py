"""Sample calls of the LU family, with their exact results and their peers in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._products.samples import OF_TRMM, batch_of
from ..._torch.sample import Contender, Flag, Maker, Recipe, Reference, Sample, Slices
from ..base import in_double
from ..samples import (
    LARGEST,
    MATRICES,
    SYSTEMS,
    SolveSample,
    and_backward,
    dominant_square,
    exact_reference,
    spread_over,
)
from .bounds import multiplied
from .determinant import slogdet
from .factors import lu_factor_ex
from .inverse import inv
from .problem import DTYPES
from .solves import lu_solve, solve

_FLAGS = {**OF_TRMM, "adjoint": Flag("adjoint", "adjoint=True")}


class _LUSample(SolveSample):
    """It takes no `out`, and its results are observed as those of PyTorch are."""

    def options(self, kernel: str | None) -> dict[str, Any]:
        return {**self.keywords, "kernel": kernel}

    def contender(self, kernel: str | None) -> Contender:
        return super().contender(kernel)._replace(observe=self.eager.observe)


def _shuffled(make: Maker, count: int, n: int) -> Tensor:
    """Well conditioned, so that solutions can be compared. Nearly every step exchanges two distant rows."""
    a = dominant_square(make, count, n)
    if not a.is_meta:
        order = make("b", *batch_of(count), n, 1).real.argsort(dim=-2)
        a.copy_(a.gather(-2, order.expand_as(a)))
    return a


def _sample(
    make: Maker,
    function: Callable[..., Any],
    args: tuple[Tensor, ...],
    keywords: dict[str, Any],
    counts: tuple[int, int],
) -> SolveSample:
    """Its result is shaped like its last argument."""
    plain = partial(getattr(torch.linalg, function.__name__), **keywords)

    def wide(*given: Tensor) -> Tensor:
        return plain(*(x if x.dtype is torch.int32 else y for x, y in zip(args, given, strict=True)))

    exact = exact_reference(wide, args, tuple(args[-1].shape))
    eager, kind = (
        Contender(partial(plain, *args), (exact,)),
        SolveSample if function is lu_solve else _LUSample,
    )
    return kind(make, function, args, keywords, (exact,), counts, eager, plain=plain)


def _factoring_terms(count: int, n: int) -> int:
    return count * (n**3 // 3 + 1)


def _lu_factor(make: Maker, count: int, n: int) -> Sample:
    """Rounding may change the pivots of a random matrix, so its factors are checked by their product."""
    a, plain = make("a", *batch_of(count), n, n), torch.linalg.lu_factor_ex

    def slices() -> Slices:
        spread = a.real.new_full((), 1 + n / 16)  # The entries of U grow as the root of n.
        yield slice(None), in_double(a), spread

    exact = Reference(tuple(a.shape), slices)
    eager = Contender(partial(plain, a), (exact,), lambda lu, pivots, info: (multiplied(lu, pivots),))
    counts = _factoring_terms(count, n), 2 * a.numel()
    return _LUSample(make, lu_factor_ex, (a,), {}, (exact,), counts, eager, plain=plain)


def _systems(make: Maker, count: int, m: int, n: int) -> tuple[Tensor, Tensor]:
    a = _shuffled(make, 1 if make.has("shared") else count, m)
    return a, make("b", *batch_of(count), *((n, m) if make.has("right") else (m, n)))


def _solve(make: Maker, count: int, m: int, n: int) -> SolveSample:
    a, b = _systems(make, count, m, n)
    counts = _factoring_terms(a.numel() // m**2, m) + b.numel() * m, a.numel() + 2 * b.numel()
    return _sample(make, solve, (a, b), {"left": not make.has("right")}, counts)


def _lu_solve(make: Maker, count: int, m: int, n: int) -> SolveSample:
    """Its factors are made up: any two triangles and any exchanges are some matrix's."""
    lu = dominant_square(make, 1 if make.has("shared") else count, m)
    b = make("b", *batch_of(count), *((n, m) if make.has("right") else (m, n)))
    pivots = lu.new_empty(lu.shape[:-1], dtype=torch.int32)
    if not lu.is_meta:
        steps, normal = torch.arange(m, device=lu.device), make("b", *lu.shape[:-1], 1)[..., 0].real
        pivots.copy_((steps + 1 + normal.erf().abs() * (m - steps)).clamp(max=m))
    keywords = {"left": not make.has("right"), "adjoint": make.has("adjoint")}
    return _sample(make, lu_solve, (lu, pivots, b), keywords, (b.numel() * m, lu.numel() + 2 * b.numel()))


def _inv(make: Maker, count: int, n: int) -> SolveSample:
    return _sample(make, inv, (_shuffled(make, count, n),), {}, (count * n**3, 2 * count * n * n))


def _slogdet(make: Maker, count: int, n: int) -> Sample:
    a, plain = _shuffled(make, count, n), torch.linalg.slogdet

    def observe(sign: Tensor, logarithm: Tensor) -> tuple[Tensor]:
        return (torch.stack((sign, logarithm), -1)[..., None, :],)

    exact = exact_reference(lambda x: observe(*plain(x)), (a,), (*a.shape[:-2], 1, 2))
    eager, counts = Contender(partial(plain, a), (exact,), observe), (_factoring_terms(count, n), a.numel())
    return _LUSample(make, slogdet, (a,), {}, (exact,), counts, eager, plain=plain)


def _recipe(name: str, build: Callable[..., Sample], size_names: str, *flags: str) -> Recipe:
    rank, own = len(size_names.split(",")), {flag: _FLAGS[flag] for flag in flags}
    spread = partial(spread_over, SYSTEMS if rank == 3 else MATRICES, flags)
    typical = (1, 4096, 16)[:rank]
    return Recipe(name, build, size_names, typical, own, ("eager",), LARGEST[:rank], spread, DTYPES, False)


RECIPES = (
    _recipe("lu_factor_ex", _lu_factor, "batch,N"),
    _recipe("lu_solve", _lu_solve, "batch,M,N", "right", "shared", "adjoint"),
    *and_backward(_recipe("solve", _solve, "batch,M,N", "right", "shared")),
    *and_backward(_recipe("inv", _inv, "batch,N")),
    _recipe("slogdet", _slogdet, "batch,N"),
)
