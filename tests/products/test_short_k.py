"""`sm90_short_k` where a block has many runs, which only large calls give it on a whole card."""

import functools

import pytest
import torch

from tests.products.test_kernels import HOPPER, assert_all_right, launch
from tests.support.product_cases import DENSE, RESULT, Case
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.kernel import dtype_name
from trimat_cutlass._products.kernels import short_k

BF16, F32 = torch.bfloat16, torch.float32


def cases(dtype):
    """All are one program. The diagonals cut panels on either side, or leave whole runs to `fill`."""
    case = functools.partial(Case, dtype, RESULT, k=40, layouts="rcr")
    return [
        case(m=392, n=264, diagonal=-5, batches=((2,), (2,))),
        case(m=257, n=392, upper=True, diagonal=37, placements=("padded",) * 3),
        case(m=264, n=264, upper=True, diagonal=130, fills=True),
        case(m=264, n=136, diagonal=-131, fills=True, integers=False),
        case(m=9, n=8, batches=((3, 1), (1, 23))),  # more tiles for a block than a warp has lanes
        case(m=136, n=136, diagonal=-136),
        case(m=72, n=264)._replace(structure=DENSE),
    ]


def hopper():
    card = Card.of_device(torch.cuda.current_device())
    if card.capability != HOPPER.capability:
        pytest.skip("sm90_short_k needs Hopper")
    return card


def check(monkeypatch, dtype, chunk, card, device):
    monkeypatch.setattr(short_k, "_chunk_tiles", lambda p: chunk)
    run = functools.partial(launch, "sm90_short_k", card._replace(sm_count=2))
    assert_all_right(cases(dtype), device, run)


@pytest.mark.parametrize(
    ("dtype", "chunk"), [(BF16, 2), pytest.param(F32, 3, marks=pytest.mark.exhaustive)], ids=str
)
def test_runs_cover_the_result(host_threads, monkeypatch, dtype, chunk):
    check(monkeypatch, dtype, chunk, HOPPER, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32], ids=dtype_name)
def test_runs_cover_the_result_on_the_gpu(monkeypatch, dtype):
    for chunk in (1, 3, 8):
        check(monkeypatch, dtype, chunk, hopper(), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(BF16, RESULT, 2056, 2312, 200, "crr", fills=True, wide=True),
        Case(F32, DENSE, 2056, 2312, 64, "rcr"),
    ],
    ids=lambda case: dtype_name(case.dtype),
)
def test_a_is_read_before_its_stage_is_filled_again(case):
    """With few blocks, loads come from L2 while stores still crowd shared memory's queue."""
    cases = [case._replace(batches=((2,), (2,)))] * 12
    assert_all_right(cases, "cuda", functools.partial(launch, "sm90_short_k", hopper()._replace(sm_count=3)))
