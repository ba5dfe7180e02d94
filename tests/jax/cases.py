"""Calls of each function, and their plain definitions, which JAX differentiates by itself."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import trimat_cutlass.jax as tj

N = 7
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2e-5, "float64": 1e-12}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}


def adjoint(x):
    return x.mT.conj()


def tri(a, upper=False, unitriangular=False, diagonal=0):
    part = jnp.triu(a, diagonal) if upper else jnp.tril(a, diagonal)
    return jnp.where(jnp.eye(*a.shape[-2:], dtype=bool), 1, part) if unitriangular else part


def _applied(a, b, left):
    return a @ b if left else b @ a


def _inverse(factor, upper):
    t = tri(factor, upper)
    return jnp.linalg.inv(adjoint(t) @ t if upper else t @ adjoint(t))


def _syrk(a, c=0.0, alpha=1.0, beta=1.0):
    whole = alpha * a @ a.mT + beta * c
    return jnp.tril(whole) + jnp.tril(whole, -1).mT


def _herk(a, c=0.0, alpha=1.0, beta=1.0):
    whole = alpha * a @ adjoint(a) + beta * c
    half = jnp.tril(whole, -1) + jnp.eye(a.shape[-2]) * whole / 2
    return half + adjoint(half)


DEFINITIONS = {
    "cholesky": jnp.linalg.cholesky,
    "trsm": lambda a, b, left=True, alpha=1.0, **x: alpha * _applied(jnp.linalg.inv(tri(a, **x)), b, left),
    "trtri": lambda a, **part: tri(jnp.linalg.inv(tri(a, **part)), part.get("upper")),
    "cholesky_solve": lambda b, factor, upper=False: _inverse(factor, upper) @ b,
    "cholesky_inverse": lambda factor, upper=False: _inverse(factor, upper),
    "trmm": lambda a, b, left=True, alpha=1.0, **part: alpha * _applied(tri(a, **part), b, left),
    "syrk": _syrk,
    "herk": _herk,
}


class Case(NamedTuple):
    name: str
    shapes: tuple
    options: dict = {}  # noqa: RUF012

    def __str__(self):
        return "-".join([self.name, *self.options])

    @property
    def ours(self):
        return functools.partial(getattr(tj, self.name), **self.options)

    @property
    def definition(self):
        return functools.partial(DEFINITIONS[self.name], **self.options)

    def operands(self, dtype, seed=0):
        arrays = [draw(shape, dtype, seed + index) for index, shape in enumerate(self.shapes)]
        if self.name == "cholesky":
            return [positive_definite(self.shapes[0], dtype, seed)]
        if self.name not in ("trmm", "syrk", "herk"):
            n = (a := arrays[index := self.name == "cholesky_solve"]).shape[-1]
            arrays[index] = (a / n + 2 * np.eye(n)).astype(dtype)
        return arrays

    def with_nan_where_unread(self, arrays):
        arrays, flags = list(arrays), {"upper", "unitriangular", "diagonal"} & set(self.options)
        index = int(self.name in ("cholesky_solve", "syrk", "herk"))
        if index < len(arrays) and min(arrays[index].shape[-2:], default=0) > 1 and arrays[index].ndim > 1:
            read = tri(np.full(arrays[index].shape, 2.0), **{x: self.options[x] for x in flags}) == 2
            arrays[index] = np.where(read, arrays[index], np.nan).astype(arrays[index].dtype)
        return arrays


CASES = [
    Case("cholesky", ((2, N, N),)),
    Case("cholesky", ((N, N),), {"upper": True}),
    Case("trsm", ((N, N), (2, N, 3)), {"alpha": -2.0}),
    Case("trsm", ((2, N, N), (3, N)), {"left": False, "upper": True, "unitriangular": True}),
    Case("trsm", ((2, N, N), (N,)), {"upper": True}),
    Case("trtri", ((2, N, N),)),
    Case("trtri", ((N, N),), {"upper": True, "unitriangular": True}),
    Case("cholesky_solve", ((2, 1, N, 3), (3, N, N))),
    Case("cholesky_solve", ((N, 1), (N, N)), {"upper": True}),
    Case("cholesky_inverse", ((2, N, N),)),
    Case("cholesky_inverse", ((N, N),), {"upper": True}),
    Case("trmm", ((N, 5), (2, 5, 3)), {"diagonal": -1, "alpha": 0.5}),
    Case("trmm", ((2, 5, N), (3, 5)), {"left": False, "upper": True, "unitriangular": True}),
    Case("trmm", ((N, N), (N,)), {"left": False}),
    Case("syrk", ((2, N, 3),)),
    Case("syrk", ((N, 3), (2, N, N)), {"alpha": -1.0, "beta": 0.5}),
    Case("herk", ((N, 3), (N, N)), {"beta": -2.0}),
    Case("syrk", ((N, 3), (N,)), {"beta": 2.0}),
]


def draw(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def positive_definite(shape, dtype, seed=0):
    x = wide(draw(shape, dtype, seed))
    square = x @ x.swapaxes(-1, -2).conj() / shape[-1] + np.eye(shape[-1])
    return ((square + square.swapaxes(-1, -2).conj()) / 2).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def exactly(function, *arrays):
    """In 64 bits, on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(wide, arrays)))


def assert_close(found, exact, dtype):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert x.shape == y.shape
        error = np.abs(wide(x) - y).max(initial=0)
        assert error <= TOLERANCES[dtype] * np.abs(y).max(initial=0)


def requested(function, *arrays):
    """The library's operations in the lowered function."""
    return re.findall(r'request = "\[\\22(\w+)', jax.jit(function).lower(*arrays).as_text())
