"""Every kernel is forced over sizes around its edges, in every form, on poisoned memory."""

import itertools
import math
import random

import pytest
import torch

import trimat_cutlass as tc
from tests.support.exhaustive import share
from tests.support.product_ops import NAN, assert_same
from tests.support.solve_ops import (
    PLAIN,
    assert_close,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    hidden,
    operands,
    trsm,
    trtri,
    well_conditioned,
    wide,
)
from trimat_cutlass._solves.kernels import batched, recursive, resident, sm80, strips, vector
from trimat_cutlass._torch import call_cache

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
ORDERS = {
    "small": (1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 48),
    "vector": (1, 17, 32, 33, 128, 129, 260),
    "batched": (1, 7, 8, 9, 16, 17, 32, 33, 70, 129),
    "sm80": (1, 7, 9, 16, 33, 41, 64, 65, 128, 200),
    "resident": (1, 7, 8, 9, 32, 33, 41, 68, 97),
    "strips": (1, 8, 9, 65, 129, 255, 256),
    "blocked": (129, 256, 273),
    "cutlass_sm80": (1, 129, 260),
    "reference": (1, 5, 131),
}
WIDTHS = {"vector": (1, 3), "batched": (1, 3, 8, 11)}
FACTORIZERS = [name for name in ORDERS if name not in ("vector", "strips", "batched")]
BATCHES = [((), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (3,))]


def laid_out(x, layout, device, conjugated=False):
    """A copy within NaN, and all of its memory."""
    rows, cols = x.shape[-2:]
    if conjugated:  # Between devices, PyTorch copies a strided conjugated view wrongly.
        view, memory = laid_out(x.conj_physical(), layout, device)
        return view.conj(), memory
    if layout == "columns":
        view, memory = laid_out(x.mT, "rows", device)
        return view.mT, memory
    margin, step = {"rows": (0, 1), "padded": (3, 1), "spaced": (1, 2)}[layout]
    memory = torch.full((*x.shape[:-2], rows + 2, step * cols + margin), NAN, dtype=x.dtype, device=device)
    return memory[..., 1:-1, margin::step].copy_(x), memory


def check(op, kernel, n, dtype, device, rng, widths=None):
    options = {"upper": rng.random() < 0.5}
    if op in (trsm, trtri):
        options["unitriangular"] = rng.random() < 0.3
    masks = dict(options)
    if op is trsm:
        options |= {
            "left": rng.random() < 0.5,
            "alpha": rng.choice((1.0, 0.5 - 0.75j if dtype.is_complex else -0.75)),
        }
    columns = rng.choice(widths or WIDTHS.get(kernel, (1, 9, 20, 64, 67)))
    batches = rng.choice(BATCHES if n < 100 else BATCHES[:3])
    tensors, place = operands(op, n, columns, batches, dtype, options.get("left", True))
    expected = PLAIN[op](*map(wide, tensors), **options)
    tensors[place] = hidden(tensors[place], **masks)
    if op is cholesky and dtype.is_complex:
        tensors[0].diagonal(dim1=-2, dim2=-1).imag.fill_(NAN)
    kinds = ("rows", "columns", "padded", "spaced")[: 2 if kernel == "cutlass_sm80" else 4]
    layouts = [rng.choice(kinds) for _ in range(len(tensors) + 1)]
    lazy = [dtype.is_complex and rng.random() < 0.5 for _ in tensors]
    inputs = [laid_out(x, how, device, conj)[0] for x, how, conj in zip(tensors, layouts, lazy, strict=False)]
    out, memory = laid_out(torch.full_like(expected, NAN, dtype=dtype), layouts[-1], device)

    case = (n, columns, batches, options, layouts, lazy)
    assert op(*inputs, **options, out=out, kernel=kernel) is out
    assert_close(out, expected, case)
    assert memory.isnan().sum() == memory.numel() - out.numel(), case
    if op in (trtri, cholesky):
        assert not (out.tril(-1) if options["upper"] else out.triu(1)).any(), case
    if op is cholesky_inverse:
        assert_same(out, out.cpu().mH, case)


def is_slow_to_compile(kernel, op, dtype):
    """Each layout takes a plan of CUTLASS, and this kernel is never a default."""
    return kernel == "cutlass_sm80" and (dtype != F32 or op not in (trsm, cholesky))


@pytest.mark.sampled("kernel", "op")
@pytest.mark.parametrize(
    ("kernel", "op", "dtype"),
    [
        pytest.param(*x, marks=[pytest.mark.exhaustive("gpu")] * is_slow_to_compile(*x))
        for x in itertools.product(ORDERS, PLAIN, (F32, F64))
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_kernel_gives_the_result(card, early_recursion, kernel, op, dtype):
    if kernel not in FACTORIZERS and op is cholesky:
        with pytest.raises(ValueError, match="does not take a factorization"):
            cholesky(torch.eye(2, dtype=dtype, device=card), kernel=kernel)
        return
    if kernel == "batched" and op in (trtri, cholesky_inverse):
        with pytest.raises(ValueError, match="an inverse does not have"):
            op(torch.eye(2, dtype=dtype, device=card), kernel=kernel)
        return
    rng = random.Random(f"{kernel} {op.__name__} {dtype}")
    inverts_by_columns = kernel == "vector" and op in (trtri, cholesky_inverse)
    orders = ORDERS[kernel][: 4 if kernel == "strips" and op is not trsm else None]
    for n in (5, 33) if inverts_by_columns else orders * (share(3) if op is trsm else 1):
        if (kernel, op) != ("small", cholesky) or n <= 16:
            check(op, kernel, n, dtype, card, rng)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_warp_of_vector_takes_four_systems(card, monkeypatch, dtype):
    monkeypatch.delitem(vector._MICROSECONDS, 1)
    call_cache.clear()
    rng = random.Random(str(dtype))
    for n in ORDERS["vector"]:
        check(trsm, "vector", n, dtype, card, rng, widths=(3, 4, 6))
    check(trtri, "vector", 33, dtype, card, rng)
    call_cache.clear()


@pytest.mark.parametrize("dtype", [F32, torch.float16], ids=str)
def test_a_full_card_of_batched_takes_eight_systems(card, monkeypatch, dtype):
    monkeypatch.setattr(batched, "FULL_CARD", 0)
    call_cache.clear()
    rng = random.Random(str(dtype))
    for n, op in itertools.product((5, 16, 67), (trsm, cholesky_solve)):
        check(op, "batched", n, dtype, card, rng, widths=(5, 8, 19))
    call_cache.clear()


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_wide_and_long_strips(card, monkeypatch, dtype):
    monkeypatch.setattr(strips, "_slabs", lambda step, card: 1 + (step.x.cols > 16))
    call_cache.clear()
    rng = random.Random(str(dtype))
    most = strips.MOST_ORDER[dtype]
    for n in (7, 72, most // 2, most // 2 + 1, most - 4, most):
        check(trsm, "strips", n, dtype, card, rng, widths=(17, 32, 36))
    check(trsm, "strips", most - 3, dtype, card, rng, widths=(16,))
    check(trtri, "strips", most // 2 + 12, dtype, card, rng)
    call_cache.clear()


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_resident_with_fewer_threads_than_rows_and_with_many_warps(card, monkeypatch, dtype):
    rng = random.Random(str(dtype))
    for warps, n in ((1, 65), (1, 76), (2, 137)):
        monkeypatch.setattr(resident, "_factor_warps", lambda step, card, warps=warps: warps)
        monkeypatch.setattr(resident, "_substitution_warps", lambda step, card, warps=warps: warps + 1)
        call_cache.clear()
        for op in (cholesky, cholesky, trsm, trtri):
            check(op, "resident", n, dtype, card, rng, widths=(67, 100))
    call_cache.clear()


def test_resident_takes_what_fits_in_shared_memory():
    for arch, dtype, op, most in (("sm_90", F32, cholesky, 256), ("sm_86", F64, trtri, 120)):
        a = torch.empty(most + 1, most + 1, dtype=dtype, device="meta")
        assert tc.explain(op, a[1:, 1:], kernel="resident", arch=arch).kernel == "resident"
        with pytest.raises(ValueError, match=f"orders up to {most}"):
            tc.explain(op, a, kernel="resident", arch=arch)


@pytest.mark.sampled
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_factor_of_many_tiles_with_and_without_streams(card, monkeypatch, dtype, streams):
    """From the third column of tiles on, the kernel clears its own slots. The second call finds them used."""
    monkeypatch.setattr(sm80, "_MOST_STREAM_BYTES", 2**24 * streams)
    call_cache.clear()
    rng = random.Random(str(dtype))
    for n in (260, 260, 320):
        check(cholesky, "sm80", n, dtype, card, rng)
    call_cache.clear()


@pytest.mark.parametrize(("dtype", "bits"), [(F32, torch.int32), (F64, torch.int64)], ids=str)
def test_no_nan_looks_like_an_element_that_has_not_arrived(card, dtype, bits):
    a = well_conditioned(3, 140).to(dtype)
    a.view(bits)[0, 5, 0] = a.view(bits)[1, 70, 3] = a.view(bits)[2, 70, 63] = -1
    assert cholesky_ex(a.to(card), kernel="sm80").info.tolist() == [6, 71, 71]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [F32, F64, torch.complex128], ids=str)
@pytest.mark.parametrize("upper", [False, True])
def test_a_blocked_factor_has_the_same_bits_from_either_layout(card, early_recursion, dtype, upper):
    a = hidden(well_conditioned(2, 170, dtype=dtype), upper=upper).to(card)
    ours, turned = (cholesky(x, upper=upper, kernel="blocked") for x in (a, a.mT.contiguous().mT))
    assert ours.isfinite().all() and torch.equal(ours, turned)


def test_long_float64_updates_are_cut_into_runs(card, early_recursion, monkeypatch):
    monkeypatch.setattr(recursive, "FLOAT64_RUN", 48)
    check(cholesky, "blocked", 290, F64, card, random.Random(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", PLAIN, ids=lambda op: op.__name__)
def test_16_bits_are_solved_in_float32_and_rounded_once(card, early_recursion, op, dtype):
    rng = random.Random(f"{op.__name__} {dtype}")
    for kernel, n in ((None, 3), (None, 40), (None, 131), ("reference", 9)):
        check(op, kernel, n, dtype, card, rng)
    if op in (trsm, cholesky_solve):
        check(op, "batched", 40, dtype, card, rng, widths=(3,))
    tensors = [x.to(card) for x in operands(op, 20, dtype=dtype)[0]]
    assert_same(op(*tensors, out_dtype=F32), op(*(x.float() for x in tensors)))


@pytest.mark.parametrize("kernel", ORDERS)
def test_a_solve_may_overwrite_its_right_side(card, early_recursion, kernel):
    for op in (trsm, cholesky_solve):
        tensors, place = operands(op, ORDERS[kernel][-1], columns=2)
        expected, tensors = PLAIN[op](*tensors), [x.to(card) for x in tensors]
        assert_close(op(*tensors, out=tensors[1 - place], kernel=kernel), expected)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("kernel", FACTORIZERS)
def test_info_is_the_first_minor_that_fails(card, early_recursion, kernel, dtype):
    n = {"small": 15, "resident": 70, "sm80": 131, "reference": 70}.get(kernel, 171)
    orders = [order for order in (1, 8, 9, 64, 65, 129) if order < n] + [0, n]
    a = well_conditioned(len(orders), n).to(dtype)
    expected = torch.linalg.cholesky(a[-2].double())
    for matrix, order, fault in zip(a, orders, itertools.cycle((-1.0, NAN, 0.0))):
        if order:
            matrix[-1, -1] = -5  # a later failure must not replace the first
            matrix[order - 1, 0 if math.isnan(fault) else order - 1] = fault
    factor, info = cholesky_ex(a.to(card), kernel=kernel)
    assert info.dtype == torch.int32 and info.tolist() == orders
    assert_close(factor[-2], expected)


def test_info_counts_through_every_level_of_the_recursion(card, early_recursion):
    """The last blocks come after the first columns, a half and a quarter."""
    n = 32 + 256 + 128 + 9
    a = torch.eye(n).repeat(2, 1, 1)
    a[0, -1, -1] = a[1, 300, 300] = -1
    assert cholesky_ex(a.to(card), kernel="blocked").info.tolist() == [n, 301]


@pytest.mark.parametrize("kernel", FACTORIZERS)
def test_squares_and_infinity_have_exact_roots(card, kernel):
    roots = torch.tensor([1, 3, 2.0**-50, 2.0**60, 7, math.inf], device=card)
    factor, info = cholesky_ex(torch.diag(roots.square()), kernel=kernel)
    assert_same(factor, torch.diag(roots))
    assert info == 0
    subnormal = torch.tensor([[2.0**-140]], device=card)
    assert_close(cholesky(subnormal, kernel=kernel), subnormal.double().sqrt())


@pytest.mark.parametrize("kernel", ORDERS)
def test_a_zero_on_the_diagonal_spoils_only_what_follows(card, kernel):
    a = well_conditioned(2, 12)
    a[0, 10, 10] = 0
    if kernel == "batched":  # it takes no inverse, and a solve promises no zeros
        inverse = trsm(a.to(card), torch.eye(12, dtype=F64, device=card), kernel=kernel)
    else:
        inverse = trtri(a.to(card), kernel=kernel)
        assert not inverse.triu(1).any()
    assert not inverse[0, 10, :11].isfinite().any()
    assert_close(inverse[0, :10, :10], a[0, :10, :10].tril().inverse())
    assert_close(inverse[1], a[1].tril().inverse())


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("kernel", ["small", "batched"])
def test_a_subnormal_diagonal_does_not_overflow(card, kernel, dtype):
    tiny = torch.finfo(dtype).tiny / 1024
    a, b = (torch.tensor(x, dtype=dtype, device=card) for x in ([[tiny, 0], [1, 2]], [3 * tiny, 7]))
    assert_same(trsm(a, b, kernel=kernel), [3, 2])


@pytest.mark.parametrize(("resident", "sm_count"), [(1, 132), (2, 1), (64, 132)])
def test_blocks_finish_however_few_run_at_once(host_card, resident, sm_count):
    """With more critical paths than SMs, tiles are handed on through the result alone."""
    host_card.resident_blocks = resident
    host_card.card = host_card.card._replace(sm_count=sm_count)
    for op, n, columns in ((cholesky, 200, 0), (trsm, 270, 70), (trtri, 130, 0), (trsm, 390, 1)):
        tensors = operands(op, n, columns, ((2,), (2,)))[0]
        assert_close(op(*tensors, kernel="vector" if columns == 1 else "sm80"), PLAIN[op](*tensors))


@pytest.mark.parametrize("op", PLAIN, ids=lambda op: op.__name__)
def test_a_batch_of_many_strided_dimensions(card, op):
    batch = (2, 3, 2, 3, 2)
    tensors = [x.permute(4, 3, 2, 1, 0, 5, 6) for x in operands(op, 18, 2, (batch, batch))[0]]
    for kernel in (None, "reference"):
        assert_close(op(*(x.to(card) for x in tensors), kernel=kernel), PLAIN[op](*tensors))


def test_forced_updates_are_cutlass_plans():
    a = torch.empty(512, 512, device="meta")
    for op in PLAIN:
        args = (a, a) if op in (trsm, cholesky_solve) else (a,)
        launches = tc.explain(op, *args, kernel="cutlass_sm80", arch="sm_80")._choice.plan.launches
        products = {x.program.entry for x in launches if not x.program.entry.startswith("trimat_solve")}
        assert products - {"trimat_split_k_reduce", "trimat_move"} == {"trimat_cutlass"}
