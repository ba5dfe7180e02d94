"""Every kernel gives LAPACK's factors, signs included, and SciPy's solutions, from any tensors."""

import math

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import INF, NAN
from tests.support.qr_ops import (
    F32,
    F64,
    LAYOUTS,
    as_tuple,
    geqrf,
    householder_product,
    kernels,
    lstsq,
    operands,
    plain_product,
    qr,
    scipy_geqrf,
    scipy_lstsq,
    scipy_qr,
    well_conditioned,
)
from tests.support.solve_ops import assert_close

DEFINITIONS = {qr: scipy_qr, geqrf: scipy_geqrf, householder_product: plain_product, lstsq: scipy_lstsq}
CALLS = [(op, {}) for op in DEFINITIONS] + [(qr, {"mode": mode}) for mode in ("complete", "r")]
SMALL = [(1, 1), (5, 1), (1, 4), (7, 7), (19, 6), (5, 21), (40, 35)]
LARGE = [(64, 64), (65, 33), (129, 130), (300, 17), (100, 257), (520, 264), (2100, 70)]

every_call = pytest.mark.parametrize(
    ("op", "options"), CALLS, ids=[options.get("mode", op.__name__) for op, options in CALLS]
)
every_dtype = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


@pytest.fixture(autouse=True)
def _new_memory_is_poisoned(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def check(op, tensors, options, expected=None, case=""):
    expected = expected or as_tuple(DEFINITIONS[op](*(x.double() for x in tensors), **options))
    before = [x.clone() for x in tensors]
    for kernel in kernels(op, *tensors, **options):
        for result, exact in zip(as_tuple(op(*tensors, **options, kernel=kernel)), expected, strict=True):
            assert result.dtype == tensors[0].dtype
            assert_close(result, exact, (kernel, tensors[0].shape, case))
    for x, old in zip(tensors, before, strict=True):
        torch.testing.assert_close(x, old, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sampled("op", "target")
@every_call
@every_dtype
def test_against_scipy(target, op, options, dtype):
    shapes, layouts = SMALL + LARGE * (target.type == "cuda"), [*LAYOUTS.values()]
    for index, (m, n) in enumerate(shapes):
        batch = (3,) * (index % 2)
        tensors = [x.to(target, dtype) for x in operands(op, m, n, 1 + index % 3 * 4, (batch, batch))]
        for turn, x in enumerate(tensors):
            tensors[turn] = layouts[(index + turn) % len(layouts)](x) if x.dim() > 1 else x
        check(op, tensors, options)


@pytest.mark.parametrize("op", [lstsq, householder_product], ids=lambda op: op.__name__)
@pytest.mark.parametrize(
    "batches", [((), (3,)), ((3,), ()), ((2, 1), (3,)), ((2, 1, 2, 1), (2, 1, 2))], ids=str
)
def test_batches_broadcast(target, op, batches):
    for m, n, columns in ((6, 3, 1), (3, 5, 2)):
        check(op, [x.to(target, F32) for x in operands(op, m, n, columns, batches)], {})


@every_call
def test_expanded_and_lazily_negated_views(target, op, options):
    first, *others = (x.to(target, F32) for x in operands(op, 5, 3))
    check(op, [first.expand(2, 5, 3), *others], options)
    check(op, [torch.complex(first, -first).conj().imag, *others], options)


@pytest.mark.parametrize(("m", "n"), [(6, 3), (3, 6)])
def test_a_vector_is_one_right_hand_side(target, m, n):
    a, b = (x.to(target) for x in operands(lstsq, m, n, None, ((m,), ())))
    check(lstsq, [a, b], {}, [scipy_lstsq(a, b[:, None])[..., 0]])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_fewer_reflectors_than_columns_and_what_they_do_not_read(target, count):
    a, tau = operands(householder_product, 9, 5, batches=((2,), ()))
    tau = tau[..., :count] * torch.tensor([0.5, 0, 1.0])[:count]
    read = torch.ones(9, 5).tril(-1).bool() & (torch.arange(5) < count)
    given = [a.where(read, NAN).to(target, F32), tau.to(target, F32)]
    check(householder_product, given, {}, [plain_product(a, tau)])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 3, 2), (2, 3, 0)], ids=str)
def test_empty_sizes(target, shape):
    a = torch.zeros(shape, device=target)
    for mode in ("reduced", "complete", "r"):
        check(qr, [a], {"mode": mode}, torch.linalg.qr(a.cpu(), mode))
    check(geqrf, [a], {}, torch.geqrf(a.cpu()))
    for columns in (0, 2):
        b = torch.ones(*shape[:-1], columns, device=target)
        check(lstsq, [a, b], {}, [torch.zeros(*shape[:-2], shape[-1], columns)])
        assert tc.verify(lstsq, a, b) and tc.verify(qr, a, "complete")


@every_call
def test_results_are_laid_out_as_pytorchs(target, op, options):
    tensors = [x.to(target) for x in operands(op, 5, 3, batches=((2,), (2,)))]
    results = as_tuple(op(*tensors, **options))
    assert all(x.mT.is_contiguous() if x.dim() == 3 else x.is_contiguous() for x in results)


@pytest.mark.sampled("op", "target")
@every_call
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_go_to_out(target, op, options, layout):
    tensors = [x.to(target, F32) for x in operands(op, 9, 4, batches=((2,), (2,)))]
    expected = as_tuple(DEFINITIONS[op](*(x.double() for x in tensors), **options))
    for kernel in kernels(op, *tensors, **options):
        outs = [torch.full(x.shape, NAN, device=target) for x in expected]
        outs = [LAYOUTS[layout](x) if x.dim() > 1 else x for x in outs]
        results = as_tuple(op(*tensors, **options, out=tuple(outs) if outs[1:] else outs[0], kernel=kernel))
        for result, out, exact in zip(results, outs, expected, strict=True):
            assert result is out
            assert_close(out, exact, kernel)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_out_may_be_an_input(target, layout):
    a, b = (LAYOUTS[layout](x.to(target, F32)) for x in operands(lstsq, 10, 10, 10))
    (q, r), reflectors = scipy_qr(a), scipy_geqrf(a)
    for kernel in kernels(geqrf, a):
        x = a.clone()
        tau = geqrf(x, out=(x, a.new_empty(10)), kernel=kernel).tau
        assert_close(x, reflectors[0], kernel)
        assert_close(householder_product(x, tau, out=x), q, kernel)
    first, second, third, fourth = a.clone(), a.clone(), a.clone(), b.clone()
    assert_close(qr(first, out=(first, torch.empty_like(a))).Q, q)
    assert_close(qr(second, out=(torch.empty_like(a), second)).R, r)
    assert_close(qr(third, "r", out=(a.new_empty(0), third)).R, r)
    assert_close(lstsq(a, fourth, out=fourth), scipy_lstsq(a, b))


@pytest.mark.parametrize("scale", [1e30, 1e-30, 2.0**-140])
def test_a_norm_neither_overflows_nor_underflows(target, scale):
    a = torch.tensor([[3 * scale], [4 * scale]], device=target)
    check(qr, [a], {}, [torch.tensor([[-0.6], [-0.8]]), torch.tensor([[-5 * scale]])])
    if scale > torch.finfo(F32).tiny:
        check(lstsq, [a, a], {}, [torch.ones(1, 1)])


@every_dtype
@pytest.mark.parametrize(("m", "n"), [(7, 4), (36, 34), (4, 7)])
def test_scaling_a_column_scales_only_that_of_r(target, m, n, dtype):
    m, n = (m * 5, n * 5) if target.type == "cuda" else (m, n)
    a, reach = well_conditioned(m, n).to(dtype), math.log2(torch.finfo(dtype).max) - 18
    scales = 2.0 ** (reach * torch.tensor([1, -1, 0, -1, 1], dtype=F64)).round().repeat(n)[:n]
    (q, r), scaled = scipy_qr(a), (a * scales).to(target, dtype)
    for kernel in kernels(qr, scaled):
        found = qr(scaled, kernel=kernel)
        assert_close(found.Q, q, kernel)
        assert_close((found.R.cpu() / scales).to(dtype), r, kernel)


@every_dtype
def test_an_upper_triangle_is_left_as_it_is(target, dtype):
    for m, n in [(6, 6), (37, 9), *[(300, 200)] * (target.type == "cuda")]:
        a = torch.randn(2, m, n, dtype=dtype, device=target).triu()
        for kernel in kernels(geqrf, a):
            x, tau = geqrf(a, kernel=kernel)
            assert torch.equal(x, a) and not tau.any(), kernel
        for kernel in kernels(qr, a):
            q, r = qr(a, kernel=kernel)
            assert torch.equal(r, a[:, :n]) and torch.equal(q.cpu(), torch.eye(m, n).expand(2, m, n)), kernel


def test_a_zero_pivot_counts_as_positive(target):
    """As in cuSOLVER and MKL, also with a sign."""
    for zero in (0.0, -0.0):
        a = torch.tensor([[zero], [2]], device=target)
        check(geqrf, [a], {}, [torch.tensor([[-2.0], [1]]), torch.ones(1)])


@pytest.mark.sampled("op", "target")
@every_call
@pytest.mark.parametrize("value", [NAN, INF])
def test_nan_stays_in_its_own_matrix(target, op, options, value):
    m, n = (150, 70) if target.type == "cuda" else (12, 5)
    for shape in ((m, n), (6, 3)):
        tensors = [x.to(target, F32) for x in operands(op, *shape, batches=((5,), (5,)))]
        spoiled = [tensors[0].clone(), *tensors[1:]]
        spoiled[0][1, 4, 1] = spoiled[0][3, -1, 0] = value
        for kernel in kernels(op, *tensors, **options):
            clean, found = (as_tuple(op(*x, **options, kernel=kernel)) for x in (tensors, spoiled))
            for x, y in zip(clean, found, strict=True):
                assert torch.equal(x[::2], y[::2]), kernel
                assert not y.numel() or not y[1::2].flatten(1).isfinite().all(1).any(), kernel
