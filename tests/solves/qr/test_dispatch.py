"""The plans of QR, made without a card: their kernels, launches, workspace and programs."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.test_compile import check_own_programs
from trimat_cutlass._jit.spec import Card

F32, F64 = torch.float32, torch.float64
CALLS = ["reduced", "complete", "r", "geqrf", "householder_product", "lstsq"]


def explain(call, shape, dtype=F32, arch="sm_90", kernel=None):
    a, options = torch.empty(shape, dtype=dtype, device="meta"), {"arch": arch, "kernel": kernel}
    if call == "lstsq":
        return tc.explain(tc.lstsq, a, a.new_empty(*shape[:-1], 2), **options)
    if call == "householder_product":
        a = a.mT if shape[-2] < shape[-1] else a
        return tc.explain(tc.householder_product, a, a.new_empty(*shape[:-2], a.shape[-1]), **options)
    return tc.explain(tc.geqrf, a, **options) if call == "geqrf" else tc.explain(tc.qr, a, call, **options)


def launches(*call, **options):
    return explain(*call, **options)._choice.plan.launches


@pytest.mark.parametrize(
    ("call", "shape", "kernel", "count"),
    [
        ("reduced", (1024, 32, 16), "small", 1),
        ("householder_product", (64, 64), "small", 1),
        ("geqrf", (65, 4), "blocked", 1),
        ("geqrf", (32, 129), "small", 2),
        ("geqrf", (33, 129), "blocked", 2),
        ("geqrf", (23, 130, 700), "blocked", 2),
        ("reduced", (1024, 1024), "blocked", 3),
        ("reduced", (100_000, 4), "blocked", 4),
    ],
)
def test_the_default_kernel_and_its_launches(call, shape, kernel, count):
    assert (explain(call, shape).kernel, len(launches(call, shape))) == (kernel, count)


def test_cutlass_sm80_has_all_the_products():
    labels = [x.program for x in launches("reduced", (300, 200), kernel="cutlass_sm80")]
    assert any(x.needs_cutlass for x in labels)
    assert not [x.entry for x in labels if "sm90" in x.entry]


@pytest.mark.sampled(at_most=3)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
def test_the_workspace_is_at_most_the_results_or_a_copy_and_64_mb(call, dtype, arch):
    shapes = [
        (4095, 4095),
        (8000, 8193),
        (21, 10**7),
        (3, 5001, 2001),
        (512, 301, 301),
        (2**17, 65, 9),
        (10**7 + 1, 20),
        (300, 10**5 + 1),
    ]
    for shape in shapes:
        *batch, m, n = shape
        k, matrices = min(m, n), batch[0] if batch else 1
        if call == "complete" and m > 10**5:
            continue
        entries = {"reduced": k * (m + n), "complete": m * (m + n), "lstsq": m * (n + 2) + 2 * n}.get(
            call, m * n
        )
        plan = explain(call, shape, dtype, arch)._choice.plan
        assert plan.workspace_bytes <= matrices * entries * dtype.itemsize + 64 * 10**6, shape
        assert len(plan.launches) < 2000, shape


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_every_program_compiles_within_the_card_s_limits_and_does_not_spill(capability):
    card, found = Card.typical(capability), {}
    shapes = [(4, 4), (64, 64), (99, 4), (128, 32), (2048, 8), (4096, 8), (5000, 600)]
    for shape, dtype in itertools.product(shapes, (F32, F64)):
        own = launches("reduced", shape, dtype, card.arch)
        found |= {x.program: x for x in own if "solve_qr" in x.program.entry}
        found |= {x.program: x for x in launches("r", (9, 1), dtype, card.arch)}
    assert len(found) == 18
    check_own_programs(found.values(), card)
