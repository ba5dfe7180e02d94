"""The ranks of test_dtensor.py."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import trimat_cutlass as tc
from tests.support import attention_ops as attention
from tests.support import lu_ops, qr_ops
from tests.support import solve_ops as solves
from tests.support.product_ops import assert_same, make, plain

R, S = Replicate(), Shard
# The op, its shapes and options, the placements of its inputs and its result, and how many all-reduces.
RULES = [
    (tc.trmm, [(5, 4, 4), (5, 4, 3)], {}, [S(0), S(0)], S(0), 0),
    (tc.trmm, [(4, 4), (2, 4, 7)], {"unitriangular": True}, [R, S(2)], S(2), 0),
    (tc.trmm, [(4, 4), (2, 4)], {"left": False}, [R, S(0)], S(0), 0),
    (tc.trmm, [(8, 4, 4), (4,)], {}, [S(0), R], S(0), 0),
    (tc.gemm, [(3, 9), (9, 2), (2,)], {"beta": 2.0}, [S(1), S(0), R], R, 1),
    (tc.gemm, [(8, 3), (3, 2), (8, 1)], {}, [S(0), R, S(0)], S(0), 0),
    (tc.gemmt, [(4, 3, 2), (1, 2, 3)], {"fill": 1.0}, [S(0), R], S(0), 0),
    (tc.syrk, [(3, 8), (3, 3)], {}, [S(1), R], R, 1),
    (tc.causal_scores, [(2, 8, 3, 4), (2, 4, 5, 4)], {"fill": 0.0}, [S(1), S(1)], S(1), 0),
    (tc.causal_scores, [(2, 6, 3, 4), (2, 1, 5, 4)], {"fill": 0.0}, [S(1), R], S(1), 0),
    (tc.trimat_forward, [(2, 3, 3, 4, 4)], {"fill": 0.0}, [S(3)], S(1), 0),
]


def spread(mesh, inputs, placements):
    return [
        distribute_tensor(x, mesh, p, src_data_rank=None) for x, p in zip(inputs, placements, strict=True)
    ]


def check(mesh, op, shapes, options, placements):
    """Compares the result and gradients, and returns the result and the forward's collectives."""
    inputs = make(shapes, requires_grad=True)
    sharded = [x.requires_grad_() for x in spread(mesh, [x.detach() for x in inputs], placements)]
    with CommDebugMode() as collectives:
        result = op(*sharded, **options)
    expected, case = plain(op)(*inputs, **options), (op.__name__, shapes, placements)
    assert_same(result.full_tensor(), expected, case)
    result.full_tensor().square().sum().backward()
    expected.square().sum().backward()
    for x, y in zip(sharded, inputs, strict=True):
        assert_same(x.grad.full_tensor(), y.grad, case)
    return result, collectives.get_total_counts()


def check_rules(line, grid):
    for op, shapes, options, placements, wanted, reductions in RULES:
        result, collectives = check(line, op, shapes, options, [[p] for p in placements])
        assert (result.placements, collectives) == ((wanted,), reductions), (op.__name__, shapes)
        check(grid, op, shapes, options, [[p, p] for p in placements])
    check(grid, tc.gemm, [(2, 3, 4), (4, 3), (3, 3)], {}, [[S(0), S(2)], [R, S(0)], [R, R]])


def check_other_placements(line):
    for first, second in itertools.product([S(0), S(1)], repeat=2):
        check(line, tc.trmm, [(5, 5), (5, 4)], {}, [[first], [second]])
    check(line, tc.causal_scores, [(6, 3, 4), (3, 3, 4)], {"fill": 0.0}, [[S(0)], [S(0)]])
    (a,) = make([(4, 4)])
    part = DTensor.from_local(a, line, [Partial()])
    assert_same(tc.syrk(part).full_tensor(), line.size() ** 2 * a @ a.mT)
    with pytest.raises(TypeError, match="b has type Tensor; expected a DTensor"):
        tc.trmm(part, a)


def check_out_and_rounding(line):
    a, b, old = make([(4, 3, 3)] * 3)
    for placement in (S(0), S(1)):
        x, y, out = spread(line, (a, b, old.clone()), [[S(0)], [S(0)], [placement]])
        assert tc.gemmt(x, y, fill=None, out=out) is out
        assert_same(out.full_tensor(), plain(tc.gemmt)(a, b, fill=old))
    (wide,) = spread(line, [torch.randn(33, 64)], [[S(1)]])
    total = tc.syrk(wide).to_local()
    assert_same(total, total.mT)
    # Each share of this sum overflows float16 by itself.
    row = torch.tensor([[300.0, -300, 300, -300]]).half()
    assert_same(tc.gemm(*spread(line, (row, row.abs().mT), [[S(1)], [S(0)]])).to_local(), [[0]])


def check_attention(line):
    shapes = [(4, 8, 3, 2), (4, 4, 5, 2), (4, 4, 5, 3)]
    cases = [
        (tc.causal_softmax, shapes[:1], [S(0), S(0)], S(0)),
        (tc.causal_softmax, shapes[:1], [S(1), R], S(1)),
        (tc.causal_probs, shapes[:2], [S(1), S(1), R], S(1)),
        (tc.causal_attention, shapes, [S(0)] * 4, S(0)),
        (tc.causal_attention, shapes, [S(1), S(1), S(1), R], S(1)),
        (tc.causal_attention, [shapes[0], (1, 1, 5, 2), (1, 1, 5, 3)], [S(1), R, R, R], S(1)),
        (tc.causal_attention, shapes, [S(2), S(2), S(3), S(1)], None),  # these must move first
    ]
    for op, sizes, placements, wanted in cases:
        keys = sizes[0][-1] if op is tc.causal_softmax else 5
        inputs, options = attention.make(sizes, {"key_mask": (4, keys)})
        whole = [*(x.detach() for x in inputs), options["key_mask"]]
        *sharded, key_mask = spread(line, whole, [[p] for p in placements])
        with CommDebugMode() as collectives:
            result = op(*(x.requires_grad_() for x in sharded), key_mask=key_mask)
        assert wanted is None or (result.placements, collectives.get_total_counts()) == ((wanted,), 0)
        expected = attention.plain(op)(*inputs, **options)
        result.full_tensor().square().sum().backward()
        attention.assert_close(
            [result.full_tensor(), *(x.grad.full_tensor() for x in sharded)],
            [expected, *torch.autograd.grad(expected.square().sum(), inputs)],
            (op.__name__, placements),
        )


def check_attention_options(line):
    inputs = attention.make([(4, 8, 5, 2), (4, 4, 5, 2), (4, 4, 5, 3), (8,)], {})[0]
    ids, options = torch.arange(20).view(4, 5) // 3, {"window": 2, "softcap": 1.0, "return_lse": True}
    expected = attention.causal_attention(*inputs[:3], sinks=inputs[3], segment_ids=ids, **options)
    gradients = torch.autograd.grad(sum(x.square().sum() for x in expected), inputs)
    for placements in ([S(0), S(0), S(0), R, S(0)], [S(1), S(1), S(1), S(0), R]):
        *sharded, own_ids = spread(line, [*(x.detach() for x in inputs), ids], [[p] for p in placements])
        q, k, v, sinks = (x.requires_grad_() for x in sharded)
        found = [
            x.full_tensor() for x in tc.causal_attention(q, k, v, sinks=sinks, segment_ids=own_ids, **options)
        ]
        sum(x.square().sum() for x in found).backward()
        attention.assert_close([*found, *(x.grad.full_tensor() for x in sharded)], [*expected, *gradients])
        assert not tc.causal_attention(q, k, v, dropout_p=1.0).full_tensor().any()


def check_solves(line):
    for op, plain_op in solves.PLAIN.items():
        inputs, place = solves.operands(op, 3, 4, ((4,), (4,)))
        by_columns = [R if index == place else S(2) for index in range(len(inputs))]
        for placements, wanted in (([S(0)] * len(inputs), S(0)), (by_columns, by_columns[place - 1])):
            sharded = [x.requires_grad_() for x in spread(line, inputs, [[p] for p in placements])]
            result, whole = op(*sharded), [x.clone().requires_grad_() for x in inputs]
            assert result.placements == (wanted,), op.__name__
            solves.assert_close(result.full_tensor(), plain_op(*inputs))
            result.full_tensor().square().sum().backward()
            for x, gradient in zip(
                sharded, torch.autograd.grad(op(*whole).square().sum(), whole), strict=True
            ):
                solves.assert_close(x.grad.full_tensor(), gradient)
    signs = torch.tensor([1.0, 1, -1, 1]).view(4, 1, 1)
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 2"):  # on every rank
        solves.cholesky(*spread(line, [signs], [[S(0)]]))
    a, *out = spread(line, [4 * signs, signs * 0, torch.ones(4, dtype=torch.int32)], [[S(0)]] * 3)
    solves.cholesky_ex(a, out=out)
    assert out[0].full_tensor()[[0, 1, 3]].eq(2).all() and out[1].full_tensor().tolist() == [0, 0, 1, 0]


def check_lu(line):
    cases = [(op, lu_ops.operands(op, 3, 4, ((4,), (4,))), [S(0)] * 3) for op in lu_ops.FUNCTIONS]
    cases.append((tc.solve_ex, lu_ops.operands(tc.solve, 3, 4), [R, S(1)]))
    # Each shard of this matrix b has the shape of vectors.
    cases.append((tc.solve, lu_ops.operands(tc.solve, 2, 2, ((8,), ())), [S(0), R]))
    cases.append((tc.solve, [lu_ops.shuffled(4, 3, 3), torch.randn(4, 3).double()], [S(0), S(0)]))
    for op, inputs, placements in cases:
        sharded = spread(line, inputs, [[p] for p in placements[: len(inputs)]])
        leaves = sharded[0].requires_grad_(), inputs[0].clone().requires_grad_()
        results = [x.full_tensor() for x in lu_ops.as_tuple(op(*sharded))]
        expected = lu_ops.as_tuple(lu_ops.plain(op, leaves[1], *inputs[1:]))
        lu_ops.assert_close(results, expected, op.__name__)
        for each in (results, expected):
            each[op is tc.slogdet].square().sum().backward()
        torch.testing.assert_close(leaves[0].grad.full_tensor(), leaves[1].grad)
    singular, b = spread(line, [torch.ones(2, 2), torch.ones(2, 4)], [[R], [S(1)]])
    assert tc.solve_ex(singular, b).info.full_tensor() == 2


def check_qr(line):
    a, b = qr_ops.operands(tc.lstsq, 5, 3, 4, ((4,), (4,)))
    for op, inputs, placements in (
        (tc.qr, [a], [S(0)]),
        (lambda x: tc.qr(x, "r").R, [a], [S(0)]),
        (tc.geqrf, [a], [S(0)]),
        (tc.householder_product, torch.geqrf(a), [S(0), S(0)]),
        (tc.lstsq, [a, b], [S(0), S(0)]),
        (tc.lstsq, [a, b], [R, S(2)]),
    ):
        sharded = [x.requires_grad_() for x in spread(line, inputs, [[p] for p in placements])]
        whole = [x.clone().requires_grad_() for x in inputs]
        results, expected = (qr_ops.as_tuple(op(*x)) for x in (sharded, whole))
        assert all(x.placements == (placements[-1],) for x in results)
        results = [x.full_tensor() for x in results]
        for each in (results, expected):
            sum(x.sin().sum() for x in each).backward()
        found = [*results, *(x.grad.full_tensor() for x in sharded)]
        for pair in zip(found, [*expected, *(x.grad for x in whole)], strict=True):
            solves.assert_close(*pair)
    a[2] = 1
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 2"):  # on every rank
        tc.lstsq(*spread(line, [a, b], [[S(0)]] * 2))


def check_compile(line):
    a, b = make([(4, 4), (4, 8)])
    compiled = torch.compile(lambda x, y: tc.syrk(tc.trmm(x, y)), backend="aot_eager", fullgraph=True)
    assert_same(compiled(*spread(line, (a, b), [[R], [S(1)]])).full_tensor(), plain(tc.syrk)(a.tril() @ b))


def check_all(world):
    line = init_device_mesh("cpu", (world,))
    check_rules(line, init_device_mesh("cpu", (2, world // 2)))
    check_other_placements(line)
    check_out_and_rounding(line)
    check_attention(line)
    check_attention_options(line)
    check_solves(line)
    check_lu(line)
    check_qr(line)
    check_compile(line)
