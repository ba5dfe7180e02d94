"""Fast triangular matrix products and causal attention for PyTorch on NVIDIA GPUs."""

from ._ops.attention import causal_attention, causal_probs, causal_softmax
from ._ops.comparison import Verification
from ._ops.inspection import explain, verify
from ._ops.planning import Explanation
from ._ops.products import gemm, gemmt, syrk, trmm
from ._ops.scores import causal_scores, trimat_forward

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "Verification",
    "causal_attention",
    "causal_probs",
    "causal_scores",
    "causal_softmax",
    "explain",
    "gemm",
    "gemmt",
    "syrk",
    "trimat_forward",
    "trmm",
    "verify",
]
