"""A float64 product that asks for two levels gets them, from either engine."""

from dataclasses import replace

import pytest
import torch

from tests.products.test_kernels import HOPPER, assert_all_right, launch
from tests.support.product_cases import DENSE, OPERAND, RESULT, Case
from tests.support.product_harness import problem_of
from trimat_cutlass._products.dispatch import PRODUCTS

F64 = torch.float64
CASES = [
    Case(F64, DENSE, 40, 72, 200, layouts="rcr"),
    Case(F64, RESULT, 40, 40, 136, layouts="rcr", upper=True),
    Case(F64, OPERAND, 152, 24, 152, layouts="rcr"),
]
KERNELS = ["sm90_64x64", "sm80_64x64"]


@pytest.fixture(params=["host_threads", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "host_threads":
        request.getfixturevalue("host_threads")
    return "cuda" if request.param == "cuda" else "cpu"


def in_two_levels(kernel, p):
    return launch(kernel, HOPPER, replace(p, two_levels=True))


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_product_is_right(device, kernel):
    assert_all_right(CASES, device, lambda p: in_two_levels(kernel, p))


@pytest.mark.parametrize("kernel", KERNELS)
def test_small_terms_are_not_lost_behind_a_large_one(device, kernel):
    """In one level, each of them is rounded away."""
    case = Case(F64, DENSE, 8, 8, 256, layouts="rcr")
    a, b, d = (torch.ones(8, cols, dtype=F64, device=device) for cols in (256, 256, 8))
    a[:, 1:64], a[:, 64:] = 0, 2**-57
    tensors = {"a": a, "b": b.mT, "c": None, "d": d}
    in_two_levels(kernel, problem_of(case, tensors))(tensors, 1.0, 0.0, 0.0)
    assert (d == 1 + 192 * 2**-57).all()


def test_the_default_is_an_engine_with_room_for_them():
    for m, k in ((64, 200), (256, 512), (4096, 4096)):
        a, d = (torch.empty(m, cols, dtype=F64, device="meta") for cols in (k, m))
        p = problem_of(Case(F64, DENSE, m, m, k), {"a": a, "b": a.mT, "c": None, "d": d})
        main = PRODUCTS.choose(replace(p, two_levels=True), HOPPER).plan.main.program
        assert "long" in main.label and "128x128" not in main.label
