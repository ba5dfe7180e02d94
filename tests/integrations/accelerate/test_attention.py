"""Causal float32 attention under the switch. On the CPU, PyTorch has only the math backend."""

import contextlib
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import trimat_cutlass as tc
from tests.support.switch import switch_on, take_small_calls
from trimat_cutlass._torch import call_cache
from trimat_cutlass.integrations.accelerate import _attention, _plans, _speed

NAME = "scaled_dot_product_attention"
# Queries, keys, the sizes of a head and of a value, and the scale.
SHAPES = [(70, 70, 16, 16, None), (40, 150, 32, 8, 0.3), (150, 33, 96, 64, None)]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _backends_of_float32_on_a_gpu():
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def operands(device, queries=24, keys=24, head=8, value=8, key_heads=4):
    sizes = (queries, 4, head), (keys, key_heads, head), (keys, key_heads, value)
    return [torch.randn(2, *x, device=device).transpose(1, 2).requires_grad_() for x in sizes]


def scores(q, k, scale):
    seen = torch.arange(k.shape[2], device=q.device) <= torch.arange(q.shape[2], device=q.device)[:, None]
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return (q.double() @ k.mT * (scale or q.shape[3] ** -0.5)).where(seen, -math.inf)


def exact(q, k, v, scale):
    return scores(q, k, scale).softmax(-1) @ v.double().repeat_interleave(q.shape[1] // k.shape[1], 1)


def causal(q, k, v, **options):
    return sdpa(q, k, v, **{"is_causal": True, "enable_gqa": q.shape[-3] != k.shape[-3]} | options)


def with_gradients(out, inputs, **options):
    weights = torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, weights, **options)


def assert_close(got, want, **options):
    for x, y in zip(got, want, strict=True):
        torch.testing.assert_close(x, y.to(x.dtype), rtol=1e-5, atol=1e-5, **options)


@pytest.mark.parametrize("by_pieces", [False, True])
def test_the_kernels_have_the_format_of_pytorchs(by_pieces, host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    monkeypatch.setattr(call_cache, "fp32_precision", lambda *_: "tf32")
    monkeypatch.setattr(_plans, "STEP_BYTES", 200_000 if by_pieces else 2**30)
    inputs, scale = operands("cpu", 40, 50, 64, 64), 0.3
    want = with_gradients(exact(*inputs, scale), inputs)
    grad, plain = torch.arange(want[0].numel()).sin().view(want[0].shape), [x.detach() for x in inputs]

    out, lse, *seeds = _attention.forward(*plain, None, True, 0.0, True, scale)
    grads = _attention.backward(grad, *plain, None, out, lse, *seeds, 0.0, [True] * 4, True, scale)
    assert_close((out, *grads[:3], lse[..., :40]), (*want, scores(*plain[:2], scale).logsumexp(-1)))
    assert all((plan.workspace_bytes <= 200_000) == by_pieces for plan in host_card.planned)
    assert not any(getattr(problem, "forward", problem).tf32 for problem in host_card.launched)
    assert lse.shape == (2, 4, 64) and (lse[..., 40:] == math.inf).all()
    assert all(x.transpose(1, 2).is_contiguous() for x in (out, *grads[:3]))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("key_heads", [4, 2])
def test_values_gradients_and_strides(key_heads, shape, switched):
    inputs, scale = operands(switched, *shape[:4], key_heads), shape[4]
    plain = with_gradients(causal(*inputs, scale=scale), inputs)
    with tc.accelerate(matmul=False) as handle:
        ours = with_gradients(causal(*inputs, scale=scale), inputs)
        with torch.inference_mode():
            inferred = causal(*inputs, scale=scale)
    want = with_gradients(exact(*inputs, scale), inputs)
    assert_close((*ours, inferred), (*want, want[0]))
    assert [x.stride() for x in (*ours, inferred)] == [x.stride() for x in (*plain, plain[0])]
    assert handle.report().taken.get(NAME) == (2 if key_heads == 2 or switched.type == "cuda" else None)


def only(backend):
    def run(*inputs):
        with sdpa_kernel(backend):
            return causal(*inputs)

    return run


def under_autocast(*inputs):
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        return causal(*inputs)


LEFT_TO_PYTORCH = {
    "not causal": lambda *x: causal(*x, is_causal=False),
    "a mask": lambda q, *x: causal(q, *x, is_causal=False, attn_mask=q.new_ones(24, 24).triu()),
    "a mask and causal": lambda q, *x: causal(q, *x, attn_mask=q.new_ones(24, 24).triu()),
    "dropout": lambda *x: causal(*x, dropout_p=0.5),
    "a negative scale": lambda *x: causal(*x, scale=-1.0),
    "no scale": lambda *x: causal(*x, scale=0.0),
    "float64": lambda *x: causal(*(y.double() for y in x)),
    "mixed dtypes": lambda q, k, v: causal(q, k, v.double()),
    "autocast": under_autocast,
    "the math backend": only(SDPBackend.MATH),
    "no queries": lambda q, k, v: causal(q[:, :, :0], k, v),
    "no keys": lambda q, k, v: causal(q, k[:, :, :0], v[:, :, :0]),
    "no batch": lambda *x: causal(*(y[0] for y in x)),
    "heads that do not divide": lambda q, k, v: causal(q[:, :3], k, v),
    "nested": lambda *x: causal(*(torch.nested.as_nested_tensor(list(y)) for y in x), is_causal=False),
    "forward mode": lambda *x: torch.func.jvp(only(SDPBackend.MATH), x, x)[1],
}


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("case", LEFT_TO_PYTORCH)
def test_other_calls_are_left_to_pytorch(case, key_heads, switched):
    inputs = operands(switched, key_heads=key_heads)

    def outcome():
        torch.manual_seed(1)
        try:
            out = LEFT_TO_PYTORCH[case](*inputs)
        except RuntimeError as error:
            return str(error)
        return [x.tolist() for x in out.unbind()]

    want = outcome()
    with tc.accelerate(matmul=False) as handle:
        assert str(outcome()) == str(want)
    assert not handle.report().taken


def twice(*inputs):
    grads = with_gradients(causal(*inputs), inputs, create_graph=True)[1:]
    return sum(x.square().mean() for x in grads)


def changed_afterwards(*inputs):
    copies = [x.clone() for x in inputs]
    out = causal(*copies)
    return [x.mul_(2) for x in (*copies, out)][-1]


def dual(q, k, v):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(causal(forward_ad.make_dual(q, q), k, v)).tangent
    return tangent.detach() * causal(q, k, v)


WAYS = {
    "twice": twice,
    "changed afterwards": changed_afterwards,
    "forward mode": dual,
    "checkpoint": lambda *x: checkpoint(causal, *x, use_reentrant=False),
    "vmap": lambda q, k, v: torch.vmap(causal, (0, None, None))(torch.stack((q, 2 * q)), k, v),
    "compiled": lambda *x: torch.compile(causal, backend="aot_eager", dynamic=False)(*x),
}


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("way", WAYS)
def test_what_works_without_the_switch_works_with_it_in_either_pass(way, key_heads, switched):
    inputs = operands(switched, key_heads=key_heads)

    def outcome(*is_on):
        first, second = (tc.accelerate if x else contextlib.nullcontext for x in is_on)
        try:
            with first():
                out = WAYS[way](*inputs)
            with second():
                return with_gradients(out, inputs)
        except RuntimeError as error:
            return type(error)

    want = outcome(False, False)
    assert key_heads == 4 or switched.type == "cuda" or isinstance(want, tuple)
    for is_on in ((True, True), (True, False), (False, True)):
        got = outcome(*is_on)
        if isinstance(want, tuple):
            assert_close(got, want)
        else:
            assert got is want


@pytest.mark.gpu
def test_a_long_batch_takes_little_more_memory_and_fits_a_cuda_graph():
    inputs = [torch.randn(7, 15, 2048, 64, device="cuda", requires_grad=True) for _ in range(3)]
    grad, peaks, results = torch.randn_like(inputs[0]), [], []
    for switch in (contextlib.nullcontext, tc.accelerate):
        torch.cuda.reset_peak_memory_stats()
        before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
        with switch() as handle, torch.cuda.graph(graph):
            leaves = [x.detach().requires_grad_() for x in inputs]
            results.append((out := causal(*leaves), *torch.autograd.grad(out, leaves, grad)))
        graph.replay()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert handle.report().taken == {NAME: 1, f"{NAME} gradient": 1}
    assert peaks[1] <= peaks[0] + 256e6
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "length", "size", "gains"),
    [
        (4, 12, 12, 1024, 64, True),
        (4, 8, 8, 1024, 64, False),
        (4, 8, 2, 1024, 64, True),
        (32, 8, 8, 256, 128, False),
    ],
)
def test_the_sizes_that_gain(batch, heads, key_heads, length, size, gains, monkeypatch):
    switch_on(torch.device("meta"), monkeypatch)
    q, v = (torch.empty(batch, x, length, size, device="meta") for x in (heads, key_heads))
    assert (_speed.of_attention(q, v) is None) == gains
