"""The QR family as PyTorch operations: derivatives, transforms, errors and `verify`."""

import functools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import INF, NAN
from tests.support.qr_ops import (
    F32,
    F64,
    as_tuple,
    geqrf,
    householder_product,
    lstsq,
    operands,
    plain_product,
    qr,
)
from tests.support.solve_ops import assert_close
from trimat_cutlass._products.problem import Product, Structure
from trimat_cutlass._torch import call_cache


def plain_geqrf(a):
    """PyTorch's has no derivative."""
    (m, n), taus = a.shape[-2:], []
    rows, cols = torch.arange(m, device=a.device)[:, None], torch.arange(n, device=a.device)
    for j in range(min(m - 1, n)):
        column, pivot = a[..., j : j + 1] * (rows >= j), a[..., j : j + 1, j : j + 1]
        beta = -pivot.sign() * column.norm(dim=-2, keepdim=True)
        v, tau = torch.where(rows == j, 1, column / (pivot - beta)), 1 - pivot / beta
        a = a - tau * v * (v.mT @ a) * (cols >= j)
        a, taus = torch.where((cols == j) & (rows > j), v, a), [*taus, tau[..., 0]]
    return a, torch.cat(taus + [0 * a[..., 0, :1]] * (m <= n), -1)


PLAIN = {
    qr: lambda a, mode="reduced": (
        (a.new_empty(0), torch.linalg.qr(a).R) if mode == "r" else torch.linalg.qr(a, mode)
    ),
    geqrf: plain_geqrf,
    householder_product: plain_product,
    lstsq: lambda a, b: torch.linalg.pinv(a) @ b,
}


def _case(op, m, n, columns=2, batches=((), ()), **options):
    sizes = m, n, columns, batches
    return pytest.param(op, sizes, options, id="-".join([op.__name__, f"{m}x{n}", *options.values()]))


CASES = [
    _case(qr, 4, 3, batches=((2,), ())),
    _case(geqrf, 4, 2),
    _case(householder_product, 4, 3, batches=((), (2,))),
    _case(lstsq, 4, 2, batches=((), (2,))),
    _case(qr, 4, 2, mode="r"),
    _case(qr, 2, 4),
    _case(qr, 3, 3, mode="complete"),
    _case(qr, 2, 3, mode="r"),
    _case(geqrf, 2, 4, batches=((2,), ())),
    _case(geqrf, 3, 3),
    _case(householder_product, 3, 3),
    _case(lstsq, 2, 4, batches=((2,), ())),
    _case(lstsq, 3, 3, 1),
    _case(lstsq, 3, 2, None, ((2,), ())),
]
every_case = pytest.mark.parametrize(("op", "sizes", "options"), CASES)
one_each = pytest.mark.parametrize(("op", "sizes", "options"), CASES[:5])


def make(op, sizes, device="cpu", dtype=F64, scale=1):
    m, n, *others = sizes
    return [x.to(device, dtype).requires_grad_() for x in operands(op, scale * m, scale * n, *others)]


def results_of(function, options):
    """Without the empty Q of mode="r"."""
    return lambda *inputs: as_tuple(function(*inputs, **options))[options.get("mode") == "r" :]


def gradients(results, inputs, create_graph=False):
    weights = [torch.arange(x.numel(), dtype=F64).sin().view(x.shape).to(x) for x in results]
    return torch.autograd.grad(results, inputs, weights, create_graph=create_graph)


def assert_all_close(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@every_case
def test_derivatives_of_two_orders_in_both_modes(op, sizes, options, exhaustive):
    function, inputs = results_of(op, options), make(op, sizes)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=not exhaustive)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=not exhaustive)


@pytest.mark.parametrize("count", [0, 2])
def test_derivatives_of_fewer_reflectors_and_at_a_tau_of_zero(count):
    a, tau = torch.randn(4, 3, dtype=F64), torch.tensor([0, 0.7], dtype=F64)[:count]
    inputs = a.requires_grad_(), tau.requires_grad_()
    assert torch.autograd.gradcheck(householder_product, inputs, check_forward_ad=True)


@pytest.mark.sampled(at_most=4)
@pytest.mark.parametrize(
    ("op", "sizes", "options"),
    [*CASES[:6], *(pytest.param(*x.values, id=x.id, marks=pytest.mark.exhaustive) for x in CASES[6:])],
)
def test_the_kernels_give_the_gradients_of_the_definition(card, op, sizes, options):
    inputs = make(op, sizes, card, F32, scale=12 if card.type == "cuda" else 2)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    found = gradients(results_of(op, options)(*inputs), inputs)
    assert_all_close(found, gradients(results_of(PLAIN[op], options)(*wide), wide))


@one_each
def test_derivatives_ignore_tf32_and_autocast(host_card, matmul, op, sizes, options):
    host_card.skip_kernels()
    matmul.fp32_precision, inputs = "tf32", make(op, sizes, dtype=F32)
    with torch.autocast("cpu", torch.bfloat16):
        results = as_tuple(torch.ops.trimat_cutlass.lstsq(*inputs, None)[0]) if op is lstsq else None
        results = results or results_of(op, options)(*inputs)
        first = gradients(results, inputs, create_graph=True)
        second = gradients(first, inputs)
    products = [p for p in host_card.launched if isinstance(p, Product)]
    assert {x.dtype for x in (*results, *first, *second)} == {F32} and products
    assert all(p.dtype == F32 and not p.tf32 for p in products)


def test_the_gradient_of_a_tall_matrix_has_one_dense_product(host_card):
    host_card.skip_kernels()
    inputs = make(qr, (9, 4))
    gradients(qr(*inputs), inputs)
    structures = [p.structure for p in host_card.launched if isinstance(p, Product)]
    assert len(structures) == 3 and structures.count(Structure.DENSE) == 1


def test_the_extra_columns_of_a_complete_q_have_no_derivative():
    a = torch.randn(3, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="mode='complete'"):
        qr(a, "complete").Q.sum().backward()
    with pytest.raises(RuntimeError, match="mode='complete'"):
        torch.func.jvp(functools.partial(qr, mode="complete"), (a,), (a,))


@pytest.mark.exhaustive("gpu")
@pytest.mark.sampled("op")
@one_each
def test_compile_vmap_and_jacobians(target, op, sizes, options):
    function, plain = (results_of(f, options) for f in (op, PLAIN[op]))
    inputs = make(op, sizes, target)
    torch.compiler.reset()
    results, expected = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs), plain(*inputs)
    assert_all_close(results, expected)
    assert_all_close(gradients(results, inputs), gradients(expected, inputs))
    for mapped in range(len(inputs)):
        given = [torch.stack([x, x / 2], -1) if index == mapped else x for index, x in enumerate(inputs)]
        dims = tuple(-1 if index == mapped else None for index in range(len(inputs)))
        assert_all_close(*(torch.vmap(f, dims)(*given) for f in (function, plain)))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_all_close(jacobian(function)(*inputs), torch.func.jacrev(plain)(*inputs))


def test_vmap_over_vectors():
    a, b = operands(lstsq, 4, 3, 4)
    assert_close(torch.vmap(lstsq, (None, 1), 1)(a, b), PLAIN[lstsq](a, b))


def test_one_compiled_graph_serves_tall_and_wide_matrices():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(qr, fullgraph=True, dynamic=True, backend=lambda x, _: graphs.append(x) or x)
    for shape in ((5, 3), (2, 7)):
        a = torch.randn(shape)
        assert_all_close(compiled(a), torch.linalg.qr(a))
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_a_deficient_rank_raises_in_compiled_code_and_under_vmap(backend):
    torch.compiler.reset()
    a = torch.stack([torch.eye(4, 2), torch.ones(4, 2)])
    for function in (torch.compile(lstsq, fullgraph=True, backend=backend), torch.vmap(lstsq)):
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1\)"):
            function(a, torch.ones(2, 4, 1))


@one_each
def test_the_registered_op_passes_pytorchs_checks(op, sizes, options):
    arguments = (*make(op, sizes), *[False] * (op is qr and not options), None)
    registered = getattr(torch.ops.trimat_cutlass, "_qr_triangle" if options else op.__name__).default
    torch.library.opcheck(registered, arguments, test_utils=("test_schema", "test_faketensor"))


@one_each
def test_numpy_arrays_are_taken(op, sizes, options):
    inputs = [x.detach() for x in make(op, sizes)]
    expected = as_tuple(op(*inputs, **options))
    outs = [torch.full_like(x, NAN).numpy() for x in expected]
    op(*(x.numpy() for x in inputs), **options, out=tuple(outs) if outs[1:] else outs[0])
    assert_all_close(map(torch.from_numpy, outs), expected)


TALL, TAU = torch.eye(4, 3), torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qr(TAU), ValueError, r"a has shape \(3,\); expected 2 or more"),
        (lambda: qr(TAU, "r"), ValueError, r"a has shape \(3,\); expected 2 or more"),
        (lambda: qr(TALL, "full"), ValueError, "mode is 'full'; expected one of"),
        (lambda: qr(TALL, True), TypeError, "mode has type bool"),
        (lambda: tc.explain(qr, TALL, "raw"), ValueError, "mode is 'raw'"),
        (lambda: qr(TALL.half()), TypeError, "a has dtype torch.float16"),
        (lambda: qr(TALL, kernel="sm90"), ValueError, "does not exist here"),
        (lambda: qr(TALL, out=TALL), TypeError, r"expected a pair of tensors \(Q, R\)"),
        (lambda: qr(TALL, "r", out=TALL), TypeError, r"expected a pair of tensors \(Q, R\)"),
        (lambda: qr(TALL, out=(TALL, TALL)), ValueError, r"out\[1\] has shape \(4, 3\)"),
        (lambda: geqrf(TALL.cfloat()), TypeError, "a has dtype torch.complex64"),
        (lambda: geqrf(TALL, out=(TALL, TAU.double())), TypeError, "expected a float32"),
        (
            lambda: geqrf(TALL.clone().requires_grad_(), out=(TALL, TAU)),
            RuntimeError,
            "out= does not support",
        ),
        (lambda: householder_product(TALL.mT, TAU), ValueError, "at least as many rows as columns"),
        (lambda: householder_product(TALL, TALL.mT), ValueError, "tau has shape .* at most 3"),
        (lambda: householder_product(TALL, TAU[0]), ValueError, "tau has shape .* 1 or more"),
        (lambda: householder_product(TALL, TAU.double()), TypeError, "tau has dtype torch.float64"),
        (lambda: householder_product(TALL.expand(2, 4, 3), TALL), ValueError, "tau has batch shape"),
        (lambda: lstsq(TALL, TAU), ValueError, r"b has shape \(3,\); expected 4 rows"),
        (lambda: lstsq(TALL, TALL.mT), ValueError, r"b has shape \(3, 4\); expected 4 rows"),
        (lambda: lstsq(TALL, None), TypeError, "b has type NoneType"),
        (lambda: lstsq(TALL, TALL, out=TALL), ValueError, r"out has shape \(4, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@every_case
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_verify_tells_right_from_wrong(monkeypatch, op, sizes, options, dtype):
    inputs = [x.detach() for x in make(op, sizes, dtype=dtype, scale=3)]
    assert tc.verify(op, *inputs, **options)
    run = call_cache.run

    def spoiled(index, fault, *call):
        results = run(*call)
        x = as_tuple(results)[index]
        x[(0,) * x.dim()] += fault * x.abs().max()
        return results

    for index in range(1 + (op in (qr, geqrf) and options.get("mode") != "r")):
        for fault in (NAN, INF, 512 * torch.finfo(dtype).eps):
            monkeypatch.setattr(call_cache, "run", functools.partial(spoiled, index, fault))
            assert not tc.verify(op, *inputs, **options), (index, fault)


def test_verify_allows_what_pytorch_needs_too_but_only_within_reason(monkeypatch):
    a, eps = torch.eye(100, 2), torch.finfo(F32).eps
    for ours, theirs, passes in ((100, 0, False), (100, 30, True), (1000, 1000, False)):
        monkeypatch.setattr(call_cache, "run", lambda *call, x=ours: (a, a[:2] * (1 + x * eps)))
        monkeypatch.setattr(torch.linalg, "qr", lambda *call, x=theirs: (a, a[:2] * (1 + x * eps)))
        assert tc.verify(qr, a).passed == passes


def test_verify_knows_the_faults_of_other_methods(monkeypatch):
    def refused(results, op, *args):
        monkeypatch.setattr(call_cache, "run", lambda *call: results)
        return not tc.verify(op, *args)

    a = torch.vander(torch.linspace(0, 1, 30), 5)
    b, sound = a.sum(-1, keepdim=True), torch.zeros(1, dtype=torch.int32)
    q, r = torch.linalg.qr(a)
    assert not refused((q, r), qr, a) and not refused((torch.ones(5, 1), sound), lstsq, a, b)
    upper = torch.linalg.cholesky(a.mT @ a, upper=True)
    assert refused((torch.linalg.solve_triangular(upper, a, upper=True, left=False), upper), qr, a)
    assert refused((torch.cholesky_solve(a.mT @ b, upper, upper=True), sound), lstsq, a, b)
    assert refused((q.flip(1), r.flip(0)), qr, a)  # no triangle
    assert refused((q, r), qr, a.where(a < 1, NAN))
    assert refused((torch.ones(5, 1), sound + 1), lstsq, a, b)
    assert refused((torch.ones(2, 1), sound), lstsq, torch.ones(4, 2), torch.full((4, 1), 2.0))
    assert refused((torch.eye(2, 1), sound), lstsq, torch.ones(1, 2), torch.ones(1, 1))  # not the least
    other_sign = torch.tensor([[5.0], [-2]]), torch.tensor([0.4])
    assert refused(other_sign, geqrf, torch.tensor([[3.0], [4]]))
