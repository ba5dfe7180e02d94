"""What is special to complex products: `herk`, conjugated views, and the kernels that serve large ones."""

import functools
import math
from dataclasses import replace

import pytest
import torch

import trimat_cutlass as tc
from tests.products.test_kernels import HOPPER, assert_all_right, cases_for, launch
from tests.support import product_ops
from tests.support.host_card import execute
from tests.support.product_cases import DENSE, OPERAND, RESULT, SYMMETRIC, Case
from tests.support.product_harness import find_fault, problem_of, tensors_of
from tests.support.product_ops import NAN, assert_same, make, wide
from trimat_cutlass._plan.builder import Builder
from trimat_cutlass._products import pieces
from trimat_cutlass._products.dispatch import KERNELS, PRODUCTS
from trimat_cutlass._products.kernels import cutlass
from trimat_cutlass._products.problem import SPARE_BYTES
from trimat_cutlass._torch import call_cache

C64, C128 = torch.complex64, torch.complex128


def explained(op, *tensors):
    return tc.explain(op, *tensors, arch="sm_90")


@pytest.mark.parametrize("view", [torch.clone, torch.adjoint], ids=["plain", "adjoint"])
def test_herk_is_hermitian_bit_for_bit_and_reads_no_more_of_c_than_counts(target, view):
    a, c = torch.randn(2, 37, 37, dtype=C64, device=target)
    a, spoiled = view(a), c.masked_fill(torch.ones_like(c, dtype=torch.bool).triu(1), NAN)
    spoiled.diagonal().imag.fill_(NAN)
    result = tc.herk(a, spoiled, alpha=0.3, beta=-2)
    assert torch.equal(result, result.mH)
    torch.testing.assert_close(result.cpu(), product_ops.herk(wide(a), wide(c), 0.3, -2).to(C64))
    assert tc.verify(tc.herk, a, spoiled, alpha=0.3, beta=-2).mismatches == 0
    assert torch.equal(tc.herk(a, spoiled, alpha=0.3, beta=-2, out=spoiled), result)


def test_a_conjugated_view_is_read_in_place(host_card):
    a, b, c = make([(5, 5)] * 3, C64)
    assert_same(tc.gemm(a.mH, b, c.conj()), wide(a).mH @ wide(b) + wide(c).conj())
    assert_same(tc.gemm(a.mT, b, c.conj()), wide(a).mT @ wide(b) + wide(c).conj())
    assert [(p.a.conj, p.b.conj, p.c.conj) for p in host_card.launched] == [(1, 0, 1), (0, 0, 1)]


@pytest.mark.parametrize("upper", [False, True])
def test_a_plan_for_plain_scalars_is_not_used_for_others(target, upper):
    a, b, out = make([(9, 9)] * 3, C64, target)
    kernel = "as_real" if call_cache.card_of(target) else None
    for alpha, fill in ((2.0, 0.0), (2.0, 3.0), (2 - 1j, 0.0), (2 + 0j, 3.0), (1j, 3.0)):
        options = {"alpha": alpha, "fill": fill, "upper": upper, "diagonal": 2}
        tc.gemmt(a, b, **options, out=out.fill_(NAN), kernel=kernel)
        assert_same(out, product_ops.gemmt(wide(a), wide(b), **options))


@pytest.mark.parametrize(
    "case",
    [
        Case(C64, DENSE, 70, 150, 90, "crr", c="row", conj="bc", imaginary=(False, True)),
        Case(C64, SYMMETRIC, 50, 50, 150, "rcr", c="d", hermitian=True),
        Case(C64, RESULT, 50, 60, 150, "ccr", diagonal=3, fills=True, imaginary=(True, False)),
        Case(C64, OPERAND, 150, 40, 150, "rrc", upper=True, unit=True, conj="a"),
        Case(C64, OPERAND, 130, 130, 130, b_upper=True, conj="b"),
    ],
    ids=str,
)
def test_as_real_goes_by_pieces_within_the_spare_memory(host_card, monkeypatch, case):
    monkeypatch.setattr(pieces, "_LEAST_SPLIT", 64)
    tensors = tensors_of(case, "cpu")
    p = problem_of(case, tensors)
    p = replace(p, spare_bytes=PRODUCTS.choose(p, HOPPER, "as_real").plan.workspace_bytes * 0.7)
    builder = Builder(HOPPER, p.POINTERS, p.SCALARS)
    next(KERNELS["as_real"].candidates(p, HOPPER, lambda: math.inf)).plan(p, builder)
    plan = builder.finish()
    assert sum(x.program.entry == "trimat_as_real" for x in plan.launches) > 1

    def run(tensors, alpha, beta, fill):
        execute(plan, tensors, alpha.real, alpha.imag, beta.real, beta.imag, fill)

    assert find_fault(case, tensors, run) is None


@pytest.mark.parametrize("kernel", ["as_real", "cutlass_sm80", "sm80_small", "direct"])
@pytest.mark.parametrize(
    "target",
    ["host_card", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.exhaustive])],
    indirect=True,
)
def test_a_step_may_store_the_conjugate_of_its_result(target, kernel):
    a, b, c, d = make([(40, 40)] * 4, C64, target)
    tensors = {"a": a, "b": b, "c": c, "d": d.fill_(NAN).conj()}
    p = problem_of(Case(C64, DENSE, 40, 40, 40), tensors)
    launch(kernel, call_cache.card_of(target), p)(tensors, 2.0, -1.0, 0.0)
    assert_same(d, (2 * wide(a) @ wide(b) - wide(c)).conj().resolve_conj())


@pytest.mark.parametrize("layouts", ["rcr", "crc"])
@pytest.mark.parametrize("b_upper", [False, True])
def test_cutlass_multiplies_two_triangles_from_a_masked_copy(host_card, layouts, b_upper):
    case = Case(C128, OPERAND, 37, 37, 37, layouts, batches=((2,), ()), b_upper=b_upper)
    cases = [case._replace(conj=conj) for conj in ("a", "b")]
    assert_all_right(cases, "cpu", functools.partial(launch, "cutlass_sm90", HOPPER))


def test_large_complex128_gets_cutlass_s_plans_and_no_copy():
    z = torch.empty(2048, 2048, dtype=C128, device="meta")
    calls = {"gemm": (z.mH, z), "trmm": (z.conj(), z), "syrk": (z,), "herk": (z,)}
    for name, tensors in calls.items():
        plan = explained(getattr(tc, name), *tensors)._choice.plan
        assert f"z1684{name}" in plan.main.program.label and plan.workspace_bytes == 0


@pytest.mark.parametrize("op", [tc.gemm, tc.trmm, tc.trtrmm, tc.gemmt, tc.syrk, tc.herk])
def test_large_complex64_gets_the_real_engines_and_a_bounded_workspace(op):
    z = torch.empty(6000, 6000, dtype=C64, device="meta")
    found = explained(op, *[z.mH, z][: 1 if op in (tc.syrk, tc.herk) else 2])
    assert found.kernel == "as_real" and found._choice.plan.workspace_bytes <= SPARE_BYTES


# Most cases of test_kernels.py are small, and get the smallest tile.
LARGER_TILES = [(key, tile) for key, tiles in cutlass.TILES.items() for tile in tiles[:-1]]


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(("key", "tile"), LARGER_TILES, ids=[f"{x[1]}-{y.block}" for x, y in LARGER_TILES])
def test_each_tile_of_cutlass_matches_float64(monkeypatch, key, tile):
    monkeypatch.setitem(cutlass.TILES, key, (tile,))
    kernel, card = f"cutlass_sm{key[0]}", call_cache.card_of(torch.device("cuda", 0))
    if card.capability < key[0]:
        pytest.skip(f"{kernel} does not run on sm_{card.capability}")
    cases = cases_for(kernel, key[1], card)
    assert len(cases) >= 8
    assert_all_right(cases, "cuda", functools.partial(launch, kernel, card))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["as_real", pytest.param("cutlass_sm80", marks=pytest.mark.exhaustive)])
def test_a_long_complex64_sum_of_one_sign_does_not_drift(kernel):
    a = torch.rand(512, 16384, dtype=C64, device="cuda")
    exact = a.to(C128) @ a.to(C128).mH
    ours, theirs = ((x - exact).abs().max() for x in (tc.herk(a, kernel=kernel), a @ a.mH))
    assert ours <= max(2 * theirs, 2**-20 * exact.abs().max())
