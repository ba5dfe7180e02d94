"""What only cards unlike the H100 get by default: forced on the card at hand, and run on the CPU."""

import collections
import functools
import math
import random
from types import SimpleNamespace

import pytest
import torch

import trimat_cutlass as tc
from tests.products.test_kernels import (
    FEWEST_CASES,
    HOPPER,
    assert_all_right,
    launch,
    multiplications,
    problem,
    served,
)
from tests.support.exhaustive import some
from tests.support.product_cases import DENSE, OPERAND, Case, general_cases
from tests.support.product_ops import CASES, NAN, assert_same, integers, make, plain, wide
from trimat_cutlass._cli import catalogue
from trimat_cutlass._jit import driver
from trimat_cutlass._jit import launch as launcher
from trimat_cutlass._jit.spec import Card, Rates
from trimat_cutlass._jit.toolchain import compile_program
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._products.kernels import panels
from trimat_cutlass._torch import call_cache

BF16, F32 = torch.bfloat16, torch.float32
SLOW_FLOAT64 = Rates(slow_float64=True)


def card_at_hand():
    return Card.of_device(torch.cuda.current_device())


def card_named(monkeypatch, name, capability):
    major, minor = divmod(capability, 10)
    sizes = {"multi_processor_count": 78, "shared_memory_per_block_optin": 227 * 1024}
    device = SimpleNamespace(name=f"NVIDIA {name}", major=major, minor=minor, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    return Card.of_device(0)


@pytest.mark.parametrize(
    ("name", "capability", "facts"),
    [
        ("A100-SXM4-80GB", 80, "known fast_tf32"),
        ("GeForce RTX 3090", 86, "known slow_tf32 slow_float64"),
        ("L40S", 89, "known slow_float64"),
        ("H100 80GB HBM3", 90, "known fast_tf32"),
        ("H100 80GB HBM3 MIG 1g.10gb", 90, "known fast_tf32"),
        ("H200", 90, "known fast_tf32"),
        ("GH200 480GB", 90, "known fast_tf32"),
        ("H800 PCIe", 90, "known fast_tf32 slow_float64"),
        ("H20", 90, "known slow_tf32 slow_float64"),
        ("H20-3e", 90, "known slow_tf32 slow_float64"),
        ("Graphics Device", 90, "slow_float64"),
        ("B200", 100, "known slow_mma_sync"),
        ("B300 SXM6 AC", 103, "known slow_mma_sync slow_float64"),
        ("Graphics Device", 107, "known slow_mma_sync slow_float64"),
        ("Thor", 110, "known slow_mma_sync slow_float64"),
        ("GeForce RTX 5090", 120, "known slow_tf32 slow_float64"),
        ("Graphics Device", 130, "slow_float64"),
    ],
)
def test_a_card_knows_its_rates(monkeypatch, name, capability, facts):
    rates = card_named(monkeypatch, name, capability).rates
    assert {fact for fact, holds in rates._asdict().items() if holds} == set(facts.split())


@pytest.mark.parametrize(("name", "kernel"), [("H20", "simt"), ("H200", "sm90"), ("H800", "sm90")])
def test_float32_on_hopper_goes_by_the_card_s_name(monkeypatch, name, kernel):
    card = card_named(monkeypatch, name, 90)
    assert PRODUCTS.choose(problem(Case(F32, OPERAND, 4096, 4096, 4096)), card).kernel.startswith(kernel)
    assert PRODUCTS.choose(problem(Case(BF16, OPERAND, 4096, 4096, 4096)), card).kernel.startswith("sm90")


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 103, 107, 110, 120])
def test_simt_and_panels_are_the_default_only_where_they_win(capability):
    def default(dtype, size, **options):
        case = Case(dtype, OPERAND, size, size, size, **options)
        return PRODUCTS.choose(problem(case), Card.typical(capability)).kernel.partition("_")[0]

    assert (default(F32, 4096) == "simt") == (capability in (86, 89, 120))
    assert (default(BF16, 8192) == "panels") == (capability in (100, 103, 107, 110))
    others = default(F32, 8192, tf32=True), default(BF16, 1024), default(torch.float64, 8192)
    assert not {"simt", "panels"} & set(others)


def test_explain_says_that_pytorch_multiplies_the_panels():
    a = torch.empty(8192, 8192, dtype=BF16, device="meta")
    plan = tc.explain(tc.trmm, a, a, arch="sm_100")
    assert (plan.kernel, plan.source) == ("panels", "") and "PyTorch" in plan.reason


def _some(cases, count):
    return random.Random(0).sample(cases, count)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["simt_128x128", "simt_64x64"])
def test_the_threads_of_simt_compute_the_product(host_threads, kernel):
    cases = [case for case in general_cases(F32) if multiplications(case) < 2e7 and not case.tf32]
    cases = [case for case in cases if math.prod(torch.broadcast_shapes(*case.batches)) < 10]
    cases = _some(cases, 80) + [case for case in cases if case.b_upper is not None]
    cases += [Case(F32, OPERAND, 300, 300, 300, upper=upper, b_upper=True) for upper in (False, True)]
    cases.append(Case(F32, OPERAND, 300, 4200, 12, diagonal=-150))  # tiles in groups of rows
    assert_all_right(cases, "cpu", functools.partial(launch, kernel, HOPPER))


def test_simt_sums_in_two_levels(host_threads):
    host_threads.card = HOPPER._replace(sm_count=1, shared_bytes=32 * 1024)  # so k stays whole
    a, b = torch.rand(8, 16384), torch.rand(16384, 8)
    exact = a.double() @ b.double()
    assert ((tc.gemm(a, b, kernel="simt") - exact).abs() < 2**-20 * exact).all()
    assert len(host_threads.planned[0].launches) == 1


@pytest.fixture
def many_panels(monkeypatch):
    monkeypatch.setattr(panels, "_PANEL_MULTIPLICATIONS", 1)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=str)
def test_panels_mean_the_product(host_card, many_panels, monkeypatch, dtype):
    monkeypatch.setattr(panels, "_ALIGNMENT", 16)
    cases = [case for case in general_cases(dtype) if multiplications(case) < 3e6]
    assert_all_right(
        some(served("panels", cases, HOPPER)), "cpu", functools.partial(launch, "panels", HOPPER)
    )


@pytest.mark.gpu
def test_many_panels_match_float64(many_panels):
    cases = _some(list(served("panels", general_cases(BF16), HOPPER)), 150)
    assert_all_right(cases, "cuda", functools.partial(launch, "panels", card_at_hand()))


@pytest.fixture(params=["host_card", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_or_host(request):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("host_card")
    return "cpu"


@pytest.mark.parametrize(("op", "shapes", "options"), CASES)
def test_every_operation_runs_in_panels(gpu_or_host, op, shapes, options):
    inputs = make(shapes, BF16, gpu_or_host)
    expected = plain(op)(*map(wide, inputs), **options)
    assert_same(op(*inputs, **options, kernel="panels"), expected)
    out = torch.full(expected.shape, NAN, device=gpu_or_host)
    assert tc.verify(op, *inputs, **options, out=out, out_dtype=F32, kernel="panels")
    assert_same(out, expected)


def test_panels_scale_before_they_round(gpu_or_host):
    a = torch.full((8, 8), 256.0, dtype=torch.float16, device=gpu_or_host)
    assert_same(tc.trmm(a, a, alpha=2.0**-16, kernel="panels"), torch.arange(1, 9)[:, None].expand(8, 8))


@pytest.mark.parametrize("value", [NAN, math.inf])
def test_panels_keep_a_value_from_what_does_not_see_it(gpu_or_host, many_panels, value):
    a, b = torch.ones(2, 300, 300, dtype=BF16, device=gpu_or_host)
    rows, cols = torch.arange(300.0)[:, None], torch.arange(300.0)
    b[250, 3] = value
    expected = torch.where((rows >= 250) & (cols == 3), value, rows + 1)
    found = tc.trmm(a, b, out_dtype=F32, kernel="panels")
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    a[201, 140] = value
    expected = (rows - cols + 1).clamp(min=0)
    expected[250:, 3] = expected[201, :141] = value
    found = tc.trtrmm(a, b, out_dtype=F32, kernel="panels")
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", [tc.trmm, tc.gemm])
def test_panels_sum_in_float32_where_pytorch_may_sum_in_float16(gpu_or_host, op):
    a = integers(600, 600, dtype=torch.float16, device=gpu_or_host).abs() + 3
    try:
        for allowed in (False, True, False):  # one plan serves them all
            torch.backends.cuda.matmul.allow_fp16_accumulation = allowed
            assert_same(op(a, a, out_dtype=F32, kernel="panels"), plain(op)(wide(a), wide(a)))
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_pytorch_gets_no_sum_that_would_drift(host_card, monkeypatch):
    lengths, bmm = [], torch.bmm
    monkeypatch.setattr(
        torch, "bmm", lambda a, b, **options: lengths.append(b.shape[1]) or bmm(a, b, **options)
    )
    a = integers(8, 20000, dtype=BF16, device="cpu")
    assert_same(tc.gemm(a, a.mT, out_dtype=F32, kernel="panels"), wide(a) @ wide(a).mT)
    assert lengths == [8192, 8192, 3616]


@pytest.mark.gpu
def test_a_long_sum_in_panels_does_not_drift():
    a = torch.rand(2048, 2**18, dtype=BF16, device="cuda")
    found = tc.gemm(a, a.mT, out_dtype=F32, kernel="panels")[:8, :8]
    torch.testing.assert_close(found.double(), a[:8].double() @ a[:8].double().mT, rtol=1e-4, atol=0)


@pytest.mark.exhaustive
def test_the_kernel_that_mends_panels_is_precompiled():
    card, calls = Card.typical(100), catalogue.calls(catalogue.Precision(BF16, BF16))
    launches = catalogue.launches([call for call in calls if call.op == "trmm"][:4], card, "panels")
    assert {program.entry for program in launches} == {"trimat_mend_panels"}
    assert all(compile_program(program, card.arch).code for program in launches)


def test_panels_may_overwrite_their_operands(gpu_or_host, many_panels):
    a, b = make([(300, 300)] * 2, F32, gpu_or_host)
    expected = wide(a).tril() @ wide(b)
    assert_same(tc.trmm(a, b, out=b, kernel="panels"), expected)
    memory = integers(301, 300, dtype=F32, device=gpu_or_host)
    expected = wide(a) @ wide(a) + wide(memory[:-1])
    assert_same(tc.gemm(a, a, memory[:-1], out=memory[1:], kernel="panels"), expected)


@pytest.mark.gpu
def test_panels_replay_in_a_graph(many_panels):
    a = integers(520, 520, dtype=BF16, device="cuda")

    def products():
        return tc.trmm(a, a, unitriangular=True, kernel="panels"), tc.gemmt(a, a, fill=1.0, kernel="panels")

    products()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = products()
    x = wide(a.copy_(integers(520, 520)))
    graph.replay()
    assert_same(results[0], plain(tc.trmm)(x, x, unitriangular=True))
    assert_same(results[1], plain(tc.gemmt)(x, x, fill=1.0))


@pytest.fixture(params=["host_threads", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_slow_float64(request, monkeypatch):
    """A device whose card says that its float64 is slow."""
    on_gpu = request.param == "cuda"
    if not on_gpu:
        request.getfixturevalue("host_threads")
    card = (card_at_hand() if on_gpu else HOPPER)._replace(rates=SLOW_FLOAT64)
    monkeypatch.setattr(call_cache, "card_of", lambda device: card)
    call_cache.clear()
    yield "cuda" if on_gpu else "cpu"
    call_cache.clear()


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("vector", F32), ("vector", torch.complex64), ("tiled", F32)], ids=str
)
def test_compensated_sums_keep_what_float32_loses(with_slow_float64, kernel, dtype):
    # Terms this far apart meet only in the totals. For `vector`, some are in one part and some are not.
    a = torch.zeros(3, 2**16, dtype=dtype, device=with_slow_float64)
    a[0, [0, 2**15, 2**16 - 1]] = a[1, [0, 16, 32]] = a.new_tensor([2.0**30, 1, -(2.0**30)])
    a[2, 5] = math.inf
    b = torch.ones_like(a[:1]).mT
    assert "kCompensated = true" in tc.explain(tc.gemm, a, b, kernel=kernel).source
    result = tc.gemm(a, b, kernel=kernel)[:, 0].tolist()
    assert result[:2] == [1, 1] and (dtype.is_complex or result[2] == math.inf)


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("vector", F32), ("vector", torch.complex64), ("vector", BF16), ("tiled", F32), ("sm80", F32)],
    ids=str,
)
def test_compensated_programs_do_no_float64_arithmetic(kernel, dtype):
    case = Case(dtype, DENSE, 8, 8, 2**16)
    for card, uses_float64 in ((Card.typical(86), False), (Card.typical(80), True)):
        launches = PRODUCTS.choose(problem(case), card, kernel).plan.launches
        launches = launches[kernel == "sm80" :]  # the engine keeps no totals, and recomputes in float64
        code = b"".join(compile_program(x.program, card.arch, "ptx").code for x in launches)
        assert any(f"{name}.f64".encode() in code for name in ("add", "mul", "fma.rn")) == uses_float64


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "dtype"), [("vector", F32), ("vector", BF16), ("sm80", F32)], ids=str)
def test_compensated_sums_match_float64(kernel, dtype):
    card = card_at_hand()._replace(rates=SLOW_FLOAT64)
    cases = [case for case in general_cases(dtype) if case.k > 256 and min(case.m, case.n) > 1]
    cases = [case for case in served(kernel, cases, card) if not (case.tf32 or case.wide)]
    assert len(cases) >= FEWEST_CASES
    assert_all_right(cases, "cuda", functools.partial(launch, kernel, card))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["sm80_64x64", "sm80_128x128"])
def test_the_float64_instruction_of_ampere_runs_through_ptx(monkeypatch, kernel):
    """Compiled for Hopper itself, the kernel would use that card's larger instruction."""
    loaded = []

    def ptx(program, arch):
        loaded.append(compile_program(program, "sm_80", "ptx").code)
        return loaded[-1] + b"\0"

    monkeypatch.setattr(driver.POOL, "cubin", ptx)
    monkeypatch.setattr(launcher, "load_kernel", functools.cache(driver.load_kernel.__wrapped__))
    card = card_at_hand()._replace(capability=80)
    assert_all_right(ampere_cases(kernel, card), "cuda", functools.partial(launch, kernel, card))
    assert any(b"m8n8k4" in code for code in loaded) and not any(b"m16n8k4" in code for code in loaded)


def ampere_cases(kernel, card):
    """Those that need one program alone, and the most common one."""
    works = {case: PRODUCTS.choose(problem(case), card, kernel).plan for case in general_cases(torch.float64)}
    programs = {case: work.main.program for case, work in works.items() if len(work.launches) == 1}
    ((common, count),) = collections.Counter(programs.values()).most_common(1)
    assert count >= FEWEST_CASES
    return [case for case, program in programs.items() if program == common]
