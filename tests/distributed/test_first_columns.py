"""The kernel that takes a factor's first columns from a rank's rows, on the emulator and the GPU."""

import pytest
import torch

from tests.distributed.support import random, widest
from tests.support.exhaustive import only_exhaustive
from tests.test_compile import HOPPER, SLOW_CODE, ptxas_report
from trimat_cutlass._distributed.first_columns import DTYPES, program_for, subtract_in_order
from trimat_cutlass._solves.kernels.trailing_update import depth_for

EVERY_TYPE = [DTYPES[0], *map(only_exhaustive, DTYPES[1:])]


@pytest.fixture
def card(device, request):
    if device.type == "cpu":
        request.getfixturevalue("host_threads")
    return device


@pytest.mark.parametrize("dtype", EVERY_TYPE, ids=str)
def test_it_changes_only_its_triangle(card, dtype):
    for rows, cols, terms, diagonal, by_columns in (
        (70, 200, depth_for(dtype), 59, False),
        (131, 65, 3, -2, True),
        (9, 5, 1, 4, False),
    ):
        # Small integers add up exactly.
        a, b, c = (random(2, *x, dtype=dtype) * 4 for x in ((rows, terms), (cols, terms), (rows, cols)))
        for x in (a, b, c):
            (torch.view_as_real(x) if dtype.is_complex else x).round_()
        found = (c.mT.contiguous().mT if by_columns else c.clone()).to(card)
        subtract_in_order(a.to(card), b.to(card).mH, found, diagonal)
        assert torch.equal(found.cpu(), c - (a @ b.mH).tril(diagonal))


def test_it_rounds_only_what_remains(card):
    a = torch.cat([1 + torch.rand(64, 1), 1e-3 * torch.randn(64, 31)], 1)
    c = (widest(a) @ widest(a).mT).float()
    found = c.clone().to(card)
    subtract_in_order(a.to(card), a.to(card).mT, found, 64)
    error = widest(found) - (widest(c) - widest(a) @ widest(a).mT)
    assert error.abs().max() < 1e-3 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("dtype", EVERY_TYPE, ids=str)
def test_it_compiles_without_spills(dtype):
    for arch in ("sm_80", HOPPER.arch):
        assert not SLOW_CODE.search(ptxas_report(program_for(dtype), arch))
