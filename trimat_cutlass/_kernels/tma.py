"""Tensor maps of matrices."""

from .._jit.spec import TensorMap
from .._layout import VECTOR_BYTES, Matrix
from .._problem import Product
from .base import LINE_BYTES, dtype_name


def tensor_map(matrix: Matrix, batch: tuple[int, ...], box_rows: int, *, to_tf32: bool = False) -> TensorMap:
    """Boxes of `box_rows` rows by 128 bytes. With `to_tf32`, loads round to nearest; wgmma would truncate."""
    assert matrix.vector_rows
    itemsize = matrix.dtype.itemsize
    outer = [(matrix.rows, matrix.row_stride), *zip(batch[::-1], matrix.batch_strides[::-1], strict=True)]
    return TensorMap(
        matrix.slot,
        "TFLOAT32" if to_tf32 else dtype_name(matrix.dtype).upper(),
        (matrix.cols, *(size if stride else 1 for size, stride in outer)),
        tuple(stride * itemsize or VECTOR_BYTES for _, stride in outer),
        (LINE_BYTES // itemsize, box_rows, 1, 1, 1),
    )


def operand_maps(p: Product, rows: int, cols: int) -> tuple[TensorMap, TensorMap]:
    """For `rows` of a and `cols` of b at a time: the boxes of OperandTile::for_each_box."""
    a, b = (
        tensor_map(operand, p.batch, count, to_tf32=p.tf32)
        if operand.vector_rows
        else tensor_map(operand.transposed, p.batch, LINE_BYTES // p.dtype.itemsize, to_tf32=p.tf32)
        for operand, count in ((p.a, rows), (p.b.transposed, cols))
    )
    return a, b
