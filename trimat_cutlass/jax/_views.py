"""Transposes and triangles that cost nothing. Around a custom call, XLA would copy the array for each."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Part(NamedTuple):
    """The triangle of `tril(diagonal)` or `triu(diagonal)`."""

    upper: bool
    diagonal: int = 0
    unit: bool = False

    @property
    def T(self) -> Part:
        return Part(not self.upper, -self.diagonal, self.unit)

    @property
    def free(self) -> Part:
        """The entries that are read, and so have derivatives."""
        return Part(self.upper, 1 if self.upper else -1) if self.unit else self


LOWER, UPPER = Part(False), Part(True)


class View(NamedTuple):
    """`part` is a part of the matrices as they are seen, so after any transpose."""

    array: Any
    transposed: bool = False
    part: Part | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, cols = self.array.shape
        return (*batch, cols, rows) if self.transposed else (*batch, rows, cols)

    @property
    def T(self) -> View:
        return View(self.array, not self.transposed, self.part and self.part.T)

    @property
    def H(self) -> View:
        return self.conj().T

    def conj(self) -> View:
        return self._replace(array=jnp.conj(self.array)) if jnp.iscomplexobj(self.array) else self

    def astype(self, dtype: Any) -> View:
        return self._replace(array=self.array.astype(dtype))

    def dense(self) -> Array:
        return masked(self.array.mT if self.transposed else self.array, self.part)


def _offsets(x: Array) -> Array:
    rows, cols = (lax.broadcasted_iota(jnp.int32, x.shape[-2:], axis) for axis in (0, 1))
    return jnp.expand_dims(cols - rows, range(x.ndim - 2))


def masked(x: Array, part: Part | None) -> Array:
    """By selection, so that NaN in the other triangle is gone."""
    if part is None:
        return x
    offsets, edge = _offsets(x), min(max(part.diagonal, -x.shape[-2]), x.shape[-1])
    x = jnp.where(offsets >= edge if part.upper else offsets <= edge, x, 0)
    return jnp.where(offsets == 0, 1, x) if part.unit else x


def adjoint(x: Array) -> Array:
    return View(x).H.dense()


def hermitian_part(x: Array) -> Array:
    return (x + adjoint(x)) / 2


def mirrored(x: Array, hermitian: bool) -> Array:
    """The symmetric or Hermitian matrix that has this lower triangle."""
    offsets = _offsets(x)
    if not (hermitian and jnp.iscomplexobj(x)):
        return jnp.where(offsets <= 0, x, x.mT)
    return jnp.where(offsets == 0, x.real.astype(x.dtype), jnp.where(offsets < 0, x, adjoint(x)))


def with_half_diagonal(x: Array) -> Array:
    return jnp.where(_offsets(x) == 0, x / 2, x)
