"""Sample calls of the solves, with their exact results and their peers in PyTorch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .._products import samples as products
from .._torch.sample import (
    ROLES,
    Contender,
    Maker,
    Peers,
    Recipe,
    Reference,
    Sample,
    Sizes,
    Slices,
    Variant,
    with_backward,
)
from .base import mirrored, widened
from .cholesky import cholesky_ex
from .factored import cholesky_inverse, cholesky_solve
from .triangular import trsm, trtri


def _batch(count: int) -> Sizes:
    return (count,) if count > 1 else ()


def _square(make: Maker, count: int, n: int) -> Tensor:
    """Either triangle is well conditioned, also with a unit diagonal, and is that of a definite matrix."""
    a = make("a", *_batch(count), n, n)
    if not a.is_meta:
        a.div_(8 * n**0.5).diagonal(dim1=-2, dim2=-1).add_(1.5)
    return a


def _exact(function: Callable[..., Tensor], args: tuple[Tensor, ...], shape: Sizes) -> Reference:
    """Every entry depends on many others, so its spread is the size of a typical one."""

    def slices() -> Slices:
        whole = function(*(x.double() for x in args))
        spread = whole.norm(dim=(-2, -1), keepdim=True) / (shape[-2] * shape[-1]) ** 0.5
        for rows in products.row_slices(shape, shape[-1]):
            yield rows, whole[..., rows, :], spread

    return Reference(shape, slices)


def _in_pytorch(function: Callable[..., Tensor], args: tuple[Tensor, ...], exact: Reference) -> Contender:
    """PyTorch solves nothing in 16 bits, so a user would convert."""
    if args[0].itemsize > 2:
        return Contender(partial(function, *args), (exact,))
    return Contender(lambda: function(*map(widened, args)).to(args[0].dtype), (exact,))


def _sample(
    make: Maker,
    function: Callable[..., Any],
    plain: Callable[..., Tensor],
    args: tuple[Tensor, ...],
    keywords: dict[str, Any],
    result_like: Tensor,
    counts: tuple[int, int],
) -> Sample:
    exact = _exact(plain, args, tuple(result_like.shape))
    return Sample(make, function, args, keywords, (exact,), counts, _in_pytorch(plain, args, exact))


def _trsm(make: Maker, count: int, m: int, n: int) -> Sample:
    triangles, right = 1 if make.has("shared") else count, make.has("right")
    a, b = _square(make, triangles, m), make("b", *_batch(count), *((n, m) if right else (m, n)))
    keywords = {"upper": make.has("upper"), "left": not right, "unitriangular": make.has("unit")}
    plain, size = partial(torch.linalg.solve_triangular, **keywords), products.triangle_size(m)
    sample = _sample(
        make, trsm, plain, (a, b), keywords, b, (count * size * n, triangles * size + 2 * b.numel())
    )

    def layouts() -> Peers:
        copies = {"torch": b.contiguous(), "torch (col)": b.mT.contiguous().mT}
        return {name: _in_pytorch(plain, (a, x), *sample.references) for name, x in copies.items()}

    sample.peers = {"layouts": layouts}
    return sample


def _cubic_counts(count: int, n: int, thirds: int) -> tuple[int, int]:
    return thirds * count * n * (n + 1) * (n + 2) // 6, count * (products.triangle_size(n) + n * n)


def _trtri(make: Maker, count: int, n: int) -> Sample:
    a, keywords = _square(make, count, n), {"upper": make.has("upper"), "unitriangular": make.has("unit")}
    identity = cache(lambda dtype: torch.eye(n, dtype=dtype, device=a.device))

    def plain(x: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(x, identity(x.dtype), **keywords)

    return _sample(make, trtri, plain, (a,), keywords, a, _cubic_counts(count, n, 1))


class _FactorSample(Sample):
    """Only the factor is compared, which has no `out` of its own."""

    def options(self, kernel: str | None) -> dict[str, Any]:
        return {**self.keywords, "out_dtype": self.make.out_dtype, "kernel": kernel}

    def forward(self, kernel: str | None) -> Callable[..., Tensor]:
        both = super().forward(kernel)
        return lambda a: both(a)[0]


def _factor_in_pytorch(a: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky_ex(a, upper=upper).L


def _cholesky(make: Maker, count: int, n: int) -> Sample:
    a, keywords = _square(make, count, n), {"upper": make.has("upper")}
    if not a.is_meta:
        a.copy_(mirrored(a))
    plain = partial(_factor_in_pytorch, upper=keywords["upper"])
    return _FactorSample(
        **vars(_sample(make, cholesky_ex, plain, (a,), keywords, a, _cubic_counts(count, n, 1)))
    )


def _cholesky_backward(make: Maker, count: int, n: int) -> Sample:
    sample, gradient = _cholesky(make, count, n), make("out", *_batch(count), n, n)

    def plain(a: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        return with_backward(lambda x: _factor_in_pytorch(widened(x)).to(x.dtype), (a,), given)

    args = (*sample.args, gradient)
    sample.references += (_exact(lambda *x: plain(*x)[1], args, tuple(gradient.shape)),)
    sample.counts, sample.gradient = _cubic_counts(count, n, 3), gradient
    sample.eager = Contender(partial(plain, *args), sample.references)
    return sample


def _cholesky_solve(make: Maker, count: int, m: int, n: int) -> Sample:
    factor, b, keywords = (
        _square(make, count, m),
        make("b", *_batch(count), m, n),
        {"upper": make.has("upper")},
    )
    size = count * products.triangle_size(m)
    plain, counts = (
        partial(torch.cholesky_solve, upper=keywords["upper"]),
        (2 * size * n, size + 2 * b.numel()),
    )
    return _sample(make, cholesky_solve, plain, (b, factor), keywords, b, counts)


def _cholesky_inverse(make: Maker, count: int, n: int) -> Sample:
    factor, keywords = _square(make, count, n), {"upper": make.has("upper")}
    plain = partial(torch.cholesky_inverse, upper=keywords["upper"])
    return _sample(make, cholesky_inverse, plain, (factor,), keywords, factor, _cubic_counts(count, n, 2))


# (batch, order). The odd orders have unaligned rows.
_MATRICES = (
    *((count, n) for n in (3, 8, 16, 32, 47, 64, 128) for count in (1, 4096)),
    *((256, 256), (64, 512), (64, 1001), (4, 2048)),
    *((1, n) for n in (256, 1024, 2049, 4096, 8192, 8193, 16384)),
)
_SYSTEMS = [
    (count, n, columns)
    for count, n in _MATRICES
    for columns in sorted({1, 4, 16, 64, n})
    if columns <= 64 or n < 8192  # the same products again, and slow to plan
]
# With more columns, PyTorch 2.11's batched solve is wrong, and would be no reference.
_LARGEST = (2**16, 2**13, 2**18)


def _spread(sizes: Sequence[Sizes], flags: Sequence[str]) -> Iterator[tuple[Sizes, Variant]]:
    forms = [form for form in ((), ("upper",), ("right",), ("upper", "right")) if set(form) <= set(flags)]
    layouts = [(), ("a",), *[("b",), ROLES] * (len(sizes[0]) == 3)]
    return itertools.product(sizes, itertools.starmap(Variant, itertools.product(forms, layouts)))


def _recipe(
    name: str, build: Callable[..., Sample], size_names: str, *flags: str, peers: str = "eager"
) -> Recipe:
    rank, own = len(size_names.split(",")), {flag: products.OF_TRMM[flag] for flag in flags}
    typical, spread = (1, 4096, 4096)[:rank], partial(_spread, _SYSTEMS if rank == 3 else _MATRICES, flags)
    return Recipe(name, build, size_names, typical, own, (peers,), _LARGEST[:rank], spread, in_graphs=False)


RECIPES = (
    _recipe("trsm", _trsm, "batch,M,N", *products.OF_TRMM, peers="layouts"),
    _recipe("trtri", _trtri, "batch,N", "upper", "unit"),
    _recipe("cholesky_ex", _cholesky, "batch,N", "upper"),
    _recipe("cholesky_backward", _cholesky_backward, "batch,N"),
    _recipe("cholesky_solve", _cholesky_solve, "batch,M,N", "upper"),
    _recipe("cholesky_inverse", _cholesky_inverse, "batch,N", "upper"),
)
