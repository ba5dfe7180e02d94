"""Random shapes, strides, offsets and flags, against float64."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trimat_cutlass as tc
from tests.support.exhaustive import share
from tests.support.product_ops import NAN, assert_same, integers, plain, wide
from trimat_cutlass._torch.overlap import overlaps_itself

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
SIZES = st.sampled_from([3, 1, 1, 2, 5, 8, 17, 0])
POWERS = st.sampled_from([1.0, -2, 0.5, 0.0])
WITH_COMPLEX = (tc.trmm, tc.trtrmm, tc.gemm, tc.gemmt, tc.syrk, tc.herk)


def strided(draw, shape, dtype, device, expandable=True):
    """A view with this shape: dimensions in any order, with steps, padding, an offset and stride 0."""
    strides, length = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in draw(st.permutations(range(len(shape))[::-1])):
        if not (expandable and draw(st.integers(0, 4)) == 4):
            strides[axis] = length
            length *= max(shape[axis], 1) + draw(st.sampled_from([0, 0, 1]))
    offset = draw(st.sampled_from([0, 0, 1, 3]))
    view = integers(length + offset, dtype=dtype, device=device).as_strided(shape, strides, offset)
    return view.conj() if dtype.is_complex and draw(st.booleans()) else view


def draw_call(draw):
    batch = draw(st.lists(st.integers(1, 3), max_size=4))
    m, n, k = draw(SIZES), draw(SIZES), draw(SIZES)

    def some(*core):
        return (*(draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, 2)) :]), *core)

    op = draw(st.sampled_from([*WITH_COMPLEX, tc.causal_scores, tc.trimat_forward]))
    triangle = {"upper": draw(st.booleans()), "diagonal": draw(st.integers(-9, 9)), "alpha": draw(POWERS)}
    scaled = {"alpha": draw(POWERS), "beta": draw(POWERS)}
    scores = {"scale": draw(POWERS), "fill": draw(POWERS)}
    if op is tc.trmm:
        left, unit = draw(st.booleans()), draw(st.booleans())
        b = draw(st.sampled_from([some(k, n), (k,)] if left else [some(n, m), (m,)]))
        return (
            op,
            [some(m, k), b],
            triangle | {"left": left} | ({"unitriangular": True, "diagonal": 0} if unit else {}),
        )
    if op is tc.gemm:
        return op, [some(m, k), some(k, n), draw(st.sampled_from([some(m, n), some(m, 1), (n,), ()]))], scaled
    if op is tc.trtrmm:
        return op, [some(m, m), some(m, m)], {"a_upper": triangle["upper"], "b_upper": draw(st.booleans())}
    if op is tc.gemmt:
        if draw(st.booleans()):
            n, triangle = m, triangle | {"mirror": True, "diagonal": 0}
        addend = draw(st.sampled_from([[], [some(m, n)], [(n,)]]))
        return op, [some(m, k), some(k, n), *addend], triangle | scaled | {"fill": draw(POWERS)}
    if op in (tc.syrk, tc.herk):
        return op, [some(m, k), draw(st.sampled_from([some(m, m), (m,)]))], scaled
    heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    if op is tc.trimat_forward:
        return op, [(group, m, 3, heads, k)], scores
    diagonal = draw(st.none() | st.integers(-9, 9))
    return op, [some(heads * group, m, k), some(heads, n, k)], scores | {"diagonal": diagonal}


def draw_dtype(draw, op, device):
    if device.type == "cuda":  # each dtype costs compiles; the kernels' own tests cover the others
        return torch.bfloat16
    complex_types = [torch.complex64, torch.complex128] if op in WITH_COMPLEX else []
    return draw(
        st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16, *complex_types])
    )


@settings(SEEDED, max_examples=share(200))
@given(st.data())
def test_any_layout_gives_the_result(target, data):
    op, shapes, options = draw_call(data.draw)
    dtype = draw_dtype(data.draw, op, target)
    inputs = [strided(data.draw, shape, dtype, target) for shape in shapes]
    expected = plain(op)(*map(wide, inputs), **options)
    out = strided(data.draw, expected.shape, dtype, target, expandable=False).fill_(NAN)
    case = f"{op.__name__} {options} {[(x.shape, x.stride(), x.storage_offset()) for x in (*inputs, out)]}"
    assert_same(op(*inputs, **options), expected, case)
    assert_same(op(*inputs, **options, out=out), expected, case)


@settings(SEEDED, max_examples=share(150))
@given(st.data())
def test_any_layout_gives_the_gradients(host_card, data):
    op, shapes, options = draw_call(data.draw)
    dtype = torch.complex128 if op in WITH_COMPLEX and data.draw(st.booleans()) else torch.float64
    inputs = [strided(data.draw, shape, dtype, "cpu").requires_grad_() for shape in shapes]
    expected = plain(op)(*inputs, **options)
    grad = strided(data.draw, expected.shape, dtype, "cpu")
    gradients = torch.autograd.grad(op(*inputs, **options), inputs, grad)
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, inputs, grad), strict=True):
        assert_same(actual, wanted)


@settings(SEEDED, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=4))
def test_self_overlap_is_found_exactly(dimensions):
    view = torch.arange(200).as_strided(*zip(*dimensions, strict=True))
    assert overlaps_itself(view) == (view.unique().numel() < view.numel())
