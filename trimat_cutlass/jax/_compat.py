"""Every private name of JAX that this package uses, and what depends on its version."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax._src import core, dispatch
from jax._src.lax import linalg

apply_primitive = dispatch.apply_primitive
# Within shard_map, it makes all operands vary over the mesh axes that any of them does.
vary_alike = core.auto_insert_reshard

# With symmetrize_input=False, the derivative used to read all of the tangent as it is.
CHOLESKY_MIRRORS_TANGENT = jax.__version_info__ >= (0, 11, 2)

own_cholesky, own_triangular_solve = linalg.cholesky, linalg.triangular_solve


def set_linalg_function(name: str, function: Callable[..., Any]) -> None:
    """`jax.numpy`, `jax.scipy` and JAX's derivative rules look it up in the private module."""
    for module in (linalg, jax.lax.linalg):
        setattr(module, name, function)


def is_for_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def device_counts(ctx: Any) -> tuple[int, int]:
    """The devices of the program that is being lowered, and over how many XLA may partition this call."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        manual = {*axes.manual_axes, *axes.mesh.manual_axes}
        return axes.mesh.size, math.prod(size for name, size in axes.mesh.shape.items() if name not in manual)
    count = getattr(axes, "num_devices", 1)
    return count, count
