"""Runs families of kernels over awkward shapes. test_sanitizer.py starts it under compute-sanitizer."""

import sys
from random import Random

import torch

import trimat_cutlass as tc
from tests.support import lu_ops, qr_ops
from tests.support import solve_ops as solves
from tests.support.muon_cases import take_muon_steps
from trimat_cutlass._attention.backward import _causal_attention_gradients
from trimat_cutlass._attention.ops import _causal_attention_saving
from trimat_cutlass._products.kernels import scores, sm90
from trimat_cutlass._solves.cholesky_gradient import _cholesky_gradient

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def random(dtype, *shape):
    return torch.randn(*shape, dtype=dtype).cuda()


def product_calls(dtype):
    # Whole vectors, rows that need packing, a tiny batch, and few columns with k split.
    for batch, m, n in [(2, 264, 136), (1, 131, 67), (3, 9, 5), (1, 1032, 1)]:
        a, b = random(dtype, batch, m, m), random(dtype, batch, m, n)
        yield tc.trmm, (a, b), {"unitriangular": True}
        if not dtype.is_complex:
            yield tc.causal_scores, (b, b), {}
            yield tc.syrk, (b, a), {}
            yield tc.syrk, (b.mT,), {}


def short_sum_calls(dtype):
    q, k = random(dtype, 2, 259, 40), random(dtype, 2, 264, 40)
    yield tc.causal_scores, (q, k), {}
    yield tc.causal_scores, (q, k), {"fill": None, "out": random(dtype, 2, 259, 264)}


def hermitian_calls(dtype):
    yield tc.herk, (random(dtype, 2, 67, 131).mT, random(dtype, 131, 131)), {}


def few_row_calls(dtype):
    for rows, k in ((3, 5), (8, 601), (2, 1700)):
        yield tc.gemm, (random(dtype, 2, rows, k), random(dtype, 2, k, 72)), {}


def skinny_calls(dtype):
    """The largest has several chunks for each block."""
    for m, n in ((24, 136), (7, 333), (67, 40001)):
        a, b = random(dtype, m, m), random(dtype, m * n + 1)[n % 2 :][: m * n]
        yield tc.trmm, (a, b.view(m, n)), {}
        yield tc.trmm, (a, b.view(n, m)), {"left": False}
        yield tc.gemm, (b.view(n, m), a, b.view(n, m)), {}


def large_form_calls(dtype):
    """The forms for calls with much data, on little."""
    sm90.comes_from_memory = scores.outgrows_cache = lambda p: True
    for batch, m, n in [(2, 136, 72), (2, 131, 67), (150, 17, 5)]:
        a, b = random(dtype, batch, m, m), random(dtype, batch, m, n)
        yield tc.trmm, (a, b), {"unitriangular": True}
        yield tc.causal_scores, (b, b), {"fill": None, "out": torch.empty_like(a)}


def tf32_calls(dtype):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    a, b = random(dtype, 2, 264, 264), random(dtype, 2, 264, 136)
    yield tc.trmm, (a, b), {"unitriangular": True}
    yield tc.trmm, (a.mT, b.mT.contiguous().mT), {}
    yield tc.trtrmm, (a, a), {}


def attention_calls(dtype):
    for queries, keys in [(136, 264), (67, 65)]:
        q, k = random(dtype, 1, 2, queries, 64), random(dtype, 1, 1, keys, 64)
        options = {"key_mask": (torch.rand(1, keys) < 0.8).cuda()}
        yield tc.causal_attention, (q, k, k), options
        yield tc.causal_probs, (q, k), options
        yield (
            _causal_attention_gradients,
            (q, q, k, k, *_causal_attention_saving(q, k, k, **options)),
            options,
        )
        yield tc.causal_softmax, (random(dtype, 1, 2, queries, keys),), options
    yield tc.causal_probs, (random(dtype, 3, 9, 64),) * 2, {}
    yield tc.causal_attention, (random(dtype, 3, 9, 64),) * 3, {}
    yield tc.causal_softmax, (random(dtype, 3, 9, 9),), {}
    yield tc.causal_softmax, (random(dtype, 1101, 33).mT,), {}
    if dtype == BF16:
        q = random(dtype, 2, 1, 600, 128)  # enough steps for every stage to be used again
        yield _causal_attention_gradients, (q, q, q, q, *_causal_attention_saving(q, q, q)), {}
        q, k, ids = random(dtype, 2, 200, 64), random(dtype, 1, 200, 64), (torch.arange(200) // 70).cuda()
        options = {
            "window": 50,
            "softcap": 3.0,
            "sinks": random(dtype, 2),
            "segment_ids": ids,
            "diagonal": -2,
        }
        yield _causal_attention_saving, (q, k, k), options
        yield (
            _causal_attention_gradients,
            (q, q, k, k, *_causal_attention_saving(q, k, k, **options)),
            options,
        )


def stored_attention_calls(dtype):
    masked = {"window": 50, "key_mask": (torch.rand(131) < 0.8).cuda()}
    for queries, keys, options in [(67, 131, {}), (67, 131, masked), (1, 200, {})]:
        q, k = random(dtype, 2, queries, 40), random(dtype, 2, keys, 40)
        yield _causal_attention_saving, (q, k, k), options
        yield (
            _causal_attention_gradients,
            (q, q, k, k, *_causal_attention_saving(q, k, k, **options)),
            options,
        )


def solve_calls(dtype):
    for n, columns in [(13, 5), (131, 1), (131, 67), (164, 4)]:
        a, b = solves.well_conditioned(2, n).to("cuda", dtype), random(dtype, 2, n, columns)
        yield solves.cholesky_ex, (a,), {}
        yield solves.cholesky_solve, (b, a), {}
        yield solves.trsm, (a, b.index_fill(1, torch.tensor([9], device="cuda"), torch.inf)), {}
        if columns < 10:
            yield solves.trtri, (a[0, :70, :70],), {"upper": True}
    for n in (5, 13, 41):
        yield (
            _cholesky_gradient,
            (solves.well_conditioned(3, n).to("cuda", dtype), random(dtype, 3, n, n)),
            {},
        )


def lu_calls(dtype):
    for n, columns in [(13, 5), (45, 1), (300, 3)]:
        a, b = lu_ops.operands(tc.solve, n, columns, ((2,), (2,)), dtype, "cuda")
        yield tc.solve_ex, (a.index_fill(0, torch.tensor([1], device="cuda"), torch.nan), b), {}
        yield tc.lu_factor_ex, (a[:, : n // 2],), {}
        yield tc.lu_factor_ex, (a[..., : n // 2],), {}
        if n < 100:
            yield tc.inv, (a,), {}
            yield tc.slogdet, (a,), {}
            wild = torch.tensor([[-(2**31)], [n + 1]], dtype=torch.int32, device="cuda").expand(2, n)
            yield tc.lu_solve, (a, wild, b), {"adjoint": True}


def qr_calls(dtype):
    for count, m, n in [(5, 13, 5), (3, 7, 30), (2, 63, 61), (2, 131, 67), (1, 70, 133), (1, 2100, 35)]:
        a = qr_ops.well_conditioned(count, m, n).to("cuda", dtype)
        yield tc.qr, (a,), {"mode": "complete" if m < 100 else "reduced"}
        yield tc.lstsq, (a, random(dtype, count, m, 3)), {}
        if m > n:
            yield tc.householder_product, tc.geqrf(a), {}
            with tc.accelerate():  # which alone asks for the residuals
                torch.linalg.lstsq(a, random(dtype, count, m, 3))


FAMILIES = {
    "muon_sm90": (take_muon_steps, (F32,), ()),
    "sm90": (product_calls, (BF16, F32), ("sm90_256x256", "sm90_128x256", "sm90_128x128", "sm90_64x64")),
    "sm90_tf32": (tf32_calls, (F32,), ("sm90_256x256", "sm90_64x64")),
    "sm90_float64": (product_calls, (F64,), ("sm90_128x128", "sm90_32x32")),
    "sm90_scores": (product_calls, (BF16, F32), ("sm90_scores",)),
    "sm90_short_k": (short_sum_calls, (BF16, F32), ("sm90_short_k",)),
    "sm90_fp16x3": (product_calls, (F32,), ("sm90_fp16x3",)),
    "sm90_large_forms": (large_form_calls, (BF16,), ("sm90_64x64", "sm90_scores", "sm80_small")),
    "sm80": (product_calls, (BF16, F32, F64), ("sm80_64x64", "sm80_small")),
    "no_copy": (product_calls, (BF16, F64), ("dots", "direct", "sm80_strided_32x32", "sm80_small_16x64")),
    "words": (product_calls, (F32,), ("sm80_words_64x64", "outer", "sm80_dots")),
    "skinny": (skinny_calls, (BF16, F32), ("sm80_skinny",)),
    "few_rows": (few_row_calls, (BF16,), ("few_rows",)),
    "cutlass_sm80": (product_calls, (F64, torch.complex64), ("cutlass_sm80",)),
    "hermitian": (hermitian_calls, (torch.complex64,), ("as_real", "cutlass_sm80")),
    "cutlass_sm90": (product_calls, (F64,), ("cutlass_sm90",)),
    "simt": (product_calls, (F32,), ("simt_128x128", "simt_64x64", "vector", "tiled", "reference")),
    "steps": (product_calls, (F32,), ("tri_naive", "tri_registers", "tri_vectorized", "tri_shared")),
    "attention_sm90": (attention_calls, (BF16, F32), ("sm90",)),
    "attention_sm80": (attention_calls, (BF16, F32), ("sm80", "decode")),
    "attention_products": (stored_attention_calls, (F32, F64), ("products", "decode", "blocks")),
    "attention_simt": (attention_calls, (BF16,), ("softmax", "tiled", "reference")),
    "solves": (solve_calls, (BF16, F64), ("small", "vector", "batched", "resident", "strips", "sm80")),
    "lu": (lu_calls, (F32,), ("small", "blocked", "sm80")),
    "qr": (qr_calls, (F32, F64), ("small", "blocked")),
}


# The sanitizer is slow to start, so quick families share a process. One that changes a setting is last.
_TOGETHER = (
    ("muon_sm90", "sm90_fp16x3", "sm90_scores", "sm90_short_k", "sm90_large_forms"),
    ("sm90_float64", "cutlass_sm90", "sm90_tf32"),
    ("sm80", "words", "skinny", "few_rows", "steps", "simt"),
    ("no_copy", "cutlass_sm80", "hermitian"),
    ("attention_sm80", "attention_products", "attention_simt"),
)
PROCESSES = (*((name,) for name in FAMILIES if not any(name in group for group in _TOGETHER)), *_TOGETHER)


# Only with --exhaustive: the first is never a default, and the others differ little from a family that runs.
_SELDOM = ("steps", "sm90_tf32", "cutlass_sm90")


def run(family, exhaustive):
    if family in _SELDOM and not exhaustive:
        return
    calls, dtypes, kernels = FAMILIES[family]
    unused, choose = set(kernels), Random(0).choice
    # Where all dtypes have the same calls, by default a kernel gets each call in one of them.
    turns = len(dtypes) if calls in (product_calls, solve_calls) and not exhaustive else 1
    for turn, dtype in enumerate(dtypes):
        for index, (op, arguments, options) in enumerate(calls(dtype)):
            served = sorted(set(kernels) & set(tc.explain(op, *arguments, **options).candidates))
            if family == "sm90" and served and not exhaustive:  # whose tiles have many slow programs
                served = [choose(sorted(unused.intersection(served)) or served)]
            else:
                served = [x for x in served if (index + index // 4 + kernels.index(x) - turn) % turns == 0]
            for kernel in served:
                op(*arguments, **options, kernel=kernel)
                unused.discard(kernel)
    torch.cuda.synchronize()
    assert not unused, f"no case ran {unused}"


if __name__ == "__main__":
    for family in sys.argv[1:]:
        if family != "--exhaustive":
            run(family, "--exhaustive" in sys.argv)
