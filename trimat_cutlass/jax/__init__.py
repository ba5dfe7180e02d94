"""The solves, Cholesky and triangular products for JAX, under `jit`, `grad` and `vmap`. See docs/jax.md."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("trimat_cutlass.jax needs JAX: pip install 'trimat-cutlass[jax]'") from error

from ._functions import cholesky, cholesky_inverse, cholesky_solve, herk, syrk, trmm, trsm, trtri
from ._switch import accelerate

__all__ = [
    "accelerate",
    "cholesky",
    "cholesky_inverse",
    "cholesky_solve",
    "herk",
    "syrk",
    "trmm",
    "trsm",
    "trtri",
]
