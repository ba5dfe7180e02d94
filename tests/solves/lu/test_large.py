"""Large calls: their workspace, and on a GPU their values, also where others use the card too."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trimat_cutlass as tc
from tests.support.lu_ops import FUNCTIONS, as_tuple, assert_close, name_of, operands, widened

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
# The function, the order, the right-hand sides and the batch.
SHARING = [(tc.solve_ex, 2100, 5, ()), (tc.inv_ex, 700, 0, ()), (tc.solve_ex, 300, 1, (40,))]


def on_card(op, n, columns, batch, dtype=F32, left=True):
    with torch.device("cuda"):
        return operands(op, n, columns, (batch, batch), dtype, "cuda", left)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_workspace_is_at_most_the_result_and_64_mb(op, dtype, exhaustive):
    """That of `slogdet` and `solve` is beside the factors."""
    sizes = [
        (1, 4096),
        (512, 1001),
        (2**20, 17),
        (5000, 300),
        *[(1, 16384), (1, 8191), (3, 9001)] * exhaustive,
    ]
    widths = (1, 5001) if op in (tc.solve, tc.lu_solve) else (None,)
    for (batch, n), columns, arch in itertools.product(sizes, widths, ("sm_90", "sm_86")[: 1 + exhaustive]):
        a, b = (torch.empty(batch, n, cols, dtype=dtype, device="meta") for cols in (n, columns or n))
        args = {tc.solve: (a, b), tc.lu_solve: (a, a[..., 0].int(), b)}.get(op, (a,))
        for options in [{}, *[{"adjoint": True}] * (op is tc.lu_solve)]:
            work = tc.explain(op, *args, **options, arch=arch)._choice.plan
            allowed = b.nbytes * (op is not tc.slogdet) + 64 * 2**20
            assert work.workspace_bytes <= allowed, (batch, n, columns, arch)


def test_the_copies_for_look_ahead_leave_the_products_less_room():
    a, b = (torch.empty(4400, cols, dtype=C64, device="meta") for cols in (4400, 550))
    assert tc.explain(tc.solve, a, b, arch="sm_90")._choice.plan.workspace_bytes <= b.nbytes + 64 * 2**20


def test_shared_factors_take_a_batch_as_more_columns():
    a, b = torch.empty(512, 512, device="meta"), torch.empty(640, 512, 1, device="meta")
    for adjoint in (False, True):
        plan = tc.explain(tc.lu_solve, a, a[0].int(), b, adjoint=adjoint, arch="sm_90")._choice.plan
        assert plan.main.arguments.columns == 640


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "n", "columns", "batch", "dtype", "options"),
    [
        (tc.solve, 4500, 16, (), F32, {}),
        pytest.param(tc.solve, 2049, 2048, (), F64, {"left": False}, marks=pytest.mark.exhaustive),
        (tc.solve, 8, 1, (70_000,), F32, {}),
        (tc.solve, 8, 300_001, (2,), F32, {}),
        (tc.lu_solve, 130, 7, (1100,), F32, {"adjoint": True}),
        (tc.inv, 4200, 0, (), F32, {}),
        (tc.inv, 64, 0, (1024,), F32, {}),
        (tc.inv, 20, 0, (70_000,), F64, {}),
        (tc.slogdet, 3000, 0, (2,), F32, {}),
        pytest.param(tc.inv, 2500, 0, (), C64, {}, marks=pytest.mark.exhaustive),
        pytest.param(tc.solve, 1300, 3, (), C128, {"left": False}, marks=pytest.mark.exhaustive),
    ],
    ids=name_of,
)
def test_large_calls(op, n, columns, batch, dtype, options):
    tensors = on_card(op, n, columns, batch, dtype, options.get("left", True))
    wide = map(widened, tensors)
    got, want = op(*tensors, **options), getattr(torch.linalg, op.__name__)(*wide, **options)
    # Both sides round in float64, and the error of a long sum grows with its root.
    for own, exact in zip(as_tuple(got), as_tuple(want), strict=True):
        assert (own - exact).abs().max() <= (32 + n**0.5) * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.gpu
def test_more_matrices_than_a_grid_has_rows():
    a, b = torch.tensor([[0.0, 2], [1, 0]], device="cuda").repeat(65_537, 1, 1), torch.tensor([4.0, 3]).cuda()
    for kernel in tc.explain(tc.solve, a, b).candidates[:-1]:
        assert tc.solve(a, b, kernel=kernel).tolist() == [[3, 2]] * len(a), kernel


@pytest.mark.gpu
def test_more_elements_than_32_bit_offsets_reach():
    count, n = 2**22 + 1, 33
    if torch.cuda.mem_get_info()[0] < 5 * count * n * n:
        pytest.skip("needs 23 GB of free GPU memory")
    lu = torch.eye(n, device="cuda").repeat(count, 1, 1)
    lu[-1] *= 2
    pivots = torch.full((n,), n, dtype=torch.int32, device="cuda").expand(count, n)
    b = torch.arange(float(n), device="cuda")[:, None]
    assert_close(tc.lu_solve(lu, pivots, b)[-2:], torch.stack([b.roll(1), b.roll(1) / 2]))


@pytest.mark.gpu
def test_many_streams_and_a_graph_give_the_same_bits():
    for op, *sizes in SHARING:
        tensors = on_card(op, *sizes)
        expected, results = op(*tensors)[0], []
        torch.cuda.synchronize()
        for stream in [torch.cuda.Stream() for _ in range(12)] * 2:
            with torch.cuda.stream(stream):
                results.append(op(*tensors)[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results.append(op(*tensors)[0])
        for _ in range(2):
            results[-1].fill_(torch.nan)
            graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(result, expected) for result in results), (op.__name__, sizes)


IN_A_GREEN_CONTEXT = """
import torch
from torch.cuda.green_contexts import GreenContext
from tests.solves.lu.test_large import SHARING, on_card
calls = [(op, on_card(op, *sizes), kernel) for op, *sizes in SHARING for kernel in (None, "sm80")]
expected = [op(*tensors, kernel=kernel)[0] for op, tensors, kernel in calls]
torch.cuda.synchronize()
context = GreenContext.create(num_sms=8, device_id=0)
context.set_context()
for (op, tensors, kernel), x in zip(calls, expected):
    assert torch.equal(op(*tensors, kernel=kernel)[0], x)
    op(tensors[0] * torch.nan, *tensors[1:], kernel=kernel)
torch.cuda.synchronize()
context.pop_context()
"""


@pytest.mark.gpu
def test_calls_finish_on_a_few_sms():
    command, checkout = [sys.executable, "-c", IN_A_GREEN_CONTEXT], Path(tc.__file__).parents[1]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
