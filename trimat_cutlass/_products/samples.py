"""Sample calls of the products, with their exact results and their peers in PyTorch."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from .._torch.sample import (
    COMPLEX_TYPES,
    REAL_TYPES,
    ROLES,
    Contender,
    Flag,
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
from .ops import gemm, gemmt, herk, syrk, trmm
from .score_ops import causal_scores, trimat_forward
from .trtrmm import trtrmm

SLICE_ELEMENTS = 2**25


def row_slices(shape: Sizes, width: int) -> Iterator[slice]:
    """Of a result whose every row needs `width` elements of memory."""
    step = max(1, SLICE_ELEMENTS // (math.prod(shape[:-2]) * width))
    return (slice(start, start + step) for start in range(0, shape[-2], step))


def exact_product(left: Tensor, right: Tensor, addend: Tensor | None = None, scale: float = 1.0) -> Reference:
    shape = (*max(left.shape[:-2], right.shape[:-2], key=len), left.size(-2), right.size(-1))

    def slices() -> Slices:
        factor = right.to(torch.promote_types(right.dtype, torch.float64))
        squares = factor.abs().square_()
        for rows in row_slices(shape, max(right.shape[-2:])):
            part = left[..., rows, :].to(factor.dtype) * scale
            value, spread = part @ factor, (part.abs().square_() @ squares).sqrt_()
            if addend is not None:  # It is one more term, and may cancel the others.
                value, spread = value.add_(addend[..., rows, :]), spread.hypot(addend[..., rows, :].abs())
            yield rows, value, spread

    return Reference(shape, slices)


def _inside(value: Tensor, diagonal: int, upper: bool) -> Tensor:
    everything = torch.ones(value.shape[-2:], dtype=torch.bool, device=value.device)
    return everything.triu(diagonal) if upper else everything.tril(diagonal)


def exact_triangle(whole: Reference, fill: float | None, upper: bool = False) -> Reference:
    """Its diagonal ends in the last corner."""

    def slices() -> Slices:
        for rows, value, spread in whole.slices():
            inside = _inside(value, rows.start + whole.shape[-1] - whole.shape[-2], upper)
            yield rows, value.where(inside, math.nan if fill is None else fill), spread

    return Reference(whole.shape, slices, untouched=fill is None)


def _exact_mirrored(whole: Reference, transposed: Reference, upper: bool) -> Reference:
    def slices() -> Slices:
        for (rows, value, spread), (_, image, of_image) in zip(
            whole.slices(), transposed.slices(), strict=True
        ):
            inside = _inside(value, rows.start, upper)
            yield rows, value.where(inside, image), spread.where(inside, of_image)

    return Reference(whole.shape, slices)


def _exact_trmm(a: Tensor, b: Tensor, factors: Callable[[], tuple[Tensor, Tensor]]) -> Reference:
    """`factors` gives `a` and `b` with their triangles masked, which is put off until it is needed."""
    return Reference(exact_product(a, b).shape, lambda: exact_product(*factors()).slices())


def triangle_size(order: int) -> int:
    return order * (order + 1) // 2


def batch_of(count: int) -> Sizes:
    return (count,) if count > 1 else ()


def _dense(a: Tensor, b: Tensor) -> Peers:
    return {"matmul": Contender(lambda: a @ b, (exact_product(a, b),))}


def _addend(make: Maker, *shape: int) -> tuple[Tensor, ...]:
    """`c`, if the variant has one."""
    if make.has("add_narrow"):
        return (make("out", *shape, dtype=make.dtype),)
    return (make("out", *shape),) if make.has("add") else ()


def _plus(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    return a @ b if c is None else (torch.addmm if a.dim() == 2 else torch.baddbmm)(c, a, b)


def _trmm(make: Maker, count: int, m: int, n: int, k: int = 0) -> Sample:
    """`k` makes the triangle a trapezoid, which only `precompile` asks for."""
    upper, right, unit, shared = map(make.has, ("upper", "right", "unit", "shared"))
    triangles = 1 if shared else count
    a = make("a", *batch_of(triangles), m, k or m)
    b = make("b", *batch_of(count), *((n, m) if right else (k or m, n)))
    dense = (b, a) if right else (a, b)

    def factors() -> tuple[Tensor, Tensor]:
        masked = a.triu() if upper else a.tril()
        if unit:
            masked.diagonal(dim1=-2, dim2=-1).fill_(1)
        return (b, masked) if right else (masked, b)

    keywords = {"upper": upper, "left": not right, "unitriangular": unit}
    exact = (_exact_trmm(*dense, factors),)
    counts = count * triangle_size(m) * n, triangles * triangle_size(m) + 2 * count * m * n
    eager = Contender(lambda: torch.matmul(*factors()), exact)
    return Sample(make, trmm, (a, b), keywords, exact, counts, eager, {"matmul": partial(_dense, *dense)})


def _trmm_backward(make: Maker, count: int, m: int, n: int) -> Sample:
    forward = _trmm(make, count, m, n)
    (a, b), (terms, elements), gradient = forward.args, forward.counts, make("out", *batch_of(count), m, n)
    of_b = _exact_trmm(a, gradient, lambda: (a.tril().mT, gradient))
    exact = (*forward.references, exact_triangle(exact_product(gradient, b.mT), 0.0), of_b)
    eager = Contender(partial(with_backward, lambda a, b: a.tril() @ b, (a, b), gradient), exact)
    calls = partial(gemmt, gradient, b.mT), partial(trmm, a.mT, gradient, upper=True)
    return Sample(make, trmm, (a, b), {}, exact, (3 * terms, 3 * elements), eager, {}, gradient, calls)


def _gemm(make: Maker, count: int, m: int, n: int, k: int) -> Sample:
    batch = batch_of(count)
    a, b, *c = args = make("a", *batch, m, k), make("b", *batch, k, n), *_addend(make, *batch, m, n)
    counts = count * m * n * k, count * (m * k + k * n + (1 + len(c)) * m * n)
    eager = Contender(partial(_plus, *args), (exact_product(a, b, c[0] if c else None),))
    return Sample(
        make, gemm, args, {}, eager.references, counts, eager, {"matmul": lambda: {"matmul": eager}}
    )


def _rank_k(function: Callable[..., Tensor], make: Maker, count: int, n: int, k: int) -> Sample:
    a, *c = args = make("a", *batch_of(count), n, k), *_addend(make, *batch_of(count), n, n)
    image = torch.adjoint if function is herk else partial(torch.transpose, dim0=-2, dim1=-1)
    if a.dtype == torch.float16 and k > 2**15:
        a.mul_(k**-0.5)  # The diagonal, which is about k, would overflow.
    if c and not a.is_meta:
        c[0].copy_(c[0] + image(c[0]))  # PyTorch reads both triangles.
    counts = count * triangle_size(n) * k, count * (n * k + n * n + len(c) * triangle_size(n))
    eager = Contender(lambda: _plus(a, image(a), *c), (exact_product(a, image(a), c[0] if c else None),))
    return Sample(
        make, function, args, {}, eager.references, counts, eager, {"matmul": lambda: {"matmul": eager}}
    )


def _gemmt(make: Maker, count: int, n: int, k: int) -> Sample:
    batch, upper, mirror = batch_of(count), make.has("upper"), make.has("mirror")
    a, b, *c = args = make("a", *batch, n, k), make("b", *batch, k, n), *_addend(make, *batch, n, n)
    unfilled, whole = make.has("no_fill") and not mirror, exact_product(a, b, c[0] if c else None)
    if mirror:
        filled = _exact_mirrored(whole, exact_product(b.mT, a.mT, c[0].mT if c else None), upper)
    else:
        filled = exact_triangle(whole, 0.0, upper)

    def eager() -> Tensor:
        product = _plus(*args)
        triangle = product.triu() if upper else product.tril()
        return triangle + (product.triu(1) if upper else product.tril(-1)).mT if mirror else triangle

    keywords = {"upper": upper, "fill": None if unfilled else 0.0, "mirror": mirror}
    exact, size = (exact_triangle(whole, None, upper) if unfilled else filled,), triangle_size(n)
    counts = count * size * k, count * (2 * n * k + len(c) * size + (size if unfilled else n * n))
    peers = {"matmul": partial(_dense, a, b)}
    return Sample(make, gemmt, args, keywords, exact, counts, Contender(eager, (filled,)), peers)


def _trtrmm(make: Maker, count: int, n: int) -> Sample:
    a, b = make("a", *batch_of(count), n, n), make("b", *batch_of(count), n, n)
    a_upper, b_upper = make.has("upper"), make.has("b_upper")

    def factors() -> tuple[Tensor, Tensor]:
        return a.triu() if a_upper else a.tril(), b.triu() if b_upper else b.tril()

    keywords, exact = {"a_upper": a_upper, "b_upper": b_upper}, (_exact_trmm(a, b, factors),)
    terms = triangle_size(n) * (n + 2 if a_upper == b_upper else 2 * n + 1) // 3
    counts = count * terms, count * (2 * triangle_size(n) + n * n)
    eager = Contender(lambda: torch.matmul(*factors()), exact)
    return Sample(make, trtrmm, (a, b), keywords, exact, counts, eager, {"matmul": partial(_dense, a, b)})


def queries_and_keys(make: Maker, batch: int, length: int, heads: int, size: int) -> tuple[Tensor, Tensor]:
    queries = 1 if make.has("one_query") else length
    return make("a", batch, heads, queries, size), make("b", batch, heads, length, size)


def visible_scores(queries: int, keys: int) -> int:
    return triangle_size(keys) - triangle_size(keys - queries)


def later_keys(queries: int, keys: int, device: torch.device) -> Tensor | None:
    """The mask that a user would keep from call to call."""
    return torch.ones(keys, keys, dtype=torch.bool, device=device).triu(1) if queries > 1 else None


def masked_scores(q: Tensor, k: Tensor, hidden: Tensor | None) -> Tensor:
    scores = q @ k.mT * q.size(-1) ** -0.5
    return scores if hidden is None else scores.masked_fill(hidden, -math.inf)


def scores_sample(make: Maker, q: Tensor, k: Tensor) -> Sample:
    (batch, heads, queries, size), keys, unfilled = q.shape, k.size(-2), make.has("no_fill")
    filled = (exact_triangle(exact_product(q, k.mT, scale=size**-0.5), -math.inf),)
    keywords, exact = ({"fill": None}, (exact_triangle(filled[0], None),)) if unfilled else ({}, filled)
    visible, hidden = visible_scores(queries, keys), cache(partial(later_keys, queries, keys, q.device))
    elements = (queries + keys) * size + (visible if unfilled else queries * keys)
    counts = batch * heads * visible * size, batch * heads * elements
    eager = Contender(lambda: masked_scores(q, k, hidden()), filled)
    peers = {"matmul": lambda: _dense(q.contiguous(), k.contiguous().mT)}
    return Sample(make, causal_scores, (q, k), keywords, exact, counts, eager, peers)


def _causal_scores(make: Maker, *sizes: int) -> Sample:
    return scores_sample(make, *queries_and_keys(make, *sizes))


def _trimat_forward(make: Maker, batch: int, length: int, heads: int, size: int) -> Sample:
    qkv = make("a", batch, length, 3, heads, size)
    q, k, _ = qkv.permute(2, 0, 3, 1, 4)
    return replace(scores_sample(make, q, k), function=trimat_forward, args=(qkv,))


# (batch, rows, columns, inner size): small, large, thin and batched, so that every tile is chosen.
_SPREAD = (
    *((1, size, size, size) for size in (32, 128, 512, 1024, 2048, 4096, 8192)),
    *((1, 256, 256, 8192), (1, 4096, 1, 4096), (1, 4096, 4, 4096), (1, 8192, 64, 8192)),
    *((1, size, 250_000, size) for size in (16, 32, 48, 64)),
    *((64, 512, 512, 512), (256, 256, 256, 256), (1024, 128, 128, 128), (96, 1024, 64, 1024)),
    *((96, 1024, 1024, 64), (16, 1024, 1024, 256), (32, 4096, 4096, 128), (32, 1, 4096, 128)),
    *((96, 32, 32, 8192), (1, 16, 16, 16384), (1, 4095, 3, 4095), (32, 1, 16384, 128), (96, 1, 4095, 64)),
    *((1, 1, 4096, 1024), (16, 256, 1024, 256), (1, 256, 16384, 256), (1, 4096, 4096, 16384)),
    *((16, 64, 4096, 64), (1, 64, 64, 16384), (1, 100, 100, 100), (1, 500, 1, 500), (1, 4096, 8, 4096)),
    (1, 500, 64, 500),
    *((4096, size, size, size) for size in (16, 32, 40, 50, 64)),
)
_SQUARE_OPERANDS = [(count, m, n) for count, m, n, k in _SPREAD if m == k]
_CUBES = [(count, n) for count, m, n in _SQUARE_OPERANDS if m == n]
_SQUARE_RESULTS = [(count, n, k) for count, m, n, k in _SPREAD if m == n]


def _spread(
    sizes: Sequence[Sizes], *forms: str, roles: Sequence[str] = ROLES
) -> Iterator[tuple[Sizes, Variant]]:
    """The plain call and each form, which is a string of flags, in every layout."""
    column_major = [some for count in range(len(roles) + 1) for some in itertools.combinations(roles, count)]
    flags = [tuple(form.split()) for form in ("", *forms)]
    variants = [
        *itertools.product(flags, column_major, ((), ("out",), ("a",), ROLES)),
        *itertools.product(flags, column_major, [()], [(role,) for role in roles[:-1]]),
    ]
    return itertools.product(sizes, itertools.starmap(Variant, variants))


ONE_QUERY = {"one_query": Flag("one query", "one query on T keys")}
_UPPER = {"upper": Flag("upper", "the upper triangle")}
_NO_FILL = {"no_fill": Flag("fill=None", "fill=None")}
_ADDENDS = {
    "add": Flag("with c", "with the addend c"),
    "add_narrow": Flag("with a narrow c", "with an addend c that has the operands' dtype, not the result's"),
}
OF_TRMM = {
    **_UPPER,
    "right": Flag("right", "the triangle on the right, so that b is N x M"),
    "unit": Flag("unit", "a unit diagonal"),
    "shared": Flag("shared triangle", "one triangle for the whole batch"),
}
_OF_GEMMT = {**_UPPER, **_NO_FILL, **_ADDENDS, "mirror": Flag("mirrored", "mirror=True")}
_OF_TRTRMM = {**_UPPER, "b_upper": Flag("b upper", "the upper triangle of b")}
GPT2_SIZES = (8, 1024, 12, 64)
_LARGE, _LARGEST, _LARGEST_HEADS = (1, 4096, 4096), (2**16, 2**21, 2**21), (2**10, 2**17, 2**7, 2**10)
_BLAS = ("matmul", "cublas")
_TRAPEZOIDS = (16, 1016, 1024, 32), (16, 1024, 1024, 64), (1, 8, 48, 16385)
_TRMM_SPREAD = partial(_spread, [*_SQUARE_OPERANDS, *_TRAPEZOIDS], "upper", "unit", "upper unit")
_GEMM_SPREAD = partial(_spread, _SPREAD, *_ADDENDS)
_GEMMT_SPREAD = partial(
    _spread, _SQUARE_RESULTS, "upper", "no_fill", "upper no_fill", "add", "mirror", "add mirror"
)
_TRTRMM_SPREAD = partial(_spread, _CUBES, "upper", "b_upper", "upper b_upper")
_SYRK_SPREAD = partial(_spread, _SQUARE_RESULTS, *_ADDENDS, roles=("a", "out"))

_recipe = partial(Recipe, dtypes=(*REAL_TYPES, *COMPLEX_TYPES))
_OF_RANK_K = "batch,N,K", _LARGE, _ADDENDS, _BLAS, _LARGEST, _SYRK_SPREAD

RECIPES = (
    _recipe("trmm", _trmm, "batch,M,N", _LARGE, OF_TRMM, _BLAS, _LARGEST, _TRMM_SPREAD),
    Recipe("trmm_backward", _trmm_backward, "batch,M,N", _LARGE, {}, ("eager",)),
    _recipe("trtrmm", _trtrmm, "batch,N", _LARGE[:2], _OF_TRTRMM, _BLAS, (2**16, 2**13), _TRTRMM_SPREAD),
    _recipe("gemm", _gemm, "batch,M,N,K", (*_LARGE, 4096), _ADDENDS, _BLAS, (*_LARGEST, 2**21), _GEMM_SPREAD),
    _recipe("gemmt", _gemmt, "batch,N,K", _LARGE, _OF_GEMMT, _BLAS, _LARGEST, _GEMMT_SPREAD),
    _recipe("syrk", partial(_rank_k, syrk), *_OF_RANK_K),
    Recipe("herk", partial(_rank_k, herk), *_OF_RANK_K, COMPLEX_TYPES),
    Recipe("trimat_forward", _trimat_forward, "B,T,H,D", GPT2_SIZES, _NO_FILL, _BLAS, _LARGEST_HEADS),
    Recipe(
        "causal_scores", _causal_scores, "B,T,H,D", GPT2_SIZES, _NO_FILL | ONE_QUERY, _BLAS, _LARGEST_HEADS
    ),
)
