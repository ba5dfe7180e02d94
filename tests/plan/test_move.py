"""The kernel that copies a band between layouts and types, on the CPU's threads and on a GPU."""

import itertools
import math

import pytest
import torch

from tests.support.host_card import execute
from tests.support.host_threads import run_threads
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.builder import Builder
from trimat_cutlass._plan.matrix import Matrix
from trimat_cutlass._plan.move import move

BATCH = (1, 2, 3)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("host_card").driver.on_launch = run_threads
    return request.param


@pytest.mark.parametrize(
    ("source_type", "target_type"),
    [(torch.bfloat16, torch.float32), (torch.complex128, torch.complex128)],
    ids=str,
)
def test_a_transposing_copy_writes_its_band_and_nothing_else(device, source_type, target_type):
    sizes, bands = ((17, 17), (32, 64), (70, 33), (40, 5)), (None, (-99, 0), (1, 99), (-35, -2))
    for (rows, cols), band, to_columns in itertools.product(sizes, bands, (False, True)):
        source = torch.randn(*BATCH, cols, rows, device=device, dtype=source_type).mT.conj()
        padded = torch.full((*BATCH, rows + 1, cols + 1), math.nan, device=device, dtype=target_type)
        expected = padded.clone()
        low, high = band or (-rows, cols)
        wanted = torch.ones(rows, cols, dtype=torch.bool, device=device).triu(low).tril(high)
        expected[..., :-1, 1:] = torch.where(wanted, source.to(target_type), math.nan)
        tensors = {"source": source, "target": padded[..., :-1, 1:]}
        if to_columns:
            tensors, band = {slot: x.mT for slot, x in tensors.items()}, band and (-high, -low)

        builder = Builder(Card.typical(90), tuple(tensors), ())
        move(builder, *itertools.starmap(Matrix.of, tensors.items()), BATCH, band)
        work = builder.finish()
        assert work.launches[0].program.label.endswith("turned") == (cols > 5)
        execute(work, tensors)
        torch.testing.assert_close(padded, expected, rtol=0, atol=0, equal_nan=True)
