"""`window`, `softcap`, `sinks`, `segment_ids`, `dropout_p` and `return_lse`."""

import functools
import math
import random
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import trimat_cutlass as tc
from tests.support.attention_gradients import gradient_faults
from tests.support.attention_harness import Case, fault_of
from tests.support.attention_ops import assert_close, causal_attention, causal_probs, plain, with_gradients
from tests.support.exhaustive import only_exhaustive, share
from tests.support.product_ops import INF, NAN, assert_same
from trimat_cutlass._attention import form
from trimat_cutlass._attention.problem import Kind
from trimat_cutlass._torch import call_cache

BF16, HALF, FLOAT, DOUBLE = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("q", "k", "v", "options", "expected"),
    [
        ([0] * 4, [0] * 4, [1, 2, 4, 8], {"window": 2}, [1, 1.5, 3, 6]),
        ([1, 1], [0, 100], [2, 10], {"softcap": 1, "scale": 1}, [2, 7.8485]),
        ([0] * 4, [0] * 4, [2, 4, 8, 6], {"segment_ids": [0, 0, 1, 0]}, [2, 3, 8, 6]),
        ([0, 0], [0, 0], [4, 8], {"sinks": [math.log(3)]}, [1, 2.4]),
        ([1, 1], [1, 2], [4, 8], {"sinks": [math.log(3)], "scale": 0}, [1, 2.4]),
        ([0, 0], [0, 0], [4, 8], {"sinks": [-INF]}, [4, 6]),
        ([0, 0], [0, 0], [4, 8], {"dropout_p": 1}, [0, 0]),
    ],
)
def test_values_worked_out_by_hand(target, q, k, v, options, expected):
    q, k, v, expected = (torch.tensor(x, dtype=FLOAT, device=target)[:, None] for x in (q, k, v, expected))
    options = {
        name: torch.tensor(x, device=target) if isinstance(x, list) else x for name, x in options.items()
    }
    torch.testing.assert_close(tc.causal_attention(q, k, v, **options), expected, rtol=0, atol=1e-4)


def random_call(rng, dtype, device, head):
    """The inputs, which end with any sinks, and the other options."""
    batch, key_heads, keys = rng.choice([(), (2,), (2, 2)]), rng.randint(1, 2), rng.choice([1, 5, 23])
    heads, queries = key_heads * rng.randint(1, 2), rng.choice([keys, keys, 1, 7])
    shapes = [(*batch, heads, queries, head), *[(*rng.choice([batch, ()]), key_heads, keys, head)] * 2]
    if rng.random() < 0.15:
        batch, heads, shapes = (), 1, [shape[-2:] for shape in shapes]
    options = {
        "diagonal": rng.choice([None, None, 0, -2, 3, keys + 4]),
        "window": rng.choice([None, 1, 3, 10, 2**40]),
        "softcap": rng.choice([None, 0.7, 30]),
        "scale": rng.choice([None, None, -0.2]),
        "key_mask": rng.choice([None, torch.rand(*batch, keys, device=device) < 0.8]),
    }
    if queries == keys and rng.random() < 0.6:
        ids = (torch.rand(*rng.choice([batch, ()]), 2 * keys, device=device) < 0.15).cumsum(-1) % 2
        options["segment_ids"] = ids.to(rng.choice([torch.uint8, torch.int32, torch.int64]))[..., ::2]
    shapes += [(heads,)] * rng.randint(0, 1)
    return [torch.randn(shape).to(device, dtype) for shape in shapes], options


def taking_sinks(function, operands, **options):
    """The function with any sinks as one more input, and with a finite log-sum-exp as one more column."""

    def call(*inputs):
        result = function(*inputs[:operands], sinks=inputs[3] if inputs[3:] else None, **options)
        if not options.get("return_lse"):
            return result + 0 * inputs[2].sum()
        return torch.cat([result[0], result[1].nan_to_num(neginf=-7)[..., None]], -1)

    return call


def test_random_calls_and_their_gradients_against_the_definition(target, monkeypatch):
    monkeypatch.setattr(form, "BLOCK_ROWS", 8)
    rng = random.Random(0)
    for _ in range(share(60) if target.type == "cpu" else 12):
        inputs, options = random_call(rng, DOUBLE, target, 4)
        op, operands, more = rng.choice(
            [
                (tc.causal_probs, 2, {}),
                (tc.causal_attention, 3, {}),
                (tc.causal_attention, 3, {"return_lse": True}),
            ]
        )
        ours, exact = (
            with_gradients(taking_sinks(f, operands, **options, **more), inputs) for f in (op, plain(op))
        )
        assert_close(ours, exact, (op.__name__, [x.shape for x in inputs], options, more))


@pytest.mark.parametrize("dtype", [BF16, FLOAT], ids=str)
def test_both_passes_of_random_calls_are_within_their_bounds(target, monkeypatch, dtype):
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    rng = random.Random(1)
    for _ in range(25 if target.type == "cpu" else 3):
        inputs, options = random_call(rng, dtype, target, 64)
        options |= {"dropout_p": rng.choice([0, 0.3]), "return_lse": rng.choice([False, True])}
        assert all(
            x.isfinite().all()
            for x in with_gradients(taking_sinks(tc.causal_attention, 3, **options), inputs)
        )


def every_option(device, dtype=DOUBLE, length=12, head=4):
    shapes = (2, 4, length, head), (2, 2, length, head), (2, 2, length, head), (4,)
    ids = torch.arange(2 * length, device=device).view(2, length) // 7
    return [torch.randn(shape).to(device, dtype) for shape in shapes], {
        "window": 4,
        "softcap": 2.0,
        "segment_ids": ids,
    }


def test_float32_sinks_beside_16_bit_operands(target):
    (*inputs, sinks), options = every_option(target, BF16, head=64)
    call = taking_sinks(tc.causal_attention, 3, **options, return_lse=True)
    found = with_gradients(call, [*inputs, sinks.float()])
    exact = with_gradients(
        taking_sinks(causal_attention, 3, **options, return_lse=True), [x.double() for x in (*inputs, sinks)]
    )
    assert found[-1].dtype == FLOAT
    for ours, wanted in zip(found, exact, strict=True):
        assert (ours - wanted).norm() <= 2**-6 * wanted.norm()


@pytest.mark.parametrize("dtype", [BF16, DOUBLE], ids=str)
@pytest.mark.parametrize("hidden_by", ["window", "documents"])
def test_a_key_that_no_query_sees_changes_nothing(target, dtype, hidden_by):
    q, k, v = torch.randn(3, 2, 12, 64).to(target, dtype)
    options, unseen = {"window": 2, "diagonal": 4}, [0, 1, 2]
    if hidden_by == "documents":
        options, unseen = {"segment_ids": torch.arange(12, device=target) // 6, "diagonal": -1}, [5, 11]
    spoilt = [x.index_fill(1, torch.tensor(unseen, device=target), NAN) for x in (k, v)]
    for found, clean in zip(
        *(with_gradients(tc.causal_attention, [q, *x], **options) for x in (spoilt, (k, v))), strict=True
    ):
        assert_same(found, clean)


def test_the_log_sum_exp_of_a_row_that_sees_nothing_and_beside_out(target):
    q, k, v = torch.randn(3, 3, 64, device=target).bfloat16()
    out = torch.empty(3, 64, device=target)
    result, log_sums = tc.causal_attention(q, k, v, diagonal=-1, return_lse=True, out=out)
    assert result is out and torch.equal(out, tc.causal_attention(q, k, v, diagonal=-1, out_dtype=FLOAT))
    expected = causal_attention(q.float(), k.float(), v.float(), diagonal=-1, return_lse=True)[1]
    assert log_sums[0] == -INF
    torch.testing.assert_close(log_sums, expected)


def dropped_probabilities(q, k, **options):
    return tc.causal_attention(q, k, torch.eye(k.shape[-2]).to(k).expand(*k.shape[:-1], -1), **options)


def test_dropout_keeps_each_probability_by_itself(target):
    q = torch.zeros(64, 128, 8, dtype=DOUBLE, device=target)
    weights = dropped_probabilities(q, q, diagonal=128, dropout_p=0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 128 / 0.75])
    centred = ((weights != 0).double() - 0.75) / math.sqrt(0.25 * 0.75)
    neighbours = [centred * centred.roll(step, axis) for axis in range(3) for step in (1, 2, 8, 32)]
    assert all(abs(x.mean()) < 5 / math.sqrt(x.numel()) for x in (centred, *neighbours))
    assert all(abs(centred.mean(axis).var() * centred.shape[axis] - 1) < 0.1 for axis in range(3))


def test_dropout_follows_the_generator_in_both_passes_and_under_checkpointing(target):
    inputs = list(torch.randn(3, 2, 9, 4, dtype=DOUBLE, device=target))
    dropping = functools.partial(tc.causal_attention, dropout_p=0.4)
    torch.manual_seed(3)
    factors, other = (
        (dropped_probabilities(*inputs[:2], dropout_p=0.4) != 0).double() / 0.6 for _ in range(2)
    )
    assert not torch.equal(factors, other)
    expected = with_gradients(lambda q, k, v: causal_probs(q, k) * factors @ v, inputs)
    compiled = torch.compile(dropping, fullgraph=True, backend="aot_eager")
    for function in (dropping, functools.partial(checkpoint, dropping, use_reentrant=False), compiled):
        torch.manual_seed(3)
        assert_close(with_gradients(function, inputs), expected)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_others():
    q, graph = torch.randn(9, 4, dtype=DOUBLE, device="cuda"), torch.cuda.CUDAGraph()
    tc.causal_attention(q, q, q, dropout_p=0.4)
    with torch.cuda.graph(graph):
        result = tc.causal_attention(q, q, q, dropout_p=0.4)
    first, second = (graph.replay() or result.clone() for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("op", "operands", "more"),
    [only_exhaustive(tc.causal_probs, 2, {}), (tc.causal_attention, 3, {"return_lse": True})],
)
def test_compile_and_vmap(op, operands, more):
    torch.compiler.reset()
    inputs, options = every_option("cpu")
    ours, exact = (taking_sinks(f, operands, **options, **more) for f in (op, plain(op)))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(with_gradients(compiled, inputs), with_gradients(exact, inputs))
    for mapped, x in enumerate(inputs):
        stacked, dims = (
            [*inputs[:mapped], torch.stack([x, -x]), *inputs[mapped + 1 :]],
            tuple(0 if i == mapped else None for i in range(4)),
        )
        found, wanted = (
            torch.vmap(torch.func.grad(lambda *y, f=f: f(*y).square().sum(), (0, 1, 3)), dims)(*stacked)
            for f in (ours, exact)
        )
        assert_close(found, wanted, mapped)


def test_the_second_derivative_of_probabilities():
    (q, k, _, sinks), options = every_option("cpu")
    inputs = [x.requires_grad_() for x in (q, k, sinks)]
    assert torch.autograd.gradgradcheck(
        lambda q, k, x: tc.causal_probs(q, k, sinks=x, **options), inputs, fast_mode=True
    )


def test_a_cache_that_grows_past_its_window_is_planned_twice(target):
    (q, k, v, sinks), _ = every_option(target, BF16, 300, 64)
    call_cache.clear()
    for length in (5, 6, 70, 71, 300, 4):
        inputs, options = (
            (q[..., :1, :], k[..., :length, :], v[..., :length, :]),
            {"window": 70, "sinks": sinks},
        )
        expected = causal_attention(*(x.double() for x in inputs), **options)
        torch.testing.assert_close(
            tc.causal_attention(*inputs, **options).double(), expected, rtol=0, atol=2**-5
        )


Q, IDS = torch.ones(2, 4, 5, 8), torch.zeros(2, 5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 2.0}, TypeError, "window has type float"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
        ({"softcap": INF}, ValueError, "softcap is inf"),
        ({"softcap": NAN}, ValueError, "softcap is nan"),
        ({"softcap": "1"}, TypeError, "softcap has type str"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
        ({"dropout_p": None}, TypeError, "dropout_p has type NoneType"),
        ({"return_lse": 1}, TypeError, "return_lse has type int"),
        ({"return_lse": True, "v": Q[..., :7]}, ValueError, "out has shape"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks has shape \(2,\)"),
        ({"sinks": torch.ones(4).half()}, TypeError, "sinks has dtype torch.float16"),
        ({"sinks": torch.ones(4, requires_grad=True)}, RuntimeError, "out= does not support"),
        ({"segment_ids": IDS.float()}, TypeError, "segment_ids has dtype torch.float32"),
        ({"segment_ids": IDS[:, None]}, ValueError, "segment_ids has shape .* before the heads"),
        ({"segment_ids": IDS, "q": Q[..., :3, :]}, ValueError, "3 queries and 5 keys"),
    ],
)
def test_bad_options_raise_after_good_ones_and_leave_out_alone(options, error, message):
    valid = {"q": Q, "k": Q, "v": Q, "window": 2, "softcap": 1.0, "dropout_p": 0.1}
    out = tc.causal_attention(**valid, out=torch.empty_like(Q)).fill_(7)
    with pytest.raises(error, match=message):
        tc.causal_attention(**valid | options, out=out)
    assert (out == 7).all()


def cases_of(kind, dtype, head, options):
    """Each has a window or documents, so they all share their programs."""
    base = Case(kind, dtype, 700, 700, head, head, grouped=True, **options)
    yield replace(base, window=200)
    yield replace(base, document=150)
    yield replace(base, queries=1, keys=3000, window=1000, batch=(2, 4))
    yield replace(base, queries=40, keys=700, window=1, mask="left")
    yield replace(base, queries=300, keys=300, window=64, document=90, batch=(230, 1))
    choose = random.Random(f"{kind} {dtype} {head}").choice
    for _ in range(10):
        length, document = choose((2, 63, 129, 257, 520)), choose((None, 2, 40, 1000))
        queries = length if document else choose((1, 17, 128, 300))
        yield replace(
            base,
            queries=queries,
            keys=length,
            document=document,
            window=choose((None, 33, 128)) if document else choose((1, 31, 128)) % length // 2 + 1,
            diagonal=choose([None, None, 0, 70, -(queries // 3)]),
            scale=choose([None, None, -0.1, 0.0]),
            mask=choose([None, None, "random", "left"]),
        )


ALL = {"softcap": 1.5, "sinks": True, "dropout_p": 0.2}


# One test for each set of programs, so that parallel workers never compile the same one.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "dtype", "head", "options"),
    [
        ("sm90", BF16, 128, {}),
        pytest.param("sm90", BF16, 64, {}, marks=pytest.mark.exhaustive),
        ("sm90", BF16, 128, ALL),
        ("sm90", FLOAT, 64, ALL),
        ("sm80", HALF, 64, ALL),
        ("decode", BF16, 128, ALL),
        ("decode", DOUBLE, 20, ALL),
        ("tiled", DOUBLE, 20, ALL),
        ("reference", DOUBLE, 20, ALL),
    ],
    ids=str,
)
def test_a_kernel_matches_float64(kernel, dtype, head, options):
    if kernel == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    cases = list(cases_of(Kind.ATTENTION, dtype, head, options))
    if kernel != "decode":
        cases += cases_of(Kind.PROBS, dtype, head, options | {"dropout_p": 0.0})
    faults = [fault for case in cases if (fault := fault_of(kernel, case, "cuda"))]
    if kernel in ("sm90", "sm80"):
        trained = (case for case in cases if case.kind is Kind.ATTENTION)
        faults += [fault for case in trained for fault in gradient_faults(kernel, case, "cuda", kernel)]
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:12])
