"""Products with a triangle under torch.compile."""

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass.integrations.accelerate import _graphs

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|TensorFloat32)")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def rewritten(function, *operands, **options):
    """The results and gradients, and the ops of ours that the graph got. It spares Inductor's time."""
    ops = []

    def backend(graph, inputs):
        _graphs.rewrite(graph)
        graph.graph.lint()
        modules = [x for x in graph.modules() if isinstance(x, torch.fx.GraphModule)]
        targets = [str(node.target) for module in modules for node in module.graph.nodes]
        ops.extend(target.split(".")[1] for target in targets if target.startswith("trimat_cutlass."))
        return graph

    with tc.accelerate():
        return with_gradients(
            torch.compile(function, backend=backend, fullgraph=True, **options), *operands
        ), ops


def with_gradients(function, *operands):
    operands = [x.clone().requires_grad_() for x in operands]
    result = function(*operands)
    return result, *torch.autograd.grad(result.float().cos().sum(), operands, materialize_grads=True)


def changes_the_source(a, b):
    a = a * 2
    lower = a.tril()
    a[0].add_(1)
    return lower @ b


def changes_the_triangle(a, b):
    lower = a.tril()
    lower.diagonal(1).fill_(1)
    return lower @ b


def changes_the_mode(a, b):
    with torch.no_grad():
        lower = a.tril()
    return lower @ b


def uses_the_whole_product(a, b):
    product = a @ b
    return product.tril() + product


def checkpointed(a, b):
    return torch.utils.checkpoint.checkpoint(lambda a, b: a.tril() @ b, a, b, use_reentrant=False)


FORMS = {
    "lower": (lambda a, b: a.tril() @ b, ["trmm"]),
    "upper": (lambda a, b: torch.mm(torch.triu(a, 1), b), ["trmm"]),
    "right": (lambda a, b: b.matmul(a.tril(diagonal=-2)), ["trmm"]),
    "transposed": (lambda a, b: b @ a.tril(1).mT + a.triu(-1).t() @ b.exp(), ["trmm", "trmm"]),
    "batched": (lambda a, b: a.triu()[:5].tril() @ torch.stack((b, -b)), ["trmm"]),
    "result": (lambda a, b: (a @ b).tril(), ["gemmt"]),
    "upper result": (lambda a, b: torch.triu(torch.bmm(a[None, :5], b[None]), 2), ["gemmt"]),
    "both": (lambda a, b: (a @ b.mT).tril() @ b, ["gemmt"]),
    "two triangles": (lambda a, b: (a.tril() @ b.triu()).tril(), ["trmm"]),
    "checkpointed": (checkpointed, ["trmm"]),
    "vector": (lambda a, b: a.tril() @ b[0], []),
    "complex": (lambda a, b: (torch.complex(a, b).tril() @ torch.complex(b, a)).abs(), []),
    **{f.__name__: (f, []) for f in (changes_the_source, changes_the_triangle, changes_the_mode)},
    "whole product": (uses_the_whole_product, []),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form, switched):
    (function, expected), operands = FORMS[form], torch.randn(2, 8, 8, device=switched)
    got, ops = rewritten(function, *operands)
    assert ops == expected
    torch.testing.assert_close(got, with_gradients(function, *operands), rtol=1e-4, atol=1e-4)
    assert got[0].is_contiguous()


def test_autocast_and_dynamic_shapes(switched):
    def function(a, b):
        with torch.autocast(switched.type, torch.bfloat16):
            return a.tril() @ b + (b @ a).triu()

    operands = torch.randn(2, 8, 8, device=switched) / 4
    got, ops = rewritten(function, *operands, dynamic=True)
    assert ops == ["trmm", "gemmt"]
    torch.testing.assert_close(got, with_gradients(function, *operands), rtol=2e-2, atol=2e-2)


def ran(function, *operands):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*operands)
    return result, any(event.name.startswith("trimat_cutlass::") for event in profile.events())


@pytest.mark.exhaustive("cpu")
def test_compiled_code_and_inductors_caches_follow_the_switch(switched):
    def function(a, b):
        return a.tril() @ b

    operands = torch.randn(2, 8, 8, device=switched).unbind()
    want = function(*operands)
    for states in ((True, False, True), (False, True, False)):
        torch.compiler.reset()  # the second time, all comes from the caches on disk
        compiled = torch.compile(function, fullgraph=True)
        for is_on in states:
            with tc.accelerate(matmul=is_on):
                compiled(*operands)
                got, is_ours = ran(compiled, *operands)
            assert is_ours == is_on
            torch.testing.assert_close(got, want)


def masked(s, x):
    return s.tril() @ x


def changes_the_source_afterwards(s, x):
    result = s.tril() @ x
    s.mul_(0.5)
    return result


@pytest.mark.exhaustive("cpu")
@pytest.mark.parametrize("function", [masked, changes_the_source_afterwards])
def test_the_gradient_is_that_of_the_triangle_as_it_was(function, switched):
    s, x = torch.ones(8, 8, device=switched), torch.ones(8, 2, device=switched, requires_grad=True)
    with tc.accelerate() as handle:
        result = torch.compile(function, fullgraph=True)(s, x)
        s.mul_(0.5)
        result.sum().backward()
    assert x.grad[:, 0].tolist() == [8, 7, 6, 5, 4, 3, 2, 1]
    assert handle.report().taken["compiled triangle @ dense"] == 1


@pytest.mark.exhaustive("cpu")
def test_so_it_is_of_an_operand_that_matmul_copies(switched):
    q = torch.ones(2, 3, 4, 5, device=switched, requires_grad=True)
    k = torch.ones(2, 4, 3, 5, device=switched)
    with tc.accelerate() as handle:
        result = torch.compile(lambda q, k: (q @ k.permute(0, 2, 3, 1)).tril(), fullgraph=True)(q, k)
        k.mul_(0.5)
        result.sum().backward()
    assert q.grad[1, 2, :, 0].tolist() == [1, 2, 3, 4]
    assert handle.report().taken["compiled triangle of a product"] == 1


def test_dynamo_does_not_trace_the_kernels(switched):
    graphs = []

    @torch.compiler.disable(recursive=False)
    def skipped(a):
        return torch.linalg.cholesky_ex(a @ a.mT + 1)[0]

    def function(a):
        return skipped(a + 1) * 2

    a = 3 * torch.eye(4, device=switched, requires_grad=True)
    want = function(a)
    with tc.accelerate() as handle:
        got = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)(a)
    torch.testing.assert_close(got, want)
    assert len(graphs) == 2 and set(handle.report().taken) == {
        "mm",
        "linalg_cholesky_ex",
        "linalg_cholesky_ex gradient",
    }


def test_code_that_is_compiled_after_the_removal_has_its_gradients(switched):
    def gradient():
        torch.compiler.reset()
        a = torch.full((1, 1), 4.0, device=switched, requires_grad=True)
        total = torch.compile(lambda a: a + torch.linalg.cholesky_ex(a)[0], backend="aot_eager")(a)
        return torch.autograd.grad(total, a)[0].item()

    torch.ops.aten.linalg_cholesky_ex.default._dispatch_cache.clear()  # as in a new process
    with tc.accelerate():
        assert gradient() == pytest.approx(1.25)
    assert gradient() == pytest.approx(1.25)


def test_solves_are_taken_over_within_compiled_code(switched):
    def function(a, b):
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(a)[0], b, upper=False)

    operands = torch.eye(8, device=switched) + 1, torch.randn(8, 3, device=switched)
    with tc.accelerate() as handle:
        got = with_gradients(torch.compile(function, backend="aot_eager", fullgraph=True), *operands)
    torch.testing.assert_close(got, with_gradients(function, *operands))
    assert {"linalg_cholesky_ex", "linalg_solve_triangular", "mm"} <= set(handle.report().taken)
