"""The products as PyTorch ops: autograd, compile, vmap, torch.func, autocast, meta and fake tensors."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import trimat_cutlass as tc
from tests.support.product_ops import CASES, NAN, ONE_EACH, assert_same, integers, make, plain, wide
from trimat_cutlass._products.problem import Structure
from trimat_cutlass._torch.entry import bind

every_case = pytest.mark.parametrize(("op", "shapes", "options"), CASES)
every_op = pytest.mark.parametrize(("op", "shapes", "options"), ONE_EACH)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_all_same(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert_same(x, y)


def with_gradients(function, inputs):
    result = function(*inputs)
    grad = torch.arange(result.numel()).remainder(3).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, inputs, grad)


@pytest.mark.sampled(at_most=2)
@every_op
def test_opcheck(op, shapes, options):
    operation, call = bind(op, make(shapes, requires_grad=True), options)
    torch.library.opcheck(operation.functional, tuple(operation.flatten(call)))
    detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in operation.flatten(call)]
    torch.library.opcheck(operation.mutating, (operation.functional(*detached), *detached))


@every_case
def test_derivatives_of_first_and_second_order(op, shapes, options):
    function, inputs = functools.partial(op, **options), make(shapes, requires_grad=True)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize(("op", "shapes", "options"), [CASES[x] for x in (1, 2, 6, 10, 15, 16, 19, 20, 22)])
def test_complex_derivatives(op, shapes, options):
    function = functools.partial(op, **options | {"alpha": -2.0 if op is tc.herk else 1 - 2j})
    inputs = make(shapes, torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


@every_op
def test_gradients_of_16_bit_inputs_with_a_float32_result(target, op, shapes, options):
    inputs = make(shapes, torch.bfloat16, target, requires_grad=True)
    actual = with_gradients(functools.partial(op, **options, out_dtype=torch.float32), inputs)
    assert [x.dtype for x in actual] == [torch.float32] + [torch.bfloat16] * len(inputs)
    exact = [wide(x).requires_grad_() for x in inputs]
    assert_all_same(actual, with_gradients(functools.partial(plain(op), **options), exact))


class Recorder(TorchDispatchMode):
    """Lists the ops that move data."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.__name__.removesuffix(".default"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("column_major", [False, True])
def test_training_a_trmm_is_three_triangular_products(column_major):
    a, b, grad = make([(8, 8)] * 3, torch.bfloat16)
    a, b = ((x.mT if column_major else x).requires_grad_() for x in (a, b))
    with Recorder() as recorder:
        tc.trmm(a, b, alpha=2.0, unitriangular=True).backward(grad)
    assert recorder.names == ["trmm", "gemmt", "trmm"]


def test_the_gradient_of_a_shared_triangle_is_one_product(host_card):
    a, b = integers(4, 4).requires_grad_(), integers(5, 4, 3)
    tc.trmm(a, b).sum().backward()
    gradient = host_card.launched[-1]
    assert (gradient.structure, gradient.batch_count, gradient.k) == (Structure.RESULT, 1, 15)


def test_only_what_a_gradient_reads_is_saved():
    a, x = integers(4, 4), integers(4, 4).requires_grad_()
    y = x.clone()
    y += tc.trmm(a, y)
    y.sum().backward()
    assert_same(x.grad, 1 + a.tril().mT @ torch.ones_like(x))


def test_a_forced_kernel_is_for_the_forward_only(host_card):
    a, b = make([(4, 4)] * 2, requires_grad=True)
    result = tc.trmm(a, b, kernel="torch")
    assert host_card.launched == []
    result.sum().backward()
    assert len(host_card.launched) == 2


def test_out_bumps_the_version(target):
    a, out = make([(8, 8)] * 2, torch.bfloat16, target)
    for _ in range(2):
        loss = (a.clone().requires_grad_() * out).sum()
        tc.trmm(a, a, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_parameters_need_no_grad_for_out():
    a = torch.nn.Parameter(integers(4, 4))
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            assert_same(tc.trmm(a, a, out=torch.full_like(a, NAN)), a.tril() @ a)
    assert tc.trmm(a, a).requires_grad


@pytest.mark.sampled(at_most=1)
@every_op
def test_compile_with_dynamic_shapes(op, shapes, options):
    compiled = torch.compile(lambda *x: op(*x, **options), backend="aot_eager", fullgraph=True, dynamic=True)
    for grown, stance in ((7, "default"), (9, "fail_on_recompile")):
        inputs = make([[grown if n == 3 and i != len(s) - 3 else n for i, n in enumerate(s)] for s in shapes])
        inputs = [x.requires_grad_() for x in inputs]
        expected = with_gradients(functools.partial(plain(op), **options), inputs)
        with torch.compiler.set_stance(stance):
            assert_all_same(with_gradients(compiled, inputs), expected)


def test_inductor_with_out_and_fill_none(device):
    def function(q, k, out, scale):
        tc.causal_scores(q, k, fill=None, out=out, scale=scale)
        return tc.causal_scores(q, k), tc.trmm(out, k, diagonal=k.shape[0] - q.shape[0], out=q)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for size, scale in ((5, 2.0), (6, 0.5)):
        q, k, out = make([(size, 4), (size + 3, 4), (size, size + 3)], torch.bfloat16, device)
        scores = plain(tc.causal_scores)(wide(q), wide(k))
        kept = plain(tc.causal_scores)(wide(q), wide(k), scale, fill=wide(out))
        assert_same(compiled(q, k, out, scale)[0], scores)
        assert_all_same((out, q), (kept, kept.tril(3) @ wide(k)))


def test_compile_keeps_autocast_and_func_grad():
    def function(a, b):
        with torch.autocast("cpu"):
            low = tc.trmm(a, b)
        return low, torch.func.grad(lambda x: tc.trmm(x, b).sum())(a)

    a, b = make([(4, 4)] * 2, torch.float32)
    low, gradient = torch.compile(function, backend="aot_eager", fullgraph=True)(a, b)
    assert low.dtype == torch.bfloat16
    assert_all_same((low, gradient), (a.tril() @ b, (torch.ones_like(b) @ b.mT).tril()))


@every_case
def test_vmap_over_each_input_and_over_out(host_card, op, shapes, options):
    for mapped in range(len(shapes)):
        inputs = make([(*shape, 3) if i == mapped else shape for i, shape in enumerate(shapes)])
        dims = tuple(-1 if i == mapped else None for i in range(len(shapes)))
        expected = torch.vmap(functools.partial(plain(op), **options), dims)(*inputs)
        host_card.launched.clear()
        assert_same(torch.vmap(functools.partial(op, **options), dims)(*inputs), expected)
        assert len(host_card.launched) == 1
        out = torch.full(expected.shape, NAN, dtype=expected.dtype)
        torch.vmap(lambda out, *x: op(*x, **options, out=out), (0, *dims))(out, *inputs)
        assert_same(out, expected)


@every_case
def test_torch_func_composes(op, shapes, options):
    first, *rest = make(shapes)

    def derivatives(function):
        def loss(x):
            return function(x, *rest, **options).square().sum()

        func = torch.func
        nested = func.hessian(loss), func.jacrev(func.grad(loss)), func.jacfwd(func.jacfwd(loss))
        return *(f(first) for f in nested), torch.vmap(func.grad(loss))(torch.stack((first, -first)))

    assert_all_same(derivatives(op), derivatives(plain(op)))


def test_autocast_is_that_of_matmul(target):
    a, b = make([(8, 8)] * 2, torch.float32, target)
    tc.trmm(a, b)
    with torch.autocast(target.type, torch.bfloat16):
        assert tc.trmm(a, b).dtype == torch.bfloat16
        assert tc.trmm(a, b, out=torch.empty_like(a)).dtype == torch.float32
        assert tc.trmm(a.double(), b.double()).dtype == torch.float64
        assert_same(tc.gemm(a, b, b + 2**-10, out_dtype=torch.float32), wide(a) @ wide(b) + wide(b) + 2**-10)
        result = tc.trmm(a.requires_grad_(), b.bfloat16())
    result.sum().backward()
    assert_same(a.grad, (torch.ones(8, 8).double() @ wide(b).mT).tril())


@every_case
def test_meta_and_fake_tensors(op, shapes, options):
    shape = op(*make(shapes), **options).shape
    result = op(*make(shapes, torch.float16, "meta"), **options, out_dtype=torch.float32)
    assert (result.shape, result.dtype, result.device.type) == (shape, torch.float32, "meta")
    with FakeTensorMode():
        result = op(*(torch.empty(size, device="cuda") for size in shapes), **options)
    assert (result.shape, result.device.type) == (shape, "cuda")


def test_tracers_see_a_warm_call():
    class Module(torch.nn.Module):
        def forward(self, x, y):
            return tc.trmm(x, y)

    a, b = make([(4, 4)] * 2)
    tc.trmm(a, b)
    for traced in (make_fx(Module())(a, b), torch.export.export(Module(), (a, b)).module()):
        assert_same(traced(b, a), b.tril() @ a)
