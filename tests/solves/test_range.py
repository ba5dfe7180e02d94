"""The ends of the number range, and values that an entry does not see, in every kernel."""

import math

import pytest
import torch

from tests.support.product_ops import NAN, assert_same
from tests.support.solve_ops import (
    assert_close,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    hidden,
    trsm,
    trtri,
    well_conditioned,
)

F32, F64, INF = torch.float32, torch.float64, math.inf
# Three tiles, two blocks of `vector`, and one level of recursion.
ORDERS = {
    "small": 21,
    "batched": 37,
    "resident": 43,
    "vector": 139,
    "sm80": 139,
    "strips": 75,
    "blocked": 139,
}
FACTORED_ORDERS = [("small", 13), ("resident", 45), ("sm80", 45), ("sm80", 139), ("blocked", 171)]
INVERTERS = ["small", "resident", "sm80", "strips", "blocked"]
both_types = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
every_kernel = pytest.mark.parametrize("kernel", ORDERS)
pytestmark = pytest.mark.usefixtures("early_recursion")


def substituted(a, b):
    """IEEE forward substitution, which skips no zero."""
    x = b.clone()
    for i in range(a.shape[-1]):
        x[..., i, :] /= a[..., i, i, None]
        x[..., i + 1 :, :] -= a[..., i + 1 :, i, None] * x[..., i, None, :]
    return x


def solved(card, kernel, a, b, upper=False, in_place=False):
    """For a lower triangle. With `upper`, the kernel gets the same systems backwards."""
    a, b = hidden(a), b.clone()
    a, b = (x.to(card) for x in ((a.flip(-2, -1), b.flip(-2)) if upper else (a, b)))
    x = trsm(a, b, upper=upper, kernel=kernel, out=b if in_place else torch.full_like(b, 7)).cpu()
    return x.flip(-2) if upper else x


def assert_same_with_nan(x, expected):
    torch.testing.assert_close(x, expected.to(x.dtype), rtol=0, atol=0, equal_nan=True)


def assert_as_ieee(x, expected):
    """Each system is judged by its own size."""
    is_finite = expected.isfinite()
    assert_same_with_nan(x.where(~is_finite, 0), expected.where(~is_finite, 0))
    size = expected.where(is_finite, 0).abs().amax(-2, keepdim=True).double().clamp_min(1e-300)
    assert_close((x.where(is_finite, 0) / size).to(x.dtype), expected.where(is_finite, 0) / size)


def coarse(*shape):
    """Multiples of 1/8, which stay exact when they are scaled down to subnormal numbers."""
    return torch.randint(-8, 9, shape, dtype=F64) / 8


@both_types
@every_kernel
def test_a_diagonal_whose_reciprocal_is_out_of_range(card, kernel, dtype):
    n, limits = ORDERS[kernel], torch.finfo(dtype)
    sizes = torch.tensor(
        [limits.tiny / 16, limits.tiny * limits.eps, limits.max, -limits.max / 3], dtype=dtype
    )
    a, b = sizes[:, None, None] * torch.eye(n, dtype=dtype), sizes[:, None, None].repeat(1, n, 2)
    x = solved(card, kernel, a, b)
    assert_same(x[:2], torch.ones(2, n, 2))
    assert (x[2:] - 1).abs().max() <= limits.eps / 2


@both_types
@every_kernel
@pytest.mark.parametrize("upper", [False, True])
def test_a_few_extreme_rows_among_ordinary_ones(card, kernel, dtype, upper):
    n, limits = ORDERS[kernel], torch.finfo(dtype)
    a, x = coarse(n, n).tril(-1) / 32 + torch.eye(n), coarse(n, 3)
    rows = torch.ones(n, 1, dtype=F64)
    rows[[n // 4, n - 2]], rows[n // 2] = limits.tiny / 16, 2.0 ** (math.frexp(limits.max)[1] - 1)
    given = (rows * a).to(dtype), (rows * (a @ x)).to(dtype)
    assert_close(solved(card, kernel, *given, upper, in_place=upper), x)


@every_kernel
def test_float32_keeps_its_digits_at_any_scale(card, kernel):
    n = ORDERS[kernel]
    scales = torch.tensor([[1e-37, 1e-37], [1e-37, 1], [1e30, 1e-7], [1, 1e-37], [1e37, 1e37], [1, 1e37]])
    a = (well_conditioned(n) * scales[:, 0, None, None]).float()
    b = (torch.randn(n, 2, dtype=F64) * scales[:, 1, None, None]).float()
    assert_as_ieee(solved(card, kernel, a, b), substituted(a.double(), b.double()))


@pytest.mark.parametrize("kernel", INVERTERS)
def test_inverses_keep_their_digits_at_any_scale(card, kernel):
    n = ORDERS[kernel]
    for scale in (1e-37, 1e36):
        a = (well_conditioned(n) * scale).float().tril()
        assert_close(trtri(a.to(card), kernel=kernel), a.double().inverse())
    for scale in (1e-18, 1e18):
        a = (well_conditioned(n) * scale).float().tril()
        assert_close(cholesky_inverse(a.to(card), kernel=kernel), (a.double() @ a.double().mT).inverse())


@both_types
@every_kernel
def test_inf_and_nan_go_where_substitution_puts_them(card, kernel, dtype):
    """The signs let Inf run to the end of its system."""
    n, largest = ORDERS[kernel], torch.finfo(dtype).max
    a = (torch.eye(n) - (0.1 + torch.rand(n, n)).tril(-1) / n).to(dtype).repeat(5, 1, 1)
    b = (1 + torch.rand(5, n, 4)).to(dtype)
    b[0, 3, 0], b[0, n // 2, 1], b[0, 3, 2], b[0, n - 4, 2] = INF, -INF, INF, -INF
    a[1, n // 2, n // 2], a[1, n - 3, 2] = INF, -INF
    a[2, n // 3, n // 3], b[2, : n // 3 + 1, 0] = 0, 0
    a[3, 9, 8], a[3, n - 2, 9], b[3, 8, :2] = -largest / 16, 0, 64
    b[3, :9, 2:] = 0
    expected = substituted(a, b)
    assert expected[0, -1, 0] == INF and expected[1, n // 2, 0] == 0 and expected[3, -1, 0].isnan()
    for upper in (False, True):
        assert_as_ieee(solved(card, kernel, a, b, upper, in_place=not upper), expected)


def signalling_nan(dtype):
    bits = torch.tensor(0x7F800001, dtype=torch.int32) if dtype is F32 else torch.tensor(0x7FF << 52 | 1)
    return bits.view(dtype)


@both_types
@every_kernel
def test_an_entry_is_not_touched_by_a_value_that_it_does_not_see(card, kernel, dtype):
    n = ORDERS[kernel]
    a, b = well_conditioned(4, n).to(dtype), torch.randn(4, n, 3, dtype=dtype)
    expected = solved(card, kernel, a, b)
    late, middle = n - 2, n // 2 - 1
    b[0, late, 0], b[0, middle, 2], a[1, middle, 1], a[2, -1, 0] = NAN, NAN, NAN, signalling_nan(dtype)
    expected[0, late:, 0] = expected[0, middle:, 2] = expected[1, middle:] = expected[2, -1] = NAN
    assert_same_with_nan(solved(card, kernel, a, b), expected)
    b[0, late, 0], b[0, middle, 2], a[1, middle, 1], a[2, -1, 0] = INF, -INF, INF, INF
    x = solved(card, kernel, a, b)
    assert_same_with_nan(x.where(x.isfinite(), NAN), expected)


@both_types
@pytest.mark.parametrize("kernel", INVERTERS)
def test_an_inverse_keeps_its_zeros_and_its_earlier_rows(card, kernel, dtype):
    n = ORDERS[kernel]
    a, row = well_conditioned(3, n).to(dtype), n // 2
    expected = trtri(a.to(card), kernel=kernel)
    a[0, row, 3], a[1, row, 3] = NAN, INF
    x = trtri(a.to(card), kernel=kernel, out=torch.full_like(expected, 7))
    assert_same(x[:, :row], expected[:, :row])
    assert_same(x[2], expected[2])
    assert not x.triu(1).any() and not x[:2, row:, :4].isfinite().any()


@both_types
@pytest.mark.parametrize(("kernel", "n"), FACTORED_ORDERS)
def test_tiny_and_huge_matrices_are_factored(card, kernel, n, dtype):
    limits, a = torch.finfo(dtype), well_conditioned(n)
    scales = torch.tensor([limits.tiny * 8, limits.max**0.7, limits.max], dtype=F64)[:, None, None]
    a = (a / a.max() * scales).to(dtype)
    factor = cholesky(a.to(card), kernel=kernel).cpu()
    assert_close((factor / scales.sqrt()).to(dtype), torch.linalg.cholesky(a / scales))


def test_subnormal_terms_do_not_add_up_to_an_error_of_the_diagonal(card):
    n, limits = 2048 if card.type == "cuda" else 320, torch.finfo(F32)
    a = (well_conditioned(n) * limits.tiny).float()
    factor = cholesky(a.to(card), kernel="sm80").cpu().double()
    assert (factor @ factor.mT - a).abs().max() <= 16 * limits.eps * float(a.max())


@pytest.mark.parametrize(("kernel", "n"), FACTORED_ORDERS)
def test_a_factor_s_columns_may_nearly_fill_the_range(card, kernel, n):
    """The leading TF32 piece of such an entry is 2**64, whose square overflows."""
    lower = torch.eye(n, dtype=F64) * 2.0**56
    lower[9, 9] = lower[-1, 9] = 2.0**64 - 2.0**50
    factor = cholesky((lower @ lower.mT).float().to(card), kernel=kernel).cpu().double()
    assert_close((factor @ factor.mT / 2.0**128).float(), lower @ lower.mT / 2.0**128)


@both_types
@pytest.mark.parametrize(("kernel", "n"), FACTORED_ORDERS)
def test_a_factorization_fails_at_the_row_of_inf_or_nan(card, kernel, n, dtype):
    a = well_conditioned(5, n).to(dtype)
    clean = cholesky(a.to(card), kernel=kernel)
    a[0, n - 2, 9], a[1, n - 2, 9], a[2, -1, 0], a[3, 10, 10] = INF, signalling_nan(dtype), -INF, INF
    factor, info = cholesky_ex(a.to(card), kernel=kernel)
    assert info.tolist() == [n - 1, n - 1, n, 0, 0]
    assert_same(factor[4], clean[4])
    assert not factor.triu(1).any() and factor[3, 10, 10] == INF and not factor[3, 11:, 10].any()
    others = [i for i in range(n) if i != 10]
    assert_close(factor[3, others][:, others], torch.linalg.cholesky(a[3, others][:, others].double()))


@pytest.mark.parametrize("n", [20, 70])
def test_the_gradient_of_a_factorization_at_any_scale(card, n):
    a, grad = well_conditioned(n), torch.randn(n, n)
    for scale in (1e-36, 1e36):
        given = (a * scale).float()
        exact, ours = given.double().requires_grad_(), given.to(card).requires_grad_()
        cholesky(ours).backward(grad.to(card))
        torch.linalg.cholesky(exact).backward(grad.double())
        assert_close(ours.grad, exact.grad)


def test_both_passes_of_cholesky_solve_take_a_subnormal_diagonal(card):
    factor, b = torch.eye(20), torch.ones(20, 2)
    factor[3, 3], b[3] = 2.0**-130, 2.0**-149
    for kernel in ("batched", "sm80"):
        assert_same(cholesky_solve(b.to(card), factor.to(card), kernel=kernel), b.where(b == 1, 2.0**111))


@pytest.mark.parametrize("kernel", ["vector", "sm80", "blocked", "batched"])
def test_a_long_sum_of_positive_terms_does_not_drift(card, kernel):
    n = 16384 if card.type == "cuda" and kernel != "batched" else 512
    a, b = torch.eye(n, device=card), 1 + torch.rand(n, 2, device=card)
    a[-16:, :-16], b[-16:] = -torch.rand(16, n - 16, device=card), 0
    errors = trsm(a, b, kernel=kernel)[-16:] / (-a[-16:, :-16].double() @ b[:-16].double()) - 1
    assert errors.mean().abs() < 2 * torch.finfo(F32).eps and errors.abs().max() < 16 * torch.finfo(F32).eps
