"""What surrounds the schedules: failures, meshes, `out=`, forced kernels, autograd and torch.compile."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, init_device_mesh
from torch.utils.flop_counter import FlopCounterMode

import trimat_cutlass as tc
from tests.distributed.support import (
    PLAIN,
    R,
    S,
    assert_close,
    check,
    every_solve,
    hidden,
    mesh_of,
    meshes,
    random,
    small_blocks,
    spread,
)
from tests.support.exhaustive import only_exhaustive

CHECKS = []


def on_every_rank(function, wrap=pytest.param):
    CHECKS.append(wrap(function))
    return function


@on_every_rank
def every_rank_learns_of_the_first_failure():
    for mesh in meshes([4, 3]):
        for place, upper, value in ((0, False, -1), (13, True, math.nan), (22, False, 0)):
            a = hidden(2, 23, 23, upper=upper)
            a[1, place, place] = a[1, 22, 22] = value
            sharded, out = (spread(mesh, x, S(1 + upper)) for x in (a, torch.ones_like(a)))
            factor, info = tc.cholesky_ex(sharded, upper=upper)
            assert info.placements == (R,) and info.to_local().tolist() == [0, place + 1]
            assert_close(factor[0], PLAIN[tc.cholesky](a[0], upper))
            with pytest.raises(torch.linalg.LinAlgError, match=f"element 1.*order {place + 1} "):
                tc.cholesky(sharded, upper=upper, out=out)
            assert out.to_local().eq(1).all()


@on_every_rank
def ranks_outside_the_mesh_may_make_the_same_calls():
    a, b = (spread(mesh_of(2), x, S(0)) for x in (hidden(5, 5), random(5, 2)))
    x = tc.cholesky_solve(b, tc.cholesky(a))
    assert x.shape == (5, 2) and bool(x.to_local().numel()) == (dist.get_rank() > 1)


@on_every_rank
def other_dimensions_of_a_mesh_split_the_batch_or_replicate():
    grid = init_device_mesh("cpu", (2, 2))
    for op, inputs, placements, wanted in (
        (tc.cholesky, [hidden(3, 9, 9)], [(S(0), S(2))], (S(0), S(2))),
        (tc.cholesky, [hidden(9, 9)], [(S(0), S(1))], (S(0), R)),
        (tc.cholesky_inverse, [hidden(9, 9)], [(S(0), S(0))], (S(0), R)),
        (tc.trsm, [hidden(9, 9), random(3, 9, 4)], [(R, S(0)), (S(0), S(1))], (S(0), S(1))),
        (tc.trmm, [hidden(3, 9, 9), random(9)], [(S(1), S(0)), (R, R)], (S(1), S(0))),
        (tc.syrk, [random(9, 4), random(3, 1, 9)], [(S(0), R), (R, S(0))], (S(1), S(0))),
    ):
        assert check(grid, op, inputs, placements).placements == wanted


@on_every_rank
def results_follow_the_right_hand_sides_or_the_matrix():
    line, a, b = mesh_of(4), hidden(9, 9), random(9, 5)
    for op, inputs, placements, wanted in (
        (tc.trsm, [a, b], [S(1), R], S(0)),
        (tc.trsm, [a, b], [R, S(0)], S(0)),
        (tc.trmm, [a, b], [S(0), S(1)], S(1)),
        (tc.trsm, [hidden(4, 9, 9), b], [S(0), S(0)], S(0)),  # Each rank keeps its own triangle.
        (tc.syrk, [b], [S(1)], S(1)),
        (tc.syrk, [b, a], [R, S(1)], S(1)),
        (tc.syrk, [b.mT], [S(1)], R),
    ):
        assert check(line, op, inputs, placements).placements == (wanted,)
    partial = DTensor.from_local(b / 4, line, [Partial()])
    assert_close(tc.trsm(spread(line, a, S(0)), partial), PLAIN[tc.trsm](a, b))


@on_every_rank
def sizes_may_be_zero():
    for op, inputs in (
        (tc.cholesky, [hidden(0, 0)]),
        (tc.cholesky, [hidden(0, 5, 5)]),
        (tc.cholesky_inverse, [hidden(0, 0)]),
        (tc.cholesky_solve, [random(5, 0), hidden(5, 5)]),
        (tc.trsm, [hidden(0, 0), random(0, 3)]),
        (tc.trmm, [hidden(5, 0), random(0, 3)]),
        (tc.syrk, [random(5, 0)]),
    ):
        check(mesh_of(4), op, inputs, [S(x.dim() - 2) for x in inputs])


@on_every_rank
def views_are_read_where_they_lie():
    dtype = torch.complex128
    a, b = hidden(11, 11, dtype=dtype, upper=True), random(6, 11, dtype=dtype)
    x, y = (spread(mesh_of(4), each, S(0)) for each in (a, b))
    for op in (tc.trsm, tc.trmm):
        assert_close(op(x.mH, y.mH), PLAIN[op](a.mH, b.mH))
    with FlopCounterMode(display=False):  # below a mode, PyTorch ignores conjugation by default
        factor = tc.cholesky(x.mH)
        inverse = tc.cholesky_inverse(x, upper=True)
    assert_close(factor, PLAIN[tc.cholesky](a.mH))
    assert_close(inverse, PLAIN[tc.cholesky_inverse](a, upper=True))


@on_every_rank
def what_does_not_count_changes_nothing():
    line, a, b = mesh_of(4), hidden(14, 14, dtype=torch.complex128), random(14, 5, dtype=torch.complex128)
    late, noisy = b.clone(), a.clone()
    late[10], noisy.diagonal().imag[:] = math.nan, math.nan
    for dim in (0, 1):
        for op in (tc.trsm, tc.trmm):
            found = op(spread(line, a, S(dim)), spread(line, late, S(0))).full_tensor()
            torch.testing.assert_close(found[:10], PLAIN[op](a, b)[:10])
            assert found[10:].isnan().all()
    assert_close(tc.cholesky(spread(line, noisy, S(0))), PLAIN[tc.cholesky](a))
    assert_close(
        tc.herk(spread(line, b, S(0)), spread(line, noisy, S(0)), beta=2), PLAIN[tc.herk](b, a, beta=2)
    )


@on_every_rank
def only_the_triangle_of_a_factor_s_gradient_counts():
    a, grad = spread(mesh_of(4), hidden(10, 10), S(0)).requires_grad_(), hidden(10, 10)
    factor = tc.cholesky(a)
    given = (spread(mesh_of(4), x, S(0)) for x in (grad, grad.tril()))
    found = [torch.autograd.grad(factor, a, x, retain_graph=True)[0].to_local() for x in given]
    assert torch.equal(*found)


@on_every_rank
def autocast_leaves_the_solves_alone():
    with torch.autocast("cpu"):
        every_solve(mesh_of(4), 7, 5)


@on_every_rank
def out_may_be_an_input_or_lie_otherwise():
    line, a, b = mesh_of(4), hidden(10, 10), random(10, 4)
    x, y, info = spread(line, a, S(0)), spread(line, b, S(0)), spread(line, torch.tensor(7).int(), R)
    for placement in (S(1), R):
        assert_close(tc.cholesky(x, out=spread(line, a, placement)), PLAIN[tc.cholesky](a))
        assert_close(tc.trmm(x, y, out=spread(line, b, placement)), PLAIN[tc.trmm](a, b))
    assert tc.trsm(x, y, out=y) is y and tc.cholesky_ex(x, out=(x, info)).L is x and info.to_local() == 0
    assert_close(y, PLAIN[tc.trsm](a, b))
    assert_close(x, PLAIN[tc.cholesky](a))
    for op in (tc.trsm, tc.trmm):
        found = check(line, op, [a.half(), b.half()], [S(0), S(0)], out_dtype=torch.float32)
        assert found.dtype == torch.float32


@on_every_rank
def every_rank_refuses_a_kernel_that_one_cannot_run():
    a = hidden(2, 2)  # Two ranks have no step of their own.
    check(mesh_of(4), tc.cholesky, [a], [S(0)], kernel="torch")
    for op, kernel, message in (
        (tc.cholesky, "sm80", "cannot serve"),
        (tc.syrk, "sm80", "cannot serve"),
        (tc.syrk, "none", "does not exist"),
    ):
        with pytest.raises(ValueError, match=message):
            op(spread(mesh_of(4), a, S(0)), kernel=kernel)


@on_every_rank
def every_rank_refuses_shards_that_are_cut_otherwise():
    own = torch.ones(38, 38).tensor_split(4)[dist.get_rank()]
    a = DTensor.from_local(own, mesh_of(4), [S(0)], shape=torch.Size((38, 38)), stride=(38, 1))
    with pytest.raises(ValueError, match=r"a has a shard of \(9, 38\) on rank 2; expected \(10, 38\)"):
        tc.cholesky(a)
    with pytest.raises(ValueError, match=r"a has shape \(36, 38\) on rank 2; expected \(40, 38\)"):
        tc.syrk(DTensor.from_local(own, mesh_of(4), [S(0)]))


def _likelihood(a, b):
    factor = tc.cholesky(tc.syrk(b, a))
    return tc.cholesky_solve(tc.trmm(factor, b), factor) + tc.trsm(tc.cholesky_inverse(factor), b)


@functools.partial(on_every_rank, wrap=only_exhaustive)
def compiled_calls_have_the_same_bits():
    mesh, inputs, found = mesh_of(2), (hidden(9, 9), random(9, 4)), []
    if mesh.get_coordinate() is None:
        return
    for function in (_likelihood, torch.compile(_likelihood, backend="aot_eager", fullgraph=True)):
        a, b = (spread(mesh, x, S(0)).requires_grad_() for x in inputs)
        result = function(a, b)
        result.to_local().square().sum().backward()
        found.append([x.to_local() for x in (result, a.grad, b.grad)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    with pytest.raises(torch.linalg.LinAlgError):
        function(spread(mesh, inputs[0] - 99 * torch.eye(9), S(0)).requires_grad_(), b)


@functools.partial(on_every_rank, wrap=only_exhaustive)
def gradients_have_gradients():
    if torch.__version__ < "2.13":  # DTensor has none
        return
    inputs, found = (hidden(6, 6), random(6, 4)), []
    for a, b in ([spread(mesh_of(4), x, S(0)) for x in inputs], inputs):
        leaves = a.requires_grad_(), b.requires_grad_()
        first = torch.autograd.grad(_likelihood(*leaves).pow(2).sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(x.pow(2).sum() for x in first), leaves))
    torch.testing.assert_close([x.full_tensor() for x in found[0]], found[1])


def with_small_blocks(function):
    with small_blocks():
        function()


@pytest.mark.parametrize("function", CHECKS)
def test_that(on_ranks, function):
    on_ranks(with_small_blocks, function)
