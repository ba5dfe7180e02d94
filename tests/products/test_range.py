"""The ends of the number range, values that a row does not see, and sums that would lean low.

test_kernels.py runs every kernel and layout on small integers with NaN, Inf and extreme scales.
"""

import pytest
import torch

import trimat_cutlass as tc
from tests.support.product_ops import INF, NAN

F32 = torch.float32
REAL = [torch.bfloat16, torch.float16, F32, torch.float64]
ON_TENSOR_CORES = [None, "sm80", "sm80_strided", "cutlass_sm80"]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_a_row_is_not_touched_by_a_value_that_it_does_not_see(target, dtype, value):
    a, b = torch.ones(2, 200, 200, dtype=dtype, device=target)
    b[150] = value
    expected = torch.arange(1.0, 201)[:, None].repeat(1, 200)
    expected[150:] = value
    assert_same(tc.trmm(a, b), expected)
    assert_same(tc.trmm(a, b.mT, upper=True, left=False), expected.mT)
    assert_same(tc.trmm(a, b.flip(0), upper=True, unitriangular=True), expected.flip(0))
    expected = torch.arange(1.0, 201)[:, None] - torch.arange(200)
    expected[150] = value
    assert_same(tc.trtrmm(b, a), expected.tril())


def test_a_gradient_is_not_touched_by_a_key_that_its_query_does_not_see(target):
    q, k = torch.ones(2, 80, 8, device=target)
    k[70] = NAN
    scores = tc.causal_scores(q.requires_grad_(), k, scale=1)
    expected = torch.arange(1.0, 81)[:, None].repeat(1, 8)
    expected[70:] = NAN
    assert_same(torch.autograd.grad(scores, q, torch.ones_like(scores))[0], expected)


@pytest.mark.parametrize("size", [2.0**20, 2.0**-30])
@pytest.mark.parametrize("op", [tc.gemm, tc.trmm, tc.gemmt, tc.trtrmm], ids=lambda op: op.__name__)
def test_the_gradient_of_a_float32_result_is_scaled_before_it_is_rounded_to_float16(target, op, size):
    def gradients(dtype):
        inputs = [torch.ones(8, 8, dtype=dtype, device=target, requires_grad=True) for _ in range(2)]
        result = op(*inputs, alpha=1 / size, out_dtype=F32)
        return torch.stack(torch.autograd.grad(result, inputs, torch.full_like(result, size)))

    assert_same(gradients(torch.float16), gradients(F32).cpu())
    assert gradients(torch.float16).max() == 8


def pair(draw, m=1024, n=1024, k=1024):
    return draw(m, k, device="cuda"), draw(k, n, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ON_TENSOR_CORES)
def test_overflow_is_inf(kernel):
    a, b = (1 + x for x in pair(torch.rand))
    assert (tc.gemm(a * 1e21, b * 1e22, kernel=kernel) == INF).all()
    a[5, 7], b[9, 3] = -INF, -INF
    expected = (a.double() * 1e30) @ b.double()
    assert torch.equal(tc.gemm(a * 1e30, b, kernel=kernel).isneginf(), expected.isneginf())
    assert tc.verify(tc.gemm, a * 1e30, b, kernel=kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ON_TENSOR_CORES)
def test_every_scale_keeps_its_digits(kernel):
    """The rows run through all of float32's exponents, so the sums pass each threshold of 3xTF32."""
    a, b = pair(torch.randn, m=280, n=256, k=256)
    a = (a.double() * torch.exp2(torch.arange(-152, 128, device="cuda").double() - 2)[:, None]).float()
    for x, y in [(a, b * 2.0**-6), (a[:150], b * 1e30), (a.abs(), b.abs() / 512), (b.mT * 2.0**-6, a.mT)]:
        exact, magnitude = x.double() @ y.double(), x.double().abs() @ y.double().abs()
        error = (tc.gemm(x, y, kernel=kernel) - exact).abs()
        assert (error <= 2**-20 * magnitude + 2**-144).all()


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-38, 1e-42])
@pytest.mark.parametrize("kernel", ON_TENSOR_CORES)
def test_tiny_operands_keep_their_digits(kernel, scale):
    a, b = pair(torch.randn)
    a, b = (a.double() * scale).float(), b * 1e30
    exact = a.double() @ b.double()
    assert (tc.gemm(a, b, kernel=kernel) - exact).abs().max() <= 1e-6 * exact.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("kernel", ON_TENSOR_CORES)
def test_nan_with_only_low_bits_stays_nan(matmul, kernel, precision):
    matmul.fp32_precision = precision
    a, b = pair(torch.randn, n=512)
    a.view(torch.int32)[-1, 3] = b.view(torch.int32)[5, -1] = 0x7F800001
    expected = torch.zeros(1024, 512, dtype=torch.bool, device="cuda")
    expected[-1], expected[5:, -1] = True, True
    result = tc.trmm(a, b, kernel=kernel)
    assert torch.equal(result.isnan(), expected) and not result.isinf().any()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, "sm80", "sm80_small"])
def test_a_short_sum_of_squares_does_not_lean_low(kernel):
    x = torch.randn(4096, 64, device="cuda")
    exact = x.double().square().sum(1)
    lean = (tc.gemm(x, x.clone().mT, kernel=kernel).diagonal() / exact - 1).mean()
    assert lean.abs() < 2**-24


@pytest.mark.gpu
def test_the_distance_of_a_point_to_itself_under_the_switch():
    x = torch.randn(4096, 64, device="cuda")
    plain = torch.cdist(x, x.clone()).diagonal().mean()
    with tc.accelerate() as switch:
        assert torch.cdist(x, x.clone()).diagonal().mean() <= 2 * plain
    assert sum(switch.report().taken.values()) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "m", "n", "kernel"),
    [
        (tc.syrk, 2304, 2304, None),
        (tc.syrk, 256, 256, None),
        (tc.gemm, 2048, 2048, None),
        (tc.gemm, 2048, 2048, "sm80"),
        (tc.gemm, 2048, 2048, "cutlass_sm80"),
        (tc.gemm, 1024, 2048, "sm80_strided"),
        (tc.gemm, 8, 8448, "few_rows"),
        (tc.gemm, 512, 512, "sm80_dots"),
    ],
)
def test_a_long_sum_does_not_drift(op, m, n, kernel):
    """The results are large enough that k is not split, and so repeat a few rows."""
    few = torch.rand(8, 2**18 - 1000, device="cuda").bfloat16()
    exact = few.double() @ few.double().mT
    a = few.repeat(m // 8, 1)
    operands = (a,) if op is tc.syrk else (a, few.mT.repeat(1, n // 8))
    result = op(*operands, out_dtype=F32, kernel=kernel)
    assert (result / exact.repeat(m // 8, n // 8) - 1).abs().max() < 1e-4


@pytest.mark.parametrize("out_dtype", [torch.float16, F32], ids=str)
@pytest.mark.parametrize("op", ["syrk", "lower", "upper"])
def test_a_float16_gradient_plus_its_mirror_image_does_not_overflow(target, op, out_dtype):
    def gradients(dtype, device, **options):
        a, b, c = (torch.ones(4, 4, dtype=dtype, device=device, requires_grad=True) for _ in range(3))
        options |= {"alpha": 1 / 16, "beta": 1 / 4}
        if op == "syrk":
            leaves, result = (a, c), tc.syrk(a, c, **options)
        else:
            leaves, result = (a, b, c), tc.gemmt(a, b, c, upper=op == "upper", mirror=True, **options)
        return torch.autograd.grad(result, leaves, torch.full_like(result, 49152))

    found = gradients(torch.float16, target, out_dtype=out_dtype)
    for actual, expected in zip(found, gradients(torch.float64, target), strict=True):
        assert_same(actual, expected.cpu())
