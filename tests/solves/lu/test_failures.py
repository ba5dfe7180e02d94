"""Singular matrices, NaN and pivots out of range: each is reported, and stays within its own matrix."""

import pytest
import torch

import trimat_cutlass as tc
from tests.support.exhaustive import only_exhaustive
from tests.support.lu_ops import FUNCTIONS, as_tuple, assert_close, kernels_for, name_of, operands, plain

F32, C64 = torch.float32, torch.complex64
RAISING = [tc.lu_factor, tc.solve, tc.inv]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_singularity_is_found_at_every_batch_size(target, count):
    a, b = torch.tensor([1.0, 1, 0], device=target).diag().repeat(count, 1, 1), torch.ones(3, device=target)
    for kernel in kernels_for(tc.inv, a):
        for results in (
            f(*x, kernel=kernel) for f, *x in [(tc.lu_factor_ex, a), (tc.solve_ex, a, b), (tc.inv_ex, a)]
        ):
            assert results.info.tolist() == [3] * count, kernel
        sign, logarithm = tc.slogdet(a, kernel=kernel)
        assert not sign.signbit().any() and not sign.any() and logarithm.isneginf().all()


@pytest.mark.parametrize("op", RAISING, ids=name_of)
def test_the_error_names_the_matrix_and_out_is_untouched(target, op):
    tensors = operands(op, 3, 2, ((2, 2), (2, 2)), F32, target)
    out = op(*tensors)
    before = [x.clone() for x in as_tuple(out)]
    tensors[0][1, 0, :, 1] = 0
    with pytest.raises(torch.linalg.LinAlgError, match=rf"{op.__name__}: \(Batch element 2\).* singular"):
        op(*tensors, out=out)
    assert all(map(torch.equal, as_tuple(out), before))
    with pytest.raises(torch.linalg.LinAlgError, match=rf"{op.__name__}: the .* singular"):
        op(*(x[1, 0] for x in tensors))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.vmap(op)(*tensors)


def test_a_singular_matrix_raises_without_a_right_hand_side(target):
    with pytest.raises(torch.linalg.LinAlgError):
        tc.solve(torch.ones(2, 2, device=target), torch.ones(2, 0, device=target))


@pytest.mark.sampled(at_most=4)
@pytest.mark.parametrize("op", [tc.lu_factor_ex, tc.solve_ex, tc.inv_ex, tc.slogdet], ids=name_of)
@pytest.mark.parametrize(("n", "dtype"), [(7, F32), (40, F32), (152, F32), only_exhaustive(40, C64)], ids=str)
def test_bad_matrices_leave_the_others_right(card, op, n, dtype):
    tensors = operands(op, n, 3, ((7,), (7,)), dtype, card)
    a, good = tensors[0], [0, 3, 6]
    a[1], a[2, :, n // 2], a[4, n // 2, 1], a[5, -1, -1] = torch.nan, 0, torch.inf, torch.nan
    expected = plain(op, *(x[good] for x in tensors))
    for kernel in kernels_for(op, *tensors):
        results = op(*tensors, kernel=kernel)
        assert_close([x[good] for x in results], expected, kernel)
        assert results[op is tc.slogdet][[1, 5]].reshape(2, -1).isnan().any(1).all(), kernel
        if op is not tc.slogdet:
            assert results.info[2] == n // 2 + 1, kernel
        if op is tc.lu_factor_ex:
            assert ((results.pivots > torch.arange(n, device=card)) & (results.pivots <= n)).all(), kernel
        assert (report := tc.verify(op, *tensors, kernel=kernel)), report


@pytest.mark.parametrize(("n", "dtype"), [(7, F32), (40, F32), (7, C64)], ids=str)
def test_a_pivot_out_of_range_gives_nan(target, n, dtype):
    lu, pivots, b = operands(tc.lu_solve, n, 3, ((6,), (6,)), dtype, target)
    pivots[1:5, 2] = torch.tensor([0, n + 1, -(2**31), 2**31 - 1])
    for adjoint in (False, True):
        expected = plain(tc.lu_solve, lu[::5], pivots[::5], b[::5], adjoint=adjoint)
        for kernel in kernels_for(tc.lu_solve, lu, pivots, b):
            x = tc.lu_solve(lu, pivots, b, adjoint=adjoint, kernel=kernel)
            assert_close(x[::5], expected, kernel)
            assert x[1:5].isnan().all(), kernel
    assert tc.verify(tc.lu_solve, lu, pivots, b)


def test_nan_in_one_right_hand_side_stays_there(target):
    for n in (7, 40):
        a, b = operands(tc.solve, n, 3, dtype=F32, device=target)
        clean = tc.solve(a, b)
        b[n // 2, 1] = torch.nan
        x = tc.solve(a, b)
        assert x[:, 1].isnan().all() and torch.equal(x[:, ::2], clean[:, ::2])
        assert tc.verify(tc.solve, a, b)


@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x.tolist(), TypeError, "has type list"),
        (lambda x: x.long(), TypeError, "has dtype torch.int64"),
        (lambda x: x.half(), TypeError, "has dtype torch.float16"),
        (lambda x: x.to_sparse(), TypeError, "expected a dense one"),
        (lambda x: x.flatten()[0], ValueError, r"has shape \(\)"),
        (lambda x: x[:1].expand(2**31, *x.shape[1:]), ValueError, r"below 2\*\*31"),
    ],
)
def test_a_bad_tensor_is_refused_before_any_launch(host_card, op, spoil, error, message):
    good = operands(op, 3, 2, ((2,), (2,)))
    for index, x in enumerate(good):
        with pytest.raises(error, match=message):
            op(*good[:index], spoil(x), *good[index + 1 :])
    assert not host_card.launched


A, WIDE, PIVOTS = torch.eye(3), torch.ones(3, 4), torch.ones(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tc.inv(WIDE), ValueError, "a has shape .* expected square"),
        (lambda: tc.slogdet(WIDE), ValueError, "a has shape .* expected square"),
        (lambda: tc.solve(WIDE, A), ValueError, "a has shape .* expected square"),
        (lambda: tc.solve(A, WIDE.mT), ValueError, "b has shape .* expected 3 rows"),
        (lambda: tc.solve(A, WIDE, left=False), ValueError, "b has shape .* expected 3 columns"),
        (lambda: tc.solve(A, WIDE[0]), ValueError, "b has 4 entries; expected 3"),
        (lambda: tc.solve(A, A[0], left=False), ValueError, "stands for vectors"),
        (lambda: tc.solve(A.expand(2, 3, 3), A.expand(4, 3, 3)), ValueError, "b has batch shape"),
        (lambda: tc.solve(A, A.double()), TypeError, "b has dtype torch.float64"),
        (lambda: tc.solve(A, A, left=1), TypeError, "left has type int"),
        (lambda: tc.lu_solve(WIDE, PIVOTS, A), ValueError, "LU has shape .* expected square"),
        (lambda: tc.lu_solve(A, PIVOTS[1:], A), ValueError, r"pivots has shape \(2,\); expected \(3,\)"),
        (lambda: tc.lu_solve(A, PIVOTS, A[0]), ValueError, "b has shape .* expected 2 or more"),
        (lambda: tc.lu_solve(A, PIVOTS.to("meta"), A), ValueError, "pivots is on meta"),
        (lambda: tc.inv(A, kernel="strips"), ValueError, "does not exist here"),
        (lambda: tc.inv(torch.eye(999), kernel="small"), ValueError, "cannot serve this call"),
        (lambda: tc.inv(A, out=WIDE), ValueError, r"out has shape \(3, 4\)"),
        (lambda: tc.inv(A, out=A[0].expand(3, 3)), ValueError, "out overlaps itself"),
        (lambda: tc.inv(A.clone().requires_grad_(), out=A), RuntimeError, "out= does not support"),
        (lambda: tc.lu_factor_ex(A, out=(A, PIVOTS)), TypeError, r"3 tensors \(LU, pivots, info\)"),
        (lambda: tc.lu_factor(A, out=(A, PIVOTS.long())), TypeError, r"out\[1\] .* expected an int32"),
        (lambda: tc.slogdet(A, out=(A[0, 0], A[0])), ValueError, r"out\[1\] has shape \(3,\)"),
    ],
)
def test_an_error_names_the_argument(host_card, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not host_card.launched
