"""What dispatch promises for every product on every card. No GPU is needed, and no tile is pinned."""

import functools
import itertools
import random

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_cases import DENSE, DTYPES, OPERAND, RESULT, SYMMETRIC, Case
from tests.support.product_harness import problem_of, tensors_of
from trimat_cutlass._cli import catalogue
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._plan.validator import validate
from trimat_cutlass._products.dispatch import KERNELS, PRODUCTS
from trimat_cutlass._torch.overlap import extent

REAL_TYPES = [dtype for dtype in DTYPES if not dtype.is_complex]
every_card = pytest.mark.parametrize(
    "card", [Card.typical(sm) for sm in (80, 86, 89, 90, 100, 120)], ids=lambda card: card.arch
)

# (batch of a, batch of b, m, n, k)
FEW_COLUMNS = [((), (), m, n, m) for m, n in ((500, 1), (4096, 1), (4095, 3), (4096, 8))]
MANY_SMALL = [((4096,), (4096,), size, size, size) for size in (16, 32, 50, 64)]
SHARED_TRIANGLE = [((), (256,), 1024, 1, 1024), ((), (32,), 512, 64, 512)]
SQUARES = [((), (), size, size, size) for size in (100, 500, 1024, 4095, 4096)]
HEADS = [((2, 8), (2, 8), 1024, 1024, size) for size in (32, 64, 80, 96, 128, 256)]
ONE_QUERY = [((32,), (32,), 1, 16384, 128), ((8, 12), (8, 12), 1, 4095, 64)]
LONG_SUMS = [((), (), 16, 16, 16384), ((), (), 256, 256, 8192), ((96,), (96,), 32, 32, 8192)]
COMMON = FEW_COLUMNS + MANY_SMALL + SHARED_TRIANGLE + SQUARES + HEADS + ONE_QUERY + LONG_SUMS
EXTREME = [
    ((), (), 1, 1, 1),
    ((), (), 2, 4, 3),
    ((), (), 40, 40, 0),
    ((65536, 8), (65536, 8), 4, 4, 64),
    ((65,), (65,), 8192, 8192, 64),
    ((), (), 64, 2**24, 64),
    ((), (), 8, 2**31 - 1, 8),
]


def _cases(shapes, dtypes):
    """Every structure that fits each shape: once contiguous, and once in a seeded form."""
    rng = random.Random(0)
    for (*batches, m, n, k), dtype, structure in itertools.product(
        shapes, dtypes, (DENSE, OPERAND, RESULT, SYMMETRIC)
    ):
        triangular_result = structure in (RESULT, SYMMETRIC)
        if structure is SYMMETRIC and m != n:
            continue
        case = Case(dtype, structure, m, n, k, "rcr" if triangular_result else "rrr", batches=tuple(batches))
        case = case._replace(diagonal=n - m if structure is RESULT else 0)
        yield case
        yield case._replace(
            layouts="".join(rng.choices("rc", k=3)),
            placements=tuple(rng.choices(("tight", "padded", "odd", "strided"), (3, 3, 1, 1), k=3)),
            upper=structure in (OPERAND, RESULT) and rng.random() < 0.5,
            unit=structure is OPERAND and rng.random() < 0.5,
            fills=rng.random() < 0.5,
            wide=dtype.itemsize == 2 and rng.random() < 0.5,
            tf32=rng.random() < 0.5,
        )


def _described(shapes, dtypes):
    return [(case, problem_of(case, tensors_of(case, "meta"))) for case in _cases(shapes, dtypes)]


@functools.cache
def common():
    return _described(COMMON, REAL_TYPES)


@functools.cache
def grid():
    return common() + _described(EXTREME, DTYPES) + _described(MANY_SMALL + SQUARES, DTYPES[4:])


def assert_loadable(choice, card, case):
    if choice.in_torch:
        return
    where = f"{choice.kernel} on {case.dtype} {case}"
    assert "sm90" not in choice.kernel or card.capability == 90, where
    assert card.capability == 90 or not any("/sm90_" in x.program.text for x in choice.plan.launches), where
    tensors = tensors_of(case, "meta")
    validate(choice.plan, card, {slot: extent(x) for slot, x in tensors.items() if x is not None}, ["d"])


@pytest.mark.sampled(at_most=2)
@every_card
def test_the_default_is_a_candidate_that_the_card_can_load(card):
    for case, problem in grid():
        choice = PRODUCTS.choose(problem, card)
        assert choice.kernel in PRODUCTS.candidates(problem, card), str(case)
        assert choice.kernel != "reference" and len(choice.reason.split()) > 3, str(case)
        assert_loadable(choice, card, case)


@pytest.mark.sampled(at_most=1)
@every_card
def test_the_card_can_load_every_candidate_and_the_others_say_why_not(card):
    served = set()
    for case, problem in random.Random(card.capability).sample(grid(), 250):
        candidates = PRODUCTS.candidates(problem, card)
        served.update(candidates)
        for name in KERNELS:
            if name in candidates:
                assert_loadable(PRODUCTS.choose(problem, card, name), card, case)
            else:
                with pytest.raises(ValueError, match=rf"kernel='{name}' cannot serve this call: \w+ \w+"):
                    PRODUCTS.choose(problem, card, name)
    assert served >= {"sm80", "sm80_small", "vector", "cutlass_sm80", "tiled", "reference"}
    assert ("sm90" in served) == (card.capability == 90)


@every_card
def test_the_choice_does_not_depend_on_earlier_ones(card):
    def outcome(case):
        choice = PRODUCTS.choose(problem_of(case, tensors_of(case, "meta")), card)
        launches = [launch._replace(arguments=bytes(launch.arguments)) for launch in choice.plan.launches]
        return choice.kernel, choice.reason, choice.plan.workspace, launches

    cases = [case for case, _ in grid()[::17]]
    assert [outcome(case) for case in cases] == [outcome(case) for case in reversed(cases)][::-1]


@every_card
def test_common_shapes_get_a_fast_kernel_and_little_workspace(card):
    for case, problem in common():
        choice = PRODUCTS.choose(problem, card)
        where = f"{choice.kernel} on {case.dtype} {case}"
        assert choice.kernel not in ("tiled", "reference"), where
        tensors = tensors_of(case, "meta")
        operands = [tensors[name] for name in ("a" if case.structure is SYMMETRIC else "ab")]
        needs_none = case.dtype != torch.float32 and all(map(_has_aligned_lines, operands))
        extra = sum(x.size for slot, x in choice.plan.workspace.items() if not slot.startswith("partial"))
        assert extra <= (0 if needs_none else 3 * sum(x.nbytes for x in operands)), where


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_a_vector_times_a_wide_matrix_takes_no_tiles(dtype):
    a, b = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((1, 97), (97, 49160)))
    assert tc.explain(tc.gemm, a, b, arch="sm_90").kernel in ("vector", "dots", "direct")


@pytest.mark.parametrize("structure", [OPERAND, RESULT, SYMMETRIC])
def test_rows_that_straddle_cache_lines_get_the_tile_that_loads_least(structure):
    case = Case(torch.bfloat16, structure, 3000, 3000, 3000)
    choice = PRODUCTS.choose(problem_of(case, tensors_of(case, "meta")), Card.typical(90))
    assert choice.plan.main.cluster_blocks == 2


@pytest.mark.parametrize(
    ("n", "k", "launches"), [(20000, 568, 1), (8192, 4096, 1), (680, 6815, 2), (4096, 9, 0)]
)
def test_few_rows_splits_a_long_sum_only_to_fill_the_card(n, k, launches):
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((3, k), (k, n)))
    plan = tc.explain(tc.gemm, a, b, arch="sm_90")
    assert len(plan._choice.plan.launches) * (plan.kernel == "few_rows") == launches


@pytest.mark.parametrize(("head", "kernel"), [(40, "sm80_skinny"), (200, "dots")])
def test_one_query_on_many_short_keys_reads_them_as_vectors(head, kernel):
    q, k = (torch.empty(80, rows, head, dtype=torch.bfloat16, device="meta") for rows in (1, 27224))
    assert tc.explain(tc.causal_scores, q, k, arch="sm_90").kernel == kernel


@pytest.mark.exhaustive
def test_precompile_builds_what_common_shapes_need():
    card = Card.typical(90)
    built = catalogue.launches(catalogue.calls(catalogue.Precision(torch.bfloat16, torch.bfloat16)), card)
    works = [PRODUCTS.choose(p, card).plan for _, p in common() if p.d.dtype == torch.bfloat16]
    needed = {launch.program for work in works for launch in work.launches}
    assert "trimat_sm80_small" in {program.entry for program in needed}
    assert not [program[:2] for program in needed if program not in built]


def _has_aligned_lines(x):
    *others, last = sorted(x.stride(), reverse=True)
    return last == 1 and all(step * x.itemsize % 16 == 0 for step in (*others, x.storage_offset()))


@pytest.mark.parametrize("kernel", [None, "tiled", "sm80"])
def test_a_card_before_ampere_is_told_what_it_lacks(kernel):
    with pytest.raises(RuntimeError, match=r'sm_80 or later.* is sm_75.*kernel="torch"'):
        PRODUCTS.choose(grid()[0][1], Card.typical(75), kernel)


def test_an_unknown_kernel_is_told_the_known_ones():
    with pytest.raises(ValueError, match=r"kernel='sm70' does not exist.*'sm80'.*'tiled'.*'torch'"):
        PRODUCTS.choose(grid()[0][1], Card.typical(90), "sm70")


LONGEST = [
    Case(torch.bfloat16, SYMMETRIC, 256, 256, 1_500_000, "crr"),
    Case(torch.float32, SYMMETRIC, 32, 32, 1_000_000, "crr"),
    Case(torch.bfloat16, DENSE, 1, 64, 1_000_000),
    Case(torch.bfloat16, DENSE, 16, 64, 131_072, "crr", batches=((128,), (128,))),
    Case(torch.bfloat16, RESULT, 128, 128, 2048 * 1024, "rcr"),
    *(Case(dtype, DENSE, size, size, 4_000_000) for dtype in DTYPES for size in (1, 8)),
    *(Case(dtype, OPERAND, 3, 1, 4_000_000, upper=True) for dtype in DTYPES),
]


@every_card
def test_a_long_sum_fills_the_card(card):
    for case in LONGEST:
        choice = PRODUCTS.choose(problem_of(case, tensors_of(case, "meta")), card)
        assert choice.kernel != "tiled" and choice.plan.main.blocks >= card.sm_count // 2, (
            f"{choice.kernel} {case}"
        )
        assert_loadable(choice, card, case)
