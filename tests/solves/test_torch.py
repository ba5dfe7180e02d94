"""The solves as PyTorch operations: values, errors, derivatives, transforms and `verify`."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trimat_cutlass as tc
from tests.support.exhaustive import only_exhaustive
from tests.support.product_ops import INF, NAN, assert_same
from tests.support.solve_ops import (
    PLAIN,
    assert_close,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    hidden,
    operands,
    trsm,
    trtri,
    well_conditioned,
)
from trimat_cutlass._products.problem import Product
from trimat_cutlass._solves import exact
from trimat_cutlass._torch import call_cache, compat


def _case(op, columns=2, batches=((), ()), **options):
    return pytest.param(op, columns, batches, options, id="-".join([op.__name__, str(columns), *options]))


CASES = [
    _case(trsm, alpha=0.5),
    _case(trtri),
    _case(cholesky, batches=((2,), ())),
    _case(cholesky_solve, batches=((), (2,))),
    _case(cholesky_inverse),
    _case(trsm, batches=((2, 1), (2,)), upper=True, left=False, unitriangular=True, alpha=-2.0),
    _case(trsm, None, ((2,), ()), upper=True),
    _case(trsm, None, left=False),
    _case(trtri, batches=((2,), ()), upper=True, unitriangular=True),
    _case(cholesky, upper=True),
    _case(cholesky_solve, batches=((2,), ()), upper=True),
    _case(cholesky_inverse, batches=((2,), ()), upper=True),
    _case(trsm, 10, ((), (2,))),
    _case(cholesky_solve, 7, upper=True),
]
every_case = pytest.mark.parametrize(("op", "columns", "batches", "options"), CASES)
one_each = pytest.mark.parametrize(("op", "columns", "batches", "options"), CASES[:5])


def make(op, columns, batches, options, device="cpu", dtype=torch.float64, n=3):
    tensors, _ = operands(op, n, columns, batches, dtype, options.get("left", True))
    return [x.to(device).requires_grad_() for x in tensors]


def of_hermitian(function, op, options):
    """A factorization's gradient is Hermitian, so it is checked as a function of such a matrix."""
    bound = functools.partial(function, **options)
    return (lambda a: bound((a + a.mH) / 2)) if op is cholesky else bound


@pytest.mark.parametrize(
    ("op", "columns", "batches", "options"),
    [*CASES[:8], *(only_exhaustive(*x.values, id=x.id) for x in CASES[8:])],
)
def test_derivatives_of_two_orders_in_both_modes(op, columns, batches, options):
    function, inputs = of_hermitian(op, op, options), make(op, columns, batches, options)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.sampled("op", "target")
@every_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_other_triangle_changes_no_result_and_no_gradient(target, op, columns, batches, options, dtype):
    inputs = make(op, columns, batches, options, dtype=dtype, n=19)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = of_hermitian(PLAIN[op], op, options)(*wide)
    weights = torch.randn(expected.shape).to(dtype)
    masks, place = {k: v for k, v in options.items() if k in ("upper", "unitriangular")}, op is cholesky_solve
    inputs[place] = hidden(inputs[place], **masks)
    inputs = [x.detach().to(target).requires_grad_() for x in inputs]
    result = op(*inputs, **options)
    assert_close(result, expected)
    given = hidden(weights, masks.get("upper", False)) if op in (trtri, cholesky) else weights
    gradients = torch.autograd.grad(result, inputs, given.to(target))
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, wide, weights.double()), strict=True):
        if dtype == torch.float64:
            assert_close(ours, theirs)
        else:  # they start from the rounded result
            assert (ours.cpu() - theirs).abs().max() <= 2 * torch.finfo(dtype).eps * theirs.abs().max()


def test_the_gradient_of_a_factor_is_symmetric(target):
    a = torch.tensor([[4.0, 2], [2, 5]], device=target, requires_grad=True)
    (2 * cholesky(a).diagonal().log().sum()).backward()
    assert_same(a.grad, [[0.3125, -0.125], [-0.125, 0.25]])


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and not result.is_meta:
            self.seen.add(tuple(result.shape))
        return result


def test_no_gradient_is_computed_that_nobody_asked_for(target):
    factor = torch.tensor([[2.0, 0], [1, 2]], device=target)
    b = torch.tensor([[6.0], [7]], device=target, requires_grad=True)
    x = cholesky_solve(b, factor)
    loss = x.sum()
    with Shapes() as shapes:
        loss.backward()
    assert_same(x, [[1], [1]])
    assert_same(b.grad, [[0.1875], [0.125]])
    assert (2, 1) in shapes.seen and (2, 2) not in shapes.seen


@pytest.mark.parametrize("op", [trsm, cholesky_solve], ids=lambda op: op.__name__)
@pytest.mark.parametrize("spare", [0, 3 * 9 * 9])
def test_a_shared_triangle_gets_a_matrix_for_each_term_only_if_those_are_small(
    target, monkeypatch, op, spare
):
    monkeypatch.setattr(exact, "SPARE_ENTRIES", spare)
    inputs = make(op, 2, ((), (3,)), {}, target, n=9)
    loss = op(*inputs).square().sum()
    with Shapes() as shapes:
        gradients = torch.autograd.grad(loss, inputs)
    assert ((3, 9, 9) in shapes.seen) == bool(spare)
    for pair in zip(gradients, torch.autograd.grad(PLAIN[op](*inputs).square().sum(), inputs), strict=True):
        assert_close(*pair)


@one_each
def test_tf32_and_autocast_are_ignored_also_in_gradients(host_card, matmul, op, columns, batches, options):
    matmul.fp32_precision = "tf32"
    inputs = make(op, columns, batches, options, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        result = op(*inputs, **options)
        gradients = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
        sum(x.square().sum() for x in gradients).backward()
    products = [p for p in host_card.launched if isinstance(p, Product)]
    assert result.dtype == torch.float32 and products
    assert all(p.dtype == torch.float32 and not p.tf32 for p in products)


@pytest.mark.sampled
@one_each
def test_compile_vmap_and_jacobians(target, op, columns, batches, options):
    function, plain = (of_hermitian(f, op, options) for f in (op, PLAIN[op]))
    inputs = make(op, columns, batches, options, target)
    torch.compiler.reset()
    result, expected = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), plain(*inputs)
    assert_close(result, expected)
    for pair in zip(
        *(torch.autograd.grad(x.square().sum(), inputs) for x in (result, expected)), strict=True
    ):
        assert_close(*pair)
    stacked, dims = torch.stack([inputs[0], 2 * inputs[0]]), (0, None)[: len(inputs)]
    assert_close(*(torch.vmap(f, dims)(stacked, *inputs[1:]) for f in (function, plain)))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(jacobian(function)(*inputs), torch.func.jacrev(plain)(*inputs))


def test_a_failure_is_reported_and_leaves_its_neighbours_right(target):
    a = torch.stack([torch.eye(2), torch.ones(2, 2), torch.full((2, 2), NAN)]).to(target)
    factor, info = cholesky_ex(a)
    assert info.tolist() == [0, 2, 1]
    assert_same(factor[0], torch.eye(2))
    out = torch.zeros_like(a)
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1\).* order 2 "):
        cholesky(a, out=out)
    assert not out.any() and tc.verify(cholesky_ex, a)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_factorization_still_raises(backend):
    torch.compiler.reset()
    with pytest.raises(torch.linalg.LinAlgError, match="order 2 "):
        torch.compile(cholesky, fullgraph=True, backend=backend)(torch.ones(2, 2))


def test_a_compiled_factorization_has_its_gradient_and_raises_under_vmap():
    torch.compiler.reset()
    a = well_conditioned(2, 3).requires_grad_()
    compiled = torch.compile(torch.vmap(cholesky), fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(a).sum(), a)[0] for f in (compiled, cholesky)))
    with pytest.raises(torch.linalg.LinAlgError, match="order 1 "):
        compiled(torch.zeros_like(a, requires_grad=True))


def test_the_public_way_round_names_the_same_failure():
    compat._raise_unless_factored(torch.zeros(2, 2), "cholesky", is_matrix=False)
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 2\).* order 3 "):
        compat._raise_unless_factored(torch.tensor([[0, 0], [3, 1]]), "cholesky", is_matrix=False)


def test_both_results_go_to_out(target):
    a = well_conditioned(2, 3).to(target)
    out = torch.full_like(a, NAN), torch.full((2,), -1, dtype=torch.int32, device=target)
    factor, info = cholesky_ex(a, out=out)
    assert factor is out[0] and info is out[1] and info.tolist() == [0, 0]
    assert_close(factor, PLAIN[cholesky](a))


@pytest.mark.parametrize(("n", "columns", "batch"), [(0, 2, (2,)), (3, 0, ()), (3, 2, (0,))])
def test_empty_problems(target, n, columns, batch):
    for op in PLAIN:
        tensors = operands(op, n, columns, (batch, batch))[0]
        assert_close(op(*(x.to(target) for x in tensors)), PLAIN[op](*tensors))
    assert_same(cholesky_ex(well_conditioned(*batch, n).to(target))[1], torch.zeros(batch))


SQUARE, WIDE, INFO = torch.eye(3), torch.ones(3, 4), torch.zeros((), dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: trsm(WIDE, SQUARE), ValueError, r"a has shape \(3, 4\); expected square"),
        (lambda: trsm(SQUARE, WIDE, left=False), ValueError, "b has shape .* expected 3 columns"),
        (lambda: trsm(SQUARE, WIDE[0]), ValueError, "b has 4 entries; expected 3"),
        (lambda: trsm(SQUARE, WIDE.double()), TypeError, "b has dtype torch.float64; expected torch.float32"),
        (lambda: trsm(SQUARE, WIDE, alpha=1j), TypeError, "real unless the tensors are complex"),
        (lambda: trtri(SQUARE, kernel="sm90"), ValueError, "does not exist here"),
        (lambda: cholesky(WIDE[0]), ValueError, "a has shape .* expected 2 or more"),
        (lambda: cholesky(SQUARE, upper=1), TypeError, "upper has type int"),
        (lambda: cholesky(SQUARE, out=WIDE), ValueError, r"out has shape \(3, 4\)"),
        (
            lambda: cholesky(SQUARE.clone().requires_grad_(), out=SQUARE),
            RuntimeError,
            "out= does not support",
        ),
        (lambda: cholesky_ex(SQUARE, out=SQUARE), TypeError, "expected a pair"),
        (lambda: cholesky_ex(SQUARE, out=(SQUARE, INFO.long())), TypeError, "expected an int32"),
        (lambda: cholesky_ex(SQUARE, out=(SQUARE, INFO[None])), ValueError, r"out\[1\] has shape \(1,\)"),
        (lambda: tc.verify(cholesky, SQUARE, out=SQUARE), ValueError, "out is given; expected none"),
        (lambda: cholesky_solve(WIDE.mT, SQUARE), ValueError, "b has shape .* expected 3 rows"),
        (lambda: cholesky_inverse(WIDE), ValueError, "factor has shape .* expected square"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.sampled("op", "target")
@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_verify_tells_right_from_wrong(target, monkeypatch, op, columns, batches, options, dtype):
    inputs = [x.detach() for x in make(op, columns, batches, options, target, dtype, n=20)]
    assert tc.verify(op, *inputs, **options)
    run = call_cache.run

    def spoiled(fault, operation, call):
        results = run(operation, call)
        first = (results[0] if op is cholesky else results).view(-1)
        first[-1] += fault * first.abs().max()
        return results

    for fault in (NAN, INF, torch.finfo(dtype).eps * (16 if dtype.itemsize == 2 else 512)):
        monkeypatch.setattr(call_cache, "run", functools.partial(spoiled, fault))
        assert not tc.verify(op, *inputs, **options), fault


@pytest.mark.parametrize(("sign", "claimed"), [(1, 2), (-1, 0), (-1, 2), (-1, 4)])
def test_verify_finds_a_wrong_info(target, monkeypatch, sign, claimed):
    a, run = torch.diag(torch.tensor([1.0, 1, sign, 1])).to(target), call_cache.run
    assert tc.verify(cholesky_ex, a)
    monkeypatch.setattr(call_cache, "run", lambda *call: (run(*call)[0], INFO.to(target) + claimed))
    assert not tc.verify(cholesky_ex, a)


def test_verify_excuses_a_singular_triangle(target):
    a = torch.tensor([[1.0, 0], [1, 0]], device=target)
    assert tc.verify(trsm, a, a + 1) and tc.verify(trtri, a) and tc.verify(cholesky_inverse, a)


@pytest.mark.parametrize(("upper", "left"), [(False, True), (True, True), (False, False)])
def test_verify_holds_a_solve_to_the_place_of_inf_and_nan(target, monkeypatch, upper, left):
    def as_called(x):
        x = x.flip(0, 1) if upper == left else x
        return (x if left else x.mT).to(target)

    a = torch.tensor([[2, 0, 0, 0], [1, INF, 0, 0], [INF, 1, 1, 0], [1, 1, 0, 1]])
    a, b, options = as_called(a), as_called(torch.ones(4, 1)), {"upper": upper, "left": left}
    assert tc.verify(trsm, a, b, **options)
    right = [0.5, 0, -INF, NAN]
    for row, fault in ((0, NAN), (0, 0.6), (1, NAN), (1, 0.1), (2, NAN), (2, INF), (3, INF), (3, 1)):
        wrong = as_called(torch.tensor([*right[:row], fault, *right[row + 1 :]])[:, None])
        monkeypatch.setattr(call_cache, "run", lambda *call, wrong=wrong: wrong)
        assert not tc.verify(trsm, a, b, **options), (row, fault)


def test_verify_checks_the_rest_of_a_factor_with_an_infinite_pivot(target, monkeypatch):
    a, run = torch.diag(torch.tensor([4, INF, 9])).double().to(target), call_cache.run
    assert tc.verify(cholesky_ex, a)
    spoiled = torch.diag(torch.tensor([2, INF, NAN])).double().to(target)
    monkeypatch.setattr(call_cache, "run", lambda *call: (spoiled, run(*call)[1]))
    assert not tc.verify(cholesky_ex, a)
