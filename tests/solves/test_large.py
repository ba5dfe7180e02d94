"""What only a GPU can show: sizes at which default dispatch halves, and a card that others use too."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import assert_same
from tests.support.solve_ops import (
    PLAIN,
    assert_close,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    operands,
    trsm,
    trtri,
)

pytestmark = pytest.mark.gpu
# One for each dataflow kernel.
DATAFLOW = [(cholesky_ex, 1500, 0), (trsm, 1500, 900), (trsm, 3000, 1), (trsm, 3000, 30), (trtri, 1000, 0)]


def on_card(op, n, columns, batch=(), dtype=torch.float32):
    with torch.device("cuda"):
        return operands(op, n, columns, (batch, batch), dtype)[0]


def first_result(op, tensors):
    return op(*tensors)[0] if op is cholesky_ex else op(*tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("op", "n", "columns", "batch"),
    [
        (trsm, 2049, 2048, ()),
        (trsm, 1024, 4096, ()),
        (trsm, 8, 524_281, (2,)),
        (trsm, 20, 1, (70_000,)),
        (trsm, 200, 70, (300,)),
        (cholesky_solve, 130, 7, (1100,)),
        (trtri, 4096, 0, ()),
        (trtri, 4200, 0, ()),
        (cholesky, 7800, 0, ()),
        (cholesky, 200, 0, (300,)),
        (cholesky, 20, 0, (70_000,)),
        (cholesky_solve, 2048, 16, ()),
        (cholesky_inverse, 1000, 0, (3,)),
        (cholesky_inverse, 4096, 0, ()),
    ],
)
def test_large_calls(op, n, columns, batch, dtype):
    tensors = on_card(op, n, columns, batch, dtype)
    assert_close(op(*tensors), PLAIN[op](*(x.double() for x in tensors)))


def test_more_elements_than_32_bit_offsets_reach():
    n = 47_000
    if torch.cuda.mem_get_info()[0] < 10 * n * n:
        pytest.skip("needs 22 GB of free GPU memory")
    factor, info = cholesky_ex(torch.eye(n, device="cuda").mul_(4))
    assert info == 0 and (factor.diagonal() == 2).all()
    assert not any(rows.any() for rows in factor.fill_diagonal_(0).split(4096))


def test_many_streams_and_a_graph_give_the_same_bits():
    for op, n, columns in DATAFLOW:
        tensors = on_card(op, n, columns)
        expected, results = first_result(op, tensors), []
        torch.cuda.synchronize()
        for stream in [torch.cuda.Stream() for _ in range(16)] * 2:
            with torch.cuda.stream(stream):
                results.append(first_result(op, tensors))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results.append(first_result(op, tensors))
        for _ in range(2):
            results[-1].fill_(torch.nan)
            graph.replay()
        torch.cuda.synchronize()
        for result in results:
            assert_same(result, expected, op.__name__)


IN_A_GREEN_CONTEXT = """
import torch
from torch.cuda.green_contexts import GreenContext
from tests.solves.test_large import DATAFLOW, first_result, on_card
calls = [(op, on_card(op, n, columns)) for op, n, columns in DATAFLOW]
expected = [first_result(*call) for call in calls]
torch.cuda.synchronize()
context = GreenContext.create(num_sms=8, device_id=0)
context.set_context()
assert all(torch.equal(first_result(*call), x) for call, x in zip(calls, expected))
context.pop_context()
"""


def test_dataflow_kernels_finish_on_a_few_sms():
    command, checkout = [sys.executable, "-c", IN_A_GREEN_CONTEXT], Path(tc.__file__).parents[1]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
