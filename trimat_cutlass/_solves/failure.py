"""Raises for a factorization that has failed, in compiled code too."""

from typing import Any

import torch
from torch import Tensor

from .._torch.compat import ORDERED_EFFECT, is_watched, raise_unless_factored
from .._torch.entry import is_distributed


def has_failed(info: Tensor) -> bool:
    """It synchronises. A short `info` reaches the host sooner than the card could reduce it."""
    count = info.numel()
    return bool(info if count == 1 else info.cpu().count_nonzero() if count <= 2**14 else info.any())


def _raise_if_deficient(info: Tensor) -> None:
    """`info` has an entry for each right-hand side."""
    if has_failed(info):
        where = f"(Batch element {int(info.any(-1).flatten().nonzero()[0])}): " if info.dim() > 1 else ""
        raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
            f"trimat_cutlass.lstsq: {where}the rank of a is deficient to working precision, so the solution "
            "is not determined. Add rows that regularise it, or use float64 or torch.linalg.pinv"
        )


def _raise_if_singular(info: Tensor, function: str) -> None:
    if has_failed(info):
        index = int(info.flatten().nonzero()[0])
        raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
            f"trimat_cutlass.{function}: {f'(Batch element {index}): ' if info.dim() else ''}"
            f"the input matrix is singular: its pivot {int(info.flatten()[index])} is zero"
        )


def _raise_if_failed(info: Tensor, function: str) -> None:
    if function == "cholesky":
        raise_unless_factored(info, "trimat_cutlass.cholesky", is_matrix=info.dim() == 0)
    elif function == "lstsq":
        _raise_if_deficient(info)
    else:
        _raise_if_singular(info, function)


# PyTorch 2.11 drops its own check from a compiled graph as dead code.
_op = torch.library.custom_op("trimat_cutlass::_raise_if_failed", _raise_if_failed, mutates_args=())
_op.register_fake(lambda info, function: None)
_op.register_effect(ORDERED_EFFECT)


@_op.register_vmap
def _batched(_: Any, dims: tuple[int, None], info: Tensor, function: str) -> tuple[None, None]:
    return _op(info.movedim(dims[0], 0), function), None


def raise_if_failed(info: Any, function: str) -> None:
    """It synchronises. `function` is the public one."""
    whole = info.full_tensor() if is_distributed(info) else info
    is_traced = torch.compiler.is_compiling() or is_watched()
    (_op if is_traced or type(whole) is not Tensor or whole.is_meta else _raise_if_failed)(whole, function)
