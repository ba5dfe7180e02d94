"""QR and least squares under the switch: what is taken over, and PyTorch's results from the kernels."""

import pytest
import torch
from torch import linalg

import trimat_cutlass as tc
from tests.support.qr_ops import F32, F64, as_tuple, well_conditioned
from tests.support.solve_ops import assert_close
from tests.support.switch import switch_on
from trimat_cutlass._jit.spec import Card
from trimat_cutlass.integrations.accelerate import _plans, _qr, _report, _speed

CALLS = {
    "reduced": lambda a, b: linalg.qr(a),
    "complete": lambda a, b: linalg.qr(a, "complete"),
    "r": lambda a, b: linalg.qr(a, "r"),
    "geqrf": lambda a, b: torch.geqrf(a),
    "orgqr": lambda a, b: torch.orgqr(a[..., :3] / 4, b[..., 0, :].tanh() / 4),
    "lstsq": lambda a, b: linalg.lstsq(a, b, driver="gels"),
    "vectors": lambda a, b: linalg.lstsq(a, b[..., 0], rcond=0.5, driver="GELS"),
    "one vector": lambda a, b: linalg.lstsq(a[0], b[0, :, 0], driver="gels"),
    "shared": lambda a, b: linalg.lstsq(a[:1], b, driver="gels"),
}


@pytest.fixture
def on_kernels(hopper, monkeypatch):
    switch_on(hopper, monkeypatch)
    return hopper


@pytest.mark.parametrize("name", CALLS)
def test_values_shapes_and_strides_are_pytorchs(name, on_kernels):
    for m, n in [(9, 4), (4, 4), (4, 7), *[(400, 150), (150, 150), (90, 200)] * (on_kernels.type == "cuda")]:
        a, b = well_conditioned(2, m, n).to(on_kernels, F32), torch.randn(2, m, 3, device=on_kernels)
        plain, exact = (as_tuple(CALLS[name](a.to(dtype), b.to(dtype))) for dtype in (F32, F64))
        with tc.accelerate() as handle:
            found = as_tuple(CALLS[name](a, b))
        assert sum(handle.report().taken.values()) == 1
        for x, y, value in zip(found, plain, exact, strict=True):
            assert (x.shape, x.dtype, x.stride(), x._is_view()) == (
                y.shape,
                y.dtype,
                y.stride(),
                y._is_view(),
            )
            if x.numel():
                assert_close(x, value, (m, n))


@pytest.mark.parametrize("shape", [(300, 2, 1), (6, 5, 110), (36, 33, 1)], ids=str)
def test_the_residuals_of_long_columns_and_of_many_terms_pass_verify(shape, on_kernels, monkeypatch):
    m, n, columns = shape
    m *= 1 + 300 * (on_kernels.type == "cuda")
    a, b = well_conditioned(m, n).to(on_kernels, F32), torch.randn(m, columns, device=on_kernels)
    exact = linalg.lstsq(a.double(), b.double(), driver="gels").residuals
    monkeypatch.setenv("TRIMAT_VERIFY", "1")
    with tc.accelerate(matmul=False) as handle:
        assert_close(linalg.lstsq(a, b, driver="gels").residuals, exact)
    assert handle.report().taken["linalg_lstsq"] == 1


@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize("shape", [(4, 40, 16), (1, 300, 8), (1, 8, 40)], ids=str)
def test_a_deficient_rank_gets_pytorchs_own_answer(shape, fill, on_kernels):
    def outcome():
        try:
            return linalg.lstsq(a, a[..., :1] + 1, driver="gels").solution.nan_to_num().tolist()
        except linalg.LinAlgError as error:
            return str(error)

    a = torch.full(shape, float(fill), device=on_kernels)
    want = outcome()
    with tc.accelerate() as handle:
        assert outcome() == want
    assert handle.report().passed["linalg_lstsq"] == {_report.DEFICIENT: 1}


def test_out_may_be_the_input_and_large_temporaries_are_not_made(switched, monkeypatch):
    a = well_conditioned(2, 5, 3).to(switched)
    (q, r), x = linalg.qr(a), a.clone()
    with tc.accelerate() as handle:
        assert_close(linalg.qr(x, out=(x, r.new_empty(0))).Q, q)
        monkeypatch.setattr(_qr, "MOST_TEMPORARY_BYTES", a.nbytes)
        assert torch.equal(linalg.qr(a, out=(x, r.clone())).Q, q)
    report = handle.report()
    assert (report.taken, report.passed) == ({"linalg_qr": 1}, {"linalg_qr": {_report.MEMORY: 1}})


def test_a_plan_may_have_the_copy_that_pytorch_makes(host_card, monkeypatch):
    switch_on(torch.device("cpu"), monkeypatch)
    host_card.skip_kernels()
    a = torch.ones(2**14, 2**7)
    monkeypatch.setattr(_plans, "MOST_WORKSPACE_BYTES", a.nbytes - 1)
    with tc.accelerate() as handle:
        linalg.qr(a, "r")
    assert handle.report().taken == {"linalg_qr": 1}


def meta(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("capability", "call", "outcome"),
    [
        (90, lambda: _qr.linalg_qr(meta(4096, 4096)), "qr"),
        (90, lambda: _qr.linalg_qr(meta(1024, 32, 16, dtype=F64), "complete"), "qr"),
        (90, lambda: _qr.geqrf(meta(64, 8, 6)), "geqrf"),
        (90, lambda: _qr.linalg_qr(meta(2, 2)), "qr"),
        (90, lambda: _qr.linalg_qr(meta(4096, 4096, dtype=torch.complex64)), _report.DTYPE),
        (90, lambda: _qr.linalg_qr(meta(4096, 4096), "full"), _report.ARGUMENTS),
        (90, lambda: _qr.linalg_qr(meta(4096)), _report.ARGUMENTS),
        (90, lambda: _qr.householder_product(meta(2, 99, 99), meta(99)), _report.ARGUMENTS),
        (90, lambda: _qr.linalg_lstsq(meta(65536, 1024), meta(65536)), "lstsq"),
        (90, lambda: _qr.linalg_lstsq(meta(2, 99, 99), meta(99)), _report.ARGUMENTS),
        (90, lambda: _qr.linalg_lstsq(meta(99, 99), meta(99), driver="gelsd"), _report.ARGUMENTS),
        (89, lambda: _qr.linalg_qr(meta(4096, 4096)), _report.CARD),
    ],
)
def test_calls_of_real_sizes(capability, call, outcome, monkeypatch):
    def served(op, rules, tensors, flags, scalars, out):
        return rules.refusal(op.call(tensors, flags, scalars, out)) or op.name

    monkeypatch.setattr(_speed, "card_of", lambda device: Card.typical(capability))
    monkeypatch.setattr(_qr, "serve", served)
    assert call() == outcome


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["reduced", "r", "geqrf", "lstsq"])
@pytest.mark.parametrize(
    "shape", [pytest.param((8191, 8191), marks=pytest.mark.exhaustive), (400_000, 255)], ids=str
)
def test_large_calls_take_little_more_memory_than_pytorchs(name, shape, monkeypatch):
    def peak():
        torch.cuda.reset_peak_memory_stats()
        CALLS[name](a, a[:, :3])
        return torch.cuda.max_memory_allocated()

    switch_on(torch.device("cuda"), monkeypatch)
    a = torch.randn(shape, device="cuda").fill_diagonal_(1000)
    pytorchs = peak()
    with tc.accelerate() as handle:
        assert peak() <= pytorchs + 256e6
    assert handle.report().taken, handle.report()
