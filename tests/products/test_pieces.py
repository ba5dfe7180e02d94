"""Products whose operands are copied by pieces."""

import itertools

import pytest
import torch

import trimat_cutlass as tc
from trimat_cutlass._products import pieces
from trimat_cutlass._products.dispatch import PRODUCTS
from trimat_cutlass._torch.operation import Operation

# A function, the shapes of its tensors, its options, and the same in PyTorch. All lines are unaligned.
CASES = {
    "by terms": (
        tc.gemm,
        [(131, 901), (901, 77), (131, 77)],
        {"alpha": 2, "beta": 3},
        lambda a, b, c: 2 * a @ b + 3 * c,
    ),
    "by rows": (tc.gemm, [(1301, 67), (67, 35)], {}, torch.matmul),
    "by columns": (tc.gemm, [(35, 67), (67, 1301)], {}, torch.matmul),
    "a batch": (tc.gemm, [(3, 1, 67, 131), (3, 2, 131, 69)], {}, torch.matmul),
    "symmetric": (tc.syrk, [(131, 901)], {}, lambda a: a @ a.mT),
    "a triangular result": (
        tc.gemmt,
        [(131, 901), (901, 131)],
        {"fill": 7},
        lambda a, b: (a @ b - 7).tril() + 7,
    ),
    "right": (tc.trmm, [(515, 515), (35, 515)], {"upper": True, "left": False}, lambda a, b: b @ a.triu()),
    **{
        f"two triangles, {x} and {y}": (
            tc.trtrmm,
            [(131, 131), (131, 131)],
            {"a_upper": x == "triu", "b_upper": y == "triu", "alpha": 2},
            lambda a, b, x=x, y=y: 2 * getattr(a, x)() @ getattr(b, y)(),
        )
        for x, y in itertools.product(("tril", "triu"), repeat=2)
    },
    "upper and unit": (
        tc.trmm,
        [(515, 515), (515, 35)],
        {"upper": True, "unitriangular": True},
        lambda a, b: a.triu(1) @ b + b,
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", ["host_card", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_pieces_add_up_to_the_whole(case, target, monkeypatch):
    function, shapes, options, reference = CASES[case]
    splits = iter(range(2))  # the whole, and its first piece
    monkeypatch.setattr(Operation, "step_bytes", lambda op, call, result: -(2**40))
    monkeypatch.setattr(pieces, "_LEAST_SPLIT", 2)
    monkeypatch.setattr(pieces, "_SMALL_BYTES", 2**16)
    monkeypatch.setitem(
        vars(PRODUCTS), "split", lambda p: pieces.split(p) if next(splits, None) is not None else []
    )
    # Small integers, so that every order of the sums is exact.
    tensors = [torch.randint(-4, 5, shape, device=target).float() for shape in shapes]
    assert torch.equal(function(*tensors, **options).double(), reference(*(x.double() for x in tensors)))
    assert next(splits, None) is None


@pytest.mark.parametrize("function", [tc.gemm, tc.trmm, tc.gemmt, tc.trsm, tc.cholesky_solve])
def test_large_unaligned_operands_need_a_bounded_workspace(function):
    x = torch.empty(16383, 16383, device="meta")
    plan = tc.explain(function, x, x, out=torch.empty_like(x), arch="sm_90")._choice.plan
    assert 2**25 < plan.workspace_bytes <= 320 * 2**20
    assert tc.explain(function, x, x, arch="sm_90")._choice.plan.workspace_bytes <= x.nbytes


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [((8191, 8191), (1000, 8191, 64), torch.float32), ((4095, 2**20 + 1), (2**20 + 1, 4095), torch.bfloat16)],
)
def test_a_large_operand_is_not_copied_again_and_again(a, b, dtype):
    operands = (torch.empty(shape, dtype=dtype, device="meta") for shape in (a, b))
    launches = tc.explain(tc.gemm, *operands, arch="sm_90")._choice.plan.launches
    assert 1 <= sum(launch.program.entry == "trimat_pack" for launch in launches) <= 4
