"""The products as primitives. One product of triangles serves `trmm`, and every derivative."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ._lowering import BY_SWITCH
from ._primitive import Primitive, Tangents, request_of, summed_axes, total
from ._request import Request
from ._views import LOWER, UPPER, Part, View, masked, mirrored


def product(
    a: View, b: View, kernel: str | None, of_result: Part | None = None, alpha: Any = 1.0, dtype: Any = None
) -> Array:
    """A part of `alpha * a @ b`, and zeros elsewhere. What no kernel has is masked by XLA."""
    if a.part and b.part and not all(x.part in (LOWER, UPPER) and _is_square(x) for x in (a, b)):
        b = View(b.dense())
    options = {"alpha": alpha, "dtype": jnp.dtype(dtype or a.array.dtype), "kernel": kernel}
    if a.part or b.part:
        whole = _PRODUCT(a, b, of_result=None, **options)
        return whole if of_result == a.part == b.part else masked(whole, of_result)
    return _PRODUCT(a, b, of_result=of_result, **options)


def _is_square(x: View) -> bool:
    return x.shape[-2] == x.shape[-1]


def accumulator(dtype: Any) -> Any:
    return dtype if dtype.itemsize > 2 else jnp.dtype(jnp.float32)


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=accumulator(a.dtype))


def scaled(x: Array, alpha: Any) -> Array:
    return x if alpha == 1 else alpha * x


def _without_masked_terms(whole: Array, a: View, b: View) -> Array:
    """Zero times NaN is NaN, so a product that has any is computed again, with those terms one by one."""

    def again() -> Array:
        x, y = a.dense().astype(whole.dtype), b.dense().astype(whole.dtype)
        of_x, of_y = (masked(jnp.ones(v.shape[-2:], jnp.int8), v.part) != 0 for v in (a, b))
        batch = range(whole.ndim - 2)
        finite = jnp.isfinite(x).all((*batch, -2)) & jnp.isfinite(y).all((*batch, -1))
        first = jnp.argsort(finite)

        def add_term(index: Array, found: Array) -> Array:
            k = first[index]
            counts = jnp.expand_dims(of_x[:, k, None] & of_y[None, k], batch)
            return found + jnp.where(counts, x[..., k, None] * y[..., None, k, :], 0)

        kept = jnp.expand_dims(finite, range(whole.ndim - 1))
        return lax.fori_loop(
            0, (~finite).sum(), add_term, matmul(jnp.where(kept, x, 0), jnp.where(kept.mT, y, 0))
        )

    return lax.cond(jnp.isnan(whole).any(), again, lambda: whole)


def _stacked(x: View, axes: tuple[int, ...]) -> View:
    """With these axes of the batch moved into the rows."""
    *batch, rows, cols = x.shape
    moved = jnp.moveaxis(x.dense(), axes, range(len(batch) - len(axes), len(batch)))
    kept = [1 if axis in axes else size for axis, size in enumerate(batch)]
    return View(moved.reshape(*kept, math.prod(batch[axis] for axis in axes) * rows, cols))


class _Product(Primitive):
    name = "product"
    linear_in = (0, 1)

    def matrix_shape(self, *views: View) -> tuple[int, ...]:
        return views[0].shape[-2], views[1].shape[-1]

    def plain(self, a: View, b: View, *, of_result: Part | None, alpha: Any, kernel: Any, **_: Any) -> Array:
        whole = matmul(a.dense(), b.dense())
        # The formulas that the switch replaces spread NaN too, and `cond` would end XLA's CUDA graph.
        if (a.part or b.part) and kernel not in BY_SWITCH and a.shape[-1]:
            whole = _without_masked_terms(whole, a, b)
        return masked(scaled(whole, alpha), of_result)

    def request(self, a: View, b: View, *, of_result: Part | None, alpha: Any, **_: Any) -> Request:
        if a.part and b.part:
            return request_of(
                "trtrmm", {"a": a, "b": b}, a_upper=a.part.upper, b_upper=b.part.upper, alpha=alpha
            )
        if part := a.part or b.part:
            operands = {"a": a, "b": b} if a.part else {"b": a, "a": b}
            flags = {"upper": part.upper, "diagonal": part.diagonal, "unitriangular": part.unit}
            return request_of("trmm", operands, left=bool(a.part), **flags, alpha=alpha)
        if of_result:
            flags = {"upper": of_result.upper, "diagonal": of_result.diagonal, "mirror": False}
            return request_of("gemmt", {"a": a, "b": b}, fill=0.0, beta=0.0, **flags, alpha=alpha)
        return request_of("gemm", {"a": a, "b": b}, beta=0.0, alpha=alpha)

    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        (a, b), (da, db) = views, tangents
        return total(da and product(da, b, **options), db and product(a, db, **options))

    def cotangent(self, views: Any, index: int, cotangent: Array, **options: Any) -> Array:
        (a, b), own, dtype = views, views[index], cotangent.dtype
        grad = View(cotangent, False, a.part if a.part and a.part == b.part else options["of_result"])
        x, y = (a.T.astype(dtype), grad) if index else (grad, b.T.astype(dtype))
        if own.transposed:
            x, y, own = y.T, x.T, own.T
        if axes := summed_axes(own.array, cotangent):
            if x.part or y.part:
                dtype = accumulator(dtype)
            else:  # one longer sum, and not a matrix for each of its terms
                x, y = _stacked(x.T, axes).T, _stacked(y, axes)
        return product(x, y, options["kernel"], own.part and own.part.free, options["alpha"], dtype)


class _Syrk(Primitive):
    """Of `a`, and perhaps `c`, whose rows and columns may broadcast too."""

    def __init__(self, name: str, hermitian: bool) -> None:
        self.name, self._hermitian = name, hermitian
        super().__init__()

    def _turned(self, x: View) -> View:
        return x.H if self._hermitian else x.T

    def matrix_shape(self, *views: View) -> tuple[int, ...]:
        return views[0].shape[-2], views[0].shape[-2]

    def plain(self, a: View, c: View | None = None, *, alpha: Any, beta: Any, **_: Any) -> Array:
        whole = scaled(matmul(a.array, self._turned(a).dense()), alpha)
        return mirrored(total(whole, c and beta * c.array.astype(whole.dtype)), self._hermitian)

    def request(self, *views: View, alpha: Any, beta: Any, **_: Any) -> Request:
        operands = dict(zip("ac", views, strict=False))
        return request_of(self.name, operands, alpha=alpha, beta=beta)

    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        (da, dc, *_), terms = (*tangents, None), []
        # A float16 cotangent plus its transpose may overflow, where the gradient would not.
        dtype = accumulator(result.dtype) if result.dtype == jnp.float16 else result.dtype
        if da:
            half = product(da, self._turned(views[0]), options["kernel"], None, options["alpha"], dtype)
            terms.append(half + self._turned(View(half)).dense())
        if dc:
            addend = options["beta"] * dc.array.astype(accumulator(dtype))
            terms.append(mirrored(jnp.broadcast_to(addend, result.shape), self._hermitian).astype(dtype))
        return jnp.broadcast_to(total(*terms), result.shape).astype(result.dtype)


_PRODUCT, SYRK, HERK = _Product(), _Syrk("syrk", hermitian=False), _Syrk("herk", hermitian=True)
