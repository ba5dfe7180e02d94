"""Values and derivatives of `trimat_cutlass.jax`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import trimat_cutlass as tc
import trimat_cutlass.jax as tj
from tests.jax.cases import CASES, DEFINITIONS, N, assert_close, draw, exactly, positive_definite, requested
from tests.jax.conftest import on_cards
from tests.test_docstrings import missing_parts, run_example
from trimat_cutlass.jax import _lowering


def cases(*names):
    """Without --exhaustive, the GPU runs only one solve and one product."""
    by_name = {str(case): case for case in CASES}
    rare = [pytest.mark.exhaustive("gpu")]
    chosen = [
        pytest.param(by_name[x], id=x, marks=[] if x in ("cholesky", "trmm-left") else rare)
        for x in names or by_name
    ]
    return pytest.mark.parametrize("case", chosen)


def derivatives(function, order):
    """From operands and directions to the value, both first derivatives, and perhaps second ones."""

    def first(operands, directions):
        value, tangent = jax.jvp(function, operands, directions)
        return value, tangent, jax.vjp(function, *operands)[1](jnp.sin(value / 8))

    def second(operands, directions):
        found, pull = jax.vjp(first, operands, directions)
        return found, jax.jvp(first, (operands, directions), (directions, directions))[1], pull(found)

    return first if order == 1 else second


def check_derivatives(case, dtype, order):
    """By the kernels, and by JAX's own operations, which serve on the CPU."""
    operands = case.operands(dtype)
    directions = [draw(x.shape, dtype, 9) for x in operands]
    ways = [derivatives(functools.partial(case.ours, kernel=kernel), order) for kernel in (None, "jax")]
    found = jax.jit(lambda *x: [way(*x) for way in ways])(case.with_nan_where_unread(operands), directions)
    assert {x.dtype.name for x in jax.tree.leaves(found)} == {dtype}
    assert_close(found, [exactly(derivatives(case.definition, order), operands, directions)] * 2, dtype)


@pytest.mark.sampled(at_most=4)
@cases()
@on_cards
def test_values_and_first_derivatives(place, case):
    check_derivatives(case, "float32", 1)


@pytest.mark.exhaustive
@cases("cholesky-upper", "trtri-upper-unitriangular", "cholesky_solve-upper", "herk-beta")
@on_cards
def test_complex_second_derivatives(place, case):
    check_derivatives(case, "complex128", 2)


@pytest.mark.exhaustive
@cases("trsm-alpha", "trmm-diagonal-alpha")
@on_cards
def test_16_bits(place, case):
    check_derivatives(case, "bfloat16", 1)
    operands = case.operands("bfloat16")
    for kernel in (None, "jax"):
        found = case.ours(*operands, out_dtype=jnp.float32, kernel=kernel)
        assert_close(found, exactly(case.definition, *operands), "float32")
    (pulled,) = jax.linear_transpose(functools.partial(case.ours, operands[0]), operands[1])(
        case.ours(*operands)
    )
    exact = exactly(lambda a, b: jax.vjp(case.definition, a, b)[1](case.definition(a, b))[1], *operands)
    assert_close(pulled, exact, "bfloat16")


@pytest.mark.exhaustive("gpu")
@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize(("dtype", "upper"), [("float16", False), ("float64", True)])
def test_a_failed_factor_is_nan_and_its_neighbours_are_not(place, dtype, upper):
    a = positive_definite((3, N, N), dtype)
    exact = exactly(functools.partial(jnp.linalg.cholesky, upper=upper), a)
    a[1, N - 1, N - 1] = -1
    found = np.array(tj.cholesky(a, upper=upper))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found[1], np.where(exact[1] == 0, 0, np.nan))
    assert_close(found[::2], exact[::2], dtype)


@pytest.mark.exhaustive("gpu")
@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("left", [True, False])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_is_not_touched_by_what_it_does_not_see(place, left):
    a, b = np.ones((4, 4)), np.ones((2, 4, 2))
    b[0, 2, 0], b[1, 1, 1], a[3, 0] = np.nan, -np.inf, np.inf
    exact = np.stack([(a[row, : row + 1, None] * b[:, : row + 1]).sum(1) for row in range(4)], 1)
    found = tj.trmm(a, b) if left else tj.trmm(a.T, b.swapaxes(1, 2), upper=True, left=False).mT
    np.testing.assert_array_equal(found, exact)


@pytest.mark.exhaustive("gpu")
def test_scaling_comes_before_rounding(place):
    a, b = np.full((1, 1), 256, "float16"), np.full((1, 4), 512, "float16")
    value, pull = jax.vjp(functools.partial(tj.trmm, alpha=2.0**-10), a, b)
    assert value.tolist() == [[128] * 4] and pull(b)[0].tolist() == [[1024]]
    whole, pull = jax.vjp(functools.partial(tj.syrk, out_dtype=jnp.float32), b)
    assert whole.tolist() == [[2**20]] and pull(whole * 2**-30)[0].tolist() == [[1] * 4]


@pytest.mark.exhaustive("cpu")
@on_cards
def test_empty_arrays(place):
    assert tj.cholesky(np.ones((0, 3, 3))).shape == (0, 3, 3)
    assert tj.trsm(np.ones((0, 0)), np.ones((0, 2))).shape == (0, 2)
    assert tj.syrk(np.ones((2, 0)), np.ones((2, 2)), beta=3).tolist() == [[3, 3], [3, 3]]


EYE = np.eye(3, dtype="float32")


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (
            TypeError,
            "a has dtype int32; cholesky expected one of .float16",
            lambda x: tj.cholesky(x.astype(int)),
        ),
        (TypeError, "a has dtype float8_e3m4", lambda x: tj.trtri(x.astype(jnp.float8_e3m4))),
        (TypeError, "b has dtype float16; expected float32", lambda x: tj.trsm(x, x.astype("float16"))),
        (TypeError, "b has type list; expected a JAX or NumPy array", lambda x: tj.trmm(x, [1.0, 2.0, 3.0])),
        (TypeError, "a has type Tensor", lambda x: tj.syrk(torch.eye(3))),
        (TypeError, "upper has type int; expected a bool", lambda x: tj.cholesky_inverse(x, 1)),
        (TypeError, "alpha has type .*Tracer; expected a Python number", lambda x: tj.syrk(x, alpha=x[0, 0])),
        (TypeError, "out_dtype is float16; expected one of", lambda x: tj.syrk(x, out_dtype=jnp.float16)),
        (TypeError, "out_dtype is 'wide'", lambda x: tj.syrk(x, out_dtype="wide")),
        (ValueError, r"a has shape \(2, 3\); expected square", lambda x: tj.cholesky(x[:2])),
        (ValueError, r"b has shape \(2, 3\); expected 3 rows", lambda x: tj.cholesky_solve(x[:2], x)),
        (ValueError, "kernel='torch' does not exist here; .*'jax'", lambda x: tj.trtri(x, kernel="torch")),
    ],
)
def test_bad_input_is_refused_when_it_is_traced(error, message, call):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, EYE)


def test_a_kernel_can_be_forced(xla_card, monkeypatch):
    assert requested(functools.partial(tj.trtri, kernel="jax"), EYE) == []
    assert "reference" in jax.jit(functools.partial(tj.trtri, kernel="reference")).lower(EYE).as_text()
    with pytest.raises(ValueError, match="kernel='batched' cannot serve this call"):
        tj.trtri(EYE, kernel="batched")
    monkeypatch.setattr(_lowering, "cards", lambda platform: {})
    with pytest.raises(ValueError, match="the only kernel is 'jax'"):
        tj.trtri(EYE, kernel="small")


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("name", tj.__all__)
def test_a_docstring_has_every_part_and_a_true_example(name):
    assert missing_parts(getattr(tj, name)) == []
    run_example(getattr(tj, name), tj=tj, jnp=jnp)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_the_keywords_are_those_for_pytorch_less_out(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (tj, tc))
    assert [(x.name, x.kind, x.default) for x in ours] == [
        (x.name, x.kind, x.default) for x in theirs if x.name != "out"
    ]
