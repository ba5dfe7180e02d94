"""`sm90_fp16x3` and its guard, on data that is built to beat the guard."""

import math

import pytest
import torch

import trimat_cutlass as tc
from tests.products.test_kernels import HOPPER, assert_all_right, launch
from tests.support.host_card import execute
from tests.support.product_cases import DENSE, MIRRORED, OPERAND, RESULT, SYMMETRIC, Case
from tests.support.product_harness import sum_of_terms
from trimat_cutlass._products import dispatch, problem
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.kernels import fp16x3
from trimat_cutlass._products.problem import SPARE_BYTES, describe_product
from trimat_cutlass._torch import call_cache

KERNEL, F32, U = "sm90_fp16x3", torch.float32, 2.0**-24


@pytest.fixture(params=["host_threads", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "host_threads":
        request.getfixturevalue("host_threads")
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip(f"{KERNEL} needs Hopper")
    return "cuda" if request.param == "cuda" else "cpu"


def powers(count, span):
    return torch.linspace(-span, span, count).round().exp2()


def changed(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def lossy(a):
    """Every eighth row has one entry that FP16 cannot hold."""
    return changed(a, (slice(1, None, 8), 40), 1e-12)


def offsets(x):
    return torch.arange(x.shape[1]) - torch.linspace(0, x.shape[1] - 1, len(x)).round()[:, None]


def selection(a):
    return torch.eye(a.shape[1])[torch.randint(a.shape[1], (len(a),))]


def behind_a_peak(a, b, size, witness=0.0):
    """Every eighth row has equal entries that all round the same way, beside a peak that meets a zero."""
    a, b = torch.full_like(a, size), torch.full_like(b, 1.999)
    a[:, 0], a[:, 1], b[0] = 1, witness * a.shape[1], 0
    return a.where(torch.arange(len(a))[:, None] % 8 == 0, 1), b


# From two normal matrices: the operands, and whether the guard accepts their dense product.
DATA = {
    "normal": (lambda a, b: (a, b), True),
    "positive": (lambda a, b: (a.abs(), b.abs()), True),
    "half zeros": (lambda a, b: (a.relu(), b.relu()), None),
    "zero": (lambda a, b: (a * 0, lossy(b.mT).mT), True),
    "graded rows": (lambda a, b: (a * powers(len(a), 40)[:, None], b), True),
    "graded columns": (lambda a, b: (a, b * powers(b.shape[1], 40)), True),
    "graded k, a little": (lambda a, b: (a * powers(len(b), 3), b / powers(len(b), 3)[:, None]), True),
    "graded k, more": (lambda a, b: (a * powers(len(b), 8), b / powers(len(b), 8)[:, None]), None),
    "graded k": (lambda a, b: (a * powers(len(b), 30), b / powers(len(b), 30)[:, None]), False),
    "graded k, alike": (lambda a, b: (a / powers(len(b), 20), b / powers(len(b), 20)[:, None]), None),
    "heavy tails": (lambda a, b: (a / a.roll(1, 0), b / b.roll(1, 1)), None),
    "heavier tails": (lambda a, b: ((5 * a).exp(), (5 * b).exp()), False),
    "tiny entries": (lambda a, b: (lossy(a), b), True),
    "a huge entry": (lambda a, b: (changed(a, (-1, -1), 1e12), changed(b, (-1, -1), 0)), False),
    "a huge row": (lambda a, b: (changed(a, -1, a[-1] * 1e30), b), False),
    "a subnormal column": (lambda a, b: (a, changed(b, (..., -1), b[:, -1] * 1e-40)), False),
    "the least scales": (lambda a, b: (a * 2.0**-48, b * 2.0**-48), True),
    "the largest scales": (lambda a, b: (a * 2.0**46, b * 2.0**46), True),
    "a selection": (lambda a, b: (selection(a), b.sign() * (2 * b.clamp(-4, 4)).exp()), True),
    "a selection of tiny entries": (
        lambda a, b: (selection(a), changed(b, slice(1, None), b[1:] * 1e-11)),
        False,
    ),
    "banded": (lambda a, b: (a * (offsets(a).abs() < 3), b * (offsets(b).abs() < 3)), True),
    "a kernel matrix": (lambda a, b: ((-((offsets(a) / 4) ** 2)).exp(), b), False),
    "two kernel matrices": (lambda a, b: tuple((-((offsets(x) / 4) ** 2)).exp() for x in (a, b)), False),
    "the least that is held": (lambda a, b: behind_a_peak(a, b, 1.0007323 * 2.0**-26), True),
    "less than is held": (lambda a, b: behind_a_peak(a, b, 1.0007323 * 2.0**-33), False),
    "all lost, and just covered": (lambda a, b: behind_a_peak(a, b, 2.0**-50, 2.7 * 2.0**-24), True),
    "all lost, and not covered": (lambda a, b: behind_a_peak(a, b, 2.0**-50, 1.9 * 2.0**-24), False),
    "held entries that meet": (
        lambda a, b: (
            changed(a.sign() + a / 8, (..., 0), 2.0**24),
            changed(changed(b.sign() + b / 8, 0, 0), 1, 2.0**24),
        ),
        True,
    ),
    "Inf and NaN": (
        lambda a, b: (
            changed(lossy(a), (5, 3), -math.inf),
            changed(changed(b, (9, 2), math.nan), (50, 7), math.inf),
        ),
        True,
    ),
}


def run(structure, a, b, **flags):
    """The result, and whether the guard accepted. The buffer with its verdict is one of the test's."""
    d = torch.full((len(a), b.shape[1]), math.nan, device=a.device)
    plan = PRODUCTS.choose(describe_product(structure, a, b, None, d, **flags), HOPPER, KERNEL).plan
    others = dict(plan.workspace)
    slot = next(name for name in others if name.startswith("verdict"))
    words = torch.full((others.pop(slot).size // 4,), -1, dtype=torch.int32, device=a.device)
    plan = plan._replace(pointers=(slot, *plan.pointers), workspace=others)
    execute(plan, {"a": a, "b": b, "d": d, slot: words}, 1.0, 0.0, 0.0, 0.0, 0.0)
    return d, words[0].item() == 0


def operands(name, device):
    m, n, k = (520, 392, 2120) if device == "cuda" else (40, 36, 72)
    generator = torch.Generator().manual_seed(0)
    a, b = DATA[name][0](torch.randn(m, k, generator=generator), torch.randn(k, n, generator=generator))
    return a.to(device), b.to(device)


def worst_error(result, a, b, counts):
    """In units of u * |a| @ |b|, after what float32 itself may lose to underflow."""
    a, b, whole = a.double(), b.double(), torch.tensor(True, device=a.device)
    exact, magnitude = (sum_of_terms(x, y, counts, whole) for x, y in ((a, b), (a.abs(), b.abs())))
    same = (result == exact) | (result.isnan() & exact.isnan())
    errors = ((result - exact).abs() - len(b) * 2.0**-149).clamp(min=0)
    return torch.where(same | (errors == 0), 0, errors / (U * magnitude)).max().item()


def assert_accurate(result, a, b, counts=None):
    """Within `verify`'s 16, and one rounding for every 32 terms, which here is less than it allows."""
    counts = torch.ones_like(a, dtype=torch.bool) if counts is None else counts
    assert worst_error(result, a, b, counts) <= 16 + len(b) // 32


@pytest.mark.parametrize("name", DATA)
def test_every_element_is_accurate(device, name):
    a, b = operands(name, device)
    result, accepted = run(DENSE, a, b)
    assert DATA[name][1] in (None, accepted)
    assert_accurate(result, a, b)


@pytest.mark.sampled
@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("upper", [False, True])
def test_every_element_is_accurate_with_a_triangle(device, name, upper):
    a, b = operands(name, device)
    diagonal = len(b) - len(a) if upper else 0  # so that a row has a single term
    ones = torch.ones_like(a, dtype=torch.bool)
    counts = ones.triu(diagonal) if upper else ones.tril(diagonal)
    result, _ = run(OPERAND, a.where(counts, math.nan), b, upper=upper, diagonal=diagonal)
    assert_accurate(result, a, b, counts)


CASES = [
    Case(F32, DENSE, 136, 40, 552, layouts="crr", c="d", integers=False),
    Case(F32, DENSE, 9, 7, 2100, layouts="rcc", integers=False),
    Case(F32, DENSE, 33, 33, 33, batches=((2, 1), (1, 2))),
    Case(F32, OPERAND, 136, 40, 136, unit=True),
    Case(F32, OPERAND, 136, 40, 104, layouts="ccc", upper=True, diagonal=-5),
    Case(F32, RESULT, 136, 136, 40, fills=True, diagonal=-3),
    Case(F32, SYMMETRIC, 136, 136, 40, integers=False),
    Case(F32, MIRRORED, 72, 72, 40, c="row-major"),
]


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_threads_compute_the_product(host_threads, case):
    assert_all_right([case], "cpu", lambda p: launch(KERNEL, HOPPER._replace(sm_count=2), p))


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["normal", "graded rows", "graded k", "a huge entry", "Inf and NaN"])
@pytest.mark.parametrize("structure", [RESULT, SYMMETRIC], ids=lambda x: x.name)
def test_every_element_of_a_square_is_accurate(device, name, structure):
    a, _ = operands(name, device)
    result, _ = run(structure, a, a.mT)
    result = result if structure is SYMMETRIC else result.tril() + result.tril(-1).mT
    assert_accurate(result, a, a.mT)


def test_nan_changes_no_bit_of_other_rows_and_columns(device):
    a, b = operands("tiny entries", device)
    clean, _ = run(DENSE, a, b)
    spoiled, accepted = run(DENSE, changed(a, 0, math.nan), changed(b, (slice(5, None), 0), math.inf))
    assert accepted and torch.equal(spoiled[1:, 1:], clean[1:, 1:])


@pytest.mark.parametrize(
    ("rows", "k", "late", "accepted"),
    [(40, 64, 0, True), (41, 64, 0, False), (41, 4100, 0, True), (20, 64, 8, True), (21, 64, 8, False)],
)
def test_the_guard_refuses_rather_than_take_long(device, rows, k, late, accepted):
    """A row whose sample begins with eight zeros takes two rounds."""
    a, b = changed(torch.ones(rows, k, device=device), (..., 40), 1e-12), torch.ones(k, 8, device=device)
    result, verdict = run(DENSE, changed(a, (..., slice(late)), 0), b)
    assert verdict == accepted and (result == k - 1 - late).all()


@pytest.mark.parametrize(
    ("terms", "accepted"), [([40], True), ([40, 41], True), ([40, 552], False), ([40, 72, 104], False)]
)
def test_a_lone_small_entry_counts_for_its_own_block(device, terms, accepted):
    """The sample covers the loss of two blocks of terms. A warp measures three, 512 terms apart."""
    a, b = torch.ones(3, 1100, device=device), torch.ones(1100, 8, device=device)
    a[1, :32], a[1, terms] = 2.0**-21, 1e-12
    result, verdict = run(DENSE, a, b)
    assert verdict == accepted
    assert_accurate(result, a, b)


def test_one_matrix_of_a_batch_can_refuse(device):
    a, b = (
        torch.stack([x, y])
        for x, y in zip(*(operands(x, device) for x in ("normal", "graded k")), strict=True)
    )
    result = tc.gemm(a, b, kernel=KERNEL)
    assert_accurate(result[1], a[1], b[1])


@pytest.mark.parametrize("name", ["normal", "graded k"])
def test_both_kernels_split_k_alike(host_threads, name):
    a, b = DATA[name][0](torch.randn(8, 1100), torch.randn(1100, 8))
    launches = tc.explain(tc.gemm, a, b, kernel=KERNEL)._choice.plan.launches
    assert launches[-1].program.entry == "trimat_split_k_reduce"
    result, accepted = run(DENSE, a, b)
    assert accepted == DATA[name][1]
    assert_accurate(result, a, b)


def meta(*shape):
    return torch.empty(shape, device="meta")


def plan_of(op, *shapes, **options):
    return tc.explain(op, *(meta(*x) for x in shapes), arch="sm_90", **options)._choice.plan


def count_in(plan):
    return sum(x.program.entry == "trimat_sm90_fp16x3" for x in plan.launches)


@pytest.mark.parametrize(("op", "count"), [(tc.gemm, 2), (tc.trmm, 2), (tc.syrk, 1), (tc.gemmt, 2)])
def test_it_is_the_default_of_large_products_within_bounded_memory(op, count):
    for n in (6144 if op is tc.gemmt else 4096, 16384):
        plan = plan_of(op, *[(n, n)] * count)
        assert count_in(plan) and plan.workspace_bytes <= SPARE_BYTES


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [(1, 1024, 1024, 1024), (1, 65536, 128, 4096), (1, 16384, 16384, 256), (256, 512, 512, 512)],
)
def test_it_leaves_small_thin_short_and_batched_products_alone(batch, m, n, k):
    assert not count_in(plan_of(tc.gemm, (batch, m, k), (batch, k, n)))


def test_factorizations_use_it_but_not_beside_a_panel():
    assert count_in(plan_of(tc.cholesky_ex, (16384, 16384)))
    beside = {x.program.entry for x in plan_of(tc.lu_factor_ex, (16384, 16384)).launches if x.beside_previous}
    assert beside == {"trimat_sm90"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["normal", "graded k"])
@pytest.mark.parametrize(("op", "count"), [(tc.gemm, 3), (tc.trmm, 2), (tc.syrk, 1)])
def test_default_products_by_pieces_pass_verify(monkeypatch, op, count, name):
    monkeypatch.setattr(problem, "SPARE_BYTES", 2**22)
    monkeypatch.setattr(fp16x3, "_MOST_LOSS", math.inf)
    monkeypatch.setattr(dispatch, "MODELED", {KERNEL: ""})
    call_cache.clear()
    a, b = DATA[name][0](*torch.randn(2, 1160, 1160))
    tensors = [x.cuda() for x in (a, b, a.flip(0))[:count]]
    try:
        if torch.cuda.get_device_capability() == (9, 0):
            assert count_in(tc.explain(op, *tensors)._choice.plan) > 1
        assert tc.verify(op, *tensors)
    finally:
        call_cache.clear()
