"""Random batches, groups, strides and masks, against plain PyTorch."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trimat_cutlass as tc
from tests.products.test_properties import SEEDED, strided
from tests.support.attention_ops import assert_close, plain
from tests.support.exhaustive import share
from tests.support.product_ops import NAN


@settings(SEEDED, max_examples=share(150))
@given(st.data())
def test_any_layout_gives_the_result(target, data):
    draw = data.draw
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    heads, group, queries, keys, size = (draw(st.sampled_from([1, 2, 3])) for _ in range(5))

    def some(*core):
        return (*(draw(st.sampled_from([size, 1])) for size in batch), *core)

    op = draw(st.sampled_from([tc.causal_attention, tc.causal_probs, tc.causal_softmax]))
    shapes = [some(heads * group, queries, size), some(heads, keys, size), some(heads, keys, 2)]
    shapes = {tc.causal_softmax: [some(heads, queries, keys)], tc.causal_probs: shapes[:2]}.get(op, shapes)
    inputs = [strided(draw, shape, torch.float64, target) for shape in shapes]
    options = {"diagonal": draw(st.none() | st.integers(-2, 3))}
    if draw(st.booleans()):
        options["key_mask"] = strided(draw, some(keys), torch.bool, target)
    expected = plain(op)(*inputs, **options)
    out = strided(draw, expected.shape, torch.float64, target, expandable=False)
    case = f"{op.__name__} {options} {[(x.shape, x.stride(), x.storage_offset()) for x in (*inputs, out)]}"
    for kernel in (
        (None, "reference") if "reference" in tc.explain(op, *inputs, **options).candidates else (None,)
    ):
        assert_close(op(*inputs, **options, out=out.fill_(NAN), kernel=kernel), expected, case)
