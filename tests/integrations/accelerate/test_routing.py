"""Which calls are taken over, and that they give what PyTorch gives."""

import math

import pytest
import torch

import trimat_cutlass as tc
from tests.support.switch import factor, positive, switch_on, take_small_calls
from trimat_cutlass._bench.case import matmul_precision
from trimat_cutlass._jit.spec import Card, Rates
from trimat_cutlass._products.problem import Structure
from trimat_cutlass.integrations.accelerate import _gradients, _products, _report, _solves, _speed

F16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def meta(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def gram(x):
    return _products.mm(x, x.mT)


def dense(m, n, k, dtype=F32):
    return _products.mm(meta(m, k, dtype=dtype), meta(k, n, dtype=dtype))


def solve(a, b, dtype=F32):
    return _solves.linalg_solve_triangular(meta(*a, dtype=dtype), meta(*b, dtype=dtype), upper=False)


def served(op, rules, tensors, flags, scalars, out):
    return rules.refusal(op.call(tensors, flags, scalars, out)) or op.name


@pytest.mark.parametrize(
    ("card", "call", "outcome"),
    [
        (90, lambda: dense(4096, 2048, 1024), "gemm"),
        (80, lambda: dense(4096, 2048, 1024), "gemm"),
        (90, lambda: dense(256, 128, 512), _report.SMALL),
        (90, lambda: dense(2**16, 4, 2**16), _report.THIN),
        (90, lambda: _products.bmm(meta(2**16, 40, 40), meta(2**16, 40, 50)), _report.THIN),
        (90, lambda: dense(4096, 2048, 1024, F64), _report.DENSE),
        (90, lambda: dense(4096, 2048, 1024, F16), _report.DENSE),
        (89, lambda: dense(4096, 2048, 1024), _report.CARD),
        (100, lambda: dense(4096, 2048, 1024), _report.CARD),
        ("H20", lambda: dense(4096, 2048, 1024), _report.CARD),
        ("H20", lambda: solve((4096, 4096), (4096, 4096)), _report.CARD),
        ("H20", lambda: gram(meta(4096, 4096, dtype=F16)), "syrk"),
        ("H800", lambda: dense(4096, 2048, 1024), "gemm"),
        ("H800", lambda: solve((4096, 4096), (4096, 4096)), "trsm"),
        ("H800", lambda: solve((4096, 4096), (4096, 4096), F64), _report.CARD),
        ("H800", lambda: gram(meta(4096, 4096, dtype=F64)), _report.CARD),
        ("unheard of", lambda: gram(meta(4096, 4096, dtype=F16)), _report.CARD),
        (107, lambda: gram(meta(4096, 4096, dtype=F16)), _report.CARD),
        (110, lambda: gram(meta(4096, 4096, dtype=F16)), _report.CARD),
        (110, lambda: solve((4096, 4096), (4096, 4096)), _report.CARD),
        (100, lambda: solve((4096, 4096), (4096, 4096), F64), "trsm"),
        (89, lambda: gram(meta(4096, 4096)), "syrk"),
        (90, lambda: gram(meta(4096, 4096, dtype=F16)), "syrk"),
        (90, lambda: gram(meta(8192, 4096, dtype=F64).mT), "syrk"),
        (90, lambda: gram(meta(768, 3072, dtype=F16)), _report.SMALL),
        (90, lambda: gram(meta(4096, 4096, dtype=torch.int32)), _report.DTYPE),
        (90, lambda: gram(meta(4096, 4096, dtype=torch.complex128)), "syrk"),
        (90, lambda: dense(4096, 2048, 1024, torch.complex64), "gemm"),
        (90, lambda: dense(4096, 2048, 1024, torch.complex128), _report.DENSE),
        (89, lambda: gram(meta(4096, 4096, dtype=torch.complex128)), _report.CARD),
        (100, lambda: gram(meta(4096, 4096, dtype=F16)), _report.CARD),
        (90, lambda: solve((4096, 4096), (4096, 1), F64), "trsm"),
        (90, lambda: solve((4096, 16, 16), (16, 16)), "trsm"),
        (90, lambda: solve((60, 60), (512, 60, 2)), "trsm"),
        (90, lambda: solve((8, 8), (8, 8)), _report.SMALL),
        (90, lambda: solve((4096, 4096), (4096, 1), F16), _report.DTYPE),
        (90, lambda: solve((4096, 4096), (4096,)), _report.ARGUMENTS),
        (75, lambda: solve((4096, 4096), (4096, 1)), _report.OLD_CARD),
        (90, lambda: callable(_gradients.linalg_cholesky_ex(meta(4096, 4096).requires_grad_())), True),
        (90, lambda: _gradients.linalg_cholesky_ex(meta(20, 20)), _report.SMALL),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does nothing here")
def test_calls_of_real_sizes(card, call, outcome, monkeypatch):
    """A card is an architecture, or the name of one of sm_90."""
    card = (
        Card.typical(card) if isinstance(card, int) else Card.typical(90)._replace(rates=Rates.of(90, card))
    )
    monkeypatch.setattr(_speed, "card_of", lambda device: card)
    for module in (_products, _solves):
        monkeypatch.setattr(module, "serve", served)
    assert call() == outcome


@pytest.fixture
def tf32():
    with matmul_precision("tf32"):
        yield


def test_tf32_leaves_dense_products_to_pytorch_and_solves_exact(switched, tf32):
    a = positive(300, device=switched, dtype=F64)
    weights = torch.randn_like(a)

    def gradient(a):
        a.requires_grad_()
        return torch.autograd.grad(torch.linalg.cholesky(a), a, weights.to(a))[0]

    want = gradient(a.clone())
    with tc.accelerate() as handle:
        a.float() @ a.float()
        assert (gradient(a.float()) - want).norm() < 1e-5 * want.norm()
    assert handle.report().passed == {"mm": {_report.TF32: 1}}


def test_nvidias_override_outranks_pytorchs_leave_to_use_tf32(host_card, tf32, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    a, b = torch.randn(2, 8, 8)
    with tc.accelerate():
        a @ b
    tc.trmm(a, b)
    assert [problem.tf32 for problem in host_card.launched] == [False, False]


def test_only_a_matrix_with_its_own_transpose_is_symmetric(host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    x, c = torch.randn(3, 8, 8), torch.randn(8, 8)
    symmetric = [
        lambda: x[0] @ x[0].mT,
        lambda: x[0, :, :5].mT @ x[0, :, :5],
        lambda: x @ x.mT,
        lambda: x[:1] @ x[:1].mT,
        lambda: torch.addmm(c * math.nan, x[0], x[0].mT, beta=0, alpha=2),
    ]
    others = [
        lambda: x[0] @ x[0],
        lambda: x[0] @ x[1].mT,
        lambda: x[0] @ x[0, :5].mT,
        lambda: x[:2] @ x[::2].mT,
        lambda: x[0, :4] @ x[0, ::2].mT,
        lambda: torch.addmm(c, x[0], x[0].mT),
        lambda: c.clone().addmm_(x[0], x[1], beta=0.5),
        lambda: torch.ones(3, 8, 8).baddbmm_(x, x, alpha=3),
    ]
    for call in (*symmetric, *others):
        want = call()
        host_card.launched.clear()
        with tc.accelerate():
            torch.testing.assert_close(call(), want, check_stride=True)
        assert [p.structure for p in host_card.launched] == [
            Structure.SYMMETRIC if call in symmetric else Structure.DENSE
        ]


def test_a_complex_matrix_with_its_own_adjoint_is_hermitian(host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    z, c = torch.randn(2, 8, 8, dtype=torch.complex64)
    for call, structure, hermitian in (
        (lambda: z @ z.mH, Structure.SYMMETRIC, True),
        (lambda: z.mH @ z, Structure.SYMMETRIC, True),
        (lambda: z.conj() @ z.mH, Structure.SYMMETRIC, False),
        (lambda: z @ z.conj(), Structure.DENSE, False),
        (lambda: torch.addmm(c.mH, z, z.mH, beta=2), Structure.DENSE, False),
    ):
        want = call()
        host_card.launched.clear()
        with tc.accelerate():
            torch.testing.assert_close(call(), want, check_stride=True)
        assert [(p.structure, p.hermitian) for p in host_card.launched] == [(structure, hermitian)]


def ones(*shape, **options):
    return lambda device: torch.ones(shape, device=device, **options)


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (torch.mm, (ones(2, 3), ones(2, 3))),
        (torch.mm, (ones(1, 3, 3), ones(3, 3))),
        (torch.mm, (ones(3, 3), ones(3, 3, dtype=F64))),
        (torch.bmm, (ones(1, 3, 3), ones(2, 3, 3))),
        (torch.addmm, (ones(2, 3, 3), ones(3, 3), ones(3, 3))),
        (torch.addmm, (ones(1, 3, 3), ones(3, 3), ones(3, 3))),
        (torch.addmm, (ones(3, 3, dtype=F64), ones(3, 3), ones(3, 3))),
        (torch.baddbmm, (ones(2, 3, 3), ones(1, 3, 3), ones(1, 3, 3))),
        (torch.Tensor.addmm_, (ones(3), ones(3, 3), ones(3, 3))),
        (lambda a: torch.addmm(a, a, a, alpha=1j), (ones(3, 3),)),
        (lambda a: torch.addmm(a, a, a, alpha=1e300), (ones(3, 3),)),
        (lambda a: torch.mm(a, a, out=a.double()), (ones(3, 3),)),
        (lambda a: torch.mm(a.clone().requires_grad_(), a, out=a.clone()), (ones(3, 3),)),
        (torch.linalg.cholesky, (ones(2, 3),)),
        (torch.linalg.cholesky, (ones(3),)),
        (torch.linalg.cholesky, (ones(3, 3, dtype=F16),)),
        (torch.linalg.cholesky, (ones(3, 3),)),
        (torch.linalg.cholesky, (ones(2, 3, 3, requires_grad=True),)),
        (lambda a: torch.linalg.cholesky_ex(a, check_errors=True), (ones(2, 3, 3),)),
        (torch.cholesky_solve, (ones(3), ones(3, 3))),
        (torch.cholesky_solve, (ones(2, 3, 1), ones(3, 3, 3))),
        (torch.cholesky_solve, (ones(3, 1), ones(3, 3, dtype=F64, requires_grad=True))),
        (torch.cholesky_inverse, (ones(2, 3),)),
        (lambda a, b: torch.linalg.solve_triangular(a, b, upper=True, left=False), (ones(3, 3), ones(3, 2))),
    ],
)
def test_exceptions_are_pytorchs(function, operands, switched):
    operands = [make(switched) for make in operands]
    with pytest.raises(RuntimeError) as want:
        function(*operands)
    with tc.accelerate(), pytest.raises(RuntimeError) as got:
        function(*operands)
    assert (got.type, str(got.value)) == (want.type, str(want.value))


def test_what_pytorch_does_not_read_is_not_read(switched):
    a, nan = positive(9, device=switched), torch.full((9, 9), math.nan, device=switched)
    lower, mask = a.tril() + nan.triu(1), torch.full_like(a, -math.inf).triu(1)

    def calls():
        return (
            torch.addmm(a, nan, a, alpha=0),
            torch.addmm(nan, a, a, beta=0),
            torch.addmm(mask, a, a),
            torch.linalg.cholesky(lower),
            torch.linalg.cholesky(lower.mT, upper=True),
            torch.linalg.solve_triangular(lower, a, upper=False),
            torch.cholesky_solve(a, lower),
        )

    want = calls()
    with tc.accelerate():
        torch.testing.assert_close(calls(), want, equal_nan=True)


def results_and_gradients(function, *operands):
    operands = [x.detach().requires_grad_() for x in operands]
    result = function(*operands)
    weights = torch.linspace(0, result.numel(), result.numel(), dtype=F64).sin().view(result.shape)
    return result, *torch.autograd.grad(result, operands, weights.to(result))


def solves(order, columns, upper, batch, **options):
    """With a shared triangle and with a shared right-hand side."""
    shared, each = factor(order, upper=upper, **options), factor(*batch, order, upper=upper, **options)
    b = torch.randn(*batch, order, columns, **options)
    triangular = torch.linalg.solve_triangular
    return [
        (lambda a: torch.linalg.cholesky(a, upper=upper), positive(*batch, order, **options)),
        (lambda a: torch.cholesky_inverse(a, upper), each),
        (lambda a, b: triangular(a, b, upper=upper), shared, b),
        (lambda a, b: triangular(a, b, upper=upper, left=False, unitriangular=True), each, b.mT),
        (lambda a, b: torch.cholesky_solve(b, a, upper), shared, b),
        (lambda a, b: torch.cholesky_solve(b, a, upper), each, b[(0,) * len(batch)]),
    ]


def assert_as_accurate_as_pytorch(function, *operands):
    exact = results_and_gradients(function, *(x.double() for x in operands))
    plain = results_and_gradients(function, *operands)
    with tc.accelerate() as handle:
        ours = results_and_gradients(function, *operands)
    assert handle.report().taken
    for got, theirs, want in zip(ours, plain, exact, strict=True):
        assert (got.shape, got.stride(), got.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
        least = {F16: 0, F32: 2e-6, F64: 1e-13}[got.dtype] * want.abs().max()
        assert (got - want).abs().max() <= max(4 * (theirs - want).abs().max(), least)
    return handle.report()


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("columns", "batch"), [(1, (2,)), (11, ())])
def test_the_kernels_write_pytorchs_layouts(columns, batch, upper, host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    take_small_calls(monkeypatch)
    for call in solves(9, columns, upper, batch):
        assert_as_accurate_as_pytorch(*call)


@pytest.mark.parametrize("jitter", [1e-1, 1e-4])
def test_the_gradient_of_an_ill_conditioned_factor(jitter, switched):
    points = torch.linspace(0, 1, 300, device=switched)
    a = (-((points - points[:, None]) / 0.1).square() / 2).exp() + jitter * torch.eye(300, device=switched)
    assert_as_accurate_as_pytorch(torch.linalg.cholesky, a)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("order", "columns", "upper", "batch", "dtype"),
    [
        (4096, 1, False, (), F32),
        (2501, 2600, True, (), F32),
        (2304, 64, False, (), F64),
        (130, 3, True, (300,), F64),
    ],
)
def test_large_solves(order, columns, upper, batch, dtype):
    for call in solves(order, columns, upper, batch, device="cuda", dtype=dtype):
        assert any("gradient" in name for name in assert_as_accurate_as_pytorch(*call).taken)


@pytest.mark.gpu
def test_large_products(monkeypatch):
    switch_on(torch.device("cuda"), monkeypatch)
    x, weight = torch.randn(4, 1000, 1023, device="cuda"), torch.randn(2048, 1023, device="cuda")
    assert_as_accurate_as_pytorch(torch.nn.functional.linear, x, weight, weight[:, 0].contiguous())
    assert_as_accurate_as_pytorch(torch.matmul, x, x.flip(0).mT)
    for dtype in (F16, F32, F64):
        x = torch.randn(4096, 4096, device="cuda", dtype=dtype)
        assert_as_accurate_as_pytorch(lambda x: x @ x.mT, x)


def test_the_report_is_a_table(switched):
    x = torch.ones(2, 2, device=switched)
    with tc.accelerate() as handle:
        for a in (x, x, x.double(), x.double(), x[:0, :0]):
            a @ a
        torch.linalg.cholesky_ex(x)
    assert str(handle.report()).splitlines() == [
        "operation           taken over   passed on  why",
        "linalg_cholesky_ex           1           0",
        "mm                           2           3  "
        "a dense product gains only in float32 (2); too small to gain (1)",
    ]
