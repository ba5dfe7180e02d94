"""What only complex numbers have: the rule for pivots, the range of division, and conjugated views."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.lu_ops import FUNCTIONS, assert_close, kernels_for, name_of, operands, plain
from trimat_cutlass._torch import call_cache
from trimat_cutlass._torch.entry import bind
from trimat_cutlass._torch.verification import compare

C64, C128 = torch.complex64, torch.complex128
both_dtypes = pytest.mark.parametrize("dtype", [C64, C128], ids=str)


@both_dtypes
def test_the_pivot_is_the_first_with_the_largest_sum_of_its_parts(card, dtype):
    most, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    # Each column has its pivot in the middle.
    columns = [
        [1.5, 1 + 1j, 1.75j],
        [1, -1 + 1j, 2j],
        [most, most * (0.75 + 0.5j), 0],
        [most * (0.75 + 0.5j), most * (0.75 - 0.75j), most * (1 + 0.25j)],
        [least, least * (1 + 1j), 0],
    ]
    a = torch.zeros(len(columns), 7, 1, dtype=dtype)
    a[:, ::3, 0] = torch.tensor(columns, dtype=dtype)
    for kernel in kernels_for(tc.lu_factor, a.to(card)):
        lu, pivots = tc.lu_factor(a.to(card), kernel=kernel)
        assert pivots.tolist() == [[4]] * len(a), kernel
        quotients = [0.75 - 0.75j, -0.5 - 0.5j, 1 / (0.75 + 0.5j), (3 + 2j) / (3 - 3j), 0.5 - 0.5j]
        assert_close(lu[:, 3, 0], torch.tensor(quotients, dtype=C128), kernel)


def test_verify_refuses_a_pivot_that_only_has_the_largest_modulus():
    a = torch.tensor([[1.5], [1 + 1j]])
    operation, call = bind(tc.lu_factor_ex, (a,), {})
    found = [torch.tensor([[1.5], [(1 + 1j) / 1.5]]), torch.tensor([1]).int(), torch.tensor(0).int()]
    assert not compare(operation, call, found.copy)[1] and tc.verify(tc.lu_factor_ex, a)


@both_dtypes
def test_no_square_overflows_or_underflows(card, dtype):
    """The last scale is subnormal."""
    exponents = torch.tensor([100, 125, -100, -140] if dtype == C64 else [600, 1021, -600, -1060])
    scales = (2.0 ** exponents.double())[:, None, None]
    a, b = ((scales * x).to(card, dtype) for x in (3 + 4j, 5 + 0j))
    for kernel in kernels_for(tc.solve, a, b):
        assert_close(tc.solve(a, b, kernel=kernel), torch.full(a.shape, 0.6 - 0.8j, dtype=C128), kernel)
        expected = torch.full((4,), 0.6 + 0.8j, dtype=C128), (5 * scales).log().flatten()
        assert_close(tc.slogdet(a, kernel=kernel), expected, kernel)


@both_dtypes
def test_a_repeated_row_gives_a_zero_pivot(card, dtype):
    a = torch.randn(9, 6, 6, dtype=dtype, device=card)
    a[:, 4] = a[:, 1]
    for kernel in kernels_for(tc.lu_factor, a)[:-1]:  # the reference multiplies by a reciprocal
        assert tc.lu_factor_ex(a, kernel=kernel).info.tolist() == [6] * 9, kernel


@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize("n", [7, 45])
def test_conjugated_views_are_read_in_place(card, op, n, monkeypatch):
    call_cache.clear()
    monkeypatch.setattr(call_cache, "_indirectly", lambda *args: pytest.fail("it made a copy"))
    names = {tc.lu_solve: ("left", "adjoint"), tc.solve: ("left",)}.get(op, ())
    for values in itertools.product((True, False), repeat=len(names)):
        options = dict(zip(names, values, strict=True))
        tensors = operands(op, n, 2, ((), (2,)), C64, card, options.get("left", True))
        for views in ({0}, {len(tensors) - 1}, {0, len(tensors) - 1})[: 3 if names else 1]:
            given = [x.conj() if index in views else x for index, x in enumerate(tensors)]
            for kernel in (None, "reference"):
                assert_close(
                    op(*given, **options, kernel=kernel), plain(op, *given, **options), (options, views)
                )
    call_cache.clear()


@pytest.mark.parametrize("n", [7, 45])
def test_out_may_be_the_conjugate_of_the_input(target, n):
    for conjugates_a, conjugates_out in ((True, False), (False, True), (True, True)):
        memory = operands(tc.lu_factor, n, dtype=C64, device=target)[0].mT
        a, out = (memory.conj() if x else memory for x in (conjugates_a, conjugates_out))
        expected = plain(tc.lu_factor_ex, a)
        others = (x.to(target) * 0 for x in expected[1:])
        assert_close(tc.lu_factor_ex(a, out=(out, *others)), expected, (conjugates_a, conjugates_out))


@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
def test_vmap_over_conjugated_views(op):
    tensors = [x.conj() for x in operands(op, 3, 2, ((2,), (2,)), C64)]
    assert_close(torch.vmap(op)(*tensors), plain(op, *tensors))
