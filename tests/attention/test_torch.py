"""The attention functions as PyTorch ops, and their errors, `explain` and `verify`."""

import functools

import pytest
import torch

import trimat_cutlass as tc
from tests.support.attention_ops import CASES, assert_close, every_case, every_op, make, plain, with_gradients
from tests.support.product_ops import NAN, assert_same
from trimat_cutlass._attention.base import AttentionOperation
from trimat_cutlass._torch.entry import bind


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_op
def test_opcheck(op, shapes, options):
    inputs, options = make(shapes, options)
    operation, call = bind(op, inputs, options)
    torch.library.opcheck(operation.functional, operation.flatten(call))
    result = op(*inputs, **options).detach()
    detached = call._replace(tensors=tuple(x if x is None else x.detach() for x in call.tensors))
    torch.library.opcheck(operation.mutating, (result, *operation.flatten(detached)))
    if op is tc.causal_attention:
        ops = torch.ops.trimat_cutlass
        torch.library.opcheck(ops._causal_attention_saving.default, operation.flatten(call))


@every_case
def test_gradcheck(op, shapes, options):
    inputs, options = make(shapes, options)
    assert torch.autograd.gradcheck(functools.partial(op, **options), inputs)
    if op is not tc.causal_attention:
        assert torch.autograd.gradgradcheck(functools.partial(op, **options), inputs, fast_mode=True)


def test_derivatives_that_are_missing_raise():
    q, k, v = make([(3, 2)] * 3, {})[0]
    (first,) = torch.autograd.grad(tc.causal_attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="first order only"):
        first.sum().backward()
    gradient = torch.func.grad(lambda x: tc.causal_attention(x, k, v).sum())
    with pytest.raises(NotImplementedError, match="first order only"):
        torch.func.grad(lambda x: gradient(x).sum())(q)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(tc.causal_probs, (q, k), (v, v))


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("op", [tc.causal_softmax, tc.causal_probs, tc.causal_attention])
def test_one_compiled_graph_serves_all_lengths(op):
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (queries, keys) in enumerate([(5, 7), (9, 11), (300, 310)]):
        shapes = [(3, 4, queries, 6), (3, 2, keys, 6), (3, 2, keys, 8)]
        shapes = {tc.causal_softmax: [(3, 4, queries, keys)], tc.causal_probs: shapes[:2]}.get(op, shapes)
        inputs, options = make(shapes, {"key_mask": (3, keys)})
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = with_gradients(compiled, inputs, **options)
        assert_close(actual, with_gradients(plain(op), inputs, **options))


@pytest.mark.exhaustive("cpu")
def test_inductor(device):
    def block(ops, q, k, v, key_mask):
        softmax, probs, attention = ops
        maps = probs(q, k, key_mask=key_mask) + softmax(q @ q.mT, diagonal=-1)
        return maps @ attention(q, k, v, key_mask=key_mask)

    ours = tc.causal_softmax, tc.causal_probs, tc.causal_attention
    inputs, options = make([(2, 4, 5, 3), (2, 2, 5, 3), (2, 2, 5, 3)], {"key_mask": (2, 5)}, device=device)
    actual = with_gradients(torch.compile(functools.partial(block, ours), fullgraph=True), inputs, **options)
    assert_close(actual, with_gradients(functools.partial(block, [*map(plain, ours)]), inputs, **options))


@every_case
def test_vmap_of_results_and_gradients_over_each_argument(op, shapes, options):
    inputs, options = make(shapes, options)
    arguments = [*(x.detach() for x in inputs), options.pop("key_mask", None)]

    def with_func_gradients(function, *arguments):
        def loss(*inputs):
            result = function(*inputs, key_mask=arguments[-1], **options)
            return result.square().sum(), result

        return torch.func.grad(loss, tuple(range(len(inputs))), has_aux=True)(*arguments[:-1])

    for mapped, x in enumerate(arguments):
        if x is None:
            continue
        entries = [x, ~x if x.dtype == torch.bool else torch.randn_like(x)]
        before, after = arguments[:mapped], arguments[mapped + 1 :]
        dims = (*[None] * (len(before) + 1), -1, *[None] * len(after))
        gradients, results = torch.vmap(with_func_gradients, dims)(
            op, *before, torch.stack(entries, -1), *after
        )
        for index, entry in enumerate(entries):
            actual = tuple(g[index] for g in gradients), results[index]
            assert_close(actual, with_func_gradients(plain(op), *before, entry, *after), mapped)


@pytest.mark.parametrize(("op", "shapes", "options"), CASES[1:3])
def test_autocast(device, op, shapes, options):
    inputs, options = make(shapes, options, torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        actual = with_gradients(op, inputs, **options)
    assert [x.dtype for x in actual] == [torch.bfloat16] + [torch.float32] * len(inputs)
    for x, y in zip(actual, with_gradients(op, [x.bfloat16() for x in inputs], **options), strict=True):
        assert_same(x, y)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("narrow", "scores"), [(torch.bfloat16, [100, 100.24]), (torch.float16, [7e4, 1])], ids=str
)
def test_autocast_treats_softmax_as_pytorch_does(device, narrow, scores, compiled):
    function = (
        torch.compile(tc.causal_softmax, fullgraph=True, backend="aot_eager")
        if compiled
        else tc.causal_softmax
    )
    for x in (torch.tensor([scores], device=device), torch.tensor([[1, 1.3]], dtype=narrow, device=device)):
        with torch.autocast(device.type, narrow):
            torch.testing.assert_close(function(x), torch.softmax(x, -1))
            assert bind(tc.causal_softmax, (x,), {})[1].dtype == torch.softmax(x, -1).dtype


@pytest.mark.parametrize(("dtype", "sink"), [(torch.float32, 100.24), (torch.float16, 100.25)], ids=str)
def test_autocast_does_not_narrow_the_sinks(device, dtype, sink):
    ten, sinks = torch.full((1, 1, 1), 10.0, device=device), torch.tensor([sink], dtype=dtype, device=device)
    options = {"sinks": sinks.requires_grad_(), "out_dtype": torch.float32}
    with torch.autocast(device.type, torch.bfloat16):
        found = tc.causal_probs(ten, ten, **options), tc.causal_attention(ten, ten, ten / 10, **options)
    share = (100 - sinks.detach().float()).sigmoid()
    for x in found:
        torch.testing.assert_close(x.flatten(), share, rtol=2**-8, atol=0)
        torch.testing.assert_close(
            torch.autograd.grad(x, sinks)[0].float(), share * (share - 1), rtol=2**-7, atol=0
        )


@every_case
def test_meta_tensors(op, shapes, options):
    on_meta, on_cpu = (make(shapes, options, device=device) for device in ("meta", "cpu"))
    assert op(*on_meta[0], **on_meta[1]).shape == op(*on_cpu[0], **on_cpu[1]).shape


Q, K, MASK = torch.ones(2, 4, 3, 8), torch.ones(2, 2, 5, 8), torch.ones(2, 5, dtype=torch.bool)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None, "dropout_p": 0.1}, TypeError, "q has type NoneType"),
        ({"q": None, "return_lse": True}, TypeError, "q has type NoneType"),
        ({"q": [1.0], "dropout_p": 0.1, "return_lse": True}, TypeError, "q has type list"),
        ({"v": None}, TypeError, "v has type NoneType"),
        ({"v": K.half()}, TypeError, "v has dtype torch.float16; expected torch.float32"),
        ({"q": Q.cfloat()}, TypeError, "q has dtype torch.complex64"),
        ({"v": K[0, 0, 0]}, ValueError, "v has shape .* 2 or more dimensions"),
        ({"v": K[:, :, :4]}, ValueError, "v has shape .* expected 5 rows"),
        ({"v": K[:, :1]}, ValueError, "v has 1 heads; expected 2"),
        ({"v": torch.ones(3, 2, 5, 8)}, ValueError, "v has batch shape"),
        ({"k": K[..., :7]}, ValueError, "k has shape .* head size 8"),
        ({"k": torch.ones(2, 3, 5, 8)}, ValueError, "k has 3 heads"),
        ({"key_mask": MASK.long()}, TypeError, "key_mask has dtype torch.int64; expected torch.bool"),
        ({"key_mask": [True] * 5}, TypeError, "key_mask has type list"),
        ({"key_mask": MASK[:, :1]}, ValueError, r"key_mask has shape \(2, 1\); expected \(2, 5\)"),
        ({"key_mask": MASK[:, None]}, ValueError, "key_mask has shape .* before the heads"),
        ({"key_mask": MASK[0, 0]}, ValueError, r"key_mask has shape \(\)"),
        ({"key_mask": MASK.repeat(2, 1)}, ValueError, "key_mask has batch shape"),
        ({"key_mask": MASK.to("meta")}, ValueError, "key_mask is on meta"),
        ({"diagonal": 1.0}, TypeError, "diagonal has type float"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale has type Tensor"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
        ({"v": K[..., :7]}, ValueError, "out has shape"),
        ({"kernel": "sm90"}, ValueError, "kernel='sm90' cannot serve"),
        ({"q": Q.clone().requires_grad_()}, RuntimeError, "out= does not support"),
    ],
)
def test_bad_input_raises_and_leaves_out_alone(changes, error, message):
    valid = {"q": Q, "k": K, "v": K, "key_mask": MASK}
    out = tc.causal_attention(**valid, out=torch.empty_like(Q)).fill_(7)
    with pytest.raises(error, match=message):
        tc.causal_attention(**valid | changes, out=out)
    assert (out == 7).all()


def test_bad_input_of_softmax_and_probs():
    with pytest.raises(ValueError, match=r"scores has shape \(5,\)"):
        tc.causal_softmax(torch.ones(5))
    with pytest.raises(TypeError, match=r"scores has dtype torch\.int64"):
        tc.causal_softmax(Q.long())
    with pytest.raises(ValueError, match=r"key_mask has shape \(2, 5\); expected \(5,\)"):
        tc.causal_softmax(torch.ones(2, 5, 5), key_mask=MASK)
    with pytest.raises(ValueError, match="key_mask has shape"):
        tc.causal_probs(Q, K, key_mask=MASK[:, :3])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_explain(arch):
    q = torch.empty(16, 8, 256, 64, dtype=torch.bfloat16, device="meta")
    assert tc.explain(tc.causal_softmax, q, arch=arch).kernel == "softmax"
    for plan in (
        tc.explain(tc.causal_probs, q, q, arch=arch),
        tc.explain(tc.causal_attention, q, q, q, arch=arch),
    ):
        assert plan.kernel == arch.replace("_", "") and "__global__" in plan.source
        assert {plan.kernel, "tiled", "reference", "torch"} <= set(plan.candidates)
    with pytest.raises(ValueError, match="kernel='softmax' cannot serve"):
        tc.explain(tc.causal_probs, q, q, arch=arch, kernel="softmax")


@pytest.mark.parametrize("tf32", [False, True])
def test_every_candidate_verifies(device, matmul, tf32):
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    q, k, v = torch.randn(3, 2, 200, 64, device=device)
    for op, *inputs in ((tc.causal_softmax, q), (tc.causal_probs, q, k), (tc.causal_attention, q, k, v)):
        for kernel in tc.explain(op, *inputs).candidates:
            report = tc.verify(op, *inputs, kernel=kernel)
            assert report.passed and report.kernel == kernel, (op.__name__, report)


def cut_to_tf32(x):
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


FAULTS = {
    "tf32": lambda call: call._replace(tensors=(cut_to_tf32(call.tensors[0]), *call.tensors[1:])),
    "one key too many": lambda call: call._replace(flags=call.flags._replace(diagonal=1)),
    "no key mask": lambda call: call._replace(
        tensors=tuple(None if x is None or x.dtype == torch.bool else x for x in call.tensors)
    ),
    "nan": lambda call: call._replace(tensors=(call.tensors[0] * NAN, *call.tensors[1:])),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verification_catches_a_wrong_kernel(fault, monkeypatch):
    right = AttentionOperation.compute

    def wrong(self, call, result, *others):
        right(self, call if result.dtype == torch.float64 else FAULTS[fault](call), result, *others)

    q, k, v = torch.randn(3, 256, 64)
    calls = (tc.causal_softmax, q @ k.mT / 8), (tc.causal_probs, q, k), (tc.causal_attention, q, k, v)
    key_mask = torch.arange(256) != 200
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    for op, *inputs in calls:
        assert all(x.isfinite().all() for x in with_gradients(op, inputs, key_mask=key_mask))
    monkeypatch.setattr(AttentionOperation, "compute", wrong)
    for op, *inputs in calls:
        assert not tc.verify(op, *inputs, key_mask=key_mask).passed, op.__name__
        with pytest.raises(RuntimeError, match=f"TRIMAT_VERIFY: {op.__name__}"):
            op(*inputs, key_mask=key_mask)


def test_verification_demands_exact_zeros(monkeypatch):
    right = AttentionOperation.compute

    def wrong(self, call, result):
        right(self, call, result)
        result[0, -1] = 1e-40 if result.dtype == torch.float32 else 0

    monkeypatch.setattr(AttentionOperation, "compute", wrong)
    assert tc.verify(tc.causal_softmax, torch.randn(4, 4)).mismatches == 1
