"""Raises for a factorization that has failed, in compiled code too."""

from typing import Any

import torch
from torch import Tensor

from .._torch.compat import ORDERED_EFFECT, raise_unless_factored


def _raise_if_failed(info: Tensor) -> None:
    raise_unless_factored(info, "trimat_cutlass.cholesky", is_matrix=info.dim() == 0)


# PyTorch 2.11 drops its own check from a compiled graph as dead code.
_op = torch.library.custom_op("trimat_cutlass::_raise_if_failed", _raise_if_failed, mutates_args=())
_op.register_fake(lambda info: None)
_op.register_effect(ORDERED_EFFECT)


@_op.register_vmap
def _batched(_: Any, dims: tuple[int], info: Tensor) -> tuple[None, None]:
    return _op(info.movedim(dims[0], 0)), None


def raise_if_failed(info: Tensor) -> None:
    (_op if torch.compiler.is_compiling() else _raise_if_failed)(info)
