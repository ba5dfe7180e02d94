"""Every product kernel, forced in turn."""

import collections
import functools
import itertools
import math
import random
import re

import pytest
import torch

import trimat_cutlass as tc
from tests.support.exhaustive import cover
from tests.support.host_card import execute
from tests.support.host_kernels import config_of
from tests.support.host_threads import run_threads
from tests.support.product_cases import (
    DENSE,
    DTYPES,
    OPERAND,
    PLANS,
    RESULT,
    SYMMETRIC,
    Case,
    extreme_cases,
    general_cases,
    narrow_batch_cases,
    plan_cases,
    symmetric_cases,
    tight_cases,
)
from tests.support.product_harness import find_fault, problem_of, tensors_of
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.kernel import dtype_name
from trimat_cutlass._plan.validator import validate
from trimat_cutlass._products.dispatch import KERNELS, PRODUCTS
from trimat_cutlass._products.kernels import scores, sm90
from trimat_cutlass._torch.overlap import extent

HOPPER = Card.typical(90)
FEWEST_CASES = 8
HELPERS = ("trimat_pack", "trimat_split_k_reduce")
SLOW_KERNELS = ("reference", "tiled", "tri_naive")


@functools.cache
def problem(case):
    return problem_of(case, tensors_of(case, "meta"))


def multiplications(case):
    return math.prod(torch.broadcast_shapes(*case.batches)) * case.m * case.n * case.k


def served(kernel, cases, card):
    return (case for case in cases if KERNELS[kernel].refusal(problem(case), card) is None)


def own_cases(kernel, dtype):
    """Of a kernel that serves few of the general ones."""
    if kernel == "folded":
        return narrow_batch_cases(dtype)
    return symmetric_cases(dtype) if kernel.startswith("sm90_symmetric") else None


def cases_for(kernel, dtype, card):
    if cases := own_cases(kernel, dtype):
        return list(served(kernel, cases, card))
    if not kernel.startswith("cutlass"):
        limit = 3e9 if kernel in SLOW_KERNELS else math.inf
        return [case for case in served(kernel, general_cases(dtype), card) if multiplications(case) < limit]
    cases = []
    for group in plan_cases(kernel, dtype):
        # A size of 1 or a diagonal beyond the matrix may lead to another plan, not worth its compile.
        by_program = collections.defaultdict(list)
        for case in served(kernel, group, card):
            by_program[PRODUCTS.choose(problem(case), card, kernel).plan.main.program].append(case)
        cases += max(by_program.values(), key=len, default=[])
    return cases


def traits_of(case, programs):
    """What a share must have: each structure, each value in a Config, on 64 rows each pair of layouts."""
    traits = {case.structure, *(program.entry for program in programs)}
    for program, config in zip(programs, map(config_of, programs), strict=True):
        if case.dtype == torch.float16:  # its programs are those of bfloat16 but for the type
            traits.add((program.entry, config.get("Out")))
        elif program.entry not in HELPERS:
            traits |= config.items()
            if config.get("kTileM") == 64:
                traits.add((config.get("kAKMajor"), config.get("kBKMajor")))
    return traits


def share_of(kernel, cases, card):
    """The cases of a few of a kernel's programs, since each takes seconds to compile."""
    if kernel.startswith("tri_") or kernel == "folded":
        return cases
    if kernel == "as_real":  # the real kernels have their own cases
        needs = {
            x: {y.program for y in PRODUCTS.choose(problem(x), card, kernel).plan.launches} for x in cases
        }
        common = dict(collections.Counter(itertools.chain(*needs.values())).most_common(4))
        return [x for x in cases if needs[x] <= common.keys()]
    groups, traits = collections.defaultdict(list), collections.defaultdict(set)
    for case in random.Random(kernel).sample(cases, len(cases)):
        programs = [x.program for x in PRODUCTS.choose(problem(case), card, kernel).plan.launches]
        main = next((program for program in programs if program.entry not in HELPERS), None)
        groups[main].append(case)
        traits[main] |= traits_of(case, programs)
    if kernel.startswith("cutlass"):  # every other one of PLANS, or every fourth of the many complex ones
        in_order = sorted(groups.values(), key=lambda x: cases.index(x[0]))
        return [case for group in in_order[:: 4 if cases[0].dtype.is_complex else 2] for case in group]
    if kernel == "sm90_short_k":  # it has many programs, and test_short_k.py runs others
        return max(groups.values(), key=len)
    chosen = list(cover(traits))
    most = math.ceil(len(cases) / 3 / len(chosen))
    return [case for program in chosen for case in groups[program][:most]]


def launch(kernel, card, p):
    *_, work, in_torch = PRODUCTS.choose(p, card, kernel)

    def run(tensors, alpha, beta, fill):
        if in_torch:
            in_torch.compute(p, tensors, (alpha, 0, beta, 0, fill))
            return
        validate(work, card, {slot: extent(x) for slot, x in tensors.items() if x is not None}, ["d"])
        execute(work, tensors, alpha.real, alpha.imag, beta.real, beta.imag, fill)

    return run


def assert_all_right(cases, device, prepare):
    failures = []
    for case in [*cases, *extreme_cases(cases)]:
        try:
            tensors = tensors_of(case, device)
            fault = find_fault(case, tensors, prepare(problem_of(case, tensors)))
        except Exception as error:
            raise AssertionError(
                "\n".join([f"{case}: raised, after these failures:", *failures[:6]])
            ) from error
        if fault:
            failures.append(f"{case}\n    {fault}")
    if failures:
        by_structure = dict(collections.Counter(failure.split()[0] for failure in failures))
        spread = failures[:: math.ceil(len(failures) / 8)]
        pytest.fail(
            "\n".join([f"{len(failures)} of {len(cases)} failed {by_structure}", *spread]), pytrace=False
        )


def serves(kernel, dtype):
    cases = own_cases(kernel, dtype) or general_cases(dtype)[::4]
    return (kernel, dtype) in PLANS or any(served(kernel, cases, HOPPER))


# Slow compiles go first. The kernels that pick a tile go last, when the cache has their programs.
ORDER = sorted(KERNELS, key=lambda kernel: (not kernel.startswith("cutlass"), kernel in ("sm80", "sm90")))
PAIRS = [pair for pair in itertools.product(ORDER, DTYPES) if serves(*pair)]
# A name that only picks among tiles, which have their own cases, runs by default only if it has few.
PICKERS = {kernel.rpartition("_")[0] for kernel in KERNELS if re.search(r"_\d+x\d+$", kernel)}


def is_exhaustive(kernel, dtype):
    if kernel == "sm80_skinny":  # test_skinny.py has the other types
        return dtype != torch.float16
    if kernel.startswith("sm80_words") or (kernel == "outer" and dtype.itemsize == 2):
        return True  # test_unaligned.py runs a few programs of these
    if dtype == torch.float16 and re.search(r"_\d+x\d+$", kernel):  # bfloat16 runs the same code
        return not kernel.endswith(("_64x64", "_16x16"))
    if kernel in ("folded", "panels"):  # others multiply, and bfloat16 gets these by default
        return dtype != torch.bfloat16
    if kernel == "cutlass_sm80":  # bfloat16 has these plans too
        return dtype == torch.float16
    return kernel in PICKERS and (dtype != torch.float32 or kernel in ("sm80", "sm90"))


each_pair = pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(
            kernel,
            dtype,
            id=f"{kernel}-{dtype_name(dtype)}",
            marks=[pytest.mark.exhaustive] * is_exhaustive(kernel, dtype),
        )
        for kernel, dtype in PAIRS
    ],
)


@pytest.mark.gpu
@each_pair
def test_kernel_matches_float64(exhaustive, kernel, dtype):
    card = Card.of_device(torch.cuda.current_device())
    cases = cases_for(kernel, dtype, card)
    if not cases and card.capability != HOPPER.capability:
        pytest.skip(f"{kernel} does not run on sm_{card.capability}")
    assert len(cases) >= FEWEST_CASES
    cases = cases if exhaustive else share_of(kernel, cases, card)
    assert_all_right(cases, "cuda", functools.partial(launch, kernel, card))


# One name stands for all tiles of a shape, and most cases might go to one of them.
TWINS = [
    (key, tile)
    for key, tiles in sm90.TILES.items()
    for tile in tiles
    if not tile.splits_in_cluster  # test_cluster_split.py has those
    and sum(other[:2] == tile[:2] and not other.splits_in_cluster for other in tiles) > 1
]


@pytest.mark.gpu
@pytest.mark.parametrize(("key", "tile"), TWINS, ids=[f"{key}-{tile.stages} stages" for key, tile in TWINS])
def test_tile_that_shares_its_name_matches_float64(exhaustive, monkeypatch, key, tile):
    monkeypatch.setitem(sm90.TILES, key, (tile,))
    dtype = {"16-bit": torch.bfloat16, "tf32": torch.float32, "float64": torch.float64}[key]
    test_kernel_matches_float64(exhaustive, "sm90", dtype)


@pytest.mark.gpu
def test_few_rows_with_split_k_matches_float64():
    card, base = Card.of_device(torch.cuda.current_device()), Case(torch.bfloat16, DENSE, 3, 200, 1999)
    cases = [base, base._replace(m=8, k=7001, wide=True), base._replace(m=72, n=1, layouts="crr")]
    assert all(len(PRODUCTS.choose(problem(x), card, "few_rows").plan.launches) == 2 for x in cases)
    assert_all_right(cases, "cuda", functools.partial(launch, "few_rows", card))


def is_trimmed(launch):
    return "trimmed" in launch.program.label and launch.arguments.early_blocks > 0


def asks_for_bursts(launch):
    return launch.arguments.burst_askers > 0


def is_compact(launch):
    return launch.program.entry == "trimat_sm80_compact"


# Forms that only calls with much data get, and how to tell them.
LARGE_FORMS = [
    ("sm90_64x64", torch.bfloat16, general_cases, is_trimmed),
    ("sm90_128x256", torch.bfloat16, general_cases, is_trimmed),
    *(("sm90_scores", dtype, general_cases, asks_for_bursts) for dtype in (torch.bfloat16, torch.float32)),
    *(("sm80_small", dtype, tight_cases, is_compact) for dtype in DTYPES if not dtype.is_complex),
]
each_large_form = pytest.mark.parametrize(
    ("kernel", "dtype", "cases", "has_form"),
    LARGE_FORMS,
    ids=[f"{kernel}-{dtype_name(dtype)}" for kernel, dtype, *_ in LARGE_FORMS],
)


def in_large_form(monkeypatch, card, kernel, cases, has_form):
    """Lowers the thresholds, so that awkward small cases get the form. Returns those, and a card for them."""
    monkeypatch.setattr(sm90, "comes_from_memory", lambda p: True)
    monkeypatch.setattr(scores, "outgrows_cache", lambda p: True)
    monkeypatch.setattr(scores, "_BURST_BYTES", 1 << 16)
    card = card._replace(sm_count=1 if has_form is is_compact else 5)
    cases = [case for case in served(kernel, cases, card) if multiplications(case) < 1e9]
    return [case for case in cases if has_form(PRODUCTS.choose(problem(case), card, kernel).plan.main)], card


@each_large_form
def test_large_forms_have_cases(monkeypatch, kernel, dtype, cases, has_form):
    assert len(in_large_form(monkeypatch, HOPPER, kernel, cases(dtype), has_form)[0]) >= 3 * FEWEST_CASES


@pytest.mark.gpu
@each_large_form
def test_large_form_matches_float64(exhaustive, monkeypatch, kernel, dtype, cases, has_form):
    card = Card.of_device(torch.cuda.current_device())
    cases, card = in_large_form(monkeypatch, card, kernel, cases(dtype), has_form)
    if not cases:
        pytest.skip(f"{kernel} does not run on sm_{card.capability}")
    cases = cases if exhaustive else share_of(kernel, cases, card)
    assert_all_right(cases, "cuda", functools.partial(launch, kernel, card))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 512, 512), (1, 1024, 1024)], ids=str)
def test_float64_is_right_every_time_while_stores_crowd_the_loads(shape):
    a, b = torch.randint(-4, 5, (2, *shape), device="cuda").double()
    expected = a.tril() @ b
    for kernel in tc.explain(tc.trmm, a, b).candidates:
        if kernel.startswith("sm90_") or kernel == "sm80":
            assert not sum((tc.trmm(a, b, kernel=kernel) != expected).any() for _ in range(100)), kernel


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, "sm90_scores"])
def test_a_product_with_no_tile_keeps_the_order_of_the_stream(kernel):
    if kernel and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip(f"{kernel} needs Hopper")
    a = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    small, slow = torch.ones_like(a[:128, :128]), torch.empty_like(a)
    for _ in range(3):
        slow.fill_(math.nan)
        tc.gemm(a, a, out=slow)
        tc.gemmt(a[:128, :128], a[:128, :128], diagonal=-128, fill=None, out=small, kernel=kernel)
        assert torch.equal(tc.gemm(slow[-128:, -128:], small), small * 4096 * 128)


@pytest.mark.gpu
def test_operands_fetched_early_are_those_that_the_previous_kernel_wrote():
    x = torch.randint(-2, 3, (8192, 64, 64), device="cuda").bfloat16()
    identity, operand = torch.eye(64, device="cuda").bfloat16().repeat(8192, 1, 1), torch.zeros_like(x)
    heads = operand.view(-1, 1024, 64)[:32]
    for scale in (1, -1, 2):
        tc.gemm(identity, x, alpha=scale, out=operand)
        assert torch.equal(tc.trmm(operand, operand), (scale * x).tril() @ (scale * x))
        tc.gemm(identity[:512], x[:512], alpha=-2 * scale, out=operand[:512])
        assert torch.equal(tc.gemmt(heads, heads.mT), (heads @ heads.mT).tril())


@pytest.mark.parametrize("kernel", ["sm90_64x128", "sm80_small"])
def test_a_share_of_the_cases_has_every_structure_and_layout(kernel):
    def kinds(cases):
        configs = [config_of(PRODUCTS.choose(problem(x), HOPPER, kernel).plan.main.program) for x in cases]
        return {x.structure for x in cases} | {(x.get("kAKMajor"), x.get("kBKMajor")) for x in configs}

    cases = cases_for(kernel, torch.bfloat16, HOPPER)
    share = share_of(kernel, cases, HOPPER)
    assert kinds(share) == kinds(cases) and len(share) < len(cases) / 2


def test_every_kernel_has_cases():
    assert {kernel for kernel, _ in PAIRS} == set(KERNELS)
    assert {pair for pair in PAIRS if len(cases_for(*pair, HOPPER)) < FEWEST_CASES} == set()


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *itertools.product([None, "sm90"], [torch.bfloat16, torch.float32]),
        ("sm90_scores", torch.bfloat16),
        ("sm80", torch.float64),
        ("vector", torch.complex64),
        ("simt", torch.float32),
        ("cutlass_sm80", torch.float64),
        ("as_real", torch.complex64),
        ("folded", torch.bfloat16),
        ("reference", torch.float32),
        ("tiled", torch.complex128),
    ],
    ids=str,
)
def test_the_plan_means_the_product(host_card, exhaustive, kernel, dtype):
    cases = [
        x for x in (kernel and own_cases(kernel, dtype)) or general_cases(dtype) if multiplications(x) < 2e6
    ]
    cases = list(served(kernel, cases, HOPPER)) if kernel else cases
    assert len(cases) >= FEWEST_CASES
    cases = cases if exhaustive else cases[:: math.ceil(len(cases) / (60 if kernel is None else 20))]
    assert_all_right(cases, "cpu", functools.partial(launch, kernel, HOPPER))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=dtype_name)
@pytest.mark.parametrize("kernel", ["dots", "direct"])
def test_the_threads_of_a_kernel_for_cuda_cores_compute_the_product(host_threads, kernel, dtype):
    cases = [case for case in general_cases(dtype) if multiplications(case) < 3e4 and case.m * case.n < 3e3]
    cases = list(served(kernel, cases, HOPPER))
    cases += served(
        kernel, [Case(dtype, structure, 5, 5, 9000, "rcr") for structure in (DENSE, SYMMETRIC)], HOPPER
    )
    assert len(cases) >= FEWEST_CASES
    assert_all_right(cases, "cpu", functools.partial(launch, kernel, HOPPER))


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("sm80_small_16x16", torch.float32), ("sm80_small_32x32", torch.float64), ("tiled", torch.float32)],
    ids=str,
)
def test_the_threads_of_a_kernel_recompute_what_is_not_finite(host_card, kernel, dtype):
    host_card.driver.on_launch = run_threads
    cases = [case for case in general_cases(dtype) if multiplications(case) < 4e5 and not case.tf32]
    cases = [case for case in served(kernel, cases, HOPPER) if case.structure is OPERAND]
    assert len(extreme_cases(cases)) >= FEWEST_CASES
    assert_all_right(cases, "cpu", functools.partial(launch, kernel, HOPPER))


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("structure", [DENSE, OPERAND, SYMMETRIC], ids=lambda x: x.name)
def test_copies_and_partial_sums_share_one_workspace(host_card, structure):
    case = Case(
        torch.bfloat16,
        structure,
        65,
        65,
        40999,
        placements=("odd",) * 3,
        diagonal=40000 * (structure is OPERAND),
    )
    work = PRODUCTS.choose(problem(case), HOPPER, "sm90").plan
    assert [x.program.entry for x in work.launches] == ["trimat_pack", "trimat_sm90", "trimat_split_k_reduce"]
    assert_all_right([case], "cpu", functools.partial(launch, "sm90", HOPPER))


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(10, 1e3, "wrong"), (10, math.nan, "wrong"), (1, 0, "hidden"), (-1, 0, "outside"), (25, 0, "outside")],
)
def test_harness_finds_one_bad_element(host_card, offset, value, message):
    case = Case(torch.float32, RESULT, 5, 5, 3)
    tensors = tensors_of(case, "cpu")

    def faulty(tensors, *scalars):
        launch("tiled", HOPPER, problem(case))(tensors, *scalars)
        tensors["d"].as_strided((), (), tensors["d"].storage_offset() + offset).fill_(value)

    assert message in find_fault(case, tensors, faulty)
