"""Sample calls of the solves, with their exact results and their peers in PyTorch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .._products import samples as products
from .._torch.operation import as_tuple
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
from .base import SolveOperation, in_double, mirrored, triangle, widened
from .cholesky import cholesky_ex
from .cholesky_gradient import _cholesky_gradient
from .factored import cholesky_inverse, cholesky_solve
from .triangular import trsm, trtri


def dominant_square(make: Maker, count: int, n: int) -> Tensor:
    """Either triangle is well conditioned, also with a unit diagonal, and is that of a definite matrix."""
    a = make("a", *products.batch_of(count), n, n)
    if not a.is_meta:
        a.div_(8 * n**0.5).diagonal(dim1=-2, dim2=-1).add_(1.5)
    return a


def exact_reference(function: Callable[..., Any], args: tuple[Tensor, ...], shape: Sizes) -> Reference:
    """Every entry depends on many others, so its spread is the size of a typical one.

    The function may also give the spread of a last sum, after its result.
    """

    def slices() -> Slices:
        whole, *of_sum = as_tuple(function(*map(in_double, args)))
        typical = whole.norm(dim=(-2, -1), keepdim=True) / (shape[-2] * shape[-1]) ** 0.5
        spread = sum(of_sum, typical).expand(shape)
        for rows in products.row_slices(shape, shape[-1]):
            yield rows, whole[..., rows, :], spread[..., rows, :]

    return Reference(shape, slices)


def _for_dtype(plain: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor]:
    """PyTorch solves nothing in 16 bits, so a user would convert."""
    return plain if dtype.itemsize > 2 else lambda *args: plain(*map(widened, args)).to(dtype)


def _in_pytorch(plain: Callable[..., Tensor], args: tuple[Tensor, ...], exact: Reference) -> Contender:
    return Contender(partial(_for_dtype(plain, args[0].dtype), *args), (exact,))


@dataclass
class SolveSample(Sample):
    plain: Callable[..., Tensor] = field(kw_only=True)  # the same function in PyTorch


def _sample(
    make: Maker,
    function: Callable[..., Any],
    plain: Callable[..., Tensor],
    args: tuple[Tensor, ...],
    keywords: dict[str, Any],
    counts: tuple[int, int],
    kind: type[SolveSample] = SolveSample,
) -> SolveSample:
    """`plain` takes the same arguments and keywords. The result is like the right-hand sides, if any."""
    plain = partial(plain, **keywords)
    exact = exact_reference(plain, args, tuple(args[function is trsm].shape))
    eager = _in_pytorch(plain, args, exact)
    return kind(make, function, args, keywords, (exact,), counts, eager, plain=plain)


def _trsm(make: Maker, count: int, m: int, n: int) -> SolveSample:
    triangles, right = 1 if make.has("shared") else count, make.has("right")
    a, b = (
        dominant_square(make, triangles, m),
        make("b", *products.batch_of(count), *((n, m) if right else (m, n))),
    )
    keywords = {"upper": make.has("upper"), "left": not right, "unitriangular": make.has("unit")}
    size = products.triangle_size(m)
    counts = count * size * n, triangles * size + 2 * b.numel()
    sample = _sample(make, trsm, torch.linalg.solve_triangular, (a, b), keywords, counts)

    def layouts() -> Peers:
        copies = {"torch": b.contiguous(), "torch (col)": b.mT.contiguous().mT}
        return {name: _in_pytorch(sample.plain, (a, x), *sample.references) for name, x in copies.items()}

    sample.peers = {"layouts": layouts}
    return sample


def _cubic_counts(count: int, n: int, thirds: int) -> tuple[int, int]:
    return thirds * count * n * (n + 1) * (n + 2) // 6, count * (products.triangle_size(n) + n * n)


def _trtri(make: Maker, count: int, n: int) -> SolveSample:
    a, keywords = (
        dominant_square(make, count, n),
        {"upper": make.has("upper"), "unitriangular": make.has("unit")},
    )
    identity = cache(lambda dtype: torch.eye(n, dtype=dtype, device=a.device))

    def plain(x: Tensor, **keywords: bool) -> Tensor:
        return torch.linalg.solve_triangular(x, identity(x.dtype), **keywords)

    return _sample(make, trtri, plain, (a,), keywords, _cubic_counts(count, n, 1))


class _FactorSample(SolveSample):
    """Only the factor is compared, which has no `out` of its own."""

    def options(self, kernel: str | None) -> dict[str, Any]:
        return {**self.keywords, "out_dtype": self.make.out_dtype, "kernel": kernel}

    def forward(self, kernel: str | None) -> Callable[..., Tensor]:
        both = super().forward(kernel)
        return lambda a: both(a)[0]


def _factor_in_pytorch(a: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky_ex(a, upper=upper).L


def _cholesky(make: Maker, count: int, n: int) -> SolveSample:
    a, keywords = dominant_square(make, count, n), {"upper": make.has("upper")}
    if not a.is_meta:
        a.copy_(mirrored(a))
    return _sample(
        make, cholesky_ex, _factor_in_pytorch, (a,), keywords, _cubic_counts(count, n, 1), _FactorSample
    )


def _factor(make: Maker, count: int, n: int) -> Tensor:
    """LAPACK takes its diagonal to be real."""
    factor = dominant_square(make, count, n)
    if factor.is_complex() and not factor.is_meta:
        factor.diagonal(dim1=-2, dim2=-1).imag.zero_()
    return factor


def _cholesky_solve(make: Maker, count: int, m: int, n: int) -> SolveSample:
    factor, b = _factor(make, count, m), make("b", *products.batch_of(count), m, n)
    size, keywords = count * products.triangle_size(m), {"upper": make.has("upper")}
    counts = 2 * size * n, size + 2 * b.numel()
    return _sample(make, cholesky_solve, torch.cholesky_solve, (b, factor), keywords, counts)


def _cholesky_inverse(make: Maker, count: int, n: int) -> SolveSample:
    args, keywords = (_factor(make, count, n),), {"upper": make.has("upper")}
    return _sample(make, cholesky_inverse, torch.cholesky_inverse, args, keywords, _cubic_counts(count, n, 2))


class _SystemSample(SolveSample):
    """Its arguments are `b` and the matrix itself."""

    def forward(self, kernel: str | None) -> Callable[..., Tensor]:
        solve = super().forward(kernel)
        return lambda b, a: solve(b, cholesky_ex(a, **self.keywords)[0])


def _system_in_pytorch(b: Tensor, a: Tensor, upper: bool = False) -> Tensor:
    return torch.cholesky_solve(b, _factor_in_pytorch(a, upper), upper)


def _cholesky_system(make: Maker, count: int, m: int, n: int) -> SolveSample:
    """A factorization, and a solve with it."""
    factoring, b = _cholesky(make, count, m), make("b", *products.batch_of(count), m, n)
    size = count * products.triangle_size(m)
    counts = factoring.counts[0] + 2 * size * n, factoring.counts[1] + size + 2 * b.numel()
    args = b, *factoring.args
    return _sample(make, cholesky_solve, _system_in_pytorch, args, factoring.keywords, counts, _SystemSample)


def _backward(build: Callable[..., Any], factor: int | None, make: Maker, *sizes: int) -> Sample:
    """With the gradients of all arguments. `factor` is the place of a Cholesky factor among them.

    Some releases of PyTorch read all of that, and give it a gradient outside its triangle too. Its gradient
    of a complex factorization has a skew-Hermitian part, where ours has none.
    """
    sample, upper = build(make, *sizes), make.has("upper")
    args, gradient = sample.args, make("out", *sample.references[0].shape)
    if factor is not None and not gradient.is_meta:
        args[factor].copy_(triangle(args[factor], upper))

    def of_argument(index: int, is_ours: bool) -> Reference:
        def exact(given: Tensor, *wide: Tensor) -> tuple[Tensor, ...]:
            x, *grads = with_backward(sample.plain, wide, given)
            whole = triangle(grads[index], upper) if is_ours and index == factor else grads[index]
            if is_ours and build is _cholesky:
                whole = (whole + whole.mH) / 2
            if len(args) == 1 or index != (factor or 0):
                return (whole,)
            # That of a triangle is a sum over its right-hand sides.
            solved, x = grads[1 - index].abs().square(), x.abs().square().mT
            terms = x @ solved if make.has("right") else solved @ x
            return whole, (terms if factor is None else terms + terms.mT).sum_to_size(whole.shape).sqrt()

        return exact_reference(exact, (gradient, *args), tuple(args[index].shape))

    theirs, ours = ([of_argument(index, own) for index in range(len(args))] for own in (False, True))
    eager = partial(with_backward, _for_dtype(sample.plain, make.dtype), args, gradient)
    sample.eager = Contender(eager, (*sample.references, *theirs))
    sample.references, sample.gradient, sample.peers = (*sample.references, *ours), gradient, {}
    sample.counts = 3 * sample.counts[0], sample.counts[1]
    return sample


def _cholesky_backward(make: Maker, count: int, n: int) -> Sample:
    sample = _backward(_cholesky, None, make, count, n)
    assert sample.gradient is not None
    factor = sample.gradient.new_empty(sample.gradient.shape)
    sample.gradient_calls = (partial(_cholesky_gradient, factor, sample.gradient),)
    return sample


# (batch, order). The odd orders have unaligned rows.
MATRICES = (
    *((count, n) for n in (3, 8, 16, 32, 47, 64, 128) for count in (1, 4096)),
    *((256, 256), (64, 512), (64, 1001), (4, 2048)),
    *((1, n) for n in (256, 1024, 2049, 4096, 8192, 8193, 16384)),
)
SYSTEMS = [
    (count, n, columns)
    for count, n in MATRICES
    for columns in sorted({1, 4, 16, 64, n})
    if columns <= 64 or n < 8192  # the same products again, and slow to plan
]
# With more columns, PyTorch 2.11's batched solve is wrong, and would be no reference.
LARGEST = (2**16, 2**13, 2**18)


def spread_over(sizes: Sequence[Sizes], flags: Sequence[str]) -> Iterator[tuple[Sizes, Variant]]:
    forms = [form for form in ((), ("upper",), ("right",), ("upper", "right")) if set(form) <= set(flags)]
    layouts = [(), ("a",), *[("b",), ROLES] * (len(sizes[0]) == 3)]
    return itertools.product(sizes, itertools.starmap(Variant, itertools.product(forms, layouts)))


def _recipe(
    name: str, build: Callable[..., Sample], size_names: str, *flags: str, peers: str = "eager"
) -> Recipe:
    rank, own = len(size_names.split(",")), {flag: products.OF_TRMM[flag] for flag in flags}
    typical, spread = (1, 4096, 4096)[:rank], partial(spread_over, SYSTEMS if rank == 3 else MATRICES, flags)
    return Recipe(
        name,
        build,
        size_names,
        typical,
        own,
        (peers,),
        LARGEST[:rank],
        spread,
        SolveOperation.dtypes,
        in_graphs=False,
    )


def and_backward(recipe: Recipe, factor: int | None = None) -> tuple[Recipe, Recipe]:
    """The gradients are made of solves and products, whose programs other recipes spread over."""
    name, build = f"{recipe.name}_backward", partial(_backward, recipe.build, factor)
    return recipe, recipe._replace(name=name, build=build, strongest_peers=("eager",), spread=tuple)


RECIPES = (
    *and_backward(_recipe("trsm", _trsm, "batch,M,N", *products.OF_TRMM, peers="layouts")),
    *and_backward(_recipe("trtri", _trtri, "batch,N", "upper", "unit")),
    _recipe("cholesky_ex", _cholesky, "batch,N", "upper"),
    _recipe("cholesky_backward", _cholesky_backward, "batch,N"),
    *and_backward(_recipe("cholesky_solve", _cholesky_solve, "batch,M,N", "upper"), factor=1),
    *and_backward(_recipe("cholesky_inverse", _cholesky_inverse, "batch,N", "upper"), factor=0),
    _recipe("cholesky_system", _cholesky_system, "batch,M,N", "upper")._replace(
        largest_sizes=(), spread=tuple
    ),
)
