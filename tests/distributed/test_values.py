"""Results and gradients of sharded matrices, for random placements, shapes and keywords."""

import random as choices

import pytest
import torch

import trimat_cutlass as tc
from tests.distributed.support import PLAIN, R, S, check, hidden, meshes, random, small_blocks
from tests.support.exhaustive import share

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128]
BATCHES = [((), ())] * 4 + [((2,), ()), ((), (2,)), ((2, 1), (3,))]


def random_call(op, draw):
    """Its tensors and keywords, and the index of a tensor that is to be cut through."""
    n, width = draw.choice([2, 5, 13, 19]), draw.choice([1, 3, 7, 14])
    dtype, (first, second) = draw.choice(DTYPES), draw.choice(BATCHES)
    alpha = draw.choice([1.0, -0.5, 0.5 + 1j if dtype.is_complex and op is not tc.herk else 2])
    part = {"upper": draw.random() < 0.5}
    if op in (tc.syrk, tc.herk):
        a, beta = random(*first, n, min(width, n), dtype=dtype), draw.choice([1.0, 0.0, alpha])
        c = draw.choice(
            [None, hidden(*second, n, n, dtype=dtype), random(*draw.choice([(), (n,), (n, 1)]), dtype=dtype)]
        )
        return [a] if c is None else [a, c], {"alpha": alpha, "beta": beta}, 0
    if op in (tc.cholesky, tc.cholesky_inverse):
        return [hidden(*first, n, n, dtype=dtype, **part)], part, 0
    if op is tc.cholesky_solve:
        return [random(*second, n, width, dtype=dtype), hidden(*first, n, n, dtype=dtype, **part)], part, 1
    left, k = draw.random() < 0.5, n
    part["unitriangular"] = draw.random() < 0.3
    if op is tc.trmm:
        k, part["diagonal"] = (
            draw.choice([n, n, 6, 19]),
            0 if part["unitriangular"] else draw.choice([0, -4, 1, 40]),
        )
    shape = (
        (k if left else n,) if draw.random() < 0.2 else (*second, k, width) if left else (*second, width, n)
    )
    tensors = [hidden(*first, n, k, dtype=dtype, **part), random(*shape, dtype=dtype)]
    return tensors, {**part, "left": left, "alpha": alpha}, 0


def random_calls(name, count):
    op = getattr(tc, name)
    for seed in range(count):
        draw = choices.Random(f"{name} {seed}")
        torch.manual_seed(seed)
        tensors, options, cut = random_call(op, draw)
        placements = [draw.choice([R, *map(S, range(x.dim()))]) for x in tensors]
        placements[cut] = S(tensors[cut].dim() - draw.choice([1, 2] if tensors[cut].shape[-1] > 1 else [2]))
        for mesh in meshes([draw.choice([1, 2, 3, 4, 4])]):
            with small_blocks():
                result = check(mesh, op, tensors, placements, **options)
            assert result.placements[0].is_shard()
            if op in (tc.syrk, tc.herk, tc.cholesky_inverse):
                whole = result.full_tensor()
                assert torch.equal(whole, whole.mT if op is tc.syrk else whole.mH)


@pytest.mark.parametrize("name", [op.__name__ for op in PLAIN])
def test_random_calls(on_ranks, name):
    on_ranks(random_calls, name, share(18))
