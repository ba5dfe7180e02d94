"""Plans for large calls, made with no GPU: their kernels, their memory, and the programs that they need."""

import itertools
import re

import pytest
import torch

import trimat_cutlass as tc
from tests.support.solve_ops import PLAIN, cholesky, cholesky_inverse, cholesky_solve, trsm, trtri
from tests.test_compile import check_own_programs
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._solves.cholesky_gradient import _cholesky_gradient

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128


def plan(op, batch, n, columns=1, dtype=F32, arch="sm_90", turned=(False, False), **options):
    def empty(rows, cols, by_columns):
        x = torch.empty(batch, *((cols, rows) if by_columns else (rows, cols)), dtype=dtype, device="meta")
        return x.mT if by_columns else x

    a, b = empty(n, n, turned[0]), empty(n, columns, turned[1])
    args = {trsm: (a, b), cholesky_solve: (b, a), _cholesky_gradient: (a, a)}.get(op, (a,))
    return tc.explain(op, *args, arch=arch, **options, **({"out": b} if turned[1] else {}))


@pytest.mark.parametrize(
    ("op", "sizes", "kernel"),
    [
        (trsm, (1, 4096, 4096), "blocked"),
        (trsm, (64, 512, 512), "blocked"),
        (trsm, (1, 512, 4096), "strips"),
        (trsm, (1, 512, 8192), "sm80"),
        (trsm, (1, 1024, 2048), "blocked"),
        (trsm, (1, 4096, 128), "sm80"),
        (trsm, (1, 4096, 64), "vector"),
        (trsm, (4096, 64, 64), "sm80"),
        (trsm, (1, 8192, 1), "vector"),
        (trsm, (1, 4096, 16), "vector"),
        (trsm, (30_000, 17, 8), "small"),
        (trsm, (30_000, 17, 1), "batched"),
        (trsm, (8000, 33, 9), "small"),
        (trsm, (4096, 65, 65), "resident"),
        (trsm, (1, 65, 65), "strips"),
        (trtri, (4096, 65), "resident"),
        (cholesky, (4096, 64), "resident"),
        (cholesky, (4096, 65), "resident"),
        (cholesky, (1, 65), "sm80"),
        (cholesky, (256, 128, 1, F64), "sm80"),
        (trsm, (4000, 129, 8), "batched"),
        (trsm, (100, 33, 8), "vector"),
        (cholesky_solve, (1, 20, 3), "batched"),
        (trsm, (1, 200, 1), "strips"),
        (trsm, (100_000, 300, 1), "strips"),
        (trsm, (1, 16, 524_281), "small"),
        (trtri, (1, 2048), "sm80"),
        (trtri, (1, 4096), "blocked"),
        (cholesky, (100_000, 3), "small"),
        (cholesky, (4, 2048), "sm80"),
        (cholesky, (1, 16384), "blocked"),
        (cholesky, (1000, 1024), "sm80"),
        (cholesky, (3, 4096), "sm80"),
        (cholesky, (8, 4096), "blocked"),
        (cholesky, (8, 4096, 1, F64), "sm80"),
        (cholesky, (1, 4096, 1, C64), "sm80"),
        (cholesky, (1, 8192, 1, C128), "blocked"),
        (cholesky, (45_864, 16, 1, C64), "resident"),
        (cholesky_solve, (45_864, 16, 1, C64), "batched"),
        (trsm, (1, 4096, 4096, C64), "blocked"),
        (trsm, (22_760, 21, 6, C128), "resident"),
        (trsm, (605, 139, 9, C64), "batched"),
    ],
)
def test_the_default_kernel(op, sizes, kernel):
    assert plan(op, *sizes).kernel == kernel


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("n", "strips"), [(1536, 3), (2500, 5)])
def test_a_ragged_solve_takes_the_fewest_strips(n, strips, upper):
    a, b = (torch.empty(n, columns, device="meta") for columns in (n, 1024))
    plan = tc.explain(tc.trsm, a, b, upper=upper, arch="sm_90")._choice.plan
    assert [x.program.entry for x in plan.launches].count("trimat_solve_strips") == strips


def test_a_shared_triangle_takes_a_batch_of_vectors_as_columns():
    a, b = torch.empty(512, 512, device="meta"), torch.empty(640, 512, 1, device="meta")
    assert tc.explain(trsm, a, b, arch="sm_90")._choice.plan.main.arguments.columns == 640


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("op", PLAIN, ids=lambda op: op.__name__)
@pytest.mark.parametrize("dtype", [F32, F64, torch.float16], ids=str)
def test_the_workspace_is_at_most_the_result_and_64_mb(op, dtype):
    sizes = [(1, 4096), (1, 16384), (1, 16383), (1, 47000), (3, 9001), (512, 1001), (2**20, 17), (5000, 300)]
    widths = (1, 2, 129, 5001) if op in (trsm, cholesky_solve) else (None,)
    for (batch, n), columns, arch in itertools.product(sizes, widths, ("sm_90", "sm_86")):
        work = plan(op, batch, n, columns or n, dtype, arch)._choice.plan
        result_bytes = batch * n * (columns or n) * dtype.itemsize
        assert work.workspace_bytes <= result_bytes + 64 * 2**20, (batch, n, columns, dtype, arch)


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("op", [*PLAIN, _cholesky_gradient], ids=lambda op: op.__name__)
def test_the_real_forms_of_complex_updates_keep_that_bound(op):
    """Larger orders go by so many pieces that they take long to plan."""
    widths = (130, 131, 5000) if op in (trsm, cholesky_solve) else (None,)
    for (batch, n), columns in itertools.product([(1, 4096), (1, 8191), (64, 1000)], widths):
        work = plan(op, batch, n, columns or n, C64)._choice.plan
        assert work.workspace_bytes <= batch * n * (columns or n) * 8 + 64 * 2**20, (batch, n, columns)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_gradient_has_no_more_workspace(dtype):
    for batch, n in [(1, 4096), (1, 16383), (3, 9001), (512, 1001), (2**20, 17), (50_000, 65), (5000, 301)]:
        work = plan(_cholesky_gradient, batch, n, dtype=dtype)._choice.plan
        assert work.workspace_bytes <= batch * n * n * dtype.itemsize + 64 * 2**20, (batch, n)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_every_program_compiles_within_the_card_s_limits_and_does_not_spill(capability):
    card, launches = Card.typical(capability), {}
    layouts = list(itertools.product((False, True), repeat=2))[: 4 if capability == 90 else 1]
    for dtype in (F32, F64, torch.bfloat16):
        calls = [(op, n, {}) for op in (trsm, cholesky, _cholesky_gradient) for n in (4, 8, 16, 32, 64, 999)]
        calls += [(trsm, n, {"kernel": "small"}) for n in (8, 16, 32)]
        calls += [(trsm, 32, {"columns": 8}), (trsm, 64, {"columns": 64})]
        calls += [(trsm, 999, {"columns": columns, "upper": True}) for columns in (1, 999)]
        calls += [(trsm, 999, {"columns": 999, "turned": turned}) for turned in layouts]
        calls += [(trsm, 256, {"columns": 99, "upper": True}), (trsm, 256, {"columns": 4096})]
        calls += [(cholesky, 999, {"upper": True}), (cholesky_inverse, 9, {"kernel": "reference"})]
        calls += [(cholesky, 8192, {}), (trtri, 65, {"batch": 4096})]
        calls += [(cholesky, n, {"batch": batch}) for batch, n in ((4096, 65), (64, 512), (999, 512))]
        calls += [(trsm, n, {"columns": 8, "kernel": "batched", "batch": 2048}) for n in (8, 32, 1024)]
        for op, n, options in calls:
            work = plan(op, options.pop("batch", 1), n, dtype=dtype, arch=card.arch, **options)._choice.plan
            launches |= {x.program: x for x in work.launches if re.search("solve|move", x.program.entry)}
    assert len({program.entry for program in launches}) == 13
    check_own_programs(launches.values(), card)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_a_complex_program_of_every_file_compiles_and_does_not_spill(capability, dtype):
    card = Card.typical(capability)
    calls = [(trsm, 999, 64, kernel) for kernel in ("sm80", "vector", "batched", "reference")]
    calls += [(trsm, 16, 4096, kernel) for kernel in ("small", "resident", "strips")]
    calls += [(cholesky, 16, 1, "small"), (cholesky, 16, 1, "resident"), (cholesky, 16384, 1, "blocked")]
    calls += [(_cholesky_gradient, 32, 1, "small")]
    plans = (plan(op, 1, n, columns, dtype, card.arch, kernel=kernel) for op, n, columns, kernel in calls)
    launches = [x for each in plans for x in each._choice.plan.launches if "solve" in x.program.entry]
    largest = {x.program.entry: x for x in sorted(launches, key=lambda x: x.shared_bytes)}
    assert len(largest) == 12
    check_own_programs(largest.values(), card)
