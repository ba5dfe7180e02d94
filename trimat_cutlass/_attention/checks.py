"""The checks of the masks and options that softmax and attention take. torch.compile traces them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.checks import broadcast
from .._torch.operation import Shape

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_KEYS = "the keys"


def with_options(shape: Shape, keys: int, dtype: torch.dtype, given: Mapping[str, Any]) -> Shape:
    """Checks them, and returns the result's shape, broadcast with them. `dtype` is the operands'."""
    _check_numbers(given)
    heads, queries = shape[-3] if len(shape) > 2 else 1, shape[-2]
    if given.get("segment_ids") is not None and queries != keys:
        raise ValueError(
            f"segment_ids is given for {queries} queries and {keys} keys; expected as many of each"
        )
    shape = _with_tensor(shape, given, "key_mask", (torch.bool,), (keys,), _KEYS)
    shape = _with_tensor(shape, given, "segment_ids", _INTEGERS, (keys,), _KEYS)
    sink_types = (dtype, torch.float32) if dtype.itemsize == 2 else (dtype,)
    shape = _with_tensor(shape, given, "sinks", sink_types, (heads,), "the heads")
    return _with_tensor(shape, given, "seeds", (torch.int32,), shape[-3:-1], "the heads and the queries")


def _check_numbers(given: Mapping[str, Any]) -> None:
    window, softcap, dropout_p = given.get("window"), given.get("softcap"), given.get("dropout_p", 0)
    if window is not None and window < 1:
        raise ValueError(f"window is {window}; expected 1 or more keys, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}; expected a positive, finite number, or None")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected a probability from 0 to 1")
    if dropout_p != 0 and given["seeds"] is None:
        raise ValueError(
            f"dropout_p is {dropout_p}, but seeds is None; expected a random int32 for each query"
        )


def _with_tensor(
    shape: Shape,
    given: Mapping[str, Any],
    name: str,
    dtypes: Sequence[torch.dtype],
    core: Shape,
    meaning: str,
) -> Shape:
    x: Tensor | None = given.get(name)
    if x is None:
        return shape
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; expected {' or '.join(str(each) for each in dtypes)}")
    batch, rank = shape[:-3], len(core)
    # More dimensions would broadcast, but are far more likely meant for the heads or the queries.
    if not rank <= x.dim() <= len(batch) + rank or tuple(x.shape[-rank:]) != core:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; expected {(*batch, *core)}: "
            f"the dimensions before the heads, which may be left out, then {meaning}"
        )
    return (*broadcast("the operands", batch, name, x.shape[:-rank]), *shape[-3:])
