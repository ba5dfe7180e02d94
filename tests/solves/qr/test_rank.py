"""`lstsq` raises for a rank that is deficient to working precision, and for no other."""

import pytest
import torch
from torch.linalg import LinAlgError

from tests.support.product_ops import NAN
from tests.support.qr_ops import F32, F64, kernels, lstsq, operands, scipy_lstsq, with_singular_values
from tests.support.solve_ops import assert_close

every_dtype = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def verdicts(a):
    """Of each kernel, for each matrix."""
    b = a.new_ones(a.shape[-2], 1)
    return {x: torch.ops.trimat_cutlass.lstsq(a, b, x)[1][..., 0].tolist() for x in kernels(lstsq, a, b)}


def test_equal_columns(target):
    with pytest.raises(LinAlgError, match="lstsq: the rank of a is deficient"):
        lstsq(torch.ones(4, 2, device=target), torch.ones(4, device=target))


def test_the_message_names_the_matrix_and_out_is_untouched(target):
    a, b = (x.to(target) for x in operands(lstsq, 5, 3, 2, ((2, 3), ())))
    a[1, 1, :, 2] = 0
    out = a.new_full((2, 3, 3, 2), 7)
    with pytest.raises(LinAlgError, match=r"\(Batch element 4\)"):
        lstsq(a, b, out=out)
    assert out.eq(7).all()


@every_dtype
@pytest.mark.parametrize("is_wide", [False, True])
def test_deficient_and_sound_matrices_in_one_batch(target, is_wide, dtype, exhaustive):
    eps = torch.finfo(dtype).eps
    for m, n in (
        [(9, 3), (60, 40), (600, 600), (20_000, 9), (3000, 300)]
        if target.type == "cuda"
        else [(10, 6), *[(36, 33)] * exhaustive]
    ):
        normal, steps = torch.randn(m, n, dtype=F64), torch.linspace(0, 1, n, dtype=F64)
        last = steps == 1
        deficient = [
            torch.zeros(m, n),
            torch.ones(m, n),
            normal * ~last,
            normal.where(~last, normal[:, :1]),
            normal.where(~last, normal[:, :-1].sum(-1, keepdim=True) / 3),
            normal.where(~last, 1e-9 * normal[:, :1]),
            # Dummy variables beside an intercept.
            (torch.arange(m)[:, None] % (n - 1) == torch.arange(n)) | last,
            with_singular_values(m, n, ~last),
            with_singular_values(m, n, eps ** (1.5 * steps)),
        ]
        sound = [
            with_singular_values(m, n, 1 + steps),
            with_singular_values(m, n, 1 + steps) * eps ** (4 * steps - 2),
            with_singular_values(m, n, torch.where(last, 64 * eps, 1)),
            with_singular_values(m, n, (64 * eps) ** steps),
        ]
        a = torch.stack([x.to(target, dtype) for x in deficient + sound])
        for kernel, found in verdicts(a.mT if is_wide and m > n else a).items():
            assert found == [1] * len(deficient) + [0] * len(sound), (kernel, m, n)


@every_dtype
def test_constant_columns_whose_roundings_add_up(target, dtype, request):
    is_emulated = request.node.callspec.params["target"] == "host_card"
    on_gpu = [(64, 8), (4000, 40), (4096, 600), (30_000, 300), (1_000_000, 4)] * (target.type == "cuda")
    for m, n in [(600, 3)] if is_emulated else [(4000, 3), (100_000, 3), *on_gpu]:
        a = torch.randn(4, m, n, dtype=dtype)
        a[0, :, 0], a[0, :, -1], a[1, :, :2] = 1, 0.1, 1.3
        a[2:] = torch.arange(m)[:, None] % (n - 1) == torch.arange(n)
        a[2, :, -1] = 1
        a[3, :, -1] = 1 + 1e-2 * torch.randn(m)
        for kernel, found in verdicts(a.to(target)).items():
            assert found == [1, 1, 1, 0], (kernel, m, n)


@pytest.mark.parametrize("n", [32, 34])
@pytest.mark.parametrize("kind", ["minus ones", "Kahan", "bidiagonal"])
def test_a_diagonal_that_hides_the_deficiency(target, kind, n):
    """Each is its own R, with no small entry on its diagonal."""
    identity, above = torch.eye(n), torch.ones(n, n).triu(1)
    a = {
        "minus ones": identity - above,
        "Kahan": 0.8 ** torch.arange(n)[:, None] * (identity - 0.6 * above),
        "bidiagonal": identity + 2 * above.tril(1),
    }[kind]
    assert (a.diagonal() / a.norm(dim=0)).min() > 1e-4 and torch.linalg.svdvals(a.double())[-1] < 1e-8
    assert set(verdicts(a.to(target)).values()) == {1}
    assert set(verdicts(a.to(target, F64)).values()) == {0}


@every_dtype
@pytest.mark.parametrize("is_wide", [False, True])
def test_the_scales_of_the_columns_or_of_the_equations_do_not_count(target, is_wide, dtype):
    a, b = (x.to(dtype) for x in operands(lstsq, *((4, 7) if is_wide else (7, 4))))
    scales = (torch.finfo(dtype).max ** torch.tensor([0.8, -0.8, 0, -0.4], dtype=F64)).log2().round().exp2()
    scales, exact = scales.to(target, dtype)[:, None], scipy_lstsq(a, b)
    a, b = a.to(target), b.to(target)
    for kernel in kernels(lstsq, a, b):
        if is_wide:
            assert_close(lstsq(a * scales, b * scales, kernel=kernel), exact, kernel)
        else:
            assert_close(lstsq(a * scales.mT, b, kernel=kernel) * scales, exact, kernel)


def test_a_norm_that_overflows_gives_no_finite_answer(target):
    a, b = torch.full((2, 1), 3e38, device=target), torch.full((2, 1), 3e30, device=target)
    for kernel in kernels(lstsq, a, b):
        x, info = torch.ops.trimat_cutlass.lstsq(a, b, kernel)
        assert info.item() or x.isnan().all() or x.item() == pytest.approx(1e-8, rel=1e-6, abs=0), kernel


@pytest.mark.parametrize("n", [3, 33])
def test_nan_is_no_deficiency_and_stays_in_its_own_system(target, n):
    a, b = (x.to(target, F32) for x in operands(lstsq, n + 3, n, 2, ((3,), (3,))))
    a[0, 2, 2] = b[1, 5, 0] = NAN
    for kernel in kernels(lstsq, a, b):
        is_nan = lstsq(a, b, kernel=kernel).isnan().any(-2)
        assert is_nan.tolist() == [[True, True], [True, False], [False, False]], kernel
