"""`sm90_symmetric`: its packed diagonals, and the addend and the shift that only steps of a plan ask for."""

import itertools
import re

import pytest
import torch

import trimat_cutlass as tc
from tests.support.host_card import execute
from tests.support.host_kernels import config_of
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._jit.toolchain import compile_program
from trimat_cutlass._plan.builder import Builder
from trimat_cutlass._plan.matrix import Matrix
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.kernels import symmetric
from trimat_cutlass._products.problem import Product, Structure
from trimat_cutlass._torch import call_cache

ALPHA = 0.25
TILES = symmetric.TILES["16-bit"]
each_tile = pytest.mark.parametrize(
    "tile", [x for x in TILES if not x.is_lone], ids=lambda tile: str(tile.rows)
)


def work_of(card, tile, a, b, d, addend=0.0, diagonal=0.0):
    left, right, result = (Matrix.of(slot, x[None, None]) for slot, x in zip("abd", (a, b, d), strict=True))
    scalars, c = (ALPHA, 0.0, ALPHA * addend, 0.0, 0.0), left if addend else None
    structure = Structure.SYMMETRIC if b.data_ptr() == a.data_ptr() and not addend else Structure.MIRRORED
    p = Product(structure, left, right, c, result, (1, 1, len(d)), scalars=scalars, shift=diagonal)
    builder = Builder(card, ("a", "b", "d"), ())
    PRODUCTS.add(p, builder, f"sm90_symmetric_{tile.rows}x{tile.cols}")
    return builder.finish()


def check_product(tile, a, b, addend=0.0, diagonal=0.0):
    """Small integers make every sum exact, so the result must be the reference's, bit for bit."""
    count, n, _ = a.shape
    guarded = torch.full((count + 2, n, n), torch.nan, dtype=torch.float16, device=a.device)
    d = guarded[1:-1]
    execute(work_of(call_cache.card_of(a.device), tile, a, b, d, addend, diagonal), {"a": a, "b": b, "d": d})
    exact = ALPHA * (a.double() @ b.double() + (addend * a.double() if addend else 0))
    exact = exact.tril() + exact.tril(-1).mT + diagonal * torch.eye(n, device=a.device)
    torch.testing.assert_close(d, exact.half(), rtol=0, atol=0)
    assert guarded[0].isnan().all() and guarded[-1].isnan().all()


def integers(*shape, device):
    return torch.randint(-3, 4, (2, *shape), device=device, dtype=torch.float16)


def sizes_around(tile, device):
    """Counts and sides. On the GPU, some give each block more tiles than it plans at once."""
    sides = [8, 56, 72, tile.rows, tile.rows + 8, 2 * tile.rows - 56]
    many = [(3, 1032), (2, 3136), (100, 2 * tile.rows + 8), (9000, 24)] if device.type == "cuda" else []
    return [(1 + index % 3, side) for index, side in enumerate(sides)] + many


@each_tile
def test_the_addend_and_the_diagonal(tile, hopper):
    for count, n in sizes_around(tile, hopper):
        a, b = integers(count, n, n, device=hopper)
        check_product(tile, a, b.mT, addend=-2.5, diagonal=7.0)


@pytest.mark.sampled(at_most=1)
@each_tile
def test_so_they_are_thread_by_thread(tile, host_threads):
    host_threads.card = host_threads.card._replace(sm_count=2)
    a, b = integers(2, tile.rows + 8, tile.rows + 8, device="cpu")
    check_product(tile, a, b.mT, addend=-2.5, diagonal=7.0)


@pytest.fixture(params=[x for x in TILES if x.packs_diagonal], ids=lambda tile: str(tile.rows))
def packing(request, monkeypatch):
    monkeypatch.setitem(symmetric.TILES, "16-bit", (request.param,))
    return request.param


@pytest.mark.sampled("packing")
@pytest.mark.parametrize(("is_tall", "n"), [(False, 584), (True, 456)])
def test_a_packed_diagonal_thread_by_thread(packing, is_tall, n, host_threads):
    host_threads.card = host_threads.card._replace(sm_count=3)
    a, _ = integers(1, 72, n, device="cpu").mT if is_tall else integers(1, n, 72, device="cpu")
    check_product(packing, a, a.mT, diagonal=7.0)


@pytest.mark.parametrize("is_tall", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_packed_diagonal(packing, is_tall, hopper):
    for count, n in [(2, 392), *[(1, 768), (2, 264), (3, 904), (40, 584)] * (hopper.type == "cuda")]:
        a, _ = (
            integers(count, 904, n, device=hopper).mT if is_tall else integers(count, n, 904, device=hopper)
        )
        check_product(packing, a, a.mT, diagonal=7.0)


@each_tile
@pytest.mark.parametrize("is_tall", [False, True])
def test_long_sums_in_both_layouts(tile, is_tall, hopper):
    for count, n in sizes_around(tile, hopper):
        k = 1096 if count < 100 else 40
        a, b = integers(count, k, n, device=hopper).mT if is_tall else integers(count, n, k, device=hopper)
        check_product(tile, a, b.mT)


def test_syrk_has_a_plan_at_every_small_order():
    for n, k, adds in itertools.product((1, 7, 64, 131, 256, 264, 328, 517, 768), (1, 72, 1032), (0, 1)):
        a, c = (torch.empty(n, cols, dtype=torch.float16, device="meta") for cols in (k, n))
        for kernel in None, *["sm90_symmetric_64x64"] * (not adds and n % 8 == k % 8 == 0):
            assert tc.explain(tc.syrk, a, *[c] * adds, kernel=kernel, arch="sm_90").kernel


@pytest.mark.exhaustive
@each_tile
@pytest.mark.parametrize(("is_tall", "addend"), [(False, 1.0), (True, 0.0)])
def test_it_compiles_to_fast_code_that_fits(tile, is_tall, addend):
    card, x = Card.typical(90), torch.empty(1, 512, 512, dtype=torch.float16, device="meta")
    a = x.mT if is_tall else x
    launch = work_of(card, tile, a, a.mT, x, addend).main
    log = compile_program(launch.program, card.arch).log
    assert not re.search(r"\b[1-9]\d* bytes spill|instructions are serialized|setmaxnreg.*ignored", log), log
    # The warpgroups trade registers, and would wait forever for more than the block has.
    config, warpgroups = config_of(launch.program), launch.threads // 128
    producer, consumer = config["kProducerRegisters"], config["kConsumerRegisters"]
    assert producer + consumer * (warpgroups - 1) <= warpgroups * int(re.search(r"Used (\d+) reg", log)[1])
