"""What only a GPU shows: huge batches and offsets, repeatable bits, graphs, few SMs and memory."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trimat_cutlass as tc
from tests.support.qr_ops import as_tuple, geqrf, householder_product, lstsq, qr, scipy_lstsq, scipy_qr
from tests.support.solve_ops import assert_close

pytestmark = pytest.mark.gpu

SHAPES = [(300, 32, 16), (200, 64, 64), (6, 300, 260), (1, 1500, 1500), (1, 30_000, 100)]


def calls(shape):
    a = torch.randn(shape, device="cuda")
    a.diagonal(dim1=-2, dim2=-1).add_(3 * shape[-1] ** 0.5)
    return [(qr, (a,)), (geqrf, (a,)), (householder_product, geqrf(a)), (lstsq, (a, a[..., :3].sin()))]


def all_equal(found, expected):
    return all(map(torch.equal, as_tuple(found), as_tuple(expected)))


def test_more_matrices_than_a_grid_dimension():
    a, b = torch.tensor([[3.0, 1], [4, 2], [1, 7]]), torch.tensor([[1.0], [2], [3]])
    scales = 1 + torch.arange(70_001, device="cuda").view(-1, 1, 1) % 7
    (q, r), many = scipy_qr(a), a.cuda() * scales
    found = qr(many)
    assert_close(found.Q, q.expand(len(many), 3, 2))
    assert_close(found.R / scales, r.expand(len(many), 2, 2))
    assert_close(lstsq(many, b.cuda()) * scales, scipy_lstsq(a, b).expand(len(many), 2, 1))
    many[-1, :, 1] = many[-1, :, 0]
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 70000"):
        lstsq(many, b.cuda())


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    storage = torch.empty(2**32 + 2**24, device="cuda")
    for m, n in ((20, 9), (300, 129)):
        a = torch.randn(m, n, device="cuda")
        spread = storage.as_strided((m, n), (1, 2**32 // (n - 1))).copy_(a)
        assert tc.verify(qr, spread) and tc.verify(lstsq, spread, a[:, :1])
        x, tau = geqrf(spread, out=(spread, a.new_empty(n)))
        assert_close(householder_product(x, tau) @ x[:n].triu(), a)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bits_repeat_and_a_graph_follows_its_inputs(shape):
    for (op, first), (_, second) in zip(calls(shape), calls(shape), strict=True):
        expected = op(*second)
        assert all(all_equal(op(*second), expected) for _ in range(5)), op.__name__
        if op is not lstsq:  # which synchronises
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                found = op(*first)
            torch._foreach_copy_(list(first), list(second))
            for _ in range(2):
                graph.replay()
                assert all_equal(found, expected), op.__name__


IN_A_GREEN_CONTEXT = """
import torch
from torch.cuda.green_contexts import GreenContext
from tests.solves.qr.test_large import SHAPES, all_equal, calls
cases = [call for shape in SHAPES for call in calls(shape)]
expected = [op(*tensors) for op, tensors in cases]
torch.cuda.synchronize()
context = GreenContext.create(num_sms=8, device_id=0)
context.set_context()
for (op, tensors), results in zip(cases, expected):
    assert all_equal(op(*tensors), results), (op.__name__, tensors[0].shape)
context.pop_context()
"""


def test_the_kernels_finish_on_a_few_sms():
    command, checkout = [sys.executable, "-c", IN_A_GREEN_CONTEXT], Path(tc.__file__).parents[1]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "shape", [(1, 8192, 8192), (1, 400_000, 256), (256, 512, 512), (1, 1000, 60_001)], ids=str
)
def test_the_workspace_is_at_most_a_matrix_and_64_megabytes(shape):
    a = torch.randn(shape, device="cuda")
    a.diagonal(dim1=-2, dim2=-1).add_(3 * min(shape[1:]) ** 0.5)
    for op, *args in ((qr, a), (qr, a, "r"), (geqrf, a), (lstsq, a, a[..., :1])):
        torch.cuda.reset_peak_memory_stats()
        results = op(*args)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert extra <= a.nbytes + 64 * 2**20, (op.__name__, extra)
        del results
