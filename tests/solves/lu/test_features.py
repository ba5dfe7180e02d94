"""LU has what every operation has: `out=`, `explain`, tracing, `vmap`, graphs and foreign arrays."""

import functools
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode

import trimat_cutlass as tc
from tests.support.exhaustive import only_exhaustive
from tests.support.lu_ops import (
    ALL_FUNCTIONS,
    FUNCTIONS,
    KERNELS,
    as_tuple,
    assert_close,
    is_inexact,
    name_of,
    operands,
    plain,
    poisoned,
    shuffled,
)
from trimat_cutlass._torch import call_cache
from trimat_cutlass._torch.entry import bind
from trimat_cutlass._torch.verification import compare

every_function = pytest.mark.parametrize("op", ALL_FUNCTIONS, ids=name_of)
every_operation = pytest.mark.parametrize("op", FUNCTIONS, ids=name_of)


def inputs(op, device="cpu", n=7, dtype=torch.float32):
    return operands(op, n, n, ((2,), (2,)), dtype, device)


def into(op, first, *tensors):
    """The results of a call whose first one goes into `first`."""
    others = as_tuple(poisoned(op(*tensors), first.device))[1:]
    results = as_tuple(op(*tensors, out=(first, *others) if others else first))
    assert all(x is y for x, y in zip(results, (first, *others), strict=True))
    return results


@every_function
@pytest.mark.parametrize("n", [7, 40])
def test_out_may_have_any_strides_and_keeps_its_gaps(target, op, n):
    tensors = inputs(op, target, n)
    views = [lambda x: x[:, :n, :n].mT, lambda x: x[:, 1 : n + 1, :n], lambda x: x[:, 1::2, 1::2]]
    for view in [lambda x: x[:, 1, 1]] if op is tc.slogdet else views:
        whole = torch.full((2, 2 * n, 2 * n), torch.nan, device=target)
        assert_close(into(op, view(whole), *tensors), plain(op, *tensors))
        assert view(whole).fill_(torch.nan)._version > 1 and whole.isnan().all()


@pytest.mark.parametrize("op", [x for x in ALL_FUNCTIONS if x is not tc.slogdet], ids=name_of)
def test_out_may_be_an_input_or_its_transpose(target, op):
    for n, index, by_columns, turned in itertools.product((7, 40), (0, -1), (False, True), (False, True)):
        tensors = inputs(op, target, n)
        tensors[index] = tensors[index].mT.contiguous().mT if by_columns else tensors[index].contiguous()
        expected = plain(op, *tensors)
        assert_close(into(op, tensors[index].mT if turned else tensors[index], *tensors), expected)


@pytest.mark.parametrize("n", [20, 100])
def test_a_column_major_matrix_is_factored_with_no_copy(target, n, monkeypatch):
    a = shuffled(2, *[1200 if target.type == "cuda" and n == 100 else n] * 2).float().mT.to(target)
    expected = plain(tc.lu_factor_ex, a)
    call_cache.clear()
    monkeypatch.setattr(call_cache, "_indirectly", lambda *args: pytest.fail("it went through a temporary"))
    assert_close(into(tc.lu_factor_ex, a, a), expected)
    call_cache.clear()


@every_function
def test_every_kernel_can_be_explained(op):
    tensors = inputs(op, "meta")
    assert tc.explain(op, *tensors, arch="sm_90").candidates == (*KERNELS, "torch")
    for kernel in KERNELS:
        plan = tc.explain(op, *tensors, kernel=kernel, arch="sm_90")
        assert plan.kernel == kernel and "__global__" in plan.source


@every_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_verify_finds_a_fault_in_any_result(op, dtype):
    operation, call = bind(op, tuple(inputs(op, dtype=dtype)), {})
    results = as_tuple(call_cache.run(operation, call))
    assert compare(operation, call, lambda: results)[1]
    for index, fault in itertools.product(range(len(results)), (2**-10, torch.nan)):
        spoilt = [x.clone() for x in results]
        x = spoilt[index]
        x[(1,) * x.dim()] += fault * (1j if x.is_complex() else 1) if is_inexact(x) else 1
        assert not compare(operation, call, spoilt.copy)[1], (index, fault)


def test_verify_refuses_factors_without_pivoting():
    operation, call = bind(tc.lu_factor_ex, (torch.tensor([[1.0, 1], [2, 1]]),), {})
    found = [torch.tensor([[1.0, 1], [2, -1]]), torch.tensor([1, 2]).int(), torch.tensor(0).int()]
    assert not compare(operation, call, found.copy)[1]


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize(
    ("op", "dtype"),
    [*((op, torch.float64) for op in ALL_FUNCTIONS), only_exhaustive(tc.slogdet, torch.complex128)],
    ids=name_of,
)
def test_one_compiled_graph_serves_every_size_out_and_gradients(target, op, dtype):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *x, **out: op(*x, **out), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for stance, n in (("default", 5), ("fail_on_recompile", 7)):
        tensors = inputs(op, target, n, dtype)
        expected, leaf = plain(op, *tensors), tensors[0].clone().requires_grad_()
        out = poisoned(expected, target)
        with torch.compiler.set_stance(stance):
            results = compiled(leaf, *tensors[1:]), compiled(*tensors, out=out), out
        for result in results:
            assert_close(result, expected)
        pair = (
            as_tuple(x)[op is tc.slogdet].sin().sum().real
            for x in (results[0], plain(op, leaf, *tensors[1:]))
        )
        torch.testing.assert_close(*(torch.autograd.grad(loss, leaf) for loss in pair))


@pytest.mark.exhaustive("cpu")
def test_inductor_knows_the_layouts_and_keeps_the_error(device):
    def program(a, b):
        lu, pivots = tc.lu_factor(a)
        return (
            tc.lu_solve(lu, pivots, b) + tc.solve(a, b) + tc.inv(a) * tc.slogdet(a).logabsdet[:, None, None]
        )

    torch.compiler.reset()
    compiled, (a, b) = torch.compile(program, fullgraph=True), inputs(tc.solve, device)
    assert_close(compiled(a, b), program(a, b))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(a * 0, b)


@every_operation
def test_vmap_over_any_of_the_arguments(target, op):
    tensors = inputs(op, target)
    for dims in itertools.product((0, None), repeat=len(tensors)):
        if 0 in dims:
            given = [x if dim == 0 else x[0] for x, dim in zip(tensors, dims, strict=True)]
            expected = plain(op, *(x.expand_as(y) for x, y in zip(given, tensors, strict=True)))
            assert_close(torch.vmap(op, dims)(*given), expected, dims)


def test_vmap_does_not_take_a_matrix_for_vectors(target):
    a, b = shuffled(3, 3, 3).float().to(target), torch.randn(3, 3, device=target)
    assert_close(torch.vmap(tc.solve, (0, None))(a, b), plain(tc.solve, a, b[None]))
    assert_close(torch.vmap(tc.solve, (None, 0))(a[0], b), plain(tc.solve, a[0], b.mT).mT)
    assert torch.vmap(tc.solve_ex, (None, 0))(a[0], b).info.tolist() == [0] * 3


@every_operation
def test_export_and_functionalize_with_out(op):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return tuple(as_tuple(op(*tensors)))

    tensors = inputs(op)
    expected = plain(op, *tensors)
    assert_close(torch.export.export(Module(), (*tensors,)).module()(*tensors), expected)
    out = poisoned(op(*tensors), "cpu")
    torch.func.functionalize(lambda out, *given: op(*given, out=out))(out, *tensors)
    assert_close(out, expected)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("lu_factor_ex", ()),
        ("lu_solve", (False, True)),
        ("solve_ex", (True,)),
        ("inv_ex", ()),
        ("slogdet", ()),
    ],
)
def test_the_registered_op_passes_pytorch_s_checks(name, flags):
    tensors = [
        x.requires_grad_(x.is_floating_point()) for x in inputs(getattr(tc, name), dtype=torch.float64)
    ]
    torch.library.opcheck(getattr(torch.ops.trimat_cutlass, name).default, (*tensors, *flags, None))


@every_function
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_meta_and_fake_tensors_get_their_layouts(op, dtype):
    real = inputs(op, dtype=dtype)
    with FakeTensorMode() as mode:
        fake = op(*map(mode.from_tensor, real))
    layouts = [
        [(x.shape, x.stride(), x.dtype) for x in as_tuple(results)]
        for results in (op(*real), fake, op(*(x.to("meta") for x in real)))
    ]
    assert layouts[0] == layouts[1] == layouts[2]


@every_function
def test_foreign_arrays_are_taken_and_written(op):
    tensors = inputs(op)
    arrays, expected, out = [x.numpy() for x in tensors], plain(op, *tensors), poisoned(op(*tensors), "cpu")
    assert_close(op(*arrays), expected)
    op(*arrays, out=tuple(x.numpy() for x in out) if isinstance(out, tuple) else out.numpy())
    assert_close(out, expected)


def step(op, tensors):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    result = as_tuple(op(*leaves))[op is tc.slogdet]
    return result.detach(), *torch.autograd.grad(
        result.square().sum(), [x for x in leaves if x.requires_grad]
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "op", [tc.lu_factor_ex, tc.lu_solve, tc.solve_ex, tc.inv_ex, tc.slogdet], ids=name_of
)
def test_a_graph_of_a_call_and_its_gradients_follows_its_inputs(op):
    """A capture also fails at any synchronisation."""
    tensors, graph, run = inputs(op, "cuda", 40), torch.cuda.CUDAGraph(), functools.partial(step, op)
    run(tensors)
    with torch.cuda.graph(graph):
        results = run(tensors)
    for x, fresh in zip(tensors, inputs(op, "cuda", 40), strict=True):
        x.copy_(fresh)
    graph.replay()
    call_cache.clear()
    assert all(map(torch.equal, results, run(tensors)))
