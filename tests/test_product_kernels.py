"""Every product kernel, forced in turn."""

import collections
import functools
import itertools
import math

import pytest
import torch
from product_cases import DTYPES, OPERAND, PLANS, RESULT, SYMMETRIC, Case, general_cases, plan_cases
from product_harness import find_fault, problem_of, tensors_of

import trimat_cutlass as tc
from trimat_cutlass._dispatch import KERNELS, choose_product
from trimat_cutlass._jit.launch import Executable
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._kernels.base import dtype_name
from trimat_cutlass._problem import Product

HOPPER = Card.typical(90)
FEWEST_CASES = 8
SLOW_KERNELS = ("reference", "tiled", "tri_naive")


@functools.cache
def problem(case):
    return problem_of(case, tensors_of(case, "meta"))


def multiplications(case):
    return math.prod(torch.broadcast_shapes(*case.batches)) * case.m * case.n * case.k


def served(kernel, cases, card):
    return (case for case in cases if KERNELS[kernel].refusal(problem(case), card) is None)


def cases_for(kernel, dtype, card):
    if not kernel.startswith("cutlass"):
        limit = 3e9 if kernel in SLOW_KERNELS else math.inf
        return [case for case in served(kernel, general_cases(dtype), card) if multiplications(case) < limit]
    cases = []
    for group in plan_cases(kernel, dtype):
        # A size of 1 or a diagonal beyond the matrix may lead to another plan, not worth its compile.
        by_program = collections.defaultdict(list)
        for case in served(kernel, group, card):
            by_program[choose_product(problem(case), card, kernel).work.main.program].append(case)
        cases += max(by_program.values(), key=len, default=[])
    return cases


def launch(kernel, card, p):
    work = choose_product(p, card, kernel).work
    executable = Executable(work, Product.POINTERS, Product.SCALARS, torch.cuda.current_device(), p.repeats)

    def run(tensors, alpha, beta, fill):
        pointers = (0 if tensors[slot] is None else tensors[slot].data_ptr() for slot in Product.POINTERS)
        executable(*pointers, alpha.real, alpha.imag, beta.real, beta.imag, fill)

    return run


def interpret(p):
    """What a kernel must do with a Product, in PyTorch."""

    def run_once(tensors, offsets, alpha, beta, fill):
        def view(x):
            base = tensors[x.slot]
            strides = (*x.batch_strides, x.row_stride, x.col_stride)
            start = base.storage_offset() + offsets[x.slot] // base.itemsize
            return base.as_strided((*p.batch, x.rows, x.cols), strides, start)

        def inside(x):
            return torch.ones(x.rows, x.cols, dtype=torch.bool).triu(p.band[0]).tril(p.band[1])

        wide = torch.promote_types(p.dtype, torch.float64)
        a, d = view(p.a).to(wide), view(p.d)
        if p.structure is OPERAND:
            a = a.where(inside(p.a), 0).masked_fill(torch.eye(p.m, p.k, dtype=torch.bool) & p.unit, 1)
        result = alpha * (a @ view(p.b).to(wide)) + (beta * view(p.c).to(wide) if p.c else 0)
        if p.structure is SYMMETRIC:
            result = result.where(inside(p.d), result.mT)
        if p.structure is RESULT:
            result = result.to(d.dtype).where(inside(p.d), fill if p.fills else d)
        d.copy_(result)

    def run(tensors, *scalars):
        for position in itertools.product(*(range(repeat.times) for repeat in p.repeats)):
            offsets = collections.Counter()
            for index, repeat in zip(position, p.repeats, strict=True):
                offsets.update({slot: index * step for slot, step in repeat.byte_steps})
            run_once(tensors, offsets, *scalars)

    return run


def assert_all_right(cases, device, prepare):
    failures = []
    for case in cases:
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
    return (kernel, dtype) in PLANS or any(served(kernel, general_cases(dtype)[::4], HOPPER))


# Slow compiles go first. The kernels that pick a tile go last, when the cache has their programs.
ORDER = sorted(KERNELS, key=lambda kernel: (not kernel.startswith("cutlass"), kernel in ("sm80", "sm90")))
PAIRS = [pair for pair in itertools.product(ORDER, DTYPES) if serves(*pair)]
each_pair = pytest.mark.parametrize(
    ("kernel", "dtype"), PAIRS, ids=[f"{k}-{dtype_name(t)}" for k, t in PAIRS]
)


@pytest.mark.gpu
@each_pair
def test_kernel_matches_float64(kernel, dtype):
    card = Card.of_device(torch.cuda.current_device())
    cases = cases_for(kernel, dtype, card)
    if not cases and card.capability != HOPPER.capability:
        pytest.skip(f"{kernel} does not run on sm_{card.capability}")
    assert len(cases) >= FEWEST_CASES
    assert_all_right(cases, "cuda", functools.partial(launch, kernel, card))


@pytest.mark.gpu
def test_a_product_with_no_tile_keeps_the_order_of_the_stream():
    a = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    small, slow = torch.ones_like(a[:128, :128]), torch.empty_like(a)
    for _ in range(3):
        slow.fill_(math.nan)
        tc.gemm(a, a, out=slow)
        tc.gemmt(a[:128, :128], a[:128, :128], diagonal=-128, fill=None, out=small)
        assert torch.equal(tc.gemm(slow[-128:, -128:], small), small * 4096 * 128)


def test_every_kernel_has_cases():
    assert {kernel for kernel, _ in PAIRS} == set(KERNELS)
    assert {pair for pair in PAIRS if len(cases_for(*pair, HOPPER)) < FEWEST_CASES} == set()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128], ids=dtype_name)
def test_canonical_form_means_the_same_product(dtype):
    assert_all_right([case for case in general_cases(dtype) if multiplications(case) < 2e6], "cpu", interpret)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(10, 1e3, "wrong"), (10, math.nan, "wrong"), (1, 0, "hidden"), (-1, 0, "outside"), (25, 0, "outside")],
)
def test_harness_finds_one_bad_element(offset, value, message):
    case = Case(torch.float32, RESULT, 5, 5, 3)
    tensors = tensors_of(case, "cpu")

    def faulty(tensors, *scalars):
        interpret(problem(case))(tensors, *scalars)
        tensors["d"].as_strided((), (), tensors["d"].storage_offset() + offset).fill_(value)

    assert message in find_fault(case, tensors, faulty)
