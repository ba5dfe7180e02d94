"""Every softmax and attention kernel, forced over sizes around its tile edges."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from tests.support.attention_harness import Case, eager, fault_of, run, visible_of
from trimat_cutlass._attention.kernels import softmax
from trimat_cutlass._attention.problem import Kind

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
BF16, HALF, FLOAT, DOUBLE = torch.bfloat16, torch.float16, torch.float32, torch.float64
FUSED = (Kind.PROBS, Kind.ATTENTION)
KINDS = {"sm90": FUSED, "sm80": FUSED, "tiled": FUSED, "softmax": (Kind.SOFTMAX,), "reference": tuple(Kind)}
LENGTHS = (1, 2, 15, 17, 31, 33, 63, 64, 65, 127, 128, 129, 200, 255, 256, 257, 385, 520)
PLACEMENTS = ("tight", "padded", "packed", "odd", "strided", "columns")
# (head, value). Each class of 64 columns is a program of its own, so the types share the classes out.
HEADS = {
    BF16: ((64, 64), (128, 128), (80, 96), (5, 3), (256, 256), (32, 40)),
    HALF: ((64, 64), (40, 8), (192, 128), (136, 65)),
    FLOAT: ((64, 64), (128, 128), (80, 96), (33, 7)),
    DOUBLE: ((64, 64), (17, 130), (300, 5)),
}


def cases_of(kind, dtype):
    base = Case(kind, dtype, 1, 1)
    yield from (replace(base, queries=n, keys=n) for n in (1, 16, 64, 127, 128, 129, 264, 640))
    yield replace(base, queries=5, keys=3)
    yield replace(base, queries=300, keys=40)
    yield replace(base, queries=40, keys=700, diagonal=0)
    yield replace(base, queries=1, keys=777, grouped=True, batch=(2, 2, 4), mask="left")
    yield replace(base, queries=33, keys=40, batch=(2, 2, 2, 3), inputs="packed", grouped=True, mask="random")
    if kind is Kind.SOFTMAX:
        for keys in (8, 512, 513, 768, 1023, 1024, 1025, 2047, 4096, 8191, 8193, 20001):
            yield replace(base, queries=9, keys=keys)
            yield replace(base, queries=9, keys=keys, diagonal=keys // 2, mask="left", inputs="odd")
    choose = random.Random(f"{kind.name} {dtype}").choice
    for head, value in itertools.islice(itertools.cycle(HEADS[dtype]), 36):
        queries, keys = choose(LENGTHS), choose(LENGTHS)
        yield Case(
            kind,
            dtype,
            queries,
            keys,
            head,
            value,
            diagonal=choose([None, None, 0, 3, 70, keys, -(queries // 2), 1 - queries]),
            scale=choose([None, None, None, -0.1, 0.0]),
            grouped=choose([False, True]),
            mask=choose([None, None, "random", "left", "strided"]),
            inputs=choose(PLACEMENTS),
            output=choose(PLACEMENTS),
        )
    special = {BF16: {"wide": True}, FLOAT: {"tf32": True}}.get(dtype)
    for output in ("tight", "odd") if special else ():
        yield replace(base, queries=200, keys=264, output=output, **special)


def check(kernel, cases):
    faults = [fault for case in cases if (fault := fault_of(kernel, case, DEVICE))]
    assert not faults, f"{kernel} fails {len(faults)} cases:\n" + "\n".join(faults[:8])


def normal(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def result_of(kernel, kind, q, k, v, *, diagonal=0, scale=0.125):
    cols = {Kind.SOFTMAX: q.shape[-1], Kind.PROBS: k.shape[-2], Kind.ATTENTION: v.shape[-1]}[kind]
    out = torch.full((*q.shape[:-1], cols), math.nan, dtype=q.dtype, device=DEVICE)
    k, v = (None if kind is Kind.SOFTMAX else k), (v if kind is Kind.ATTENTION else None)
    return run(kernel, kind, q, k, v, None, out, diagonal=diagonal, scale=scale)


def check_accuracy(kernel, kind, dtype):
    """With enough elements for a steady maximum, the factor of two holds with nothing added."""
    for size in (64, 128) if dtype != HALF else (64,):
        q, k, v = (normal(6, 512, 512 if kind is Kind.SOFTMAX else size, dtype=dtype) for _ in range(3))
        v = v + 1  # entries of mostly one sign show a sum that is truncated
        visible, scale = visible_of(512, 512, 0, None, DEVICE), size**-0.5
        expected = eager(kind, q.double(), k.double(), v.double(), visible, scale)
        peer = (eager(kind, q, k, v, visible, scale) - expected).abs().max().item()
        out = result_of(kernel, kind, q, k, v, scale=scale)
        error = (out - expected).abs().max().item()
        assert error <= 2 * peer, f"{kernel} {kind.name} {size}: error {error:.3g}, PyTorch's {peer:.3g}"
        assert torch.equal(out, result_of(kernel, kind, q, k, v, scale=scale)), "two runs differ"


def check_extremes(kernel, kind, dtype):
    n = 150
    q, k, v = (normal(2, n, n if kind is Kind.SOFTMAX else 64, dtype=dtype) for _ in range(3))
    visible = visible_of(n, n, 0, None, DEVICE)
    label = f"{kernel} {kind.name}"

    clean = result_of(kernel, kind, q, k, v)
    spoilt_q, spoilt_k = q.clone(), k.clone()
    spoilt_k[:, 140] = math.nan
    if kind is Kind.SOFTMAX:
        spoilt_q[:, :, 140] = math.nan
    spoilt = result_of(kernel, kind, spoilt_q, spoilt_k, v)
    assert torch.equal(spoilt[:, :140], clean[:, :140]), f"{label}: NaN reached rows that do not see it"
    assert spoilt[:, 140:, 0].isnan().all(), f"{label}: a visible NaN was lost"
    if kind is not Kind.ATTENTION:
        assert not spoilt[:, ~visible].any(), f"{label}: hidden entries of a NaN row are not zeros"

    # Equal scores give equal weights, however large they are.
    uniform = eager(kind, *(x.double() for x in (0 * q, 0 * k, v)), visible, 1.0)
    for value in (-60000.0, 60000.0, *([torch.finfo(dtype).min] if kind is Kind.SOFTMAX else [])):
        out = result_of(kernel, kind, torch.full_like(q, value), torch.full_like(k, 4096), v, scale=0.3)
        error = (out - uniform).abs().max() / uniform.abs().max()
        assert error <= 4 * torch.finfo(dtype).eps, f"{label}: scores of {value} err by {error:.3g}"

    # Scores of -inf: stored as such, or from a product that overflows.
    if kind is Kind.SOFTMAX or (dtype == BF16 and kernel != "reference"):
        lowest = torch.full_like(q, -math.inf if kind is Kind.SOFTMAX else -1e30)
        out = result_of(kernel, kind, lowest, torch.full_like(k, 1e30 if dtype == BF16 else 1), v)
        assert not out.any(), f"{label}: rows of -inf are not zeros"


def check_many_matrices(kernel, kind, dtype):
    """More than a grid's 65,535; then enough query tiles, of an odd count, to be taken in pairs."""
    check(kernel, [Case(kind, dtype, 3, 4, 8, 8, batch=(33000, 2))])
    check(kernel, [Case(kind, dtype, 264, 264, batch=(115, 2), mask=mask) for mask in (None, "left")])


def check_offsets_past_32_bits(kernel, kind, dtype):
    n, far = 136, 2**32 + 64
    if torch.cuda.mem_get_info()[1] < 2 * far * dtype.itemsize:
        pytest.skip("passed, but for 64-bit offsets, which need a larger card")
    memory = torch.empty(far + 4 * n * n, dtype=dtype, device=DEVICE)
    sizes = (n if kind is Kind.SOFTMAX else 64, 64, 64, 64 if kind is Kind.ATTENTION else n)
    q, k, v, out = (
        memory.as_strided((2, n, size), (far, size, 1), i * n * n) for i, size in enumerate(sizes)
    )
    for x in (q, k, v):
        x.copy_(normal(*x.shape, dtype=dtype))
    operands = (q, None if kind is Kind.SOFTMAX else k, v if kind is Kind.ATTENTION else None)
    run(kernel, kind, *operands, None, out.fill_(math.nan), diagonal=0, scale=0.125)
    assert torch.equal(out, result_of(kernel, kind, q.contiguous(), k.contiguous(), v.contiguous()))


def check_empty_sizes(kernel, dtype):
    q, k, v = (normal(2, 5, 8, dtype=dtype) for _ in range(3))
    assert not result_of(kernel, Kind.ATTENTION, q, k[:, :0], v[:, :0]).any(), "no keys"
    assert not result_of(kernel, Kind.PROBS, q, k, v, diagonal=-9).any(), "no visible key"
    probs = result_of(kernel, Kind.PROBS, q[..., :0], k[..., :0], v, diagonal=3)
    assert probs[:, 0].tolist() == [[0.25, 0.25, 0.25, 0.25, 0]] * 2, "a head size of 0"


@pytest.mark.parametrize(
    "dtype", [BF16, FLOAT, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (HALF, DOUBLE))], ids=str
)
def test_the_softmax_of_a_full_card_matches_float64(monkeypatch, dtype):
    layout = softmax._layout
    monkeypatch.setattr(softmax, "_layout", lambda p, card: layout(p, card._replace(sm_count=0)))
    check("softmax", cases_of(Kind.SOFTMAX, dtype))
    check_extremes("softmax", Kind.SOFTMAX, dtype)


# One test for each kernel and type, so that parallel workers never compile the same program.
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *itertools.product(("sm90", "sm80"), (BF16, HALF, FLOAT)),
        *itertools.product(("softmax", "tiled"), (BF16, FLOAT, DOUBLE)),
        ("softmax", HALF),
        pytest.param("tiled", HALF, marks=pytest.mark.exhaustive),
        *itertools.product(("reference",), (BF16, DOUBLE)),
    ],
    ids=str,
)
def test_a_kernel_matches_float64(kernel, dtype):
    if kernel == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    check(kernel, (case for kind in KINDS[kernel] for case in cases_of(kind, dtype)))
    for kind in KINDS[kernel]:
        if dtype != DOUBLE:
            check_accuracy(kernel, kind, dtype)
        check_extremes(kernel, kind, dtype)
        if dtype in (BF16, FLOAT):
            check_many_matrices(kernel, kind, dtype)
    if (kernel, dtype) == (
        "sm80",
        BF16,
    ) and torch.cuda.get_device_properties().shared_memory_per_block_optin > 200_000:
        wide = [
            (Kind.PROBS, 512, 1, "tight"),
            (Kind.ATTENTION, 512, 512, "tight"),
            (Kind.ATTENTION, 570, 301, "odd"),
        ]
        check(
            kernel,
            (
                Case(kind, dtype, 130, 200, *sizes, mask="left", inputs=laid, output=laid)
                for kind, *sizes, laid in wide
            ),
        )
    if kernel in ("tiled", "reference"):
        check_empty_sizes(kernel, dtype)
    if dtype == BF16 and kernel != "reference":
        for kind in KINDS[kernel]:
            check_offsets_past_32_bits(kernel, kind, dtype)
