"""The gradient of a broadcast operand is added up inside one product."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import NAN, assert_same, integers, make, plain, wide
from trimat_cutlass._products import summed
from trimat_cutlass._torch.entry import apply
from trimat_cutlass._torch.explanation import explain_call
from trimat_cutlass._torch.verification import compare

CALLS = [
    (tc.trmm, [(24, 24), (5, 24, 40)], {"upper": True, "unitriangular": True}),
    (tc.trmm, [(2, 1, 24, 24), (2, 3, 40, 24)], {"left": False, "diagonal": -2}),
    (tc.trmm, [(2, 3, 40, 40), (3, 40, 8)], {"unitriangular": True}),
    (tc.trmm, [(3, 40, 40), (9, 40)], {"left": False, "upper": True}),
    (tc.gemm, [(2, 1, 1, 40, 8), (1, 3, 2, 8, 40)], {"alpha": 0.5}),
    (tc.causal_scores, [(2, 4, 40, 16), (2, 2, 48, 16)], {"fill": 0.0}),
]
each_call = pytest.mark.parametrize(("op", "shapes", "options"), CALLS)


@each_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("by_columns", [False, True])
def test_gradients_are_those_of_pytorch(target, op, shapes, options, dtype, by_columns):
    inputs = [
        (x.mT.contiguous().mT if by_columns else x).requires_grad_() for x in make(shapes, dtype, target)
    ]
    exact = [wide(x).requires_grad_() for x in inputs]
    expected = plain(op)(*exact, **options)
    grad = integers(*expected.shape)
    gradients = torch.autograd.grad(op(*inputs, **options), inputs, grad.to(target, dtype))
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, exact, grad), strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize(("op", "shapes", "options"), [CALLS[0], *CALLS[2:4], CALLS[5]])
def test_no_matrix_of_the_batch_is_copied_or_kept(host_card, op, shapes, options):
    inputs = make(shapes, requires_grad=True)
    result = op(*inputs, **options)
    grad = integers(*result.shape)
    host_card.launched.clear()
    with torch.profiler.profile() as events:
        torch.autograd.grad(result, inputs, grad)
    assert [p.sums for p in host_card.launched].count(True) == 1
    assert not {"aten::clone", "aten::sum"} & {
        event.name for event in events.events() if is_outside_kernels(event)
    }


def is_outside_kernels(event):
    """The stand-ins of the kernels use PyTorch too."""
    while event is not None and event.name != "stand-in":
        event = event.cpu_parent
    return event is None


@each_call
def test_higher_derivatives(op, shapes, options):
    inputs = make(shapes, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda *x: op(*x, **options), inputs, fast_mode=True, check_fwd_over_rev=True
    )


@pytest.mark.exhaustive
def test_gradients_for_each_entry_and_compiled():
    a, b = make([(16, 16), (2, 3, 16, 16)])

    def gradient(op):
        return torch.vmap(torch.func.grad(lambda a, b: op(a, b).square().sum()), (None, 0))(a, b)

    expected = gradient(plain(tc.trmm))
    assert_same(gradient(tc.trmm), expected)
    loss = torch.compile(
        lambda a, b: tc.trmm(a, b).square().sum(), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert_same(torch.autograd.grad(loss(a.requires_grad_(), b), a)[0], expected.sum(0))


ENGINES = [
    *itertools.product(["sm90_64x64", "sm80_64x64", "sm80_strided_32x32"], [torch.bfloat16, torch.float64]),
    ("sm90_256x256", torch.bfloat16),
    ("sm90_128x128", torch.float32),
    ("reference", torch.float64),
]


@pytest.mark.sampled(at_most=4)
@pytest.mark.parametrize(("kernel", "dtype"), ENGINES, ids=str)
@pytest.mark.parametrize("place", ["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_engine_adds_up_a_batch(request, place, kernel, dtype):
    if place == "host_card":
        request.getfixturevalue(place)
    device, op, served = "cuda" if place == "cuda" else "cpu", summed._SUMMED, 0
    sizes = [((), 3, 264, 72, 136), ((2,), 150, 40, 40, 24), ((2, 1, 2), 2, 8, 136, 264)]
    forms = itertools.product([(False, False), (True, False), (False, True)], [False, True])
    for (batch, count, m, n, k), ((of_a, of_result), upper) in itertools.product(sizes, forms):
        a, b = make([(*batch, count, m, k), (*batch[1:], count, k, n)], dtype, device)
        b = b[..., :1, :, :].expand(b.shape) if count == 2 else b
        unit, diagonal = of_a and upper, 0 if upper else 5
        options = {"upper": upper, "diagonal": diagonal}
        each = plain(tc.trmm)(wide(a), wide(b), unitriangular=unit, **options) if of_a else wide(a) @ wide(b)
        expected = -2 * each.sum(-3)
        if of_result:
            expected = expected.triu(diagonal) if upper else expected.tril(diagonal)
        if of_a:
            a = (
                a + torch.full_like(a, NAN).tril()
                if upper
                else a + torch.full_like(a, NAN).triu(diagonal + 1)
            )
        out = torch.full(expected.shape, NAN, dtype=dtype, device=device)
        call = op.call((a, b), (of_a, of_result, upper, unit, diagonal), (-2.0,), out)
        if kernel in explain_call(op, call).candidates:
            assert_same(apply(op, *call._replace(kernel=kernel)), expected, f"{call.flags} {a.shape}")
            assert compare(op, call, lambda out=out: out)[1].passed
            served += 1
    assert served >= 12


@pytest.mark.parametrize("kernel", ["direct", "sm80_small"])
@pytest.mark.parametrize("place", ["host_threads", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_short_sums_add_up_a_batch_and_hide_nan_behind_the_triangle(request, place, kernel):
    if place != "cuda":
        request.getfixturevalue(place)
    device, op = "cuda" if place == "cuda" else "cpu", summed._SUMMED
    for upper in (False, True):
        a, b = make([(2, 3, 19, 19), (2, 3, 19, 21)], torch.float32, device)
        b[1, 2, 9, 4] = NAN
        expected = plain(tc.trmm)(wide(a), wide(b).nan_to_num(), upper=upper).sum(-3)
        expected[1, slice(10) if upper else slice(9, None), 4] = NAN
        out = torch.full(expected.shape, 77.0, device=device)
        call = op.call((a, b), (True, False, upper, False, 0), (1.0,), out, None, kernel)
        torch.testing.assert_close(wide(apply(op, *call)), expected, rtol=0, atol=0, equal_nan=True)
