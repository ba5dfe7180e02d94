"""Results and gradients of causal_softmax, causal_probs and causal_attention."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trimat_cutlass as tc
from tests.support.attention_ops import assert_close, every_case, every_op, make, plain, with_gradients
from tests.support.product_ops import INF, NAN, assert_same
from trimat_cutlass._attention import form
from trimat_cutlass._torch import call_cache

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OPS = [tc.causal_softmax, tc.causal_probs, tc.causal_attention]


def assert_verified(op, *inputs, **options):
    report = tc.verify(op, *inputs, **options)
    assert report.passed, (op.__name__, [(x.shape, x.stride(), x.dtype) for x in inputs], options, report)


@every_case
def test_results_and_gradients(target, op, shapes, options):
    inputs, options = make(shapes, options, device=target)
    for _ in ("planned", "warm"):
        assert_close(with_gradients(op, inputs, **options), with_gradients(plain(op), inputs, **options))


@pytest.mark.parametrize(("diagonal", "expected"), [(None, [6, 62 / 3]), (0, [2, 6])])
def test_causal_alignment(target, diagonal, expected):
    q, k = torch.zeros(2, 4, device=target), torch.zeros(3, 4, device=target)
    result = tc.causal_attention(q, k, q.new_tensor([[2], [10], [50]]), diagonal=diagonal)
    torch.testing.assert_close(result, q.new_tensor(expected)[:, None])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_more_queries_than_keys(target, dtype):
    q, k, v = make([(5, 64), (3, 64), (3, 64)], {}, dtype, target)[0]
    for op, inputs in zip(OPS, [(q @ k.mT,), (q, k), (q, k, v)], strict=True):
        result, *gradients = with_gradients(op, inputs)
        assert not result[:2].any() and result[2:].any(-1).all() and not gradients[0][:2].any()
        assert all(x.isfinite().all() for x in (result, *gradients))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_in_a_key_leaves_the_rows_that_do_not_see_it(target, dtype):
    q, k, v = torch.randn(3, 2, 64).to(target, dtype)
    spoiled = k.clone()
    spoiled[1] = NAN
    for op, rest in ((tc.causal_probs, ()), (tc.causal_attention, (v,))):
        result = op(q, spoiled, *rest)
        assert_same(result[0], op(q, k, *rest)[0])
        assert result[1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("poison", [NAN, INF])
def test_what_no_query_sees_changes_no_result_and_no_gradient(target, dtype, poison):
    q, k, v = (
        torch.randn(2, heads, length, 64).to(target, dtype) for heads, length in ((4, 8), (2, 16), (2, 16))
    )
    positions = torch.arange(16, device=target)
    options = {"diagonal": 2, "key_mask": positions >= torch.tensor([[0], [5]], device=target)}
    unseen = ~(options["key_mask"] & (positions < 10))[:, None, :, None]
    scores = torch.randn(2, 4, 8, 16).to(q)
    hidden = plain(tc.causal_softmax)(scores.double(), **options) == 0
    clean = [(scores,), (q, k), (q, k, v)]
    q = q.masked_fill(hidden.all(-1, keepdim=True), poison)
    k, v = k.masked_fill(unseen, poison), v.masked_fill(unseen, poison)
    spoiled = [(scores.masked_fill(hidden, poison),), (q, k), (q, k, v)]
    for op, good, bad in zip(OPS, clean, spoiled, strict=True):
        pairs = zip(with_gradients(op, bad, **options), with_gradients(op, good, **options), strict=True)
        for index, (actual, expected) in enumerate(pairs):
            assert_same(actual, expected, (op.__name__, index))
        assert_verified(op, *bad, **options)


def test_rows_with_only_scores_of_minus_infinity(target):
    q, k, v = torch.rand(3, 4, 2, dtype=torch.float64, device=target) + 1
    q[2, 0] = k[0, 1] = -INF
    scores = torch.rand(4, 4).to(q)
    scores[2] = scores[:, 0] = -INF
    for op, inputs in zip(OPS, [(scores,), (q, k), (q, k, v)], strict=True):
        result, *gradients = with_gradients(op, inputs)
        assert not result[::2].any() and result[1::2].any(-1).all() and not gradients[0][::2].any()
        assert all(x.isfinite().all() for x in (result, *gradients))


def test_the_gradient_of_the_entropy_is_finite(target):
    (q, k), _ = make([(4, 2), (4, 2)], {}, device=target)
    probs, exact = tc.causal_probs(q, k), plain(tc.causal_probs)(q, k)
    actual = torch.autograd.grad(torch.special.entr(probs).sum(), (q, k))
    assert_close(actual, torch.autograd.grad(torch.special.entr(exact[exact > 0]).sum(), (q, k)))


def test_scores_beyond_float16(target):
    q = torch.full((4, 64), 32.0, dtype=torch.float16, device=target)
    assert_same(tc.causal_probs(q, q, scale=4), torch.ones(4, 4).tril() / torch.arange(1, 5)[:, None])
    assert_same(tc.causal_attention(q, q, q, scale=4), q)


def test_float32_is_not_tf32_by_accident(target):
    q, v = torch.randn(64, 64, device=target), torch.full((1, 64), 1 + 2**-12, device=target)
    assert_same(tc.causal_attention(q, q[:1], v, diagonal=0), v.expand(64, 64))


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_misaligned_views(target, offset):
    q = torch.randn(6 * 4 * 64 * 64 + offset, device=target)[offset:].view(6, 4, 64, 64)
    for count, op in enumerate(OPS, 1):
        assert_verified(op, *[q] * count)


@pytest.mark.parametrize("zero", ["batch", "queries", "keys", "head", "value"])
def test_empty_sizes(target, zero):
    sizes = {"batch": 2, "queries": 3, "keys": 4, "head": 2, "value": 5} | {zero: 0}
    b, tq, tk, d, dv = sizes.values()
    shapes = [(b, 4, tq, tk), (b, 4, tq, d), (b, 2, tk, d), (b, 2, tk, dv)]
    (scores, q, k, v), options = make(shapes, {"key_mask": (b, tk)}, device=target)
    for op, inputs in zip(OPS, [(scores,), (q, k), (q, k, v)], strict=True):
        assert_close(with_gradients(op, inputs, **options), with_gradients(plain(op), inputs, **options), op)
        assert_verified(op, *inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65536, 8, 4, 64), (1, 65, 8192, 64)], ids=["grid", "offsets"])
def test_the_last_head_beyond_grid_limits_and_32_bit_offsets(shape):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    q, k, v = torch.randn(3, *shape, dtype=torch.bfloat16, device="cuda")
    scores = tc.causal_scores(q, k)
    for op, inputs in zip(OPS, [(scores,), (q, k), (q, k, v)], strict=True):
        last, kernel = [x[-1, -1] for x in inputs], tc.explain(op, *inputs).kernel
        assert_verified(op, last[0][-256:], *last[1:], kernel=kernel)
        assert torch.equal(op(*inputs)[-1, -1], op(*last, kernel=kernel)), op.__name__


def test_out_may_alias_an_input_and_have_any_strides(target):
    inputs = list(torch.randn(3, 2, 6, 6, dtype=torch.float64, device=target))
    for count, op in enumerate(OPS, 1):
        expected = plain(op)(*inputs[:count])
        for aliased in range(count):
            copies = [x.clone() for x in inputs[:count]]
            assert_close(op(*copies, out=copies[aliased].mT), expected, (op.__name__, aliased))
        whole = inputs[0].new_full((2, 6, 12), NAN)
        assert_close(op(*inputs[:count], out=whole[..., ::2]), expected)
        assert whole[..., 1::2].isnan().all()


def random_view(rng, shape, dtype, device):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    pad = rng.choice([0, 0, 1, 8])
    whole = torch.randn([shape[axis] + pad * (axis == order[-1]) for axis in order]).to(device, dtype)
    return whole[..., pad:].permute([order.index(axis) for axis in range(len(shape))])


def random_call(rng, dtype, device):
    def leading(heads):
        return (*(rng.choice([1, size, size]) for size in batch), heads)

    batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 1, 4]))]
    key_heads, queries, keys = rng.randint(1, 2), rng.choice([1, 2, 9, 33]), rng.choice([1, 3, 16, 41])
    heads, head, value = key_heads * rng.randint(1, 3), rng.choice([1, 8, 35, 64]), rng.choice([1, 40, 64])
    op = rng.choice([*OPS, tc.causal_attention])
    q, k, v = (
        (*leading(heads), queries, head),
        (*leading(key_heads), keys, head),
        (*leading(key_heads), keys, value),
    )
    shapes = [[(*q[:-1], keys)], [q, k], [q, k, v]][OPS.index(op)]
    options = {"diagonal": rng.choice([None, None, 0, rng.randint(-queries - 1, keys + 1), 2**40])}
    if op is not tc.causal_softmax:
        options["scale"] = rng.choice([None, None, 0, -0.3, 1])
    if rng.random() < 0.6:
        options["key_mask"] = random_view(rng, leading(keys), dtype, device) > -0.5
    return op, [random_view(rng, shape, dtype, device) for shape in shapes], options


def test_random_calls_and_their_gradients_against_the_definition(target, monkeypatch):
    monkeypatch.setattr(form, "BLOCK_ROWS", 8)
    rng = random.Random(0)
    for _ in range(60):
        op, inputs, options = random_call(rng, torch.float64, target)
        case = op.__name__, [(x.shape, x.stride()) for x in inputs], options
        assert_close(
            with_gradients(op, inputs, **options), with_gradients(plain(op), inputs, **options), case
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_calls_are_within_their_bound(target, dtype):
    rng = random.Random(1)
    for _ in range(25):
        op, inputs, options = random_call(rng, dtype, target)
        assert_verified(op, *inputs, **options)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_as_accurate_as_twice_pytorch(device, op, dtype):
    def sdpa(*qkv):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

    q, k, v = (torch.randn(1, heads, 600, 64).to(device, dtype) for heads in (4, 2, 2))
    inputs = [(q[:, :2] @ k.mT / 8,), (q, k), (q, k, v)][OPS.index(op)]
    exact = with_gradients(plain(op), [x.double() for x in inputs])
    peer = with_gradients(sdpa if op is tc.causal_attention else plain(op), inputs)
    for index, (ours, theirs, wanted) in enumerate(zip(with_gradients(op, inputs), peer, exact, strict=True)):
        assert ours.dtype == dtype
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm(), index


@every_op
def test_a_float32_result_from_16_bit_inputs(target, op, shapes, options):
    inputs, options = make(shapes, options, torch.bfloat16, target)
    actual = with_gradients(op, inputs, **options, out_dtype=torch.float32)
    assert [x.dtype for x in actual] == [torch.float32] + [torch.bfloat16] * len(inputs)
    assert_verified(op, *inputs, **options, out_dtype=torch.float32)
    exact = with_gradients(plain(op), [x.double() for x in inputs], **options)
    for ours, wanted in zip(actual, exact, strict=True):
        assert (ours - wanted).norm() <= torch.finfo(torch.bfloat16).eps * wanted.norm()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_torch_kernel_and_the_backward_pass_hold_one_block_of_rows(monkeypatch):
    length, mode, compute = 4 * form.BLOCK_ROWS, LargestTensor(), call_cache._in_torch

    def watched(*args):
        with mode:
            return compute(*args)

    monkeypatch.setattr(call_cache, "_in_torch", watched)
    with_gradients(tc.causal_attention, torch.randn(3, length, 7))
    call_cache.clear()
    assert mode.elements == length * form.BLOCK_ROWS


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    length = 16384
    inputs = torch.randn(3, length, 64, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert all(x.isfinite().all() for x in with_gradients(tc.causal_attention, inputs))
    assert torch.cuda.max_memory_allocated() - before < length * length // 2


@pytest.mark.gpu
@every_op
def test_a_cuda_graph_follows_its_inputs(op, shapes, options):
    inputs, options = make(shapes, options, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        op(*inputs, **options)
        with torch.cuda.graph(graph):
            result = op(*inputs, **options)
        inputs[0].normal_()
        options["key_mask"].logical_not_()
        graph.replay()
        assert_close(result, plain(op)(*inputs, **options))
