"""Bad input gets a clear error, also when a call that differs only in that has left a plan."""

import numpy as np
import pytest
import torch

import trimat_cutlass as tc

X = torch.ones(4, 4)
Z = X.cfloat()
HUGE = torch.ones(1, 1).expand(2**31, 4)
GOOD = {
    tc.trmm: {"a": X, "b": X},
    tc.gemm: {"a": X, "b": X, "c": X},
    tc.gemmt: {"a": X, "b": X},
    tc.syrk: {"a": X, "c": X},
    tc.herk: {"a": X, "c": X},
    tc.causal_scores: {"q": X, "k": X},
    tc.trimat_forward: {"qkv": torch.ones(1, 4, 3, 1, 4)},
}
BAD = [
    (tc.trmm, {"a": [[1.0]]}, TypeError, "a has type list"),
    (tc.trmm, {"a": None}, TypeError, "a has type NoneType"),
    (tc.trmm, {"b": None}, TypeError, "b has type NoneType"),
    (tc.trmm, {"a": X.to_sparse()}, TypeError, "a is a torch.sparse_coo"),
    (tc.trmm, {"a": X.long(), "b": X.long()}, TypeError, "a has dtype torch.int64"),
    (tc.trmm, {"b": X.double()}, TypeError, "b has dtype torch.float64; expected torch.float32"),
    (tc.trmm, {"b": X.to("meta")}, ValueError, "b is on meta; expected cpu"),
    (tc.trmm, {"a": X[0]}, ValueError, r"a has shape \(4,\); expected 2"),
    (tc.trmm, {"b": X[0, 0]}, ValueError, r"b has shape \(\); expected 1"),
    (tc.trmm, {"b": X[:3]}, ValueError, "b has shape .* expected 4 rows"),
    (tc.trmm, {"b": X[:, :3], "left": False}, ValueError, "b has shape .* expected 4 columns"),
    (tc.trmm, {"b": X[0, :3]}, ValueError, "b has 3 entries; expected 4"),
    (tc.trmm, {"a": X.expand(2, 4, 4), "b": X.expand(3, 4, 4)}, ValueError, r"b has batch shape \(3,\)"),
    (tc.trmm, {"a": HUGE}, ValueError, r"a has shape .* below 2\*\*31"),
    (tc.trmm, {"a": np.ones((4, 4), "f")[::-1]}, ValueError, "a has strides"),
    (tc.trmm, {"unitriangular": True, "diagonal": 1}, ValueError, "diagonal is 1; expected 0"),
    (tc.trmm, {"upper": 0}, TypeError, "upper has type int; expected a bool"),
    (tc.trmm, {"diagonal": 0.0}, TypeError, "diagonal has type float"),
    (tc.trmm, {"diagonal": False}, TypeError, "diagonal has type bool"),
    (tc.trmm, {"diagonal": [0]}, TypeError, "diagonal has type list"),
    (tc.trmm, {"diagonal": 2**70}, ValueError, "diagonal is"),
    (tc.trmm, {"alpha": 1j}, TypeError, "alpha has type complex"),
    (tc.trmm, {"alpha": torch.tensor(1.0)}, TypeError, "alpha has type Tensor"),
    (tc.trmm, {"alpha": None}, TypeError, "alpha has type NoneType"),
    (tc.trmm, {"out_dtype": torch.float64}, TypeError, "out_dtype is torch.float64"),
    (tc.trmm, {"out_dtype": "float32"}, TypeError, "out_dtype is 'float32'"),
    (tc.trmm, {"out": 3}, TypeError, "out has type int"),
    (tc.trmm, {"out": X.half()}, TypeError, "out has dtype torch.float16"),
    (tc.trmm, {"out": torch.ones(4, 5)}, ValueError, r"out has shape \(4, 5\)"),
    (tc.trmm, {"out": torch.ones(4).expand(4, 4)}, ValueError, "out overlaps itself"),
    (tc.trmm, {"out": torch.ones(7).unfold(0, 4, 1)}, ValueError, "out overlaps itself"),
    (tc.trmm, {"out": np.broadcast_to(np.ones((4, 4), "f"), (4, 4))}, ValueError, "out is a read-only"),
    (tc.trmm, {"kernel": 90}, TypeError, "kernel has type int"),
    (tc.trmm, {"kernel": "fastest"}, ValueError, "kernel='fastest'"),
    (tc.trmm, {"a": X.clone().requires_grad_()}, RuntimeError, "out= does not support automatic"),
    (tc.gemm, {"c": X[:3]}, ValueError, r"c has shape \(3, 4\)"),
    (tc.gemm, {"c": X.half(), "beta": 0.0}, TypeError, "c has dtype torch.float16"),
    (tc.gemm, {"beta": torch.zeros(2)}, TypeError, "beta has type Tensor"),
    (tc.gemmt, {"fill": None, "out": None}, ValueError, "fill=None .* pass out="),
    (tc.gemmt, {"fill": "0"}, TypeError, "fill has type str"),
    (tc.herk, {"a": Z, "c": Z, "beta": 1j, "out": None}, TypeError, "beta has type complex"),
    (tc.gemmt, {"a": Z, "b": Z, "fill": 1j, "out": None}, TypeError, "fill has type complex"),
    (tc.causal_scores, {"k": X[:, :3]}, ValueError, "k has shape .* expected head size 4"),
    (tc.causal_scores, {"q": X.expand(3, 4, 4), "k": X.expand(2, 4, 4)}, ValueError, "k has 2 heads"),
    (tc.trimat_forward, {"qkv": torch.ones(1, 4, 2, 1, 4)}, ValueError, r"expected \(B, T, 3, NH, HS\)"),
]


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize(("op", "changes", "error", "message"), BAD, ids=[case[3] for case in BAD])
def test_bad_input_is_named_and_leaves_out_untouched(request, simulated, op, changes, error, message):
    if simulated:
        request.getfixturevalue("host_card")
    out = op(**GOOD[op], out=op(**GOOD[op])).fill_(7)
    with pytest.raises(error, match=message):
        op(**GOOD[op] | {"out": out} | changes)
    assert (out == 7).all()


def test_a_cuda_kernel_refuses_cpu_tensors():
    with pytest.raises(ValueError, match="kernel='tiled' cannot serve this call: the tensors are on cpu"):
        tc.trmm(X, X, kernel="tiled")


def test_an_array_that_is_being_traced_is_refused():
    class Tracer:
        """Like JAX's, it has half of the protocol."""

        def __dlpack__(self, **options):
            raise AssertionError

    with pytest.raises(TypeError, match=r"a has type Tracer, which holds no memory; .* outside of jax\.jit"):
        tc.cholesky(Tracer())
