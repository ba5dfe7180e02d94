"""The kernels that read unaligned operands where they lie, on the CPU's threads and on a GPU."""

import itertools

import pytest
import torch

from tests.products.test_kernels import HOPPER, problem
from tests.support.product_cases import DENSE, OPERAND, RESULT, SYMMETRIC, Case
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.kernels import reading

BF16, C64 = torch.bfloat16, torch.complex64


def test_lines_of_every_alignment_are_read_where_they_lie(check):
    """The lines of `a` run along k, and those of `b` across it."""
    cases = [Case(BF16, DENSE, 9, n, k, "rrr") for n, k in ((66, 132), (68, 130), (72, 70), (6, 72))]
    cases += [Case(BF16, OPERAND, 70, 34, 70, "rrc", unit=True), Case(BF16, RESULT, 38, 38, 42, "rrr", c="d")]
    for case in cases:
        work = PRODUCTS.choose(problem(case), HOPPER, "sm80_words_64x64").plan
        assert "trimat_pack" not in [x.program.entry for x in work.launches], case
    check("sm80_words_64x64", cases)


@pytest.mark.exhaustive("cpu")
@pytest.mark.parametrize(
    ("kernel", "dtype"), [("sm80_words_32x128", torch.float32), ("sm80_words_128x32", torch.float64)], ids=str
)
def test_the_thin_tiles(check, kernel, dtype):
    cases = [Case(dtype, DENSE, m, n, k, "rrr") for m, n, k in ((9, 131, 67), (131, 9, 130), (33, 34, 35))]
    check(kernel, [*cases, Case(dtype, OPERAND, 131, 35, 131, "rrr", upper=True, unit=True)])


def test_dots_loads_as_much_as_the_lines_allow(check):
    cases = [Case(BF16, SYMMETRIC, 5, 5, k, "rcr") for k in (134, 132)]
    labels = [PRODUCTS.choose(problem(case), HOPPER, "dots").plan.main.program.label for case in cases]
    assert [label[-5:] for label in labels] == ["4x4x2", "4x4x4"]
    check("dots", cases)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_dots_peels_the_ragged_ends_of_a_matrix_times_a_vector(check, dtype):
    """The last has k split, and a vector with gaps."""
    cases = [Case(dtype, DENSE, m, 1, k, "rcr") for m, k in ((25, 65), (70, 131))]
    cases += [
        Case(dtype, DENSE, 1, 67, 72, "rcr", batches=((2,), (2,)), placements=("odd",) * 3, c="d"),
        Case(dtype, DENSE, 25, 1, 9001, "rrr", placements=("tight", "odd", "tight")),
    ]
    for case in cases:
        assert PRODUCTS.choose(problem(case), HOPPER, "dots").plan.main.program.label.endswith("peeled")
    check("dots", cases)


def test_sm80_dots_loads_as_much_as_the_lines_allow(check):
    forms = {
        "16x8 kk by 8, square": Case(BF16, SYMMETRIC, 5, 5, 2056, "rcr", c="d"),
        "16x8 kk by 1": Case(BF16, DENSE, 37, 3, 301, "rcr"),
        "16x8 km by 2": Case(BF16, RESULT, 7, 7, 134, "rrr", batches=((9,), (9,)), fills=True),
        "16x8 mk by 4": Case(BF16, DENSE, 37, 3, 72, "ccr"),
    }
    for form, case in forms.items():
        assert PRODUCTS.choose(problem(case), HOPPER, "sm80_dots").plan.main.program.label.endswith(form)
    check("sm80_dots", list(forms.values()))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(C64, marks=pytest.mark.exhaustive("cpu"))], ids=str
)
def test_outer_takes_small_triangles_on_either_side(check, dtype):
    """A column-major result turns the triangle into `b`. Three rows end within a thread's run."""
    sizes, sides = ((3, 3), (22, 22), (19, 32), (30, 9)), (False, True)
    cases = [
        Case(
            dtype,
            OPERAND,
            m,
            41,
            k,
            layouts,
            upper=upper,
            unit=m == k,
            diagonal=0 if m == k else 2 - 5 * upper,
        )
        for (m, k), layouts, upper in itertools.product(sizes, ("rrr", "rcc"), sides)
    ]
    check("outer", cases)


def test_outer_takes_several_matrices_or_a_part_of_one(check):
    sizes = ((11, 11, 3, 9), (300, 9, 32, 1), (3, 600, 1, 2))
    cases = [
        Case(BF16, structure, m, n, k, layouts, batches=((count,), (count,)), fills=structure is RESULT)
        for (m, n, k, count), (structure, layouts) in itertools.product(
            sizes, ((DENSE, "crc"), (RESULT, "rcr"))
        )
    ]
    check("outer", cases)


def test_a_hot_operand_is_copied_to_whole_cache_lines(check, monkeypatch):
    def pitches(case):
        maps = PRODUCTS.choose(problem(case), HOPPER, "sm90").plan.main.tensor_maps
        return [x.byte_strides[0] for x in maps[:2]]

    assert pitches(Case(BF16, DENSE, 300000, 16, 208, "rrr")) == [416, 128]
    assert pitches(Case(BF16, DENSE, 3000, 16, 208, "rrr")) == [416, 32]
    for name in ("_HOT_ROWS", "_HOT_MEGABYTES"):
        monkeypatch.setattr(reading, name, 0)
    cases = [Case(BF16, DENSE, 520, 16, 72, "rrr"), Case(BF16, OPERAND, 24, 768, 24, "crr", unit=True)]
    assert list(map(pitches, cases)) == [[144, 128], [128, 1536]]
    check("sm90", cases)


@pytest.mark.parametrize("kernel", ["sm90_64x64", "sm90_scores", "sm80_small_16x64"])
def test_unaligned_rows_are_stored_to_their_last_element(check, kernel):
    """Their heads and tails take up to seven elements each, and the shortest rows are less than one."""
    sizes = ((17, 3), (40, 64), (9, 127), (24, 143))
    cases = [Case(BF16, DENSE, m, n, 24, "rcr", placements=("tight", "tight", "odd")) for m, n in sizes]
    check(kernel, [*cases, Case(BF16, SYMMETRIC, 106, 106, 24, "rcr")])
