"""Makes a JAX primitive of an operation on batches of matrices, with the rules that all have in common.

Operands have one rank, and their batches broadcast. Each comes as a `View`, and so does its tangent.
"""

import abc
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from . import _compat as compat
from ._lowering import BY_SWITCH, FASTER, FASTER_IN_DERIVATIVE, custom_call
from ._request import JAX, Operand, Request
from ._views import View

Tangents = Sequence[View | None]


class Primitive(abc.ABC):
    """Every method gets the keywords of the call, among them `kernel` and perhaps the result's `dtype`."""

    name: str
    linear_in: tuple[int, ...] = ()  # the operands that `cotangent` is for, one at a time
    # Whether only its request takes 16-bit operands, which come with `dtype`. The rest then sees float32.
    widens = False

    def __init__(self) -> None:
        self._primitive = primitive = core.Primitive(f"trimat_{self.name}")
        primitive.def_impl(functools.partial(compat.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batched
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        mlir.register_lowering(primitive, functools.partial(self._lower, "cuda"), "cuda")

    def __call__(self, *views: View, **options: Any) -> Array:
        arrays = compat.vary_alike(*(x.array for x in views))
        return self._primitive.bind(*arrays, seen=tuple(x[1:] for x in views), **options)

    def matrix_shape(self, *views: View) -> tuple[int, ...]:
        return views[-1].shape[-2:]

    @abc.abstractmethod
    def plain(self, *views: Any, **options: Any) -> Array:
        """The result by JAX's own operations."""

    def request(self, *views: Any, **options: Any) -> Request | None:
        """The same by the library. The views hold only shapes and dtypes."""
        return None

    def prepared(self, *arrays: Array, **options: Any) -> tuple[Array, ...]:
        """What XLA computes before the request. The request may overwrite an array that is new."""
        return arrays

    @abc.abstractmethod
    def tangent(self, views: Any, tangents: Tangents, result: Array, **options: Any) -> Array:
        """It must be linear in the tangents, since JAX transposes it for reverse mode."""

    def cotangent(self, views: Any, index: int, cotangent: Array, **options: Any) -> Array:
        """The transpose of the map from operand `index`, whose view has no values."""
        raise NotImplementedError

    def _abstract(self, *avals: Any, seen: Any, **options: Any) -> Any:
        batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in avals))
        splits = [
            next(filter(None, axes), None) for axes in zip(*(x.sharding.spec for x in avals), strict=True)
        ]
        sharding = avals[0].sharding.update(spec=jax.P(*splits[:-2], None, None))
        shape = (*batch, *self.matrix_shape(*_views(avals, seen)))
        dtype = options.get("dtype", avals[0].dtype)
        return avals[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    def _jvp(self, primals: Any, tangents: Any, *, seen: Any, **options: Any) -> tuple[Array, Array]:
        if self.widens and (dtype := options.pop("dtype", None)):
            result, tangent = self._jvp(_widened(primals), _widened(tangents), seen=seen, **options)
            return result.astype(dtype), tangent.astype(dtype)
        if options["kernel"] == FASTER:
            options["kernel"] = FASTER_IN_DERIVATIVE
        views, result = _views(primals, seen), self._primitive.bind(*primals, seen=seen, **options)
        moved = [
            None if type(dx) is ad.Zero else View(dx, x.transposed, x.part and x.part.free)
            for x, dx in zip(views, tangents, strict=True)
        ]
        return result, self.tangent(views, moved, result, **_for_derivatives(options))

    def _transpose(self, cotangent: Any, *operands: Any, seen: Any, **options: Any) -> list[Array | None]:
        found: list[Array | None] = [None] * len(operands)
        index, *others = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
        if others or index not in self.linear_in:
            raise TypeError(
                f"{self.name} is not linear in operands {[index, *others]}, so it has no transpose"
            )
        if type(cotangent) is not ad.Zero:
            if self.widens and options.pop("dtype", None):
                cotangent, operands = cotangent.astype(jnp.float32), _widened(operands)
            views = _views([x.aval if i == index else x for i, x in enumerate(operands)], seen)
            whole = self.cotangent(views, index, cotangent, **_for_derivatives(options))
            like = views[index].array
            found[index] = whole.sum(summed_axes(like, whole), keepdims=True).astype(like.dtype)
        return found

    def _batched(self, arrays: Any, axes: Any, **params: Any) -> tuple[Array, int]:
        pairs = zip(arrays, axes, strict=True)
        moved = [jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        return self._primitive.bind(*moved, **params), 0

    def _lower(self, platform: str | None, ctx: Any, *operands: Any, seen: Any, **options: Any) -> Any:
        request = None if options["kernel"] == JAX else self.request(*_views(ctx.avals_in, seen), **options)
        call = request and custom_call(ctx, platform, request, options["kernel"])
        dtype, sharding = ctx.avals_out[0].dtype, ctx.avals_out[0].sharding

        def compute(*arrays: Array) -> Array:
            if call:
                return call(arrays, self.prepared(*arrays, **options))
            arrays = _widened(arrays) if self.widens and "dtype" in options else arrays
            return self.plain(*_views(arrays, seen), **options).astype(dtype)

        whole = compute
        if axes := sharding.mesh.explicit_axes:  # Only the result's type has to say how it is sharded.
            whole = jax.sharding.auto_axes(compute, axes=axes, out_sharding=sharding.spec)
        return mlir.lower_fun(whole, multiple_results=False)(ctx, *operands)


def _views(arrays: Sequence[Any], seen: Any) -> list[View]:
    return [View(x, *how) for x, how in zip(arrays, seen, strict=True)]


def _widened(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """A tangent that is zero, or an operand that is being transposed, stays as it is."""
    return tuple(x.astype(jnp.float32) if isinstance(x, Array) else x for x in arrays)


def _for_derivatives(options: dict[str, Any]) -> dict[str, Any]:
    """A forced kernel could not serve their other operations."""
    return options if options["kernel"] in (JAX, *BY_SWITCH) else options | {"kernel": None}


def summed_axes(like: Any, whole: Any) -> tuple[int, ...]:
    """Those of the batch along which `like` has been broadcast."""
    return tuple(axis for axis in range(like.ndim - 2) if like.shape[axis] != whole.shape[axis])


def total(*terms: Array | None) -> Array:
    return functools.reduce(operator.add, [x for x in terms if x is not None])


def request_of(operation: str, operands: dict[str, View], **options: Any) -> Request:
    described = {
        name: Operand(x.array.shape, x.array.dtype.name, x.transposed) for name, x in operands.items()
    }
    return Request(operation, described, options)
