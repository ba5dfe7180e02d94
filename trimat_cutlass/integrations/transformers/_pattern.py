"""Reads a window and packed sequences out of the mask function that transformers has put together."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function

_MAKERS = "transformers.masking_utils"


def pattern_of(mask_function: Callable[..., Any]) -> dict[str, Any] | None:
    """Its `window` and `segment_ids`, if it has any. None for one that is not causal, or has other parts."""
    return {} if mask_function is causal_mask_function else _read(mask_function)


@torch.compiler.disable  # it cannot trace a look into a closure
def _read(mask_function: Callable[..., Any]) -> dict[str, Any] | None:
    parts = _parts(mask_function)
    found = dict(parts)
    if "other" in found or "causal" not in found or len(found) < len(parts):
        return None
    return {name: value for name, value in parts if name != "causal"}


def _parts(function: Any) -> list[tuple[str, Any]]:
    """The conditions that must all hold. transformers makes each a closure, and tells no more of it."""
    if function is causal_mask_function:
        return [("causal", None)]
    if getattr(function, "__module__", None) != _MAKERS or "<locals>" not in function.__qualname__:
        return [("other", None)]
    maker = function.__qualname__.partition(".")[0]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if maker == "and_masks":
        return [part for each in cells["mask_functions"].cell_contents for part in _parts(each)]
    if maker == "remap_positions_for_packed_sequence":  # within a sequence, distances stay as they are
        return _parts(cells["mask_function"].cell_contents)
    if maker == "sliding_window_overlay":
        return [("window", cells["sliding_window"].cell_contents)]
    if maker == "packed_sequence_mask_function":
        return [("segment_ids", cells["packed_sequence_mask"].cell_contents)]
    return [("other", None)]
