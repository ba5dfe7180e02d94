"""The kernels of attention, run thread by thread on the CPU."""

from dataclasses import replace

import pytest
import torch

import trimat_cutlass as tc
from tests.support.attention_gradients import gradient_faults
from tests.support.attention_harness import Case, fault_of, use_card
from trimat_cutlass._attention.problem import Kind

BF16, HALF = torch.bfloat16, torch.float16


EVERY_OPTION = {"window": 45, "softcap": 2.0, "sinks": True, "dropout_p": 0.2}


@pytest.mark.parametrize(
    ("kernel", "dtype", "head", "options"),
    [
        ("sm90", BF16, 128, {"mask": "random", "diagonal": -9, "keys": 200}),
        ("sm90", HALF, 64, {"document": 60, "diagonal": -2, **EVERY_OPTION}),
        (
            "sm80",
            BF16,
            64,
            {"queries": 20, "window": 30, "output": "odd", "inputs": "columns", "keys": 130, "batch": (1, 6)},
        ),
    ],
    ids=["sm90", "sm90 options", "sm80"],
)
def test_both_passes(host_card, kernel, dtype, head, options):
    use_card(host_card, *{"sm90": (90, 2), "sm80": (80, 1)}[kernel])
    case = replace(Case(Kind.ATTENTION, dtype, 140, 140, head, head, batch=(1, 2), grouped=True), **options)
    assert gradient_faults(kernel, case, "cpu") == []


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("softmax", Kind.SOFTMAX),
        ("sm90", Kind.PROBS),
        ("sm80", Kind.PROBS),
        ("tiled", Kind.ATTENTION),
        ("reference", Kind.ATTENTION),
    ],
    ids=str,
)
def test_a_forward_pass(host_card, kernel, kind):
    use_card(host_card, 90, 2)
    base = Case(kind, BF16, 70, 140, batch=(1, 2), mask="random")
    cases = [base, replace(base, queries=33, keys=20, diagonal=-1, output="odd")]
    assert [fault for case in cases if (fault := fault_of(kernel, case, "cpu"))] == []


@pytest.mark.sampled(at_most=3)
@pytest.mark.parametrize(
    ("keys", "output"),
    [(3, "tight"), (27, "strided"), (201, "odd"), (601, "tight"), (1100, "odd"), (9001, "strided")],
)
def test_each_way_to_read_the_rows_of_a_softmax(host_card, keys, output):
    use_card(host_card, 90, 2)
    case = Case(Kind.SOFTMAX, BF16, 5 if keys > 256 else 20, keys, batch=(1, 2), mask="random", output=output)
    assert not fault_of("softmax", case, "cpu")


def test_hidden_keys_of_a_short_row_get_zeros_beside_nan(host_card):
    use_card(host_card, 90, 2)
    scores, key_mask = torch.zeros(1, 140, 140, dtype=BF16), torch.arange(140) % 3 > 0
    scores[..., 1] = torch.nan
    visible = torch.ones(1, 140, 140, dtype=torch.bool).tril() & key_mask
    probs = tc.causal_softmax(scores, key_mask=key_mask, out=torch.ones_like(scores))
    assert torch.equal(probs.isnan(), visible) and not probs[~visible].any()


def test_a_column_major_result_is_stored_down_its_columns(host_card):
    use_card(host_card, 90, 2)
    assert not fault_of("sm80", Case(Kind.ATTENTION, BF16, 21, 21, 40, 37, output="columns"), "cpu")


@pytest.mark.parametrize("sm_count", [1, 5, 80])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_decoding(host_card, dtype, sm_count):
    use_card(host_card, 90, sm_count)
    base = Case(
        Kind.ATTENTION, dtype, 1, 700, 40, 40, batch=(2, 3), grouped=True, **EVERY_OPTION | {"window": 500}
    )
    cases = [
        base,
        replace(base, mask="left"),
        replace(base, grouped=False, batch=(1, 2)),
        replace(base, grouped=False, keys=67, batch=(3, 3), window=50),
        replace(base, queries=19, keys=150, diagonal=-2, batch=(1, 1), scale=-0.2),
    ]
    assert [fault for case in cases if (fault := fault_of("decode", case, "cpu"))] == []
