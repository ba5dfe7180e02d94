"""Guesses the calls that follow one whose kernels are being compiled, so that theirs compile meanwhile."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._jit.spec import Program
from ..._products.ops import _GEMM, _HERK
from ..._solves.cholesky import _CHOLESKY
from ..._solves.cholesky_gradient import _GRADIENT
from ..._solves.exact import _PRODUCT, WHOLE, part
from ..._solves.factored import _INVERSE, _SOLVE
from ..._solves.triangular import _TRSM
from ..._torch import call_cache
from ..._torch.operation import Call, KernelOperation

# An operation with its tensors, flags and scalars, and whether its result is column-major.
Guess = tuple[KernelOperation, tuple[Any, ...], tuple[Any, ...], tuple[Any, ...], bool]
# From a call's operation, tensors and flags, its result, and whether gradients will follow. All is on meta.
Followers = Callable[[KernelOperation, list[Any], Any, Tensor, bool], Iterator[Guess]]


def likely_programs(
    followers: Followers, op: KernelOperation, call: Call, result: Tensor, step_bytes: int
) -> Iterator[Program]:
    card = call_cache.card_of(call.tensors[0].device)
    assert card
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call.tensors)
    tensors = [x if x is None else _like(x) for x in call.tensors]
    guesses = followers(op, tensors, call.flags, _like(result), trains)
    for follower, operands, flags, scalars, by_columns in guesses:
        guess = follower.call(operands, flags, scalars)
        results = call_cache.blank_results(follower, guess, follower.shape(guess))
        if by_columns:
            results[0] = _new(results[0], *results[0].mT.shape[-2:]).mT
        plan = follower.family().choose(follower.lower(guess, *results).problem, card, None, step_bytes).plan
        yield from (launch.program for launch in plan.launches)


def after_solve(
    op: KernelOperation, tensors: list[Any], flags: Any, x: Tensor, trains: bool
) -> Iterator[Guess]:
    order, grad = x.shape[-1], _new(x, *x.shape[-2:])
    trains = trains and not x.is_complex()  # whose gradients are PyTorch's
    if op is _CHOLESKY and trains:
        yield _GRADIENT, (x.mT, grad.mT) if flags.upper else (x, grad), (), (), False
        vector = _new(x, 1, order).mT
        for factor in (grad, x):  # a Gaussian's likelihood. GPyTorch makes the factor row-major.
            yield _TRSM, (factor, vector), (flags.upper, True, False), (1.0,), True
            yield from _solve_gradients(factor, vector, flags.upper, True)
    elif op is _CHOLESKY:
        yield _SOLVE, (_new(x, order, 1), x), flags, (), True
        yield _INVERSE, (x,), flags, (), True
        yield _CHOLESKY, (x,), (not flags.upper,), (), True  # as GPTQ does with the inverse
    elif op is _TRSM and trains:
        yield from _solve_gradients(tensors[0], x, flags.upper, flags.left)


def after_product(
    op: KernelOperation, tensors: list[Any], flags: Any, d: Tensor, trains: bool
) -> Iterator[Guess]:
    a = tensors[0]
    b = tensors[1] if op is _GEMM else a.mH if op is _HERK else a.mT
    for x, left, right in ((a, d, b.mH), (b, a.mH, d)) * trains:
        turns = x.dim() == 2 and x.stride(0) == 1  # PyTorch gives it a column-major gradient
        yield _GEMM, (right.mT, left.mT, None) if turns else (left, right, None), (), (1, 1), False


def _solve_gradients(a: Tensor, x: Tensor, upper: bool, left: bool) -> Iterator[Guess]:
    yield _TRSM, (a, x.mT), (upper, not left, False), (1.0,), False
    yield _PRODUCT, (x, x.mT) if left else (x.mT, x), (WHOLE, WHOLE, part(upper)), (-1.0,), False


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _new(like: Tensor, rows: int, columns: int) -> Tensor:
    return torch.empty(*like.shape[:-2], rows, columns, dtype=like.dtype, device="meta")
