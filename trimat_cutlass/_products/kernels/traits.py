"""Sets of traits that several product kernels have."""

import torch

from ..._plan.kernel import HALF_TYPES, dtype_traits
from ..problem import CONJUGATION, Structure, structure_traits

REAL_TYPES = dtype_traits(*HALF_TYPES, torch.float32, torch.float64)
COMPLEX_TYPES = dtype_traits(torch.complex64, torch.complex128) | {CONJUGATION}
GENERAL_EPILOGUE = structure_traits(
    Structure.DENSE, Structure.OPERAND, Structure.RESULT, Structure.SYMMETRIC, Structure.MIRRORED, with_c=True
)
DENSE_OPERANDS = structure_traits(*(set(Structure) - {Structure.OPERAND}), with_c=True)
