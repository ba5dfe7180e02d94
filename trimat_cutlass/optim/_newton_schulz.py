"""The Newton-Schulz iteration: each step maps a singular value s to a s + b s^3 + c s^5."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._products.ops import gemm, gemmt, syrk
from .._torch.entry import is_distributed

Step = tuple[float, float, float]
Coefficients = Sequence[float] | Sequence[Sequence[float]]

COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Keller Jordan's
WORKSPACE_BYTES = 1_750_000_000

# The iteration runs in float16, for its three more bits. Every matrix is kept this many times too large,
# which lifts the entries of a large one out of the subnormals.
SCALE = 256.0
# Two steps can share one Gram matrix and one product with x. Their factor is then rounded at the size of the
# product of their `a`. Up to this size that loses no more than bfloat16 does; three steps (41) lose more.
_MOST_GAIN = 13.0
# On a square matrix, sharing saves no work and takes more launches.
_LEAST_ASPECT = 1.5


@torch.no_grad()
def orthogonalize(
    x: Tensor, *, steps: int = 5, coefficients: Coefficients = COEFFICIENTS, eps: float = 1e-7
) -> Tensor:
    """Moves the singular values of each matrix in `x` towards 1, and keeps its singular vectors.

    Each matrix is first divided by its Frobenius norm, or by `eps` if that is larger. `coefficients` is one
    triple `(a, b, c)`, or one for each step. The result has 16-bit accuracy, x's dtype and no gradient.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x has type {type(x).__name__}; expected a torch.Tensor")
    if not x.is_floating_point() or x.layout != torch.strided:
        raise TypeError(f"x is a {x.layout} tensor of {x.dtype}; expected a dense one of real floating point")
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected 2 or more dimensions")
    triples = schedule(steps, coefficients)
    if is_distributed(x):
        from ._shards import on_whole_matrices

        whole = on_whole_matrices(lambda local: iterate(local, triples, eps), x[None], x.dim() - 1)
        return whole[0].to(x.dtype)
    return iterate(x, triples, eps, x.dtype)


def schedule(steps: int, coefficients: Any) -> list[Step]:
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"the number of steps is {steps!r}; expected an int, 0 or more")
    if _is_triple(coefficients):
        coefficients = [coefficients] * steps
    elif not isinstance(coefficients, Sequence) or not all(map(_is_triple, coefficients)):
        raise ValueError(
            f"the coefficients are {coefficients!r}; expected three numbers, or three for each step"
        )
    if len(coefficients) != steps:
        raise ValueError(
            f"there are {len(coefficients)} triples of coefficients; expected {steps}, one a step"
        )
    return [(float(a), float(b), float(c)) for a, b, c in coefficients]


def _is_triple(values: Any) -> bool:
    return isinstance(values, Sequence) and len(values) == 3 and all(isinstance(x, Real) for x in values)


def even_share(count: int, most: int) -> int:
    """The size that cuts `count` into the fewest parts of at most `most`, with no small one left over."""
    return math.ceil(count / math.ceil(count / max(most, 1)))


def padded(size: int) -> int:
    """A side of a matrix in a stack. The zeros stay zeros, and spare each product an aligned copy."""
    return size + -size % (64 if size > 512 else 8)


def most_matrices(rows: int, cols: int, copies: int = 0) -> int:
    """How many fit in the workspace, beside the caller's own 16-bit `copies` of them."""
    short, long = sorted((padded(rows), padded(cols)))
    return max(WORKSPACE_BYTES // (2 * short * ((2 + copies) * long + 4 * short)), 1)


def iterate(x: Tensor, steps: Sequence[Step], eps: float, dtype: torch.dtype = torch.float16) -> Tensor:
    """The orthogonalised matrices. A large batch is taken part by part."""
    result = torch.empty(x.shape, dtype=dtype, device=x.device)
    if not x.numel():
        return result
    rows, cols = x.shape[-2:]
    share = even_share(x.numel() // (rows * cols), most_matrices(rows, cols))
    sources, results = (t.reshape(-1, rows, cols).split(share) for t in (x, result))
    for source, out in zip(sources, results, strict=True):
        torch.mul(iterate_scaled(_stacked(source, eps), steps)[:, :rows, :cols], 1 / SCALE, out=out)
    return result


def _stacked(x: Tensor, eps: float) -> Tensor:
    count, rows, cols = x.shape
    wide = torch.promote_types(x.dtype, torch.float32)
    divisor = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=wide).clamp_(min=eps) / SCALE
    stack = torch.div(x, divisor, out=x.new_empty(count, rows, cols, dtype=torch.float16))
    padding = (0, padded(cols) - cols, 0, padded(rows) - rows)
    return torch.nn.functional.pad(stack, padding) if any(padding) else stack


def iterate_scaled(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """Takes and returns a float16 stack that is SCALE times too large. It overwrites x."""
    _, rows, cols = x.shape
    spare = torch.empty_like(x)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        for run in _runs(steps, in_pairs=max(rows, cols) >= _LEAST_ASPECT * min(rows, cols)):
            if rows > cols:
                gemm(x, _factor(x.mT, run), alpha=1 / SCALE, out=spare)
            else:
                gemm(_factor(x, run), x, alpha=1 / SCALE, out=spare)
            x, spare = spare, x
    return x


def _runs(steps: Sequence[Step], in_pairs: bool) -> Iterator[Sequence[Step]]:
    """The steps in pairs or alone. Before the last pair, an odd one leaves the least error at low ranks."""
    while steps:
        pairs = in_pairs and len(steps) not in (1, 3) and abs(steps[0][0] * steps[1][0]) <= _MOST_GAIN
        count = 2 if pairs else 1
        yield steps[:count]
        steps = steps[count:]


def _factor(x: Tensor, run: Sequence[Step]) -> Tensor:
    """The steps of `run` take a wide x to `factor @ x`.

    All matrices here are polynomials in `x @ x.mT`. They commute, so each product is symmetric.
    """
    gram = syrk(x, alpha=1 / SCALE)
    terms = _higher_terms(gram, run[0])
    if len(run) == 1:
        return _with_constant(terms, run[0])
    # Here `a` goes in exactly. On the rounded diagonal, it would nearly double the error at low ranks.
    gram = gemmt(gram, terms.mT, gram, alpha=1 / SCALE, beta=run[0][0], mirror=True)
    first = _with_constant(terms, run[0])
    gram = _times(gram, first)
    return _times(first, _with_constant(_higher_terms(gram, run[1]), run[1]))


def _higher_terms(gram: Tensor, step: Step) -> Tensor:
    return syrk(gram, gram, alpha=step[2] / SCALE, beta=step[1])


def _with_constant(terms: Tensor, step: Step) -> Tensor:
    """In place. Products with it then need no addend, which is slow to read."""
    terms.diagonal(dim1=1, dim2=2).add_(step[0] * SCALE)
    return terms


def _times(x: Tensor, y: Tensor) -> Tensor:
    return gemmt(x, y.mT, alpha=1 / SCALE, mirror=True)
