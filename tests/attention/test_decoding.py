"""The kernel that splits the keys across the card."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import trimat_cutlass as tc
from tests.support.attention_harness import Case, fault_of, use_card
from trimat_cutlass._attention.problem import Kind

BF16, HALF = torch.bfloat16, torch.float16
HEADS = {
    BF16: ((128, 128), (64, 64), (80, 96), (5, 3), (256, 256)),
    HALF: ((64, 64), (192, 128)),
    torch.float32: ((64, 64), (5, 3), (80, 96), (256, 256)),
    torch.float64: ((64, 64), (130, 256)),
}


def planned(batch, queries, keys, dtype=BF16, arch="sm_90"):
    q, k = (torch.empty(batch, *x, 128, dtype=dtype, device="meta") for x in ((32, queries), (8, keys)))
    return tc.explain(tc.causal_attention, q, k, k, arch=arch)


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ((1, 1, 2), "decode"),
        ((512, 1, 4096), "decode"),
        ((64, 16, 4096), "decode"),
        ((1, 64, 4096), "decode"),
        ((8, 64, 4096), "sm90"),
        ((1, 129, 4096), "sm90"),
        ((1, 100, 100), "sm90"),
    ],
    ids=str,
)
def test_it_serves_few_queries_on_a_cache(sizes, kernel):
    assert planned(*sizes).kernel == kernel


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90", "sm_120"])
def test_keys_are_split_only_until_the_card_is_full(arch):
    alone, many = (planned(batch, 1, 32768, arch=arch)._choice.plan for batch in (1, 64))
    assert alone.main.blocks >= 80 and len(alone.launches) == 2 and alone.workspace_bytes < 2**20
    assert (many.main.blocks, len(many.launches), many.workspace_bytes) == (64 * 8, 1, 0)


def test_a_short_cache_takes_one_launch():
    assert [len(planned(1, 1, keys)._choice.plan.launches) for keys in (128, 129)] == [1, 2]


def cases_of(dtype):
    base = Case(Kind.ATTENTION, dtype, 1, 1, grouped=True, batch=(2, 4))
    yield from (replace(base, keys=n) for n in (1, 15, 16, 17, 64, 65, 129, 1000, 30001))
    yield replace(base, keys=20000, batch=(1, 1))
    yield replace(base, keys=700, batch=(2, 71), mask="left")
    yield replace(base, keys=300, batch=(300, 2), mask="left")
    yield replace(base, keys=70, batch=(600, 2), grouped=False, mask="random")  # a warp for each query
    yield replace(base, queries=5, keys=3)
    choose = random.Random(str(dtype)).choice
    for head, value in itertools.islice(itertools.cycle(HEADS[dtype]), 25):
        queries = choose((1, 1, 2, 15, 17, 70))
        yield Case(
            Kind.ATTENTION,
            dtype,
            queries,
            choose((63, 128, 200, 777, 5000)),
            head,
            value,
            diagonal=choose([None, None, None, 0, 70, -(queries // 2)]),
            scale=choose([None, None, None, -0.1, 0.0]),
            grouped=choose([False, True]),
            mask=choose([None, None, "random", "left", "strided"]),
            inputs=choose(("tight", "padded", "packed", "odd", "columns")),
            output=choose(("tight", "odd", "columns")),
        )
    if dtype == BF16:
        yield replace(base, keys=777, wide=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HEADS, ids=str)
def test_it_matches_float64(dtype):
    faults = [fault for case in cases_of(dtype) if (fault := fault_of("decode", case, "cuda"))]
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:8])


@pytest.mark.parametrize("place", ["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_values_beyond_256_take_a_launch_for_each_block(request, place):
    if place == "host_card":
        use_card(request.getfixturevalue(place), 90, 4)
    elif torch.cuda.get_device_properties().shared_memory_per_block_optin < 232_000:
        pytest.skip("needs Hopper's shared memory")
    base = Case(Kind.ATTENTION, BF16, 1, 200, 576, 512, batch=(1, 2), grouped=True, mask="left")
    cases = base, replace(base, queries=20, keys=20, head=570, value=509, inputs="odd", output="columns")
    assert not [x for case in cases if (x := fault_of("decode", case, "cuda" if place == "cuda" else "cpu"))]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 300], ids=["split", "whole"])
def test_a_long_sum_does_not_drift(batch):
    q, k = (torch.randn(*x, 64, dtype=HALF, device="cuda") for x in ((batch, 1, 2), (4_000_000,)))
    result = tc.causal_attention(q, k, torch.ones_like(k))
    assert (result == 1).all(), result.unique()


@pytest.mark.gpu
def test_nan_spreads_only_from_a_key_that_is_seen_and_rows_of_minus_infinity_are_zeros():
    q, k, v = (torch.randn(2, n, 64, device="cuda").bfloat16() for n in (3, 999, 999))
    clean, spoilt = tc.causal_attention(q, k, v), k.clone()
    spoilt[:, -2] = torch.nan
    result = tc.causal_attention(q, spoilt, v)
    assert torch.equal(result[:, 0], clean[:, 0]) and result[:, 1:].isnan().all()
    assert not tc.causal_attention(torch.full_like(q, -1e30), torch.full_like(k, 1e30), v).any()


def crowded_cases(heads):
    base = Case(Kind.ATTENTION, BF16, 1, 3, 325, 325, batch=(heads, 2))
    return [
        base,
        replace(base, keys=19, mask="random", inputs="odd", output="columns"),
        replace(base, keys=24, head=1, value=1, mask="left", wide=True),
        replace(base, dtype=HALF, keys=32, head=16, value=5, inputs="columns", window=9, sinks=True),
    ]


@pytest.mark.parametrize("place", ["host_threads", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_many_tiny_caches_of_an_awkward_head_get_a_warp_each(request, place):
    q, k = (torch.empty(9999, n, 325, dtype=BF16, device="meta") for n in (1, 3))
    (launch,) = tc.explain(tc.causal_attention, q, k, k, arch="sm_90")._choice.plan.launches
    assert (launch.blocks, launch.threads) == (9999, 32)
    if place == "host_threads":
        use_card(request.getfixturevalue(place), 90, 1)
    device, heads = ("cuda", 700) if place == "cuda" else ("cpu", 4)
    assert not [fault for case in crowded_cases(heads) if (fault := fault_of("decode", case, device))]


@pytest.mark.parametrize("place", ["host_threads", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "queries", "head", "value"),
    [(torch.float32, 1, 50, 64), (torch.float32, 3, 80, 96), (torch.float64, 1, 128, 100)],
    ids=str,
)
def test_a_column_major_cache_gives_the_bits_of_a_row_major_one(request, place, dtype, queries, head, value):
    """Lanes read 8, 4 and 2 keys at once. Masked ones, and the memory after the last, are NaN."""
    if place == "host_threads":
        use_card(request.getfixturevalue(place), 90, 4)
    device = "cuda" if place == "cuda" else "cpu"
    q, mask = torch.randn(2, queries, head, dtype=dtype, device=device), torch.rand(160, device=device) < 0.8
    mask[147:] = False
    k, v = (
        torch.randn(2, size, 160, dtype=dtype, device=device).where(mask, torch.nan).mT[:, :147]
        for size in (head, value)
    )
    options = {"key_mask": mask[:147], "kernel": "decode"}
    assert tc.verify(tc.causal_attention, q, k, v, **options)
    by_rows = tc.causal_attention(q, k.contiguous(), v.contiguous(), **options)
    assert torch.equal(tc.causal_attention(q, k, v, **options), by_rows) and by_rows.isfinite().all()
