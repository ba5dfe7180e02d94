"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor

from ... import causal_probs, trmm
from ..._attention.ops import attention_by_token
from ._maps import wants_maps
from ._mask import TrimatMask
from ._refusal import is_stock, refusal

_UNSUPPORTED = {"position_bias": "a bias on the scores", "indices": "sparse attention over selected keys"}
_SINKS = ("s_aux", "sinks")
# These repeat what the mask says of packed sequences.
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
# Models hand their own keywords down to attention. Any tensor but these may be meant to change it.
_BYSTANDERS = ("position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | TrimatMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    mask = _checked_mask(attention_mask)
    _check_options(mask, options)
    settings = _visibility(module, query, key, mask, options)
    sinks = next((options[name] for name in _SINKS if options.get(name) is not None), None)
    settings |= {"scale": scaling, "softcap": options.get("softcap"), "sinks": sinks}
    maps, wanted = None, wants_maps(module, mask, options)
    if wanted or (wanted is None and dropout):
        maps = torch.nn.functional.dropout(causal_probs(query, key, **settings), dropout, dropout > 0)
        # Made from the maps, so that gradients with respect to them can be taken.
        by_key_head = maps.unflatten(1, (value.shape[1], maps.shape[1] // value.shape[1]))
        output = trmm(by_key_head, value.unsqueeze(2), diagonal=settings["diagonal"]).flatten(1, 2)
        output = output.transpose(1, 2).contiguous()
    else:
        output = attention_by_token(query, key, value, **settings, dropout_p=dropout)
        if wanted is None:
            maps = causal_probs(query, key, **settings)  # the compiler drops them if nothing uses them
    return output, maps


def _check_options(mask: TrimatMask | None, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is None:
            continue
        if name in _UNSUPPORTED:
            raise refusal(f"{_UNSUPPORTED[name]} ({name})")
        if name in _PACKING:
            is_one_sequence = name != "seq_idx" and len(value) == 2
            if not is_one_sequence and (mask is None or mask.segment_ids is None):
                raise refusal(
                    f"packed sequences ({name}) that the model's mask does not separate; pass position_ids "
                    "that restart, use_cache=False and no attention_mask"
                )
        elif isinstance(value, Tensor) and name not in _BYSTANDERS + _SINKS:
            raise refusal(f"the option {name}")


def _checked_mask(mask: Tensor | TrimatMask | None) -> TrimatMask | None:
    if mask is None:
        return None
    if not isinstance(mask, TrimatMask):
        raise refusal(f"a ready-made attention_mask of shape {tuple(mask.shape)}, only (batch, keys)")
    if mask.unsupported is not None:
        raise refusal(mask.unsupported)
    return mask


def _visibility(
    module: torch.nn.Module, query: Tensor, key: Tensor, mask: TrimatMask | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The keywords that say which keys a query sees. As in eager attention, a mask has the last word."""
    queries, keys, is_causal = query.shape[-2], key.shape[-2], options.get("is_causal")
    if is_causal is None:
        is_causal = mask is not None or getattr(module, "is_causal", False)
    if not is_causal:
        raise refusal("bidirectional attention")
    if mask is None:
        if queries != keys:
            raise refusal("a cache without a mask, which would tell the position in it")
        if is_stock(type(module)):  # eager attention would see every key, and sdpa would not
            raise refusal(f"a {type(module).__name__} that gets no mask; pass an attention_mask")
        return {"diagonal": 0, "window": options.get("sliding_window")}
    if mask.shape[-2:] != (queries, keys):
        raise refusal(f"a mask of shape {mask.shape} for {queries} queries and {keys} keys")
    key_mask, ids = (x if x is None else x.to(query.device) for x in (mask.key_mask, mask.segment_ids))
    return {"diagonal": mask.diagonal, "window": mask.window, "key_mask": key_mask, "segment_ids": ids}
