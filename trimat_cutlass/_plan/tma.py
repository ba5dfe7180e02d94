"""Tensor maps of matrices."""

from .._jit.spec import TensorMap
from .kernel import LINE_BYTES, dtype_name
from .matrix import VECTOR_BYTES, Matrix


def tensor_map(matrix: Matrix, batch: tuple[int, ...], box_rows: int, *, to_tf32: bool = False) -> TensorMap:
    """Boxes of `box_rows` rows by 128 bytes. With `to_tf32`, loads round to nearest; wgmma would truncate."""
    _, dtype, rows, cols, row_stride, _, (outer, middle, inner), _, _, _ = matrix
    itemsize = dtype.itemsize
    # A dimension that broadcasts has size 1, and any stride that TMA accepts.
    return TensorMap(
        matrix.pointer(batch),
        "TFLOAT32" if to_tf32 else dtype_name(dtype).upper(),
        (
            cols,
            rows if row_stride else 1,
            batch[2] if inner else 1,
            batch[1] if middle else 1,
            batch[0] if outer else 1,
        ),
        (
            row_stride * itemsize or VECTOR_BYTES,
            inner * itemsize or VECTOR_BYTES,
            middle * itemsize or VECTOR_BYTES,
            outer * itemsize or VECTOR_BYTES,
        ),
        (LINE_BYTES // itemsize, box_rows, 1, 1, 1),
    )
