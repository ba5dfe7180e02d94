"""The public functions. They check a call as the PyTorch ones do, and bind a primitive."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._torch.entry import as_python
from . import _solves
from ._primitive import Primitive
from ._products import HERK, SYRK, product
from ._request import Operand, Request
from ._solves import CHOLESKY, CHOLESKY_INVERSE, CHOLESKY_SOLVE, TRTRI, Reading, as_factor
from ._views import Part, View

F = TypeVar("F", bound=Callable[..., Array])

_KEYWORDS = """
    out_dtype: the result's. 16-bit operands may give float32.
    kernel: one of docs/kernels.md to force, or "jax" for JAX's own operations."""
_ERRORS = """
Raises: when traced, `TypeError` for a wrong type or dtype, and `ValueError` for a wrong shape or value."""


class _Checked:
    """A valid call. `arrays` are matrices of one rank, and the options are attributes in Python's types."""

    def __init__(
        self, operation: str, operands: dict[str, Any], out_dtype: Any, kernel: str | None, **options: Any
    ) -> None:
        arrays = {name: _as_array(name, x) for name, x in operands.items()}
        self._options = {name: as_python(x) for name, x in options.items()}
        first = next(iter(arrays.values()))
        self.dtype = first.dtype if out_dtype is None else _as_dtype(out_dtype)
        described = {name: Operand(x.shape, x.dtype.name) for name, x in arrays.items()}
        request = Request(operation, described, self._options | {"out_dtype": self.dtype.name}, kernel)
        self.shape = request.check()
        self.of_solve: dict[str, Any] = {"kernel": kernel}
        if first.dtype.itemsize == 2:
            self.of_solve["dtype"] = self.dtype
        if "left" in options and arrays["b"].ndim == 1:
            arrays["b"] = jnp.expand_dims(arrays["b"], -1 if self.left else -2)
        rank = max(x.ndim for x in arrays.values())
        self.arrays = [jnp.expand_dims(x, range(rank - x.ndim)) for x in arrays.values()]

    def __getattr__(self, name: str) -> Any:
        return self._options[name]

    def result(self, x: Array) -> Array:
        return x.reshape(self.shape)


def _as_array(name: str, x: Any) -> Array:
    if not (isinstance(x, (Array, np.ndarray, np.generic)) or hasattr(x, "__jax_array__")):
        raise TypeError(f"{name} has type {type(x).__name__}; expected a JAX or NumPy array")
    array = jnp.asarray(x)
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(f"{name} has shape {array.shape}; expected sizes that are not symbolic")
    return array


def _as_dtype(out_dtype: Any) -> Any:
    try:
        return jnp.dtype(out_dtype)
    except TypeError:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected a dtype, such as jnp.float32") from None


def _documented(function: F) -> F:
    """Adds what all functions share to the docstring."""
    if function.__doc__:
        text = inspect.cleandoc(function.__doc__).replace("\nReturns:", f"{_KEYWORDS}\nReturns:")
        function.__doc__ = text.replace("\nExample:", f"{_ERRORS}\nExample:")
    return function


@_documented
def cholesky(
    a: ArrayLike, *, upper: bool = False, out_dtype: DTypeLike | None = None, kernel: str | None = None
) -> Array:
    """The triangle `L` with `L @ L.mT = a`, or `L.mT @ L = a` with `upper=True`.

    Args:
        a: symmetric positive definite `(..., N, N)`. Only the triangle of `L` is read. Its gradient is
            symmetric, as in `jnp.linalg.cholesky`.
    Returns: `(..., N, N)`, with zeros in the other triangle. A failed factor's triangle is NaN.
    Example:
        >>> tj.cholesky(jnp.array([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    call = _Checked("cholesky_ex", {"a": a}, out_dtype, kernel, upper=upper)
    return call.result(
        CHOLESKY(View(call.arrays[0]), upper=call.upper, reading=Reading.TRIANGLE, **call.of_solve)
    )


@_documented
def trsm(
    a: ArrayLike,
    b: ArrayLike,
    *,
    upper: bool = False,
    left: bool = True,
    unitriangular: bool = False,
    alpha: complex = 1.0,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> Array:
    """Solves `tri(a) @ x = alpha * b`, or `x @ tri(a) = alpha * b` with `left=False`.

    Args:
        a: `(..., N, N)`. Only the lower triangle counts, or the upper one with `upper=True`.
        b: right-hand sides `(..., N, R)`, or `(..., R, N)` with `left=False`. A 1-D `b` is a vector.
        unitriangular: count the diagonal as ones.
        alpha: a Python number.
    Returns: `x`, shaped like `b` with the broadcast batch.
    Example:
        >>> tj.trsm(jnp.ones((3, 3)), jnp.array([1.0, 3.0, 6.0])).tolist()
        [1.0, 2.0, 3.0]
    """
    flags = {"upper": upper, "left": left, "unitriangular": unitriangular}
    call = _Checked("trsm", {"a": a, "b": b}, out_dtype, kernel, alpha=alpha, **flags)
    triangle, given = call.arrays
    seen = View(triangle, False, Part(call.upper, 0, call.unitriangular))
    return call.result(_solves.trsm(seen, given, left=call.left, alpha=call.alpha, **call.of_solve))


@_documented
def trtri(
    a: ArrayLike,
    *,
    upper: bool = False,
    unitriangular: bool = False,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> Array:
    """The inverse of a triangle.

    Args:
        a: `(..., N, N)`. Only the lower triangle counts, or the upper one with `upper=True`.
        unitriangular: count the diagonal as ones.
    Returns: `(..., N, N)`, with zeros in the other triangle.
    Example:
        >>> tj.trtri(jnp.ones((2, 2))).tolist()
        [[1.0, 0.0], [-1.0, 1.0]]
    """
    call = _Checked("trtri", {"a": a}, out_dtype, kernel, upper=upper, unitriangular=unitriangular)
    return call.result(
        TRTRI(View(call.arrays[0], False, Part(call.upper, 0, call.unitriangular)), **call.of_solve)
    )


@_documented
def cholesky_solve(
    b: ArrayLike,
    factor: ArrayLike,
    upper: bool = False,
    *,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> Array:
    """Solves `a @ x = b`, given `factor = cholesky(a, upper=upper)`.

    Args:
        b, factor: right-hand sides `(..., N, R)`, and `(..., N, N)`, whose other triangle does not count.
    Returns: `x`, `(..., N, R)`.
    Example:
        >>> tj.cholesky_solve(jnp.array([[4.0], [8.0]]), 2 * jnp.eye(2)).tolist()
        [[1.0], [2.0]]
    """
    call = _Checked("cholesky_solve", {"b": b, "factor": factor}, out_dtype, kernel, upper=upper)
    given, triangle = call.arrays
    return call.result(CHOLESKY_SOLVE(as_factor(triangle, call.upper), View(given), **call.of_solve))


@_documented
def cholesky_inverse(
    factor: ArrayLike, upper: bool = False, *, out_dtype: DTypeLike | None = None, kernel: str | None = None
) -> Array:
    """The inverse of `a`, given `factor = cholesky(a, upper=upper)`.

    Args:
        factor: `(..., N, N)`. Its other triangle does not count.
    Returns: both triangles of `(..., N, N)`, symmetric bit for bit.
    Example:
        >>> tj.cholesky_inverse(jnp.ones((2, 2))).tolist()
        [[2.0, -1.0], [-1.0, 1.0]]
    """
    call = _Checked("cholesky_inverse", {"factor": factor}, out_dtype, kernel, upper=upper)
    return call.result(CHOLESKY_INVERSE(as_factor(call.arrays[0], call.upper), **call.of_solve))


@_documented
def trmm(
    a: ArrayLike,
    b: ArrayLike,
    *,
    upper: bool = False,
    left: bool = True,
    unitriangular: bool = False,
    diagonal: int = 0,
    alpha: complex = 1.0,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> Array:
    """`alpha * tri(a) @ b`, or `alpha * b @ tri(a)` with `left=False`.

    Args:
        a, b: `(..., M, K)` and `(..., K, N)`; with `left=False`, `b` is `(..., N, M)`. A 1-D `b` is a vector.
        upper, diagonal: `tri(a)` is `jnp.tril(a, diagonal)`, or `jnp.triu`. The rest does not count.
        unitriangular: count the main diagonal as ones. It needs `diagonal=0`.
        alpha: a Python number.
    Returns: `(..., M, N)`, or `(..., N, K)` with `left=False`; for a vector, without the `N`.
    Example:
        >>> tj.trmm(jnp.ones((3, 3)), jnp.array([1.0, 2.0, 3.0])).tolist()
        [1.0, 3.0, 6.0]
    """
    flags = {"upper": upper, "left": left, "unitriangular": unitriangular, "diagonal": diagonal}
    call = _Checked("trmm", {"a": a, "b": b}, out_dtype, kernel, alpha=alpha, **flags)
    views = (
        View(call.arrays[0], False, Part(call.upper, call.diagonal, call.unitriangular)),
        View(call.arrays[1]),
    )
    x, y = views if call.left else views[::-1]
    return call.result(product(x, y, kernel, None, call.alpha, call.dtype))


@_documented
def syrk(
    a: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> Array:
    """`alpha * a @ a.mT + beta * c`. Only the lower triangle of `c` counts.

    Args:
        a, c: `(..., N, K)`, and None or an array that broadcasts to the result.
        alpha, beta: Python numbers.
    Returns: both triangles of `(..., N, N)`, symmetric bit for bit.
    Example:
        >>> tj.syrk(jnp.array([[1.0], [2.0]])).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
    return _rank_k_update(SYRK, a, c, out_dtype, kernel, alpha=alpha, beta=beta)


@_documented
def herk(
    a: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: DTypeLike | None = None,
    kernel: str | None = None,
) -> Array:
    """`alpha * a @ a.mT.conj() + beta * c`. Only the lower triangle of `c` counts, with a real diagonal.

    Args:
        a, c: `(..., N, K)`, and None or an array that broadcasts to the result.
        alpha, beta: real Python numbers.
    Returns: both triangles of `(..., N, N)`, Hermitian bit for bit.
    Example:
        >>> tj.herk(jnp.array([[3 + 4j]])).tolist()
        [[(25+0j)]]
    """
    return _rank_k_update(HERK, a, c, out_dtype, kernel, alpha=alpha, beta=beta)


def _rank_k_update(
    primitive: Primitive, a: Any, c: Any, out_dtype: Any, kernel: Any, **scalars: Any
) -> Array:
    call = _Checked(primitive.name, {"a": a} if c is None else {"a": a, "c": c}, out_dtype, kernel, **scalars)
    views = map(View, call.arrays if call.beta else call.arrays[:1])
    found = primitive(*views, alpha=call.alpha, beta=call.beta, dtype=call.dtype, kernel=kernel)
    return jnp.broadcast_to(found, call.shape)
