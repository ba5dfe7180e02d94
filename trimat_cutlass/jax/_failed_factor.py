"""JAX reports a failed factorization by NaN: custom_kernels/jax/failed_factor.cu.

A `where` would read and write every factor again, and a `cond` would make the host wait for the card.
"""

from torch import Tensor

from .._jit.spec import Card, Launch, Plan, Pointer
from .._plan.kernel import ceil_div
from .._plan.program import program
from .._plan.structs import cuda_struct

_THREADS = 256
_FILE = "jax/failed_factor.cu"
_Arguments = cuda_struct(_FILE, "FailedFactor")
PROGRAM = program("solve_failed_factor", _FILE, "any dtype", _Arguments)


def with_nan_for_failures(plan: Plan, card: Card, factors: Tensor, upper: bool) -> Plan:
    n, matrices = factors.shape[-1], factors.shape[:-2].numel()
    if plan.repeats:
        raise ValueError(f"a has {matrices} matrices; expected fewer than 2**31")
    launch = Launch(
        PROGRAM,
        ceil_div(matrices * n, _THREADS),
        _THREADS,
        _Arguments(None, None, matrices * n, n, factors.itemsize // 2, upper),
        (Pointer("x", 0, factors.nbytes, writes=True), Pointer("info", 0, 4 * matrices)),
        dependent_launch=card.capability >= 90,
    )
    return plan._replace(launches=(*plan.launches, launch))
