"""Which calls the CUTLASS plans and the trimat steps take, and what they emit. No GPU is needed."""

import pytest
import torch

from tests.support.product_cases import DENSE, OPERAND, PLANS, RESULT, Case, plan_cases
from tests.support.product_harness import problem_of, tensors_of
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._products.dispatch import PRODUCTS


def choose(case, kernel, capability=90):
    return PRODUCTS.choose(problem_of(case, tensors_of(case, "meta")), Card.typical(capability), kernel)


@pytest.mark.parametrize(("m", "n"), [(128, 128), (129, 1), (4096, 4096)])
def test_column_major_float64_gets_the_classic_instance(m, n):
    source = choose(Case(torch.float64, OPERAND, m, n, m, "ccc"), "cutlass_sm80").source
    assert "using Plan = Operation_cutlass_tensorop_d884trmm_64x64_16x5_nn_ls_l_nu_align1::" in source
    for part in ("GemmShape<32, 32, 16>", "GemmShape<8, 8, 4>", "OnlyAlphaScaling"):
        assert part in source


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("tf32", [False, True])
def test_plans_use_plain_tf32_only_where_allowed(dtype, tf32):
    text = choose(Case(dtype, DENSE, 64, 64, 64, tf32=tf32), "cutlass_sm80").plan.main.program.text
    assert ("FastF32" in text) != tf32


def test_plans_fit_the_smallest_shared_memory():
    cases = [(kernel, group[0]) for kernel, dtype in PLANS for group in plan_cases(kernel, dtype)]
    largest = max(
        choose(case._replace(placements=("tight",) * 3), k).plan.main.shared_bytes for k, case in cases
    )
    assert largest <= Card.typical(86).shared_bytes


@pytest.mark.parametrize(
    ("kernel", "capability", "case", "reason"),
    [
        ("cutlass_sm90", 100, Case(torch.float64, DENSE, 8, 8, 8), "Hopper"),
        ("cutlass_sm90", 90, Case(torch.float32, DENSE, 8, 8, 8), "does not take float32"),
        ("cutlass_sm80", 80, Case(torch.float32, RESULT, 8, 8, 8), "triangular result"),
        ("cutlass_sm80", 80, Case(torch.bfloat16, OPERAND, 8, 8, 8), "no TRMM for 16-bit"),
        ("cutlass_sm80", 80, Case(torch.float16, DENSE, 2, 4, 3), "16-byte"),
        ("cutlass_sm80", 80, Case(torch.float64, DENSE, 8, 8, 8, placements=("strided",) * 3), "contiguous"),
        ("cutlass_sm80", 80, Case(torch.float64, DENSE, 2**30, 2, 2), "sizes up to"),
        ("tri_shared", 90, Case(torch.float64, RESULT, 8, 8, 8, "rcr"), "does not take float64"),
        (
            "tri_shared",
            90,
            Case(torch.float32, OPERAND, 8, 8, 8, "rcr"),
            "does not take a triangular operand",
        ),
        ("tri_shared", 90, Case(torch.float32, RESULT, 8, 8, 8, "rrr"), "along the head"),
    ],
)
def test_refusal_says_why(kernel, capability, case, reason):
    with pytest.raises(ValueError, match=reason):
        choose(case, kernel, capability)
