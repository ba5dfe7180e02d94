"""Decoding: a key cache that grows is seldom planned, and every length gives what its own plan would."""

import pytest
import torch

import trimat_cutlass as tc
from tests.support.attention_harness import use_card
from tests.support.attention_ops import causal_attention
from tests.support.product_ops import NAN
from trimat_cutlass._attention.problem import LONG_KV_CACHE, TINY_KV_CACHE
from trimat_cutlass._torch import call_cache

CAPACITY = 300
LENGTHS = [5, 6, 7, 8, 127, 128, 129, 299, 64, 4, 257]
TOLERANCES = {torch.bfloat16: 2**-6, torch.float32: 2**-19, torch.float64: 2**-46}


def steps(dtype, device, queries, concatenates, masked):
    """Calls on the first keys of a buffer, whose later ones are NaN, or on copies of them."""
    q = torch.randn(2, 4, queries, 64, device=device).to(dtype)
    both, key_mask = (
        torch.randn(2, 2, 2, CAPACITY, 64, device=device).to(dtype),
        torch.rand(2, CAPACITY) < 0.8,
    )
    key_mask = key_mask.to(device)
    for length in LENGTHS:
        buffer = both.clone()
        buffer[..., length:, :] = NAN
        parts = *buffer[..., :length, :], key_mask[:, :length]
        k, v, mask = (x.contiguous() for x in parts) if concatenates else parts
        options = {"key_mask": mask, "diagonal": length - queries - 1} if masked else {}
        yield (q, k, v), options


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("queries", "concatenates", "masked"),
    [(1, True, False), (1, False, True), (3, True, True), (2, False, False)],
)
@pytest.mark.parametrize("place", ["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_length_is_right_and_only_two_of_each_class_are_planned(
    request, monkeypatch, place, dtype, queries, concatenates, masked
):
    if place == "host_card":
        request.getfixturevalue(place)
    calls = list(steps(dtype, "cuda" if place == "cuda" else "cpu", queries, concatenates, masked))
    plans, make_runner = [], call_cache.make_runner
    monkeypatch.setattr(call_cache, "make_runner", lambda *args: plans.append(args) or make_runner(*args))
    call_cache.clear()
    results = [tc.causal_attention(*inputs, **options) for inputs, options in calls + calls[::-1]]
    assert len(plans) == 6  # tiny, short and other caches
    for result, (inputs, options) in zip(results, calls + calls[::-1], strict=True):
        expected = causal_attention(*(x.double() for x in inputs), **options)
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=TOLERANCES[dtype] * 2)
        call_cache.clear()
        assert torch.equal(result, tc.causal_attention(*inputs, **options))


def test_many_tiny_caches_grow_from_a_warp_each_onto_tensor_cores(host_threads):
    use_card(host_threads, 90, 1)
    threads, run = [], host_threads.driver.on_launch
    host_threads.driver.on_launch = lambda seen: threads.append(seen.config.blockDimX) or run(seen)
    q, (k, v) = torch.randn(9, 1, 16).bfloat16(), torch.randn(2, 9, 40, 16).bfloat16()
    calls = [(q, k[:, :n], v[:, :n]) for n in (2, 3, TINY_KV_CACHE, TINY_KV_CACHE + 1, 35, 36, 9)]
    call_cache.clear()
    results = [tc.causal_attention(*inputs) for inputs in calls]
    assert threads == [32, 32, 32, 128, 128, 128, 32]
    for result, inputs in zip(results, calls, strict=True):
        expected = causal_attention(*(x.double() for x in inputs))
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=TOLERANCES[torch.bfloat16])
        call_cache.clear()
        assert torch.equal(result, tc.causal_attention(*inputs))


def test_a_cache_that_needs_a_copy_is_planned_for_each_length(host_card):
    q, keys = torch.randn(1, 1, 20).half(), torch.randn(1, 200, 20).half()
    for length in (60, 61, 62, 200):
        k = keys[:, :length]
        expected = causal_attention(q.double(), k.double(), k.double())
        torch.testing.assert_close(tc.causal_attention(q, k, k).double(), expected, rtol=0, atol=2**-10)
    assert len(host_card.planned) == 4


def test_a_call_that_differs_in_more_than_the_length_is_checked(host_card):
    q, k, mask = torch.ones(1, 1, 64), torch.ones(1, 9, 64), torch.ones(9, dtype=torch.bool)
    for length in (5, 6, 7):
        tc.causal_attention(q, k[:, :length], k[:, :length], key_mask=mask[:length])
    with pytest.raises(ValueError, match="v has shape"):
        tc.causal_attention(q, k[:, :8], k, key_mask=mask[:8])
    with pytest.raises(ValueError, match="key_mask has shape"):
        tc.causal_attention(q, k, k, key_mask=mask[:8])
    with pytest.raises(TypeError, match="diagonal has type str"):
        tc.causal_attention(q, k, k, key_mask=mask, diagonal="1")


def _decoding_step(length, *, q=None, k=None, v=None, key_mask=None, sinks=None, behind=None, **options):
    """A call on the first keys of a buffer. The named arguments change its tensors."""
    generator = torch.Generator().manual_seed(length)
    queries, (keys, values) = (
        torch.randn(2, 4, 2, 64, generator=generator),
        torch.randn(2, 2, 2, CAPACITY, 64, generator=generator),
    )
    changed = [
        (change or (lambda x: x))(x)
        for change, x in ((q, queries), (k, keys[..., :length, :]), (v, values[..., :length, :]))
    ]
    if key_mask:
        options["key_mask"] = key_mask((torch.rand(2, CAPACITY, generator=generator) < 0.7)[:, :length])
    if sinks:
        options["sinks"] = sinks(torch.arange(8.0))
    return changed, options | ({} if behind is None else {"diagonal": length - behind})


def _by_token(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


# Pairs of calls that differ in one part of the key of a growing cache.
RIVALS = {
    "window": ({"window": 8}, {"window": 100}),
    "no window": ({"window": 8}, {}),
    "diagonal": ({"behind": 2}, {"behind": 30}),
    "no diagonal": ({"behind": 30}, {}),
    "scale": ({"scale": 0.1}, {"scale": 0.3}),
    "softcap": ({"softcap": 0.5}, {}),
    "queries": ({"q": lambda x: x[:, :, :1]}, {}),
    "strides of q": ({"q": _by_token}, {}),
    "batch of k": ({"k": lambda x: x[:1]}, {}),
    "batch of v": ({"v": lambda x: x[:1]}, {}),
    "strides of k": ({"k": torch.Tensor.contiguous}, {}),
    "strides of v": ({"v": torch.Tensor.contiguous}, {}),
    "size of v": ({"v": lambda x: x[..., :32]}, {}),
    "key mask": ({"key_mask": lambda x: x}, {}),
    "batch of the key mask": ({"key_mask": torch.Tensor.contiguous}, {"key_mask": lambda x: x[:1]}),
    "strides of the key mask": ({"key_mask": lambda x: x}, {"key_mask": torch.Tensor.contiguous}),
    "sinks": ({"sinks": lambda x: x[:4]}, {}),
    "strides of the sinks": ({"sinks": lambda x: x[:4]}, {"sinks": lambda x: x[::2]}),
    "batch of the sinks": ({"sinks": lambda x: x.view(2, 4)}, {"sinks": lambda x: x.view(2, 4)[:1]}),
    "dtype": (dict.fromkeys("qkv", torch.Tensor.double), dict.fromkeys("qkv", torch.Tensor.contiguous)),
    "log-sum-exp": ({"return_lse": True}, {}),
}


@pytest.mark.parametrize("difference", RIVALS)
def test_calls_that_take_turns_on_a_growing_cache_keep_their_own_plans(host_card, difference):
    for length in range(120, 125):
        for changes in RIVALS[difference]:
            inputs, options = _decoding_step(length, **changes)
            found = tc.causal_attention(*inputs, **options)
            expected = causal_attention(*(x.double() for x in inputs), **options)
            torch.testing.assert_close(found, expected, rtol=0, atol=2**-18, check_dtype=False)


def test_a_cache_that_grows_long_gets_the_program_for_long_sums(host_card):
    labels = []
    host_card.driver.on_launch = lambda seen: labels.append(seen.program.label)
    q, keys = torch.zeros(1, 64, dtype=torch.float16), torch.zeros(LONG_KV_CACHE + 3, 64, dtype=torch.float16)
    for length in range(LONG_KV_CACHE - 2, LONG_KV_CACHE + 4):
        tc.causal_attention(q, keys[:length], keys[:length])
    assert ["IsLong=True" in x for x in labels if "IsLong" in x] == [False] * 3 + [True] * 3


def test_wide_values_are_patched_in_both_of_their_launches(host_card):
    use_card(host_card, 90, 4)
    q, keys = torch.randn(1, 1, 320).bfloat16(), torch.randn(1, 300, 320).bfloat16()
    for length in (130, 131, 300, 193):
        k = keys[:, :length]
        expected = causal_attention(q.double(), k.double(), k.double())
        torch.testing.assert_close(tc.causal_attention(q, k, k).double(), expected, rtol=0, atol=2**-7)
    assert [len(plan.launches) for plan in host_card.planned] == [4] * 3
