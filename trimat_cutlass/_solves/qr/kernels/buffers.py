"""Room for matrices in the workspace."""

import torch

from ...._plan.builder import Builder
from ...._plan.kernel import ceil_div
from ...._plan.matrix import VECTOR_BYTES, Matrix


def columns(builder: Builder, dtype: torch.dtype, batch: tuple[int, ...], rows: int, cols: int) -> Matrix:
    """Column-major. Columns that are long enough for vectors are aligned for them."""
    multiple = VECTOR_BYTES // dtype.itemsize if rows > 16 else 1
    pitch = ceil_div(rows, multiple) * multiple
    return builder.matrix("columns", dtype, batch, cols, pitch, pitch).transposed.block(0, 0, rows, cols)
