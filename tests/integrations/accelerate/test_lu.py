"""LU under the switch. Random programs and PyTorch's samples cover its values and gradients."""

import functools

import pytest
import torch
from torch import linalg

import trimat_cutlass as tc
from tests.support.exhaustive import only_exhaustive
from tests.support.switch import switch_on, take_small_calls
from trimat_cutlass._jit.spec import Card
from trimat_cutlass.integrations.accelerate import _lu, _plans, _report, _speed

aten = torch.ops.aten


@pytest.fixture
def on_kernels(hopper, monkeypatch):
    switch_on(hopper, monkeypatch)
    take_small_calls(monkeypatch)
    return hopper


def general(*shape, device, dtype=torch.float32):
    """Its pivots are clear, and are not on the diagonal."""
    return (torch.rand(shape, dtype=dtype) / shape[-1] + 2 * torch.eye(*shape[-2:])).roll(2, -2).to(device)


def by_rows(x):
    return x.new_full(x.shape, 7)


# What is taken over, and a call on `a` of 2 x 3 matrices, their factors, and `b`.
CALLS = {
    "factors": ("linalg_lu_factor_ex", lambda a, f, b: linalg.lu_factor_ex(a[..., :4])),
    "factors by rows": ("linalg_lu_factor_ex", lambda a, f, b: linalg.lu_factor(a, out=(*map(by_rows, f),))),
    "lu": ("linalg_lu_factor_ex", lambda a, f, b: linalg.lu(a[..., :4, :])),
    "det": ("linalg_det", lambda a, f, b: aten._linalg_det(a)),
    "det into out": ("linalg_lu_factor_ex", lambda a, f, b: linalg.det(a, out=a.new_empty(0))),
    "slogdet": ("linalg_slogdet", lambda a, f, b: aten._linalg_slogdet(a[0, 0])),
    "slogdet by columns": ("linalg_slogdet", lambda a, f, b: aten._linalg_slogdet(a.mT)),
    "adjoint": ("linalg_lu_solve", lambda a, f, b: linalg.lu_solve(*f, b[0], adjoint=True)),
    "right side": ("linalg_lu_solve", lambda a, f, b: linalg.lu_solve(*f, b.mT, left=False)),
    "in place": ("linalg_lu_solve", lambda a, f, b: linalg.lu_solve(*f, x := b.clone(), out=x)),
    "solve": ("linalg_solve_ex", lambda a, f, b: aten._linalg_solve_ex(a[0, :1], b)),
    "solve for rows": ("linalg_solve_ex", lambda a, f, b: aten._linalg_solve_ex(a, b.mT, left=False)),
    "vectors": ("linalg_solve_ex", lambda a, f, b: aten._linalg_solve_ex(a, b[..., 0])),
    "one vector": ("linalg_solve_ex", lambda a, f, b: aten._linalg_solve_ex(a[0, 0], b[0, 0, :, 0])),
    "a shared vector": ("linalg_solve_ex", lambda a, f, b: aten._linalg_solve_ex(a, b[0, 0, :, 0])),
    "inverse": ("linalg_inv_ex", lambda a, f, b: linalg.inv_ex(a)),
    "inverse by rows": ("linalg_inv_ex", lambda a, f, b: linalg.inv(a, out=by_rows(a))),
}


@pytest.mark.parametrize(
    ("n", "dtype"), [(7, torch.float32), (7, torch.complex64), only_exhaustive(150, torch.float32)], ids=str
)
def test_the_kernels_give_pytorchs_results_and_the_factors_that_its_gradients_read(n, dtype, on_kernels):
    a = general(2, 3, n, n, device=on_kernels, dtype=dtype)
    b = torch.randn(2, 3, n, 5, device=on_kernels, dtype=dtype)
    factors = linalg.lu_factor(a)
    for name, (taken, call) in CALLS.items():
        want = call(a / 2, factors, b)
        with tc.accelerate() as handle:
            got = call(a / 2, factors, b)
        torch.testing.assert_close(
            got, want, check_stride=True, rtol=1e-4, atol=1e-5, msg=f"{name}: {{}}".format
        )
        assert handle.report().taken == {taken: 1}, name


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_a_singular_matrix_raises_in_pytorchs_words(batch, on_kernels):
    a = torch.eye(3, device=on_kernels).repeat(*batch, 1, 1)
    a.view(-1)[-1] = 0
    checking = [functools.partial(x, check_errors=True) for x in (linalg.lu_factor_ex, linalg.inv_ex)]
    solves = [lambda a: linalg.solve(a, a), lambda a: linalg.solve_ex(a, a, check_errors=True)]
    for call in (linalg.lu_factor, linalg.inv, *checking, *solves):
        with pytest.raises(RuntimeError) as want:
            call(a)
        with tc.accelerate() as handle, pytest.raises(RuntimeError) as got:
            call(a)
        assert (got.type, str(got.value)) == (want.type, str(want.value))
        assert not handle.report().passed
    with tc.accelerate():
        assert linalg.det(a).view(-1)[-1] == 0 and linalg.slogdet(a).logabsdet.view(-1)[-1] == -torch.inf


def test_what_pytorch_refuses_it_still_refuses(switched):
    a = general(2, 4, 4, device=switched)
    lu, pivots = linalg.lu_factor(a)
    for call in (
        lambda: linalg.lu_solve(lu, pivots[:1], a),
        lambda: linalg.lu_solve(lu, pivots.long(), a),
        lambda: linalg.lu_solve(lu, pivots, a[0, 0]),
        lambda: linalg.solve(a, a[..., 0], left=False),
        lambda: linalg.solve(a, a.double()),
        lambda: linalg.inv(a[..., :3]),
        lambda: linalg.det(a[..., :3].clone()),
        lambda: linalg.slogdet(a[0, 0]),
        lambda: linalg.lu_factor_ex(a[0, 0]),
        lambda: linalg.lu_factor_ex(a[0, 0], out=(a.new_empty(0), pivots.new_empty(0), pivots.new_empty(0))),
        lambda: linalg.lu_factor_ex(a, out=(lu, pivots.long(), pivots[:, 0].clone())),
    ):
        with pytest.raises(RuntimeError) as want:
            call()
        with tc.accelerate() as handle, pytest.raises(RuntimeError) as got:
            call()
        assert str(got.value) == str(want.value) and not handle.report().taken


def test_what_needs_a_large_temporary_is_left_to_pytorch(switched, monkeypatch):
    monkeypatch.setattr(_lu, "MOST_TEMPORARY_BYTES", 10)
    factors, b = linalg.lu_factor(general(4, 4, device=switched)), torch.ones(4, 4, device=switched)
    with tc.accelerate() as handle:
        linalg.lu_solve(*factors, b, out=b.clone())
        linalg.lu_solve(*factors, b, out=b)
        monkeypatch.setattr(_plans, "STEP_BYTES", 10)
        linalg.lu(b)
    assert handle.report().taken == {"linalg_lu_solve": 1}
    assert handle.report().passed == {
        x: {_report.MEMORY: 1} for x in ("linalg_lu_solve", "linalg_lu_factor_ex")
    }


@pytest.mark.parametrize(
    ("capability", "shape", "options", "outcome"),
    [
        (90, (4096, 4096), {}, "lu_factor_ex"),
        (90, (2**20, 8, 8), {}, "lu_factor_ex"),
        (90, (64, 64), {}, "lu_factor_ex"),
        (90, (4096, 8, 8), {}, _report.SMALL),
        (90, (8, 8), {}, _report.SMALL),
        (90, (4096, 4096), {"pivot": False}, _report.UNPIVOTED),
        (80, (4096, 4096), {}, _report.CARD),
    ],
)
def test_calls_of_real_sizes(capability, shape, options, outcome, monkeypatch):
    monkeypatch.setattr(_speed, "card_of", lambda device: Card.typical(capability))
    monkeypatch.setattr(_lu, "serve", lambda op, rules, *call: rules.refusal(op.call(*call)) or op.name)
    assert _lu.linalg_lu_factor_ex(torch.empty(shape, device="meta"), **options) == outcome


@pytest.mark.exhaustive("cpu")
def test_inductor_finds_the_strides_that_it_expects(switched):
    def program(a, b):
        return linalg.solve(a, b).sum(0), linalg.solve(a, b[..., 0]), linalg.inv(a), linalg.slogdet(a)[1]

    def with_gradients(function):
        results = function(a, b)
        return *results, *torch.autograd.grad(sum(x.square().sum() for x in results), (a, b))

    torch.compiler.reset()
    a, b = (general(3, 9, n, device=switched).requires_grad_() for n in (9, 2))
    want = with_gradients(program)
    with tc.accelerate(matmul=False) as handle:
        torch.testing.assert_close(with_gradients(torch.compile(program, fullgraph=True)), want)
    assert {"linalg_solve_ex", "linalg_inv_ex", "linalg_slogdet"} <= {*handle.report().taken}
