"""Which kernel serves softmax and attention on each card, and what it asks of that card."""

import itertools

import pytest
import torch

from trimat_cutlass._attention.dispatch import ATTENTION
from trimat_cutlass._attention.problem import Kind, describe_attention
from trimat_cutlass._jit.spec import Card

CAPABILITIES = (80, 86, 89, 90, 100, 120)
HOPPER = Card.typical(90)
FUSED = (Kind.PROBS, Kind.ATTENTION)


def problem(kind, dtype=torch.bfloat16, head=64, value=None, queries=1024, keys=1024, *, offset=0, **options):
    """Two sequences of four key heads, each shared by three query heads."""

    def tensor(group, rows, cols):
        return torch.empty(2, 4, group, rows, cols + offset, dtype=dtype, device="meta")[..., offset:]

    options.setdefault("diagonal", keys - queries)
    k = None if kind is Kind.SOFTMAX else tensor(1, keys, head)
    v = tensor(1, keys, value or head) if kind is Kind.ATTENTION else None
    q = tensor(3, queries, keys if k is None else head)
    tensors = {"q": q, "k": k, "v": v, "out": tensor(3, queries, keys if v is None else v.shape[-1])}
    return describe_attention(kind, {slot: x for slot, x in tensors.items() if x is not None}, **options)


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("kind", FUSED)
def test_the_default_is_the_cards_tensor_core_kernel(kind, capability):
    card, tuned = Card.typical(capability), "sm90" if capability == 90 else "sm80"
    for dtype, head, offset in itertools.product(
        (torch.half, torch.bfloat16, torch.float32), (8, 32, 80, 128), (0, 1)
    ):
        assert ATTENTION.choose(problem(kind, dtype, head, offset=offset), card).kernel == tuned
    assert ("sm90" in ATTENTION.candidates(problem(kind), card)) == (capability == 90)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float64, "diagonal": -1}, "float64"),
        ({"head": 577}, "1 to 576"),
        ({"head": 64, "value": 600}, "1 to 576"),
        ({"dtype": torch.float32, "head": 256, "diagonal": -1}, "1 to 128"),
        ({"keys": 0}, "no query sees any key"),
        ({"diagonal": -5000}, "no query sees any key"),
    ],
)
def test_what_tensor_cores_cannot_serve_goes_to_tiled_with_the_reason(options, reason):
    p = problem(Kind.ATTENTION, **options)
    choice = ATTENTION.choose(p, HOPPER)
    assert choice.kernel == "tiled" and reason in choice.reason
    with pytest.raises(ValueError, match=reason):
        ATTENTION.choose(p, HOPPER, "sm80")


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("kind", FUSED)
def test_float64_and_wide_float32_heads_go_through_the_products(kind, capability):
    for dtype, head in ((torch.float64, 64), (torch.float32, 256)):
        for p in (problem(kind, dtype, head), problem(kind, dtype, head, window=5, is_capped=True)):
            assert ATTENTION.choose(p, Card.typical(capability)).kernel == "products"


def test_wide_heads_and_short_sequences_go_to_sm80_on_hopper_too():
    wide = ATTENTION.choose(problem(Kind.ATTENTION, head=512), HOPPER)
    assert (wide.kernel, len(wide.plan.launches)) == ("sm80", 2)
    short = [problem(Kind.ATTENTION, queries=n, keys=n) for n in (64, 65)]
    assert [ATTENTION.choose(p, HOPPER).kernel for p in short] == ["sm80", "sm90"]


def test_stored_scores_have_a_kernel_of_their_own():
    assert ATTENTION.candidates(problem(Kind.SOFTMAX), HOPPER) == ("softmax", "reference")
    assert ATTENTION.choose(problem(Kind.SOFTMAX, torch.float64), HOPPER).kernel == "softmax"


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_candidate_fits_in_shared_memory(capability):
    card, sizes = Card.typical(capability), (8, 128, 192, 256, 576)
    types = ((torch.half, False), (torch.float32, False), (torch.float32, True))
    for kind, (dtype, tf32), head, value in itertools.product(FUSED, types, sizes, sizes):
        p = problem(kind, dtype, head, value, tf32=tf32)
        for kernel in ATTENTION.candidates(p, card):
            assert ATTENTION.choose(p, card, kernel).plan.main.shared_bytes <= card.shared_bytes, (kernel, p)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("head", [8, 31, 32, 64, 65, 128])
def test_extra_memory_is_none_or_at_most_three_times_the_operands(head, capability):
    def extra(dtype, offset):
        work = ATTENTION.choose(
            problem(Kind.ATTENTION, dtype, head, offset=offset), Card.typical(capability)
        ).plan
        return work.workspace_bytes / (2 * 4 * (3 + 1 + 1) * 1024 * head * dtype.itemsize)

    assert extra(torch.float32, 0) <= 3 * max(1, 32 / head)  # narrower heads take as much as those of 32
    assert 0 < extra(torch.half, 1) <= 3
    assert head % 8 or extra(torch.half, 0) == 0


def test_a_growing_softmax_needs_few_programs():
    rows = (problem(Kind.SOFTMAX, queries=1, keys=keys) for keys in (*range(1, 1100), 9000, 70000))
    assert len({ATTENTION.choose(p, HOPPER).plan.main.program for p in rows}) == 8


@pytest.mark.parametrize("kind", FUSED)
def test_a_new_length_needs_no_new_program(kind):
    lengths = ((300, 250), (777, 777), (1023, 1023), (4096, 4096), (300, 70000))
    programs = {
        ATTENTION.choose(problem(kind, queries=n, keys=m), HOPPER).plan.main.program for n, m in lengths
    }
    assert len(programs) == 1


def test_one_launch_copies_all_unaligned_operands():
    work = ATTENTION.choose(problem(Kind.ATTENTION, queries=9, keys=9, offset=1), HOPPER).plan
    assert [launch.program.entry for launch in work.launches[:-1]] == ["trimat_attention_prepare"]


def test_decoding_reads_a_groups_keys_once():
    decoding = problem(Kind.ATTENTION, queries=1)
    assert (decoding.queries, decoding.batch_count, decoding.diagonal) == (3, 8, 1023)
    # Rows of one matrix would see different keys.
    assert problem(Kind.ATTENTION, queries=1, diagonal=500).queries == 1


def test_values_that_no_query_sees_lie_outside_their_tensor_map():
    work = ATTENTION.choose(problem(Kind.ATTENTION, queries=100, diagonal=7), HOPPER).plan
    assert {x.start.slot: x.sizes[1] for x in work.main.tensor_maps} == {"q": 100, "k": 1024, "v": 107}
