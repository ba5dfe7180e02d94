"""Sample calls of the QR family, with what their results must give and their peers in PyTorch.

Rounding may flip the sign of a random matrix's reflector, so factors are checked by their products.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._jit.spec import Card
from ..._products.samples import OF_TRMM, batch_of
from ..._torch.explanation import Explanation, explain_call
from ..._torch.sample import Contender, Flag, Maker, Recipe, Reference, Sample, Sizes, Slices, Variant
from .factors import qr
from .least_squares import _LSTSQ_WITH_RESIDUALS, lstsq
from .reflectors import geqrf, householder_product

_MODES = {
    "complete": Flag("complete", "mode='complete': a square Q"),
    "r_only": Flag("R only", "mode='r': no Q"),
}


class _QrSample(Sample):
    """It takes no `out`, and its results are observed as those of PyTorch are."""

    def options(self, kernel: str | None) -> dict[str, Any]:
        return {**self.keywords, "kernel": kernel}

    def contender(self, kernel: str | None) -> Contender:
        return self.eager._replace(call=super().contender(kernel).call)


class _LstsqSample(_QrSample):
    def explain(self, card: Card | None, kernel: str | None) -> list[Explanation]:
        """And then with the residuals that `accelerate` needs, so that those are compiled ahead too."""
        op, (m, n) = _LSTSQ_WITH_RESIDUALS, self.args[0].shape[-2:]
        others = [explain_call(op, op.call(self.args, (), ()), card)] if m > n else []
        return super().explain(card, kernel) + others


def _reference(shape: Sequence[int], value_and_spread: Callable[[], tuple[Tensor, Tensor]]) -> Reference:
    def slices() -> Slices:
        yield slice(None), *value_and_spread()

    return Reference(tuple(shape), slices)


def _factoring_terms(m: int, n: int) -> int:
    k = min(m, n)
    return (3 * max(m, n) - k) * k * k // 3 + 1


def _forming_terms(m: int, n: int, k: int) -> int:
    return 2 * m * n * k - (m + n) * k * k + 2 * k**3 // 3 + 1


def _of_factors(a: Tensor, k: int) -> tuple[Reference, Reference]:
    """Of `Q @ R` and `Q.mT @ Q`."""

    def identity() -> tuple[Tensor, Tensor]:
        return torch.eye(k, dtype=torch.float64, device=a.device), a.new_ones(())

    return (
        _reference(a.shape, lambda: (a.double(), a.double().norm(dim=-2, keepdim=True))),
        _reference((*a.shape[:-2], k, k), identity),
    )


def _multiplied(q: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    q = q.double()
    return q @ r.double().triu(), q.mT @ q


def _qr(make: Maker, count: int, m: int, n: int) -> Sample:
    a = make("a", *batch_of(count), m, n)
    mode = "r" if make.has("r_only") else "complete" if make.has("complete") else "reduced"
    k, cols = min(m, n), {"r": 0, "reduced": min(m, n), "complete": m}[mode]
    terms = _factoring_terms(m, n) + (cols and _forming_terms(m, cols, k))
    counts = count * terms, count * (m * n + m * cols + max(k, cols) * n)

    def gram(x: Tensor) -> Tensor:
        return x[..., :k].double().mT @ x.double()

    def of_gram() -> tuple[Tensor, Tensor]:
        norms = a.double().norm(dim=-2, keepdim=True)
        return gram(a), norms[..., :k].mT * norms

    eager = Contender(partial(torch.linalg.qr, a, mode), _of_factors(a, cols), _multiplied)
    if mode == "r":
        exact = _reference((*a.shape[:-2], k, n), of_gram)
        eager = eager._replace(references=(exact,), observe=lambda q, r: (gram(r.triu()),))
    return _QrSample(make, qr, (a,), {"mode": mode}, eager.references, counts, eager)


def _geqrf(make: Maker, count: int, m: int, n: int) -> Sample:
    a, k = make("a", *batch_of(count), m, n), min(m, n)

    def observe(x: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
        return _multiplied(torch.linalg.householder_product(x[..., :k].double(), tau.double()), x[..., :k, :])

    eager = Contender(partial(torch.geqrf, a), _of_factors(a, k), observe)
    counts = count * _factoring_terms(m, n), 2 * a.numel()
    return _QrSample(make, geqrf, (a,), {}, eager.references, counts, eager)


def _householder_product(make: Maker, count: int, m: int, n: int) -> Sample:
    """The greater size is the number of rows."""
    m, n = max(m, n), min(m, n)
    a = make("a", *batch_of(count), m, n)
    tau = a.new_empty(*a.shape[:-2], n)
    if not a.is_meta:
        tau.copy_(2 / (1 + a.div_(m**0.5).double().tril(-1).square().sum(-2)))
    exact = _reference(
        a.shape, lambda: (torch.linalg.householder_product(a.double(), tau.double()), a.new_ones(()))
    )
    eager = Contender(partial(torch.linalg.householder_product, a, tau), (exact,))
    counts = count * _forming_terms(m, n, n), 2 * a.numel()
    return Sample(make, householder_product, (a, tau), {}, (exact,), counts, eager)


def _lstsq(make: Maker, count: int, m: int, n: int, columns: int) -> Sample:
    matrices, k = 1 if make.has("shared") else count, min(m, n)
    a, b = make("a", *batch_of(matrices), m, n), make("b", *batch_of(count), m, columns)
    if not a.is_meta:  # so that a square one is well conditioned too
        a.diagonal(dim1=-2, dim2=-1).add_(6 + 3 * k**0.5)

    def plain(x: Tensor, y: Tensor) -> Tensor:
        return torch.linalg.lstsq(x.expand(*y.shape[:-2], m, n), y, driver="gels").solution

    def solution() -> tuple[Tensor, Tensor]:
        x = plain(a.double(), b.double())
        typical = x.norm(dim=-2, keepdim=True) / n**0.5
        return x, typical + b.norm(dim=-2, keepdim=True) / a.norm(dim=(-2, -1), keepdim=True)

    exact = _reference((*b.shape[:-2], n, columns), solution)
    terms = matrices * _factoring_terms(m, n) + count * (2 * max(m, n) * k - k * k // 2) * columns
    counts = terms, a.numel() + count * (m + n) * columns
    return _LstsqSample(make, lstsq, (a, b), {}, (exact,), counts, Contender(partial(plain, a, b), (exact,)))


# (batch, M, N). The odd sizes have unaligned lines.
_MATRICES = (
    *((count, m, n) for count in (1, 4096) for n in (3, 8, 16, 32, 47, 64) for m in (n, 2 * n, 8 * n)),
    *((256, 128, 128), (256, 16, 64), (64, 512, 512), (64, 1001, 99), (4, 2048, 2048)),
    *((1, n, n) for n in (128, 256, 1024, 2049, 4096, 8192)),
    *((1, 4096, 16), (1, 16384, 128), (1, 100_000, 256), (1, 65536, 1024), (1, 2**20, 8), (1, 256, 4096)),
)
# PyTorch takes most batches one matrix at a time, so a larger one would only make the benchmark long.
_LARGEST = (2**9, 2**17, 2**13, 2**10)


def _spread(sizes: Sequence[Sizes], flags: Sequence[str]) -> Iterator[tuple[Sizes, Variant]]:
    forms = itertools.product([(), *((flag,) for flag in flags)], [(), ("a",)])
    for shape, form in itertools.product(sizes, forms):
        if "complete" not in form[0] or shape[1] <= 8192:
            yield shape, Variant(*form)


def _recipe(name: str, build: Callable[..., Sample], names: str, flags: dict[str, Flag]) -> Recipe:
    rank, sizes = len(names.split(",")), list[Sizes](_MATRICES)
    if rank == 4:
        sizes = [(*shape, columns) for shape in _MATRICES for columns in (1, 16, 256)]
    typical, spread = (1, 4096, 4096, 1)[:rank], partial(_spread, sizes, [x for x in flags if x in _MODES])
    dtypes = torch.float32, torch.float64
    return Recipe(name, build, names, typical, flags, ("eager",), _LARGEST[:rank], spread, dtypes, False)


RECIPES = (
    _recipe("qr", _qr, "batch,M,N", _MODES),
    _recipe("geqrf", _geqrf, "batch,M,N", {}),
    _recipe("householder_product", _householder_product, "batch,M,N", {}),
    _recipe("lstsq", _lstsq, "batch,M,N,R", {"shared": OF_TRMM["shared"]}),
)
