"""`trimat_cutlass.jax.accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg
from jax.scipy.stats import multivariate_normal

import trimat_cutlass.jax as tj
from tests.jax.cases import N, assert_close, draw, exactly, positive_definite, requested
from tests.jax.conftest import on_cards
from tests.jax.test_functions import derivatives
from trimat_cutlass._jit import driver
from trimat_cutlass._jit.spec import Card
from trimat_cutlass.jax import _speed

# It is not symmetric, so that it matters which of its entries are read.
A = positive_definite((N, N), "float32") + draw((N, N), "float32", 1) / 16
B = draw((N, N), "float32", 2)


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


LARGE = shaped(1024, 1024)


def _solve(**flags):
    return lambda a, b: lax.linalg.triangular_solve(a, b[0] if "lower" in flags else b, **flags)


PROGRAMS = {
    "symmetrized": lambda a, b: jnp.linalg.cholesky(a),
    "unsymmetrized": lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b),
    "density": lambda a, b: multivariate_normal.logpdf(b, b[0], a),
    "solve": jnp.linalg.solve,
    "from the left": _solve(left_side=True, transpose_a=True, unit_diagonal=True),
    "a row from the right": _solve(lower=True),
}


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive("gpu")] * (x != "density")) for x in PROGRAMS]
)
@on_cards
def test_values_and_derivatives_are_those_of_jax(place, at_any_size, name):
    function, operands = derivatives(PROGRAMS[name], 1), ([A, B], [B, A])
    exact = exactly(function, *operands)
    with tj.accelerate(), jax.numpy_dtype_promotion("strict"):
        assert requested(function, *operands)
        assert_close(jax.jit(function)(*operands), exact, "float32")


@pytest.mark.exhaustive
@on_cards
def test_complex_conventions_are_those_of_jax(place, at_any_size):
    def program(a, b):
        return [
            PROGRAMS["symmetrized"](a, b),
            PROGRAMS["unsymmetrized"](a, b),
            _solve(conjugate_a=True)(a, b),
        ]

    a, b = (x + draw(x.shape, "complex128", 3) / 16 for x in (A, B))
    function, operands = derivatives(lambda a, b: sum(program(a, b)), 1), ([a, b], [b, a])
    exact = exactly(function, *operands)
    with tj.accelerate():
        assert "cholesky_ex" in requested(function, *operands)
        assert_close(jax.jit(function)(*operands), exact, "complex128")


@pytest.mark.exhaustive
@on_cards
def test_what_does_not_gain_has_the_same_derivatives_by_jax(place, at_any_size, monkeypatch):
    monkeypatch.setattr(_speed, "gains", lambda request, is_differentiated: False)
    function, operands = derivatives(PROGRAMS["density"], 1), ([A, B], [B, A])
    exact = exactly(function, *operands)
    with tj.accelerate():
        assert not requested(function, *operands)
        assert_close(jax.jit(function)(*operands), exact, "float32")


@on_cards
def test_a_failed_factor_is_nan_as_in_jax(place, at_any_size):
    a = np.stack([A, A, A])
    a[1, 3, 3] = -1
    exact = exactly(jnp.linalg.cholesky, a)
    with tj.accelerate():
        found = np.array(jnp.linalg.cholesky(a))
    np.testing.assert_array_equal(found[1], exact[1])
    assert_close(found[::2], exact[::2], "float32")


@on_cards
def test_the_switch_is_seen_through_the_caches_of_jax(place):
    function, own = jax.jit(jnp.linalg.cholesky), lax.linalg.cholesky
    assert requested(function, LARGE) == []
    with tj.accelerate() as outer:
        tj.accelerate().remove()
        assert requested(function, LARGE) == ["cholesky_ex"]
        assert "cholesky_ex" in requested(jax.grad(lambda a: function(a).sum()), shaped(8, 8))
        solve = linalg.solve_triangular
        assert [requested(solve, LARGE, shaped(1024, columns)) for columns in (1, 8)] == [[], ["trsm"]]
        # The size that counts is the one after vmap.
        assert requested(function, shaped(8, 8)) == []
        assert requested(jax.vmap(function), shaped(2**16, 8, 8)) == ["cholesky_ex"]
    outer.remove()
    assert requested(function, LARGE) == [] and lax.linalg.cholesky is own


@on_cards
def test_the_gradient_of_a_density_has_no_dense_product(place):
    gradient, vector = jax.grad(multivariate_normal.logpdf, 2), shaped(1024)
    with tj.accelerate():
        found = requested(gradient, vector, vector, LARGE)
    assert sorted(found) == ["_cholesky_gradient", "cholesky_ex", "trsm", "trsm"]


def test_what_is_passed_on(xla_card):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    sharded = jax.ShapeDtypeStruct(
        (2, 1024, 1024), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("batch"))
    )
    by_hand = jax.shard_map(jnp.linalg.cholesky, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    with tj.accelerate():
        assert requested(by_hand, sharded) == ["cholesky_ex"]
        assert requested(jnp.linalg.cholesky, sharded) == []
        for x in (LARGE, shaped(*jax.export.symbolic_shape("n, n"))):
            assert "trimat_cutlass(" not in jax.export.export(jax.jit(jnp.linalg.cholesky))(x).mlir_module()


@pytest.mark.parametrize("capability", [75, 89])
def test_a_card_that_is_not_known_to_gain_is_left_alone(xla_card, capability):
    xla_card.host_card.card = Card.typical(capability)
    with tj.accelerate():
        assert requested(jnp.linalg.cholesky, LARGE) == []


def test_a_broken_compiler_only_warns(xla_card, monkeypatch):
    monkeypatch.setattr(driver, "load_kernel", lambda program, device: 1 / 0)
    with tj.accelerate(), pytest.warns(RuntimeWarning, match="leaves every call to JAX: division by zero"):
        assert requested(jnp.linalg.cholesky, LARGE) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: lax.linalg.cholesky(A[:2], symmetrize_input=False),
        lambda: lax.linalg.cholesky(A.astype("int32"), symmetrize_input=False),
        lambda: lax.linalg.triangular_solve(A, B[:, :2]),
        lambda: lax.linalg.triangular_solve(A, B[None]),
        lambda: lax.linalg.triangular_solve(A, B, upper=True),
    ],
)
def test_errors_are_those_of_jax(xla_card, call):
    with pytest.raises((TypeError, ValueError)) as own:
        call()
    with tj.accelerate(), pytest.raises(own.type) as raised:
        call()
    assert str(raised.value) == str(own.value)
