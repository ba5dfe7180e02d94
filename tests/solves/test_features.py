"""The solves have what every operation has: `out=`, `kernel=`, views, tracing and foreign arrays."""

import functools

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import trimat_cutlass as tc
from tests.support.product_ops import NAN, assert_same
from tests.support.solve_ops import PLAIN, assert_close, operands, well_conditioned
from trimat_cutlass._torch import call_cache, dlpack

every_function = pytest.mark.parametrize("op", [*PLAIN, tc.cholesky_ex], ids=lambda op: op.__name__)
N = 5


def inputs(op, device="cpu", dtype=torch.float64, n=N, batch=(2,)):
    return [x.to(device) for x in operands(op, n, n, (batch, batch), dtype)[0]]


def expected(op, tensors):
    return PLAIN.get(op, PLAIN[tc.cholesky])(*(x.cpu().double() for x in tensors))


def matrix(op, *tensors, out=None, **options):
    """The call, without the `info` of `cholesky_ex`."""
    if op is not tc.cholesky_ex:
        return op(*tensors, out=out, **options)
    if out is not None:
        out = out, torch.zeros_like(torch.as_tensor(tensors[0])[..., 0, 0], dtype=torch.int32)
    return op(*tensors, out=out, **options)[0]


@every_function
def test_out_may_have_any_strides_and_keeps_its_gaps(target, op):
    tensors = inputs(op, target)
    for view in (lambda x: x[:, :N, :N].mT, lambda x: x[:, 1::2, 1::2]):
        whole = torch.full((2, 2 * N, 2 * N), NAN, dtype=torch.float64, device=target)
        out = view(whole)
        assert matrix(op, *tensors, out=out) is out
        assert_close(out, expected(op, tensors))
        assert out.fill_(NAN)._version > 1 and whole.isnan().all()


@every_function
def test_out_may_be_any_input_or_its_transpose(target, op):
    for index in range(len(inputs(op))):
        for turned in (False, True):
            tensors = inputs(op, target, n=20)
            wanted = expected(op, tensors)
            assert_close(matrix(op, *tensors, out=tensors[index].mT if turned else tensors[index]), wanted)


@every_function
def test_16_bits_may_have_a_float32_result(target, op):
    tensors = inputs(op, target, torch.bfloat16)
    for options in ({"out_dtype": torch.float32}, {"out": torch.full((2, N, N), NAN, device=target)}):
        result = matrix(op, *tensors, **options)
        assert result.dtype == torch.float32
        assert_close(result, expected(op, tensors))


@every_function
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: torch.cat([x, x], -1)[..., N:],
        lambda x: x[:1].expand(2, N, N),
        lambda x: torch.complex(x, -x).conj().imag,
    ],
    ids=["columns", "strided", "misaligned", "expanded", "negated"],
)
def test_any_view_is_an_input(target, op, view):
    tensors = [view(x) for x in inputs(op, target, torch.float32)]
    assert_close(matrix(op, *tensors), expected(op, tensors))


@every_function
def test_every_candidate_can_be_forced_and_explained(card, op):
    tensors = inputs(op, card, torch.float32)
    candidates = tc.explain(op, *tensors, arch="sm_90" if card.type == "cpu" else None).candidates
    assert {"reference", "torch", "cutlass_sm80"} <= set(candidates)
    for kernel in ("reference", "torch"):
        assert_close(matrix(op, *tensors, kernel=kernel), expected(op, tensors), kernel)
    for kernel in candidates:
        plan = tc.explain(op, *tensors, kernel=kernel, arch="sm_90")
        assert plan.kernel == kernel and ("__global__" in plan.source) == (kernel != "torch")


@every_function
def test_a_call_and_its_gradients_are_verified_on_request(target, monkeypatch, op):
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    tensors = [x.requires_grad_() for x in inputs(op, target, torch.float32)]
    result = matrix(op, *tensors)
    result.sum().backward()
    assert_close(result, expected(op, tensors))


def test_the_results_of_cholesky_ex_have_pytorch_s_names(target):
    a = torch.tensor([[[4.0]], [[-1.0]]], device=target)
    out = torch.empty_like(a), torch.empty(2, dtype=torch.int32, device=target)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: tc.cholesky_ex(x), fullgraph=True, backend="aot_eager")
    for result in (tc.cholesky_ex(a), tc.cholesky_ex(a, out=out), compiled(a), torch.vmap(tc.cholesky_ex)(a)):
        assert result.L[0] == 2 and result.info.tolist() == [0, 1]


@pytest.mark.sampled(at_most=3)
@every_function
def test_one_compiled_graph_serves_every_size_and_out(target, op):
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(matrix, op), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, n in (("default", 5), ("fail_on_recompile", 7)):
        tensors = inputs(op, target, n=n)
        out = torch.full_like(tensors[0], NAN)
        with torch.compiler.set_stance(stance):
            results = compiled(*tensors), compiled(*tensors, out=out), out
        for result in results:
            assert_close(result, expected(op, tensors))


@every_function
def test_export_functionalize_and_vmap_with_out(op):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return matrix(op, *tensors)

    def into(out, *tensors):
        return matrix(op, *tensors, out=out)

    tensors = inputs(op)
    assert_close(torch.export.export(Module(), (*tensors,)).module()(*tensors), expected(op, tensors))
    for transform in (torch.func.functionalize, torch.vmap):
        out = torch.full_like(tensors[0], NAN)
        transform(into)(out, *tensors)
        assert_close(out, expected(op, tensors))


def test_a_mapped_factorization_still_raises(target):
    with pytest.raises(torch.linalg.LinAlgError, match="order 1 "):
        torch.vmap(tc.cholesky)(torch.tensor([[[1.0]], [[-1.0]]], device=target))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trsm", (True, False, False, 2.0)),
        ("trtri", (False, True)),
        ("cholesky_ex", (False,)),
        ("cholesky_solve", (True,)),
        ("cholesky_inverse", (False,)),
    ],
)
def test_the_registered_op_passes_pytorch_s_checks(name, options):
    tensors = [x.requires_grad_() for x in inputs(getattr(tc, name))]
    torch.library.opcheck(getattr(torch.ops.trimat_cutlass, name).default, (*tensors, *options, None, None))


@every_function
def test_meta_and_fake_tensors_get_their_shapes(op):
    real = inputs(op, dtype=torch.float16)
    with FakeTensorMode() as mode:
        fake = matrix(op, *map(mode.from_tensor, real))
    for result in (fake, matrix(op, *(x.to("meta") for x in real))):
        assert (result.shape, result.dtype) == ((2, N, N), torch.float16)


@every_function
def test_foreign_arrays_are_taken_and_wait_for_the_whole_result(monkeypatch, op):
    tensors, out, seen = inputs(op), np.full((2, N, N), NAN), []
    arrays = [x.numpy() for x in tensors]
    assert_close(matrix(op, *arrays), expected(op, tensors))
    assert tc.verify(op, *arrays)
    monkeypatch.setattr(dlpack, "release", lambda x, device: x is out and seen.append(torch.tensor(out)))
    matrix(op, *arrays, out=out)
    assert_close(*seen, expected(op, tensors))


def _ones(*shape, **options):
    return torch.ones(shape, **{"dtype": torch.float64, **options})


@every_function
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x.tolist(), TypeError, "has type list"),
        (lambda x: x.long(), TypeError, "has dtype torch.int64"),
        (lambda x: x.to_sparse(), TypeError, "expected a dense one"),
        (lambda x: x[0, 0, 0], ValueError, r"has shape \(\)"),
        (lambda x: x[:, 1:], ValueError, "has shape"),
        (lambda x: x[:1].expand(2**31, N, N), ValueError, r"below 2\*\*31"),
        ({"upper": "U"}, TypeError, "upper has type str"),
        ({"kernel": 3}, TypeError, "kernel has type int"),
        ({"kernel": "fastest"}, ValueError, "'fastest' does not exist"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
        ({"out": _ones(2, N, N, dtype=torch.float32)}, TypeError, "out has dtype torch.float32"),
        ({"out": _ones(2, N, N, device="meta")}, ValueError, "out is on meta"),
        ({"out": _ones(N, N)}, ValueError, rf"out has shape \({N}, {N}\)"),
        ({"out": _ones(N, N).expand(2, N, N)}, ValueError, "out overlaps itself"),
        ({"out": "there"}, TypeError, "out has type str"),
    ],
)
def test_bad_input_is_refused_before_any_launch(host_card, op, spoil, error, message):
    good, out = inputs(op), _ones(2, N, N)
    info = torch.ones(2, dtype=torch.int32)
    if isinstance(spoil, dict):
        calls = [(good, {"out": out, **spoil})]
    else:
        calls = [([*good[:i], spoil(x), *good[i + 1 :]], {"out": out}) for i, x in enumerate(good)]
    for tensors, options in calls:
        with pytest.raises(error, match=message):
            op(*tensors, **options | ({"out": (options["out"], info)} if op is tc.cholesky_ex else {}))
    assert not host_card.launched and out.all() and info.all()


def test_an_info_that_cannot_be_written_leaves_the_factor_s_out_alone(host_card):
    out, info = _ones(2, N, N), torch.ones(2, dtype=torch.int32)
    for bad, error, message in (
        (info[:1].expand(2), ValueError, r"out\[1\] overlaps itself"),
        (info.to_sparse(), TypeError, r"out\[1\] is a torch.sparse_coo"),
    ):
        with pytest.raises(error, match=message):
            tc.cholesky_ex(well_conditioned(2, N), out=(out, bad))
    assert not host_card.launched and out.all()


@every_function
def test_the_same_inputs_give_the_same_bits_also_in_gradients(card, op):
    tensors = [x.requires_grad_() for x in inputs(op, card, torch.float32, n=33)]
    runs = []
    for _ in range(2):
        result = matrix(op, *tensors)
        runs.append((result, *torch.autograd.grad(result.square().sum(), tensors)))
        call_cache.clear()
    for pair in zip(*runs, strict=True):
        assert_same(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [tc.trsm, tc.trtri, tc.cholesky_ex, tc.cholesky_solve, tc.cholesky_inverse])
def test_a_graph_of_a_call_and_its_gradients_follows_its_inputs(op):
    """A capture also fails at any synchronisation."""

    def step(tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        result = matrix(op, *leaves)
        return result.detach(), *torch.autograd.grad(result.square().sum(), leaves)

    tensors, graph = inputs(op, "cuda", torch.float32, n=70), torch.cuda.CUDAGraph()
    step(tensors)
    with torch.cuda.graph(graph):
        results = step(tensors)
    for x, fresh in zip(tensors, inputs(op, "cuda", torch.float32, n=70), strict=True):
        x.copy_(fresh)
    graph.replay()
    for pair in zip(results, step(tensors), strict=True):
        assert_same(*pair)


def test_upper_may_be_positional_where_pytorchs_may():
    factor, b = torch.tensor([[2.0, 1.0], [0.0, 1.0]]), torch.ones(2, 1)
    assert tc.cholesky_solve(b, factor, True).tolist() == [[0], [0.5]]
    assert tc.cholesky_inverse(factor, True).tolist() == [[0.5, -0.5], [-0.5, 1]]
