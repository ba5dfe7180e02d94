"""Attention and its gradients as plans of products."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import trimat_cutlass as tc
from tests.support.attention_gradients import gradient_faults
from tests.support.attention_harness import Case, fault_of
from tests.support.attention_ops import causal_attention, with_gradients
from tests.test_compile import check
from trimat_cutlass._attention.backward import _causal_attention_gradients
from trimat_cutlass._attention.kernels import stored
from trimat_cutlass._attention.problem import Kind
from trimat_cutlass._jit.spec import Card

FLOAT, DOUBLE = torch.float32, torch.float64
PLACEMENTS = ("tight", "padded", "packed", "odd", "strided", "columns")
EVERY_OPTION = {"window": 45, "softcap": 2.0, "sinks": True, "dropout_p": 0.2, "document": 60}


@pytest.fixture(params=["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    monkeypatch.setattr(stored, "_BLOCK_BYTES", 1)  # so that short sequences have several blocks
    if request.param == "host_card":
        request.getfixturevalue("host_card")
    return "cuda" if request.param == "cuda" else "cpu"


def cases_of(kind, dtype):
    base = Case(kind, dtype, 1, 1, 160, 136)
    yield from (replace(base, queries=n, keys=n) for n in (1, 9, 128, 129, 300))
    yield replace(base, keys=777, grouped=True, batch=(2, 4))
    yield replace(base, queries=300, keys=40, diagonal=0, batch=(2, 2, 2, 3), inputs="packed", grouped=True)
    yield replace(base, keys=5000, wide=dtype.itemsize == 2, tf32=dtype == FLOAT)
    small = replace(base, head=40, value=19, batch=(2, 2), grouped=True)
    options = EVERY_OPTION | {"dropout_p": 0.2 * (kind is Kind.ATTENTION)}
    yield replace(small, queries=140, keys=140, batch=(1, 2), mask="left", output="columns", **options)
    yield replace(small, queries=270, keys=400, batch=(1, 1), window=9, scale=-0.1, inputs="odd")
    yield replace(small, keys=300, window=70, mask="random", wide=dtype.itemsize == 2)
    yield from (replace(small, queries=40, keys=40, mask=mask) for mask in ("left", "strided"))
    choose = random.Random(kind.name).choice
    for _ in range(8):
        queries, keys = choose((33, 129, 260)), choose((2, 65, 264))
        masked = {"mask": choose(["random", "left"]), "diagonal": choose([None, -20])}
        yield replace(
            base,
            queries=queries,
            keys=keys + 20,
            scale=choose([None, None, -0.1, 0.0]),
            grouped=choose([False, True]),
            inputs=choose(PLACEMENTS),
            output=choose(PLACEMENTS),
            **masked if kind is Kind.PROBS and keys > queries else {"diagonal": choose([0, 3, 70, keys])},
        )


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*itertools.product((Kind.PROBS, Kind.ATTENTION), (FLOAT, DOUBLE)), (Kind.PROBS, torch.bfloat16)],
    ids=str,
)
def test_it_matches_float64(card, kind, dtype):
    faults = [fault for case in cases_of(kind, dtype) if (fault := fault_of("products", case, card))]
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:8])


def backward_cases(dtype):
    base = Case(Kind.ATTENTION, dtype, 140, 140, 40, 19, batch=(1, 2), grouped=True)
    yield from (replace(base, queries=n, keys=n, batch=(3, 1)) for n in (1, 9, 129))
    yield replace(base, queries=1, keys=2100, inputs="odd")
    yield replace(base, queries=12, keys=12, head=300, batch=(2, 2, 2, 3), inputs="packed", mask="random")
    yield replace(base, queries=270, keys=30, diagonal=0, output="odd", scale=-0.1)
    yield replace(base, keys=300, diagonal=3, mask="left", inputs="columns", scale=0.0)
    yield replace(base, queries=170, diagonal=-33, mask="strided", wide=dtype.itemsize == 2)
    yield replace(base, queries=20, keys=400, window=70, inputs="strided", output="packed")
    yield replace(base, queries=400, keys=20, diagonal=0, window=9, batch=(1, 1))
    yield replace(base, diagonal=-140)
    yield replace(base, diagonal=-2, **EVERY_OPTION)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT, DOUBLE], ids=str)
def test_gradients_by_blocks_match_float64(card, dtype):
    faults = [x for case in backward_cases(dtype) for x in gradient_faults("blocks", case, card, "tiled")]
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:8])


@pytest.mark.parametrize("options", [{"mask": "left"}, EVERY_OPTION], ids=["key mask", "options"])
def test_the_rows_of_a_full_card_take_several_runs(card, monkeypatch, options):
    monkeypatch.setattr(stored, "_BUSY_THREADS", 1)
    monkeypatch.setattr(stored, "_LONG_ROW", 8)
    case = Case(
        Kind.ATTENTION, FLOAT, 100, 100, 20, 9, batch=(1, 2), grouped=True, **options | {"window": 45}
    )
    assert not gradient_faults("blocks", case, card, "products")


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize("dtype", [torch.bfloat16, DOUBLE], ids=str)
def test_the_passes_between_the_products_compile_and_do_not_spill(dtype, capability):
    card, x = Card.typical(capability), torch.empty(2, 4, 300, 320, dtype=dtype, device="meta")
    statistics = x.new_empty(2, 4, 300, 2, dtype=torch.promote_types(dtype, FLOAT))
    plans = [
        tc.explain(_causal_attention_gradients, *[x] * 5, statistics, arch=card.arch),
        tc.explain(tc.causal_probs, x, x, window=9, softcap=2.0, kernel="products", arch=card.arch),
    ]
    passes = [x for plan in plans for x in plan._choice.plan.launches if "weights" in x.program.entry]
    assert len(passes) == 2
    check(passes, card, tuned=True)


def test_gradients_by_blocks_take_one_plan(host_card, monkeypatch):
    monkeypatch.setattr(stored, "_BLOCK_BYTES", 1)
    host_card.skip_kernels()
    with_gradients(tc.causal_attention, torch.zeros(3, 1, 2, 1024, 64, dtype=DOUBLE))
    assert len(host_card.planned) == 2


@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_the_log_sum_exp_and_the_gradients_are_right(card, scale):
    q, k, v = (torch.randn(2, n, 24, dtype=DOUBLE, device=card, requires_grad=True) for n in (150, 170, 170))
    assert tc.explain(tc.causal_attention, q, k, v).kernel == "products"
    hidden = torch.ones(150, 170, dtype=torch.bool, device=card).triu(21)
    log_sums = (scale * q @ k.mT).masked_fill(hidden, -torch.inf).logsumexp(-1)
    found, exact = (
        (*pair, *torch.autograd.grad(sum(x.square().sum() for x in pair), (q, k, v)))
        for pair in (
            tc.causal_attention(q, k, v, scale=scale, return_lse=True),
            (causal_attention(q, k, v, scale=scale), log_sums),
        )
    )
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "kernel"),
    [
        *((8, *sizes, "products") for sizes in ((1, 9999), (1, 6), (3, 3), (500, 500))),
        *((heads, 16, 16, "products") for heads in (8, 800)),
        (80, 17, 99, "sm90"),
    ],
)
def test_it_takes_probabilities_that_would_not_fill_a_fused_kernel(heads, queries, keys, kernel):
    q, k = (torch.empty(heads, n, 64, dtype=torch.half, device="meta") for n in (queries, keys))
    assert tc.explain(tc.causal_probs, q, k, arch="sm_90").kernel == kernel


@pytest.mark.parametrize(
    ("length", "head", "kernels"),
    [(16, 128, ["products", "blocks"]), (64, 16, ["products", "blocks"]), (64, 64, ["sm80", "sm80"])],
)
def test_both_passes_take_many_heads_that_would_be_mostly_padding(length, head, kernels):
    x, statistics = (torch.empty(100, 8, length, cols, device="meta") for cols in (head, 2))
    calls = (tc.causal_attention, x, x, x), (_causal_attention_gradients, *[x] * 5, statistics)
    assert [tc.explain(*call, arch="sm_90").kernel for call in calls] == kernels


def test_a_query_whose_keys_are_all_masked_is_zeros_beside_nan(card):
    q, k, v = torch.ones(3, 3, 2, dtype=DOUBLE, device=card)
    v[0], v[2] = torch.nan, torch.tensor([torch.nan, 3])
    key_mask = torch.tensor([False, True, True], device=card)
    found = tc.causal_attention(q, k, v, key_mask=key_mask, kernel="products")
    assert found[0].tolist() == [0, 0] and found[1:, 1].tolist() == [1, 2] and found[2, 0].isnan()


@pytest.mark.parametrize("kind", [Kind.SOFTMAX, Kind.PROBS])
def test_large_column_major_scores_are_transposed(card, kind):
    case = Case(kind, torch.bfloat16, 130, 150, scale=1.0, inputs="columns", output="columns", mask="random")
    assert not fault_of("softmax" if kind is Kind.SOFTMAX else "sm80", case, card)
    x = torch.empty(4, 200, 200, device="meta").mT
    launches = tc.explain(tc.causal_softmax, x, out=x.clone(), arch="sm_90")._choice.plan.launches
    assert [launch.program.entry for launch in launches] == [
        "trimat_move",
        "trimat_softmax_short",
        "trimat_move",
    ]


def test_the_workspace_grows_no_faster_than_the_length():
    q = torch.empty(8, 65536, 64, dtype=DOUBLE, device="meta")
    work = tc.explain(tc.causal_attention, q, q, q, arch="sm_90")._choice.plan
    assert work.workspace_bytes < 2.1 * q.nbytes
