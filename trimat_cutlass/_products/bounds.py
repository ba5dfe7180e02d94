"""How far a product may be from the exact one. docs/verify.md states the bound, and its terms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch.call_cache import tf32_allowed
from .._torch.operation import Call
from .form import Form
from .problem import Structure


def exact_and_magnitude(
    call: Call, operands: int, reference: Callable[[Call], Tensor]
) -> tuple[Tensor, Tensor]:
    """The result, and that of the absolute values. The second is -1 where the result must be exact."""
    dtype = call.tensors[0].dtype
    wide = torch.promote_types(dtype, torch.float64)
    tensors = tuple(
        x if x is None or index < operands else x.to(wide) for index, x in enumerate(call.tensors)
    )
    exact = reference(call._replace(tensors=tensors))
    scalars = [
        -1.0 if name == "fill" else x if x is None else abs(x) for name, x in call.scalars._asdict().items()
    ]
    parts = tuple(x if x is None else (x.to(wide) if dtype.is_complex else x).abs() for x in tensors)
    return exact, reference(Call(parts, call.flags, call.scalars._make(scalars)))


def error_bound(
    form: Form, exact: Tensor, magnitude: Tensor, alpha: Any, beta: Any, result_dtype: torch.dtype
) -> Tensor:
    dtype = form.a.dtype
    terms = form.a.shape[-1 if form.left else -2] * (2 if dtype.is_complex else 1) * (form.summed or 1)
    accumulator, result = torch.finfo(torch.promote_types(dtype, torch.float32)), torch.finfo(result_dtype)
    # Against float64 inputs the reference errs as much as the kernel does.
    unit = accumulator.eps if dtype == exact.dtype else accumulator.eps / 2
    scatter = (16 + 2 * math.sqrt(terms)) * unit + (2**-9 if tf32_allowed(dtype) else 0)
    size = exact.abs()
    bound = scatter * magnitude + terms * unit / 2 * size
    if form.c is not None:  # c may cancel a large sum
        addend = form.c.abs().expand(exact.shape)
        if form.structure >= Structure.SYMMETRIC:
            addend = torch.where(form.triangle(addend), addend, addend.mT)
        bound += terms * unit / 2 * abs(beta) * addend.double()
    bound += result.eps / 2 * (size + bound)
    smallest = accumulator.tiny * (1 if tf32_allowed(dtype) else accumulator.eps)
    bound += result.tiny * result.eps + terms * smallest * max(1, abs(alpha))
    return bound.masked_fill_(magnitude < 0, 0)
