"""`orthogonalize`, and the iteration on a stack of matrices."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._jit.spec import Card
from .._plan.kernel import LONGEST_RUN
from .._products.ops import gemm, gemmt, syrk
from .._torch import call_cache
from .._torch.compat import hidden_from_dynamo
from .._torch.entry import is_distributed
from ._passes import padded
from ._polynomials import GRAM, GRAM_ALPHA, SCALE, SQUARES, STACK_SCALE, Step, Term, runs
from ._schedule import Schedule, Stage, slope
from ._stacking import card_for, rescale, stacked

Coefficients = Sequence[float] | Sequence[Sequence[float]]

COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Keller Jordan's
WORKSPACE_BYTES = 1_750_000_000


@torch.no_grad()
def orthogonalize(
    x: Tensor, *, steps: int = 5, coefficients: Coefficients = COEFFICIENTS, eps: float = 1e-7
) -> Tensor:
    """Newton-Schulz: moves the singular values of each matrix towards 1, and keeps its singular vectors.

    Args:
        x, eps: `(..., M, N)`. Each matrix is first divided by its Frobenius norm, or by `eps` if larger.
        steps, coefficients: a step maps `s` to `a s + b s³ + c s⁵`, by one `(a, b, c)` or one for each step.
    Returns: the shape and dtype of `x`, with 16-bit accuracy and no gradient.
    Raises: `TypeError` unless `x` is dense and real floating point; `ValueError` for a bad shape or option.
    Example:
        >>> tc.optim.orthogonalize(torch.tensor([[9.0, 0.0], [0.0, 1.0]])).round().tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x has type {type(x).__name__}; expected a torch.Tensor")
    if not x.is_floating_point() or x.layout != torch.strided:
        raise TypeError(f"x is a {x.layout} tensor of {x.dtype}; expected a dense one of real floating point")
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected 2 or more dimensions")
    schedule, eps = Schedule.of(steps, coefficients), float(eps)
    if is_distributed(x):
        from ._shards import on_whole_matrices

        return on_whole_matrices(lambda local: iterate(local, schedule, eps, x.dtype), [x], x.dim() - 1)[0]
    return iterate(x, schedule, eps, x.dtype)


def even_share(count: int, most: int) -> int:
    """The size that cuts `count` into the fewest parts of at most `most`, with no small one left over."""
    return math.ceil(count / math.ceil(count / max(most, 1)))


def most_matrices(rows: int, cols: int, schedule: Schedule, own_bytes: int = 0) -> int:
    """How many fit in the workspace, beside the caller's `own_bytes` for each element."""
    short, long = padded(min(rows, cols)), padded(max(rows, cols))  # Dynamo cannot sort symbolic sizes
    itemsize = 2 if schedule.in_float16 else 4
    return max(WORKSPACE_BYTES // (short * (own_bytes * long + itemsize * (2 * long + SQUARES * short))), 1)


def iterate(x: Tensor, schedule: Schedule, eps: float, dtype: torch.dtype) -> Tensor:
    """The orthogonalised matrices. A large batch is taken part by part."""
    result = torch.empty(x.shape, dtype=dtype, device=x.device)
    if not x.numel():
        return result
    rows, cols = x.shape[-2:]
    share = even_share(x.numel() // (rows * cols), most_matrices(rows, cols, schedule))
    sources, results = (t.reshape(-1, rows, cols).split(share) for t in (x, result))
    for source, out in zip(sources, results, strict=True):
        _iterate_part(source, schedule, eps, out)
    return result


def _iterate_part(x: Tensor, schedule: Schedule, eps: float, out: Tensor) -> None:
    _, rows, cols = x.shape
    stack, gains = stacked(x, schedule, eps)
    if schedule.in_float16:
        stack = iterate_scaled(stack, gains, schedule.stages)
        torch.mul(stack[:, :rows, :cols], gains / STACK_SCALE, out=out)
    else:
        with _without_autocast(x):
            out.copy_(_in_float32(stack.div_(STACK_SCALE), schedule.stages[0].steps)[:, :rows, :cols])


def iterate_scaled(x: Tensor, gains: Tensor, stages: Sequence[Stage]) -> Tensor:
    """Takes and returns a contiguous float16 stack that stands for `gains * x / STACK_SCALE`.

    A gain is below 1 only for a matrix that was raised to the stage's `linear_norm`. It overwrites x, and
    updates the gains.
    """
    x, spare = _take_steps(x, torch.empty_like(x), stages[0].steps)
    for done, stage in itertools.pairwise(stages):
        least = stage.linear_norm / (done.linear_norm * slope(done.steps))
        if least < 1:
            factors = gains.clamp(min=least)
            rescale(x, factors)
            gains.div_(factors)
        x, spare = _take_steps(x, spare, stage.steps)
    return x


def _take_steps(x: Tensor, spare: Tensor, steps: Sequence[Step]) -> tuple[Tensor, Tensor]:
    """Returns the two stacks, with the result first."""
    card = card_for(x)
    if card and card.capability == 90 and min(x.shape[1:]) <= LONGEST_RUN:  # only the engines cut longer sums
        return _by_plan(x, spare, steps, card)
    with _without_autocast(x):
        return _by_calls(x, spare, steps)


def _without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def _in_float32(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """For coefficients that need the range of PyTorch's bfloat16. It overwrites x."""
    spare, is_tall = torch.empty_like(x), x.shape[1] > x.shape[2]
    for a, b, c in steps:
        terms = syrk(x.mT if is_tall else x)
        # The square may overflow where it is not wanted.
        terms = syrk(terms, terms, alpha=c, beta=b) if c else terms.mul_(b)
        left, right = (x, terms) if is_tall else (terms, x)
        x, spare = gemm(left, right, x, beta=a, out=spare), x
    return x


@hidden_from_dynamo
def _by_plan(x: Tensor, spare: Tensor, steps: Sequence[Step], card: Card) -> tuple[Tensor, Tensor]:
    from ._hopper import executable

    execute, result_index = executable(call_cache.loader(x.device), card, x.shape, tuple(steps))
    execute(x.data_ptr(), spare.data_ptr())
    return (spare, x) if result_index else (x, spare)


def _by_calls(x: Tensor, spare: Tensor, steps: Sequence[Step]) -> tuple[Tensor, Tensor]:
    _, rows, cols = x.shape
    for run in runs(steps, rows, cols):
        if rows > cols:
            gemm(x, _factor(x.mT, run), alpha=1 / SCALE, out=spare)
        else:
            gemm(_factor(x, run), x, alpha=1 / SCALE, out=spare)
        x, spare = spare, x
    return x, spare


def _factor(x: Tensor, run: Sequence[Term]) -> Tensor:
    squares = {GRAM: syrk(x, alpha=GRAM_ALPHA)}
    for target, left, right, alpha, beta, diagonal in run:
        squares.pop(target, None)
        a = squares[left]
        if left == right:
            squares[target] = syrk(a, a, alpha=alpha, beta=beta)
        else:
            squares[target] = gemmt(a, squares[right].mT, a, alpha=alpha, beta=beta, mirror=True)
        if diagonal:
            squares[target].diagonal(dim1=1, dim2=2).add_(diagonal)
    return squares[run[-1].target]
