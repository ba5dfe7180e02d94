"""`vmap`, `scan`, donation and sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import trimat_cutlass.jax as tj
from tests.jax.cases import (
    DEFINITIONS,
    Case,
    N,
    assert_close,
    draw,
    exactly,
    positive_definite,
    requested,
)
from tests.jax.conftest import on_cards
from tests.support.exhaustive import only_exhaustive
from trimat_cutlass.jax import _lowering

MAPPED = [
    (Case("trsm", ((N, N), (N,))), (0, None)),
    (Case("cholesky_solve", ((N, 2), (3, N, N))), (-1, None)),
    (Case("trmm", ((N, N), (2, N)), {"left": False}), (1, 0)),
    (Case("syrk", ((N, 2), (N, N))), (None, 1)),
]


def with_gradients(function):
    def both(*operands):
        value, pull = jax.vjp(function, *operands)
        return value, pull(jnp.sin(value))

    return both


def likelihood(linalg, a, b):
    """Of a Gaussian, but for constants."""
    factor = linalg["cholesky"](a)
    return (b * linalg["cholesky_solve"](b, factor)).sum((-2, -1)) + jnp.log(factor.diagonal(0, -2, -1)).sum(
        -1
    )


ours, defined = (functools.partial(likelihood, x) for x in (vars(tj), DEFINITIONS))


@on_cards
def test_vmap_over_the_right_hand_side_alone(place):
    solve = jax.vmap(tj.trsm, (None, 0))
    operands = 2 * jnp.eye(2), jnp.array([[2.0, 4.0], [6.0, 8.0]])
    assert solve(*operands).tolist() == [[1, 2], [3, 4]]
    assert requested(solve, *operands) == ["trsm"]


@pytest.mark.exhaustive("gpu")
@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize(("case", "axes"), MAPPED, ids=str)
@on_cards
def test_vmap_over_any_arguments_is_one_call(place, case, axes):
    entries = zip(*(case.operands("float32", 2 * seed) for seed in range(4)), strict=True)
    operands = [x[0] if axis is None else np.stack(x, axis) for x, axis in zip(entries, axes, strict=True)]
    found = jax.jit(with_gradients(jax.vmap(case.ours, axes)))(*operands)
    assert_close(found, exactly(with_gradients(jax.vmap(case.definition, axes)), *operands), "float32")
    assert requested(jax.vmap(case.ours, axes), *operands) == [case.name]


@pytest.mark.exhaustive("gpu")
@on_cards
def test_a_shared_triangle_is_never_copied_for_the_batch(place):
    """Nor is its gradient made for each entry and then added up."""
    n, batch = 256, 512
    gradient = jax.grad(lambda a, b: jax.vmap(tj.trsm, (None, 0))(a, b).sum())
    operands = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((n, n), (batch, n)))
    assert (
        jax.jit(gradient).lower(*operands).compile().memory_analysis().temp_size_in_bytes < batch * n * n / 2
    )


@pytest.mark.exhaustive
@on_cards
def test_a_third_derivative(place):
    """Of the logarithm of the determinant of `a + t * s`."""
    a, s = (positive_definite((N, N), "float64", seed) for seed in (0, 1))
    third = jax.grad(jax.hessian(lambda t: 2 * jnp.log(tj.cholesky(a + t * s).diagonal()).sum()))
    exact = 2 * np.trace(np.linalg.matrix_power(np.linalg.solve(a, s), 3))
    assert_close(jax.jit(third)(0.0), exact, "float64")


@pytest.mark.exhaustive
@on_cards
def test_scan_with_a_checkpoint_and_its_gradient(place):
    def loss(function, a, rows):
        def step(a, b):
            return a + b @ b.T, function(a, b)

        return jax.lax.scan(jax.checkpoint(step), a, rows)[1].sum()

    operands = positive_definite((N, N), "float32"), draw((5, N, 1), "float32")
    found, exact = (jax.value_and_grad(functools.partial(loss, x), (0, 1)) for x in (ours, defined))
    assert_close(jax.jit(found)(*operands), exactly(exact, *operands), "float32")


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("case", [Case("cholesky", ((N, N),)), Case("trsm", ((N, N), (N, 3)))], ids=str)
@on_cards
def test_a_large_operand_is_overwritten_only_if_it_is_donated(place, case, monkeypatch):
    monkeypatch.setattr(_lowering, "_LEAST_IN_PLACE_BYTES", 0)
    *others, last = operands = case.operands("float32")
    exact, given = exactly(case.definition, *operands), jnp.array(last)
    assert_close(jax.jit(case.ours)(*others, given), exact, "float32")
    assert (np.array(given) == last).all()
    given = jnp.array(last) + 0
    address, donating = given.unsafe_buffer_pointer(), jax.jit(case.ours, donate_argnums=len(others))
    assert "output_operand_alias" in donating.lower(*operands).as_text()
    found = donating(*others, given)
    assert given.is_deleted() and found.unsafe_buffer_pointer() == address
    assert_close(found, exact, "float32")


@pytest.mark.exhaustive
@on_cards
def test_an_operand_that_is_also_the_triangle_is_not_overwritten(place, monkeypatch):
    monkeypatch.setattr(_lowering, "_LEAST_IN_PLACE_BYTES", 0)
    a = positive_definite((200, 200), "float32")
    found = jax.jit(lambda a: tj.trsm(a, a), donate_argnums=0)(jnp.array(a) + 0)
    assert_close(found, np.linalg.solve(np.tril(a).astype("float64"), a), "float32")


@pytest.mark.exhaustive("gpu")
@pytest.mark.parametrize("way", ["shard_map", only_exhaustive("automatic"), only_exhaustive("explicit")])
def test_a_sharded_batch(place, way):
    """The right-hand side is shared, so its gradient is added up over the devices."""
    kind = jax.sharding.AxisType.Explicit if way == "explicit" else jax.sharding.AxisType.Auto
    mesh, split = jax.make_mesh((len(place),), ("batch",), (kind,), devices=place), jax.P("batch")
    a, b = positive_definite((2 * len(place), N, N), "float32"), draw((N, 1), "float32")
    function = ours
    if way == "shard_map":
        function = jax.shard_map(ours, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    elif way == "explicit":
        function = lambda a, b: tj.cholesky_solve(b, tj.cholesky(a))  # noqa: E731
    definition = jnp.linalg.solve if way == "explicit" else defined
    with jax.set_mesh(mesh):
        found = jax.jit(with_gradients(function))(jax.device_put(a, split), b)
    assert_close(found, exactly(with_gradients(lambda a, b: definition((a + a.mT) / 2, b)), a, b), "float32")
    assert way == "automatic" or found[0].sharding.shard_shape(found[0].shape)[0] == 2
