"""complex64 and complex128: every kernel on conjugated views, the number range, stability and derivatives."""

import functools
import math
import random

import pytest
import scipy.linalg
import torch
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.solves.test_kernels import C64, C128, FACTORIZERS, check, laid_out
from tests.solves.test_range import FACTORED_ORDERS, coarse, solved, substituted
from tests.solves.test_stability import (
    SMOOTH,
    assert_as_stable,
    column_residuals,
    factor_residual,
    matrices,
    order_for,
    with_twice_the_least_jitter,
)
from tests.solves.test_torch import CASES, make, of_hermitian
from tests.support.product_ops import INF, NAN, assert_same
from tests.support.solve_ops import (
    PLAIN,
    assert_close,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    hidden,
    kernel_matrix,
    trsm,
    trtri,
    well_conditioned,
    wide,
)
from trimat_cutlass._solves.cholesky_gradient import _cholesky_gradient
from trimat_cutlass._solves.kernels import gradient, sm80, strips
from trimat_cutlass._torch import call_cache

# The last is past the edge of a tile, a square or a block.
ORDERS = {
    "small": (1, 5, 16, 13),
    "vector": (1, 32, 260, 139),
    "batched": (7, 16, 17, 70),
    "resident": (1, 8, 68, 41),
    "sm80": (9, 64, 200, 139),
    "strips": (8, 9, 128, 75),
    "blocked": (273, 139),
    "cutlass_sm80": (139,),
    "reference": (1, 131, 5),
}
SOLVERS = list(ORDERS)[:-2]
both_types = pytest.mark.parametrize("dtype", [C64, C128], ids=str)
# Compiling bounds the GPU suite, so by default it takes one case of each kernel and dtype, and few others.
rare_on_gpu = pytest.mark.exhaustive("gpu")
mostly_complex64 = pytest.mark.parametrize("dtype", [C64, pytest.param(C128, marks=rare_on_gpu)], ids=str)
pytestmark = pytest.mark.usefixtures("early_recursion")


def with_rare_recursion(kernels):
    return [pytest.param(x, marks=[rare_on_gpu] * (x in ("blocked", "cutlass_sm80"))) for x in kernels]


def phases(*shape):
    return torch.randn(shape, dtype=C128).sgn()


def with_phases(a, dtype=C128):
    """A real symmetric matrix as a Hermitian one with the same eigenvalues."""
    turn = phases(a.shape[-1]).to(a.device)
    return (a * turn[:, None] * turn.conj()).to(dtype)


@pytest.mark.sampled("kernel")
@both_types
@pytest.mark.parametrize("kernel", with_rare_recursion(ORDERS))
def test_a_kernel_gives_the_result(card, exhaustive, kernel, dtype):
    rng = random.Random(f"{kernel} {dtype}")
    ops = [trsm, *[cholesky] * (kernel in FACTORIZERS)]
    if exhaustive or (card.type == "cpu" and kernel not in ("sm80", "strips", "blocked", "cutlass_sm80")):
        ops += [cholesky_solve, *[trtri, cholesky_inverse] * (kernel not in ("batched", "vector"))]
    for op in ops:
        is_swept = exhaustive and (op in (trsm, cholesky) or card.type == "cuda")
        for n in ORDERS[kernel][0 if is_swept else -1 :]:
            check(op, kernel, n, dtype, card, rng)


@pytest.mark.exhaustive
@both_types
def test_wide_strips_and_tiles_without_streams(card, monkeypatch, dtype):
    monkeypatch.setattr(strips, "_slabs", lambda step, card: 2)
    monkeypatch.setattr(sm80, "_HANDOFF_PATHS", 0)
    rng, most = random.Random(str(dtype)), strips.MOST_ORDER[dtype]
    for n in (most // 2 + 1, most):
        check(trsm, "strips", n, dtype, card, rng, widths=(17, 36))
    for op in (cholesky, trsm):
        check(op, "sm80", 260, dtype, card, rng)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["sm80", "vector", "strips"])
def test_complex128_fits_the_least_shared_memory(host_card, kernel):
    host_card.card = host_card.card.typical(86)
    check(trsm, kernel, ORDERS[kernel][-1], C128, torch.device("cpu"), random.Random(1), widths=(2,))


@both_types
def test_a_factor_is_hermitian_and_has_no_root_of_a_negative_pivot(target, dtype):
    a = torch.tensor([[[4 + 9j, -2j], [2j, 5]], [[-4, 0], [0, 5]], [[1j, 0], [0, 5]]], dtype=dtype).to(target)
    for upper in (False, True):
        factor, info = cholesky_ex(a, upper=upper)
        assert_close(factor[0].mH if upper else factor[0], torch.tensor([[2, 0], [1j, 2]]))
        assert info.tolist() == [0, 1, 1]


@pytest.mark.sampled(at_most=3)
@mostly_complex64
@pytest.mark.parametrize(("kernel", "n"), FACTORED_ORDERS[:2] + FACTORED_ORDERS[3:])
def test_a_factorization_fails_at_the_first_bad_row_and_takes_any_scale(card, kernel, n, dtype):
    limits, a = torch.finfo(dtype), well_conditioned(n, dtype=C128)
    scales = torch.tensor([limits.tiny * 8, limits.max, 1, 1, 1], dtype=torch.float64)[:, None, None]
    a = (a / a.abs().max() * scales).to(dtype)
    a[2, 9, 9], a[3, n - 2, 3], a[4, -1, 9] = -4, complex(0, NAN), complex(0, INF)
    factor, info = cholesky_ex(a.to(card), kernel=kernel)
    assert info.tolist() == [0, 0, 10, n - 1, n]
    roots = scales[:2].sqrt()
    assert_close((factor[:2].cpu() / roots).to(dtype), PLAIN[cholesky](a[:2] / roots / roots))


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_a_division_does_not_overflow(card, kernel):
    a, b = (torch.tensor([[x]], dtype=C64, device=card) for x in (3e30 + 4e30j, 5e30))
    assert_close(trsm(a, b, kernel=kernel), torch.tensor([[0.6 - 0.8j]], dtype=C128))


@pytest.mark.sampled
@mostly_complex64
@pytest.mark.parametrize("kernel", with_rare_recursion(SOLVERS))
def test_rows_of_any_size_keep_their_digits(card, kernel, dtype):
    """The triangle is a conjugated view, which the slow path reads too."""
    n, limits = ORDERS[kernel][-1], torch.finfo(dtype)
    below, x = (torch.complex(coarse(n, cols), coarse(n, cols)) for cols in (n, 3))
    a = below.tril(-1) / 64 + (0.75 - 0.5j) * torch.eye(n)
    rows = torch.ones(3, n, 1, dtype=torch.float64)
    rows[0, [n // 4, n - 2]], rows[0, n // 2] = limits.tiny / 16, 2.0 ** (math.frexp(limits.max)[1] - 1)
    rows[1], rows[2] = limits.tiny * 4, 2.0**100
    given = (rows * a).to(card, dtype).conj(), (rows * (a.conj() @ x)).to(card, dtype)
    assert_close(trsm(*given, kernel=kernel), x.expand(3, n, 3))


@rare_on_gpu
@pytest.mark.sampled
@both_types
@pytest.mark.parametrize("kernel", with_rare_recursion(SOLVERS))
def test_an_entry_is_not_touched_by_a_value_that_it_does_not_see(card, kernel, dtype):
    n = ORDERS[kernel][-1]
    a, b = well_conditioned(3, n, dtype=dtype), torch.randn(3, n, 3, dtype=dtype)
    expected, late, middle = solved(card, kernel, a, b), n - 2, n // 2 - 1
    assert_close(expected, substituted(wide(a), wide(b)))
    b[0, late, 0], b[0, middle, 2], a[1, middle, 1], a[2, late, late] = (
        INF,
        complex(0, NAN),
        complex(1, INF),
        0,
    )
    expected[0, late:, 0] = expected[0, middle:, 2] = expected[1, middle:] = expected[2, late:] = 7
    x = solved(card, kernel, a, b)
    assert_same(x.where(x.isfinite(), 7), expected)


@pytest.mark.sampled(at_most=1)
@mostly_complex64
@pytest.mark.parametrize("kernel", with_rare_recursion(["resident", "sm80", "blocked"]))
def test_factors_and_solves_are_backward_stable(card, kernel, dtype):
    n = 104 if kernel == "resident" else order_for(card) // (1 if card.type == "cuda" else 2)
    for real in matrices(n, dtype.to_real()):
        a = with_phases(real, dtype)
        lower, b = torch.linalg.cholesky(a), a[:, :: n // 16].contiguous()
        assert_as_stable(
            *(factor_residual(x, a) for x in (cholesky(a.to(card), kernel=kernel), lower)), dtype
        )
        x = trsm(lower.to(card), b.to(card), kernel=kernel)
        theirs = scipy.linalg.solve_triangular(lower.numpy(), b.numpy(), lower=True)
        assert_as_stable(column_residuals(lower, x, b), column_residuals(lower, theirs, b), dtype)


@pytest.mark.gpu
@mostly_complex64
@pytest.mark.parametrize(
    ("n", "batch", "kernel"),
    [
        (16, 9, None),
        (64, 1, None),
        (100, 1000, None),
        (500, 2, None),
        (3000, 1, "sm80"),
        pytest.param(3000, 1, "blocked", marks=rare_on_gpu),
    ],
)
def test_smooth_kernels_need_at_most_twice_pytorch_s_jitter(n, batch, kernel, dtype):
    def succeeds(x):
        return not torch.linalg.cholesky_ex(x.expand(min(batch, 2), n, n)).info.any()

    for kind, length in SMOOTH[: 3 if n > 1000 else None]:
        a = with_twice_the_least_jitter(with_phases(kernel_matrix(kind, n, length).cuda()), succeeds, dtype)
        assert not cholesky_ex(a.expand(batch, n, n), kernel=kernel).info.any(), (kind, length)


@rare_on_gpu
@pytest.mark.sampled(at_most=1)
@both_types
def test_the_gradient_of_a_factorization_is_the_hermitian_part_of_pytorch_s(card, monkeypatch, dtype):
    rng = random.Random(str(dtype))
    monkeypatch.setattr(gradient, "STRIP_ORDER", 128)
    for n, recursive_bytes in ((5, 0), (32, 0), (70, 2**30), (70, 0), (140, 0)):
        monkeypatch.setattr(gradient, "RECURSIVE_BYTES", recursive_bytes)
        call_cache.clear()
        a, grad = well_conditioned(2, n, dtype=C128).requires_grad_(), torch.randn(2, n, n, dtype=C128)
        factor = torch.linalg.cholesky(a)
        (theirs,) = torch.autograd.grad(factor, a, grad)
        given = [hidden(x.detach().to(dtype)) for x in (factor, grad)]
        given = [laid_out(x, rng.choice(("rows", "columns")), card, rng.random() < 0.5)[0] for x in given]
        result = _cholesky_gradient(*given)
        assert_close(result, (theirs + theirs.mH) / 2, n)
        assert_same(result, result.cpu().mH)
        assert tc.verify(_cholesky_gradient, *given)


def complex_case(op, columns, batches, options, device="cpu", dtype=C128, n=3):
    options = options | ({"alpha": 0.5 - 2j} if "alpha" in options else {})
    return make(op, columns, batches, options, device, dtype, n), options


@pytest.mark.sampled("op", at_most=5)
@pytest.mark.parametrize(("op", "columns", "batches", "options"), CASES)
def test_derivatives_of_two_orders_in_both_modes(op, columns, batches, options):
    inputs, options = complex_case(op, columns, batches, options)
    function = of_hermitian(op, op, options)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("op", "columns", "batches", "options"), CASES[:3] + CASES[9:12])
def test_compile_vmap_and_gradients_on_conjugated_views(target, op, columns, batches, options):
    leaves, options = complex_case(op, columns, batches, options, target, n=5)
    function, plain = (of_hermitian(f, op, options) for f in (op, PLAIN[op]))
    inputs = [x.conj() for x in leaves]
    torch.compiler.reset()
    expected = plain(*inputs)
    weights = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, leaves, weights, retain_graph=True)
    for form in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        assert_close(result := form(*inputs), expected)
        for pair in zip(torch.autograd.grad(result, leaves, weights), wanted, strict=True):
            assert_close(*pair)
    stacked, dims = torch.stack([leaves[0], 2 * leaves[0]]).conj(), (0, None)[: len(inputs)]
    assert_close(*(torch.vmap(f, dims)(stacked, *inputs[1:]) for f in (function, plain)))


@rare_on_gpu
@pytest.mark.parametrize(("op", "columns", "batches", "options"), CASES[:5])
def test_out_may_be_conjugated_or_an_input_s_own_memory(target, op, columns, batches, options):
    leaves, options = complex_case(op, columns, ((2,), (2,)), options, target, n=5)
    place = int(op is trsm)
    for conjugates_input, conjugates_out in ((False, True), (True, False), (True, True)):
        inputs = [x.detach().clone() for x in leaves]
        out = inputs[place].conj() if conjugates_out else inputs[place]
        inputs[place] = inputs[place].conj() if conjugates_input else inputs[place]
        expected = PLAIN[op](*inputs, **options)
        assert op(*inputs, **options, out=out) is out
        assert_close(out, expected)


def test_conjugation_counts_under_a_dispatch_mode(target):
    """The first run of a compiled graph is under one too."""
    a = well_conditioned(5, dtype=C128).to(target)
    with FlopCounterMode(display=False):
        results = trsm(a.conj(), a), cholesky_ex(a, upper=True).L
    assert_close(results[0], PLAIN[trsm](a.conj(), a))
    assert_close(results[1], PLAIN[cholesky](a, upper=True))


@rare_on_gpu
def test_a_complex_alpha_does_not_get_the_plan_of_a_real_one(card):
    a, b = well_conditioned(139, dtype=C64), torch.randn(139, 3, dtype=C64)
    expected = PLAIN[trsm](wide(a), wide(b))
    for alpha in (2.0, 2j):
        assert_close(trsm(a.to(card), b.to(card), alpha=alpha, kernel="blocked"), alpha * expected)


def test_a_conjugated_view_is_read_in_place():
    a = torch.empty(999, 999, dtype=C64, device="meta")
    for op, count in ((trsm, 2), (cholesky, 1)):
        calls = (tc.explain(op, *[x] * count, kernel="sm80", arch="sm_90") for x in (a, a.conj()))
        plain, lazy = (call._choice.plan for call in calls)
        assert [x.program for x in lazy.launches] == [x.program for x in plain.launches]
        assert lazy.main.arguments.conjugates_x if op is trsm else lazy.main.arguments.conjugates_a


@rare_on_gpu
@pytest.mark.sampled("op", at_most=5)
@both_types
@pytest.mark.parametrize(("op", "columns", "batches", "options"), CASES[:6] + CASES[9:12])
def test_verify_tells_right_from_wrong(target, monkeypatch, op, columns, batches, options, dtype):
    inputs, options = complex_case(op, columns, batches, options, target, dtype, n=13)
    inputs, run = [x.detach().conj() for x in inputs], call_cache.run
    assert tc.verify(op, *inputs, **options)

    def spoiled(fault, operation, call):
        results = run(operation, call)
        first = (results[0] if op is cholesky else results).view(-1)
        first[-1] += fault * first.abs().max()
        return results

    for fault in (NAN, 512j * torch.finfo(dtype).eps):
        monkeypatch.setattr(call_cache, "run", functools.partial(spoiled, fault))
        assert not tc.verify(op, *inputs, **options), fault
