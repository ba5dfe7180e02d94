"""The QR kernels at the edges of their strips, leaves and panels, against PyTorch in float64."""

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._solves.qr.kernels import blocked, compose, panel, tall
from trimat_cutlass._torch import call_cache

DTYPES = [torch.float32, torch.float64]


@pytest.fixture
def patch(monkeypatch):
    call_cache.clear()
    yield monkeypatch.setattr
    call_cache.clear()


@pytest.fixture
def early_blocking(patch):
    """Small matrices get panels, and leaves of two levels, as large ones do."""
    for module in (blocked, tall):
        patch(module, "MOST_ROWS", 128)
    patch(tall, "_LEAF_ROWS", (64,))
    patch(tall, "_ONE_RUN_BYTES", 0)
    for name, value in {"_NARROWEST": 8, "_WIDEST_TALL": 16, "_LEADING": 4, "_UNBLOCKED_ROWS": 0}.items():
        patch(blocked, name, value)
    for name in ("_PANEL_BYTES", "_TAIL_BYTES", "_WHOLE_BYTES", "_FEW_BYTES"):
        patch(blocked, name, 0)


def random(shape, dtype, device, layout="rows"):
    values = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).to(device)
    if layout == "columns":
        return values.mT.contiguous().mT
    return values.repeat_interleave(2, -1)[..., 1::2] if layout == "strided" else values


def assert_close(actual, expected, epsilons, is_q=False):
    """A diagonal entry of Q starts as 1 - tau, so both sides round it at the size of 1."""
    error = (actual.double() - expected).abs()
    allowed = epsilons * expected.abs().amax()
    if is_q:
        allowed = allowed + 4 * torch.eye(*error.shape[-2:], device=error.device)
    assert (error <= allowed * torch.finfo(actual.dtype).eps).all()


def check(a, kernel, modes=("reduced", "r")):
    """Every element of every call. The last columns of a random square matrix are sensitive to rounding."""
    exact, (m, n) = a.double(), a.shape[-2:]
    epsilons = 32 if m >= 2 * n else 32 * max(m, 8)
    packed, tau = torch.geqrf(exact)
    x, own_tau = tc.geqrf(a, kernel=kernel)
    assert_close(x, packed, epsilons)
    assert_close(own_tau.unsqueeze(-1), tau.unsqueeze(-1), epsilons)
    for mode in modes:
        found, wanted = tc.qr(a, mode, kernel=kernel), torch.linalg.qr(exact, mode)
        assert [x.shape for x in found] == [x.shape for x in wanted]
        assert_close(found.R, wanted.R, epsilons)
        if mode != "r":
            assert_close(found.Q, wanted.Q, epsilons, is_q=True)
    given = [x.to(a.dtype) for x in (packed[..., :m], tau[..., : max(min(m, n) - 1, 1)])]
    q = tc.householder_product(*given, kernel=kernel)
    assert_close(q, torch.linalg.householder_product(*(x.double() for x in given)), 32, is_q=True)
    if kernel == "small" and n > 64:  # it would factor the transpose
        return
    b = random((*a.shape[:-1], 3), a.dtype, a.device)
    condition = 4 if m >= 2 * n else float(torch.linalg.cond(exact).amax())
    solution = (
        torch.linalg.lstsq(exact, b.double(), driver="gels").solution
        if m >= n
        else exact.pinverse() @ b.double()
    )
    assert_close(tc.lstsq(a, b, kernel=kernel), solution, epsilons * condition)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (35, 2, 1),
        (9, 4, 5),
        (3, 13, 7),
        (16, 16),
        (3, 17, 9),
        (33, 33),
        (49, 3),
        (64, 64),
        (5, 125),
        (2, 3, 129),
        (17, 240),
    ],
    ids=str,
)
def test_small(card, shape, dtype):
    check(random(shape, dtype, card), "small", ("reduced", "complete", "r"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1, 1), "rows"),
        ((2, 9, 9), "rows"),
        ((7, 19), "strided"),
        ((132, 16), "rows"),
        ((2, 130, 11), "columns"),
    ],
    ids=str,
)
def test_one_launch(card, shape, layout, dtype):
    check(random(shape, dtype, card, layout), "blocked")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "modes"),
    [
        ((2, 40, 33), ("reduced", "complete")),
        ((26, 50), ("reduced",)),
        ((2, 131, 5), ("reduced", "complete", "r")),
        ((650, 9), ("reduced", "r")),
        ((141, 30), ("reduced", "r")),
    ],
    ids=str,
)
def test_panels_and_leaves(card, early_blocking, shape, modes, dtype):
    check(random(shape, dtype, card), "blocked", modes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (8, 1), (9, 1), (65, 1), (256, 1), (1, 130)], ids=str)
def test_single_columns_and_rows(card, shape, dtype):
    """The scales are exact, and change only R."""
    a, exponent = random((7, *shape), dtype, card, "strided"), 100 if dtype == torch.float32 else 900
    a[5, 1:], a[6] = 0, 0
    scales = 2.0 ** (exponent * a.new_tensor([0, 1, -1, 0, 1, -1, 0]).view(7, 1, 1))
    (x, tau), (expected, expected_tau) = tc.geqrf(a * scales, kernel="small"), torch.geqrf(a.double().cpu())
    assert torch.equal(tc.qr(a * scales, "r", kernel="small").R, x[:, :1])
    x[:, :1] /= scales
    torch.testing.assert_close(x.cpu(), expected.to(dtype), rtol=8 * torch.finfo(dtype).eps, atol=0)
    torch.testing.assert_close(tau.cpu(), expected_tau.to(dtype), rtol=8 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("shape", [(200, 1), (3, 300), (41, 30), (140, 20)], ids=str)
def test_a_factorization_may_overwrite_its_matrix(card, early_blocking, shape):
    a = random(shape, torch.float32, card, "columns")
    expected = tc.geqrf(a)
    found = tc.geqrf(a, out=(a, torch.empty_like(expected[1])))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("shape", [(45, 20), (20, 45), (140, 20)], ids=str)
@pytest.mark.parametrize("columns", [2, 33])
def test_a_batch_shares_the_panels_of_one_matrix(card, early_blocking, shape, columns):
    a, b = random(shape, torch.float32, card), random((2, shape[0], columns), torch.float32, card)
    assert_close(tc.lstsq(a, b, kernel="blocked"), a.double().pinverse() @ b.double(), 64)


@pytest.mark.parametrize("shape", [(3, 40, 33), (140, 20)], ids=str)
def test_a_call_with_little_room_goes_by_halves_or_narrow_panels(card, early_blocking, patch, shape):
    a = random(shape, torch.float32, card)
    whole = tc.explain(tc.geqrf, a, kernel="blocked")._choice.plan
    patch(compose, "_SPARE_BYTES", whole.workspace_bytes - a.nbytes - 1)
    assert tc.explain(tc.geqrf, a, kernel="blocked")._choice.plan.workspace_bytes < whole.workspace_bytes
    check(a, "blocked")


def test_ampere_has_the_same_plans(host_card, early_blocking):
    host_card.card = Card.typical(86)
    check(random((141, 30), torch.float64, "cpu"), "blocked")


@pytest.mark.parametrize("resident", [1, 16])
def test_jobs_end_however_many_run_at_once(host_card, resident):
    host_card.resident_blocks = resident
    a = random((3, 40, 33), torch.float32, "cpu")
    a[1, 5, 2] = torch.nan
    packed, _ = tc.geqrf(a, kernel="blocked")
    assert packed[1].isnan().any()
    assert_close(packed[::2], torch.geqrf(a[::2].double())[0], 1024)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index", [1, 2])
def test_longer_strips_rotate_their_slots(card, patch, index, dtype):
    strip = panel.STRIPS[dtype][index]
    patch(panel, "STRIPS", {dtype: (strip,)})
    a = random((32 * strip.rows + 3, 128 // (dtype.itemsize // 4) + 11), dtype, card, "columns")
    (q, r), expected = tc.qr(a, kernel="blocked"), torch.linalg.qr(a.double())
    assert_close(q, expected.Q, 64, is_q=True)
    assert_close(r, expected.R, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [(1025, 500), (4096, 300), (4097, 130), (2049, 1000), (70001, 33), (40, 300, 140), (3, 9000, 20)],
    ids=str,
)
def test_large(shape, dtype):
    check(random(shape, dtype, "cuda"), "blocked")


@pytest.mark.parametrize("dtype", DTYPES)
def test_leaves_and_panels_keep_a_triangle_and_survive_any_scale(card, early_blocking, dtype):
    triangle = random((150, 20), dtype, card).triu()
    packed, tau = tc.geqrf(triangle, kernel="blocked")
    assert torch.equal(packed, triangle) and not tau.any()
    a, exponent = random((150, 20), dtype, card), 100 if dtype == torch.float32 else 900
    scales = 2.0 ** (exponent * torch.tensor([1, -1, 0, -1, 1] * 4, dtype=dtype, device=card))
    (q, r), expected = tc.qr(a * scales, kernel="blocked"), torch.linalg.qr(a.double())
    assert_close(q, expected.Q, 32, is_q=True)
    assert_close(r / scales, expected.R, 32)


def test_leading_reflectors_take_a_matrix_of_ones(host_threads, patch):
    """With the product kernels themselves, whose order of sums is the point."""
    for name, value in {"_NARROWEST": 32, "_PANEL_BYTES": 0, "_TAIL_BYTES": 0, "_WHOLE_BYTES": 0}.items():
        patch(blocked, name, value)
    a = torch.ones(130, 88, dtype=torch.float64)
    x, tau = tc.geqrf(a, kernel="blocked")
    error = torch.linalg.householder_product(x, tau) @ x[:88].triu() - a
    assert (error.norm(dim=0) <= 16 * torch.finfo(a.dtype).eps * a.norm(dim=0)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_block_reflectors_do_not_add_up_the_errors_of_like_terms(dtype):
    a = torch.ones(4096, 2048, dtype=dtype, device="cuda")
    ours, theirs = (
        (q.double() @ r.double() - a).norm(dim=0).amax() for q, r in (tc.qr(a), torch.linalg.qr(a))
    )
    assert ours <= 4 * theirs
