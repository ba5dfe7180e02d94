"""The solves as primitives. Every factor is seen as the lower `L` of `L @ L.mH`."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from ._compat import CHOLESKY_MIRRORS_TANGENT, own_cholesky, own_triangular_solve
from ._primitive import Primitive, Tangents, request_of, total
from ._products import matmul, product, scaled
from ._request import Request
from ._views import LOWER, View, adjoint, hermitian_part, masked, mirrored, with_half_diagonal


def trsm(a: View, b: Array, kernel: str | None, left: bool = True, alpha: Any = 1.0, **dtype: Any) -> Array:
    return _TRSM(a, View(b), left=left, alpha=alpha, kernel=kernel, **dtype)


def as_factor(x: Array, upper: bool) -> View:
    return View(x, False, LOWER.T).H if upper else View(x, False, LOWER)


def _own_solve(a: View, b: Array, left: bool = True) -> Array:
    assert a.part
    flags = {"lower": a.part.upper == a.transposed, "unit_diagonal": a.part.unit}
    solve: Callable[..., Array] = functools.partial(
        own_triangular_solve, left_side=left, transpose_a=a.transposed, **flags
    )
    if a.shape[:-2] != b.shape[:-2]:  # By vmap's rule, a shared triangle is not copied.
        solve = jnp.vectorize(solve, signature="(n,n),(r,c)->(r,c)")
    return solve(a.array, b)


def _identity_like(x: View) -> Array:
    return jnp.zeros_like(x.array) + jnp.eye(x.shape[-1], dtype=x.array.dtype)[(None,) * (x.array.ndim - 2)]


class _Solve(Primitive):
    widens = True


class _Trsm(_Solve):
    name = "trsm"
    linear_in = (1,)

    def plain(self, a: View, b: View, *, left: bool, alpha: Any, **_: Any) -> Array:
        return _own_solve(a, scaled(b.array, alpha), left)

    def request(self, a: Any, b: View, *, left: bool, alpha: Any, **_: Any) -> Request:
        flags = {"upper": a.part.upper, "unitriangular": a.part.unit}
        return request_of("trsm", {"a": a, "b": b}, left=left, alpha=alpha, **flags)

    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        (da, db), x = tangents, View(result)
        kernel, left, alpha = options["kernel"], options["left"], options["alpha"]
        moved = da and product(*((da, x) if left else (x, da)), kernel, alpha=-1.0)
        given = db and scaled(db.array, alpha)
        return trsm(views[0], total(moved, given), kernel, left)

    def cotangent(self, views: Any, index: int, cotangent: Array, **options: Any) -> Array:
        return trsm(views[0].T, cotangent, **options)


class _Trtri(_Solve):
    name = "trtri"

    def plain(self, a: Any, **_: Any) -> Array:
        return masked(_own_solve(a, _identity_like(a)), a.part)

    def request(self, a: Any, **_: Any) -> Request:
        return request_of("trtri", {"a": a}, upper=a.part.upper, unitriangular=a.part.unit)

    def tangent(self, views: Any, tangents: Any, result: Array, **options: Any) -> Array:
        (da,), part, kernel = tangents, views[0].part._replace(unit=False), options["kernel"]
        x, da = View(result, False, part), da if da.part == part else View(da.dense(), False, part)
        return product(View(product(x, da, kernel), False, part), x, kernel, alpha=-1.0)


class _CholeskySolve(_Solve):
    name = "cholesky_solve"
    linear_in = (1,)

    def plain(self, factor: View, b: View, **_: Any) -> Array:
        return _own_solve(factor.H, _own_solve(factor, b.array))

    def request(self, factor: View, b: View, **_: Any) -> Request:
        return request_of("cholesky_solve", {"factor": factor, "b": b}, upper=False)

    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        factor, (moved, db), kernel = views[0], tangents, options["kernel"]
        terms = [db and db.array]
        for outer, inner in ((moved, factor), (factor, moved)) if moved else ():
            terms.append(product(outer, View(product(inner.H, View(result), kernel)), kernel, alpha=-1.0))
        return CHOLESKY_SOLVE(factor, View(total(*terms)), kernel=kernel)

    def cotangent(self, views: Any, index: int, cotangent: Array, **options: Any) -> Array:
        return CHOLESKY_SOLVE(views[0].conj(), View(cotangent), **options)


class _CholeskyInverse(_Solve):
    name = "cholesky_inverse"

    def plain(self, factor: View, **_: Any) -> Array:
        return hermitian_part(CHOLESKY_SOLVE.plain(factor, View(_identity_like(factor))))

    def request(self, factor: View, **_: Any) -> Request:
        return request_of("cholesky_inverse", {"factor": factor}, upper=False)

    def tangent(self, views: Any, tangents: Any, result: Array, **options: Any) -> Array:
        kernel = options["kernel"]
        half = trsm(views[0], product(View(result), tangents[0], kernel), kernel, left=False, alpha=-1.0)
        return half + adjoint(half)


class Reading(enum.Enum):
    """What a factorization reads of its matrix, and what its derivative reads of the tangent."""

    TRIANGLE = "the triangle, and the tangent's Hermitian part"  # so the gradient is PyTorch's
    SYMMETRIZED = "the Hermitian part of both"  # JAX's default
    UNSYMMETRIZED = "the triangle, and the tangent as JAX does with symmetrize_input=False"

    def __repr__(self) -> str:
        return self.name.lower()


class _Cholesky(_Solve):
    name = "cholesky"

    def plain(self, a: View, *, upper: bool, reading: Reading, **_: Any) -> Array:
        lower = own_cholesky((a.H if upper else a).dense(), symmetrize_input=reading is Reading.SYMMETRIZED)
        return adjoint(lower) if upper else lower

    def request(self, a: View, *, upper: bool, **_: Any) -> Request:
        return request_of("cholesky_ex", {"a": a}, upper=upper)

    def prepared(self, *arrays: Array, **options: Any) -> tuple[Array, ...]:
        return (hermitian_part(arrays[0]),) if options["reading"] is Reading.SYMMETRIZED else arrays

    def tangent(self, views: Any, tangents: Any, result: Array, **options: Any) -> Array:
        factor, kernel = as_factor(result, options["upper"]), options["kernel"]
        moved = tangents[0].array
        if options["reading"] is Reading.UNSYMMETRIZED:
            if not CHOLESKY_MIRRORS_TANGENT:
                return _factor_tangent(factor, moved, kernel)
            moved = mirrored(moved, hermitian=True)
        lower = _FACTOR_TANGENT(factor, View(moved), kernel=kernel)
        return adjoint(lower) if options["upper"] else lower


def _factor_tangent(factor: View, moved: Array, kernel: str | None) -> Array:
    whole = trsm(factor, trsm(factor.H, moved, kernel, left=False), kernel)
    return product(factor, View(with_half_diagonal(whole), False, LOWER), kernel)


class _FactorTangent(_Solve):
    """The lower `t` with `t @ L.mH + L @ t.mH` = the Hermitian part of `s`.

    It is a primitive for the sake of its transpose, whose plan has a quarter of the formula's work.
    """

    name = "factor_tangent"
    linear_in = (1,)

    def plain(self, factor: View, s: View, *, kernel: str | None) -> Array:
        return _factor_tangent(factor, hermitian_part(s.array), kernel)

    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        (moved, ds), kernel = tangents, options["kernel"]
        by_factor = moved and product(View(result, False, LOWER), moved.H, kernel, alpha=-2.0)
        return _FACTOR_TANGENT(views[0], View(total(by_factor, ds and ds.array)), kernel=kernel)

    def cotangent(self, views: Any, index: int, cotangent: Array, **options: Any) -> Array:
        return _FACTOR_GRADIENT(views[0].conj(), View(cotangent), **options)


class _FactorGradient(_Solve):
    """The Hermitian `x` with `tril(2 * x @ L) = tril(grad)`, but for the diagonal's imaginary part."""

    name = "factor_gradient"
    linear_in = (1,)

    def plain(self, factor: View, grad: View, **_: Any) -> Array:
        half = mirrored(matmul(factor.H.dense(), masked(grad.array, LOWER)) / 2, hermitian=True)
        return hermitian_part(_own_solve(factor, _own_solve(factor.H, half), left=False))

    def request(self, factor: View, grad: View, **_: Any) -> Request:
        return request_of("_cholesky_gradient", {"factor": factor, "grad": grad})

    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        (moved, of_grad), kernel = tangents, options["kernel"]
        by_factor = moved and product(View(result), moved, kernel, alpha=-2.0)
        return _FACTOR_GRADIENT(views[0], View(total(by_factor, of_grad and of_grad.array)), kernel=kernel)

    def cotangent(self, views: Any, index: int, cotangent: Array, **options: Any) -> Array:
        return _FACTOR_TANGENT(views[0].conj(), View(cotangent), **options)


_TRSM, TRTRI, CHOLESKY = _Trsm(), _Trtri(), _Cholesky()
CHOLESKY_SOLVE, CHOLESKY_INVERSE = _CholeskySolve(), _CholeskyInverse()
_FACTOR_TANGENT, _FACTOR_GRADIENT = _FactorTangent(), _FactorGradient()
