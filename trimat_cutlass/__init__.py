"""Fast triangular matrix products, solves, Cholesky and causal attention for PyTorch on NVIDIA GPUs."""

from . import _distributed, optim  # noqa: F401
from ._attention.ops import causal_attention, causal_probs, causal_softmax
from ._products.ops import gemm, gemmt, herk, syrk, trmm
from ._products.score_ops import causal_scores, trimat_forward
from ._products.trtrmm import trtrmm
from ._solves.cholesky import cholesky, cholesky_ex
from ._solves.factored import cholesky_inverse, cholesky_solve
from ._solves.lu.determinant import slogdet
from ._solves.lu.factors import lu_factor, lu_factor_ex
from ._solves.lu.inverse import inv, inv_ex
from ._solves.lu.solves import lu_solve, solve, solve_ex
from ._solves.qr.factors import qr
from ._solves.qr.least_squares import lstsq
from ._solves.qr.reflectors import geqrf, householder_product
from ._solves.triangular import trsm, trtri
from ._torch.explanation import Explanation
from ._torch.inspection import explain, verify
from ._torch.verification import Verification
from .integrations.accelerate import accelerate, is_available

__version__ = "0.9.0"

__all__ = [
    "Explanation",
    "Verification",
    "accelerate",
    "causal_attention",
    "causal_probs",
    "causal_scores",
    "causal_softmax",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_solve",
    "explain",
    "gemm",
    "gemmt",
    "geqrf",
    "herk",
    "householder_product",
    "inv",
    "inv_ex",
    "is_available",
    "lstsq",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "optim",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "syrk",
    "trimat_forward",
    "trmm",
    "trsm",
    "trtri",
    "trtrmm",
    "verify",
]
