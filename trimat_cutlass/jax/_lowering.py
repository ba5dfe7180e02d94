"""Decides whether a request runs here, and if so makes XLA's custom call for it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._jit import driver
from .._jit.pool import POOL
from .._jit.spec import Card
from .._plan.builder import BUFFER_ALIGNMENT
from .._plan.family import OLDEST_CAPABILITY
from .._plan.kernel import dtype_name
from ..integrations.accelerate._plans import MOST_WORKSPACE_BYTES, STEP_BYTES
from . import _compat as compat
from . import _speed
from ._handler import TARGET
from ._request import Request

# As `kernel`, by `accelerate`: the default one or JAX's own.
FASTER, FASTER_IN_DERIVATIVE = BY_SWITCH = "the faster", "the faster in a derivative"
# A result that overwrites its operand saves memory, but XLA copies an operand that is still needed.
_LEAST_IN_PLACE_BYTES = 64 * 2**20 + 1


@functools.cache
def cards(platform: str | None) -> dict[int, Card]:
    """JAX's GPUs in this process, by their numbers. An old one counts only where there is no other."""
    try:
        devices = jax.local_devices(backend=platform) if platform else []
    except RuntimeError:
        return {}
    found = {x.local_hardware_id: driver.driver_card(x.local_hardware_id) for x in devices}
    return {number: card for number, card in found.items() if card.capability >= OLDEST_CAPABILITY} or found


def custom_call(
    ctx: Any, platform: str | None, request: Request, kernel: str | None
) -> Callable[[Sequence[Array], Sequence[Array]], Array] | None:
    """None leaves it to JAX. The call takes the primitive's operands, and those prepared from them."""
    gpus, (devices, partitions) = cards(platform), compat.device_counts(ctx)
    if not gpus and kernel not in (None, *BY_SWITCH):
        raise ValueError(f"kernel={kernel!r} cannot serve this call: off a CUDA GPU the only kernel is 'jax'")
    if not gpus or any(0 in x.shape for x in ctx.avals_in):
        return None
    request = request._replace(options={**request.options, "out_dtype": ctx.avals_out[0].dtype.name})
    if kernel not in BY_SWITCH:
        request = request._replace(kernel=kernel)
    elif partitions > 1 or compat.is_for_export(ctx):
        return None  # XLA can partition JAX's own calls, and promises that they stay valid.
    elif not _speed.gains(request, kernel == FASTER_IN_DERIVATIVE):
        return None
    else:
        request = request._replace(most_step_bytes=STEP_BYTES)

    planned = {card: request.planned(card) for card in set(gpus.values())}
    plans = {card: x.plan for card, x in planned.items() if x.plan}
    workspace = max((plan.workspace_bytes for plan in plans.values()), default=0)
    if request.kernel and not plans:
        raise ValueError(f"kernel={kernel!r} cannot serve this call: it is made of PyTorch's calls")
    if len(plans) < len(planned) or (kernel in BY_SWITCH and workspace > MOST_WORKSPACE_BYTES):
        return None
    for number, card in gpus.items():
        programs = [launch.program for launch in plans[card].launches]
        POOL.start(programs, card.arch)
        # Loading a kernel waits for the card, which at run time may be waiting in a collective.
        for program in programs * (devices > 1):
            driver.load_kernel(program, number)

    outputs = next(iter(planned.values())).results
    results = [jax.ShapeDtypeStruct(x.shape, jax.numpy.dtype(dtype_name(x.dtype))) for x in outputs]
    results.append(jax.ShapeDtypeStruct((workspace + BUFFER_ALIGNMENT,), np.uint8))
    text, place = request._replace(workspace_bytes=workspace).text(), _overwritable(request, results[0])
    is_large = math.prod(results[0].shape) * results[0].dtype.itemsize >= _LEAST_IN_PLACE_BYTES

    def call(given: Sequence[Array], arrays: Sequence[Array]) -> Array:
        aliases = {place: 0} if place is not None and (is_large or arrays[place] is not given[place]) else {}
        return jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)(*arrays, request=text)[0]

    return call


def _overwritable(request: Request, result: jax.ShapeDtypeStruct) -> int | None:
    """The operand that kernels can overwrite with the result."""
    index = request.op.overwritten(request.call())
    name = None if index is None else request.op.tensors[index][0]
    if name is None or request.operands.get(name) != (result.shape, result.dtype.name, False):
        return None
    return list(request.operands).index(name)
