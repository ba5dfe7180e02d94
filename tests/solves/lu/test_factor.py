"""Each way to factor, forced on matrices far smaller than those that it is the default for."""

import itertools

import pytest
import scipy.linalg
import torch

import trimat_cutlass as tc
from tests.support.lu_ops import wide_type, widened
from tests.test_compile import check_own_programs
from trimat_cutlass._jit.spec import Card, Pointer
from trimat_cutlass._solves.lu.kernels import blocked, panel, swaps
from trimat_cutlass._torch import call_cache

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
# The dtype, the tile's place among its tiles, the blocks of a cluster, and whether jobs follow.
LAYOUTS = [
    pytest.param(
        dtype,
        index,
        chunks,
        follows,
        marks=[pytest.mark.exhaustive] * (dtype.is_complex and (index, chunks, follows) != (0, 3, True)),
    )
    for dtype, tiles in panel._TILES.items()
    for index, tile in enumerate(tiles)
    for chunks in (1, 3)
    for follows in {False, tile.can_follow}
]


@pytest.fixture
def force(monkeypatch):
    """Sets the planner's constants, and the layout of the panels that have at least 128 rows."""
    default = panel.layout_for

    def patch(layout, **constants):
        def layout_for(step, rows, cols, card, clusters):
            return layout(rows) if rows >= 128 else default(step, rows, cols, card, clusters)

        monkeypatch.setattr(panel, "layout_for", layout_for)
        for name, value in constants.items():
            monkeypatch.setattr(blocked if hasattr(blocked, name) else swaps, name, value)
        call_cache.clear()

    yield patch
    call_cache.clear()


def hard_batch(rows, cols, dtype):
    """Random; ties, in rows that earlier steps have moved; a zero column; and scales with no reciprocal."""
    generator = torch.Generator().manual_seed(rows * cols)
    a = torch.randn(4, rows, cols, generator=generator, dtype=wide_type(dtype))
    pairs = torch.eye(rows, cols, dtype=F64)
    pairs[rows // 2 :] -= pairs[: rows - rows // 2].clone()
    a[1] = pairs[torch.randperm(rows, generator=generator)] + torch.eye(rows, cols).roll(5, 0).triu(rows // 2)
    if dtype.is_complex:  # and between the real and the imaginary part
        a[1, ::3] *= 1j
    a[2, :, min(rows, cols) * 3 // 4] = 0
    a[3, :, ::7] *= 2.0 ** (-110 if dtype in (F32, C64) else -950)
    return a.to(dtype)


def assert_is_lapacks(a, device):
    steps = min(a.shape[-2:])
    out = (
        torch.full(a.mT.shape, torch.nan, dtype=a.dtype, device=device).mT,
        torch.full((len(a), steps), -1, dtype=torch.int32, device=device),
        torch.full((len(a),), -1, dtype=torch.int32, device=device),
    )
    getrf = scipy.linalg.lapack.zgetrf if a.is_complex() else scipy.linalg.lapack.dgetrf
    factors, pivots, infos = (x.cpu() for x in tc.lu_factor_ex(a.to(device), out=out))
    for matrix, factor, pivot, info in zip(widened(a), factors, pivots, infos, strict=True):
        _, want_pivots, want_info = getrf(matrix.numpy())
        assert (pivot - 1).tolist() == want_pivots.tolist() and info == want_info
        exchanges, lower, upper = torch.lu_unpack(widened(factor), pivot)
        bound = steps * torch.finfo(a.dtype).eps * (lower.abs() @ upper.abs())
        assert ((exchanges.mT @ matrix - lower @ upper).abs() <= bound).all()


@pytest.mark.sampled(at_most=7)
@pytest.mark.parametrize(("dtype", "index", "chunks", "follows"), LAYOUTS)
def test_every_layout(card, force, dtype, index, chunks, follows):
    tile = panel._TILES[dtype][index]
    force(lambda rows: panel.Layout(dtype, tile, rows, chunks, follows), _MOST_WHOLE={dtype: {4: 0}})
    rows = 3 * 96 if chunks > 1 else min(3 * 96 + 32 * tile.rows, 256 * tile.rows)
    assert_is_lapacks(hard_batch(rows - 5, 69, dtype), card)


@pytest.mark.parametrize(
    ("shape", "is_tall", "dtype"),
    [*itertools.product([(200, 150), (150, 203)], [False, True], [F64]), ((201, 150), False, C64)],
    ids=str,
)
def test_groups_of_panels(card, force, shape, is_tall, dtype):
    tile = panel._TILES[dtype][0]
    sizes = {"_WIDTH": 64, "_GROUP_WIDTH": 96, "_LEAST_GROUPED": 0, "MOST_STEPS": 100}
    force(
        lambda rows: None if is_tall else panel.Layout(dtype, tile, rows, 1, True),
        _MOST_WHOLE={dtype: {4: 40}},
        **sizes,
    )
    assert_is_lapacks(hard_batch(*shape, dtype), card)


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
def test_a_tall_panel_of_several_chunks(card, force, dtype):
    force(lambda rows: None)
    assert_is_lapacks(hard_batch(600, 20, dtype), card)


@pytest.mark.sampled("capability")
@pytest.mark.parametrize("capability", [80, 86, 90, 120])
@pytest.mark.parametrize("dtype", [F32, F64, C64, C128], ids=str)
def test_large_plans_are_valid(capability, dtype):
    for shape in [(1024, 1024), (4097, 4097), (3, 9000, 1500), (1100, 9000), (70, 600, 600), (40000, 300)]:
        a = torch.empty(shape, dtype=dtype, device="meta")
        plan = tc.explain(tc.lu_factor_ex, a, arch=f"sm_{capability}")._choice.plan
        assert plan.workspace_bytes <= a.nbytes


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 86])
def test_the_programs_compile_for_ampere_and_fit_it(capability):
    card, found = Card.typical(capability), {}
    for shape, dtype in itertools.product([(8, 8), (5000, 5000), (99, 99, 99)], (F32, F64, C64, C128)):
        a = torch.empty(shape, dtype=dtype, device="meta")
        launches = tc.explain(tc.solve, a, a[..., :1], arch=card.arch)._choice.plan.launches
        for x in launches:
            if "solve_lu" in x.program.entry:
                found[(x.program.entry, dtype) if dtype.is_complex else x.program] = x
    assert {"small", "panel", "tall", "swaps"} <= {x.program.entry.rpartition("_")[2] for x in found.values()}
    check_own_programs(found.values(), card)


@pytest.mark.parametrize(
    ("order", "dtype"), [(4096, F32), (4095, F32), (6000, F32), (4096, C64), (4095, C64)]
)
def test_a_product_beside_a_panel_touches_none_of_its_columns(order, dtype):
    a = torch.empty(order, order, dtype=dtype, device="meta")
    launches = tc.explain(tc.lu_factor_ex, a, arch="sm_90")._choice.plan.launches
    pairs = [pair for pair in itertools.pairwise(launches) if getattr(pair[1].arguments, "runs_beside", 0)]
    assert len(pairs) >= order // 512
    for first, second in pairs:
        assert first.program.entry == "trimat_solve_lu_panel"
        for x, y in itertools.product(first.values, second.values):
            if isinstance(x, Pointer) and isinstance(y, Pointer) and x.slot == y.slot:
                assert x.offset + x.size <= y.offset or y.offset + y.size <= x.offset


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4200, 4300), F32), ((2, 2047, 2047), F64), ((17000, 300), F32), ((4201, 4300), C64)],
)
def test_look_ahead_gives_the_same_bits_every_time_and_in_a_graph(shape, dtype):
    a = torch.randn(shape, dtype=dtype, device="cuda")
    assert tc.verify(tc.lu_factor_ex, a)
    first, graph = tc.lu_factor_ex(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = tc.lu_factor_ex(a)
    for _ in range(10):
        replayed.LU.fill_(torch.nan)
        graph.replay()
        assert all(map(torch.equal, (*replayed, *tc.lu_factor_ex(a)), 2 * tuple(first)))
