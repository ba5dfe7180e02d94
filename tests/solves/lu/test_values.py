"""Every function on every kernel, against PyTorch in double precision."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.lu_ops import (
    ALL_FUNCTIONS,
    FUNCTIONS,
    as_tuple,
    assert_close,
    is_inexact,
    kernels_for,
    name_of,
    operands,
    plain,
    poisoned,
    shuffled,
)
from trimat_cutlass._solves.lu.base import LUOperation
from trimat_cutlass._solves.lu.permutation import _exchange_rows

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128


def check(op, tensors, kernels=None, **options):
    """Into poisoned results."""
    expected = plain(op, *tensors, **options)
    dtype = tensors[0].dtype
    like = [
        x.to(dtype if x.is_complex() else dtype.to_real()) if is_inexact(x) else x for x in as_tuple(expected)
    ]
    for kernel in kernels or kernels_for(op, *tensors, **options):
        case = op.__name__, [tuple(x.shape) for x in tensors], options, kernel
        assert_close(op(*tensors, **options, kernel=kernel), expected, case)
        out = poisoned(like, tensors[0].device)
        op(*tensors, **options, kernel=kernel, out=out)
        assert_close(out, expected, case)


@pytest.mark.sampled(at_most=5)
@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize(("n", "dtype"), [(1, F32), (7, F64), (32, F32), (33, F32), (152, F32), (131, F64)])
def test_every_kernel(card, op, n, dtype):
    check(op, operands(op, n, 5, ((2,), (2,)), dtype, card))


@pytest.mark.sampled("op")
@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize("n", [7, 45])
def test_every_kernel_in_complex128(card, op, n):
    check(op, operands(op, n, 5, ((2,), (2,)), C128, card))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("op", "dtype"), [*((op, F64) for op in FUNCTIONS), (tc.inv, C64)], ids=name_of)
def test_cutlass_plans_in_other_dtypes(card, op, dtype):
    check(op, operands(op, 131, 5, dtype=dtype, device=card), ["cutlass_sm80"])


@pytest.mark.parametrize("shape", [(2, 9, 4), (3, 20), (70, 33), (1, 5), (5, 1)])
def test_a_rectangular_factorization(target, shape):
    check(tc.lu_factor, [shuffled(*shape).float().to(target)])


@pytest.mark.parametrize(("n", "columns"), [(3, 1), (7, 6), (7, 70), (40, 2)])
def test_both_sides_and_the_adjoint(target, n, columns):
    for left, adjoint in itertools.product((True, False), repeat=2):
        tensors = operands(tc.lu_solve, n, columns, ((2,), (2,)), F32, target, left)
        check(tc.lu_solve, tensors, left=left, adjoint=adjoint)
    check(tc.solve, operands(tc.solve, n, columns, dtype=F32, device=target, left=False), [None], left=False)


@pytest.mark.parametrize("op", [tc.lu_solve, tc.solve_ex], ids=name_of)
@pytest.mark.parametrize("n", [7, 40])
@pytest.mark.parametrize(
    "batches", [((), (3,)), ((2,), ()), ((2, 1), (1, 3)), ((2, 1, 2, 1), (1, 2, 1, 2))], ids=str
)
def test_batches_broadcast(target, op, n, batches):
    for left in (True, False):
        tensors = operands(op, n, 3, batches, F32, target, left)
        check(op, tensors, [None, *{"reference"} & set(kernels_for(op, *tensors, left=left))], left=left)


def test_b_holds_vectors_where_pytorch_takes_it_so(target):
    for batch, shape in [((), (3,)), ((2,), (3,)), ((2,), (2, 3)), ((3,), (3, 3)), ((2,), (3, 3))]:
        check(tc.solve, [shuffled(*batch, 3, 3).float().to(target), torch.randn(shape, device=target)])


@pytest.mark.parametrize("op", ALL_FUNCTIONS, ids=name_of)
def test_empty_sizes(target, op):
    for n, columns, batch in [(0, 2, (2,)), (0, 0, ()), (3, 0, (2,)), (3, 2, (0,))]:
        tensors = operands(op, n, columns, (batch, batch), F32, target)
        assert_close(op(*tensors), plain(op, *tensors), (n, columns, batch))
        assert tc.verify(op, *tensors)


@pytest.mark.parametrize("op", ALL_FUNCTIONS, ids=name_of)
def test_results_have_pytorchs_names_and_strides(target, op):
    for options in [{}, *[{"left": False}] * (op is tc.lu_solve)]:
        tensors = operands(op, 4, 3, ((2,), (2,)), F32, target, **options)
        got, want = op(*tensors, **options), plain(op, *tensors, **options)
        assert [x.stride() for x in as_tuple(got)] == [x.stride() for x in as_tuple(want)]
        assert all(hasattr(want, name) for name in getattr(got, "_fields", ()))


@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
        lambda x: x[:1].expand_as(x),
        lambda x: torch.complex(x, -x).conj().imag if x.is_floating_point() else x,
    ],
    ids=["columns", "strided", "misaligned", "expanded", "negated"],
)
def test_any_view_is_an_input(target, op, view):
    for n in (7, 40):
        tensors = [view(x) for x in operands(op, n, 3, ((2,), (2,)), F32, target)]
        assert_close(op(*tensors), plain(op, *tensors))


@pytest.mark.parametrize("n", [7, 40])
def test_any_exchanges_are_pivots(target, n):
    """A factorization never exchanges with an earlier row, but LAPACK's solve would."""
    lu, _, b = operands(tc.lu_solve, n, 3, ((2,), (2,)), F32, target)
    for adjoint in (False, True):
        pivots = torch.randint(1, n + 1, (2, n), dtype=torch.int32, device=target)
        check(tc.lu_solve, [lu, pivots, b], adjoint=adjoint)


def test_more_pivots_than_shared_memory_holds_at_once(card):
    """The gradient of a factorization permutes with these kernels, and needs no large triangle."""
    pivots, x = torch.randint(1, 2200, (2100,), dtype=torch.int32), torch.randn(2200, 2)
    expected = x.clone()
    for k, row in enumerate(pivots.tolist()):
        expected[[k, row - 1]] = expected[[row - 1, k]]
    assert torch.equal(_exchange_rows(x.to(card), pivots.to(card)).cpu(), expected)
    assert torch.equal(_exchange_rows(expected.to(card), pivots.to(card), undo=True).cpu(), x)


@pytest.mark.parametrize("op", [tc.solve_ex, tc.inv_ex], ids=name_of)
def test_a_batch_goes_by_pieces_where_its_workspace_is_too_large(card, op, monkeypatch):
    monkeypatch.setattr(LUOperation, "step_bytes", lambda *args: 0)
    tensors = operands(op, 40, 2, ((3, 1), (1, 2)), F32, card)
    assert tc.explain(op, *tensors)._choice.plan.workspace_bytes < 2 * 40 * 40 * 8
    assert_close(op(*tensors), plain(op, *tensors))


def test_a_determinant_beyond_the_range_of_its_dtype(target):
    for scale in (1e-30, 1e30):
        a = (shuffled(3, 20, 20) * scale).float().to(target)
        check(tc.slogdet, [a])
