"""Complex solves under the switch have PyTorch's values, strides, gradients and errors."""

import pytest
import torch

import trimat_cutlass as tc
from tests.support.solve_ops import assert_close, well_conditioned


@pytest.mark.exhaustive("gpu")
def test_values_strides_and_gradients(switched):
    a = well_conditioned(2, 9, dtype=torch.complex128).to(switched).requires_grad_()
    b = torch.randn(2, 9, 3, dtype=a.dtype, device=switched)

    def program():
        upper = torch.linalg.cholesky(a, upper=True)
        # PyTorch's result is row-major only for the first of these.
        triangles = upper.contiguous().mH, upper.mH, upper.contiguous()[:1].mH
        results = [torch.linalg.solve_triangular(x, b.conj(), upper=False) for x in triangles]
        results += [upper, torch.cholesky_solve(b, upper, True), torch.cholesky_inverse(upper, True)]
        return *results, *torch.autograd.grad(sum((x * (1 + 2j)).real.sum() for x in results), a)

    expected = program()
    with tc.accelerate() as handle:
        for ours, theirs in zip(program(), expected, strict=True):
            assert_close(ours, theirs)
            assert ours.stride() == theirs.stride()
    names = "linalg_cholesky_ex", "linalg_solve_triangular", "cholesky_solve", "cholesky_inverse"
    assert all(handle.report().taken[name] for name in names)


def test_a_negative_pivot_raises_as_in_pytorch(switched):
    a = torch.diag(torch.tensor([5, -4 + 1j])).to(switched)
    with pytest.raises(torch.linalg.LinAlgError) as theirs:
        torch.linalg.cholesky(a)
    with tc.accelerate() as handle, pytest.raises(torch.linalg.LinAlgError) as ours:
        torch.linalg.cholesky(a)
    assert str(ours.value) == str(theirs.value) and handle.report().taken
