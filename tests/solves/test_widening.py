"""16-bit calls that are solved piece by piece, since float32 copies of the whole would not fit."""

import itertools
import random

import pytest
import torch

from tests.solves.test_kernels import check
from tests.support.product_ops import NAN
from tests.support.solve_ops import (
    PLAIN,
    assert_close,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    operands,
    trsm,
    trtri,
    well_conditioned,
)
from trimat_cutlass._solves.kernels import widening
from trimat_cutlass._torch import call_cache

BF16, F32 = torch.bfloat16, torch.float32
every_function = pytest.mark.parametrize("op", PLAIN, ids=lambda op: op.__name__)


@pytest.fixture
def little_room(monkeypatch):
    """Pieces are cut as from large matrices. It lists the plans that were made, by name."""
    used = []

    def recorded(name, function):
        return lambda *args: (used.append(name), function(*args))[1]

    for name in ("_plan_whole", "_factor_by_halves", "_solve_by_columns", "_invert_by_columns"):
        monkeypatch.setattr(widening, name, recorded(name, getattr(widening, name)))
    monkeypatch.setattr(widening, "BLOCK_ORDER", 32)
    monkeypatch.setattr(widening, "SPARE_BYTES", 2 * 32 * 32 * 4)
    call_cache.clear()
    yield used
    call_cache.clear()


@every_function
def test_a_large_matrix_is_solved_in_pieces(card, little_room, op):
    rng = random.Random(op.__name__)
    for kernel, n in ((None, 71), (None, 96), ("sm80", 101), (None, 101), (None, 75), (None, 104)):
        check(op, kernel, n, BF16, card, rng, widths=(1, 20, 67))
    pieces = {cholesky: "_factor_by_halves", trsm: "_solve_by_columns", cholesky_solve: "_solve_by_columns"}
    assert pieces.get(op, "_invert_by_columns") in little_room


@every_function
def test_a_float32_result_is_not_rounded_between_pieces(card, little_room, op):
    tensors = operands(op, 90, dtype=BF16)[0]
    assert_close(op(*(x.to(card) for x in tensors), out_dtype=F32), PLAIN[op](*(x.double() for x in tensors)))


@pytest.mark.sampled
@every_function
@pytest.mark.parametrize("batches", [((37,), (37,)), ((3, 1), (3, 11)), ((), (5, 9))], ids=str)
def test_a_batch_is_solved_in_runs(card, little_room, op, batches):
    tensors = operands(op, 19, 33, batches if op in (trsm, cholesky_solve) else batches[::-1], BF16)[0]
    assert_close(op(*(x.to(card) for x in tensors)), PLAIN[op](*(x.double() for x in tensors)))
    assert little_room.count("_plan_whole") > 1


def test_a_solve_in_pieces_may_overwrite_its_right_side(card, little_room):
    a, b = operands(trsm, 80, 70, dtype=BF16)[0]
    expected, b = PLAIN[trsm](a.double(), b.double(), alpha=0.5), b.to(card)
    assert_close(trsm(a.to(card), b, alpha=0.5, out=b), expected)


@pytest.mark.parametrize(("n", "count"), [(19, 50), (90, 1)])
def test_info_counts_across_pieces(card, little_room, n, count):
    for first in (0, 7, n // 2, n - 1):
        orders = list(itertools.islice(itertools.cycle((first, 0, n)), count))
        a = well_conditioned(count, n).to(BF16)
        for matrix, order in zip(a, orders, strict=True):
            if order:
                matrix[order - 1, order - 1] = NAN
        assert cholesky_ex(a.to(card))[1].tolist() == orders


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "n", "columns", "batch"),
    [
        (trsm, 5001, 1, ()),
        (trsm, 4500, 5000, ()),
        (trsm, 300, 40, (500,)),
        (trtri, 4500, 0, ()),
        (cholesky, 5001, 0, ()),
        (cholesky, 200, 0, (700,)),
        (cholesky_solve, 4096, 16, (2,)),
        (cholesky_inverse, 4500, 0, ()),
    ],
)
def test_large_calls_stay_within_their_memory(op, n, columns, batch):
    with torch.device("cuda"):
        tensors = operands(op, n, columns, (batch, batch), BF16)[0]
    torch.cuda.reset_peak_memory_stats()
    result = op(*tensors)
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"] <= result.nbytes + 2**26
    assert_close(result, PLAIN[op](*(x.double() for x in tensors)))
