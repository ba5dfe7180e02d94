"""What all solves share: their lowering, and the checks of their shapes."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.family import Family
from .._products.base import WITH_COMPLEX
from .._torch.checks import check_rank
from .._torch.operation import Call, KernelOperation, Lowering, Shape
from .problem import Form, describe_solve

Gradients = Sequence[Tensor | None]


class SolveOperation(KernelOperation):
    autocasts = False
    saves_result = True
    reads_layouts = False
    reads_conjugates = True
    dtypes = WITH_COMPLEX
    sources: tuple[int, int] = (0, 1)  # the tensors of the call that a and b are views of

    @abc.abstractmethod
    def form(self, call: Call, *results: Any) -> Form: ...

    def shape(self, call: Call) -> Shape:
        """That of an operation on one square matrix."""
        check_square(self.tensors[0][0], call.tensors[0])
        return tuple(call.tensors[0].shape)

    def step_bytes(self, call: Call, result: Tensor) -> int:
        return max(super().step_bytes(call, result), result.nbytes * (call.out is None))

    def family(self) -> Family[Any]:
        from .dispatch import SOLVES

        return SOLVES

    def lower(self, call: Call, *results: Tensor) -> Lowering:
        form, count = self.form(call, *results), len(call.tensors)
        views = zip((*self.sources, count, count + 1), (form.a, form.b, form.x, form.info), strict=True)
        return Lowering(
            describe_solve(form),
            [None if x is None else (source, x) for source, x in views],
            lambda alpha=1.0: (alpha.real, alpha.imag),
        )


def check_square(name: str, x: Tensor) -> None:
    check_rank(name, x, 2)
    if x.shape[-2] != x.shape[-1]:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected square matrices")


def widened(x: Tensor, result_dtype: torch.dtype = torch.float32) -> Tensor:
    """In the type that solves work in."""
    if result_dtype in (torch.float64, torch.complex128):
        return in_double(x)
    return x if x.dtype.itemsize > 2 else x.float()


def in_double(x: Tensor) -> Tensor:
    """In float64, or complex128 if it is complex."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def triangle(x: Tensor, upper: bool, strict: bool = False) -> Tensor:
    return x.triu(int(strict)) if upper else x.tril(-int(strict))


def mirrored(x: Tensor, upper: bool = False) -> Tensor:
    """The Hermitian matrix that has this triangle, but for the imaginary part of its diagonal."""
    strict = triangle(x, upper, strict=True)
    if x.is_complex():
        return strict + strict.mH + torch.diag_embed(x.diagonal(dim1=-2, dim2=-1).real)
    return triangle(x, upper) + strict.mT
