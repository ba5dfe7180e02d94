import pytest
import torch

import trimat_cutlass as tc


@pytest.mark.parametrize("shape", [(5, 5), (2, 40, 7), (2, 1, 3, 9), (3, 0, 0), (1, 1)])
def test_factors_are_lapacks(shape, target):
    a = torch.randn(shape, dtype=torch.float64)
    want, got = torch.linalg.lu_factor_ex(a), tc.lu_factor_ex(a.to(target))
    assert got.LU.mT.is_contiguous()
    torch.testing.assert_close(tuple(got), tuple(want), check_device=False)
    out = [torch.full(x.shape, -1, dtype=x.dtype, device=target) for x in want]
    tc.lu_factor_ex(a.to(target), out=out)
    torch.testing.assert_close(out, list(want), check_device=False)
