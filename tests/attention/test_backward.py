"""The fused backward pass: its kernels around their tile edges, its plans, and what autograd keeps for it."""

import itertools
import math
import random
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.support.attention_gradients import gradient_faults, run_backward
from tests.support.attention_harness import Case
from tests.support.attention_ops import assert_close, causal_attention, make, with_gradients
from tests.support.exhaustive import only_exhaustive
from trimat_cutlass._attention import backward
from trimat_cutlass._attention.ops import _causal_attention_saving, attention_by_token
from trimat_cutlass._attention.problem import Kind

BF16, HALF, FLOAT = torch.bfloat16, torch.float16, torch.float32
LENGTHS = (1, 2, 17, 31, 33, 63, 64, 65, 127, 128, 129, 200, 257, 385, 520)
PLACEMENTS = ("tight", "padded", "packed", "odd", "strided", "columns")
# (head, value) for each width, which has programs of its own.
HEADS = {
    64: ((64, 64), (5, 3), (32, 40)),
    128: ((128, 128), (80, 96), (33, 72)),
    192: ((192, 128),),
    256: ((256, 256),),
}


def cases_of(dtype, width, tf32):
    base = Case(Kind.ATTENTION, dtype, 1, 1, *HEADS[width][0], grouped=True, tf32=tf32)
    yield from (replace(base, queries=n, keys=n) for n in (1, 64, 129, 640))
    yield replace(base, queries=300, keys=40)
    yield replace(base, queries=40, keys=700, diagonal=0)
    yield replace(base, queries=33, keys=40, batch=(2, 2, 2, 3), inputs="packed", mask="random")
    yield replace(base, queries=900, keys=900, batch=(8, 12))  # several heads in each of several parts
    # Enough tiles, of an odd count, to be taken in pairs.
    yield replace(base, queries=264, keys=264, batch=(230, 2), mask="left")
    if dtype == BF16 and width == 64:
        yield replace(base, queries=200, keys=264, wide=True)
        yield replace(base, queries=3, keys=4, head=8, value=8, batch=(66000, 1))
    choose = random.Random(f"{dtype} {width}").choice
    for head, value in itertools.islice(itertools.cycle(HEADS[width]), 12):
        queries, keys = choose(LENGTHS), choose(LENGTHS)
        yield replace(
            base,
            queries=queries,
            keys=keys,
            head=head,
            value=value,
            batch=(2, choose([1, 3])),
            diagonal=choose([None, None, 0, 3, 70, keys, -(queries // 2), 1 - queries]),
            scale=choose([None, None, None, -0.1, 0.0]),
            mask=choose([None, None, "random", "left", "strided"]),
            inputs=choose(PLACEMENTS),
            output=choose(("tight", "packed", "odd")),
        )


def sdpa(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def check_accuracy(kernel, dtype, width):
    """With enough elements, the factor of two holds with nothing added. Two runs give the same bits."""
    q, k, v, grad = (torch.randn(2, heads, 1100, width, device="cuda").to(dtype) for heads in (4, 1, 1, 4))
    v += 1  # entries of mostly one sign show a sum that is truncated

    def gradients(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(function(*leaves), leaves, grad.to(dtype))

    found, again = (
        run_backward(kernel, q, k, v, None, grad, diagonal=0, scale=width**-0.5) for _ in range(2)
    )
    exact, peers = gradients(causal_attention, torch.float64), gradients(sdpa, dtype)
    ratios = [float((x - z).norm() / (y - z).norm()) for x, y, z in zip(found, peers, exact, strict=True)]
    print(kernel, dtype, width, "errors over PyTorch's:", ratios)
    assert all(ratio <= 2 for ratio in ratios), ratios
    assert all(map(torch.equal, found, again))


# One test for each set of programs, so that parallel workers never compile the same one.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "dtype", "width", "tf32"),
    [
        *itertools.product(("sm90", "sm80"), (BF16,), (64, 128, 256), (False,)),
        ("sm90", HALF, 192, False),
        ("sm80", HALF, 64, False),
        *itertools.product(("sm90", "sm80"), (FLOAT,), (64,), (False,)),
        ("sm80", FLOAT, 128, False),
        ("sm90", FLOAT, 128, True),
    ],
    ids=str,
)
def test_a_kernel_matches_float64(kernel, dtype, width, tf32):
    if kernel == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    if (dtype, width) == (
        FLOAT,
        128,
    ) and torch.cuda.get_device_properties().shared_memory_per_block_optin < 2**17:
        pytest.skip("needs more shared memory")
    faults = [
        fault
        for case in cases_of(dtype, width, tf32)
        for fault in gradient_faults(kernel, case, "cuda", "tiled")
    ]
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:12])
    if not tf32:
        check_accuracy(kernel, dtype, width)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    far, shape = 2**32 + 64, (2, 1, 136, 64)
    if torch.cuda.mem_get_info()[0] < 4 * far:
        pytest.skip("needs 16 GiB of free GPU memory")
    memory = torch.empty(far + 4 * 136 * 64, dtype=BF16, device="cuda")
    q, k, v, grad = (memory.as_strided(shape, (far, 0, 64, 1), i * 136 * 64).normal_() for i in range(4))
    for kernel in (None, "sm80"):
        apart = run_backward(kernel, q, k, v, None, grad, diagonal=0, scale=0.1)
        near = run_backward(
            kernel,
            q.contiguous(),
            k.contiguous(),
            v.contiguous(),
            None,
            grad.contiguous(),
            diagonal=0,
            scale=0.1,
        )
        assert all(map(torch.equal, apart, near))


def test_the_scale_comes_before_the_rounding_to_float16(target):
    q, k, v, grad = torch.zeros(4, 2, 64, dtype=HALF, device=target)
    q[1, 0], k[0, 1], v[0], v[1], grad[1] = 1, 1, 4, -4, 1024
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    expected = torch.zeros(3, 2, 64)
    expected[0, 1, 1], expected[1, 0, 0], expected[1, 1, 0], expected[2] = 16384, 16384, -16384, 512
    found = torch.autograd.grad(tc.causal_attention(*leaves), leaves, grad)
    assert torch.stack(found).tolist() == expected.tolist()


def test_equal_scores_weigh_the_same_however_large(target):
    q, v = (
        torch.full((70, 64), 4096.0, device=target).bfloat16(),
        torch.randn(70, 64, device=target).bfloat16(),
    )
    of_v = with_gradients(tc.causal_attention, (q, q, v), scale=0.3)[3]
    expected = with_gradients(causal_attention, (0 * q.double(), q.double(), v.double()))[3]
    torch.testing.assert_close(of_v.double(), expected, rtol=2**-7, atol=2**-6)


def planned(arch="sm_90", dtype=BF16, head=64, queries=1024, keys=1024, **options):
    q, k, statistics = (
        torch.empty(2, *shape, dtype=dtype, device="meta")
        for shape in ((8, queries, head), (2, keys, head), (8, queries, 2))
    )
    statistics = statistics.to(torch.promote_types(dtype, FLOAT))
    return tc.explain(backward._causal_attention_gradients, q, q, k, k, q, statistics, arch=arch, **options)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, "sm90"),
        ({"dtype": FLOAT}, "sm90"),
        ({"head": 256}, "sm90"),
        ({"dtype": FLOAT, "head": 128}, "sm80"),
        ({"arch": "sm_80", "dtype": FLOAT, "head": 128}, "sm80"),
        ({"arch": "sm_86", "dtype": FLOAT}, "sm80"),
        ({"arch": "sm_120", "head": 256}, "sm80"),
        ({"arch": "sm_86", "dtype": FLOAT, "head": 128}, "blocks"),
        ({"dtype": torch.float64}, "blocks"),
        ({"head": 320}, "blocks"),
        ({"diagonal": -5000}, "blocks"),
        ({"queries": 1, "keys": 2**22}, "blocks"),
    ],
    ids=str,
)
def test_dispatch(options, kernel):
    assert planned(**options).kernel == kernel


def test_any_length_has_the_same_few_launches_and_16_bytes_for_each_query():
    short, long = (planned(queries=n, keys=n)._choice.plan for n in (16384, 131072))
    assert [x.program for x in short.launches] == [x.program for x in long.launches] and len(
        long.launches
    ) == 3
    assert long.workspace_bytes == 2 * 8 * 131072 * 16


@pytest.mark.parametrize(
    ("length", "carries"), [(2048, [False, False]), (8192, [False, True]), (8193, [True, True])]
)
def test_a_pass_over_narrow_heads_carries_its_sums_where_they_are_long(length, carries):
    """The sums of keys run over a group of four heads."""
    passes = planned(queries=length, keys=length)._choice.plan.launches[1:3]
    assert ["IsLong=True" in x.program.label for x in passes] == carries


def test_few_key_heads_share_out_their_query_heads():
    *_, of_keys, adding = planned(queries=2048, keys=2048)._choice.plan.launches
    assert of_keys.blocks == 132 and adding.program.entry.endswith("parts")


def test_both_passes_take_one_plan_each(host_card):
    host_card.skip_kernels()
    with_gradients(tc.causal_attention, torch.zeros(3, 1, 2, 4096, 64, dtype=BF16))
    assert len(host_card.planned) == 2


SHAPES = (2, 4, 9, 64), (2, 2, 11, 64), (2, 2, 11, 64)


@pytest.mark.parametrize("way", ["eager", "under a mode", "checkpointed", only_exhaustive("compiled")])
def test_the_result_may_be_changed_in_place(target, way):
    def changed(*inputs):
        result = tc.causal_attention(*inputs)
        result[0].add_(3)
        return result.square()

    def under_a_mode(*inputs):
        with FlopCounterMode(display=False):
            return changed(*inputs)

    function = {
        "eager": lambda: changed,
        "under a mode": lambda: under_a_mode,
        "checkpointed": lambda: lambda *inputs: checkpoint(changed, *inputs, use_reentrant=False),
        "compiled": lambda: torch.compile(changed, fullgraph=True, backend="aot_eager"),
    }[way]()
    inputs, shift = make(SHAPES, {}, FLOAT, target)[0], torch.tensor([3, 0], device=target).view(2, 1, 1, 1)
    expected = with_gradients(lambda *x: (tc.causal_attention(*x) + shift).square(), inputs)
    assert all(map(torch.equal, with_gradients(function, inputs), expected))


def test_an_unchanged_result_is_not_computed_again_and_a_checkpoint_frees_it(host_card):
    inputs, memory = make(SHAPES, {}, BF16)[0], []
    with_gradients(tc.causal_attention, inputs)
    assert len(host_card.launched) == 2

    def loss(*inputs):
        result = tc.causal_attention(*inputs)
        memory.append(weakref.ref(result.untyped_storage()))
        return result.sum()

    kept = loss(*inputs), checkpoint(loss, *inputs, use_reentrant=False)
    assert kept and [x() is None for x in memory] == [False, True]


@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=str)
def test_a_result_by_token_is_the_same_but_transposed(target, dtype):
    inputs, options = make(SHAPES, {"key_mask": (2, 11), "diagonal": 1, "scale": 0.2}, dtype, target)
    assert attention_by_token(*inputs, **options).is_contiguous()
    found = with_gradients(lambda *x: attention_by_token(*x, **options).transpose(1, 2), inputs)
    assert all(map(torch.equal, found, with_gradients(tc.causal_attention, inputs, **options)))


def test_the_ops_that_save_nothing_have_the_same_gradients(target):
    inputs = make(SHAPES, {}, BF16, target)[0]
    found = with_gradients(lambda *x: torch.ops.trimat_cutlass.causal_attention(*x, *[None] * 5), inputs)
    assert all(map(torch.equal, found, with_gradients(tc.causal_attention, inputs)))


def test_every_forward_kernel_saves_the_same_statistics(target):
    (q, k, v), options = make(SHAPES, {"key_mask": (2, 11), "diagonal": 0, "scale": -0.2}, BF16, target)
    scores = (q.double() @ k.double().repeat_interleave(2, 1).mT * -0.2).detach()
    hidden = ~options["key_mask"][:, None, None] | torch.ones(9, 11, device=target).triu(1).bool()
    expected = scores.masked_fill(hidden, -math.inf).logsumexp(-1)
    for kernel in tc.explain(tc.causal_attention, q, k, v).candidates:
        top, total = (
            _causal_attention_saving(q, k, v, **options, kernel=kernel)[1].detach().double().unbind(-1)
        )
        torch.testing.assert_close(-0.2 * top + total.log(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [HALF, BF16, FLOAT, torch.float64], ids=str)
def test_verification_passes_right_gradients_and_fails_wrong_ones(target, monkeypatch, dtype):
    (q, k, v), options = make(SHAPES, {"key_mask": (2, 11)}, dtype, target)
    inputs = q.detach(), k.detach(), v.detach()
    saved = _causal_attention_saving(*inputs, **options)
    tensors = torch.randn_like(saved[0]), *inputs, *saved
    assert tc.verify(backward._causal_attention_gradients, *tensors, **options)
    exact = backward.expected_gradients
    monkeypatch.setattr(backward, "expected_gradients", lambda form, *x: exact(form._replace(diagonal=1), *x))
    assert not tc.verify(backward._causal_attention_gradients, *tensors, **options)


@pytest.mark.gpu
def test_a_cuda_graph_holds_both_passes():
    inputs, graph = [x.detach() for x in make(SHAPES, {}, BF16, "cuda")[0]], torch.cuda.CUDAGraph()

    def step():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(tc.causal_attention(*leaves), leaves, inputs[0])

    step()
    with torch.cuda.graph(graph):
        found = step()
    inputs[0].normal_()
    graph.replay()
    assert_close(found, step())
