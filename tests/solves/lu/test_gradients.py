"""Derivatives in both modes and of second order, against finite differences and PyTorch's own."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import trimat_cutlass as tc
from tests.support.lu_ops import (
    FUNCTIONS,
    as_tuple,
    assert_close,
    is_inexact,
    name_of,
    operands,
    plain,
    shuffled,
)
from trimat_cutlass._bench.case import matmul_precision

C128 = torch.complex128


def smooth(op, function, tensors, **options):
    """`function` as one of the floating tensors, with one result that holds all gradients of `op`."""

    def call(*floating):
        given = iter(floating)
        results = function(*(next(given) if is_inexact(x) else x for x in tensors), **options)
        if op is tc.slogdet and results[0].is_complex():
            return results[0] * results[1]
        return as_tuple(results)[op is tc.slogdet]

    return call, [x.detach().requires_grad_() for x in tensors if is_inexact(x)]


def case(op, name="", n=3, batches=((2,), (2,)), tensors=None, dtype=torch.float64, **options):
    left = options.get("left", True)
    make = tensors or (lambda: operands(op, n, 2, batches, dtype, left=left))
    return pytest.param(op, make, options, id=f"{op.__name__} {name} {options or ''}".strip())


CASES = [
    *(case(op) for op in FUNCTIONS),
    *(case(op, "order 1", n=1) for op in (tc.lu_factor_ex, tc.lu_solve)),
    case(tc.lu_factor, "tall", tensors=lambda: [shuffled(2, 5, 3)]),
    case(tc.lu_factor, "wide", tensors=lambda: [shuffled(2, 3, 5)]),
    case(tc.lu_solve, left=False),
    case(tc.lu_solve, "shared factors", batches=((), (2,)), adjoint=True),
    case(tc.lu_solve, "shared b", batches=((2,), ()), left=False, adjoint=True),
    case(tc.solve_ex, "broadcast", batches=((2, 1), (1, 2)), left=False),
    case(tc.solve, "one vector", tensors=lambda: [shuffled(2, 3, 3), torch.randn(3).double()]),
    case(tc.solve, "vectors", tensors=lambda: [shuffled(3, 3, 3), torch.randn(3, 3).double()]),
    *(case(op, "complex", dtype=C128) for op in FUNCTIONS),
    case(tc.lu_factor, "complex, tall", tensors=lambda: [shuffled(5, 3, dtype=C128)]),
    case(tc.lu_factor, "complex, wide", tensors=lambda: [shuffled(3, 5, dtype=C128).conj()]),
    case(tc.lu_solve, "complex", dtype=C128, left=False),
    case(tc.lu_solve, "complex", batches=((), (2,)), dtype=C128, adjoint=True),
    case(tc.lu_solve, "complex", dtype=C128, left=False, adjoint=True),
    case(tc.solve_ex, "complex", batches=((), (2,)), dtype=C128, left=False),
]
every_case = pytest.mark.parametrize(("op", "make", "options"), CASES)


@every_case
def test_finite_differences(op, make, options):
    function, leaves = smooth(op, op, make(), **options)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


def gradients_and_tangent(function, leaves):
    result = function(*leaves)
    gradients = torch.autograd.grad(result.sin().sum().real, leaves)
    with forward_ad.dual_level():
        moved = function(*(forward_ad.make_dual(x.detach(), x.detach().cos()) for x in leaves))
        return *gradients, forward_ad.unpack_dual(moved).tangent


@every_case
def test_the_kernels_give_pytorchs_derivatives(card, op, make, options):
    tensors = [x.to(card) for x in make()]
    ours, theirs = (smooth(op, each, tensors, **options) for each in (op, functools.partial(plain, op)))
    for got, want in zip(gradients_and_tangent(*ours), gradients_and_tangent(*theirs), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-12, check_device=False)


@pytest.mark.parametrize("index", [0, 1], ids=["sign", "logabsdet"])
def test_either_result_of_a_complex_slogdet_has_a_gradient_by_itself(index):
    a = shuffled(2, 3, 3, dtype=C128).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: tc.slogdet(x)[index], a, check_forward_ad=True, fast_mode=True)
    assert not tc.slogdet(a.real).sign.requires_grad


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
def test_derivatives_ignore_tf32_and_autocast_and_are_verified(card, op, monkeypatch):
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    tensors = operands(op, 40, 40, dtype=torch.float32, device=card)
    with matmul_precision("tf32"), torch.autocast(card.type, torch.bfloat16):
        got = gradients_and_tangent(*smooth(op, op, tensors))
    wide = [x.double() if x.is_floating_point() else x for x in tensors]
    for own, want in zip(
        got, gradients_and_tangent(*smooth(op, functools.partial(plain, op), wide)), strict=True
    ):
        assert own.dtype == torch.float32 and (own.cpu() - want.cpu()).norm() <= 1e-5 * want.norm()


@pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)
def test_hessians_by_every_order_of_transforms(op):
    """The factors that a solve keeps are constants, which no mix of modes may take them for."""
    function, (x, *others) = smooth(op, op, operands(op, 2, 1))

    def loss(x):
        return function(x, *others).sin().sum()

    want = torch.autograd.functional.hessian(loss, x)
    forward, reverse = torch.func.jacfwd, torch.func.jacrev
    for outer, inner in ((forward, reverse), (reverse, forward), (forward, forward), (reverse, reverse)):
        with torch.no_grad():
            torch.testing.assert_close(outer(inner(loss))(x), want)


@pytest.mark.parametrize("op", [tc.solve, tc.slogdet], ids=name_of)
def test_a_first_gradient_factors_nothing_again(host_card, op):
    function, leaves = smooth(op, op, operands(op, 3))
    function(*leaves).sum().backward()
    assert [x for x in host_card.launched if getattr(x, "elimination", None)] == host_card.launched[:1]
    assert_close(leaves[0].grad, torch.autograd.grad(as_tuple(plain(op, *leaves))[-1].sum(), leaves)[0])
