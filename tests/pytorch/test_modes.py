"""Calls under PyTorch's modes and transforms, which change what lazy views and mutation mean."""

import contextlib
import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.support import attention_ops
from tests.support.product_ops import CASES, ONE_EACH, assert_same, make, plain

WAYS = ["eager", "counting", "compiled"]


def lazy_views(x):
    """Views with the values of x, whose memory holds others."""
    yield torch._neg_view(-x)
    if x.is_complex():
        yield x.conj().resolve_conj().conj()
        yield torch._neg_view(-x.conj()).conj()


def run(way, function, *args):
    torch.compiler.reset()
    with FlopCounterMode(display=False) if way == "counting" else contextlib.nullcontext():
        return (torch.compile(function, backend="aot_eager") if way == "compiled" else function)(*args)


@pytest.mark.sampled
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("op", "count"), [(tc.trmm, 2), (tc.gemm, 3)], ids=["trmm", "gemm"])
def test_lazy_views_count_with_their_values(target, way, op, count):
    inputs = make([(4, 4)] * count, torch.complex128, target)
    expected = plain(op)(*inputs)
    for index in range(count):
        for view in lazy_views(inputs[index]):
            assert_same(run(way, op, *inputs[:index], view, *inputs[index + 1 :]), expected)


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_lazy_out_gets_the_values(target, way):
    a, b = make([(4, 4)] * 2, torch.complex128, target)
    for out in lazy_views(torch.zeros_like(a)):
        run(way, lambda out=out: tc.trmm(a.mH, b, out=out))
        assert_same(out, a.mH.tril() @ b)
    for out in lazy_views(torch.ones_like(a.real)):
        run(way, lambda out=out: tc.gemmt(a.real, b.real, fill=None, out=out))
        assert_same(out, plain(tc.gemmt)(a.real, b.real, fill=1.0))


@pytest.mark.parametrize("way", WAYS[:2])
def test_negated_attention_operands_count_with_their_values(target, way):
    q = torch.randn(2, 3, 4, dtype=torch.float64, device=target)
    (view,) = lazy_views(q)
    attention_ops.assert_close(
        run(way, tc.causal_attention, q, view, view), attention_ops.causal_attention(q, q, q)
    )


@pytest.mark.parametrize("op", [tc.trmm, tc.gemm])
def test_complex_gradients_under_a_mode(target, op):
    *inputs, grad = make([(4, 4)] * 3, torch.complex128, target, requires_grad=True)
    actual = run("counting", lambda: torch.autograd.grad(op(*inputs), inputs, grad.detach()))
    for x, y in zip(actual, torch.autograd.grad(plain(op)(*inputs), inputs, grad), strict=True):
        assert_same(x, y)


def test_verify_under_a_mode_reads_lazy_views_by_their_values(target, monkeypatch):
    a, b = make([(4, 4)] * 2, torch.complex128, target)
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    assert_same(run("counting", tc.gemm, a.mH, b, a.conj()), a.mH @ b + a.conj())


@pytest.mark.parametrize(("op", "shapes", "options"), CASES)
def test_functionalize_takes_out(op, shapes, options):
    inputs = make(shapes)
    expected = plain(op)(*inputs, **options)
    out = torch.full_like(expected, 7)
    assert_same(torch.func.functionalize(lambda out: op(*inputs, **options, out=out))(out), expected)
    assert_same(out, expected)


def test_functionalize_keeps_the_other_triangle_and_works_around_vmap():
    a, b, out = make([(2, 4, 4)] * 3)
    expected = torch.where(torch.ones(4, 4).tril() > 0, a @ b, out)

    def update(a, b, out):
        return tc.gemmt(a, b, fill=None, out=out)

    for function in (update, torch.vmap(update)):
        written = out.clone()
        torch.func.functionalize(function)(a, b, written)
        assert_same(written, expected)


@pytest.mark.parametrize("op", [tc.causal_scores, tc.causal_probs, tc.causal_attention])
def test_batched_gradients_of_grouped_heads(target, op):
    shapes = [(4, 3, 2), (2, 3, 2), (2, 3, 2)][: 3 if op is tc.causal_attention else 2]
    inputs = tuple(torch.randn(shape, dtype=torch.float64, device=target) for shape in shapes)
    jacobians = (torch.autograd.functional.jacobian(op, inputs, vectorize=x) for x in (True, False))
    attention_ops.assert_close(*jacobians)


@pytest.mark.parametrize(("op", "shapes", "options"), [*ONE_EACH, *attention_ops.CASES[3:4]])
def test_an_unknown_kernel_is_refused_where_none_would_run(target, op, shapes, options):
    calls = [make(shapes, device="meta"), make([(0, 1, 1, 1, *shape) for shape in shapes], device=target)]
    for inputs, function in itertools.product(calls, (op, lambda *x, **named: tc.explain(op, *x, **named))):
        with pytest.raises(ValueError, match="kernel='sm70' does not exist"):
            function(*inputs, **options, kernel="sm70")
    assert op(*calls[0], **options, kernel="reference").is_meta
