"""float32 means float32, whichever unit computes it. The classic float64 instance is exact on integers."""

import pytest
import torch

import trimat_cutlass as tc

pytestmark = pytest.mark.gpu

LARGEST = torch.finfo(torch.float32).max
MATRICES = [(256, 256, k) for k in (16, 64, 256, 1024, 16384)] + [(1024, 1024, 1024), (2048, 2048, 4096)]
VECTORS = [(1024, 1, k) for k in (16, 256, 4096, 16384)]
NARROW = [(4096, 2, 4096), (4096, 8, 4096), (2048, 16, 512), (16, 16, 4096), (40, 40, 4096), (64, 64, 16384)]


def gemm(a, b, **options):
    return tc.gemm(a, b, **options), a, b, None


def trmm(a, b, **options):
    diagonal = max(a.shape[1] - a.shape[0], 0)  # so that the last row is summed over all of k
    return tc.trmm(a, b, diagonal=diagonal, **options), a.tril(diagonal), b, None


def scores(a, b, **options):
    keys = b.mT.contiguous()
    return tc.causal_scores(a, keys, scale=1.0, diagonal=0, fill=0.0, **options), a, keys.mT, 0


def short_scores(a, b, kernel):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip(f"{kernel} needs Hopper")
    return scores(a, b, kernel=kernel)


def syrk(a, b, **options):
    return tc.syrk(a, **options), a, a.mT, None


def excess(result, a, b, diagonal):
    """The error against float64, as a share of what the contract allows. NaN if the result has one."""
    exact, peer = a.double() @ b.double(), a @ b
    if diagonal is not None:
        exact, peer = exact.tril(diagonal), peer.tril(diagonal)
    allowed = 2 * (peer - exact).abs().max()
    if a.shape[1] < 256:
        allowed = allowed.maximum(2**-20 * (a.double().abs() @ b.double().abs()).max())
    return ((result - exact).abs().max() / allowed).item()


def assert_within_contract(shares):
    assert {case: f"{share:.2f}" for case, share in shares.items() if not share <= 1} == {}


def random_pair(draw, m, n, k):
    return draw(m, k, device="cuda"), draw(k, n, device="cuda")


@pytest.mark.parametrize(
    ("operation", "shapes", "kernel"),
    [
        pytest.param(gemm, MATRICES + VECTORS + NARROW, None, id="gemm"),
        pytest.param(trmm, MATRICES + VECTORS + NARROW, None, id="trmm"),
        pytest.param(scores, MATRICES, None, id="scores"),
        pytest.param(short_scores, MATRICES[:2], "sm90_scores", id="short scores"),
        pytest.param(short_scores, MATRICES[:2], "sm90_short_k", id="short_k"),
        pytest.param(syrk, MATRICES, None, id="syrk"),
        pytest.param(gemm, MATRICES + VECTORS, "tiled", id="tiled"),
        pytest.param(gemm, MATRICES + NARROW, "sm80", id="sm80"),
        pytest.param(gemm, MATRICES + NARROW, "simt", id="simt"),
        pytest.param(trmm, MATRICES, "simt", id="simt trmm"),
        pytest.param(gemm, MATRICES[:3], "sm80_small", id="small"),
        pytest.param(gemm, MATRICES, "cutlass_sm80", id="cutlass"),
    ],
)
def test_error_is_within_twice_that_of_matmul(operation, shapes, kernel):
    assert_within_contract(
        {
            (draw.__name__, *shape): excess(*operation(*random_pair(draw, *shape), kernel=kernel))
            for draw in (torch.randn, torch.rand)
            for shape in shapes
        }
    )


@pytest.mark.parametrize(
    ("operation", "kernel"),
    [
        (gemm, None),
        (trmm, None),
        (scores, None),
        (short_scores, "sm90_scores"),
        (gemm, "sm80"),
        (gemm, "cutlass_sm80"),
    ],
)
def test_extreme_entries_survive_3xtf32(operation, kernel):
    x, y = (1 + values for values in random_pair(torch.rand, 128, 128, 128))
    largest, identity = torch.full_like(x, LARGEST), torch.eye(128, device="cuda")
    pairs = {
        "tiny a": (x * 2.0**-100, y),
        "tiny b": (x, y * 2.0**-100),
        "huge a, tiny b": (x * (LARGEST / 2), y * 2.0**-100),
        "largest a": (largest, identity),
        "largest b": (identity, -largest),
    }
    assert_within_contract({name: excess(*operation(*pair, kernel=kernel)) for name, pair in pairs.items()})


@pytest.mark.parametrize("kernel", [None, "cutlass_sm80"])
def test_no_tf32_by_accident(kernel):
    entries = torch.full((256, 256), 1 + 2**-12, device="cuda")
    assert torch.equal(tc.gemm(torch.eye(256, device="cuda"), entries, kernel=kernel), entries)


def test_classic_instance_equals_the_reference_bit_for_bit():
    for m, n, alpha in [(128, 128, 1.0), (129, 67, 2.0), (520, 264, -0.5)]:
        a, b = (torch.randint(-4, 5, (cols, m), device="cuda").double().mT for cols in (m, n))
        plan, reference = (torch.full_like(b, torch.nan) for _ in range(2))
        source = tc.explain(tc.trmm, a, b, alpha=alpha, out=plan, kernel="cutlass_sm80").source
        assert "Operation_cutlass_tensorop_d884trmm_64x64_16x5_nn_ls_l_nu_align1" in source
        tc.trmm(a, b, alpha=alpha, out=plan, kernel="cutlass_sm80")
        tc.trmm(a, b, alpha=alpha, out=reference, kernel="reference")
        assert torch.equal(plan.view(torch.int64), reference.view(torch.int64))
        assert torch.equal(plan, alpha * a.tril() @ b)
