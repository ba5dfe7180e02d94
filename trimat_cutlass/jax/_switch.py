"""`accelerate`: stands in for `cholesky` and `triangular_solve` of `jax.lax.linalg`."""

import functools
import threading
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._jit import driver
from .._jit.spec import Card
from .._plan.family import OLDEST_CAPABILITY
from . import _compat as compat
from . import _failed_factor, _lowering, _speed
from ._lowering import FASTER
from ._solves import CHOLESKY, Reading, trsm
from ._views import Part, View

# It is part of the key of JAX's caches, so no trace from the other side of the switch is used again.
_IS_ON = jax.make_user_context(False)
_LOCK = threading.Lock()
_handles: set["Acceleration"] = set()


class Acceleration:
    """What `accelerate` returns. As a context manager, it removes itself at the end."""

    def __init__(self) -> None:
        with _LOCK:
            _handles.add(self)
            _update()

    def remove(self) -> None:
        """Gives JAX its functions back, unless another handle is in force."""
        with _LOCK:
            _handles.discard(self)
            _update()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def accelerate() -> Acceleration:
    """Functions traced from now on run JAX's `cholesky` and `triangular_solve` here, where that is faster.

    So do their derivatives, and what `jax.numpy` and `jax.scipy` build on them, in every thread.

    Returns: a handle with `remove()`, which is also a context manager.
    Raises: nothing. Without a supported GPU it changes nothing.
    Example:
        >>> with tj.accelerate():
        ...     jnp.linalg.cholesky(4 * jnp.eye(2)).tolist()
        [[2.0, 0.0], [0.0, 2.0]]
    """
    return Acceleration()


def _update() -> None:
    is_on = bool(_handles)
    _IS_ON.set_global(is_on)
    compat.set_linalg_function("cholesky", _cholesky if is_on else compat.own_cholesky)
    compat.set_linalg_function(
        "triangular_solve", _triangular_solve if is_on else compat.own_triangular_solve
    )


def _may_take(a: Any, *others: Any) -> bool:
    """JAX keeps a call that is not valid, and raises its own error. Sizes count later, after any vmap."""
    if not (_IS_ON.value and all(isinstance(x, (Array, np.ndarray)) for x in (a, *others))):
        return False
    first, *rest = map(jax.typeof, (a, *others))
    if first.ndim < 2 or first.shape[-2] != first.shape[-1]:
        return False
    for x in (first, *rest):
        is_symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
        if x.dtype != first.dtype or is_symbolic or x.sharding.mesh.explicit_axes:
            return False
    cards = _working_cards()
    return bool(cards) and all(_speed.suits(card, first.dtype.name) for card in cards)


@functools.cache
def _working_cards() -> list[Card]:
    """At run time it would be too late to leave a call to JAX, so the smallest kernel is tried first."""
    try:
        cards = _lowering.cards("cuda")
        for number, card in cards.items():
            if card.capability >= OLDEST_CAPABILITY:
                driver.load_kernel(_failed_factor.PROGRAM, number)
    except Exception as error:
        warnings.warn(
            f"trimat_cutlass.jax.accelerate() leaves every call to JAX: {error}", RuntimeWarning, stacklevel=1
        )
        return []
    return list(cards.values())


@functools.wraps(compat.own_cholesky)
def _cholesky(x: Any, *, symmetrize_input: bool = True) -> Array:
    if not _may_take(x):
        return compat.own_cholesky(x, symmetrize_input=symmetrize_input)
    reading = Reading.SYMMETRIZED if symmetrize_input else Reading.UNSYMMETRIZED
    return CHOLESKY(View(jnp.asarray(x)), upper=False, reading=reading, kernel=FASTER)


@functools.wraps(compat.own_triangular_solve)
def _triangular_solve(a: Any, b: Any, **flags: Any) -> Array:
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    left, lower, transposed, conjugated, unit = (bool(flags.get(name)) for name in names)
    if flags.keys() <= set(names) and _may_take(a, b):
        axis, is_vector = -1 if left else -2, b.ndim == a.ndim - 1
        given = jnp.expand_dims(b, axis) if is_vector else jnp.asarray(b)
        if given.ndim == a.ndim and (*given.shape[:-2], given.shape[-2 if left else -1]) == a.shape[:-1]:
            seen = View(jnp.asarray(a), False, Part(not lower, 0, unit))
            seen = seen.conj() if conjugated else seen
            x = trsm(seen.T if transposed else seen, given, FASTER, left)
            return x.squeeze(axis) if is_vector else x
    return compat.own_triangular_solve(a, b, **flags)
