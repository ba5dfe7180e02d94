"""The product kernels' own CUDA text, run thread by thread on the CPU."""

import functools
import itertools
import re

import pytest
import torch

from tests.products.test_kernels import HOPPER, assert_all_right, launch, served
from tests.support.product_cases import DENSE, MIRRORED, OPERAND, RESULT, SYMMETRIC, Case
from trimat_cutlass._plan.kernel import TorchKernel, dtype_name
from trimat_cutlass._products.dispatch import KERNELS

BF16, F32, F64, C64 = torch.bfloat16, torch.float32, torch.float64, torch.complex64
CARD = HOPPER._replace(sm_count=3)  # so that a persistent block takes several tiles
ENGINES = ("sm90", "sm80")
OWN_KERNELS = [
    name for name, x in KERNELS.items() if not isinstance(x, TorchKernel) and "cutlass" not in name
]


def all_cases(dtype):
    """Most have one layout, since each is a program. The first of every three runs again with NaN and Inf."""
    case = functools.partial(Case, dtype, layouts="rcr")
    return [
        case(OPERAND, 136, 40, 136, unit=True),
        case(RESULT, 136, 136, 24, fills=True),
        case(SYMMETRIC, 72, 72, 40, c="d"),
        case(OPERAND, 67, 1, 150, upper=True, diagonal=9, placements=("odd",) * 3),
        case(RESULT, 72, 136, 8, diagonal=37, c="row-major"),
        case(DENSE, 8, 8, 4104, c="row"),
        case(OPERAND, 72, 24, 72, layouts="crr", upper=True, diagonal=-1, batches=((), (2,))),
        case(DENSE, 3, 72, 200, layouts="rrr", integers=False),
        case(MIRRORED, 17, 17, 5, upper=True, batches=((3,), (3,))),
        case(RESULT, 65, 65, 16, batches=((2,), (2,))),
        case(SYMMETRIC, 136, 136, 72),
    ]


def conjugated_cases(dtype):
    case = functools.partial(Case, dtype, layouts="rcr")
    return [
        case(OPERAND, 40, 9, 40, unit=True, conj="a"),
        case(RESULT, 40, 40, 24, c="d", conj="b", hermitian=True),
        case(SYMMETRIC, 33, 33, 17, layouts="rcc", c="odd", conj="ac", hermitian=True),
        case(DENSE, 5, 3, 4104, c="row", conj="abc"),
        case(SYMMETRIC, 8, 8, 2056, conj="a"),
        case(OPERAND, 20, 20, 20, upper=True, b_upper=False, conj="b"),
    ]


def cases_for(kernel, dtype):
    return list(served(kernel, conjugated_cases(dtype) if dtype.is_complex else all_cases(dtype), CARD))


def is_tile(kernel):
    return re.search(r"\dx\d", kernel) is not None


def pairs():
    """By default the engines run in three dtypes, the other kernels in one, on the tiles that they choose."""
    for kernel in OWN_KERNELS:
        count = 3 if kernel in ENGINES else 0 if is_tile(kernel) else 1
        dtypes = [dtype for dtype in (BF16, F32, F64) if cases_for(kernel, dtype)]
        for index, dtype in enumerate(dtypes):
            marks = [pytest.mark.exhaustive] * (index >= count)
            yield pytest.param(kernel, dtype, marks=marks, id=f"{kernel}-{dtype_name(dtype)}")
        if not is_tile(kernel) and cases_for(kernel, C64):
            yield pytest.param(kernel, C64, marks=pytest.mark.exhaustive, id=f"{kernel}-complex64")


PAIRS = list(pairs())


def test_every_kernel_has_cases():
    assert {pair.values[0] for pair in PAIRS} >= set(itertools.filterfalse(is_tile, OWN_KERNELS))


@pytest.mark.parametrize(("kernel", "dtype"), PAIRS)
def test_a_kernel_computes_the_product(host_threads, kernel, dtype):
    assert_all_right(cases_for(kernel, dtype), "cpu", functools.partial(launch, kernel, CARD))
