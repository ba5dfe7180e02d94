"""`sm80_skinny`, on the CPU's threads and on a GPU."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.products.test_kernels import problem
from tests.support.product_cases import DENSE, OPERAND, Case
from tests.support.product_ops import NAN, assert_same, integers
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._products.dispatch import KERNELS, PRODUCTS

BF16, F32 = torch.bfloat16, torch.float32
PLACEMENTS = [("tight",) * 3, ("padded",) * 3, ("odd",) * 3]
LAYOUTS = ("rrr", "ccr", "crc", "rcc")


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_every_layout_and_alignment_of_a_small_triangle(check, dtype):
    """On one SM, a block takes several chunks, of which the last is ragged."""
    sizes = itertools.cycle([(24, 2504, 24), (7, 2503, 7), (70, 333, 70), (19, 600, 33), (40, 136, 9)])
    cases = []
    for index, (layouts, placements) in enumerate(itertools.product(LAYOUTS, PLACEMENTS)):
        m, n, k = next(sizes)
        options = {"upper": index % 2 == 0, "unit": m == k and index % 3 == 0, "diagonal": 3 * (m != k)}
        cases.append(Case(dtype, OPERAND, m, n, k, layouts, placements, **options))
    check("sm80_skinny", cases)


@pytest.mark.parametrize("form", [{}, {"wide": True}, {"dtype": F32, "tf32": True}], ids=str)
def test_dense_products_on_either_side(check, form):
    sizes = itertools.cycle([(700, 24, 40), (33, 515, 17), (200, 76, 66), (1, 300, 5), (300, 6, 1)])
    batches = itertools.cycle(
        [((), ()), ((3,), (3,)), ((2,), ()), ((2, 1), (1, 2)), ((), (5,)), ((), ()), ((), ())]
    )
    cases = [
        Case(BF16, DENSE, *next(sizes), layouts, placements, next(batches))._replace(**form)
        for layouts, placements in itertools.product(LAYOUTS, PLACEMENTS)
    ]
    check("sm80_skinny", cases)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_an_addend_and_the_longest_rows(check, dtype):
    longest = 800 // dtype.itemsize
    sizes = itertools.cycle([(700, 24, 40), (130, 19, longest), (23, 515, 17), (333, 30, 9), (300, 17, 1)])
    cases = [
        Case(dtype, DENSE, *next(sizes), layouts, placements, ((2,), ()), c=c)
        for layouts, c in (("rrr", "d"), ("crr", "row-major"), ("rcc", "d"), ("rrr", "row"))
        for placements in PLACEMENTS
    ]
    check("sm80_skinny", cases)


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_the_largest_factors_fit_every_card(capability):
    card = Card.typical(capability)
    sides = [(side, name) for side in (1, 48, 129) for name in "nk"]
    for dtype, (side, other), c, layouts in itertools.product((BF16, F32), sides, (None, "d"), LAYOUTS):
        case = Case(dtype, DENSE, 99999, side, side, layouts, ("odd",) * 3, c=c)
        products = (problem(case._replace(**{other: size})) for size in range(1999, 0, -16))
        p = next(x for x in products if not KERNELS["sm80_skinny"].refusal(x, card))
        assert c or (p.k + min(p.m, p.n)) * dtype.itemsize >= 576
        assert PRODUCTS.choose(p, card, "sm80_skinny").plan.main.shared_bytes <= card.shared_bytes


@pytest.mark.parametrize(("m", "n", "k"), [(24, 10**6, 24), (10**6, 41, 50)])
def test_it_is_the_default_for_a_long_matrix_in_16_bits(m, n, k):
    choice = PRODUCTS.choose(problem(Case(BF16, OPERAND if m == k else DENSE, m, n, k)), Card.typical(90))
    assert choice.kernel == "sm80_skinny" and not choice.plan.workspace_bytes


def test_a_triangle_that_takes_a_whole_sm(check):
    if torch.cuda.is_available() and Card.of_device(0).shared_bytes < 160_000:
        pytest.skip("needs the shared memory of an A100")
    case = Case(F32, OPERAND, 120, 259424, 120, "ccr", ("tight", "tight", "odd"), tf32=True)
    assert PRODUCTS.choose(problem(case), Card.typical(90)).kernel == "sm80_skinny"
    check("sm80_skinny", [case._replace(n=333), Case(BF16, OPERAND, 200, 301, 200, "rcc", upper=True)])


def test_lines_that_repeat_or_overlap(hopper, request):
    if hopper.type == "cpu":
        request.getfixturevalue("host_threads")
    memory, b = (integers(*shape, dtype=BF16, device=hopper) for shape in ((999,), (40, 24)))
    for strides in ((0, 1), (1, 0), (1, 1), (3, 1), (1, 5)):
        a = memory.as_strided((300, 40), strides, 1)
        out = torch.full((300, 24), NAN, dtype=BF16, device=hopper)
        assert_same(tc.gemm(a, b, out=out, kernel="sm80_skinny"), (a.double() @ b.double()).to(BF16), strides)


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_the_documented_factors_are_served_on_every_card(capability):
    card = Card.typical(capability)
    shapes = [
        (BF16, 144, 144),
        (BF16, 129, 159),
        (BF16, 193, 95),
        (BF16, 287, 1),
        (BF16, 1, 287),
        (F32, 65, 79),
        (F32, 1, 143),
    ]
    for (dtype, n, k), layouts, placements in itertools.product(shapes, LAYOUTS, PLACEMENTS):
        case = Case(dtype, OPERAND, n, 99999, k, layouts, placements)
        assert PRODUCTS.choose(problem(case), card, "sm80_skinny").plan.main.shared_bytes <= card.shared_bytes
