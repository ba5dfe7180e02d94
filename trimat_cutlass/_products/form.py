"""A product in views of a call's own tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from .folding import real_diagonal
from .problem import Structure


class Form(NamedTuple):
    """A call as d = alpha * a @ b + beta * c, in views of its tensors."""

    structure: Structure
    a: Tensor
    b: Tensor
    c: Tensor | None
    d: Tensor
    left: bool = True
    upper: bool = False
    diagonal: int = 0
    unit: bool = False
    b_upper: bool | None = None  # which triangle of b counts, or None for all of b
    summed: int | None = None  # the size of a last batch dimension of a and b, which is added up
    hermitian: bool = False  # see Product

    def triangle(self, matrices: Tensor) -> Tensor:
        """A mask to select with. The other triangle may hold NaN, so it must never be multiplied."""
        rows, cols = (torch.arange(size, device=matrices.device) for size in matrices.shape[-2:])
        edge = rows[:, None] + self.diagonal
        return cols >= edge if self.upper else cols <= edge

    def with_real_diagonal(self, matrices: Tensor) -> Tensor:
        """As a Hermitian result and its addend have it."""
        return real_diagonal(matrices) if self.hermitian else matrices

    def product(self, dtype: torch.dtype) -> Tensor:
        """a @ b in plain PyTorch. A term outside a triangle is left out, since zero times NaN is NaN."""
        a, b = self.a.to(dtype), self.b.to(dtype)
        if self.structure is not Structure.OPERAND:
            return a @ b
        of_a, of_b = self.triangle(a), b.new_ones(b.shape[-2:], dtype=torch.bool)
        if self.b_upper is not None:
            of_b = of_b.triu() if self.b_upper else of_b.tril()
        a, b = a.where(of_a, 0), b if self.b_upper is None else b.where(of_b, 0)
        if self.unit:
            a.diagonal(dim1=-2, dim2=-1).fill_(1)
        return _masked_product(a, b, of_a, of_b) if self.left else _masked_product(b, a, of_b, of_a)


def _masked_product(x: Tensor, y: Tensor, of_x: Tensor, of_y: Tensor) -> Tensor:
    """x @ y, whose factors are zero outside their masks."""
    product = x @ y
    if not product.isnan().any():
        return product
    finite = x.isfinite().flatten(0, -2).all(0) & y.isfinite().mT.flatten(0, -2).all(0)
    product = x[..., finite] @ y[..., finite, :]
    for k in (~finite).nonzero().flatten().tolist():
        product += (x[..., k, None] * y[..., None, k, :]).where(of_x[:, k, None] & of_y[k], 0)
    return product
